//! The promises on real threads and the real clock.

use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::time::Instant;

use tokenwell::{Clock, DefaultClock, ManualClock, StdClock, TokenBucket};

use crate::common::{quota, race, secs};

#[test]
fn saturating_threads_get_no_more_than_the_bound() {
    for text in ["1000/s burst 5", "1e6/s burst 1000", "3e7/s burst 1"] {
        let (start, bucket) = (Instant::now(), TokenBucket::new(quota(text)));
        let (capacity, rate) = (bucket.quota().capacity(), bucket.quota().tokens_per_second());
        // Each thread goes on until all together have had several bucketfuls, however slow the machine.
        let (granted, least) = (AtomicU64::new(0), 20 * capacity);
        race(8, |thread| {
            let n = (thread as u64 % 3 + 1).min(capacity);
            while start.elapsed() < secs(0.3) || granted.load(SeqCst) < least {
                assert!(start.elapsed() < secs(60.0), "{text}: the bucket does not refill");
                granted.fetch_add(
                    (0..64).filter(|_| bucket.try_acquire(n).is_ok()).count() as u64 * n,
                    SeqCst,
                );
            }
        });
        let (granted, bound) =
            (granted.into_inner(), capacity as f64 + rate * start.elapsed().as_secs_f64());
        assert!(granted as f64 <= bound, "{text}: {granted} granted, but the bound is {bound}");
    }
}

#[test]
fn saturating_threads_get_all_that_the_bucket_produces() {
    // It starts empty and cannot fill up, so no stall loses a token.
    let bucket = TokenBucket::new(quota("1e6/s burst 1e12"));
    bucket.set_available(0);
    let start = Instant::now();
    let granted = race(8, |_| {
        let verdicts =
            std::iter::from_fn(|| (start.elapsed() < secs(0.3)).then(|| bucket.try_acquire(1)));
        verdicts.flatten().count() as u64
    });
    let produced = start.elapsed().as_micros() as u64;
    let granted = granted.into_iter().sum::<u64>() + bucket.try_acquire_up_to(u64::MAX);
    assert!(granted + 1 >= produced, "{granted} granted of {produced}");
}

#[test]
fn two_racers_always_get_the_two_tokens() {
    const RACES: usize = 500_000;
    const BATCH: usize = 10_000;
    for _ in 0..RACES / BATCH {
        let buckets: Vec<_> = (0..BATCH).map(|_| TokenBucket::new(quota("2/h"))).collect();
        let arrived = AtomicUsize::new(0);
        let refused = race(2, |_| {
            let refused = buckets.iter().enumerate().filter(|(round, bucket)| {
                arrived.fetch_add(1, SeqCst);
                // Spinning lines the two up; yielding lets them finish on a busy machine.
                for spin in (0..).take_while(|_| arrived.load(SeqCst) < 2 * (round + 1)) {
                    if spin > 2000 {
                        std::thread::yield_now();
                    }
                }
                bucket.try_acquire(1).is_err()
            });
            refused.count()
        });
        assert_eq!(refused, [0, 0]);
    }
}

#[test]
fn takers_never_see_half_of_each_quota() {
    // With the clock still, every conversion is exact, so any mix-up changes the total.
    let quotas = ["1/h burst 50000", "1e9/s burst 60000", "7/s burst 70000", "1e5/s"].map(quota);
    let clock = ManualClock::new();
    clock.advance(secs(12_345.678));
    let (bucket, done) = (TokenBucket::with_clock(quotas[0], clock), AtomicBool::new(false));
    let granted = race(4, |thread| {
        if thread < 2 {
            quotas
                .iter()
                .cycle()
                .take_while(|_| !done.load(SeqCst))
                .for_each(|quota| bucket.set_quota(*quota));
            return 0;
        }
        let granted = std::iter::from_fn(|| bucket.try_acquire(1).ok()).count();
        done.store(true, SeqCst);
        granted
    });
    assert_eq!(granted.iter().sum::<usize>(), 50_000);
}

#[test]
fn the_default_clock_is_within_a_microsecond_of_the_os_and_never_falls() {
    let clock = DefaultClock::new();
    race(2, |_| {
        let mut last = 0;
        for _ in 0..300_000 {
            let (before, now, after) =
                (StdClock.now_nanos(), clock.now_nanos(), StdClock.now_nanos());
            assert!(
                last <= now && before < now + 1000 && now < after + 1000,
                "{last}, {before}, {now}, {after}"
            );
            last = now;
        }
    });
}

#[test]
fn blocked_threads_take_turns_and_none_returns_early() {
    let (bucket, start) = (TokenBucket::new(quota("2000/s burst 1")), Instant::now());
    let mut times = race(8, |_| {
        [(); 25].map(|()| bucket.acquire_blocking(1).map(|_| start.elapsed()).unwrap())
    })
    .concat();
    times.sort();
    for (index, time) in times.iter().enumerate() {
        assert!(
            time.as_secs_f64() > index as f64 / 2000.0 - 1e-6,
            "grant {index} came at {time:?}"
        );
    }
}

#[test]
fn a_blocked_thread_wakes_for_a_refund_or_a_manual_clock() {
    let clock = ManualClock::new();
    let bucket = TokenBucket::with_clock(quota("1/day burst 2"), clock.clone());
    let releases: [&(dyn Fn() + Sync); 2] =
        [&|| bucket.refund(1), &|| clock.advance(secs(86_400.0))];
    for release in releases {
        bucket.set_available(1);
        race(2, |thread| match thread {
            0 => assert!(bucket.acquire_blocking(2).is_ok()),
            _ => {
                while bucket.check(1).is_ok() {
                    std::thread::yield_now();
                }
                release();
            }
        });
        assert_eq!(bucket.available(), 0.0);
    }
}
