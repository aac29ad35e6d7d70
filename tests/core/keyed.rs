//! `KeyedLimiter`: keys, eviction, the limit on keys, quotas and saving.

use std::hash::{BuildHasherDefault, Hasher};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use tokenwell::{KeyedLimiter, ManualClock, OwnedKey, Quota, Reason};

use crate::common::{assert_near, quota, race, secs};

fn keyed<K: OwnedKey>(text: &str) -> (KeyedLimiter<K, ManualClock>, ManualClock) {
    let clock = ManualClock::new();
    (KeyedLimiter::with_clock(quota(text), clock.clone()), clock)
}

/// Lets time pass, and makes enough calls that store nothing for a whole pass of clean-up.
fn idle(limiter: &KeyedLimiter<u64, ManualClock>, clock: &ManualClock, seconds: f64) {
    clock.advance(secs(seconds));
    (0..600).for_each(|_| assert!(limiter.try_acquire(&u64::MAX, 0).is_ok()));
}

#[test]
fn traffic_on_one_key_drops_the_others() {
    let (limiter, clock) = keyed::<u64>("1/s burst 10");
    (0..100_000).for_each(|key| assert!(limiter.try_acquire(&key, 1).is_ok()));
    assert_eq!(limiter.len(), 100_000);
    clock.advance(secs(2.0));
    let _ = limiter.try_acquire(&0, 1);
    assert!(limiter.len() > 95_000, "one call does a bounded share");
    (0..600).for_each(|_| _ = limiter.try_acquire(&0, 1));
    assert_eq!(limiter.len(), 1);
}

#[test]
fn eviction_hands_out_no_new_burst() {
    let (limiter, clock) = keyed::<u64>("1/min burst 10");
    let drained = (0..=600).map(|_| {
        let drained = limiter.bucket(&1).try_acquire_up_to(10);
        clock.advance(secs(1.0));
        drained
    });
    assert_eq!(drained.sum::<u64>(), 20);
}

#[test]
fn only_full_keys_that_nothing_holds_are_dropped() {
    let (limiter, clock) = keyed::<u64>("1/s burst 10");
    limiter.bucket(&1).charge(100);
    limiter.bucket(&2).pause_for(secs(100.0));
    limiter.bucket_with(&3, quota("1/100s")).try_acquire(1).unwrap();
    limiter.bucket_with(&4, quota("1/s")).try_acquire(1).unwrap();
    limiter.try_acquire(&5, 10).unwrap();
    idle(&limiter, &clock, 99.0);
    assert_eq!(limiter.len(), 3);
    assert_eq!(limiter.try_acquire(&2, 1).unwrap_err().reason(), Reason::Paused);
    idle(&limiter, &clock, 2.0);
    assert!(limiter.is_empty());
}

#[test]
fn a_flood_is_dropped_early_and_keys_that_come_back_are_kept() {
    let (limiter, clock) = keyed::<u64>("1e6/s");
    let call = |key| {
        clock.advance(Duration::from_micros(5));
        limiter.try_acquire(&key, 1).unwrap();
    };
    (0..300_000).for_each(call);
    assert!(limiter.len() < 10_000, "{} keys of a flood are held", limiter.len());
    (0..200_000).for_each(|index| call(index % 10_000));
    assert!(limiter.len() > 8000, "only {} busy keys are held", limiter.len());
}

#[test]
fn passes_rest_in_between_and_longer_for_more_keys() {
    for (held, rest) in [(0, 1.0), (1_200_000, 1.2)] {
        let (limiter, clock) = keyed::<u64>("1/ms");
        (1..=held).for_each(|key| limiter.bucket(&key).charge(1_000_000));
        clock.advance(secs(1.0));
        (0..512).for_each(|_| limiter.bucket(&0).set_available(0));
        idle(&limiter, &clock, rest - 0.1);
        assert_eq!(limiter.len() as u64, held + 1);
        idle(&limiter, &clock, 0.2);
        assert_eq!(limiter.len() as u64, held);
    }
}

#[test]
fn looking_or_being_refused_stores_no_key() {
    let (limiter, _) = keyed::<u64>("5/s");
    for bucket in [limiter.bucket(&1), limiter.bucket_with(&1, quota("5/min"))] {
        assert!(bucket.check(5).is_ok() && bucket.try_acquire(6).is_err());
        bucket.refund(1);
        assert_eq!(bucket.available(), 5.0);
    }
    assert!(limiter.is_empty());
}

