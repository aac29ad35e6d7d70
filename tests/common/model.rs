//! The ideal bucket, in exact integers. Every limiter is tested against it.

use std::time::Duration;

use fastrand::Rng;
use num_bigint::BigInt;
use tokenwell::Quota;

pub const YEAR: u64 = 31_557_600_000_000_000;

/// A quota as exact numbers: `tokens` every `nanos`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Spec {
    pub capacity: u64,
    pub tokens: u64,
    pub nanos: u64,
}

impl Spec {
    pub fn quota(self) -> Option<Quota> {
        // `per` starts with a capacity of `tokens`, so both must be within the limits.
        Quota::per(self.tokens, Duration::from_nanos(self.nanos))
            .ok()?
            .with_capacity(self.capacity)
            .ok()
    }

    /// A valid quota, spread evenly over the orders of magnitude of every limit.
    pub fn random(rng: &mut Rng) -> Self {
        loop {
            let spec = Self {
                capacity: any_size(rng, 1_000_000_000_000_000).max(1),
                tokens: any_size(rng, 1_000_000_000_000_000).max(1),
                nanos: any_size(rng, 10 * YEAR).max(1),
            };
            if spec.quota().is_some() {
                return spec;
            }
        }
    }

    /// `nanos` at rates up to 10^9 a second, and proportionally less above.
    pub fn derated(self, nanos: u64) -> u64 {
        (u128::from(nanos) * u128::from(self.nanos) / u128::from(self.tokens.max(self.nanos)))
            as u64
    }
}

/// A number up to `max`, as likely in one order of magnitude as in another, and sometimes `max`.
pub fn any_size(rng: &mut Rng, max: u64) -> u64 {
    let bits = rng.u32(..=u64::BITS - max.leading_zeros());
    rng.u64(..=u64::MAX.checked_shr(u64::BITS - bits).unwrap_or(0)).min(max)
}

/// Balances are counted in `1 / (spec.nanos * FINE)` of a token, so refill is exact, and a change
/// of quota is off by far less than any test can see.
const FINE: u128 = 1 << 100;

#[derive(Clone, Debug)]
pub struct Model {
    pub spec: Spec,
    level: BigInt,
}

impl Model {
    pub fn new(spec: Spec) -> Self {
        let mut model = Self { spec, level: 0.into() };
        model.set_available(spec.capacity);
        model
    }

    fn level_of(&self, tokens: u64) -> BigInt {
        BigInt::from(tokens) * self.spec.nanos * FINE
    }

    fn refill(&self, nanos: u64) -> BigInt {
        BigInt::from(nanos) * self.spec.tokens * FINE
    }

    fn set(&mut self, level: BigInt) {
        let Spec { tokens, nanos, capacity } = self.spec;
        let floor = -(BigInt::from(10 * YEAR) * tokens.min(nanos) * FINE);
        self.level = level.clamp(floor, self.level_of(capacity));
    }

    pub fn advance(&mut self, nanos: u64) {
        self.set(&self.level + self.refill(nanos));
    }

    pub fn charge(&mut self, n: u64) {
        self.set(&self.level - self.level_of(n));
    }

    pub fn refund(&mut self, n: u64) {
        self.set(&self.level + self.level_of(n));
    }

    pub fn set_available(&mut self, n: u64) {
        self.set(self.level_of(n));
    }

    pub fn lower_to(&mut self, n: u64) {
        self.set(self.level_of(n).min(self.level.clone()));
    }

    pub fn set_spec(&mut self, spec: Spec) {
        self.set_spec_adding(spec, 0);
    }

    pub fn set_spec_adding(&mut self, spec: Spec, tokens: u64) {
        let level = &self.level * spec.nanos / self.spec.nanos;
        self.spec = spec;
        self.set(level + self.level_of(tokens));
    }

    /// The nanoseconds, rounded up, until the bucket holds `n`. `None` is never.
    pub fn wait_for(&self, n: u64) -> Option<u64> {
        let missing = (self.level_of(n) - &self.level).max(0.into());
        let nanos = (missing + self.refill(1) - 1) / self.refill(1);
        (n <= self.spec.capacity).then(|| if n == 0 { 0 } else { u64::try_from(nanos).unwrap() })
    }

    pub fn is_full(&self) -> bool {
        self.wait_for(self.spec.capacity) == Some(0)
    }

    pub fn whole_tokens(&self) -> u64 {
        u64::try_from(&self.level / self.level_of(1)).unwrap_or(0)
    }

    pub fn available(&self) -> f64 {
        let fine: BigInt = (&self.level << 60) / self.level_of(1);
        i128::try_from(fine).unwrap() as f64 / (1u64 << 60) as f64
    }

    /// This bucket as it will be in `nanos`.
    pub fn after(&self, nanos: u64) -> Self {
        let mut later = self.clone();
        later.advance(nanos);
        later
    }
}
