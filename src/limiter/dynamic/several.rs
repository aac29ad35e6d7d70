//! Several limits behind [`Limiter`], all or nothing, wherever each is kept.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;
use tokio::time::{Instant, sleep};

use super::any_cost::{Kept, RemoteCost};
use super::interface::Limiter;
use super::key::Key;
use super::permit::{PaidAt, Permit};
use super::refusal::Refusal;
use crate::limiter::all_of::{AllOf, take_before};
use crate::local::Cost;
use crate::quota::Quota;
use crate::verdict::{Denied, Granted, Reason};
use crate::wait::Wait;

/// The longest that a request on limits in two places sleeps, since neither can wake it.
const POLL: Duration = Duration::from_millis(250);

/// What a request costs at one bucket of a [`Limiter`], for an [`AllOf`].
///
/// ```
/// use tokenwell::{AllOf, Store};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let store = Store::memory();
/// let customers = store.limiter("customers", "100/h".parse()?)?;
/// let overall = store.limiter("overall", "150/h".parse()?)?;
/// let request = |name| AllOf::new([customers.bucket(name).cost(80), overall.bucket("all").cost(80)]);
///
/// request("acme").try_acquire().await?;
/// assert!(request("globex").try_acquire().await.is_err());
/// assert_eq!(customers.bucket("globex").available().await?, 100.0); // the refusal cost nothing
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use = "nothing is taken until an `AllOf` acquires it"]
pub struct LimiterCost<'a> {
    pub(super) limiter: &'a Arc<dyn Limiter>,
    /// `None` if the key is too long.
    pub(super) key: Option<Cow<'a, Key>>,
    pub(super) quota: Option<Quota>,
    pub(super) tokens: u64,
}

/// For limits behind the trait [`Limiter`]. They may be in this process, in Redis, or some in each.
impl<'a, L: AsRef<[LimiterCost<'a>]>> AllOf<L, LimiterCost<'a>> {
    /// Takes every cost if every limit can meet its own. [`LimiterCost`] has an example.
    ///
    /// # Errors
    /// [`Refusal::Denied`] if any limit refuses. Nothing was taken then.
    pub async fn try_acquire(&self) -> Result<Granted, Refusal> {
        Sorted::new(self.0.as_ref())?.take(None).await
    }

    /// Waits until every limit can meet its cost, and takes them all at that moment.
    ///
    /// A request with limits both in this process and in Redis keeps no place in their queues: it
    /// tries again when its tokens are due.
    pub async fn acquire(&self) -> Result<Granted, Refusal> {
        self.acquire_with(Wait::forever()).await
    }

    /// `acquire` with a longest wait, or in the urgent lane.
    pub async fn acquire_with(&self, wait: Wait) -> Result<Granted, Refusal> {
        Sorted::new(self.0.as_ref())?.take(Some(wait)).await
    }

    /// `try_acquire` for costs that are estimates. [`Permit`] has an example.
    pub async fn try_reserve(&self) -> Result<Permit, Refusal> {
        reserve(self.0.as_ref(), None).await
    }

    /// `acquire` for costs that are estimates.
    pub async fn reserve(&self) -> Result<Permit, Refusal> {
        self.reserve_with(Wait::forever()).await
    }

    /// `acquire_with` for costs that are estimates.
    pub async fn reserve_with(&self, wait: Wait) -> Result<Permit, Refusal> {
        reserve(self.0.as_ref(), Some(wait)).await
    }
}

async fn reserve(costs: &[LimiterCost<'_>], wait: Option<Wait>) -> Result<Permit, Refusal> {
    let sorted = Sorted::new(costs)?;
    let granted = sorted.take(wait).await?;
    let (mut here, mut elsewhere) =
        (sorted.here_at.iter().zip(&sorted.here).peekable(), sorted.elsewhere.into_iter());
    let paid = |(index, cost): (usize, &LimiterCost<'_>)| {
        let paid = match here.next_if(|(at, _)| **at == index) {
            Some((_, here)) => PaidAt::Here(
                Arc::clone(cost.limiter),
                cost.key.as_deref()?.clone(),
                here.bucket().plan(),
            ),
            None => PaidAt::Elsewhere(elsewhere.next()?),
        };
        Some((paid, cost.tokens))
    };
    Ok(Permit::new(granted, costs.iter().enumerate().filter_map(paid)))
}

/// A request's costs by where they are kept, and the places at which the caller listed them.
#[derive(Default)]
struct Sorted<'a> {
    here: SmallVec<[Cost<'a>; 2]>,
    here_at: SmallVec<[usize; 2]>,
    elsewhere: Vec<Box<dyn RemoteCost>>,
    elsewhere_at: Vec<usize>,
}

impl<'a> Sorted<'a> {
    fn new(costs: &'a [LimiterCost<'_>]) -> Result<Self, Refusal> {
        let mut sorted = Self::default();
        for (index, LimiterCost { limiter, key, quota, tokens }) in costs.iter().enumerate() {
            let key = key.as_deref().ok_or(Refusal::KeyTooLong)?;
            match limiter.cost_at(key, *tokens, quota.as_ref())?.0 {
                Kept::Here(cost) => _ = (sorted.here.push(cost), sorted.here_at.push(index)),
                Kept::Elsewhere(cost) => {
                    _ = (sorted.elsewhere.push(cost), sorted.elsewhere_at.push(index))
                }
            }
        }
        Ok(sorted)
    }

    async fn take(&self, wait: Option<Wait>) -> Result<Granted, Refusal> {
        match (&*self.here, &*self.elsewhere, wait) {
            (here, [], None) => Ok(AllOf::new(here).try_acquire()?),
            (here, [], Some(wait)) => Ok(Box::pin(AllOf::new(here).acquire_with(wait)).await?),
            ([], [first, ..], wait) => first.take_all(&self.elsewhere, wait).await,
            (_, _, wait) => Box::pin(self.take_from_both(wait)).await,
        }
    }

    async fn take_from_both(&self, wait: Option<Wait>) -> Result<Granted, Refusal> {
        let (start, listed) =
            (Instant::now(), |at: &[usize], no: Denied| no.of_limit(at[no.limit_index()]));
        loop {
            let elsewhere = async {
                match self.elsewhere[0].take_all(&self.elsewhere, None).await {
                    Err(Refusal::Denied(denied)) => Err(listed(&self.elsewhere_at, denied).into()),
                    result => result,
                }
            };
            let result =
                take_before(&self.here, |denied| listed(&self.here_at, denied), elsewhere).await;
            let (Err(Refusal::Denied(denied)), Some(wait)) = (&result, wait) else { return result };
            let Some(due) = denied.retry_after() else { return result };
            if wait
                .longest
                .is_some_and(|longest| start.elapsed() + due > Duration::from_nanos(longest))
            {
                return Err(denied.because(Reason::WaitTooLong).into());
            }
            sleep(due.min(POLL)).await;
        }
    }
}
