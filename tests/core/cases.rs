//! Faults that users have hit in other limiters: bursts, rounding, range, clocks and new quotas.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use tokenwell::{Clock, Denied, Granted, ManualClock, Quota, Reason, TokenBucket};

use crate::common::model::YEAR;
use crate::common::{Dial, assert_near, on_every_clock, quota, secs};

fn drain(bucket: &TokenBucket<impl Clock>) -> u64 {
    bucket.try_acquire_up_to(u64::MAX)
}

/// Refused for `seconds`, or for 1 ns less, which exactness allows.
#[track_caller]
fn assert_waits(verdict: Result<Granted, Denied>, seconds: f64) {
    let early = secs(seconds).checked_sub(verdict.unwrap_err().retry_after().unwrap());
    assert!(early.is_some_and(|early| early.as_nanos() <= 1), "{verdict:?} is not {seconds} s");
}

#[test]
fn idling_adds_no_token() {
    on_every_clock("5/s", |bucket, clock| {
        assert_eq!(drain(&bucket), 5);
        clock.advance(secs(2.0));
        assert_eq!(drain(&bucket), 5);
        assert_waits(bucket.try_acquire(1), 0.2);
    });
}

#[test]
fn an_impossible_request_is_never() {
    on_every_clock("10/s", |bucket, _| {
        for n in [11, 1 << 32, u64::MAX] {
            for verdict in [bucket.try_acquire(n), bucket.check(n), bucket.acquire_blocking(n)] {
                let denied = verdict.unwrap_err();
                assert_eq!(
                    (denied.retry_after(), denied.reason()),
                    (None, Reason::ExceedsCapacity)
                );
            }
        }
        assert_eq!(bucket.try_acquire(10).unwrap().remaining(), 0);
        assert_waits(bucket.try_acquire(10), 1.0);
    });
}

#[test]
fn idling_full_gives_one_burst() {
    on_every_clock("20/s burst 100", |bucket, clock| {
        let drained = [5.0, 0.0, 1.0].map(|step| {
            clock.advance(secs(step));
            drain(&bucket)
        });
        assert_eq!(drained, [100, 0, 20]);
    });
}

#[test]
fn zero_tokens_are_granted_even_in_debt_or_paused() {
    on_every_clock("1/s", |bucket, _| {
        bucket.charge(5);
        assert_eq!(bucket.try_acquire(0).unwrap().remaining(), 0);
        bucket.pause_for(secs(9.0));
        assert!(bucket.try_acquire(0).is_ok() && bucket.acquire_blocking(0).is_ok());
        assert_eq!(bucket.available(), -4.0);
    });
}

#[test]
fn fast_rates_are_not_rounded() {
    for (text, per_milli) in
        [("6e8/s burst 1e6", 600_000), ("5e9/s burst 1e10", 5_000_000), ("1e12/s", 1_000_000_000)]
    {
        on_every_clock(text, |bucket, clock| {
            drain(&bucket);
            let drained = (0..1000).map(|_| {
                clock.advance(secs(0.001));
                drain(&bucket)
            });
            assert_eq!(drained.sum::<u64>(), 1000 * per_milli);
        });
    }
}

#[test]
fn polling_keeps_the_remainder() {
    on_every_clock("10/s", |bucket, clock| {
        drain(&bucket);
        let granted = (1..=1000).filter(|_| {
            clock.advance(secs(0.001));
            bucket.try_acquire(1).is_ok()
        });
        assert!(granted.eq((100..=1000).step_by(100)));
    });
}

#[test]
fn a_wait_counts_a_partial_token() {
    on_every_clock("1/s", |bucket, clock| {
        drain(&bucket);
        clock.advance(secs(0.2));
        assert_waits(bucket.try_acquire(1), 0.8);
    });
}

#[test]
fn long_idling_leaves_the_bucket_exactly_full() {
    let idles =
        [7 * 86_400_000_000_000, (1 << 32) * 1000 + 1, (1 << 32) * 1_000_000 + 1, 10 * YEAR];
    for (text, idle) in
        ["2e7/s", "1/s burst 10"].into_iter().flat_map(|text| idles.map(|idle| (text, idle)))
    {
        on_every_clock(text, |bucket, clock| {
            let capacity = drain(&bucket);
            clock.advance(Duration::from_nanos(idle));
            assert_eq!((bucket.available(), drain(&bucket)), (capacity as f64, capacity));
        });
    }
}

