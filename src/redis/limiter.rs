//! [`RedisLimiter`]: one limit, with a bucket for each key.

use std::fmt;
use std::sync::{Arc, PoisonError, RwLock};

use super::error::Error;
use super::fallback::{Fallback, OnOutage};
use super::key::{self, check_name};
use super::level::Terms;
use super::store::RedisStore;
use crate::quota::Quota;
use crate::wait::DEFAULT_MAX_WAITERS;

/// A token bucket for each key, kept in Redis and shared by every process that uses it.
///
/// Clones share the connection, the quota and the fallback.
///
/// ```no_run
/// use tokenwell::{Quota, redis::RedisLimiter};
///
/// # async fn run() -> Result<(), Box<dyn std::error::Error>> {
/// let limiter = RedisLimiter::connect("redis://127.0.0.1", Quota::per_hour(10)?).await?;
/// assert_eq!(limiter.try_acquire("alice", 7).await?.remaining(), 3);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct RedisLimiter {
    pub(super) limit: Arc<NamedLimit>,
    pub(super) fallback: Arc<Fallback>,
    pub(super) max_waiters: u32,
}

pub(super) struct NamedLimit {
    pub(super) store: RedisStore,
    pub(super) key_start: String,
    quota: RwLock<(Quota, Option<Terms>)>,
}

impl RedisStore {
    /// The limit called `name`. Limiters with the same prefix and name share their buckets, in any
    /// process and under any quota, and no others do. [`RedisStore`] has an example.
    ///
    /// # Errors
    /// Unless the name is 1 to 128 ASCII letters, digits, `-`, `_` and `.`.
    pub fn limiter(&self, name: &str, quota: Quota) -> Result<RedisLimiter, Error> {
        check_name("limiter name", name, "-_.")?;
        Ok(RedisLimiter::new(self.clone(), name, quota))
    }
}

impl RedisLimiter {
    /// A limiter on a connection of its own to `url`, as for [`RedisStore::builder`], with default
    /// settings. It succeeds while the server is down, and goes on trying.
    ///
    /// The limiter is named after `quota`, so it shares its buckets with all that connect with an
    /// equal quota, and with no others. Name it yourself, with [`RedisStore::limiter`], if two
    /// limits have equal quotas or if balances should outlast a change of quota between restarts.
    ///
    /// # Errors
    /// As for [`StoreBuilder::connect`](super::StoreBuilder::connect).
    pub async fn connect(url: &str, quota: Quota) -> Result<Self, Error> {
        // No name that a user gives has an `@`.
        let name = match Terms::of(quota) {
            Some(terms) => format!("{}@{}", terms.capacity, terms.rate()),
            None => "@unlimited".into(),
        };
        Ok(Self::new(RedisStore::builder(url).connect().await?, &name, quota))
    }

    pub(super) fn new(store: RedisStore, name: &str, quota: Quota) -> Self {
        let quota = RwLock::new((quota, Terms::of(quota)));
        let limit =
            Arc::new(NamedLimit { key_start: key::start(&store.0.prefix, name), store, quota });
        Self { limit, fallback: Arc::default(), max_waiters: DEFAULT_MAX_WAITERS }
    }

    /// This limiter with another answer to an outage than [`OnOutage::Fail`]. [`OnOutage`] has an
    /// example.
    #[must_use]
    pub fn on_outage(self, policy: OnOutage) -> Self {
        Self { fallback: Arc::new(self.fallback.with_policy(policy)), ..self }
    }

    /// This limiter with a function that is shown each error that no caller sees: an outage that
    /// [`OnOutage`] answered, or the failure of a [settlement](super::RedisBucket::settle). It runs within
    /// the call, so keep it short.
    ///
    /// ```no_run
    /// # fn run(limiter: tokenwell::redis::RedisLimiter) {
    /// let limiter = limiter.on_hidden_error(|error| eprintln!("rate limiter: {error}"));
    /// # }
    /// ```
    #[must_use]
    pub fn on_hidden_error(self, hook: impl Fn(&Error) + Send + Sync + 'static) -> Self {
        Self { fallback: Arc::new(self.fallback.with_hook(Arc::new(hook))), ..self }
    }

    /// This limiter with room for `max_waiters` in each lane of each key, in place of 1,000,000.
    /// More are refused with [`Reason::TooManyWaiters`](crate::Reason::TooManyWaiters).
    ///
    /// ```no_run
    /// # fn run(limiter: tokenwell::redis::RedisLimiter) {
    /// let limiter = limiter.with_max_waiters(100);
    /// # }
    /// ```
    #[must_use]
    pub fn with_max_waiters(self, max_waiters: u32) -> Self {
        Self { max_waiters, ..self }
    }

    /// Changes the quota of this limiter and its clones.
    ///
    /// Each bucket is converted by its next call: it refills at its old rate until then, and keeps
    /// its balance, clamped to the new capacity.
    ///
    /// ```no_run
    /// # fn run(limiter: tokenwell::redis::RedisLimiter) -> Result<(), tokenwell::QuotaError> {
    /// limiter.set_quota("50/s".parse()?);
    /// assert_eq!(limiter.quota().capacity(), 50);
    /// # Ok(()) }
    /// ```
    pub fn set_quota(&self, quota: Quota) {
        let new = (quota, Terms::of(quota));
        let mut current = self.limit.quota.write().unwrap_or_else(PoisonError::into_inner);
        let (old, _) = std::mem::replace(&mut *current, new);
        drop(current);
        if old != quota {
            self.store().0.queues.wake_all(&self.limit.key_start);
        }
    }

    /// The quota in force. [`set_quota`](Self::set_quota) has an example.
    pub fn quota(&self) -> Quota {
        self.limit.quota.read().unwrap_or_else(PoisonError::into_inner).0
    }

    pub(super) fn terms(&self) -> Option<Terms> {
        self.limit.quota.read().unwrap_or_else(PoisonError::into_inner).1
    }

    /// The store that this limiter is in. [`RedisStore::flush`] has an example.
    pub fn store(&self) -> &RedisStore {
        &self.limit.store
    }
}

impl fmt::Debug for RedisLimiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisLimiter")
            .field("keys", &format_args!("{}KEY}}", self.limit.key_start))
            .field("quota", &self.quota())
            .field("store", self.store())
            .finish_non_exhaustive()
    }
}
