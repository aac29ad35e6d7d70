use std::hash::{BuildHasherDefault, Hasher};
use std::sync::Arc;
use std::time::Duration;

use tokenwell::KeyedLimiter;

use crate::{MILLI, Ticking, model, quota, spawn, whole};

/// Puts every key in one shard, with a tag of its own.
#[derive(Default)]
struct Identity(u64);

impl Hasher for Identity {
    fn finish(&self) -> u64 {
        self.0
    }

    fn write(&mut self, bytes: &[u8]) {
        self.0 = bytes[0].into();
    }
}

type Limiter = KeyedLimiter<u8, Ticking, BuildHasherDefault<Identity>>;

fn limiter(clock: &Ticking) -> Arc<Limiter> {
    Arc::new(Limiter::with_clock_and_hasher(quota("4/day"), clock.clone(), Default::default()))
}

/// Races two takes on key 0, which holds `before` tokens, against `other`.
fn two_takes_against(limiter: &Arc<Limiter>, before: i64, other: fn(&Limiter)) {
    let other = spawn(limiter, other);
    let remaining = [(); 2].map(|()| limiter.try_acquire(&0, 1).unwrap().remaining() as i64);
    other.join().unwrap();
    assert_eq!(remaining, [before - 1, before - 2]);
    assert_eq!(whole(limiter.bucket(&0).available()), before - 2);
}

fn after_idling(prepare: fn(&Limiter)) {
    model(move || {
        let clock = Ticking::wide();
        let limiter = limiter(&clock);
        prepare(&limiter);
        clock.advance(100_000_000 * MILLI);
        two_takes_against(&limiter, 4, |limiter| _ = limiter.try_acquire(&1, 0));
        assert_eq!(limiter.len(), 1);
    });
}

#[test]
fn take_against_eviction() {
    after_idling(|limiter| limiter.bucket(&0).charge(1));
}

#[test]
fn take_against_eviction_of_a_promoted_key() {
    after_idling(|limiter| limiter.bucket(&0).pause_for(Duration::ZERO));
}

#[test]
fn take_against_resize() {
    model(|| {
        let limiter = limiter(&Ticking::wide());
        (0..6).for_each(|key| limiter.bucket(&key).charge(1));
        two_takes_against(&limiter, 3, |limiter| limiter.bucket(&6).charge(1));
    });
}

#[test]
fn take_against_a_return_and_a_resize() {
    model(|| {
        let clock = Ticking::wide();
        let limiter = limiter(&clock);
        (0..6).for_each(|key| limiter.bucket(&key).charge(1 + 100 * u64::from(key)));
        clock.advance(100_000_000 * MILLI);
        assert!(limiter.try_acquire(&1, 0).is_ok() && limiter.len() == 5);
        let other = spawn(&limiter, |limiter| [0, 6].map(|key| limiter.bucket(&key).charge(1)));
        assert!(limiter.try_acquire(&0, 1).is_ok() && limiter.try_acquire(&0, 1).is_ok());
        other.join().unwrap();
        assert_eq!(whole(limiter.bucket(&0).available()), 1);
    });
}

#[test]
fn take_against_promotion() {
    model(|| {
        let limiter = limiter(&Ticking::wide());
        limiter.bucket(&0).charge(1);
        two_takes_against(&limiter, 3, |limiter| limiter.bucket(&0).pause_for(Duration::ZERO));
    });
}

#[test]
fn new_key_against_set_quota() {
    model(|| {
        let limiter = limiter(&Ticking::wide());
        two_takes_against(&limiter, 4, |limiter| limiter.set_quota(quota("4/h")));
        assert!(limiter.bucket(&0).check(0).unwrap().full_after() <= Duration::from_secs(1800));
    });
}

#[test]
fn two_first_takes_share_one_bucket() {
    model(|| {
        let limiter = limiter(&Ticking::wide());
        let other = spawn(&limiter, |limiter| limiter.try_acquire(&0, 3).is_ok());
        assert_ne!(limiter.try_acquire(&0, 3).is_ok(), other.join().unwrap());
        assert_eq!(limiter.len(), 1);
    });
}

#[test]
fn take_against_an_upgrade() {
    model(|| {
        let limiter = limiter(&Ticking::wide());
        limiter.bucket(&0).charge(1);
        let upgrade = |limiter: &Limiter| limiter.bucket_with(&0, quota("10/day")).charge(1);
        let other = spawn(&limiter, upgrade);
        assert!(limiter.try_acquire(&0, 1).is_ok());
        other.join().unwrap();
        assert_eq!(whole(limiter.bucket(&0).available()), 7);
    });
}

/// How many of a batch of takes on key 0 are granted.
fn batch(limiter: &Limiter, takes: usize) -> usize {
    let mut granted = 0;
    limiter
        .try_acquire_each(vec![(&0, 1); takes], |verdict| granted += usize::from(verdict.is_ok()));
    granted
}

#[test]
fn no_false_refusal_in_a_batch() {
    model(|| {
        let clock = Ticking::wide();
        let limiter = limiter(&clock);
        limiter.bucket(&0).charge(1);
        // It is full again, and too briefly to be dropped.
        limiter.bucket(&0).refund(1);
        let other = spawn(&limiter, |limiter| limiter.try_acquire(&0, 2).is_ok());
        assert_eq!((batch(&limiter, 2), other.join().unwrap()), (2, true));
    });
}

#[test]
fn batch_against_resize() {
    model(|| {
        let limiter = limiter(&Ticking::wide());
        (0..6).for_each(|key| limiter.bucket(&key).charge(1));
        let other = spawn(&limiter, |limiter| limiter.bucket(&6).charge(1));
        assert_eq!(batch(&limiter, 2), 2);
        other.join().unwrap();
        assert_eq!(whole(limiter.bucket(&0).available()), 1);
    });
}
