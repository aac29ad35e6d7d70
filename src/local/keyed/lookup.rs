//! One key as a bucket's storage: finding its word, and adding or promoting it where needed.

use std::borrow::Borrow;
use std::hash::BuildHasher;
use std::sync::Arc;

use crossbeam_epoch::Guard;

use super::entry::Entry;
use super::key::{BorrowedKey, OwnedKey};
use super::limiter::KeyedLimiter;
use super::map::{Shard, shard_of};
use super::promoted::{Promoted, convert};
use crate::clock::Clock;
use crate::local::storage::{Access, Storage};
use crate::quota::{Quota, Scale};
use crate::sync::Ordering;
use crate::verdict::{Denied, Reason, Standing};
use crate::wait::{BucketRef, BucketState, NEVER_RETIRED, Outcome, Pinned};
use crate::word::{Balance, Word, out_of_line};

/// What a key that finds no room is told to wait, in nanoseconds.
const RETRY_FOR_ROOM: u64 = 1_000_000_000;

/// The storage of a bucket that a [`KeyedLimiter`] lends.
#[expect(missing_debug_implementations, reason = "the bucket that holds it prints it")]
pub struct Lookup<'a, K, C, S, Q: ?Sized> {
    pub(super) limiter: &'a KeyedLimiter<K, C, S>,
    pub(super) key: &'a Q,
    pub(super) quota: Option<Quota>,
}

impl<K, C, S, Q> Storage for Lookup<'_, K, C, S, Q>
where
    K: OwnedKey + Borrow<Q>,
    C: Clock,
    S: BuildHasher + Sync,
    Q: BorrowedKey<K> + ?Sized,
{
    #[inline(always)]
    fn visit<T>(&self, access: Access<T>, op: impl Fn(BucketRef<'_>) -> Outcome<T>) -> T {
        let Self { limiter, key, quota } = *self;
        let hash = limiter.map.hash(key);
        let guard = &crossbeam_epoch::pin();
        let entry =
            limiter.map.table(shard_of(hash), guard).and_then(|table| table.find(hash, key));
        let quick = match (entry, quota) {
            (Some(entry), None) => op(entry.bare(&limiter.slots)),
            (Some(entry), Some(_)) => self.try_promoted(entry, guard, &op),
            (None, _) => None,
        };
        let (out, now) = match quick {
            Some(done) => done,
            None => out_of_line(move || {
                Self { limiter, key, quota }.visit_slowly(hash, entry.is_some(), guard, access, op)
            }),
        };
        limiter.sweeper.tidy(&limiter.map, &limiter.slots, now, guard);
        out
    }

    fn pin(&self, may_refuse: bool) -> Result<Pinned<'_>, Denied> {
        let (hash, guard) = (self.limiter.map.hash(self.key), &crossbeam_epoch::pin());
        loop {
            let mut shard = self.limiter.map.lock(shard_of(hash), guard);
            let (entry, scale) = (shard.find(hash, self.key), self.scale(&mut shard));
            if let Some(entry) = entry.filter(|entry| !entry.is_gone()) {
                return Ok(Pinned::Key(self.promote(shard, entry, guard)));
            }
            let now = self.limiter.clock.now_nanos();
            let full = Balance::full(
                *shard.generation(),
                self.limiter.slots.get(*shard.generation()),
                now,
            );
            match self.insert(&mut shard, hash, entry, may_refuse, now, || full.word()) {
                Some(entry) => return Ok(Pinned::Key(self.promote(shard, entry, guard))),
                None => self.make_room(shard, scale, guard)?,
            }
        }
    }

    fn quota(&self) -> Quota {
        self.quota.unwrap_or_else(|| self.limiter.quota())
    }
}

