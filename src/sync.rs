//! The one place that picks std's primitives or loom's, so that the models run the shipped code.

#[cfg(tokenwell_loom)]
use loom as imp;
#[cfg(not(tokenwell_loom))]
use std as imp;

#[cfg(feature = "keyed")]
pub(crate) use imp::cell::UnsafeCell;
#[cfg(feature = "keyed")]
pub(crate) use imp::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
pub(crate) use imp::sync::atomic::{AtomicU64, Ordering, fence};
pub(crate) use imp::sync::{Mutex, MutexGuard};

/// Locks `mutex` even if a holder panicked: one caller's panic must not stop a limiter for all.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// As [`lock`], but `None` where that would wait.
#[cfg(feature = "keyed")]
pub(crate) fn try_lock<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    match mutex.try_lock() {
        Ok(guard) => Some(guard),
        Err(std::sync::TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
        Err(std::sync::TryLockError::WouldBlock) => None,
    }
}

/// A pointer into `cell`. Under loom, this is where a data race on it is caught.
#[cfg(feature = "keyed")]
#[inline(always)]
pub(crate) fn access<T>(cell: &UnsafeCell<T>, _write: bool) -> *mut T {
    #[cfg(tokenwell_loom)]
    return if _write { cell.with_mut(|it| it) } else { cell.with(|it| it.cast_mut()) };
    #[cfg(not(tokenwell_loom))]
    cell.get()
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
