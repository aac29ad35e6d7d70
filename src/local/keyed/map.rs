//! Keys to entries: shards of [`Table`]s that are read without a lock and replaced when they fill.
//!
//! Whoever inserts, evicts or rebuilds holds the shard's lock. A table that has been replaced is
//! freed through crossbeam's epochs, once no reader can still be in it.
#![allow(unsafe_code, reason = "tables are shared by pointer and freed through epochs")]

use std::borrow::Borrow;
use std::hash::{BuildHasher, Hash};
use std::marker::PhantomData;

use crossbeam_epoch::Guard;
use crossbeam_utils::CachePadded;

use super::entry::Entry;
use super::flood::Flood;
use super::garbage;
use super::key::OwnedKey;
use super::table::Table;
use crate::sync::{AtomicPtr, AtomicUsize, Mutex, MutexGuard, Ordering, lock, try_lock};
use crate::word::{Slots, Word};

/// A rebuild copies one shard, so their number bounds the slowest call.
pub(super) const SHARDS: usize = if cfg!(tokenwell_loom) { 2 } else { 512 };

#[derive(Default)]
struct Books {
    /// Slots with a key.
    used: usize,
    /// Those among them that are gone.
    gone: usize,
    generation: usize,
    flood: Flood,
}

pub(super) struct Map<K, S> {
    /// Apart from the locks, so that readers share no cache line with them. Null if empty.
    tables: [AtomicPtr<Table<K>>; SHARDS],
    books: Box<[Mutex<Books>; SHARDS]>,
    hasher: S,
    /// Relaxed: it is a count, and guards no memory.
    len: CachePadded<AtomicUsize>,
    owns: PhantomData<Table<K>>,
}

#[inline(always)]
pub(super) fn shard_of(hash: u64) -> usize {
    (hash >> (u64::BITS - SHARDS.ilog2())) as usize
}

/// Acquire pairs with the stores in [`Shard::rebuild`], and makes the table's contents visible.
#[inline(always)]
fn load<'g, K>(table: &AtomicPtr<Table<K>>, _: &'g Guard) -> Option<&'g Table<K>> {
    // SAFETY: a table is freed only once every guard that was pinned while it was reachable is gone.
    // That covers `next` too, which is replaced no sooner than the table that points to it.
    unsafe { table.load(Ordering::Acquire).as_ref() }
}

impl<K, S> Map<K, S> {
    pub(super) fn new(hasher: S) -> Self {
        Self {
            tables: std::array::from_fn(|_| AtomicPtr::new(std::ptr::null_mut())),
            books: Box::new(std::array::from_fn(|_| Mutex::default())),
            hasher,
            len: CachePadded::new(AtomicUsize::new(0)),
            owns: PhantomData,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.len.load(Ordering::Relaxed)
    }

    #[inline(always)]
    pub(super) fn hash<Q: Hash + ?Sized>(&self, key: &Q) -> u64
    where
        S: BuildHasher,
    {
        self.hasher.hash_one(key)
    }

    #[inline(always)]
    pub(super) fn table<'g>(&'g self, shard: usize, guard: &'g Guard) -> Option<&'g Table<K>> {
        load(&self.tables[shard], guard)
    }

    /// A shard's table, then each that its entries have moved to by the time it is asked for.
    pub(super) fn tables<'g>(
        &'g self,
        shard: usize,
        guard: &'g Guard,
    ) -> impl Iterator<Item = &'g Table<K>> {
        let mut link = &self.tables[shard];
        std::iter::from_fn(move || load(link, guard).inspect(|table| link = &table.next))
    }

    #[inline]
    pub(super) fn lock<'g>(&'g self, index: usize, guard: &'g Guard) -> Shard<'g, K, S> {
        Shard { map: self, index, books: lock(&self.books[index]), guard }
    }

    pub(super) fn try_lock<'g>(
        &'g self,
        index: usize,
        guard: &'g Guard,
    ) -> Option<Shard<'g, K, S>> {
        Some(Shard { map: self, index, books: try_lock(&self.books[index])?, guard })
    }
}

impl<K, S> Drop for Map<K, S> {
    fn drop(&mut self) {
        // Relaxed: nobody else has the map.
        for table in self.tables.iter().map(|table| table.load(Ordering::Relaxed)) {
            if !table.is_null() {
                // SAFETY: the pointer is from `Box::into_raw`, and no borrow outlives the map.
                unsafe { Box::from_raw(table).iter().for_each(|(_, entry)| entry.clear()) };
            }
        }
    }
}

/// A shard whose lock is held.
pub(super) struct Shard<'g, K, S> {
    map: &'g Map<K, S>,
    index: usize,
    books: MutexGuard<'g, Books>,
    guard: &'g Guard,
}

