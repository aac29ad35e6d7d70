//! Single buckets, ours and the peers', under the three kinds of load.

use std::hint::black_box;
use std::num::NonZeroU32;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use tokenwell::{Clock, DefaultClock, Quota, ShardedBucket, StdClock, TokenBucket};

use crate::{Sample, median, run_threads};

/// How many of the calls the limit lets through.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Load {
    /// All of them.
    Granted,
    /// None.
    Refused,
    /// A million a second, which is a small share.
    Saturated,
}

impl Load {
    /// Every kind.
    pub const ALL: [Self; 3] = [Self::Granted, Self::Refused, Self::Saturated];

    /// The capacity, and the time in which it refills.
    fn limit(self) -> (u32, Duration) {
        match self {
            Self::Granted => (1_000_000_000, Duration::from_secs(1)),
            Self::Refused => (10_000, Duration::from_secs(10_000 * 3600)),
            Self::Saturated => (10_000, Duration::from_millis(10)),
        }
    }

    /// Panics unless the grants are what the name says.
    fn verify(self, sample: &Sample, name: &str) {
        let (calls, grants) = (sample.total_calls(), sample.grants);
        let as_named = match self {
            Self::Granted => grants == calls,
            Self::Refused => grants == 0,
            // The capacity allows for the time that the threads took to start.
            Self::Saturated => {
                0 < grants && grants < calls && grants <= 10_001 + sample.elapsed.as_micros() as u64
            }
        };
        assert!(as_named, "{name} granted {grants} of {calls} calls under {self:?}");
    }
}

/// A rate limiter under test.
pub trait Bucket: Sync + Sized {
    /// Its name in results.
    const NAME: &str;

    /// A full bucket that refills `capacity` in `period`.
    fn new(capacity: u32, period: Duration) -> Self;

    /// Asks for one token. Every contender's is inlined, so that this wrapper is not what is timed.
    fn take(&self) -> bool;

    /// A bucket that is ready for `load`.
    fn under(load: Load) -> Box<Self> {
        let (capacity, period) = load.limit();
        let bucket = black_box(Box::new(Self::new(capacity, period)));
        while load != Load::Granted && bucket.take() {}
        bucket
    }

    /// Calls a new bucket from `threads` threads, with or without 100 ns of work between calls.
    fn run(load: Load, threads: usize, work: bool, duration: Duration) -> Sample {
        let (bucket, steps) = (&*Self::under(load), *STEPS_IN_100_NS);
        let sample = match work {
            false => run_threads(threads, duration, |_| || bucket.take()),
            true => run_threads(threads, duration, |_| {
                move || {
                    compute(steps);
                    bucket.take()
                }
            }),
        };
        load.verify(&sample, Self::NAME);
        sample
    }
}

/// [`Bucket::run`] of some bucket.
pub type Run = fn(Load, usize, bool, Duration) -> Sample;

const fn entry<B: Bucket>() -> (&'static str, Run) {
    (B::NAME, B::run)
}

/// Ours, then the peers.
pub const CONTENDERS: [(&str, Run); 5] = [
    entry::<TokenBucket>(),
    entry::<Governor>(),
    entry::<BetterBucket>(),
    entry::<StdMutex>(),
    entry::<ParkingLot>(),
];

/// The same work between calls, with no call.
pub fn work_alone(threads: usize, duration: Duration) -> Sample {
    let steps = *STEPS_IN_100_NS;
    run_threads(threads, duration, |_| {
        move || {
            compute(steps);
            true
        }
    })
}

#[inline(never)]
fn compute(steps: u64) {
    black_box((0..steps).fold(black_box(3u64), |x, _| x.wrapping_mul(x) ^ 5));
}

static STEPS_IN_100_NS: LazyLock<u64> = LazyLock::new(|| {
    let time = |_| {
        let start = Instant::now();
        compute(1_000_000);
        start.elapsed().as_nanos() as f64
    };
    (1e8 / median((0..9).map(time))) as u64
});

impl Bucket for TokenBucket {
    const NAME: &str = "tokenwell";

