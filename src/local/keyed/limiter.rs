//! [`KeyedLimiter`]: a bucket for each key.

use std::fmt;
use std::hash::BuildHasher;

use super::key::OwnedKey;
use super::map::{Map, SHARDS};
use super::promoted::convert;
use super::sweep::Sweeper;
use crate::clock::{Clock, DefaultClock};
#[cfg(doc)]
use crate::local::bucket::TokenBucket;
use crate::quota::Quota;
use crate::sync::{Mutex, lock};
use crate::wait::DEFAULT_MAX_WAITERS;
use crate::word::{Slots, Step};

const DEFAULT_MAX_KEYS: usize = 10_000_000;

/// A bucket for each user, API key or address.
///
/// Each key keeps the [guarantees](TokenBucket#guarantees) of a [`TokenBucket`], with these
/// differences:
///
/// - A known key's decision takes no lock and allocates nothing. A new key, or one whose call names
///   another quota than its last, takes a lock that 1 in 512 keys share.
/// - A key that is full is the same as one that is absent, so full keys are dropped, and that never
///   changes a verdict. An occasional call does a share of this, for about one shard's keys. There
///   is no thread, so a limiter that nobody calls keeps its memory.
/// - Past [a limit](Self::with_max_keys) on keys that are not full, new keys are refused.
///
/// Keys are compared exactly, and the default hasher is randomly keyed.
///
/// ```
/// use tokenwell::{KeyedLimiter, Quota};
///
/// let limiter = KeyedLimiter::<String>::new(Quota::per_minute(2)?);
/// assert!(limiter.try_acquire("alice", 2).is_ok());
/// assert!(limiter.try_acquire("alice", 1).is_err());
/// assert!(limiter.try_acquire("bob", 1).is_ok());
/// # Ok::<(), tokenwell::QuotaError>(())
/// ```
pub struct KeyedLimiter<K, C = DefaultClock, S = ahash::RandomState> {
    pub(super) map: Map<K, S>,
    pub(super) slots: Slots,
    pub(super) sweeper: Sweeper,
    /// The setters' lock, which takers never touch.
    quota: Mutex<Quota>,
    pub(super) max_keys: usize,
    pub(super) max_waiters: u32,
    pub(super) clock: C,
}

impl<K: OwnedKey> KeyedLimiter<K> {
    /// A limiter on the [`DefaultClock`], with `quota` for each key.
    pub fn new(quota: Quota) -> Self {
        Self::with_clock(quota, DefaultClock::new())
    }
}

impl<K: OwnedKey, C: Clock> KeyedLimiter<K, C> {
    /// A limiter on `clock`.
    ///
    /// ```
    /// # use tokenwell::{KeyedLimiter, ManualClock, Quota};
    /// let limiter = KeyedLimiter::<u64, _>::with_clock(Quota::per_second(5)?, ManualClock::new());
    /// assert_eq!(limiter.try_acquire(&7, 2)?.remaining(), 3);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn with_clock(quota: Quota, clock: C) -> Self {
        Self::with_clock_and_hasher(quota, clock, ahash::RandomState::new())
    }
}

impl<K: OwnedKey, C: Clock, S: BuildHasher + Sync> KeyedLimiter<K, C, S> {
    /// A limiter on `clock` with another hasher, which must mix all 64 bits of its result.
    ///
    /// ```
    /// # use tokenwell::{DefaultClock, KeyedLimiter, Quota};
    /// let (clock, siphash) = (DefaultClock::new(), std::hash::RandomState::new());
    /// let limiter = KeyedLimiter::<u64, _, _>::with_clock_and_hasher("5/s".parse()?, clock, siphash);
    /// assert!(limiter.try_acquire(&7, 5).is_ok());
    /// # Ok::<(), tokenwell::QuotaError>(())
    /// ```
    pub fn with_clock_and_hasher(quota: Quota, clock: C, hasher: S) -> Self {
        Self {
            map: Map::new(hasher),
            slots: Slots::new(quota.scale),
            sweeper: Sweeper::new(clock.now_nanos()),
            quota: Mutex::new(quota),
            max_keys: DEFAULT_MAX_KEYS,
            max_waiters: DEFAULT_MAX_WAITERS,
            clock,
        }
    }