impl<'g, K: OwnedKey, S: BuildHasher> Shard<'g, K, S> {
    fn table(&self) -> Option<&'g Table<K>> {
        self.map.table(self.index, self.guard)
    }

    /// The generation of every live word in the shard.
    pub(super) fn generation(&mut self) -> &mut usize {
        &mut self.books.generation
    }

    /// The key's entry, which may be gone.
    #[inline]
    pub(super) fn find<Q: Eq + ?Sized>(&self, hash: u64, key: &Q) -> Option<&'g Entry>
    where
        K: Borrow<Q>,
    {
        self.table()?.find(hash, key)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&'g K, &'g Entry)> + use<'g, K, S> {
        self.table().into_iter().flat_map(Table::iter).filter(|(_, entry)| !entry.is_gone())
    }

    /// Adds a key that has no entry, as one that is gone. A table with no room is swept and rebuilt.
    #[inline]
    pub(super) fn add(&mut self, hash: u64, key: K, slots: &Slots, now: u64) -> &'g Entry {
        self.books.flood.added(hash);
        let table = match self.table() {
            Some(table) if self.books.used < table.room() => table,
            _ => {
                let linger = self.books.flood.linger(now);
                if let Some(key) = self.evict(slots, now, linger) {
                    self.books.flood.dropped(self.map.hash(key), now);
                }
                self.rebuild()
            }
        };
        self.books.used += 1;
        self.books.gone += 1;
        // SAFETY: only the holder of the lock inserts.
        unsafe { table.insert(hash, key) }
    }

    /// Counts one more key, unless the map has `max_keys`. [`Shard::fill`] must follow.
    #[inline]
    pub(super) fn count_key(&self, max_keys: usize) -> bool {
        let more = |len| (len < max_keys).then_some(len + 1);
        self.map.len.fetch_update(Ordering::Relaxed, Ordering::Relaxed, more).is_ok()
    }

    /// Brings back an entry that is gone.
    #[inline]
    pub(super) fn fill(&mut self, entry: &Entry, word: Word) {
        self.books.gone -= 1;
        entry.set(word);
    }

    pub(super) fn used(&self) -> usize {
        self.books.used
    }

    /// Evicts what [`Entry::evict`] allows, and returns one of those keys.
    pub(super) fn evict(&mut self, slots: &Slots, now: u64, linger: u64) -> Option<&'g K> {
        let (scale, mut evicted) = (slots.get(self.books.generation), 0);
        let keys = self.iter().filter(|(_, entry)| entry.evict(scale, now, linger, self.guard));
        let last = keys.inspect(|_| evicted += 1).last();
        self.books.gone += evicted;
        self.map.len.fetch_sub(evicted, Ordering::Relaxed);
        last.map(|(key, _)| key)
    }

    /// Gives memory back if most of the keys are gone.
    pub(super) fn shrink(&mut self) {
        if self.books.gone == self.books.used {
            (self.books.used, self.books.gone) = (0, 0);
            self.replace(std::ptr::null_mut());
        } else if self.books.gone > self.books.used / 2 {
            self.rebuild();
        }
    }

    /// Moves the keys that are not gone to a new table, which they half fill.
    #[cold]
    fn rebuild(&mut self) -> &'g Table<K> {
        let live = self.books.used - self.books.gone;
        // SAFETY: `replace` makes it the shard's table, which is kept for this guard.
        let (pointer, new) = unsafe {
            let pointer = Box::into_raw(Box::new(Table::with_room(live + live * 3 / 5 + 1)));
            (pointer, &*pointer)
        };
        // All of the user's code runs here, so a panic in it leaks this table and loses nothing.
        let mut moves = Vec::with_capacity(live);
        for (key, entry) in self.iter() {
            // SAFETY: nobody else has the new table.
            moves.push((entry, unsafe { new.insert(self.map.hash(key), key.clone()) }));
        }
        if let Some(old) = self.table() {
            old.next.store(pointer, Ordering::Release);
        }
        moves.into_iter().for_each(|(entry, heir)| entry.move_to(heir));
        (self.books.used, self.books.gone) = (live, 0);
        self.replace(pointer);
        new
    }

    /// Replaces a table whose entries are all gone or moved.
    fn replace(&mut self, new: *mut Table<K>) {
        // Release pairs with `load`. Only the holder of the lock stores.
        let old = self.map.tables[self.index].swap(new, Ordering::Release);
        if !old.is_null() {
            // Unlike a raw pointer, this may be sent to the thread that frees it.
            let old = std::sync::atomic::AtomicPtr::new(old);
            // SAFETY: new readers cannot reach the table, and this waits for the others.
            garbage::defer(self.guard, move || drop(unsafe { Box::from_raw(old.into_inner()) }));
            self.guard.flush();
        }
    }
}
