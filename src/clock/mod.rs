//! Where limiters get the time.

mod counter;
mod manual;

use std::sync::LazyLock;
use std::task::Waker;
use std::time::{Duration, Instant};

pub use counter::DefaultClock;
pub use manual::ManualClock;

/// A source of monotonic time.
///
/// A clock that steps back delays grants and mints nothing, for steps of up to eight years (at
/// rates up to 10^9 a second, and proportionally less above).
///
/// ```
/// use std::time::Instant;
/// use tokenwell::{Clock, Quota, TokenBucket};
///
/// struct SinceStart(Instant);
///
/// impl Clock for SinceStart {
///     fn now_nanos(&self) -> u64 {
///         self.0.elapsed().as_nanos() as u64
///     }
/// }
///
/// let bucket = TokenBucket::with_clock(Quota::per_second(5)?, SinceStart(Instant::now()));
/// assert!(bucket.try_acquire(5).is_ok());
/// # Ok::<(), tokenwell::QuotaError>(())
/// ```
pub trait Clock: Send + Sync {
    /// Nanoseconds since any fixed origin.
    fn now_nanos(&self) -> u64;

    /// A reading that the processor cannot take ahead of earlier memory loads. Buckets use it to
    /// confirm a narrow refusal. Only a clock on a raw cycle counter needs to override it.
    #[inline]
    fn now_nanos_ordered(&self) -> u64 {
        self.now_nanos()
    }

    /// For a clock that does not follow real time: arranges to wake `waker` once the reading is at
    /// least `nanos`, and returns `true`. The default returns `false`, and waiters set a timer.
    fn wake_at(&self, nanos: u64, waker: &Waker) -> bool {
        let _ = (nanos, waker);
        false
    }
}

impl<C: Clock + ?Sized> Clock for &C {
    #[inline(always)]
    fn now_nanos(&self) -> u64 {
        C::now_nanos(self)
    }

    #[inline]
    fn now_nanos_ordered(&self) -> u64 {
        C::now_nanos_ordered(self)
    }

    fn wake_at(&self, nanos: u64, waker: &Waker) -> bool {
        C::wake_at(self, nanos, waker)
    }
}

/// `duration` in nanoseconds, saturating at 584 years.
#[inline]
pub(crate) fn nanos(duration: Duration) -> u64 {
    u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX)
}

/// [`std::time::Instant`] as a [`Clock`]. It is slower to read than [`DefaultClock`], and needs no
/// calibration.
///
/// ```
/// # use tokenwell::{Quota, StdClock, TokenBucket};
/// let bucket = TokenBucket::with_clock(Quota::per_second(5)?, StdClock);
/// assert!(bucket.try_acquire(5).is_ok());
/// # Ok::<(), tokenwell::QuotaError>(())
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct StdClock;

impl Clock for StdClock {
    #[inline]
    fn now_nanos(&self) -> u64 {
        static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
        nanos(ORIGIN.elapsed())
    }
}

/// tokio's clock, which stands still and jumps under `tokio::time::pause`, so that tests of code
/// that waits need not sleep.
///
/// ```
/// # use tokenwell::{Quota, TokenBucket, TokioClock};
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let bucket = TokenBucket::with_clock(Quota::per_hour(1)?, TokioClock::new());
/// let start = tokio::time::Instant::now();
/// bucket.acquire(1).await?;
/// bucket.acquire(1).await?;
/// assert_eq!(start.elapsed().as_secs(), 3600);
/// # Ok(()) }
/// ```
#[cfg(feature = "tokio")]
#[derive(Clone, Copy, Debug)]
pub struct TokioClock(tokio::time::Instant);

#[cfg(feature = "tokio")]
impl TokioClock {
    /// A clock that reads zero now.
    pub fn new() -> Self {
        Self(tokio::time::Instant::now())
    }
}

#[cfg(feature = "tokio")]
impl Default for TokioClock {
    fn default() -> Self {
        Self::new()
    }
}

#[cfg(feature = "tokio")]
impl Clock for TokioClock {
    #[inline]
    fn now_nanos(&self) -> u64 {
        nanos(self.0.elapsed())
    }
}
