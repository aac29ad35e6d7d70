//! Lending one key as a bucket.

use std::borrow::Borrow;
use std::hash::BuildHasher;

use super::key::{BorrowedKey, OwnedKey};
use super::limiter::KeyedLimiter;
use super::lookup::Lookup;
use crate::clock::{Clock, DefaultClock};
use crate::local::bucket::TokenBucket;
use crate::quota::Quota;
use crate::verdict::{Denied, Granted};

/// One key of a [`KeyedLimiter`], with all the verbs of a [`TokenBucket`] but `set_quota`.
pub type KeyBucket<'a, K, Q = K, C = DefaultClock, S = ahash::RandomState> =
    TokenBucket<&'a C, Lookup<'a, K, C, S, Q>>;

impl<K: OwnedKey, C: Clock, S: BuildHasher + Sync> KeyedLimiter<K, C, S> {
    /// [`TokenBucket::try_acquire`] on the bucket of `key`, which may be any borrowed form of `K`.
    ///
    /// # Errors
    /// [`Denied`] says why and when to retry. Nothing was taken.
    #[inline]
    pub fn try_acquire<Q>(&self, key: &Q, n: u64) -> Result<Granted, Denied>
    where
        K: Borrow<Q>,
        Q: BorrowedKey<K> + ?Sized,
    {
        self.bucket(key).try_acquire(n)
    }

    /// The bucket of `key`, for every other verb. Lending it costs nothing.
    ///
    /// ```
    /// # use tokenwell::KeyedLimiter;
    /// let logins = KeyedLimiter::<String>::new("5/h".parse()?);
    /// logins.try_acquire("alice", 1)?;
    /// logins.bucket("alice").refund(1); // the password was right
    /// assert_eq!(logins.bucket("alice").available(), 5.0);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[inline]
    pub fn bucket<'a, Q: ?Sized>(&'a self, key: &'a Q) -> KeyBucket<'a, K, Q, C, S> {
        self.lend(key, None)
    }

    /// The bucket of `key` under its own `quota`, such as its plan's.
    ///
    /// A key has one balance. A call that names another quota than the last converts it, as
    /// [`set_quota`](Self::set_quota) does, so pass the quota with every call: one without it
    /// returns the key to the limiter's. `check` and `available` convert nothing. Such a key takes
    /// about 200 more bytes until it is dropped; other keys are no larger for it.
    ///
    /// ```
    /// # use tokenwell::{KeyedLimiter, Quota};
    /// let limiter = KeyedLimiter::<String>::new(Quota::per_hour(10)?);
    /// let pro = Quota::per_hour(1000)?;
    /// assert_eq!(limiter.bucket_with("alice", pro).try_acquire(100)?.remaining(), 900);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[inline]
    pub fn bucket_with<'a, Q: ?Sized>(
        &'a self,
        key: &'a Q,
        quota: Quota,
    ) -> KeyBucket<'a, K, Q, C, S> {
        self.lend(key, Some(quota))
    }

    #[inline(always)]
    pub(super) fn lend<'a, Q: ?Sized>(
        &'a self,
        key: &'a Q,
        quota: Option<Quota>,
    ) -> KeyBucket<'a, K, Q, C, S> {
        TokenBucket { clock: &self.clock, storage: Lookup { limiter: self, key, quota } }
    }
}
