//! Every operation against the ideal bucket, over the whole range of limits.

use std::time::Duration;

use fastrand::Rng;
use tokenwell::{
    BareBucket, Clock, Denied, Granted, ManualClock, Quota, ShardedBucket, TokenBucket,
};

use crate::common::model::{Model, Spec, YEAR, any_size};
use crate::common::seeds;

/// Two ideal buckets that a real one must stay between.
struct Bounds {
    /// The ideal bucket.
    low: Model,
    /// How many nanoseconds it has run for since it was full.
    running: u64,
    /// How many tokens changes of quota may have moved the real one by, either way.
    blur: f64,
    clock: ManualClock,
}

impl Bounds {
    fn new(rng: &mut Rng, spec: Spec) -> Self {
        let clock = ManualClock::new();
        clock.advance(Duration::from_nanos(any_size(rng, 300 * YEAR)));
        Self { low: Model::new(spec), running: 0, blur: 0.0, clock }
    }

    /// How early the promise lets a grant be, in nanoseconds.
    fn early(&self) -> u64 {
        2 + (self.running >> 54)
    }

    fn advance(&mut self, nanos: u64) {
        self.clock.advance(Duration::from_nanos(nanos));
        self.low.advance(nanos);
        self.running = if self.low.is_full() { 0 } else { self.running + nanos };
    }

    /// Lets time pass: up to the longest idle spell, and often to within 1 ns of a whole token.
    fn wander(&mut self, rng: &mut Rng) {
        let spec = self.low.spec;
        let to_token = self.low.wait_for(self.low.whole_tokens() + 1).unwrap_or(0);
        let nanos = match rng.u8(..3) {
            0 => any_size(rng, spec.derated(YEAR)),
            1 => to_token.saturating_sub(rng.u64(..4)),
            _ => 0,
        };
        if self.clock.now_nanos() < 500 * YEAR {
            self.advance(nanos.min(spec.derated(YEAR / 2)));
        }
    }

    fn amount(&self, rng: &mut Rng) -> u64 {
        match rng.u8(..8) {
            0 => any_size(rng, u64::MAX),
            1..4 => self.low.whole_tokens() + rng.u64(..2),
            _ => any_size(rng, self.low.spec.capacity),
        }
    }

    /// Checks a verdict on `n`. `spent` says whether a grant took the tokens.
    fn judge(&mut self, n: u64, verdict: Result<Granted, Denied>, spent: bool) {
        let (ideal, mut after) = (self.low.wait_for(n), self.low.clone());
        let (remaining, full_after) = match verdict {
            Ok(granted) => {
                assert!(ideal.unwrap() <= self.early(), "granted {ideal:?} ns early");
                after.charge(n);
                (granted.remaining(), granted.full_after())
            }
            Err(denied) => {
                assert_ne!(ideal, Some(0), "refused where the ideal bucket grants");
                assert_eq!(denied.retry_after().is_some(), ideal.is_some());
                self.judge_wait(denied.retry_after().unwrap_or_default(), ideal.unwrap_or(0));
                (denied.remaining(), denied.full_after())
            }
        };
        let most = after.after(self.early()).whole_tokens();
        assert!((after.whole_tokens()..=most).contains(&remaining), "{remaining} remain");
        self.judge_wait(full_after, after.wait_for(after.spec.capacity).unwrap());
        if spent {
            self.low = after;
        }
    }

    fn judge_wait(&self, wait: Duration, ideal: u64) {
        let early = ideal.checked_sub(wait.as_nanos() as u64).expect("the wait is too long");
        assert!(early <= self.early() + 1 + (ideal >> 54), "the wait is {early} ns short");
    }

    fn judge_balance(&self, available: f64) {
        let (low, high) = (self.low.available(), self.low.after(self.early()).available());
        // The balance is a whole number of units, so it can trail by up to a nanosecond.
        let low = low - self.low.spec.tokens as f64 / self.low.spec.nanos as f64;
        let slack = self.blur + low.abs() * 1e-15 + 1e-18;
        assert!(low - slack <= available && available <= high + slack, "{available} is not {low}");
    }
}

/// One random verb on `$bucket`, which is a bucket or a key, checked against `$bounds`.
macro_rules! random_verb {
    ($bucket:expr, $bounds:expr, $rng:expr) => {{
        let (bucket, bounds, rng): (_, &mut Bounds, &mut Rng) = (&$bucket, $bounds, $rng);
        let n = bounds.amount(rng);
        match rng.u8(..12) {
            0 => _ = (bucket.refund(n), bounds.low.refund(n)),
            1 => {
                // Debt stops short of its limit, where the last nanoseconds are rounded.
                let n = n.min(bounds.low.spec.capacity / 64);
                _ = (bucket.charge(n), bounds.low.charge(n));
            }
            2 => _ = (bucket.set_available(n), bounds.low.set_available(n)),
            3 => _ = (bucket.lower_to(n), bounds.low.lower_to(n)),
            4 => bounds.judge(n, bucket.check(n), false),
            5 => {
                let taken = bucket.try_acquire_up_to(n);
                let range =
                    [0, bounds.early()].map(|early| bounds.low.after(early).whole_tokens().min(n));
                assert!((range[0]..=range[1]).contains(&taken), "took {taken} of {n}");
                bounds.low.charge(taken);
            }
            _ => bounds.judge(n, bucket.try_acquire(n), true),
        }
        bounds.judge_balance(bucket.available());
    }};
}

