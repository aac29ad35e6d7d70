//! `KeyedLimiter`: keys, eviction, quotas and saving.

use std::hash::{BuildHasherDefault, Hasher};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use tokenwell::{KeyedLimiter, ManualClock, OwnedKey, Quota, Reason};

use crate::common::{assert_near, quota, race, secs};

pub(crate) fn keyed<K: OwnedKey>(text: &str) -> (KeyedLimiter<K, ManualClock>, ManualClock) {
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
    let both = |keys: [&str; 2]| {
        tokenwell::AllOf::new(keys.map(|it| limiter.bucket(it).cost(1))).try_acquire()
    };
    assert!(both(["x", "y"]).is_ok() && both(["z", "z"]).unwrap_err().retry_after().is_none());
    assert!(keys.iter().all(|key| limiter.try_acquire(key.as_str(), 1).is_err()));
}

#[test]
fn a_check_under_another_quota_sees_the_pause_and_the_waiters() {
    let (limiter, _) = keyed::<u64>("1/s burst 10");
    let pro = quota("100/s burst 10");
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
fn a_larger_quota_leaves_each_key_with_what_it_had_used() {
    let (limiter, clock) = keyed::<u64>("1/s burst 10");
    (0..2000).for_each(|key| limiter.bucket(&key).charge(key % 20 + 1));
    (0..2000).step_by(3).for_each(|key| limiter.bucket(&key).pause_for(Duration::ZERO));
    clock.advance(secs(1.0));
    for text in ["1/h burst 50", "9/s burst 60", "1e6/s burst 70", "5/day burst 80"] {
        limiter.set_quota(quota(text));
        for key in 0..2000 {
            let expected = (quota(text).capacity() - key % 20) as f64;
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
            (CAPACITY as usize + 7 - 1000 + 8 - rounds.iter().sum::<usize>()) as f64,
        );
    }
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

#[test]
fn restoring_an_older_record_neither_raises_a_plans_balance_nor_ends_the_plan() {
    let (limiter, _) = keyed::<u64>("100/day");
    limiter.try_acquire(&1, 30).unwrap();
    limiter.bucket_with(&2, quota("500/day")).try_acquire(30).unwrap();
    let older = limiter.save();
    let plan = quota("100000/day");
    limiter.bucket_with(&1, plan).set_available(40_000);
    limiter.bucket_with(&2, plan).set_available(99_999);
    limiter.restore(&older, Duration::ZERO).unwrap();
    let found = [1, 2].map(|key| (limiter.bucket(&key).available(), limiter.bucket(&key).quota()));
    assert_eq!(found, [(40_000.0, plan), (99_970.0, plan)]);
}

#[cfg(feature = "serde")]
#[test]
fn keys_saved_in_serde_format_1_open_whole() {
    let json = r#"[
        {"key":"plain","available":2.5,"quota":null,"paused_for":{"secs":0,"nanos":0}},
        {"key":"pro","available":-7.0,"quota":"at most 60/min burst 5","paused_for":{"secs":900,"nanos":0}}
    ]"#;
    let (limiter, _) = keyed::<String>("10/day");
    limiter.restore(&serde_json::from_str::<Vec<_>>(json).unwrap(), Duration::ZERO).unwrap();
    let pro = limiter.bucket("pro");
    assert_eq!((limiter.bucket("plain").available(), pro.available()), (2.5, -7.0));
    assert_eq!(pro.quota(), quota("at most 60/min burst 5"));
    assert_eq!(pro.check(1).unwrap_err().retry_after(), Some(secs(900.0)));
}

#[cfg(feature = "tokio")]
#[tokio::test]
async fn a_keys_future_outlives_its_bucket_and_one_function_serves_both_kinds() {
    async fn take_three(bucket: &impl tokenwell::Bucket) -> f64 {
        bucket.acquire(1).await.unwrap();
        tokenwell::AllOf::new([bucket.cost(2)]).try_acquire().unwrap();
        bucket.available()
    }
    let (limiter, clock) = keyed::<String>("10/s");
    let (whole, piece) = (limiter.bucket("k").acquire(1), limiter.bucket("k").acquire_piece(1));
    assert!(whole.await.is_ok() && piece.await.is_ok());
    let lone = tokenwell::TokenBucket::with_clock(quota("10/s"), clock);
    assert_eq!([take_three(&limiter.bucket("k")).await, take_three(&lone).await], [5.0, 7.0]);
}