#[test]
fn the_longest_idle_and_the_deepest_debt_hold_at_every_rate() {
    for (text, derating) in
        [("1/y burst 10", 1), ("999999999/s burst 1e15", 1), ("1e12/s burst 1e15", 1000)]
    {
        let clock = ManualClock::new();
        let bucket = TokenBucket::with_clock(quota(text), clock.clone());
        clock.advance(Duration::from_nanos(30 * YEAR / derating));
        assert_eq!(drain(&bucket), bucket.quota().capacity());
        (0..3).for_each(|_| bucket.charge(u64::MAX));
        let years = -bucket.available() / bucket.quota().tokens_per_second() * 1e9 / YEAR as f64;
        assert_near(years * derating as f64, 10.0);
    }
}

#[test]
fn no_reading_or_argument_panics_or_overfills() {
    let extremes = [0, 1, 1 << 32, 1 << 62, 1 << 63, u64::MAX - 1, u64::MAX];
    let quotas = ["1/y", "3/s", "1e12/s burst 1e15", "1e12/s burst 1", "unlimited"].map(quota);
    let (dial, mut rng) = (Dial::default(), fastrand::Rng::with_seed(4));
    let bucket = TokenBucket::with_clock(quotas[0], &dial);
    for _ in 0..200_000 {
        let [now, n] =
            [(); 2].map(|()| if rng.bool() { rng.u64(..) } else { extremes[rng.usize(..7)] });
        dial.set(now);
        match rng.u8(..7) {
            0 => bucket.set_quota(quotas[rng.usize(..5)]),
            1 => bucket.refund(n),
            2 => bucket.charge(n),
            3 => bucket.set_available(n),
            4 => bucket.lower_to(n),
            5 => assert!(bucket.try_acquire_up_to(n) <= n),
            _ => assert!(!format!("{:?}", bucket.try_acquire(n)).is_empty()),
        }
        assert!(
            bucket.quota().is_unlimited() || bucket.available() <= bucket.quota().capacity() as f64
        );
    }
}

#[test]
fn readings_out_of_order_mint_nothing() {
    for origin in [0, 9 * YEAR] {
        let dial = Dial::default();
        dial.set(origin);
        let bucket = TokenBucket::with_clock(quota("10/s burst 3"), &dial);
        let granted = [1000, 900, 900, 1000, 900, 1000, 1000].into_iter().filter(|millis| {
            dial.set(origin + millis * 1_000_000);
            bucket.try_acquire(1).is_ok()
        });
        assert_eq!(granted.count(), 3);
    }
}

/// A counter whose quick readings lag by `lag`, and that counts its ordered ones.
#[derive(Default)]
struct Lagging {
    time: ManualClock,
    lag: AtomicU64,
    ordered: AtomicU64,
}

impl Clock for Lagging {
    fn now_nanos(&self) -> u64 {
        self.time.now_nanos() - self.lag.load(Relaxed)
    }

    fn now_nanos_ordered(&self) -> u64 {
        self.ordered.fetch_add(1, Relaxed);
        self.time.now_nanos()
    }
}

#[test]
fn only_a_narrow_refusal_is_confirmed_and_once_for_each_word() {
    let clock = Lagging::default();
    let bucket = TokenBucket::with_clock(quota("1/s"), &clock);
    let confirmations = || clock.ordered.load(Relaxed);
    drain(&bucket);
    for (nanos, expected) in [(999_980_000, 0), (10_000, 1), (5000, 1)] {
        clock.time.advance(Duration::from_nanos(nanos));
        assert!(bucket.try_acquire(1).is_err() && bucket.try_acquire(1).is_err());
        assert_eq!(confirmations(), expected);
    }
    clock.time.advance(secs(1.0));
    drain(&bucket);
    clock.time.advance(secs(1.0));
    clock.lag.store(500, Relaxed);
    assert!(bucket.check(1).is_ok() && bucket.try_acquire(1).is_ok());
    assert_eq!(confirmations(), 3);
}

#[test]
fn no_verb_mints_while_the_clock_is_years_behind() {
    let dial = Dial::default();
    dial.set(9 * YEAR);
    let bucket = TokenBucket::with_clock(quota("1/s burst 10"), &dial);
    bucket.charge(10);
    dial.set(YEAR);
    assert_eq!(drain(&bucket), 0);
    bucket.refund(2);
    bucket.charge(1);
    bucket.lower_to(5);
    dial.set(9 * YEAR);
    assert_near(bucket.available(), 1.0);
}