impl<K, C, S, Q> Lookup<'_, K, C, S, Q>
where
    K: OwnedKey + Borrow<Q>,
    C: Clock,
    S: BuildHasher + Sync,
    Q: BorrowedKey<K> + ?Sized,
{
    /// The quota of this call.
    #[inline]
    fn scale(&self, shard: &mut Shard<'_, K, S>) -> Scale {
        self.quota.map_or_else(|| self.limiter.slots.get(*shard.generation()), |quota| quota.scale)
    }

    /// Runs `op` if the entry is promoted, and under the quota of this call.
    #[inline(always)]
    fn try_promoted<T>(
        &self,
        entry: &Entry,
        guard: &Guard,
        op: &impl Fn(BucketRef<'_>) -> Outcome<T>,
    ) -> Outcome<T> {
        op(entry
            .promoted(guard)
            .filter(|promoted| promoted.is_under(self.quota))?
            .state
            .bucket_ref())
    }

    /// Follows a key that is promoted, or on its way to a new table, still with no lock.
    fn try_known<T>(
        &self,
        hash: u64,
        guard: &Guard,
        op: &impl Fn(BucketRef<'_>) -> Outcome<T>,
    ) -> Outcome<T> {
        for table in self.limiter.map.tables(shard_of(hash), guard) {
            let entry = table.find(hash, self.key)?;
            let bare = self.quota.is_none().then(|| op(entry.bare(&self.limiter.slots))).flatten();
            let done = bare.or_else(|| self.try_promoted(entry, guard, op));
            if done.is_some() || !entry.has_moved() {
                return done;
            }
        }
        None
    }

    fn visit_slowly<T>(
        self,
        hash: u64,
        mut known: bool,
        guard: &Guard,
        access: Access<T>,
        op: impl Fn(BucketRef<'_>) -> Outcome<T>,
    ) -> (T, u64) {
        let KeyedLimiter { map, slots, clock, max_waiters, .. } = self.limiter;
        loop {
            if let Some(done) = known.then(|| self.try_known(hash, guard, &op)).flatten() {
                return done;
            }
            let mut shard = map.lock(shard_of(hash), guard);
            let (entry, scale) = (shard.find(hash, self.key), self.scale(&mut shard));
            let start = match entry.filter(|entry| !entry.is_gone()) {
                None => Balance::full(0, scale, clock.now_nanos()),
                // Another caller added it first. Verbs may wake waiters, so let go of the lock.
                Some(entry) if entry.is_under(self.quota, guard) => {
                    known = true;
                    continue;
                }
                Some(entry) if matches!(access, Access::Read) => {
                    let balance = convert(entry.balance(slots, clock, guard), 0, scale);
                    let mut copy = BucketState::new(balance, *max_waiters);
                    if let Some(promoted) = entry.promoted(guard) {
                        copy.waiters = promoted.state.waiters.snapshot();
                    }
                    return op(copy.bucket_ref()).expect(NEVER_RETIRED);
                }
                Some(entry) => {
                    return op(self.promote(shard, entry, guard).state.bucket_ref())
                        .expect(NEVER_RETIRED);
                }
            };
            // The verb runs on a bucket of our own, which is stored only if the verb changed it.
            let state = BucketState::new(start, *max_waiters);
            let done = op(state.bucket_ref()).expect(NEVER_RETIRED);
            // Relaxed: no other thread has it.
            let word = Word(state.word.load(Ordering::Relaxed));
            let generation = *shard.generation();
            let stored = || match self.quota {
                None => word.in_generation(generation),
                quota => Entry::word_for(Promoted::new(state, quota)),
            };
            let may_refuse = matches!(access, Access::Take(_));
            if word == start.word()
                || self.insert(&mut shard, hash, entry, may_refuse, start.now, stored).is_some()
            {
                return done;
            }
            if let (Err(denied), Access::Take(refuse)) =
                (self.make_room(shard, scale, guard), &access)
            {
                return (refuse(denied), start.now);
            }
        }
    }

    /// Stores an absent key, in its old `entry` if it has one. `None` if there is no room.
    #[inline]
    fn insert<'g>(
        &self,
        shard: &mut Shard<'g, K, S>,
        hash: u64,
        entry: Option<&'g Entry>,
        may_refuse: bool,
        now: u64,
        word: impl FnOnce() -> Word,
    ) -> Option<&'g Entry> {
        shard
            .count_key(if may_refuse { self.limiter.max_keys } else { usize::MAX })
            .then_some(())?;
        let entry =
            entry.unwrap_or_else(|| shard.add(hash, self.key.to_key(), &self.limiter.slots, now));
        shard.fill(entry, word());
        Some(entry)
    }

    fn make_room(&self, shard: Shard<'_, K, S>, scale: Scale, guard: &Guard) -> Result<(), Denied> {
        drop(shard);
        let standing = Standing::timed(0, scale.capacity, RETRY_FOR_ROOM as i64);
        let denied = Denied::after(Reason::TooManyKeys, standing, RETRY_FOR_ROOM);
        let KeyedLimiter { sweeper, map, slots, clock, max_keys, .. } = self.limiter;
        sweeper
            .make_room(map, slots, clock.now_nanos(), *max_keys, guard)
            .then_some(())
            .ok_or(denied)
    }

    /// Gives a key that is present a state of its own, under the quota of this call, and pins it.
    fn promote(&self, mut shard: Shard<'_, K, S>, entry: &Entry, guard: &Guard) -> Arc<Promoted> {
        let KeyedLimiter { slots, clock, max_waiters, .. } = self.limiter;
        let promoted = entry.promote(slots.get(*shard.generation()), clock, *max_waiters, guard);
        if !promoted.is_under(self.quota) {
            promoted.set_quota(clock, self.quota, self.scale(&mut shard));
            drop(shard);
            promoted.state.review_waiters(clock);
        }
        promoted
    }
}
