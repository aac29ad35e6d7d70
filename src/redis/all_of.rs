//! One request against several limits of one key, all or nothing, in one script run.

use std::sync::Arc;

use tokio::task::coop::consume_budget;

use super::bucket::RedisBucket;
use super::error::Error;
use super::level::Level;
use super::script::{Op, Step, Verb};
use super::store::Shared;
use super::{fallback, wait};
use crate::verdict::{Denied, Granted};
use crate::wait::Wait;

const MAX_LIMITS: usize = 32;

/// What a request costs at one limit in Redis. [`AllOf`] has an example.
#[derive(Clone, Copy, Debug)]
#[must_use = "nothing is taken until an `AllOf` acquires it"]
pub struct Cost<'a> {
    pub(super) bucket: RedisBucket<'a>,
    pub(super) tokens: u64,
}

/// One request against up to 32 limits of one key in one [store](super::RedisStore), each with its
/// own cost. One script run takes from all or from none.
///
/// A grant describes the limit with the fewest tokens left. A refusal describes the one with the
/// longest wait, and [`Denied::limit_index`] says which that is. In an outage the request fails
/// unless every one of its limiters has a [fallback](super::OnOutage).
///
/// ```no_run
/// use tokenwell::redis::{AllOf, RedisStore};
///
/// # async fn run(store: RedisStore) -> Result<(), Box<dyn std::error::Error>> {
/// let weight = store.limiter("weight", "6000/min".parse()?)?;
/// let orders = store.limiter("orders", "100 per 10 s".parse()?)?;
/// let order = AllOf::new([weight.bucket("acct").cost(20), orders.bucket("acct").cost(1)]);
///
/// order.try_acquire().await?;
/// order.acquire().await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use = "nothing is taken until it is acquired"]
pub struct AllOf<L>(L);

impl<'a, L: AsRef<[Cost<'a>]>> AllOf<L> {
    /// A request with these costs: an array, a slice or a `Vec`.
    pub fn new(costs: L) -> Self {
        Self(costs)
    }

    /// Takes every cost if every limit can meet its own.
    ///
    /// # Errors
    /// [`Error::Denied`] if any limit refuses, and [`Error::Invalid`] if the limits are too many,
    /// or of different keys or stores.
    pub async fn try_acquire(&self) -> Result<Granted, Error> {
        let Some(claim) = Claim::new(self.0.as_ref())? else { return Ok(Granted::UNLIMITED) };
        let owed: Vec<_> = claim.keys.iter().map(|key| claim.store.lines.owed(key)).collect();
        Ok(claim.attempt(&owed, 0).await?.granted)
    }

    /// Waits until every limit can meet its cost, and takes them all at that moment.
    ///
    /// It is as cancel safe as [`RedisBucket::acquire`], and as fair among requests for the same
    /// list of limits. It holds up no other user of those limits, and banks none of their tokens.
    ///
    /// # Errors
    /// As for [`try_acquire`](Self::try_acquire), but it is denied only if a cost exceeds its
    /// limit's capacity or too many are waiting.
    pub async fn acquire(&self) -> Result<Granted, Error> {
        self.acquire_with(Wait::forever()).await
    }

    /// [`acquire`](Self::acquire) with a longest wait, or in the urgent lane.
    pub async fn acquire_with(&self, wait: Wait) -> Result<Granted, Error> {
        let Some(claim) = Claim::new(self.0.as_ref())? else { return Ok(Granted::UNLIMITED) };
        wait::wait_for(&claim, wait).await
    }
}

/// A request with one cost for each distinct bucket.
pub(super) struct Claim<'a> {
    pub(super) store: &'a Shared,
    pub(super) costs: Vec<Cost<'a>>,
    pub(super) keys: Vec<String>,
    /// Where the user first listed each bucket.
    indices: Vec<usize>,
}