    /// This limiter with room for `max_keys`, in place of 10 million. Past that, a request on a new
    /// key is refused with [`Reason::TooManyKeys`](crate::Reason::TooManyKeys), and known keys go
    /// on as before. A charge, a pause or a lowered balance is still recorded, and `check`
    /// answers as if there were room.
    ///
    /// ```
    /// # use tokenwell::{KeyedLimiter, Reason};
    /// let limiter = KeyedLimiter::<u64>::new("5/h".parse()?).with_max_keys(1);
    /// limiter.try_acquire(&1, 1)?;
    /// assert_eq!(limiter.try_acquire(&2, 1).unwrap_err().reason(), Reason::TooManyKeys);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[must_use]
    pub fn with_max_keys(self, max_keys: usize) -> Self {
        Self { max_keys, ..self }
    }

    /// As [`TokenBucket::with_max_waiters`], for each key.
    ///
    /// ```
    /// # use tokenwell::{KeyedLimiter, Reason};
    /// let limiter = KeyedLimiter::<u64>::new("1/h".parse()?).with_max_waiters(0);
    /// limiter.bucket(&1).acquire_blocking(1)?;
    /// let denied = limiter.bucket(&1).acquire_blocking(1).unwrap_err();
    /// assert_eq!(denied.reason(), Reason::TooManyWaiters);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[must_use]
    pub fn with_max_waiters(self, max_waiters: u32) -> Self {
        Self { max_waiters, ..self }
    }

    /// Changes the quota of every key that has none of its own, as [`TokenBucket::set_quota`] does,
    /// except that a full key is full under the new quota too. It takes time in proportion to the
    /// keys, and known keys never block on it.
    ///
    /// ```
    /// # use tokenwell::{KeyedLimiter, ManualClock, Quota};
    /// let limiter = KeyedLimiter::<u64, _>::with_clock(Quota::per_hour(10)?, ManualClock::new());
    /// limiter.try_acquire(&1, 4)?;
    /// limiter.set_quota(Quota::per_hour(100)?);
    /// assert_eq!([1, 2].map(|key| limiter.bucket(&key).available()), [6.0, 100.0]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn set_quota(&self, quota: Quota) {
        let mut current = lock(&self.quota);
        if std::mem::replace(&mut *current, quota) == quota {
            return;
        }
        let (generation, mut waited_on) = (self.slots.stage(quota.scale), Vec::new());
        let rescale = |old| Step::Write(convert(old, generation, quota.scale).word(), ());
        for index in 0..SHARDS {
            let guard = &crossbeam_epoch::pin();
            let mut shard = self.map.lock(index, guard);
            *shard.generation() = generation;
            for (_, entry) in shard.iter() {
                match entry.shared(guard) {
                    None => _ = entry.bare(&self.slots).update(&self.clock, rescale),
                    Some(promoted) if promoted.is_under(None) => {
                        promoted.set_quota(&self.clock, None, quota.scale);
                        waited_on.push(std::sync::Arc::clone(&promoted));
                    }
                    Some(_) => {}
                }
            }
        }
        drop(current);
        waited_on.iter().for_each(|promoted| promoted.state.review_waiters(&self.clock));
    }
}

impl<K, C, S> KeyedLimiter<K, C, S> {
    /// The quota of every key that has none of its own.
    ///
    /// ```
    /// # use tokenwell::KeyedLimiter;
    /// assert_eq!(KeyedLimiter::<u64>::new("5/h".parse()?).quota().capacity(), 5);
    /// # Ok::<(), tokenwell::QuotaError>(())
    /// ```
    pub fn quota(&self) -> Quota {
        *lock(&self.quota)
    }

    /// How many keys are held, including full ones that have not been dropped yet.
    ///
    /// ```
    /// # use tokenwell::KeyedLimiter;
    /// let limiter = KeyedLimiter::<u64>::new("5/h".parse()?);
    /// assert!(limiter.is_empty());
    /// limiter.try_acquire(&7, 1)?;
    /// assert_eq!(limiter.len(), 1);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn len(&self) -> usize {
        self.map.len()
    }

    /// Whether [`len`](Self::len) is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

impl<K, C, S> fmt::Debug for KeyedLimiter<K, C, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KeyedLimiter")
            .field("quota", &self.quota())
            .field("len", &self.len())
            .finish_non_exhaustive()
    }
}
