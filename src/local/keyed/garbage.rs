//! Freeing what readers may still be looking at.

/// Runs `free` once every guard that is pinned now has been dropped.
pub(super) fn defer(guard: &crossbeam_epoch::Guard, free: impl FnOnce() + Send + 'static) {
    // Loom's types cannot be dropped after their model has ended, so its runs leak.
    if cfg!(not(tokenwell_loom)) {
        guard.defer(free);
    }
}
