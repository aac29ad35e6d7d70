//! `ShardedBucket` with stocks in use.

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
fn threads_that_finish_strand_nothing() {
    let whole = drain(&sharded("64000/s").0);
    let (bucket, _) = sharded("64000/s");
    let counts = race(8, |thread| {
        (0..thread * 2500).filter(|_| bucket.try_acquire(1).is_ok()).count() as u64
    });
    assert_eq!(counts.iter().sum::<u64>() + drain(&bucket), whole);
}

#[test]
fn a_large_request_gathers_the_stocks_and_only_their_share_is_never() {
    let (bucket, _) = sharded("64000/s");
    let most = bucket.try_acquire(1).unwrap().capacity();
    assert!((63_000..64_000).contains(&most));
    assert_eq!(bucket.try_acquire(most + 1).unwrap_err().retry_after(), None);
    assert_eq!(bucket.try_acquire(most).unwrap_err().remaining(), most - 1);
    assert_eq!(bucket.try_acquire(most - 1).unwrap().remaining(), 0);
}

#[test]
fn uneven_threads_get_the_full_rate() {
    let (bucket, clock) = sharded("64000/s");
    drain(&bucket);
    let granted = (0..20).map(|_| {
        clock.advance(secs(0.1));
        let brief =
            race(3, |thread| (0..=thread).filter(|_| bucket.try_acquire(1).is_ok()).count() as u64);
        brief.iter().sum::<u64>() + drain(&bucket)
    });
    assert_eq!(granted.sum::<u64>(), 128_000);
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
