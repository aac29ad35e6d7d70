//! Why a quota was not accepted.

use std::fmt;

/// A quota that is out of range, or text that is not a quota. The message names the value and the
/// limit.
///
/// ```
/// let error = tokenwell::Quota::new(0, 1.0).unwrap_err();
/// assert_eq!(error.to_string(), "invalid quota: the capacity is 0, but must be from 1 to 10^15");
/// ```
#[derive(Clone, PartialEq, Eq)]
pub struct QuotaError(Box<str>);

pub(super) enum Cause {
    Rate(f64),
    Capacity(u64),
    ZeroPeriod,
    SlowRefill { capacity: u64, years: f64 },
    Burst { burst: u64, limit: u64 },
    Text(String),
}

impl From<Cause> for QuotaError {
    #[cold]
    fn from(cause: Cause) -> Self {
        let cause = match cause {
            Cause::Rate(rate) => {
                let fault = match rate {
                    _ if rate.is_nan() => "not a number (NaN)".into(),
                    _ if rate < 0.0 => format!("negative ({rate:?} a second)"),
                    0.0 => "zero".into(),
                    f64::INFINITY => "infinite (for no limit, use \"unlimited\")".into(),
                    _ => format!("{rate:?} a second"),
                };
                format!("the rate is {fault}, but must be from 1 token a year to 10^12 a second")
            }
            Cause::Capacity(capacity) => {
                format!("the capacity is {capacity}, but must be from 1 to 10^15")
            }
            Cause::ZeroPeriod => "the period is zero, but must be at least 1 ns".into(),
            Cause::SlowRefill { capacity, years } => format!(
                "a capacity of {capacity} takes {years} years to refill, but may take at most 10"
            ),
            Cause::Burst { burst, limit } => format!(
                "the burst is {burst}, but must be below the hard limit of {limit} to leave room for refill"
            ),
            Cause::Text(cause) => cause,
        };
        Self(cause.into())
    }
}

impl fmt::Display for QuotaError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "invalid quota: {}", self.0)
    }
}

// `main` returning an error and `unwrap` both print this form, so it is the message too.
impl fmt::Debug for QuotaError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "QuotaError({})", self.0)
    }
}

impl std::error::Error for QuotaError {}
