//! A quota in the script's integers, and the verdicts that follow from a balance it reports.

use std::fmt;
use std::sync::Arc;

use crate::quota::Quota;
use crate::verdict::{Denied, Granted, Reason, Standing};

/// The script adds two numbers below this, and a double holds the sum exactly.
const EXACT: u128 = 1 << 52;

/// A capacity, and a rate of `gain` tokens every `period` microseconds in lowest terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Terms {
    pub(super) capacity: u64,
    pub(super) gain: u64,
    pub(super) period: u64,
    /// The microseconds for which a grant counts against a hard limit, or zero.
    pub(super) window: u64,
}

impl Terms {
    /// The script knows it by a capacity that no quota may have.
    const UNLIMITED: Self = Self { capacity: 4_000_000_000_000_000, gain: 1, period: 1, window: 0 };

    /// The rate is the last convergent of its continued fraction that the script can hold: the
    /// rate itself, unless that takes more than 15 digits, and then within 2^-52 of it.
    pub(super) fn of(quota: Quota) -> Self {
        let Some((tokens, nanos)) = quota.ratio() else { return Self::UNLIMITED };
        let (mut above, mut below) = (u128::from(tokens) * 1000, nanos);
        let (mut earlier, mut rate) = ((0, 1), (1, 0));
        while let Some(whole) = above.checked_div(below) {
            let next = (whole * rate.0 + earlier.0, whole * rate.1 + earlier.1);
            if next.0.max(next.1) >= EXACT {
                break;
            }
            (earlier, rate, above, below) = (rate, next, below, above - whole * below);
        }
        let window = quota.window().div_ceil(1000);
        Self { capacity: quota.capacity(), gain: rate.0 as u64, period: rate.1 as u64, window }
    }

    pub(super) fn is_unlimited(self) -> bool {
        self == Self::UNLIMITED
    }

    /// The `rate` field of a stored bucket.
    pub(super) fn rate(self) -> impl fmt::Display {
        format!("{}/{}us", self.gain, self.period)
    }

    /// The tokens that `micros` produce.
    pub(super) fn refill(self, micros: u64) -> f64 {
        micros as f64 * self.gain as f64 / self.period as f64
    }

    fn units(self, tokens: u64) -> i128 {
        // An unlimited bucket counts nothing.
        if self.is_unlimited() { 0 } else { i128::from(tokens) * i128::from(self.period) }
    }
}

/// What a call does with the quota that it carries. Numbered as in the script.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Naming {
    /// It names none, and carries the limiter's for a key that has none of its own.
    Unnamed,
    /// It names the limiter's, which takes the key off its own.
    Limiters,
    /// It makes this the key's own.
    Own,
    /// It makes this the key's own if the key is idle, and otherwise leaves the key on what it has.
    OwnIfIdle,
}

/// The quota that a call carries.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Carried {
    pub(super) terms: Terms,
    pub(super) naming: Naming,
    /// The limiter's last few quotas, oldest first, each with when it was set on the store's clock.
    /// A key that follows the limiter goes through those that it has missed, as of those times.
    pub(super) changes: Arc<[(Terms, u64)]>,
}

impl Carried {
    /// The quota of a call that follows up one which found the key under its own `terms`.
    pub(super) fn own_if_idle(self, terms: Terms) -> Self {
        Self { terms, naming: Naming::OwnIfIdle, ..self }
    }
}

/// A bucket at one moment.
#[derive(Clone, Copy, Debug)]
pub(super) struct Level {
    pub(super) terms: Terms,
    /// The balance, in `1 / period` of a token.
    units: i128,
    /// The microseconds that a pause has left to run.
    paused: u64,
}

impl Level {
    pub(super) fn new(terms: Terms, tokens: i64, fraction: u64, paused: u64) -> Self {
        let units = i128::from(tokens) * i128::from(terms.period) + i128::from(fraction);
        Self { terms, units, paused }
    }

    pub(super) fn plus(self, tokens: u64) -> Self {
        Self { units: self.units + self.terms.units(tokens), ..self }
    }

    pub(super) fn minus(self, tokens: u64) -> Self {
        Self { units: self.units - self.terms.units(tokens), ..self }
    }

    /// This bucket `micros` later, if nobody touches it.
    pub(super) fn after(self, micros: u64) -> Self {
        let units = self.units + i128::from(micros) * i128::from(self.terms.gain);
        let units = units.min(self.terms.units(self.terms.capacity));
        Self { units, paused: self.paused.saturating_sub(micros), ..self }
    }

    pub(super) fn tokens(self) -> f64 {
        if self.terms.is_unlimited() {
            return f64::INFINITY;
        }
        self.units as f64 / self.terms.period as f64
    }

    /// Whether `n` tokens could be taken now.
    pub(super) fn holds(self, n: u64) -> bool {
        self.paused == 0 && self.units >= self.terms.units(n)
    }

    /// The nanoseconds until `n` tokens in all can have been taken, in whole microseconds.
    pub(super) fn wait_for(self, n: u64) -> u64 {
        let after_pause = self.after(self.paused).refill_to(n);
        self.paused.saturating_mul(1000).saturating_add(after_pause)
    }

    /// The whole microseconds for which all refill still fits under the capacity.
    pub(super) fn room_for(self) -> u64 {
        ((self.terms.units(self.terms.capacity) - self.units).max(0) / i128::from(self.terms.gain))
            as u64
    }

    /// Whether the key may be idle, and so back under the limiter's quota.
    pub(super) fn may_be_idle(self) -> bool {
        self.holds(self.terms.capacity)
    }

    fn refill_to(self, tokens: u64) -> u64 {
        let missing = (self.terms.units(tokens) - self.units).max(0) as u128;
        let micros = missing.div_ceil(self.terms.gain.into());
        u64::try_from(micros.saturating_mul(1000)).unwrap_or(u64::MAX)
    }

    fn standing(self) -> Standing {
        if self.terms.is_unlimited() {
            return Granted::UNLIMITED.standing;
        }
        let Terms { capacity, period, .. } = self.terms;
        let remaining = self.units.max(0) as u128 / u128::from(period);
        Standing::timed(remaining as u64, capacity, self.refill_to(capacity) as i64)
    }

    /// The grant that left this balance.
    pub(super) fn granted(self) -> Granted {
        Granted::new(self.standing())
    }

    /// The refusal of `n` tokens at this balance, with `owed` going to waiters first.
    pub(super) fn denied(self, n: u64, owed: u64) -> Denied {
        let reason = match self.paused {
            _ if n > self.terms.capacity && !self.terms.is_unlimited() => Reason::ExceedsCapacity,
            0 => Reason::TooFewTokens,
            _ => Reason::Paused,
        };
        Denied::after(reason, self.standing(), self.wait_for(n.saturating_add(owed)))
    }
}