#[test]
fn keys_are_compared_exactly_even_if_all_hashes_collide() {
    #[derive(Default)]
    struct Constant;
    impl Hasher for Constant {
        fn finish(&self) -> u64 {
            u64::MAX
        }
        fn write(&mut self, _: &[u8]) {}
    }
    let hasher = BuildHasherDefault::<Constant>::default();
    let limiter = KeyedLimiter::<Box<str>, _, _>::with_clock_and_hasher(
        quota("1/s"),
        ManualClock::new(),
        hasher,
    );
    let odd = ["", " ", "a", "A", "a ", "é", "e\u{301}", "\0"].map(String::from);
    let keys: Vec<_> = (0..200).map(|n| n.to_string()).chain(odd).collect();
    assert!(keys.iter().all(|key| limiter.try_acquire(key.as_str(), 1).is_ok()));
    assert!(keys.iter().all(|key| limiter.try_acquire(key.as_str(), 1).is_err()));
}

#[test]
fn past_the_limit_only_new_keys_are_refused_and_only_until_one_is_full() {
    let (limiter, clock) = keyed::<u64>("10/s");
    let limiter = limiter.with_max_keys(100);
    let granted = race(4, |thread| {
        (0..100).filter(|key| limiter.try_acquire(&(key * 4 + thread as u64), 1).is_ok()).count()
    });
    assert_eq!((granted.iter().sum(), limiter.len()), (100, 100));
    let newcomer = limiter.bucket(&999);
    for verdict in [
        newcomer.try_acquire(1),
        newcomer.acquire_blocking(1),
        limiter.bucket_with(&999, quota("1/s")).try_acquire(1),
    ] {
        let denied = verdict.unwrap_err();
        assert_eq!((denied.reason(), denied.retry_after()), (Reason::TooManyKeys, Some(secs(1.0))));
        assert_eq!(denied.full_after(), secs(1.0));
    }
    assert!(newcomer.try_acquire(0).is_ok());
    assert_eq!(newcomer.try_acquire(11).unwrap_err().retry_after(), None);
    assert!(limiter.try_acquire(&limiter.save()[0].key, 9).is_ok());
    limiter.bucket(&998).charge(50);
    assert_eq!(limiter.bucket(&998).available(), -40.0);
    clock.advance(secs(0.1));
    assert!(newcomer.try_acquire(1).is_ok());
    assert_eq!(limiter.len(), 3);
}

#[test]
fn at_the_limit_the_search_for_a_full_key_reaches_every_shard() {
    let (limiter, clock) = keyed::<u64>("1/s burst 10");
    let limiter = limiter.with_max_keys(20_000);
    (0..20_000).for_each(|key| limiter.bucket(&key).charge(5));
    for key in 0..10 {
        limiter.bucket(&key).refund(5);
        let mut tries = (0..40).inspect(|_| clock.advance(secs(0.001)));
        assert!(tries.any(|_| limiter.try_acquire(&!key, 5).is_ok()));
    }
}

#[test]
fn a_key_has_one_balance_whatever_quota_its_calls_pass() {
    let (limiter, clock) = keyed::<u64>("1/s burst 10");
    let (free, pro) = (limiter.bucket(&1), limiter.bucket_with(&1, quota("100/s")));
    free.try_acquire(10).unwrap();
    assert_near(pro.try_acquire(50).unwrap_err().retry_after().unwrap().as_secs_f64(), 0.5);
    clock.advance(secs(0.5));
    assert_eq!((free.available(), free.quota()), (10.0, quota("1/s burst 10")));
    limiter.set_quota(quota("1/s burst 5"));
    assert_eq!(pro.try_acquire(10).unwrap().remaining(), 40, "neither converted it");
    assert_eq!(free.try_acquire(1).unwrap().remaining(), 4);
    clock.advance(secs(1.0));
    assert_eq!(pro.try_acquire(1).unwrap().remaining(), 99, "a full key counts as absent");
}

#[test]
fn a_check_under_another_quota_sees_the_pause_and_the_waiters() {
    let (limiter, _) = keyed::<u64>("1/s burst 10");
    let pro = quota("100/s");
    limiter.bucket(&1).pause_for(secs(5.0));
    assert_eq!(limiter.bucket_with(&1, pro).check(1).unwrap_err().retry_after(), Some(secs(5.0)));

    let free = limiter.bucket(&2);
    free.set_available(4);
    race(2, |thread| match thread {
        0 => assert!(free.acquire_blocking(6).is_ok()),
        _ => {
            while free.check(1).is_ok() {
                std::thread::yield_now();
            }
            let verdict = limiter.bucket_with(&2, pro).check(1);
            free.refund(2);
            assert_eq!(verdict.unwrap_err().reason(), Reason::TooFewTokens);
        }
    });
}

