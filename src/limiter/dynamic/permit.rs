//! [`Permit`]: tokens taken on an estimate, and settled when the cost is known.

use std::sync::Arc;

use smallvec::SmallVec;

use super::any_cost::{AnyCost, Kept};
use super::interface::Limiter;
use super::key::Key;
use crate::quota::Quota;
use crate::verdict::Granted;

/// A grant whose cost is known only afterwards, at one limit or several.
///
/// Dropping it settles: each limit is refunded or charged the difference between its estimate and
/// its [cost](Self::set_cost). A cost that was never set stays at the estimate. It is `'static` and
/// `Send`, so it can ride in a response body, and settle when the client goes.
///
/// A charge may leave debt. If the key has had another quota named since, it stays on that. Redis is
/// told in the background, ahead of this process's later calls; [`Store::flush`](crate::Store::flush)
/// waits for that. A permit that a [fallback](Granted::is_fallback) granted refunds nothing, since
/// the store was never charged.
///
/// ```
/// use tokenwell::{AllOf, Store};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let store = Store::memory();
/// let calls = store.limiter("calls", "100/day".parse()?)?;
/// let words = store.limiter("words", "5000/day".parse()?)?;
///
/// let permit = words.bucket("acme").try_reserve(4000).await?;
/// permit.settle([900]);
///
/// let both = AllOf::new([calls.bucket("acme").cost(1), words.bucket("acme").cost(4000)]);
/// let mut permit = both.try_reserve().await?;
/// permit.set_cost(1, 100); // the words so far, as the reply streams
/// drop(permit); // the client has gone
/// assert_eq!(words.bucket("acme").check(0).await?.remaining(), 4000);
/// # Ok(()) }
/// ```
#[derive(Debug)]
#[must_use = "dropping it keeps the estimate"]
pub struct Permit {
    granted: Granted,
    estimates: SmallVec<[Estimate; 1]>,
}

#[derive(Debug)]
struct Estimate {
    limiter: Arc<dyn Limiter>,
    key: Key,
    quota: Option<Quota>,
    taken: u64,
    cost: u64,
}

impl Permit {
    pub(super) fn new(
        granted: Granted,
        taken: impl Iterator<Item = (Arc<dyn Limiter>, Key, Option<Quota>, u64)>,
    ) -> Self {
        let estimate =
            |(limiter, key, quota, taken)| Estimate { limiter, key, quota, taken, cost: taken };
        Self { granted, estimates: taken.map(estimate).collect() }
    }

    /// The verdict on the estimate.
    pub fn granted(&self) -> Granted {
        self.granted
    }

    /// Sets what one limit will be settled at. Limits are counted from 0, in the order listed.
    ///
    /// # Panics
    /// If the permit has no such limit.
    #[track_caller]
    pub fn set_cost(&mut self, limit_index: usize, cost: u64) {
        let limits = self.estimates.len();
        assert!(
            limit_index < limits,
            "the permit has {limits} limit(s), so none has the index {limit_index}"
        );
        self.estimates[limit_index].cost = cost;
    }

    /// Settles now, with a cost for each limit in the order listed.
    ///
    /// # Panics
    /// Unless there is exactly one cost for each limit.
    #[track_caller]
    pub fn settle(mut self, costs: impl AsRef<[u64]>) {
        let (limits, costs) = (self.estimates.len(), costs.as_ref());
        assert!(
            limits == costs.len(),
            "the permit has {limits} limit(s), but was given {} cost(s)",
            costs.len()
        );
        self.estimates.iter_mut().zip(costs).for_each(|(estimate, cost)| estimate.cost = *cost);
    }

    /// Gives back all that was taken, at every limit.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let logins = tokenwell::Store::memory().limiter("logins", "5/h".parse()?)?;
    /// let attempt = logins.bucket("alice").try_reserve(1).await?;
    /// attempt.refund(); // the password was right
    /// assert_eq!(logins.bucket("alice").available().await?, 5.0);
    /// # Ok(()) }
    /// ```
    pub fn refund(mut self) {
        self.estimates.iter_mut().for_each(|estimate| estimate.cost = 0);
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        // Charges go first. If a bucket is listed twice, a refund could otherwise overflow.
        let charges = self.estimates.iter().filter(|it| it.cost > it.taken);
        let refunds =
            self.estimates.iter().filter(|it| it.cost < it.taken && !self.granted.is_fallback());
        for Estimate { limiter, key, quota, taken, cost } in charges.chain(refunds) {
            match limiter.cost_at(key, *taken, quota.as_ref()) {
                Ok(AnyCost(Kept::Here(here))) => here.bucket().settle(*taken, *cost),
                Ok(AnyCost(Kept::Elsewhere(elsewhere))) => elsewhere.settle(*taken, *cost),
                // The same call succeeded when the estimate was taken.
                Err(_) => {}
            }
        }
    }
}
