//! A quota in the word's fixed-point terms, and the conversions between tokens, units and time.

/// A year of 365.25 days, in nanoseconds.
pub(crate) const YEAR: u64 = 31_557_600_000_000_000;

/// How late a timer may fire without costing waiters any of their rate, in nanoseconds.
pub(crate) const TIMER_SLACK: u64 = 2_000_000;

/// Fraction bits in [`Scale::speed`]. The top rate, 1,000 units a nanosecond, needs the other ten.
const POINT: u32 = 54;

/// A token is `2^shift` units, with the smallest shift that makes a unit at most 1 ns of refill.
/// Costs are therefore exact, and rounding to a unit moves a grant by under a nanosecond.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Scale {
    /// Units per nanosecond, rounded up so that no grant is late. Zero if unlimited.
    pub(crate) speed: u64,
    /// In tokens. Zero if unlimited, so that one comparison sends both "unlimited" and "never"
    /// off the fast path.
    pub(crate) capacity: u64,
    pub(crate) shift: u32,
}

impl Scale {
    pub(crate) const UNLIMITED: Self = Self { speed: 0, capacity: 0, shift: 0 };

    /// The scale of `tokens` every `nanos`, which the caller has checked against the limits.
    pub(crate) const fn new(capacity: u64, tokens: u64, nanos: u128) -> Self {
        let tokens = tokens as u128;
        let shift = nanos.div_ceil(tokens).next_power_of_two().trailing_zeros();
        // Long division, as many bits a step as fit: `tokens << (shift + POINT)` may overflow.
        let (mut speed, mut rest, mut bits) = (0, tokens, shift + POINT);
        while bits > 0 {
            let step = if bits < rest.leading_zeros() { bits } else { rest.leading_zeros() };
            (speed, rest) = ((speed << step) + (rest << step) / nanos, (rest << step) % nanos);
            bits -= step;
        }
        Self { speed: speed as u64 + (rest > 0) as u64, capacity, shift }
    }

    #[inline]
    pub(crate) const fn is_unlimited(self) -> bool {
        self.speed == 0
    }

    /// The capacity in units.
    #[inline]
    pub(crate) const fn full(self) -> i64 {
        (self.capacity << self.shift) as i64
    }

    /// The deepest debt in units: ten years of refill, at no more than 10^9 tokens a second.
    pub(crate) fn floor(self) -> i64 {
        let years = if self.shift == 0 { 10 * YEAR } else { self.refill(10 * YEAR) as u64 };
        -(years as i64)
    }

    /// Any number of tokens in units.
    #[inline]
    pub(crate) fn units(self, tokens: u64) -> i128 {
        i128::from(tokens) << self.shift
    }

    /// The whole units that `nanos` produce.
    #[inline]
    pub(crate) fn refill(self, nanos: u64) -> i128 {
        ((u128::from(nanos) * u128::from(self.speed)) >> POINT) as i128
    }

    /// How units arrive from the clock reading `now` on.
    #[inline]
    pub(crate) fn pace(self, now: u64) -> Pace {
        Pace { speed: self.speed, phase: now.wrapping_mul(self.speed) & ((1 << POINT) - 1) }
    }
}

/// Turns missing units into a wait. Verdicts carry one, so only callers who ask pay for the division.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pace {
    speed: u64,
    /// How much of the next unit has been produced already.
    phase: u64,
}

impl Pace {
    /// One unit a nanosecond, for waits that are known as times.
    pub(crate) const NANOS: Self = Self { speed: 1 << POINT, phase: 0 };

    /// The fewest nanoseconds after which `units` more have been produced. Saturates.
    #[inline]
    pub(crate) fn nanos_for(self, units: i128) -> u64 {
        if units <= 0 || self.speed == 0 {
            return 0;
        }
        let needed = (units as u128).saturating_mul(1 << POINT) - u128::from(self.phase);
        u64::try_from(needed.div_ceil(u128::from(self.speed))).unwrap_or(u64::MAX)
    }
}