#[test]
fn a_raised_rate_shortens_the_wait() {
    on_every_clock("1/h burst 10", |bucket, clock| {
        drain(&bucket);
        clock.advance(secs(60.0));
        bucket.set_quota(quota("1/s burst 10"));
        assert_near(bucket.available(), 1.0 / 60.0);
        assert_near(
            bucket.try_acquire(1).unwrap_err().retry_after().unwrap().as_secs_f64(),
            59.0 / 60.0,
        );
    });
}

#[test]
fn a_new_rate_does_not_apply_to_the_past() {
    on_every_clock("1/s burst 100", |bucket, clock| {
        drain(&bucket);
        clock.advance(secs(10.0));
        bucket.set_quota(quota("100/s"));
        assert_near(bucket.available(), 10.0);
        clock.advance(secs(0.1));
        assert_eq!(drain(&bucket), 20);
    });
}

#[test]
fn an_old_capacity_does_not_linger() {
    on_every_clock("1/s burst 20", |bucket, _| {
        bucket.set_quota(quota("1/s burst 10"));
        assert_eq!(bucket.available(), 10.0);
        assert_eq!(bucket.try_acquire(12).unwrap_err().retry_after(), None);
        bucket.set_quota(quota("1/s burst 20"));
        assert_eq!(bucket.available(), 10.0);
    });
}

#[test]
fn a_new_quota_keeps_debt_and_the_same_one_changes_nothing() {
    on_every_clock("3/s", |bucket, clock| {
        bucket.charge(10);
        bucket.set_quota(quota("7/day"));
        assert_eq!(bucket.available(), -7.0);
        clock.advance(secs(1.234_567_891));
        let before = bucket.available();
        (0..10).for_each(|_| bucket.set_quota(quota("14 per 2 days burst 7")));
        assert_eq!(bucket.available(), before);
        assert_eq!(bucket.quota().to_string(), "14/2d burst 7");
    });
}

#[test]
fn unlimited_grants_everything_and_ends_full() {
    on_every_clock("5/s", |bucket, _| {
        bucket.charge(100);
        bucket.set_quota(Quota::unlimited());
        bucket.charge(100);
        let granted = bucket.try_acquire(u64::MAX).unwrap();
        assert_eq!((granted.remaining(), granted.full_after()), (u64::MAX, Duration::ZERO));
        assert_eq!((bucket.try_acquire_up_to(77), bucket.available()), (77, f64::INFINITY));
        bucket.pause_for(secs(1.0));
        assert_eq!(bucket.try_acquire(1).unwrap_err().capacity(), u64::MAX);
        bucket.set_quota(quota("9/s"));
        assert_eq!(bucket.available(), 9.0);
    });
}

#[test]
fn public_types_can_be_shared_and_are_small() {
    fn shared<T: Send + Sync + Unpin + 'static>() -> usize {
        size_of::<T>()
    }
    assert!(shared::<TokenBucket>() <= 384 && shared::<tokenwell::ShardedBucket>() <= 512);
    assert_eq!(shared::<tokenwell::BareBucket>(), 8);
    assert!(
        shared::<Result<Granted, Denied>>() <= 64
            && shared::<Result<Quota, tokenwell::QuotaError>>() < 128
    );
}

#[test]
fn no_window_holds_more_than_the_largest_hard_limit_through_any_changes() {
    for seed in crate::common::seeds(300) {
        let (mut rng, clock) = (fastrand::Rng::with_seed(seed), ManualClock::new());
        let any_limit = |rng: &mut fastrand::Rng| {
            let limit = [10, 30, 100, 100][rng.usize(..4)];
            Quota::at_most(limit, secs(20.0), rng.u64(1..limit)).unwrap()
        };
        let bucket = TokenBucket::with_clock(any_limit(&mut rng), clock.clone());
        let mut taken = Vec::new();
        for _ in 0..300 {
            taken.push(
                bucket.try_acquire_up_to([0, 100][usize::from(rng.u8(..20) <= seed as u8 % 20)]),
            );
            while rng.u8(..8) == 0 {
                bucket.set_quota(any_limit(&mut rng));
            }
            clock.advance(secs(1.0));
        }
        assert!(taken.windows(21).all(|window| window.iter().sum::<u64>() <= 100), "seed {seed}");
    }
}
