//! A quota from text as people type it.
//!
//! ```text
//! quota  = "unlimited" | [hard] number [noun] (per period | shorthand) [burst number [noun]]
//! period = unit | (number unit)+
//! ```

use std::str::FromStr;
use std::time::Duration;

use super::definition::{Quota, Written};
use super::error::{Cause, Excerpt, QuotaError, Typo};
use super::print::{SECOND, UNITS};

const MAX_TEXT: usize = 200;
const TOO_LONG: Typo = Typo::Plain("the period is too long");

const HARD: &[&str] = &["at most", "never more than", "no more than", "maximum", "max"];
const NOUNS: &[&str] = &[
    "r", "req", "request", "token", "call", "op", "order", "message", "packet", "byte", "time",
    "weight",
];
const PER: &[&str] = &["/", "per", "every", "each", "in any", "in a", "in an", "in", "an", "a"];
const SHORTHANDS: [(u128, &[&str]); 3] = [
    (SECOND, &["rps", "qps", "tps", "hz"]),
    (60 * SECOND, &["rpm", "qpm", "tpm"]),
    (86_400 * SECOND, &["rpd", "qpd", "tpd"]),
];

impl FromStr for Quota {
    type Err = QuotaError;

    fn from_str(text: &str) -> Result<Self, QuotaError> {
        if text.len() > MAX_TEXT {
            return Err(QuotaError(Cause::LongText { bytes: text.len(), most: MAX_TEXT }));
        }
        let words = text.trim_start_matches('\u{feff}').split_whitespace().collect::<Vec<_>>();
        let plain = words.join(" ").to_lowercase();
        if matches!(&*plain, "unlimited" | "no limit") {
            return Ok(Self::unlimited());
        }
        let (written, capacity) = Reader(&plain)
            .quota()
            .map_err(|typo| QuotaError(Cause::Text(Excerpt::of(text), typo)))?;
        written.build(capacity)
    }
}

#[cfg(feature = "serde")]
impl<'de> serde::Deserialize<'de> for Quota {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}

/// `digits / 10^decimals`, with no trailing zero after the point.
struct Number {
    digits: u128,
    decimals: u8,
}

/// What errors call a number, and what they say was expected in its place.
type Role = (&'static str, &'static str);

/// The text not yet read: lower case, with single spaces.
struct Reader<'a>(&'a str);