fn each_seed(brief: u64, test: impl Fn(&mut Rng, Spec, &mut Bounds) + std::panic::RefUnwindSafe) {
    for seed in seeds(brief) {
        let run = std::panic::catch_unwind(|| {
            let mut rng = Rng::with_seed(seed);
            let spec = Spec::random(&mut rng);
            let mut bounds = Bounds::new(&mut rng, spec);
            test(&mut rng, spec, &mut bounds);
        });
        assert!(run.is_ok(), "seed {seed} failed");
    }
}

#[test]
fn every_verb_matches_the_model() {
    each_seed(1500, |rng, spec, bounds| {
        let bucket = TokenBucket::with_clock(spec.quota().unwrap(), bounds.clock.clone());
        for _ in 0..50 {
            bounds.wander(rng);
            random_verb!(bucket, bounds, rng);
        }
    });
}

#[cfg(feature = "keyed")]
#[test]
fn every_verb_on_a_key_matches_the_model_through_evictions() {
    each_seed(600, |rng, spec, bounds| {
        let (quota, other) = (spec.quota().unwrap(), Spec::random(rng).quota().unwrap());
        let own = rng.bool();
        let default = if own { other } else { quota };
        let limiter = tokenwell::KeyedLimiter::<u8, _>::with_clock(default, bounds.clock.clone());
        let bucket = if own { limiter.bucket_with(&0, quota) } else { limiter.bucket(&0) };
        for _ in 0..50 {
            bounds.wander(rng);
            let _ = limiter.try_acquire(&rng.u8(1..), 1);
            random_verb!(bucket, bounds, rng);
        }
    });
}

/// A [`BareBucket`] with its quota and its clock, so that it has a `TokenBucket`'s verbs.
struct Bare(BareBucket, Quota, ManualClock);

macro_rules! bare_verbs {
    ($($verb:ident($($n:ident)?) -> $out:ty),*) => {
        impl Bare {
            $(fn $verb(&self $(, $n: u64)?) -> $out {
                self.0.$verb($($n,)? &self.1, self.2.now_nanos())
            })*
        }
    };
}

bare_verbs!(
    try_acquire(n) -> Result<Granted, Denied>, check(n) -> Result<Granted, Denied>,
    try_acquire_up_to(n) -> u64, available() -> f64,
    refund(n) -> (), charge(n) -> (), set_available(n) -> (), lower_to(n) -> ()
);

#[test]
fn every_verb_of_a_bare_bucket_and_its_clones_matches_the_model() {
    each_seed(600, |rng, spec, bounds| {
        let mut bucket = Bare(BareBucket::new(), spec.quota().unwrap(), bounds.clock.clone());
        for _ in 0..50 {
            bounds.wander(rng);
            random_verb!(bucket, bounds, rng);
            bucket.0 = bucket.0.clone();
        }
    });
}

#[test]
fn a_sharded_bucket_too_small_to_shard_matches_the_model() {
    each_seed(300, |rng, spec, _| {
        let spec = Spec { capacity: spec.capacity.min(2047), ..spec };
        let bounds = &mut Bounds::new(rng, spec);
        let bucket = ShardedBucket::with_clock(spec.quota().unwrap(), bounds.clock.clone());
        for _ in 0..50 {
            bounds.wander(rng);
            let n = bounds.amount(rng);
            bounds.judge(n, bucket.try_acquire(n), true);
        }
    });
}

#[test]
fn a_new_quota_moves_the_balance_by_at_most_a_nanosecond_at_each_rate() {
    each_seed(1500, |rng, spec, bounds| {
        let bucket = TokenBucket::with_clock(spec.quota().unwrap(), bounds.clock.clone());
        let per_nano = |spec: Spec| spec.tokens as f64 / spec.nanos as f64;
        for _ in 0..8 {
            let n = any_size(rng, bounds.low.spec.capacity);
            bucket.charge(n);
            bounds.low.charge(n);
            bounds.wander(rng);
            let next = Spec::random(rng);
            bounds.blur += bounds.early() as f64 * (per_nano(bounds.low.spec) + per_nano(next));
            bucket.set_quota(next.quota().unwrap());
            bounds.low.set_spec(next);
            // The limit on debt is 2^-54 off, as the rate is.
            bounds.blur += bounds.low.available().abs() * 1e-15;
            bounds.judge_balance(bucket.available());
        }
    });
}

#[test]
fn retry_after_is_tight_to_the_nanosecond() {
    each_seed(3000, |rng, spec, bounds| {
        let bucket = TokenBucket::with_clock(spec.quota().unwrap(), bounds.clock.clone());
        bucket.set_available(0);
        bucket.charge(any_size(rng, spec.capacity));
        for _ in 0..4 {
            let n = any_size(rng, spec.capacity).max(1);
            let Err(denied) = bucket.try_acquire(n) else { continue };
            bounds.clock.advance(denied.retry_after().unwrap() - Duration::from_nanos(1));
            assert!(bucket.try_acquire(n).is_err());
            bounds.clock.advance(Duration::from_nanos(1));
            assert!(bucket.try_acquire(n).is_ok());
        }
    });
}
