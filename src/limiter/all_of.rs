//! One request against several limits, all or nothing.

use std::fmt;
use std::marker::PhantomData;

use crate::clock::Clock;
use crate::local::{Access, Storage, TokenBucket};
use crate::verdict::{Denied, Granted, Reason, Verdict};
use crate::wait::{Taken, Ticket, Wait, Waiter, blocking, verdict};
use crate::word::Balance;

/// A bucket with its clock and storage hidden, so that unlike ones fit in one list.
trait AnyBucket: Sync {
    fn check(&self, n: u64) -> Verdict;
    fn take(&self, n: u64) -> Taken;
    fn give_back(&self, n: u64, before: Balance);
    fn waiter(&self, ticket: Ticket, n: u64, wait: Wait) -> Result<Waiter<'_>, Denied>;
}

impl<C: Clock, S: Storage> AnyBucket for TokenBucket<C, S> {
    fn check(&self, n: u64) -> Verdict {
        self.check(n)
    }

    fn take(&self, n: u64) -> Taken {
        self.storage.visit(Access::Take(Err), |bucket| {
            bucket.take(&self.clock, n, |before, step| step.map(|verdict| Ok((verdict?, before))))
        })
    }

    fn give_back(&self, n: u64, before: Balance) {
        self.adjust(|balance| balance.give_back(n, before));
    }

    fn waiter(&self, ticket: Ticket, n: u64, wait: Wait) -> Result<Waiter<'_>, Denied> {
        self.waiter(ticket, n, wait)
    }
}

/// What a request costs at one limit. [`AllOf`] has an example.
#[derive(Clone, Copy)]
#[must_use = "nothing is taken until an `AllOf` acquires it"]
pub struct Cost<'a> {
    limit: &'a dyn AnyBucket,
    tokens: u64,
}

impl fmt::Debug for Cost<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cost").field("tokens", &self.tokens).finish_non_exhaustive()
    }
}

impl<C: Clock, S: Storage> TokenBucket<C, S> {
    /// Names `n` tokens of this bucket as one part of an [`AllOf`].
    pub fn cost(&self, n: u64) -> Cost<'_> {
        Cost { limit: self, tokens: n }
    }
}

/// One request against several limits, each with its own cost. It takes from all or from none.
///
/// A grant describes the limit with the fewest tokens left. A refusal describes the one with the
/// longest wait, and [`Denied::limit_index`] says which that is. Each limit stays usable alone.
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
    /// A request with these costs: an array, a slice or a `Vec`. List each limit once, or a
    /// refusal's wait may be too short.
    pub fn new(costs: L) -> Self {
        Self(costs, PhantomData)
    }
}

impl<'a, L: AsRef<[Cost<'a>]>> AllOf<L, Cost<'a>> {
    /// Takes every cost if every limit can meet its own. It takes no lock and allocates nothing,
    /// unless it loses a race and gives tokens back to a limit that has waiters.
    ///
    /// # Errors
    /// If any limit refuses. Tokens taken before a lost race are given back, less any that would
    /// have overflowed meanwhile.
    pub fn try_acquire(&self) -> Result<Granted, Denied> {
        let costs = self.0.as_ref();
        let refusal = |index: usize| {
            let Cost { limit, tokens } = costs[index];
            limit.check(tokens).err().map(|denied| denied.of_limit(index))
        };
        // The first limit needs no check, since nothing has been taken yet if it refuses.
        let others = (1..costs.len()).filter_map(refusal);
        match others.reduce(|worst, denied| denied.or_longer(Some(worst))) {
            Some(denied) => Err(denied.or_longer(refusal(0))),
            None => take_from(costs, 0),
        }
    }

    /// Waits until every limit can meet its cost, and takes them all at that moment.
    ///
    /// The request has one place in time at every limit, and is as fair and as cancel safe as
    /// [`TokenBucket::acquire`]. A long wait at one limit neither holds up the users of another nor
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
        let (mut waiters, indices) = self.waiters(wait)?;
        verdict(crate::wait::nonblocking::wait_on(&mut waiters).await)
            .map_err(|denied| reindex(denied, &indices))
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
            let (mut waiters, indices) = self.waiters(wait)?;
            verdict(blocking::block_on(&mut waiters)).map_err(|denied| reindex(denied, &indices))
        })
    }

    fn at_hand(&self) -> Option<Verdict> {
        match self.try_acquire() {
            Err(denied) if denied.reason() != Reason::ExceedsCapacity => None,
            verdict => Some(verdict),
        }
    }

    /// One waiter for each bucket that has a cost, and the index under which it was first listed.
    fn waiters(&self, wait: Wait) -> Result<(Vec<Waiter<'a>>, Vec<usize>), Denied> {
        let ticket = Ticket::new(wait.urgent);
        let (mut waiters, mut indices) = (Vec::<Waiter<'a>>::new(), Vec::new());
        for (index, cost) in self.0.as_ref().iter().enumerate().filter(|(_, cost)| cost.tokens > 0)
        {
            let waiter =
                cost.limit.waiter(ticket, cost.tokens, wait).map_err(|d| d.of_limit(index))?;
            match waiters.iter_mut().find(|other| std::ptr::eq(&*other.state, &*waiter.state)) {
                Some(twin) => twin.claim.tokens = twin.claim.tokens.saturating_add(cost.tokens),
                None => {
                    waiters.push(waiter);
                    indices.push(index);
                }
            }
        }
        Ok((waiters, indices))
    }
}

fn reindex(denied: Denied, indices: &[usize]) -> Denied {
    denied.of_limit(indices[denied.limit_index()])
}

/// Takes `costs[index..]`, all or none. The stack keeps what each would need to give back.
fn take_from(costs: &[Cost<'_>], index: usize) -> Verdict {
    let Some(Cost { limit, tokens }) = costs.get(index) else {
        return Ok(Granted::UNLIMITED);
    };
    let (granted, before) = limit.take(*tokens).map_err(|denied| denied.of_limit(index))?;
    let others = take_from(costs, index + 1).inspect_err(|_| limit.give_back(*tokens, before))?;
    Ok(granted.or_tighter(others))
}
