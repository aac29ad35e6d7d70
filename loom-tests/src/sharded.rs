//! Under loom a capacity of 256 is a word of 252 and two stocks of two.

use std::sync::Arc;

use tokenwell::ShardedBucket;

use crate::{MILLI, Ticking, model, quota, spawn};

fn bucket(clock: &Ticking) -> Arc<ShardedBucket<Ticking>> {
    Arc::new(ShardedBucket::with_clock(quota("256/day"), clock.clone()))
}

fn take(bucket: &ShardedBucket<Ticking>, n: u64) -> u64 {
    bucket.try_acquire(n).map_or(0, |_| n)
}

fn drain(bucket: &ShardedBucket<Ticking>) -> u64 {
    [128, 64, 32, 16, 8, 4, 2, 2, 2, 1, 1].map(|n| take(bucket, n)).iter().sum()
}

#[test]
fn draw_against_draw() {
    model(|| {
        let bucket = bucket(&Ticking::wide());
        let other = spawn(&bucket, |bucket| take(bucket, 1));
        assert_eq!(take(&bucket, 1) + other.join().unwrap(), 2);
        assert_eq!(drain(&bucket), 250);
    });
}

#[test]
fn steal_against_spend() {
    model(|| {
        let bucket = bucket(&Ticking::wide());
        assert_eq!(take(&bucket, 1) + take(&bucket, 248), 249);
        let owner = spawn(&bucket, |bucket| take(bucket, 1));
        assert_eq!(take(&bucket, 3) + owner.join().unwrap() + drain(&bucket), 3);
    });
}

#[test]
fn draw_against_idling() {
    model(|| {
        let clock = Ticking::wide();
        let bucket = bucket(&clock);
        let other = spawn(&bucket, |bucket| take(bucket, 1));
        take(&bucket, 1);
        other.join().unwrap();
        clock.advance(200_000_000 * MILLI);
        assert!(drain(&bucket) <= 256);
    });
}
