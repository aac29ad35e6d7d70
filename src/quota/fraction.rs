//! The simplest fraction behind a float.

/// The fraction with the smallest terms that rounds to `x`, which lies between 10^-8 and 10^13.
pub(super) fn simplest(x: f64) -> (u64, u64) {
    const MANTISSA_BITS: u32 = f64::MANTISSA_DIGITS - 1;
    let stored = x.to_bits() % (1 << MANTISSA_BITS);
    // `x` is `quarters / one`, counted in quarters of the gap to the next float.
    let quarters = u128::from(stored | 1 << MANTISSA_BITS) * 4;
    let one = 1u128 << (1023 + u64::from(MANTISSA_BITS) + 2 - (x.to_bits() >> MANTISSA_BITS));
    // Whatever lies within half a gap rounds to `x`. Below a power of two the gap is half as wide.
    let below = if stored == 0 { 1 } else { 2 };
    let (tokens, seconds) = between((quarters - below, one), (quarters + 2, one));
    (tokens as u64, seconds as u64)
}

/// The simplest fraction strictly between two others, by their continued fractions.
fn between(low: (u128, u128), high: (u128, u128)) -> (u128, u128) {
    let whole = low.0 / low.1;
    if (whole + 1) * high.1 < high.0 {
        return (whole + 1, 1);
    }
    let (p, q) = between((high.1, high.0 - whole * high.1), (low.1, low.0 - whole * low.1));
    (whole * p + q, p)
}

#[cfg(test)]
mod tests {
    use super::simplest;

    #[test]
    fn small_fractions_come_back_in_lowest_terms() {
        for p in 1..200u64 {
            for q in (1..200).filter(|q| (2..=p).all(|d| p % d != 0 || q % d != 0)) {
                assert_eq!(simplest(p as f64 / q as f64), (p, q));
            }
        }
    }

    #[test]
    fn every_fraction_rounds_to_its_float() {
        let mut rng = fastrand::Rng::with_seed(3);
        for _ in 0..50_000 {
            let x = f64::from_bits(rng.u64(1e-8f64.to_bits()..1e13f64.to_bits()));
            let (p, q) = simplest(x);
            assert_eq!(p as f64 / q as f64, x);
        }
    }
}
