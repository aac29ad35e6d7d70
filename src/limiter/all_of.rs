//! One request against several limits, all or nothing.

use std::marker::PhantomData;

use smallvec::SmallVec;

use crate::local::{AnyBucket, Cost, Tally};
use crate::verdict::{Denied, Granted, Reason, Verdict};
use crate::wait::{Taken, Ticket, Wait, Waiter, blocking, verdict};
use crate::word::out_of_line;

/// Requests on up to this many limits allocate nothing.
const FEW: usize = 8;

/// One request against several limits, each with its own cost. It takes from all or from none.
///
/// A grant describes the limit with the fewest tokens left. A refusal describes the one with the
/// longest wait, and [`Denied::limit_index`] says which that is. Each limit stays usable alone.
/// Costs on one bucket are added up first, under the last quota that any of them names.
///
/// `T` is the kind of cost, and decides which methods there are: [`Cost`] for buckets in this
/// process, `redis::Cost` for those in Redis, and `LimiterCost` for any behind the trait `Limiter`.
///
/// ```
/// use tokenwell::{AllOf, TokenBucket};
///
/// let weight = TokenBucket::new("6000/min".parse()?);
/// let orders = TokenBucket::new("1/hour".parse()?);
/// let order = AllOf::new([weight.cost(20), orders.cost(1)]);
///
/// assert!(order.try_acquire().is_ok());
/// assert_eq!(order.try_acquire().unwrap_err().limit_index(), 1);
/// assert!(weight.available() >= 5980.0); // the refused order cost no weight
/// # Ok::<(), tokenwell::QuotaError>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use = "nothing is taken until it is acquired"]
pub struct AllOf<L, T>(pub(crate) L, PhantomData<fn() -> T>);

impl<L: AsRef<[T]>, T> AllOf<L, T> {
    /// A request with these costs: an array, a slice or a `Vec`.
    pub fn new(costs: L) -> Self {
        Self(costs, PhantomData)
    }
}

impl<'a, L: AsRef<[Cost<'a>]>> AllOf<L, Cost<'a>> {
    /// Takes every cost if every limit can meet its own. For up to eight different buckets it
    /// allocates nothing, and takes no lock unless it gives tokens back to a limit that has waiters.
    ///
    /// # Errors
    /// If any limit refuses. Tokens taken before a lost race are given back, less any that would
    /// have overflowed meanwhile.
    pub fn try_acquire(&self) -> Result<Granted, Denied> {
        let costs = self.0.as_ref();
        match are_distinct(costs) {
            true => take(as_listed(costs), &mut Tally::new()),
            false => out_of_line(|| take(merge(costs).iter().copied(), &mut Tally::new())),
        }
    }

    /// Waits until every limit can meet its cost, and takes them all at that moment.
    ///
    /// The request has one place in time at every limit, and is as fair and as cancel safe as
    /// [`TokenBucket::acquire`](crate::TokenBucket::acquire). A long wait at one limit neither holds up the users of another nor
    /// banks its tokens.
    ///
    /// # Errors
    /// If a cost exceeds its limit's capacity, or too many are waiting there.
    ///
    /// ```
    /// # use tokenwell::{AllOf, TokenBucket};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let (a, b) = (TokenBucket::new("100/s burst 1".parse()?), TokenBucket::new("9/h".parse()?));
    /// AllOf::new([a.cost(1), b.cost(4)]).acquire().await?;
    /// AllOf::new([a.cost(1), b.cost(4)]).acquire().await?;
    /// assert!(b.available() < 2.0);
    /// # Ok(()) }
    /// ```
    #[cfg(feature = "tokio")]
    pub async fn acquire(&self) -> Result<Granted, Denied> {
        self.acquire_with(Wait::forever()).await
    }

    /// [`acquire`](Self::acquire) with a longest wait, or in the urgent lane.
    #[cfg(feature = "tokio")]
    pub async fn acquire_with(&self, wait: Wait) -> Result<Granted, Denied> {
        if let Some(verdict) = self.at_hand() {
            return verdict;
        }
        let parts = merge(self.0.as_ref());
        let mut waiters = join(&parts, wait)?;
        renumber(&parts, crate::wait::nonblocking::wait_on(&mut waiters).await)
    }

    /// Blocks the thread until every limit can meet its cost, and takes them all at that moment.
    ///
    /// # Errors
    /// If a cost exceeds its limit's capacity, or too many are waiting there.
    ///
    /// ```
    /// # use tokenwell::{AllOf, TokenBucket};
    /// let (a, b) = (TokenBucket::new("100/s burst 1".parse()?), TokenBucket::new("9/h".parse()?));
    /// AllOf::new([a.cost(1), b.cost(4)]).acquire_blocking()?;
    /// AllOf::new([a.cost(1), b.cost(4)]).acquire_blocking()?;
    /// assert!(b.available() < 2.0);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn acquire_blocking(&self) -> Result<Granted, Denied> {
        self.acquire_blocking_with(Wait::forever())
    }

    /// [`acquire_blocking`](Self::acquire_blocking) with a longest wait, or in the urgent lane.
    pub fn acquire_blocking_with(&self, wait: Wait) -> Result<Granted, Denied> {
        self.at_hand().unwrap_or_else(|| {
            let parts = merge(self.0.as_ref());
            renumber(&parts, blocking::block_on(&mut join(&parts, wait)?))
        })
    }

    /// The verdict, unless waiting could change it.
    fn at_hand(&self) -> Option<Verdict> {
        match self.try_acquire() {
            Err(denied) if denied.reason() != Reason::ExceedsCapacity => None,
            verdict => Some(verdict),
        }
    }
}

