//! The one place that picks std's primitives or loom's, so that the models run the shipped code.

#[cfg(not(feature = "std"))]
use core as imp;
#[cfg(tokenwell_loom)]
use loom as imp;
#[cfg(all(not(tokenwell_loom), feature = "std"))]
use std as imp;

#[cfg(feature = "keyed")]
pub(crate) use imp::cell::UnsafeCell;
#[cfg(feature = "std")]
pub(crate) use imp::sync::atomic::{AtomicBool, fence};
#[cfg(feature = "keyed")]
pub(crate) use imp::sync::atomic::{AtomicPtr, AtomicUsize};
pub(crate) use imp::sync::atomic::{AtomicU64, Ordering};
#[cfg(feature = "std")]
pub(crate) use imp::sync::{Mutex, MutexGuard};

/// Locks `mutex` even if a holder panicked: one caller's panic must not stop a limiter for all.
#[cfg(feature = "std")]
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
#[cfg(feature = "std")]
macro_rules! per_thread {
    ($(#[$doc:meta])* static $name:ident: $type:ty = $value:expr;) => {
        #[cfg(not(tokenwell_loom))]
        std::thread_local!($(#[$doc])* static $name: $type = const { $value });
        #[cfg(tokenwell_loom)]
        loom::thread_local!(static $name: $type = $value);
    };
}
#[cfg(feature = "std")]
pub(crate) use per_thread;

/// A static that is made on first use, and under loom anew for each run of a model.
#[cfg(feature = "std")]
macro_rules! per_process {
    (static $name:ident: $type:ty = $value:expr;) => {
        #[cfg(not(tokenwell_loom))]
        static $name: std::sync::LazyLock<$type> = std::sync::LazyLock::new(|| $value);
        #[cfg(tokenwell_loom)]
        loom::lazy_static!(static ref $name: $type = $value;);
    };
}
#[cfg(feature = "std")]
pub(crate) use per_process;

/// A function that is `const` except under loom, whose atomics cannot be made at compile time.
macro_rules! const_fn {
    ($(#[$attribute:meta])* $visibility:vis fn $($rest:tt)*) => {
        #[cfg(not(tokenwell_loom))]
        $(#[$attribute])* $visibility const fn $($rest)*
        #[cfg(tokenwell_loom)]
        $(#[$attribute])* $visibility fn $($rest)*
    };
}
pub(crate) use const_fn;
