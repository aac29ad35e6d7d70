//! Freeing what readers may still be looking at.
//!
//! Freeing a table drops its keys, and a key's `Drop` may do anything, such as call a limiter. So it
//! must not run under one of our locks. crossbeam frees garbage in two places: in a thread's
//! outermost `pin`, which we call before we take any lock, and in [`collect`].

use std::cell::Cell;

use crossbeam_epoch::Guard;

use crate::sync::per_thread;

per_thread! {
    /// Whether this thread has deferred anything since it last collected.
    static PENDING: Cell<bool> = Cell::new(false);
}

/// Runs `free` once every guard that is pinned now has been dropped.
pub(super) fn defer(guard: &Guard, free: impl FnOnce() + Send + 'static) {
    // Loom's types cannot be dropped after their model has ended, so its runs leak.
    if cfg!(not(tokenwell_loom)) {
        guard.defer(free);
        PENDING.with(|pending| pending.set(true));
    } else {
        std::mem::forget(free);
    }
}

/// Hands what this thread has deferred to all threads, and frees some. Hold no lock.
#[inline]
pub(super) fn collect(guard: &Guard) {
    if PENDING.with(Cell::take) {
        guard.flush();
    }
}
