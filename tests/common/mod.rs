//! What the integration tests share.
#![allow(dead_code, unreachable_pub, reason = "each test binary uses its own part")]

pub mod model;

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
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

/// How many seeds to try: `brief`, or a hundred times that if `TOKENWELL_LONG` is set.
pub fn seeds(brief: u64) -> std::ops::Range<u64> {
    0..brief * if std::env::var_os("TOKENWELL_LONG").is_some() { 100 } else { 1 }
}

/// Runs `work` on `count` threads that start together, and returns what each gave.
pub fn race<T: Send>(count: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let barrier = std::sync::Barrier::new(count);
    let run = |index| {
        barrier.wait();
        work(index)
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..count).map(|index| scope.spawn(move || run(index))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// A clock that the test sets, backwards too.
#[derive(Debug, Default)]
pub struct Dial(AtomicU64);

impl Dial {
    pub fn set(&self, nanos: u64) {
        self.0.store(nanos, Ordering::Relaxed);
    }
}

impl tokenwell::Clock for Dial {
    fn now_nanos(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

/// A clock that runs a closure inside one chosen reading, to stall a caller at an exact point.
#[derive(Default)]
pub struct Trap {
    pub time: ManualClock,
    armed: Mutex<Option<(usize, Stall)>>,
}

type Stall = Box<dyn FnOnce() + Send>;

impl Trap {
    /// Lets `skip` readings pass, and runs `stall` before the next.
    pub fn arm(&self, skip: usize, stall: impl FnOnce() + Send + 'static) {
        *self.armed.lock().unwrap() = Some((skip, Box::new(stall)));
    }

    pub fn has_sprung(&self) -> bool {
        self.armed.lock().unwrap().is_none()
    }
}

impl tokenwell::Clock for Trap {
    fn now_nanos(&self) -> u64 {
        let is_due =
            |(skip, _): &mut (usize, Stall)| skip.checked_sub(1).map(|left| *skip = left).is_none();
        let sprung = self.armed.lock().unwrap().take_if(is_due);
        if let Some((_, stall)) = sprung {
            stall();
        }
        self.time.now_nanos()
    }
}

#[track_caller]
pub fn assert_near(actual: f64, expected: f64) {
    assert!((actual - expected).abs() < 1e-6, "{actual} is not {expected}");
}
