//! The packed word: `[ generation: 2 | timestamp: 30 | tokens: 32 ]`.
//!
//! Time is read on the bucket's *refill clock*: the units that its rate has produced since the
//! clock's origin. A *tick* is 2^32 units.
//!
//! 1. The word says "at tick `timestamp` the bucket holds `tokens` units". The timestamp counts down
//!    from [`DEPTH`], so the two fields read as one number, and adding the refill clock to it gives
//!    the balance plus `DEPTH`.
//! 2. `tokens` is under one tick. A large balance moves the timestamp into the past and debt moves
//!    it into the future, so neither field overflows.
//! 3. An older clock reading gives a lower balance, so a stale reading mints nothing.
//! 4. The sum wraps at 2^62. A balance far below the debt limit has wrapped, and means "full".
//! 5. `generation` names the quota that the units belong to. Its last value marks a retired word,
//!    which no verb changes again.

use core::fmt;

use crate::quota::YEAR;

const TOKEN_BITS: u32 = 32;
const TIMESTAMP_BITS: u32 = 30;
const SUM_BITS: u32 = TIMESTAMP_BITS + TOKEN_BITS;
const SUM: u64 = (1 << SUM_BITS) - 1;

/// How many generations name a quota (rule 5).
pub(crate) const GENERATIONS: usize = (1 << (u64::BITS - SUM_BITS)) - 1;

/// The lowest balance that has not wrapped, negated (rule 4).
const DEPTH: u64 = 1 << (SUM_BITS - 2);

// At under two units a nanosecond: ten years of debt and eight of stale clock fit below zero, and
// ten years of capacity and thirty of idling fit above.
const _: () = assert!(2 * 18 * YEAR < DEPTH && 2 * 40 * YEAR < SUM - DEPTH);

/// One value of a bucket's atomic.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Word(pub(crate) u64);

impl Word {
    /// The word that holds `units` when the refill clock reads `produced`.
    #[inline]
    pub(crate) const fn new(generation: usize, units: i64, produced: u64) -> Self {
        let sum = (units as u64).wrapping_add(DEPTH).wrapping_sub(produced);
        Self((generation as u64) << SUM_BITS | sum & SUM)
    }

    /// A retired word that carries 62 bits of `payload`.
    pub(crate) const fn retired(payload: u64) -> Self {
        Self(!SUM | payload)
    }

    /// The same balance, for the same quota in another slot.
    #[inline]
    pub(crate) const fn in_generation(self, generation: usize) -> Self {
        Self((generation as u64) << SUM_BITS | self.0 & SUM)
    }

    /// `None` unless the word is retired.
    #[cfg(feature = "keyed")]
    #[inline]
    pub(crate) fn payload(self) -> Option<u64> {
        (self.generation() == GENERATIONS).then_some(self.0 & SUM)
    }

    /// [`GENERATIONS`] if the word is retired.
    #[inline]
    pub(crate) fn generation(self) -> usize {
        (self.0 >> SUM_BITS) as usize
    }

    /// The balance when the refill clock reads `produced`, clamped to `ceiling`.
    #[inline]
    pub(crate) fn units(self, produced: u64, ceiling: i64) -> i64 {
        let raised = self.0.wrapping_add(produced) & SUM;
        raised.min(ceiling as u64 + DEPTH) as i64 - DEPTH as i64
    }
}

impl fmt::Debug for Word {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Word")
            .field("generation", &self.generation())
            .field(
                "timestamp",
                &((DEPTH >> TOKEN_BITS).wrapping_sub(self.0 >> TOKEN_BITS) % (1 << TIMESTAMP_BITS)),
            )
            .field("tokens", &(self.0 as u32))
            .finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packing_round_trips_and_refills() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..100_000 {
            let generation = rng.usize(..GENERATIONS);
            let units = rng.i64(-(DEPTH as i64)..DEPTH as i64);
            let (produced, later) = (rng.u64(..), rng.u64(..2 * DEPTH));
            let word = Word::new(generation, units, produced);
            assert_eq!(word.generation(), generation);
            assert_eq!(word.units(produced.wrapping_add(later), i64::MAX), units + later as i64);
        }
    }

    #[test]
    fn fields_name_the_first_tick_after_the_balance_was_zero() {
        let word = Word::new(1, 0, (5 << TOKEN_BITS) - 7);
        assert_eq!(format!("{word:?}"), "Word { generation: 1, timestamp: 5, tokens: 7 }");
    }
}
