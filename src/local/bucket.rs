//! [`TokenBucket`] and its verbs that never wait.

use std::fmt;

use crossbeam_utils::CachePadded;

use super::storage::{Access, Own, Storage};
use crate::clock::{Clock, DefaultClock};
use crate::quota::Quota;
use crate::sync::{Mutex, lock};
use crate::verdict::{Denied, Granted};
use crate::wait::{BucketState, DEFAULT_MAX_WAITERS};
use crate::word::{Balance, Step};

/// An exact, lock-free token bucket. It starts full, and refills without a thread or a timer.
///
/// Every verb takes `&self`, so share it by reference or in an `Arc`. A keyed limiter lends each
/// of its keys as a `TokenBucket` too, which is what the second type parameter is for.
///
/// ```
/// use tokenwell::{Quota, TokenBucket};
///
/// struct Api {
///     limit: TokenBucket,
/// }
///
/// let api = Api { limit: TokenBucket::new(Quota::per_minute(2)?) };
/// assert!(api.limit.try_acquire(2).is_ok());
/// assert!(api.limit.try_acquire(1).is_err());
/// # Ok::<(), tokenwell::QuotaError>(())
/// ```
///
/// # Guarantees
/// For [`try_acquire`](Self::try_acquire) under one quota of capacity `C` and rate `r`, with no
/// waiters:
///
/// 1. **Exact.** It never refuses where an ideal bucket grants, however often it is polled. It
///    grants at most 2 ns early, plus 2^-54 of the time since the bucket was last full.
/// 2. **Never too many.** Under any interleaving, grants over a time `T` total at most `C + r*T`.
/// 3. **Never too few.** With capacity N, N racing callers that ask for 1 are all granted.
/// 4. **Lock-free.** It takes no lock, allocates nothing, and does not write the bucket to refuse.
/// 5. **Tight.** A lone caller is granted after [`Denied::retry_after`], and refused 1 ns sooner.
/// 6. **No panic**, on any argument or clock reading.
pub struct TokenBucket<C = DefaultClock, S = Own> {
    pub(crate) clock: C,
    pub(crate) storage: S,
}

impl TokenBucket {
    /// A full bucket on the [`DefaultClock`].
    ///
    /// ```
    /// # use tokenwell::{Quota, TokenBucket};
    /// assert_eq!(TokenBucket::new(Quota::per_second(10)?).available(), 10.0);
    /// # Ok::<(), tokenwell::QuotaError>(())
    /// ```
    pub fn new(quota: Quota) -> Self {
        Self::with_clock(quota, DefaultClock::new())
    }
}

impl<C: Clock> TokenBucket<C> {
    /// A full bucket on `clock`. [`ManualClock`](crate::ManualClock) has an example.
    pub fn with_clock(quota: Quota, clock: C) -> Self {
        let state =
            BucketState::new(Balance::full(0, quota.scale, clock.now_nanos()), DEFAULT_MAX_WAITERS);
        Self { storage: Own { state: CachePadded::new(state), quota: Mutex::new(quota) }, clock }
    }

    /// Changes the quota while the bucket is in use.
    ///
    /// The time so far refills at the old rate. The balance is kept, with its fraction or its debt,
    /// and clamped to the new capacity; after "unlimited" it is full. A change moves the balance by
    /// at most 1 ns of refill at each rate, and setting the same quota changes nothing. Takers never
    /// block on this, and see either quota whole.
    ///
    /// ```
    /// # use tokenwell::{ManualClock, Quota, TokenBucket};
    /// let bucket = TokenBucket::with_clock(Quota::per_second(10)?, ManualClock::new());
    /// bucket.try_acquire(4)?;
    /// bucket.set_quota(Quota::per_second(1000)?);
    /// assert_eq!(bucket.available(), 6.0);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn set_quota(&self, quota: Quota) {
        let mut current = lock(&self.storage.quota);
        if std::mem::replace(&mut *current, quota) != quota {
            self.storage.state.rescale(&self.clock, quota.scale, Balance::convert);
            drop(current);
            self.storage.state.review_waiters(&self.clock);
        }
    }
}

impl<C: Clock, S: Storage> TokenBucket<C, S> {
    /// Takes `n` tokens if the bucket holds them, beyond any that waiters are owed. Zero tokens are
    /// always granted.
    ///
    /// # Errors
    /// [`Denied`] says why and when to retry. Nothing was taken.
    ///
    /// ```
    /// # use tokenwell::{Quota, TokenBucket};
    /// let bucket = TokenBucket::new(Quota::per_hour(10)?);
    /// assert_eq!(bucket.try_acquire(7)?.remaining(), 3);
    /// assert!(bucket.try_acquire(7).unwrap_err().retry_after().is_some());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[inline]
    pub fn try_acquire(&self, n: u64) -> Result<Granted, Denied> {
        self.storage.visit(
            Access::Take(Err),
            #[inline(always)]
            move |bucket| bucket.take(&self.clock, n, |_, step| step),
        )
    }

    /// The verdict that [`try_acquire`](Self::try_acquire) would give, with nothing taken.
    ///
    /// ```
    /// # use tokenwell::{Quota, TokenBucket};
    /// let bucket = TokenBucket::new(Quota::per_hour(10)?);
    /// assert_eq!(bucket.check(7)?.remaining(), 3);
    /// assert_eq!(bucket.available(), 10.0);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[inline]
    pub fn check(&self, n: u64) -> Result<Granted, Denied> {
        self.storage
            .visit(Access::Read, |bucket| bucket.take(&self.clock, n, |_, step| step.dry_run()))
    }