#[test]
fn a_new_quota_keeps_balances_and_fills_full_keys() {
    let (limiter, clock) = keyed::<u64>("1/s burst 10");
    (0..2000).for_each(|key| limiter.bucket(&key).charge(key % 20 + 1));
    (0..2000).step_by(3).for_each(|key| limiter.bucket(&key).pause_for(Duration::ZERO));
    clock.advance(secs(1.0));
    for text in ["1/h burst 50", "9/s burst 60", "1e6/s burst 70", "5/day burst 80"] {
        limiter.set_quota(quota(text));
        for key in 0..2000 {
            let expected = if key % 20 == 0 {
                quota(text).capacity() as f64
            } else {
                10.0 - (key % 20) as f64
            };
            assert_near(limiter.bucket(&key).available(), expected);
        }
    }
    limiter.set_quota(Quota::unlimited());
    assert!(limiter.try_acquire(&19, u64::MAX).is_ok());
    idle(&limiter, &clock, 2.0);
    assert!(limiter.is_empty());
}

#[test]
fn takes_racing_resizes_evictions_promotions_and_new_quotas_are_counted_once() {
    const CAPACITY: u64 = 5_000_000;
    let (limiter, clock) = keyed::<String>("1/min burst 5e6");
    let hot: Vec<_> = (0..64).map(|key| format!("hot {key}")).collect();
    hot.iter().for_each(|key| limiter.bucket(key).charge(1000));
    let done = AtomicBool::new(false);
    let rounds = race(4, |thread| {
        if thread > 0 {
            let rounds = (0..).take_while(|_| !done.load(SeqCst));
            return rounds
                .map(|_| hot.iter().for_each(|key| _ = limiter.try_acquire(key, 1).unwrap()))
                .count();
        }
        for (wave, promoted) in hot[..8].iter().enumerate() {
            for key in (0..15_000).map(|key| format!("{wave} {key}")) {
                limiter.try_acquire(&key, 1).unwrap();
                limiter.bucket(&key).refund(1);
            }
            limiter.bucket(promoted).pause_for(Duration::ZERO);
            limiter.set_quota(limiter.quota().with_capacity(CAPACITY + wave as u64).unwrap());
            clock.advance(secs(60.0));
        }
        done.store(true, SeqCst);
        0
    });
    for key in &hot {
        assert_near(
            limiter.bucket(key).available(),
            (CAPACITY as usize - 1000 + 8 - rounds.iter().sum::<usize>()) as f64,
        );
    }
}

#[test]
fn every_key_is_dropped_with_its_limiter() {
    let (limiter, _) = keyed::<Arc<u8>>("1/s");
    let key = Arc::new(1);
    limiter.bucket_with(&key, quota("2/s")).charge(1);
    assert_eq!(Arc::strong_count(&key), 2);
    drop(limiter);
    assert_eq!(Arc::strong_count(&key), 1);
}

#[test]
fn a_key_that_panics_in_a_resize_loses_no_balance() {
    static ARMED: AtomicBool = AtomicBool::new(false);
    #[derive(PartialEq, Eq, Hash)]
    struct Fragile(u32);
    impl Clone for Fragile {
        fn clone(&self) -> Self {
            assert!(self.0 >= 2000 || !ARMED.swap(false, SeqCst));
            Self(self.0)
        }
    }
    let (limiter, _) = keyed::<Fragile>("1/s");
    (0..2000).for_each(|key| limiter.bucket(&Fragile(key)).charge(1));
    ARMED.store(true, SeqCst);
    let insert = |key| {
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            limiter.try_acquire(&Fragile(key), 1)
        }))
    };
    assert_eq!((2000..20_000).filter(|key| insert(*key).is_err()).count(), 1);
    assert!((0..2000).all(|key| limiter.try_acquire(&Fragile(key), 1).is_err()));
}

#[test]
fn saved_keys_come_back_with_fraction_debt_quota_and_pause() {
    let (old, clock) = keyed::<String>("1/s burst 100");
    let pro = quota("2/s burst 1000");
    old.bucket("debt").charge(150);
    old.bucket_with("pro", pro).charge(500);
    old.bucket("paused").pause_for(secs(30.0));
    old.bucket("soon full").charge(2);
    old.bucket("busy").charge(20);
    clock.advance(secs(0.5));
    let saved = old.save();
    #[cfg(feature = "serde")]
    let saved: Vec<_> = serde_json::from_str(&serde_json::to_string(&saved).unwrap()).unwrap();

    let (new, _) = keyed::<String>("1/s burst 100");
    new.bucket("busy").charge(90);
    new.restore(&saved, secs(10.0)).unwrap();
    assert_near(new.bucket("debt").available(), -39.5);
    assert_near(new.bucket_with("pro", pro).available(), 521.0);
    assert_eq!(new.try_acquire("paused", 1).unwrap_err().retry_after(), Some(secs(19.5)));
    assert_eq!((new.bucket("busy").available(), new.len()), (10.0, 4));
}
