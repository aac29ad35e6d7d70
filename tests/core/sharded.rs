//! `ShardedBucket` with stocks in use.

use std::sync::Barrier;

use tokenwell::{ManualClock, Quota, ShardedBucket};

use crate::common::model::{Model, Spec, any_size};
use crate::common::{quota, race, secs, seeds};

fn sharded(text: &str) -> (ShardedBucket<ManualClock>, ManualClock) {
    let clock = ManualClock::new();
    (ShardedBucket::with_clock(quota(text), clock.clone()), clock)
}

fn drain(bucket: &ShardedBucket<ManualClock>) -> u64 {
    std::iter::from_fn(|| bucket.try_acquire(1).ok()).count() as u64
}

#[test]
fn stocks_count_against_the_capacity_after_idling() {
    let (bucket, clock) = sharded("64000/s");
    assert!((63_000..64_000).contains(&drain(&bucket)));
    clock.advance(secs(1.0));
    race(8, |_| (0..50).for_each(|_| assert!(bucket.try_acquire(1).is_ok())));
    clock.advance(secs(60.0));
    assert!((63_001..=64_000).contains(&drain(&bucket)));
}

#[test]
fn a_burst_falls_short_by_at_most_a_64th_however_many_threads_hold_stocks() {
    for (threads, waves) in [(8, 1), (300, 1), (8, 300)] {
        let (bucket, _) = sharded("640000/s");
        let mut granted = 0;
        for _ in 0..waves {
            // All stay alive until each has had its turn, so that none can hand its stock on.
            let all_done = Barrier::new(threads);
            granted += race(threads, |_| {
                (0..20).for_each(|_| assert!(bucket.try_acquire(1).is_ok()));
                all_done.wait();
            })
            .len() as u64
                * 20;
        }
        let (before, drained) = (bucket.available(), drain(&bucket));
        assert!((630_000..=640_000).contains(&(granted + drained)), "{granted} + {drained}");
        // No token has been lost: what the burst missed is in the stocks.
        assert_eq!(before + granted as f64, bucket.try_acquire(0).unwrap().capacity() as f64);
        assert_eq!(bucket.available(), before - drained as f64);
    }
}

#[test]
fn only_the_stocks_share_of_the_capacity_is_never() {
    let (bucket, _) = sharded("64000/s");
    let most = bucket.try_acquire(0).unwrap().capacity();
    assert!((63_500..64_000).contains(&most));
    assert_eq!(bucket.try_acquire(most + 1).unwrap_err().retry_after(), None);
    assert_eq!(bucket.try_acquire(most).unwrap().remaining(), 0);
}

#[test]
fn uneven_threads_that_come_and_go_get_the_full_rate() {
    let (bucket, clock) = sharded("64000/s");
    drain(&bucket);
    let granted = (0..500).map(|_| {
        clock.advance(secs(0.01));
        let brief = race(4, |thread| {
            (0..10 * thread).filter(|_| bucket.try_acquire(1).is_ok()).count() as u64
        });
        brief.iter().sum::<u64>() + drain(&bucket)
    });
    let granted = granted.sum::<u64>();
    assert!(granted >= 320_000 - 500, "{granted}");
    assert_eq!(granted as f64 + bucket.available(), 320_000.0);
}

#[test]
fn a_new_quota_holds_at_once_whatever_the_stocks_held() {
    let (bucket, clock) = sharded("1e9/s");
    (0..100).for_each(|_| assert!(bucket.try_acquire(1).is_ok()));
    bucket.set_quota(quota("10/s"));
    assert_eq!((bucket.available(), drain(&bucket)), (10.0, 10));
    bucket.set_quota(quota("64000/s"));
    clock.advance(secs(0.5));
    assert_eq!(drain(&bucket), 32_000);
    clock.advance(secs(1.0));
    bucket.try_acquire(1).unwrap();
    let before = bucket.available();
    bucket.set_quota(quota("64000/s"));
    assert_eq!(bucket.available(), before);
    bucket.set_quota(Quota::unlimited());
    assert_eq!(bucket.try_acquire(1).unwrap().remaining(), u64::MAX);
}

#[test]
fn a_hard_limit_holds_across_a_change_of_burst() {
    let (bucket, clock) = sharded("at most 1000000/min burst 900000");
    // The stock is filled before the window, and so adds to its burst.
    (0..20).for_each(|_| assert!(bucket.try_acquire(1).is_ok()));
    clock.advance(secs(100.0));
    let mut granted = drain(&bucket);
    bucket.set_quota(quota("at most 1000000/min burst 2000"));
    for _ in 0..6000 {
        clock.advance(secs(0.01));
        granted += drain(&bucket);
    }
    assert!((980_000..=1_000_000).contains(&granted), "{granted}");
}

#[test]
fn changes_of_rate_lose_no_tokens() {
    for kind in ["", "at most "] {
        let texts = [2, 3].map(|millions| format!("{kind}{millions} million/day burst 1000000"));
        let (bucket, _) = sharded(&texts[0]);
        let before = bucket.available();
        for change in 1..=200 {
            (0..20).for_each(|_| assert!(bucket.try_acquire(1).is_ok()));
            bucket.set_quota(quota(&texts[change % 2]));
        }
        assert_eq!(bucket.available(), before - 4000.0, "{kind}");
    }
}

#[test]
fn stocks_that_are_kept_under_a_larger_capacity_stay_within_it() {
    let (bucket, clock) = sharded("2048/s");
    for capacity in (2048..200_000).step_by(997) {
        (0..20).for_each(|_| assert!(bucket.try_acquire(1).is_ok()));
        bucket.set_quota(Quota::per_second(capacity).unwrap());
        clock.advance(secs(2.0));
        assert!((capacity - capacity / 64..=capacity).contains(&(bucket.available() as u64)));
    }
}

#[test]
fn it_stays_between_the_ideal_bucket_and_one_a_64th_smaller() {
    for seed in seeds(100) {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let capacity = 1024 + any_size(rng, 1 << 24);
        let spec = Spec { capacity, tokens: capacity, nanos: 1 << 30 };
        let (mut most, mut least) =
            (Model::new(spec), Model::new(Spec { capacity: capacity - capacity / 64, ..spec }));
        let clock = ManualClock::new();
        let bucket = ShardedBucket::with_clock(spec.quota().unwrap(), clock.clone());
        for _ in 0..300 {
            let (nanos, n) = (any_size(rng, 1 << 30), any_size(rng, capacity));
            clock.advance(std::time::Duration::from_nanos(nanos));
            most.advance(nanos);
            least.advance(nanos);
            let Ok(granted) = bucket.try_acquire(n) else {
                assert_ne!(least.wait_for(n), Some(0), "seed {seed}");
                continue;
            };
            assert!(most.wait_for(n).unwrap() <= 2, "seed {seed}");
            most.charge(n);
            least.charge(n);
            assert!(granted.remaining() <= most.after(2).whole_tokens(), "seed {seed}");
        }
    }
}

#[test]
fn unlimited_needs_no_stocks() {
    assert!(ShardedBucket::new(Quota::unlimited()).try_acquire(u64::MAX).is_ok());
}