pub(super) struct Taken {
    pub(super) granted: Granted,
    /// Each bucket afterwards; `None` where Redis was not asked.
    pub(super) levels: Vec<Option<Level>>,
}

impl<'a> Claim<'a> {
    /// `None` if there are no costs.
    fn new(listed: &[Cost<'a>]) -> Result<Option<Self>, Error> {
        let Some(Cost { bucket: first, .. }) = listed.first() else { return Ok(None) };
        if listed.len() > MAX_LIMITS {
            let reason = format!("a request has {} limits; at most {MAX_LIMITS} fit", listed.len());
            return Err(Error::Invalid(reason));
        }
        let mut claim = Self { store: first.store(), costs: vec![], keys: vec![], indices: vec![] };
        for (index, cost) in listed.iter().enumerate() {
            if cost.bucket.key != first.key || !std::ptr::eq(cost.bucket.store(), claim.store) {
                let reason = format!("limit {index} has another key or store than limit 0");
                return Err(Error::Invalid(reason));
            }
            let key = cost.bucket.redis_key()?;
            match claim.keys.iter().position(|known| *known == key).map(|at| &mut claim.costs[at]) {
                Some(twin) if twin.bucket.quota() == cost.bucket.quota() => {
                    twin.tokens = twin.tokens.saturating_add(cost.tokens);
                }
                Some(_) => {
                    let reason =
                        format!("limit {index} gives an earlier one's bucket another quota");
                    return Err(Error::Invalid(reason));
                }
                None => {
                    claim.costs.push(*cost);
                    claim.keys.push(key);
                    claim.indices.push(index);
                }
            }
        }
        Ok(Some(claim))
    }

    /// Takes every cost or none, leaving what each limit has `owed` to waiters. A limit that owes
    /// nothing lends the refill of the next `lend_micros`.
    pub(super) async fn attempt(&self, owed: &[u64], lend_micros: u64) -> Result<Taken, Error> {
        consume_budget().await;
        let mut levels = vec![None; self.costs.len()];
        let limited: Vec<_> = (self.costs.iter().enumerate())
            .filter_map(|(at, cost)| Some((at, cost.tokens, cost.bucket.terms()?)))
            .collect();
        let verbs: &[Verb] = match limited.len() {
            0 => return Ok(Taken { granted: Granted::UNLIMITED, levels }),
            1 => &[Verb::Take],
            _ => &[Verb::Gate, Verb::Commit],
        };
        let steps: Arc<[Step]> = (verbs.iter())
            .flat_map(|&verb| limited.iter().map(move |limit| (verb, limit)))
            .map(|(verb, &(at, n, terms))| {
                let keep = if owed[at] > 0 { owed[at] as f64 } else { -terms.refill(lend_micros) };
                Step { key: self.keys[at].clone(), terms, op: Op { verb, amount: n as f64, keep } }
            })
            .collect();
        let listed = |denied: Denied| denied.of_limit(self.indices[denied.limit_index()]).into();
        let answers = match self.store.run(steps).await {
            Ok(answers) => answers,
            Err(error) => {
                return match fallback::request(&self.costs, Verb::Take, error) {
                    Err(Error::Denied(denied)) => Err(listed(denied)),
                    verdict => Ok(Taken { granted: verdict?, levels }),
                };
            }
        };
        let refusals = limited.iter().zip(&answers).filter(|(_, answer)| answer.got == 0);
        let refusals = refusals.map(|(&(at, n, _), no)| no.level.denied(n, owed[at]).of_limit(at));
        if let Some(denied) = refusals.reduce(|worst, denied| denied.or_longer(Some(worst))) {
            return Err(listed(denied));
        }
        for (&(at, ..), answer) in limited.iter().zip(&answers[answers.len() - limited.len()..]) {
            levels[at] = Some(answer.level);
        }
        let grants = levels.iter().flatten().map(|level| level.granted());
        Ok(Taken { granted: grants.fold(Granted::UNLIMITED, Granted::or_tighter), levels })
    }
}
