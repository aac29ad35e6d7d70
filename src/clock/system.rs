//! The clocks of std and of tokio.

use std::sync::LazyLock;
use std::time::Instant;

use super::source::{Clock, nanos};

/// [`std::time::Instant`] as a [`Clock`]. It is slower to read than [`DefaultClock`](crate::DefaultClock), and needs no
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