impl Reader<'_> {
    fn quota(mut self) -> Result<(Written, u64), Typo> {
        let hard = self.eat(HARD);
        let (count, decimals) = self.count(("the count", "a number for the count"))?;
        self.eat(NOUNS);
        let nanos = match self.unit(&SHORTHANDS) {
            Some(nanos) => nanos,
            None if self.eat(PER) => self.period()?,
            None => return Err(self.expected("a period, as in \"100/s\" or \"5 per minute\"")),
        };
        let seconds = u64::try_from(nanos / SECOND).map_err(|_| TOO_LONG)?;
        let period = Duration::new(seconds, (nanos % SECOND) as u32);
        let written = Written { count, decimals, period, hard };
        match self.burst()? {
            _ if !self.0.is_empty() => Err(self.expected("\"burst\" and a number, or the end")),
            _ if hard && decimals > 0 => Err(Typo::Plain("a hard limit must be a whole number")),
            Some(burst) => Ok((written, burst)),
            None if hard => {
                Err(Typo::Plain("a hard limit needs a burst, as in \"at most 60/min burst 5\""))
            }
            None => Ok((written, written.default_capacity())),
        }
    }

    fn period(&mut self) -> Result<u128, Typo> {
        if let Some(unit) = self.unit(&UNITS) {
            return Ok(unit);
        }
        let mut total = None::<u128>;
        while total.is_none() || self.0.starts_with(|c: char| c.is_ascii_digit()) {
            let unit_next = self.0.starts_with(char::is_alphabetic) || self.0.is_empty();
            let number = if unit_next {
                None
            } else {
                Some(self.number(("the period", "a number for the period"))?)
            };
            if self.eat(&["mo", "mon", "month"]) {
                return Err(Typo::Plain(
                    "a month is ambiguous; give it in days, as in \"1000 per 30 days\"",
                ));
            }
            let Some((Number { digits, decimals }, unit)) = number.zip(self.unit(&UNITS)) else {
                return Err(self.expected("a unit of time (ms, s, min, h, day, week)"));
            };
            let scaled = digits.checked_mul(unit).ok_or(TOO_LONG)?;
            let power = 10u128.pow(decimals.into());
            if scaled % power != 0 {
                return Err(Typo::Plain("the period is not a whole number of nanoseconds"));
            }
            total = Some(total.unwrap_or(0).saturating_add(scaled / power));
        }
        Ok(total.unwrap_or(0))
    }

    fn burst(&mut self) -> Result<Option<u64>, Typo> {
        let before = self.0;
        self.eat(&[",", ";"]);
        let bracket = self.eat(&["("]);
        self.eat(&["with a", "with"]);
        if !self.eat(&["burst", "capacity"]) {
            self.0 = before;
            return Ok(None);
        }
        self.eat(&["of", "=", ":"]);
        let (burst, 0) = self.count(("the burst", "a number for the burst"))? else {
            return Err(Typo::Plain("the burst must be a whole number"));
        };
        self.eat(NOUNS);
        if bracket && !self.eat(&[")"]) {
            return Err(self.expected("\")\""));
        }
        Ok(Some(burst))
    }

    fn count(&mut self, role @ (what, _): Role) -> Result<(u64, u8), Typo> {
        let Number { digits, decimals } = self.number(role)?;
        Ok((digits.try_into().map_err(|_| Typo::Number(what, "is too large"))?, decimals))
    }

    fn number(&mut self, (what, a_number): Role) -> Result<Number, Typo> {
        if self.eat(&["-", "−"]) {
            return Err(Typo::Number(what, "is negative"));
        } else if self.eat(&["nan"]) {
            return Err(Typo::Number(what, "is not a number (NaN)"));
        } else if self.eat(&["inf", "infinite", "infinity", "∞"]) {
            return Err(Typo::Number(what, "is infinite; for no limit, write \"unlimited\""));
        }
        self.eat(&["+"]);
        let start = self.0;
        let mut whole = self.digits().to_owned();
        let may_group = (1..=3).contains(&whole.len()) && !whole.starts_with('0');
        let mut grouped = false;
        while let Some(group) = self.digits_after(&[',', '_', '\'', ' ']) {
            if !may_group || group.len() != 3 {
                return Err(self.ambiguous(start));
            }
            whole += group;
            grouped = true;
        }
        let fraction = self.digits_after(&['.']).unwrap_or("");
        if whole.is_empty() && fraction.is_empty() {
            return Err(self.expected(a_number));
        }
        // "1.500" is how much of the world writes 1500, and an odd way to write 1.5.
        let thousands = may_group && !grouped && fraction.len() == 3 && fraction.ends_with('0');
        if thousands || self.digits_after(&['.', ',']).is_some() {
            return Err(self.ambiguous(start));
        }
        let exponent = self.exponent().saturating_sub(fraction.len() as i32);
        let all = whole + fraction;
        let significant = all.trim_end_matches('0');
        let exponent = exponent.saturating_add((all.len() - significant.len()) as i32);
        if significant.is_empty() {
            return Ok(Number { digits: 0, decimals: 0 });
        }
        let power = 10u128.checked_pow(exponent.max(0) as u32);
        let digits =
            significant.parse::<u128>().ok().zip(power).and_then(|(d, p)| d.checked_mul(p));
        match (digits, exponent.min(0).unsigned_abs()) {
            (_, 20..) => Err(Typo::Number(what, "has more than 19 decimal places")),
            (None, _) => Err(Typo::Number(what, "is too large")),
            (Some(digits), decimals) => Ok(Number { digits, decimals: decimals as u8 }),
        }
    }

    /// The power of ten after a number: "e6", "e-3", "k" or "million".
    fn exponent(&mut self) -> i32 {
        for (mark, sign) in [("e", 1), ("e+", 1), ("e-", -1)] {
            let mut ahead = Reader(self.0.strip_prefix(mark).unwrap_or(""));
            let digits = ahead.digits();
            if !digits.is_empty() {
                self.0 = ahead.0.trim_start();
                return sign * digits.parse().unwrap_or(i32::MAX);
            }
        }
        self.0 = self.0.trim_start();
        let words: [(i32, &[&str]); 3] =
            [(3, &["k", "thousand"]), (6, &["million"]), (9, &["billion"])];
        self.unit(&words).unwrap_or(0)
    }

    fn unit<T: Copy>(&mut self, units: &[(T, &[&str])]) -> Option<T> {
        units.iter().find(|(_, names)| self.eat(names)).map(|(value, _)| *value)
    }

    /// Reads the first of `choices` that comes next. A word must end there, or after a plural "s".
    fn eat(&mut self, choices: &[&str]) -> bool {
        let rest = choices.iter().find_map(|choice| {
            let rest = self.0.strip_prefix(choice)?;
            if !choice.ends_with(char::is_alphabetic) {
                return Some(rest);
            }
            let rest = rest.strip_prefix('s').filter(|_| choice.len() > 1).unwrap_or(rest);
            (!rest.starts_with(char::is_alphabetic)).then_some(rest)
        });
        self.0 = rest.map_or(self.0, str::trim_start);
        rest.is_some()
    }

    fn expected(&self, what: &'static str) -> Typo {
        Typo::Expected(what, Excerpt::of(self.0))
    }

    fn ambiguous(&self, start: &str) -> Typo {
        Typo::Ambiguous(Excerpt::of(&start[..start.len() - self.0.len()]))
    }
}

impl<'a> Reader<'a> {
    fn digits(&mut self) -> &'a str {
        let end = self.0.find(|c: char| !c.is_ascii_digit()).unwrap_or(self.0.len());
        let digits;
        (digits, self.0) = self.0.split_at(end);
        digits
    }

    /// Reads one of `marks` and the digits after it, if there are any.
    fn digits_after(&mut self, marks: &[char]) -> Option<&'a str> {
        let mut ahead = Reader(self.0.strip_prefix(marks)?);
        let digits = Some(ahead.digits()).filter(|digits| !digits.is_empty())?;
        self.0 = ahead.0;
        Some(digits)
    }
}
