use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Waker};

use loom::future::block_on;
use tokenwell::{AllOf, TokenBucket};

use crate::{Ticking, model, quota, spawn, whole};

fn bucket(available: u64) -> Arc<TokenBucket<Ticking>> {
    let bucket = TokenBucket::with_clock(quota("4/day"), Ticking::wide());
    bucket.set_available(available);
    Arc::new(bucket)
}

fn poll_once<F: Future>(future: std::pin::Pin<&mut F>) -> bool {
    future.poll(&mut Context::from_waker(Waker::noop())).is_ready()
}

#[test]
fn refund_against_joining() {
    model(|| {
        let bucket = bucket(0);
        let refund = spawn(&bucket, |bucket| bucket.refund(1));
        block_on(bucket.acquire(1)).unwrap();
        refund.join().unwrap();
        assert_eq!(whole(bucket.available()), 0);
    });
}

#[test]
fn wake_against_cancel() {
    model(|| {
        let bucket = bucket(0);
        let mut first = Box::pin(bucket.acquire(1));
        assert!(!poll_once(first.as_mut()));
        let refund = spawn(&bucket, |bucket| bucket.refund(1));
        let second = spawn(&bucket, |bucket| block_on(bucket.acquire(1)).is_ok());
        drop(first);
        refund.join().unwrap();
        assert!(second.join().unwrap());
        assert_eq!(whole(bucket.available()), 0);
    });
}

#[test]
fn charge_against_collecting_from_two_limits() {
    model(|| {
        let (a, b) = (bucket(2), bucket(0));
        let both = AllOf::new([a.cost(2), b.cost(1)]);
        let mut waiting = pin!(both.acquire());
        assert!(!poll_once(waiting.as_mut()));
        b.refund(1);
        let charge = spawn(&b, |b| b.charge(1));
        let granted = poll_once(waiting);
        charge.join().unwrap();
        assert_eq!(
            (whole(a.available()), whole(b.available())),
            if granted { (0, -1) } else { (2, 0) }
        );
    });
}

#[test]
fn resume_against_joining() {
    model(|| {
        let bucket = bucket(1);
        bucket.pause_for(std::time::Duration::MAX);
        let resume = spawn(&bucket, |bucket| bucket.resume());
        block_on(bucket.acquire(1)).unwrap();
        resume.join().unwrap();
    });
}