    /// Takes as many whole tokens as are at hand, up to `n`, and returns how many.
    ///
    /// ```
    /// # use tokenwell::{Quota, TokenBucket};
    /// let bucket = TokenBucket::new(Quota::per_hour(10)?);
    /// assert_eq!([7, 7, 7].map(|n| bucket.try_acquire_up_to(n)), [7, 3, 0]);
    /// # Ok::<(), tokenwell::QuotaError>(())
    /// ```
    #[inline]
    #[must_use = "the tokens are spent"]
    pub fn try_acquire_up_to(&self, n: u64) -> u64 {
        self.storage.visit(Access::Take(|_| 0), |bucket| bucket.take_up_to(&self.clock, n))
    }

    /// The balance now, with its fraction: negative in debt, and infinite if unlimited. It includes
    /// tokens that waiters are owed or that a pause holds back.
    ///
    /// ```
    /// # use {std::time::Duration, tokenwell::{ManualClock, Quota, TokenBucket}};
    /// let clock = ManualClock::new();
    /// let bucket = TokenBucket::with_clock(Quota::per_second(1)?, clock.clone());
    /// bucket.try_acquire(1)?;
    /// clock.advance(Duration::from_millis(250));
    /// assert_eq!(bucket.available(), 0.25);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[inline]
    pub fn available(&self) -> f64 {
        self.storage
            .visit(Access::Read, |bucket| bucket.update(&self.clock, |b| Step::Keep(b.tokens())))
    }

    /// The quota in force.
    ///
    /// ```
    /// # use tokenwell::{Quota, TokenBucket};
    /// assert_eq!(TokenBucket::new(Quota::per_hour(10)?).quota().capacity(), 10);
    /// # Ok::<(), tokenwell::QuotaError>(())
    /// ```
    pub fn quota(&self) -> Quota {
        self.storage.quota()
    }

    /// Adds `n` tokens, up to the capacity.
    ///
    /// ```
    /// # use tokenwell::{Quota, TokenBucket};
    /// let bucket = TokenBucket::new(Quota::per_hour(10)?);
    /// bucket.try_acquire(3)?;
    /// bucket.refund(5);
    /// assert_eq!(bucket.available(), 10.0);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[inline]
    pub fn refund(&self, n: u64) {
        self.adjust(|balance| balance.refund(n));
    }

    /// Takes `n` tokens whatever the balance, for a cost that is known only afterwards. `n` may
    /// exceed the capacity. Debt saturates at ten years of refill (proportionally less at rates
    /// above 10^9 a second).
    ///
    /// ```
    /// # use tokenwell::{ManualClock, Quota, TokenBucket};
    /// let bucket = TokenBucket::with_clock(Quota::per_second(10)?, ManualClock::new());
    /// bucket.charge(25);
    /// assert_eq!(bucket.available(), -15.0);
    /// # Ok::<(), tokenwell::QuotaError>(())
    /// ```
    #[inline]
    pub fn charge(&self, n: u64) {
        self.adjust(|balance| balance.charge(n));
    }

    /// Sets the balance to `n`, or to the capacity if that is less.
    ///
    /// ```
    /// # use tokenwell::{Quota, TokenBucket};
    /// let bucket = TokenBucket::new(Quota::per_hour(10)?);
    /// bucket.set_available(0); // start empty
    /// assert!(bucket.try_acquire(1).is_err());
    /// # Ok::<(), tokenwell::QuotaError>(())
    /// ```
    #[inline]
    pub fn set_available(&self, n: u64) {
        self.adjust(|balance| balance.set_available(n));
    }

    /// Lowers the balance to `n` if it is higher. Use it to follow a provider's own count from
    /// replies that may arrive out of order.
    ///
    /// ```
    /// # use tokenwell::{ManualClock, Quota, TokenBucket};
    /// let bucket = TokenBucket::with_clock(Quota::per_hour(10)?, ManualClock::new());
    /// bucket.lower_to(4);
    /// bucket.lower_to(5); // an older reply
    /// assert_eq!(bucket.available(), 4.0);
    /// # Ok::<(), tokenwell::QuotaError>(())
    /// ```
    #[inline]
    pub fn lower_to(&self, n: u64) {
        self.adjust(|balance| balance.lower_to(n));
    }

    #[inline]
    pub(crate) fn adjust(&self, verb: impl Fn(Balance) -> Step<()>) {
        self.storage.visit(Access::Adjust, |bucket| bucket.adjust(&self.clock, &verb));
    }
}

impl<C: Clock, S: Storage> fmt::Debug for TokenBucket<C, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TokenBucket")
            .field("quota", &self.quota())
            .field("available", &self.available())
            .finish()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::ManualClock;
    use crate::sync::Ordering;

    #[test]
    fn calls_that_change_nothing_leave_the_word_alone() {
        let clock = ManualClock::new();
        let bucket = TokenBucket::with_clock(Quota::per_second(5).unwrap(), clock.clone());
        // Relaxed: there is one thread.
        let word = || bucket.storage.state.word.load(Ordering::Relaxed);
        let before = word();
        // Any write from now on would drop this overflow, and so change the word.
        clock.advance(Duration::from_secs(1));
        assert!(
            bucket.try_acquire(6).is_err()
                && bucket.check(5).is_ok()
                && bucket.try_acquire(0).is_ok()
        );
        bucket.refund(1);
        bucket.lower_to(5);
        bucket.set_quota(bucket.quota());
        assert_eq!(word(), before);
    }
}
