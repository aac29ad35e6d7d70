//! The eight bytes that the table keeps for a key. They are one of four things:
//!
//! - A live word, under the limiter's quota.
//! - A retired word that points to a [`Promoted`] state, and owns one count of its `Arc`.
//! - [`GONE`]: the key was evicted, and may come back here.
//! - [`MOVED`]: the entry is in the next table, for good.
//!
//! Only the holder of the shard's lock changes an entry from one kind to another.
#![allow(unsafe_code, reason = "a pointer shares the word, so that ordinary keys stay small")]

use std::mem::ManuallyDrop;
use std::sync::Arc;

use crossbeam_epoch::Guard;

use super::garbage;
use super::promoted::Promoted;
use crate::clock::Clock;
use crate::quota::{Quota, Scale};
use crate::sync::{AtomicU64, Ordering};
use crate::wait::{BucketRef, BucketState, NEVER_RETIRED};
use crate::word::{Balance, Slots, Step, Word};

const GONE: Word = Word::retired(0);
const MOVED: Word = Word::retired(1);

/// An address is stored without its two lowest bits, which alignment makes zero.
const ADDRESS_SHIFT: u32 = 2;
const _: () = assert!(align_of::<Promoted>() >= 1 << ADDRESS_SHIFT);

/// The state that a word points to, if it does.
#[inline]
fn address(word: Word) -> Option<*const Promoted> {
    let payload = word.payload().filter(|_| word != GONE && word != MOVED)?;
    Some(std::ptr::with_exposed_provenance((payload << ADDRESS_SHIFT) as usize))
}

#[derive(Debug)]
pub(super) struct Entry(AtomicU64);

impl Entry {
    #[inline]
    pub(super) fn gone() -> Self {
        Self(AtomicU64::new(GONE.0))
    }

    /// Acquire pairs with `set` and `replace`. It makes visible the state that the word points to,
    /// or the table that it has moved to.
    #[inline]
    fn get(&self) -> Word {
        Word(self.0.load(Ordering::Acquire))
    }

    /// Fills an entry that is gone, or that nobody can reach yet.
    #[inline]
    pub(super) fn set(&self, word: Word) {
        self.0.store(word.0, Ordering::Release);
    }

    /// Relaxed on failure: the caller loads the word again.
    #[inline]
    fn replace(&self, seen: Word, next: Word) -> bool {
        self.0.compare_exchange(seen.0, next.0, Ordering::AcqRel, Ordering::Relaxed).is_ok()
    }

    #[inline]
    pub(super) fn is_gone(&self) -> bool {
        self.get() == GONE
    }

    pub(super) fn has_moved(&self) -> bool {
        self.get() == MOVED
    }

    /// The entry as a live word. Verbs on it fail if it is not one.
    #[inline(always)]
    pub(super) fn bare<'a>(&'a self, slots: &'a Slots) -> BucketRef<'a> {
        BucketRef { word: &self.0, slots, state: None }
    }