/// All that a request costs at one bucket.
#[derive(Clone, Copy)]
struct Part<'a> {
    bucket: &'a dyn AnyBucket,
    tokens: u64,
    /// Where the bucket was first listed.
    index: usize,
}

type Parts<'a> = SmallVec<[Part<'a>; FEW]>;

fn as_listed<'a>(costs: &'a [Cost<'_>]) -> impl Iterator<Item = Part<'a>> + Clone {
    costs.iter().enumerate().map(|(index, cost)| Part {
        bucket: cost.bucket(),
        tokens: cost.tokens,
        index,
    })
}

/// Whether a quick look shows that no bucket is listed twice.
#[inline]
fn are_distinct(costs: &[Cost<'_>]) -> bool {
    let differ = |a: &Cost<'_>, b: &Cost<'_>| {
        a.owner != b.owner || a.bucket().key_hash() != b.bucket().key_hash()
    };
    costs.len() <= FEW
        && (1..costs.len()).all(|at| costs[..at].iter().all(|it| differ(it, &costs[at])))
}

/// One part for each different bucket, in the order listed.
fn merge<'a>(costs: &'a [Cost<'_>]) -> Parts<'a> {
    let hashes = costs.iter().map(|cost| (cost.owner, cost.bucket().key_hash()));
    let (mut by_hash, mut parts): (SmallVec<[_; FEW]>, _) =
        (hashes.zip(as_listed(costs)).collect(), Parts::new());
    by_hash.sort_unstable_by_key(|(hash, part)| (*hash, part.index));
    for alike in by_hash.chunk_by(|a, b| a.0 == b.0) {
        let start = parts.len();
        parts.push(alike[0].1);
        // Keys with one hash are nearly always equal, but must be compared.
        for (_, part) in &alike[1..] {
            let key = part.bucket.key();
            let Some(first) =
                parts[start..].iter_mut().find(|it| it.bucket.has_key(key.as_deref()))
            else {
                parts.push(*part);
                continue;
            };
            first.tokens = first.tokens.saturating_add(part.tokens);
            if part.bucket.names_quota() {
                first.bucket = part.bucket;
            }
        }
    }
    parts.sort_unstable_by_key(|part| part.index);
    parts
}

/// Takes every part or none.
#[inline]
fn take<'a>(parts: impl Iterator<Item = Part<'a>> + Clone, tally: &mut Tally) -> Verdict {
    // The first limit needs no check, since nothing has been taken yet if it refuses.
    let mut refusal = None;
    for part in parts.clone().skip(1) {
        if let Err(denied) = part.bucket.check(part.tokens) {
            refusal = Some(denied.of_limit(part.index).or_longer(refusal));
        }
    }
    let denied = 'taking: {
        if let Some(denied) = refusal {
            let first =
                parts.clone().next().and_then(|first| first.bucket.check(first.tokens).err());
            break 'taking denied.or_longer(first);
        }
        for part in parts.clone() {
            if let Err(denied) = part.bucket.take(part.tokens, tally) {
                break 'taking denied.of_limit(part.index);
            }
        }
        return Ok(tally.tightest);
    };
    give_back(parts.clone(), tally);
    parts.for_each(|part| part.bucket.adopt_quota());
    Err(denied)
}

fn give_back<'a>(parts: impl Iterator<Item = Part<'a>>, tally: &mut Tally) {
    for (part, before) in parts.zip(tally.taken_from.drain(..)) {
        part.bucket.give_back(part.tokens, before);
    }
}

/// Takes `costs`, and gives them back unless `rest` then succeeds, also if it is dropped.
#[cfg(all(feature = "keyed", feature = "tokio"))]
pub(super) async fn take_before<E: From<Denied>>(
    costs: &[Cost<'_>],
    as_listed: impl FnOnce(Denied) -> Denied,
    rest: impl Future<Output = Result<Granted, E>>,
) -> Result<Granted, E> {
    struct Held<'a>(Parts<'a>, Tally);

    impl Drop for Held<'_> {
        fn drop(&mut self) {
            give_back(self.0.iter().copied(), &mut self.1);
        }
    }

    let mut held = Held(merge(costs), Tally::new());
    let granted =
        take(held.0.iter().copied(), &mut held.1).map_err(as_listed)?.or_tighter(rest.await?);
    held.1.taken_from.clear();
    Ok(granted)
}

fn costly<'a, 'b>(parts: &'b [Part<'a>]) -> impl Iterator<Item = &'b Part<'a>> {
    parts.iter().filter(|part| part.tokens > 0)
}

/// A waiter at each bucket that has a cost, all with one ticket.
fn join<'a>(parts: &[Part<'a>], wait: Wait) -> Result<Vec<Waiter<'a>>, Denied> {
    let ticket = Ticket::new(wait.urgent);
    let join = |part: &Part<'a>| {
        part.bucket.waiter(ticket, part.tokens, wait).map_err(|denied| denied.of_limit(part.index))
    };
    costly(parts).map(join).collect()
}

/// The verdict of [`join`]'s waiters, with a refusal counted as the caller listed the limits.
fn renumber(parts: &[Part<'_>], taken: Taken) -> Verdict {
    let index =
        |denied: Denied| costly(parts).nth(denied.limit_index()).map_or(0, |part| part.index);
    verdict(taken).map_err(|denied| denied.of_limit(index(denied)))
}
