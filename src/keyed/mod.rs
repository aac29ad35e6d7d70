//! [`KeyedLimiter`]: a bucket for each key.

mod entry;
mod linger;
mod lookup;
mod map;
mod promoted;
mod saved;
mod sweep;
mod table;

use std::borrow::Borrow;
use std::fmt;
use std::hash::{BuildHasher, Hash};

use lookup::Lookup;
use map::{Map, SHARDS};
pub(crate) use promoted::Promoted;
pub use saved::{RestoreError, SavedKey};
use sweep::Sweeper;

use crate::balance::{Balance, Step};
use crate::bucket::TokenBucket;
use crate::clock::{Clock, DefaultClock};
use crate::line::DEFAULT_MAX_WAITERS;
use crate::quota::Quota;
use crate::scale::Scale;
use crate::slots::Slots;
use crate::sync::{Mutex, lock};
use crate::verdict::{Denied, Granted};

const DEFAULT_MAX_KEYS: usize = 10_000_000;

/// What a [`KeyedLimiter`] needs of its keys. Every type with these traits has this one.
pub trait OwnedKey: Hash + Eq + Clone + Send + Sync + 'static {}

impl<K: Hash + Eq + Clone + Send + Sync + 'static> OwnedKey for K {}

/// A borrowed form of the key type `K`, such as `str` for `String`, or `K` itself. Every type that
/// can be turned into a `K` through [`ToOwned`] has this trait.
pub trait BorrowedKey<K>: Hash + Eq + Sync {
    /// The key to store, the first time that it is seen.
    fn to_key(&self) -> K;
}

impl<K, Q: Hash + Eq + Sync + ToOwned<Owned: Into<K>> + ?Sized> BorrowedKey<K> for Q {
    #[inline]
    fn to_key(&self) -> K {
        self.to_owned().into()
    }
}

/// One key of a [`KeyedLimiter`], with all the verbs of a [`TokenBucket`] but `set_quota`.
pub type KeyBucket<'a, K, Q = K, C = DefaultClock, S = ahash::RandomState> =
    TokenBucket<&'a C, Lookup<'a, K, C, S, Q>>;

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
    map: Map<K, S>,
    slots: Slots,
    sweeper: Sweeper,
    /// The setters' lock, which takers never touch.
    quota: Mutex<Quota>,
    max_keys: usize,
    max_waiters: u32,
    clock: C,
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
    fn lend<'a, Q: ?Sized>(
        &'a self,
        key: &'a Q,
        quota: Option<Quota>,
    ) -> KeyBucket<'a, K, Q, C, S> {
        TokenBucket { clock: &self.clock, storage: Lookup { limiter: self, key, quota } }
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

/// [`Balance::convert`] for a key. One that is full might have been dropped, so it stays full.
fn convert(old: Balance, generation: usize, scale: Scale) -> Balance {
    if old.units < old.scale.full() {
        old.convert(generation, scale)
    } else {
        Balance::full(generation, scale, old.now)
    }
}

/// Runs `free` once every guard that is pinned now has been dropped.
fn defer(guard: &crossbeam_epoch::Guard, free: impl FnOnce() + Send + 'static) {
    // Loom's types cannot be dropped after their model has ended, so its runs leak.
    if cfg!(not(tokenwell_loom)) {
        guard.defer(free);
    }
}
