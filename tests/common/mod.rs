//! What the integration tests share.
#![allow(dead_code, unreachable_pub, reason = "each test binary uses its own part")]

pub mod model;

use std::time::Duration;

use tokenwell::{ManualClock, Quota, TokenBucket};

pub fn secs(seconds: f64) -> Duration {
    Duration::from_nanos((seconds * 1e9).round() as u64)
}

pub fn quota(text: &str) -> Quota {
    text.parse().unwrap()
}

/// Clocks at zero, at an odd moment, and near the end of their range.
pub fn clocks() -> [ManualClock; 3] {
    [0, 1_234_567_890_123_456_789, u64::MAX - 20 * model::YEAR].map(|origin| {
        let clock = ManualClock::new();
        clock.advance(Duration::from_nanos(origin));
        clock
    })
}

/// Runs `test` on a full bucket at each of [`clocks`].
pub fn on_every_clock(text: &str, test: impl Fn(TokenBucket<ManualClock>, ManualClock)) {
    for clock in clocks() {
        test(TokenBucket::with_clock(quota(text), clock.clone()), clock);
    }
}
