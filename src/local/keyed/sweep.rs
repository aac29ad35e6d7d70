//! When full keys are dropped. Callers do it, a bounded share at a time, so there is no thread.

use std::hash::BuildHasher;

use crossbeam_epoch::Guard;

use super::flood::LINGER;
use super::key::OwnedKey;
use super::map::{Map, SHARDS};
use crate::sync::{AtomicU64, Mutex, Ordering, lock, try_lock};
use crate::word::Slots;

/// The least time between passes over all keys, in nanoseconds.
const REST: u64 = 1_000_000_000;

/// More rest for each live key, which keeps passes under a hundredth of one core.
const REST_PER_KEY: u64 = 1000;

/// At the limit of keys, the rest for each key that was looked at without making room.
const CROWDED_REST_PER_KEY: u64 = 50;

/// A call moves on to another shard only if it has looked at fewer keys than this.
const STEP: usize = 1024;

/// The times are Relaxed: a stale one only moves a step to another call.
#[derive(Default)]
pub(super) struct Sweeper {
    /// From this clock reading on, each call takes a step, until the pass is over.
    due: AtomicU64,
    crowded_due: AtomicU64,
    /// The next shard of the pass, and of the search for room.
    cursors: Mutex<[usize; 2]>,
}

impl Sweeper {
    pub(super) fn new(now: u64) -> Self {
        Self { due: AtomicU64::new(now.saturating_add(REST)), ..Self::default() }
    }

    /// Takes a step of the pass if one is due. It waits for no lock.
    #[inline(always)]
    pub(super) fn tidy<K: OwnedKey, S: BuildHasher>(
        &self,
        map: &Map<K, S>,
        slots: &Slots,
        now: u64,
        guard: &Guard,
    ) {
        if now >= self.due.load(Ordering::Relaxed) {
            self.continue_pass(map, slots, now, guard);
        }
    }

    #[cold]
    #[inline(never)]
    fn continue_pass<K: OwnedKey, S: BuildHasher>(
        &self,
        map: &Map<K, S>,
        slots: &Slots,
        now: u64,
        guard: &Guard,
    ) {
        let Some(mut cursors) = try_lock(&self.cursors) else { return };
        let (shards, _) = self.step(map, slots, cursors[0]..SHARDS, now, LINGER, guard);
        cursors[0] = (cursors[0] + shards) % SHARDS;
        if cursors[0] == 0 {
            let rest = REST.max(map.len() as u64 * REST_PER_KEY);
            self.due.store(now.saturating_add(rest), Ordering::Relaxed);
        }
    }

    /// At the limit of keys: looks for any that are full. Returns whether there is room now.
    #[cold]
    pub(super) fn make_room<K: OwnedKey, S: BuildHasher>(
        &self,
        map: &Map<K, S>,
        slots: &Slots,
        now: u64,
        max_keys: usize,
        guard: &Guard,
    ) -> bool {
        if now >= self.crowded_due.load(Ordering::Relaxed) {
            let mut cursors = lock(&self.cursors);
            let (shards, keys) =
                self.step(map, slots, cursors[1]..cursors[1] + SHARDS, now, 0, guard);
            cursors[1] = (cursors[1] + shards) % SHARDS;
            if map.len() >= max_keys {
                let rest = (keys + shards) as u64 * CROWDED_REST_PER_KEY;
                self.crowded_due.store(now.saturating_add(rest), Ordering::Relaxed);
            }
        }
        map.len() < max_keys
    }

    /// Sweeps the first few of `shards`, and returns how many shards and keys that was.
    fn step<K: OwnedKey, S: BuildHasher>(
        &self,
        map: &Map<K, S>,
        slots: &Slots,
        shards: std::ops::Range<usize>,
        now: u64,
        linger: u64,
        guard: &Guard,
    ) -> (usize, usize) {
        let (mut swept, mut keys) = (0, 0);
        for index in shards.map(|index| index % SHARDS) {
            if keys >= STEP {
                break;
            }
            swept += 1;
            if let Some(mut shard) =
                map.table(index, guard).and_then(|_| map.try_lock(index, guard))
            {
                keys += shard.used();
                shard.evict(slots, now, linger);
                shard.shrink();
            }
        }
        (swept, keys)
    }
}
