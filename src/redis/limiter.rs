//! [`RedisLimiter`]: one limit, with a bucket for each key.

use std::fmt;
use std::sync::{Arc, PoisonError, RwLock};

use super::error::Error;
use super::fallback::{Fallback, OnOutage};
use super::key;
use super::level::{Carried, Naming, Terms};
use super::store::RedisStore;
use crate::limiter::dynamic::name::check_limit_name;
use crate::quota::Quota;
use crate::wait::DEFAULT_MAX_WAITERS;

/// How many changes of quota a key can miss, and still go through each.
const MAX_CHANGES: usize = 3;

/// A token bucket for each key, kept in Redis and shared by every process that uses it.
///
/// Clones share the connection, the quota and the fallback.
///
/// ```no_run
/// use tokenwell::{Quota, redis::RedisLimiter};
///
/// # async fn run() -> Result<(), Box<dyn std::error::Error>> {
/// let limiter = RedisLimiter::connect("redis://127.0.0.1", "api", Quota::per_hour(10)?).await?;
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
    quota: RwLock<(Quota, Carried)>,
}

impl RedisStore {
    /// The limit called `name`. Limiters with the same prefix and name share their buckets, in any
    /// process and under any quota, and no others do. [`RedisStore`] has an example.
    ///
    /// # Errors
    /// Unless the name is 1 to 128 ASCII letters, digits, `-`, `_`, `.`, `@` and `/`.
    pub fn limiter(&self, name: &str, quota: Quota) -> Result<RedisLimiter, Error> {
        check_limit_name(name).map_err(Error::Invalid)?;
        let (key_start, quota) =
            (key::start(&self.0.prefix, name), RwLock::new((quota, self.set_now(quota, &[]))));
        Ok(RedisLimiter {
            limit: Arc::new(NamedLimit { store: self.clone(), key_start, quota }),
            fallback: Arc::default(),
            max_waiters: DEFAULT_MAX_WAITERS,
        })
    }

    /// `quota` as a limiter's from this moment on, after the `earlier` ones.
    fn set_now(&self, quota: Quota, earlier: &[(Terms, u64)]) -> Carried {
        let (terms, now) = (Terms::of(quota), self.0.router.settings.clock.now_nanos());
        let recent = &earlier[earlier.len().saturating_sub(MAX_CHANGES)..];
        Carried {
            terms,
            naming: Naming::Unnamed,
            changes: [recent, &[(terms, now)]].concat().into(),
        }
    }
}

impl RedisLimiter {
    /// The limit called `name`, on a connection of its own to `url`, with default settings. It is
    /// short for [`RedisStore::builder`] and [`RedisStore::limiter`], so it succeeds while the server
    /// is down, and goes on trying.
    ///
    /// # Errors
    /// As for those two.
    pub async fn connect(url: &str, name: &str, quota: Quota) -> Result<Self, Error> {
        RedisStore::builder(url).connect().await?.limiter(name, quota)
    }

    /// This limiter with a copy of `fallback`.
    pub(crate) fn with_fallback(self, fallback: &Fallback) -> Self {
        Self { fallback: Arc::new(fallback.with_policy(fallback.policy)), ..self }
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
    /// Keys that have no quota of their own change over as they do
    /// [in process](crate::KeyedLimiter::set_quota), as of this moment. Redis is told with each key's
    /// next call.
    ///
    /// ```no_run
    /// # fn run(limiter: tokenwell::redis::RedisLimiter) -> Result<(), tokenwell::QuotaError> {
    /// limiter.set_quota("50/s".parse()?);
    /// assert_eq!(limiter.quota().capacity(), 50);
    /// # Ok(()) }
    /// ```
    pub fn set_quota(&self, quota: Quota) {
        let mut current = self.limit.quota.write().unwrap_or_else(PoisonError::into_inner);
        if std::mem::replace(&mut current.0, quota) != quota {
            current.1 = self.store().set_now(quota, &current.1.changes);
            drop(current);
            self.store().0.queues.wake_all(&self.limit.key_start);
        }
    }

    /// The quota of every key that has none of its own. [`set_quota`](Self::set_quota) has an example.
    pub fn quota(&self) -> Quota {
        self.limit.quota.read().unwrap_or_else(PoisonError::into_inner).0
    }

    pub(super) fn carried(&self) -> Carried {
        self.with_carried(Carried::clone)
    }

    /// Lends what [`Self::carried`] would copy. `look` holds up `set_quota`.
    pub(super) fn with_carried<T>(&self, look: impl FnOnce(&Carried) -> T) -> T {
        look(&self.limit.quota.read().unwrap_or_else(PoisonError::into_inner).1)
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
