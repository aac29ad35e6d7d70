//! Under loom a capacity of 512 is a shared bucket of 508 and two stocks of two. A thread's first
//! call finds it an index, and its second fills its stock.

use std::sync::Arc;

use tokenwell::ShardedBucket;

use crate::{MILLI, Ticking, model, quota, spawn, whole};

fn bucket(clock: &Ticking) -> Arc<ShardedBucket<Ticking>> {
    Arc::new(ShardedBucket::with_clock(quota("512/week"), clock.clone()))
}

fn take(bucket: &ShardedBucket<Ticking>, calls: usize) -> i64 {
    (0..calls).filter(|_| bucket.try_acquire(1).is_ok()).count() as i64
}

#[test]
fn two_threads_never_share_a_stock() {
    model(|| {
        let bucket = bucket(&Ticking::wide());
        assert_eq!(take(&bucket, 2), 2);
        let other = spawn(&bucket, |bucket| take(bucket, 2));
        assert_eq!(take(&bucket, 1) + other.join().unwrap(), 3);
        assert_eq!(whole(bucket.available()), 508 - 5);
    });
}

#[test]
fn an_ending_thread_hands_its_stock_on() {
    model(|| {
        let bucket = bucket(&Ticking::wide());
        let other = spawn(&bucket, |bucket| take(bucket, 3));
        assert_eq!(take(&bucket, 2) + other.join().unwrap(), 5);
        assert_eq!(whole(bucket.available()), 508 - 5);
    });
}

#[test]
fn draw_against_a_smaller_quota() {
    model(|| {
        let bucket = bucket(&Ticking::wide());
        take(&bucket, 1);
        let setter = spawn(&bucket, |bucket| bucket.set_quota(quota("1/week")));
        take(&bucket, 1);
        setter.join().unwrap();
        assert!(take(&bucket, 3) <= 1);
    });
}

#[test]
fn draw_against_idling() {
    model(|| {
        let clock = Ticking::wide();
        let bucket = bucket(&clock);
        let other = spawn(&bucket, |bucket| take(bucket, 2));
        take(&bucket, 2);
        other.join().unwrap();
        clock.advance(2_000_000_000 * MILLI);
        assert!(whole(bucket.available()) <= 512);
    });
}
