//! `KeyedLimiter` at its limit on keys.

use tokenwell::Reason;

use crate::common::{quota, race, secs};
use crate::keyed::keyed;

#[test]
fn past_the_limit_only_new_keys_are_refused_and_only_until_one_is_idle() {
    let (limiter, clock) = keyed::<u64>("10/s");
    let limiter = limiter.with_max_keys(100);
    let granted = race(4, |thread| {
        (0..100).filter(|key| limiter.try_acquire(&(key * 4 + thread as u64), 1).is_ok()).count()
    });
    assert_eq!((granted.iter().sum(), limiter.len()), (100, 100));
    let newcomer = limiter.bucket(&999);
    for verdict in [
        newcomer.try_acquire(1),
        newcomer.check(1),
        newcomer.acquire_blocking(1),
        limiter.bucket_with(&999, quota("1/s")).try_acquire(1),
    ] {
        let denied = verdict.unwrap_err();
        assert_eq!((denied.reason(), denied.retry_after()), (Reason::TooManyKeys, Some(secs(0.1))));
        assert_eq!(denied.full_after(), secs(0.1));
    }
    assert!(newcomer.try_acquire(0).is_ok());
    assert_eq!(newcomer.try_acquire(11).unwrap_err().retry_after(), None);
    assert!(limiter.try_acquire(&limiter.save()[0].key, 9).is_ok());
    limiter.bucket(&998).charge(50);
    assert_eq!(limiter.bucket(&998).available(), -40.0);
    clock.advance(secs(0.1));
    assert!(newcomer.try_acquire(1).is_ok());
    assert!(limiter.len() <= 100);
}

#[test]
fn every_idle_key_makes_room_at_once_however_it_became_idle() {
    let (limiter, clock) = keyed::<u64>("1/s burst 10");
    let limiter = limiter.with_max_keys(200_000);
    (0..199_900).for_each(|key| limiter.bucket(&key).charge(10));
    (199_900..200_000).for_each(|key| limiter.bucket(&key).pause_for(secs(500.0)));
    let mut newcomers = 1_000_000..;
    let mut admitted =
        || newcomers.by_ref().take(150).filter(|key| limiter.try_acquire(key, 10).is_ok()).count();
    assert_eq!(admitted(), 0);
    (0..100).for_each(|key| limiter.bucket(&key).refund(10));
    assert_eq!(admitted(), 100);
    (199_900..200_000).for_each(|key| limiter.bucket(&key).resume());
    assert_eq!(admitted(), 100);
    (100..150).for_each(|key| limiter.bucket(&key).lower_to(0));
    (150..200)
        .for_each(|key| _ = limiter.bucket_with(&key, quota("100/s burst 10")).try_acquire(0));
    (200..250).for_each(|key| limiter.bucket_with(&key, quota("20/s burst 10")).refund(9));
    clock.advance(secs(0.1));
    assert_eq!(admitted(), 100);
    limiter.set_quota(quota("1000/s burst 10"));
    clock.advance(secs(0.01));
    assert_eq!(admitted(), 150);
}

#[test]
fn a_new_key_that_obeys_retry_after_gets_in_on_its_next_try() {
    for text in ["5/day", "at most 10/day burst 5"] {
        let (limiter, clock) = keyed::<u64>(text);
        let limiter = limiter.with_max_keys(1000);
        for key in 0..1000 {
            limiter.try_acquire(&key, 1 + key % 5).unwrap();
            clock.advance(secs(1.0));
        }
        for key in 1000..1020 {
            let wait = limiter.try_acquire(&key, 5).unwrap_err().retry_after().unwrap();
            clock.advance(wait - secs(1e-9));
            assert!(limiter.bucket(&key).check(5).is_err());
            clock.advance(secs(1e-9));
            assert!(limiter.try_acquire(&key, 5).is_ok(), "{text}");
        }
    }
}

#[test]
fn charges_and_pauses_pass_the_limit_only_up_to_a_bound_and_no_key_escapes_them() {
    for pauses in [false, true] {
        let (limiter, clock) = keyed::<u64>("1/s");
        let limiter = limiter.with_max_keys(1);
        for key in 0..100_000 {
            match (pauses, if key < 1002 { 5 } else { 50 }) {
                (true, seconds) => limiter.bucket(&key).pause_for(secs(seconds as f64)),
                (false, seconds) => limiter.bucket(&key).charge(seconds),
            }
        }
        assert_eq!(limiter.len(), 1002);
        clock.advance(secs(10.0));
        let denied = limiter.try_acquire(&99_999, 1).unwrap_err();
        assert_eq!(
            (denied.reason(), denied.retry_after()),
            (Reason::TooManyKeys, Some(secs(40.0)))
        );
        clock.advance(secs(40.0));
        assert!(limiter.try_acquire(&99_999, 1).is_ok());
    }
}

#[test]
fn endless_pauses_that_found_no_room_hold_new_keys_back_for_an_hour_at_most() {
    let (limiter, clock) = keyed::<u64>("1/s");
    let limiter = limiter.with_max_keys(10);
    (0..9000).for_each(|key| limiter.bucket(&key).pause_for(std::time::Duration::MAX));
    (0..9000).for_each(|key| limiter.bucket(&key).resume());
    clock.advance(secs(3600.0));
    assert!((10_000..10_010).all(|key| limiter.try_acquire(&key, 1).is_ok()));
}
