use std::cell::Cell;
use std::sync::Arc;

use tokenwell::{Clock, TokenBucket};

use crate::{MILLI, Ticking, model, quota, spawn, whole};

fn bucket(text: &str) -> Arc<TokenBucket<Ticking>> {
    Arc::new(TokenBucket::with_clock(quota(text), Ticking::wide()))
}

fn take<C: Clock>(bucket: &TokenBucket<C>) -> u64 {
    bucket.try_acquire(1).is_ok().into()
}

#[test]
fn no_double_spend() {
    model(|| {
        let bucket = bucket("2/h");
        let others = [(); 2].map(|()| spawn(&bucket, take));
        let granted = take(&bucket) + others.map(|other| other.join().unwrap()).iter().sum::<u64>();
        assert_eq!((granted, whole(bucket.available())), (2, 0));
    });
}

#[test]
fn no_minting_from_a_stale_reading() {
    model(|| {
        // One token a tick, far from full: each tick must be credited exactly once.
        let clock = Ticking::wide();
        let bucket = Arc::new(TokenBucket::with_clock(quota("1/ms burst 100"), clock.clone()));
        let start = clock.advance(0);
        bucket.set_available(10);
        let other = spawn(&bucket, |bucket| take(bucket) + take(bucket));
        let granted = take(&bucket) + other.join().unwrap();
        let ticks = (clock.advance(0) - start) / MILLI;
        assert_eq!(whole(bucket.available()), (10 + ticks - granted) as i64);
    });
}

#[test]
fn no_false_refusal() {
    model(|| {
        let bucket = bucket("2/h");
        let other = spawn(&bucket, take);
        assert_eq!(take(&bucket) + other.join().unwrap(), 2);
    });
}

loom::thread_local!(static EARLY: Cell<Option<u64>> = Cell::new(None));

/// A counter that the processor has read ahead of the call, unless the reading is ordered.
struct RunsAhead(Ticking);

impl Clock for RunsAhead {
    fn now_nanos(&self) -> u64 {
        EARLY.with(Cell::take).unwrap_or_else(|| self.0.now_nanos())
    }

    fn now_nanos_ordered(&self) -> u64 {
        self.0.now_nanos()
    }
}

#[test]
fn no_false_refusal_when_the_counter_is_read_ahead_of_the_word() {
    model(|| {
        let clock = Ticking::by(100);
        let bucket = Arc::new(TokenBucket::with_clock(quota("2/h"), RunsAhead(clock.clone())));
        let other = spawn(&bucket, take);
        EARLY.with(|early| early.set(Some(clock.now_nanos())));
        assert_eq!(take(&bucket) + other.join().unwrap(), 2);
    });
}

#[test]
fn refund_against_take() {
    model(|| {
        let bucket = bucket("3/h");
        bucket.set_available(2);
        let refund = spawn(&bucket, |bucket| bucket.refund(2));
        let after_take = bucket.try_acquire(2).unwrap().remaining();
        refund.join().unwrap();
        assert!(matches!((after_take, whole(bucket.available())), (0, 2) | (1, 1)));
    });
}

#[test]
fn set_quota_against_take() {
    model(|| {
        let bucket = bucket("4/day");
        let setter = spawn(&bucket, |bucket| bucket.set_quota(quota("2/h")));
        let granted = bucket.try_acquire(1).unwrap();
        setter.join().unwrap();
        let seen = (granted.capacity(), granted.remaining(), whole(bucket.available()));
        assert!(matches!(seen, (4, 3, 2) | (2, 1, 1)), "{seen:?}");
    });
}

#[test]
fn two_set_quotas_around_one_take() {
    model(|| {
        let bucket = bucket("4/day");
        let setters =
            ["5/h", "6/week"].map(|text| spawn(&bucket, |bucket| bucket.set_quota(quota(text))));
        assert_eq!(bucket.try_acquire(1).unwrap().remaining(), 3);
        setters.into_iter().for_each(|setter| setter.join().unwrap());
        assert_eq!(whole(bucket.available()), 3);
        assert_eq!(bucket.check(0).unwrap().capacity(), bucket.quota().capacity());
    });
}

#[test]
fn a_slot_reused_under_a_reader() {
    model(|| {
        let bucket = bucket("4/h");
        let setter = spawn(&bucket, |bucket| {
            ["5/day", "6/week", "7/year"]
                .into_iter()
                .for_each(|text| bucket.set_quota(quota(text)));
        });
        assert_eq!(whole(bucket.available()), 4);
        setter.join().unwrap();
    });
}
