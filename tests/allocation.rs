//! What allocates, and what is given back. It counts the whole process, so it has no harness.

use std::pin::pin;
use std::task::{Context, Waker};
use std::time::Duration;

use tokenwell::{AllOf, KeyedLimiter, ManualClock, Quota, ShardedBucket, TokenBucket};

#[global_allocator]
static HEAP: cap::Cap<std::alloc::System> = cap::Cap::new(std::alloc::System, usize::MAX);

fn main() {
    decisions_allocate_nothing();
    keys_are_small_and_their_memory_comes_back();
    a_stream_of_new_keys_stays_flat();
    println!("allocation: 3 passed, 0 failed");
}

fn decisions_allocate_nothing() {
    let (quota, tier) = (Quota::per_hour(5000).unwrap(), Quota::per_hour(6000).unwrap());
    let (bucket, sharded) = (TokenBucket::new(quota), ShardedBucket::new(quota));
    let keyed = KeyedLimiter::<String, _>::with_clock(quota, ManualClock::new());
    let decide = || {
        let _ = (bucket.try_acquire(1), sharded.try_acquire(1), keyed.try_acquire("known", 1));
        let _ = keyed.bucket_with("tiered", tier).try_acquire(1);
        let _ = AllOf::new([bucket.cost(1), keyed.bucket("known").cost(1)]).try_acquire();
        let _ = AllOf::new(["known", "tiered"].map(|key| keyed.bucket(key).cost(1))).try_acquire();
        keyed.try_acquire_each([("known", 1), ("tiered", 1)].into_iter().cycle().take(70), drop);
        bucket.refund(1);
        assert!(pin!(bucket.acquire(1)).poll(&mut Context::from_waker(Waker::noop())).is_ready());
    };
    // A thread's first few calls find it a stock.
    (0..20).for_each(|_| decide());
    let before = HEAP.total_allocated();
    (0..10_000).for_each(|_| decide());
    assert_eq!(HEAP.total_allocated(), before);
}

fn keys_are_small_and_their_memory_comes_back() {
    let clock = ManualClock::new();
    let keyed = KeyedLimiter::<u64, _>::with_clock(Quota::new(10, 1.0).unwrap(), clock.clone());
    let before = HEAP.allocated();
    let held = || HEAP.allocated().saturating_sub(before);
    for key in 1..=300_000 {
        keyed.try_acquire(&key, 1).unwrap();
        assert!(key < 100_000 || held() <= 40 * key as usize, "{} bytes for {key} keys", held());
    }
    (0..20_000).for_each(|key| keyed.bucket_with(&key, Quota::new(15, 1.0).unwrap()).charge(1));
    (20_000..50_000).for_each(|key| keyed.bucket(&key).charge(10));
    clock.advance(Duration::from_secs(5));
    (0..30_000).for_each(|_| _ = keyed.try_acquire(&0, 1));
    assert!(
        keyed.len() == 30_001 && held() < 40 * 30_001,
        "{} bytes for a tenth of the keys",
        held()
    );
    clock.advance(Duration::from_secs(10));
    (0..30_000).for_each(|_| _ = keyed.try_acquire(&0, 1));
    // crossbeam keeps up to 64 items of garbage on each thread, of up to 2 KB each.
    assert!(held() < 140_000, "{} bytes are still held", held());
}

fn a_stream_of_new_keys_stays_flat() {
    let (clock, before) = (ManualClock::new(), HEAP.allocated());
    let keyed =
        KeyedLimiter::<String, _>::with_clock(Quota::new(10, 100.0).unwrap(), clock.clone());
    for key in 0..500_000 {
        clock.advance(Duration::from_micros(10));
        keyed.try_acquire(&key.to_string(), 1).unwrap();
        assert!(HEAP.allocated() < before + 4_000_000);
    }
}
