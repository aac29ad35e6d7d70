//! The one place that picks std's primitives or loom's, so that the models run the shipped code.

#[cfg(tokenwell_loom)]
use loom as imp;
#[cfg(not(tokenwell_loom))]
use std as imp;

pub(crate) use imp::sync::atomic::{AtomicBool, AtomicU64, Ordering, fence};
pub(crate) use imp::sync::{Mutex, MutexGuard};

/// Locks `mutex` even if a holder panicked: one caller's panic must not stop a limiter for all.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// `thread_local!` for one value with a constant initialiser, which loom's macro cannot spell.
macro_rules! per_thread {
    ($(#[$doc:meta])* static $name:ident: $type:ty = $value:expr;) => {
        #[cfg(not(tokenwell_loom))]
        std::thread_local!($(#[$doc])* static $name: $type = const { $value });
        #[cfg(tokenwell_loom)]
        loom::thread_local!(static $name: $type = $value);
    };
}
pub(crate) use per_thread;