    fn new(capacity: u32, period: Duration) -> Self {
        Self::new(Quota::per(capacity.into(), period).unwrap())
    }

    #[inline(always)]
    fn take(&self) -> bool {
        self.try_acquire(1).is_ok()
    }
}

impl Bucket for ShardedBucket {
    const NAME: &str = "sharded";

    fn new(capacity: u32, period: Duration) -> Self {
        Self::new(Quota::per(capacity.into(), period).unwrap())
    }

    #[inline(always)]
    fn take(&self) -> bool {
        self.try_acquire(1).is_ok()
    }
}

/// governor's form of a quota that refills `capacity` in `period`.
pub fn governor_quota(capacity: u32, period: Duration) -> governor::Quota {
    let quota = governor::Quota::with_period(period / capacity).unwrap();
    quota.allow_burst(NonZeroU32::new(capacity).unwrap())
}

/// governor's single bucket, on its default clock.
pub type Governor = governor::DefaultDirectRateLimiter;

impl Bucket for Governor {
    const NAME: &str = "governor";

    fn new(capacity: u32, period: Duration) -> Self {
        Self::direct(governor_quota(capacity, period))
    }

    #[inline(always)]
    fn take(&self) -> bool {
        self.check().is_ok()
    }
}

/// better-bucket's core on quanta, which is faster than its own clock.
struct BetterBucket {
    core: better_bucket::BucketCore,
    clock: quanta::Clock,
    origin: u64,
}

impl Bucket for BetterBucket {
    const NAME: &str = "better-bucket";

    fn new(capacity: u32, period: Duration) -> Self {
        let config =
            better_bucket::BucketConfig::new(capacity, capacity, period, capacity).unwrap();
        let clock = quanta::Clock::new();
        Self {
            core: better_bucket::BucketCore::new(config, Duration::ZERO),
            origin: clock.raw(),
            clock,
        }
    }

    #[inline(always)]
    fn take(&self) -> bool {
        self.core.try_acquire_at(1, self.clock.delta(self.origin, self.clock.raw()))
    }
}

/// The textbook bucket, to go behind a lock.
#[derive(Debug)]
pub struct Textbook<C> {
    clock: C,
    tokens: f64,
    capacity: f64,
    per_nano: f64,
    refilled: u64,
}

impl<C: Clock + Default> Textbook<C> {
    fn new(capacity: u32, period: Duration) -> Self {
        let capacity = f64::from(capacity);
        Self {
            tokens: capacity,
            capacity,
            per_nano: capacity / period.as_nanos() as f64,
            refilled: C::default().now_nanos(),
            clock: C::default(),
        }
    }

    #[inline]
    fn take(&mut self) -> bool {
        let now = self.clock.now_nanos();
        self.tokens = self
            .capacity
            .min(self.tokens + now.saturating_sub(self.refilled) as f64 * self.per_nano);
        self.refilled = now;
        let granted = self.tokens >= 1.0;
        self.tokens -= f64::from(granted);
        granted
    }
}

/// The textbook bucket behind std's mutex, on std's clock.
pub type StdMutex = std::sync::Mutex<Textbook<StdClock>>;

impl Bucket for StdMutex {
    const NAME: &str = "std mutex";

    fn new(capacity: u32, period: Duration) -> Self {
        Self::new(Textbook::new(capacity, period))
    }

    #[inline(always)]
    fn take(&self) -> bool {
        self.lock().unwrap().take()
    }
}

/// The same behind a faster mutex, on our clock.
type ParkingLot = parking_lot::Mutex<Textbook<DefaultClock>>;

impl Bucket for ParkingLot {
    const NAME: &str = "parking_lot, our clock";

    fn new(capacity: u32, period: Duration) -> Self {
        Self::new(Textbook::new(capacity, period))
    }

    #[inline(always)]
    fn take(&self) -> bool {
        self.lock().take()
    }
}

/// 1, 2, 4, 8 and the number of cores.
pub fn thread_counts() -> Vec<usize> {
    let cores = std::thread::available_parallelism().unwrap().get();
    std::collections::BTreeSet::from([1, 2, 4, 8, cores]).into_iter().collect()
}
