//! One try at a request on one limit or several.

use std::sync::Arc;

use tokio::task::coop::consume_budget;

use super::bucket::RedisBucket;
use super::client::Client;
use super::error::Error;
use super::fallback;
use super::level::Level;
use super::script::{Instruction, Op, Verb};
use crate::verdict::{Denied, Granted};

const MAX_LIMITS: usize = 32;

/// What a request costs at one limit in Redis. [`AllOf`](super::AllOf) has an example.
#[derive(Clone, Copy, Debug)]
#[must_use = "nothing is taken until an `AllOf` acquires it"]
pub struct RedisCost<'a> {
    pub(super) bucket: RedisBucket<'a>,
    pub(super) tokens: u64,
}

/// A request with one cost for each distinct bucket.
pub(super) struct Request<'a> {
    pub(super) store: &'a Client,
    pub(super) costs: Vec<RedisCost<'a>>,
    pub(super) keys: Vec<String>,
    /// Where the user first listed each bucket.
    indices: Vec<usize>,
}

pub(super) struct Grant {
    pub(super) granted: Granted,
    /// Each bucket afterwards; `None` where Redis was not asked.
    pub(super) levels: Vec<Option<Level>>,
}

impl<'a> Request<'a> {
    /// `None` if there are no costs.
    pub(super) fn new(listed: &[RedisCost<'a>]) -> Result<Option<Self>, Error> {
        let Some(RedisCost { bucket: first, .. }) = listed.first() else { return Ok(None) };
        if listed.len() > MAX_LIMITS {
            let reason = format!("a request has {} limits; at most {MAX_LIMITS} fit", listed.len());
            return Err(Error::Invalid(reason));
        }
        let mut request =
            Self { store: first.store(), costs: vec![], keys: vec![], indices: vec![] };
        for (index, cost) in listed.iter().enumerate() {
            if cost.bucket.key != first.key || !std::ptr::eq(cost.bucket.store(), request.store) {
                let reason = format!("limit {index} has another key or store than limit 0");
                return Err(Error::Invalid(reason));
            }
            let key = cost.bucket.redis_key()?;
            match request
                .keys
                .iter()
                .position(|known| *known == key)
                .map(|at| &mut request.costs[at])
            {
                Some(twin) if twin.bucket.quota() == cost.bucket.quota() => {
                    twin.tokens = twin.tokens.saturating_add(cost.tokens);
                }
                Some(_) => {
                    let reason =
                        format!("limit {index} gives an earlier one's bucket another quota");
                    return Err(Error::Invalid(reason));
                }
                None => {
                    request.costs.push(*cost);
                    request.keys.push(key);
                    request.indices.push(index);
                }
            }
        }
        Ok(Some(request))
    }

    /// Takes every cost or none, leaving what each limit has `owed` to waiters. A limit that owes
    /// nothing lends the refill of the next `lend_micros`.
    pub(super) async fn attempt(&self, owed: &[u64], lend_micros: u64) -> Result<Grant, Error> {
        consume_budget().await;
        let mut levels = vec![None; self.costs.len()];
        let limited: Vec<_> = (self.costs.iter().enumerate())
            .filter_map(|(at, cost)| Some((at, cost.tokens, cost.bucket.terms()?)))
            .collect();
        let verbs: &[Verb] = match limited.len() {
            0 => return Ok(Grant { granted: Granted::UNLIMITED, levels }),
            1 => &[Verb::Take],
            _ => &[Verb::Gate, Verb::Commit],
        };
        let instructions: Arc<[Instruction]> = (verbs.iter())
            .flat_map(|&verb| limited.iter().map(move |limit| (verb, limit)))
            .map(|(verb, &(at, n, terms))| {
                let keep = if owed[at] > 0 { owed[at] as f64 } else { -terms.refill(lend_micros) };
                Instruction {
                    key: self.keys[at].clone(),
                    terms,
                    op: Op { verb, amount: n as f64, keep },
                }
            })
            .collect();
        let listed = |denied: Denied| denied.of_limit(self.indices[denied.limit_index()]).into();
        let answers = match self.store.run(instructions).await {
            Ok(answers) => answers,
            Err(error) => {
                let costs: Vec<_> =
                    self.costs.iter().map(|cost| (cost.bucket.local(), cost.tokens)).collect();
                return match fallback::request(&costs, Verb::Take, error) {
                    Err(Error::Denied(denied)) => Err(listed(denied)),
                    verdict => Ok(Grant { granted: verdict?, levels }),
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
        Ok(Grant { granted: grants.fold(Granted::UNLIMITED, Granted::or_tighter), levels })
    }
}
