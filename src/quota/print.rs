//! A quota as text that parses back to it.

use core::fmt::{self, Write};

use arrayvec::ArrayString;

use super::definition::{Quota, Written};
use super::scale::YEAR;

pub(super) const SECOND: u128 = 1_000_000_000;

/// Nanoseconds and names, shortest unit first. The first name is the one that is printed.
pub(super) const UNITS: [(u128, &[&str]); 9] = [
    (1, &["ns", "nsec", "nanosecond"]),
    (1000, &["us", "µs", "μs", "usec", "microsecond"]),
    (1_000_000, &["ms", "msec", "milli", "millisecond"]),
    (SECOND, &["s", "sec", "second"]),
    (60 * SECOND, &["min", "m", "minute"]),
    (3600 * SECOND, &["h", "hr", "hour"]),
    (86_400 * SECOND, &["d", "day"]),
    (604_800 * SECOND, &["w", "wk", "week"]),
    (YEAR as u128, &["y", "yr", "year"]),
];

impl Written {
    pub(super) fn default_capacity(self) -> u64 {
        (self.count / 10u64.pow(self.decimals.into())).max(1)
    }
}

impl fmt::Display for Quota {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_unlimited() {
            return f.pad("unlimited");
        }
        let Written { count, decimals, period, hard } = self.written;
        let power = 10u64.pow(decimals.into());
        // The numbers have at most 20, 19, 29 and 16 digits.
        let mut text = ArrayString::<128>::new();
        write!(text, "{}{}", if hard { "at most " } else { "" }, count / power)?;
        if decimals > 0 {
            write!(text, ".{:01$}", count % power, decimals.into())?;
        }
        let nanos = period.as_nanos();
        let (unit, names) = UNITS.iter().rfind(|(unit, _)| nanos % unit == 0).unwrap_or(&UNITS[0]);
        match nanos / unit {
            1 => write!(text, "/{}", names[0]),
            many => write!(text, "/{many}{}", names[0]),
        }?;
        if hard || self.capacity() != self.written.default_capacity() {
            write!(text, " burst {}", self.capacity())?;
        }
        f.pad(&text)
    }
}

impl fmt::Debug for Quota {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Quota({self})")
    }
}

#[cfg(feature = "serde")]
impl serde::Serialize for Quota {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
