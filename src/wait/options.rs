//! [`Wait`]: how a caller is prepared to wait.

use std::time::Duration;

use crate::clock::nanos;
use crate::quota::YEAR;

/// The longest pause, which keeps its end within the integers of every store.
pub(crate) const MAX_PAUSE: Duration = Duration::from_nanos(100 * YEAR);

/// How a caller is prepared to wait: for how long, and in which lane.
///
/// ```
/// use std::time::Duration;
/// use tokenwell::{Quota, Reason, TokenBucket, Wait};
///
/// let bucket = TokenBucket::new(Quota::per_hour(1)?);
/// let briefly = Wait::up_to(Duration::from_secs(1)).urgent();
/// assert!(bucket.acquire_blocking_with(1, briefly).is_ok());
/// let denied = bucket.acquire_blocking_with(1, briefly).unwrap_err(); // at once
/// assert_eq!(denied.reason(), Reason::WaitTooLong);
/// # Ok::<(), tokenwell::QuotaError>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Wait {
    /// In nanoseconds.
    pub(crate) longest: Option<u64>,
    pub(crate) urgent: bool,
}

impl Wait {
    /// For as long as it takes.
    pub const fn forever() -> Self {
        Self { longest: None, urgent: false }
    }

    /// For at most `longest`.
    ///
    /// A wait that cannot end in time is refused at once, and so is one that a new quota or a pause
    /// makes too long. One that a charge or an urgent caller holds up is refused by its deadline.
    pub fn up_to(longest: Duration) -> Self {
        Self { longest: Some(nanos(longest)), urgent: false }
    }

    /// In the urgent lane, which goes before all other waiters and is itself first come, first
    /// served. It does not skip a pause.
    #[must_use]
    pub const fn urgent(self) -> Self {
        Self { urgent: true, ..self }
    }
}
