//! A hash table of fixed size that is only ever added to, so that readers need no lock.
//!
//! Slots come in groups of eight, each with a word of one-byte tags. A tag is zero until its slot's
//! key has been written, and neither changes after that.
#![allow(unsafe_code, reason = "a key is written in place while other threads read its neighbours")]

use std::borrow::Borrow;
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::entry::Entry;
use crate::sync::{AtomicPtr, AtomicU64, Ordering, UnsafeCell, access};

const GROUP: usize = 8;
const LOW_BITS: u64 = u64::MAX / 0xff;
const HIGH_BITS: u64 = LOW_BITS << 7;

struct TableSlot<K> {
    entry: Entry,
    key: UnsafeCell<MaybeUninit<K>>,
}

pub(super) struct Table<K> {
    tags: Box<[AtomicU64]>,
    groups: Box<[[TableSlot<K>; GROUP]]>,
    /// The table that this one's entries are moving to, or null.
    pub(super) next: AtomicPtr<Self>,
}

// SAFETY: a key is written once, by one thread, before its tag lets others share it.
unsafe impl<K: Send + Sync> Sync for Table<K> {}

/// The slots whose byte has its high bit set in `mask`.
#[inline(always)]
fn marked(mut mask: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let slot = (mask != 0).then(|| mask.trailing_zeros() as usize / 8);
        mask &= mask.wrapping_sub(1);
        slot
    })
}

#[inline(always)]
fn tag(hash: u64) -> u64 {
    hash & 0x7f | 0x80
}

/// Starts loading `value` into the cache.
#[inline(always)]
fn prefetch<T>(_value: &T) {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: every x86-64 processor has SSE, and a prefetch changes nothing.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(std::ptr::from_ref(_value).cast()) };
    }
}

/// The slots whose tag is that of `hash`, and rarely a neighbour of one. None of them is empty.
#[inline(always)]
fn candidates(tags: u64, hash: u64) -> impl Iterator<Item = usize> {
    let differ = tags ^ (tag(hash) * LOW_BITS);
    // Marks every zero byte of `differ`. An empty slot's byte has its high bit set, so it is not marked.
    marked(differ.wrapping_sub(LOW_BITS) & !differ & HIGH_BITS)
}

impl<K> Table<K> {
    /// An empty table whose [`room`](Self::room) is at least `keys`.
    pub(super) fn with_room(keys: usize) -> Self {
        let groups = (keys * 5).div_ceil(4 * GROUP).max(1);
        let slot =
            |_| TableSlot { entry: Entry::gone(), key: UnsafeCell::new(MaybeUninit::uninit()) };
        Self {
            tags: (0..groups).map(|_| AtomicU64::new(0)).collect(),
            groups: (0..groups).map(|_| std::array::from_fn(slot)).collect(),
            next: AtomicPtr::new(std::ptr::null_mut()),
        }
    }

    /// How many keys may be inserted. A fifth of the slots stay empty, which ends every search.
    pub(super) fn room(&self) -> usize {
        self.tags.len() * GROUP * 4 / 5
    }

    /// The first group to search. The top bits of `hash` chose the shard, and the lowest the tag.
    #[inline(always)]
    fn home(&self, hash: u64) -> usize {
        ((u64::from((hash >> 8) as u32) * self.tags.len() as u64) >> 32) as usize
    }

    #[inline(always)]
    fn after(&self, group: usize) -> usize {
        if group + 1 == self.tags.len() { 0 } else { group + 1 }
    }

    /// Acquire pairs with the store in `insert`, and makes the tagged slots visible.
    #[inline(always)]
    fn tags(&self, group: usize) -> u64 {
        self.tags[group].load(Ordering::Acquire)
    }

    /// # Safety
    /// [`Self::tags`] must have shown a tag for this slot.
    #[inline(always)]
    unsafe fn slot(&self, group: usize, slot: usize) -> (&K, &Entry) {
        let slot = &self.groups[group][slot];
        // SAFETY: the key was written before its tag, and is not written again.
        (unsafe { (*access(&slot.key, false)).assume_init_ref() }, &slot.entry)
    }

    #[inline(always)]
    pub(super) fn find<Q: Eq + ?Sized>(&self, hash: u64, key: &Q) -> Option<&Entry>
    where
        K: Borrow<Q>,
    {
        // All of the group's slots, so that their cache miss overlaps the one on its tags.
        let slots = self.groups[self.home(hash)].iter();
        slots.step_by((64 / size_of::<TableSlot<K>>()).max(1)).for_each(prefetch);
        self.find_prefetched(hash, key)
    }

    #[inline(always)]
    pub(super) fn prefetch_tags(&self, hash: u64) {
        prefetch(&self.tags[self.home(hash)]);
    }

    /// Starts loading the one slot that is likely to have the key.
    #[inline(always)]
    pub(super) fn prefetch_slot(&self, hash: u64) {
        let group = self.home(hash);
        prefetch(&self.groups[group][candidates(self.tags(group), hash).next().unwrap_or(0)]);
    }

    #[inline(always)]
    pub(super) fn find_prefetched<Q: Eq + ?Sized>(&self, hash: u64, key: &Q) -> Option<&Entry>
    where
        K: Borrow<Q>,
    {
        let mut group = self.home(hash);
        loop {
            let tags = self.tags(group);
            for slot in candidates(tags, hash) {
                // SAFETY: only tagged slots are marked.
                let (candidate, entry) = unsafe { self.slot(group, slot) };
                if candidate.borrow() == key {
                    return Some(entry);
                }
            }
            if !tags & HIGH_BITS != 0 {
                return None;
            }
            group = self.after(group);
        }
    }

    /// Adds a key, whose entry starts as gone.
    ///
    /// # Safety
    /// No other thread may be inserting into this table.
    #[inline]
    pub(super) unsafe fn insert(&self, hash: u64, key: K) -> &Entry {
        let mut group = self.home(hash);
        loop {
            let tags = self.tags(group);
            if let Some(index) = marked(!tags & HIGH_BITS).next() {
                let slot = &self.groups[group][index];
                // SAFETY: the slot has no tag, so nobody reads it, and this is the only writer.
                unsafe { (*access(&slot.key, true)).write(key) };
                // Release pairs with `Self::tags`.
                self.tags[group].store(tags | tag(hash) << (8 * index), Ordering::Release);
                return &slot.entry;
            }
            group = self.after(group);
        }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&K, &Entry)> {
        (0..self.tags.len()).flat_map(move |group| {
            // SAFETY: only tagged slots are marked.
            marked(self.tags(group) & HIGH_BITS).map(move |slot| unsafe { self.slot(group, slot) })
        })
    }
}

impl<K> Drop for Table<K> {
    fn drop(&mut self) {
        if !std::mem::needs_drop::<K>() {
            return;
        }
        for (group, slots) in self.groups.iter().enumerate() {
            for slot in marked(self.tags(group) & HIGH_BITS) {
                // SAFETY: the slot is tagged, and nobody else can reach a table that is dropped.
                let drop_key = || unsafe { (*access(&slots[slot].key, true)).assume_init_drop() };
                // Old tables are freed within any thread's call, which a key's panic must not end.
                // The panic hook has reported it.
                let _ = catch_unwind(AssertUnwindSafe(drop_key));
            }
        }
    }
}
