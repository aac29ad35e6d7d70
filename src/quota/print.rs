//! A quota as text that parses back to it.

use std::fmt;

use super::definition::{Quota, Written};
use super::parse::UNITS;

impl fmt::Display for Quota {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_unlimited() {
            return f.pad("unlimited");
        }
        let Written { count, decimals, period, hard } = self.written;
        let power = 10u64.pow(decimals.into());
        let mut text = format!("{}{}", if hard { "at most " } else { "" }, count / power);
        if decimals > 0 {
            text += &format!(".{:01$}", count % power, decimals.into());
        }
        let nanos = period.as_nanos();
        let (unit, names) = UNITS.iter().rfind(|(unit, _)| nanos % unit == 0).unwrap_or(&UNITS[0]);
        text += &match nanos / unit {
            1 => format!("/{}", names[0]),
            many => format!("/{many}{}", names[0]),
        };
        if hard || self.capacity() != self.written.default_capacity() {
            text += &format!(" burst {}", self.capacity());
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