    #[inline]
    pub(super) fn promoted<'g>(&self, _: &'g Guard) -> Option<&'g Promoted> {
        // SAFETY: the entry's count is released only once every guard that could see it is gone.
        address(self.get()).map(|promoted| unsafe { &*promoted })
    }

    /// Whether a key that is present is under `quota`, or under the limiter's if that is `None`.
    pub(super) fn is_under(&self, quota: Option<Quota>, guard: &Guard) -> bool {
        self.promoted(guard).map_or(quota.is_none(), |promoted| promoted.is_under(quota))
    }

    /// The balance of a key that is present, in a shard whose lock is held.
    pub(super) fn balance(&self, slots: &Slots, clock: &impl Clock, guard: &Guard) -> Balance {
        let bucket =
            self.promoted(guard).map_or(self.bare(slots), |promoted| promoted.state.bucket_ref());
        bucket.update(clock, Step::Keep).expect(NEVER_RETIRED).0
    }

    /// The entry's own count, to clone or look at.
    pub(super) fn shared(&self, _: &Guard) -> Option<ManuallyDrop<Arc<Promoted>>> {
        // SAFETY: the address is from `Arc::into_raw`, and is kept alive as in `promoted`.
        address(self.get()).map(|promoted| ManuallyDrop::new(unsafe { Arc::from_raw(promoted) }))
    }

    /// A word that owns `promoted`.
    pub(super) fn word_for(promoted: Promoted) -> Word {
        Word::retired(Arc::into_raw(Arc::new(promoted)).expose_provenance() as u64 >> ADDRESS_SHIFT)
    }

    /// The state of a key that is present. A live word, which is under `scale`, is moved into one
    /// first, losing no take that races the move.
    pub(super) fn promote(
        &self,
        scale: Scale,
        clock: &impl Clock,
        max_waiters: u32,
        guard: &Guard,
    ) -> Arc<Promoted> {
        loop {
            let seen = self.get();
            if let Some(shared) = self.shared(guard) {
                return Arc::clone(&shared);
            }
            let balance = Balance::read(seen.in_generation(0), scale, clock.now_nanos());
            let next = Self::word_for(Promoted::new(BucketState::new(balance, max_waiters), None));
            if !self.replace(seen, next) {
                // SAFETY: nobody else has seen `next`.
                unsafe { release(next) };
            }
        }
    }

    /// Hands the word to `heir`. Callers look here first and at the heir only once this says so, so
    /// at every moment they can reach exactly one copy.
    #[inline]
    pub(super) fn move_to(&self, heir: &Self) {
        loop {
            let seen = self.get();
            heir.set(seen);
            if self.replace(seen, MOVED) {
                return;
            }
        }
    }

    /// Evicts the key if it has been full for `linger` nanoseconds at `now`, and nothing else holds
    /// it. Live words are under `scale`. A take that races this either fails the exchange here, or
    /// finds the key gone and starts a new bucket, as full as this one was.
    #[inline]
    pub(super) fn evict(&self, scale: Scale, now: u64, linger: u64, guard: &Guard) -> bool {
        let is_idle = |balance: Balance| balance.banked(linger).units == balance.ceiling(linger);
        let seen = self.get();
        if seen.payload().is_none() {
            return is_idle(Balance::read(seen, scale, now)) && self.replace(seen, GONE);
        }
        // Counts are cloned only under the shard's lock, so a count of one cannot rise meanwhile.
        let Some(promoted) = self.shared(guard).filter(|shared| Arc::strong_count(shared) == 1)
        else {
            return false;
        };
        // Pairs with the Release of the last other count, so that a pause set through it is seen.
        std::sync::atomic::fence(Ordering::Acquire);
        let retire =
            |balance| if is_idle(balance) { Step::Write(GONE, true) } else { Step::Keep(false) };
        if promoted.state.waiters.paused_for(now) > 0 || !promoted.state.update(&At(now), retire) {
            return false;
        }
        self.set(GONE);
        // SAFETY: the entry no longer points to the state, and this waits for those who saw it.
        garbage::defer(guard, move || unsafe { release(seen) });
        true
    }

    /// Releases what the entry owns.
    ///
    /// # Safety
    /// Nobody may use the entry, or anything borrowed from it, again.
    pub(super) unsafe fn clear(&self) {
        // SAFETY: passed on to the caller.
        unsafe { release(self.get()) };
    }
}

/// # Safety
/// The word's count, if it has one, must not be used again.
unsafe fn release(word: Word) {
    if let Some(promoted) = address(word) {
        // SAFETY: the address is from `Arc::into_raw`.
        drop(unsafe { Arc::from_raw(promoted) });
    }
}

/// A reading that was taken earlier. It can only make a key look less full.
struct At(u64);

impl Clock for At {
    fn now_nanos(&self) -> u64 {
        self.0
    }
}
