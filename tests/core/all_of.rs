//! Several limits on one request.

use std::sync::{Arc, LazyLock};

use tokenwell::{AllOf, ManualClock, Reason, TokenBucket, Wait};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};

use crate::common::{Trap, assert_near, quota, race, secs};
use crate::waiting::{Ended, Rig, ends, launch};

fn bucket(text: &str) -> TokenBucket<ManualClock> {
    TokenBucket::with_clock(quota(text), ManualClock::new())
}

/// X takes 5 of `first`, stalls for `stall` seconds while Y drains both, and gives back.
fn balance_after_a_lost_race(start: u64, stall: f64) -> f64 {
    static TRAP: LazyLock<Trap> = LazyLock::new(Trap::default);
    let (clock, trap) = (ManualClock::new(), &*TRAP);
    let first = Arc::new(TokenBucket::with_clock(quota("1/s burst 10"), clock.clone()));
    let second = Arc::new(TokenBucket::with_clock(quota("1/s"), trap));
    first.set_available(start);
    let (y_first, y_second) = (Arc::clone(&first), Arc::clone(&second));
    trap.arm(1, move || {
        clock.advance(secs(stall));
        assert!(y_first.try_acquire_up_to(10) > 0 && y_second.try_acquire(1).is_ok());
    });
    let verdict = AllOf::new([first.cost(5), second.cost(1)]).try_acquire();
    assert!(trap.has_sprung() && verdict.unwrap_err().limit_index() == 1);
    first.available()
}

#[test]
fn a_late_rollback_mints_nothing_and_a_prompt_one_loses_nothing() {
    for (start, stall, left) in
        [(10, 5.0, 0.0), (10, 2.0, 3.0), (10, 0.0, 5.0), (6, 3.0, 5.0), (6, 6.0, 3.0)]
    {
        assert_near(balance_after_a_lost_race(start, stall), left);
    }
}

#[cfg(feature = "keyed")]
#[test]
fn a_refused_request_is_charged_nowhere() {
    for order in [[0, 1], [1, 0]] {
        let global = bucket("1/min burst 10");
        let keyed = tokenwell::KeyedLimiter::<String, _>::with_clock(
            quota("1/min burst 2"),
            ManualClock::new(),
        );
        let key = keyed.bucket("a");
        let both = AllOf::new(order.map(|index| [global.cost(1), key.cost(1)][index]));
        assert_eq!((0..10).filter(|_| both.try_acquire().is_ok()).count(), 2);
        assert_eq!(
            (global.available(), both.try_acquire().unwrap_err().limit_index()),
            (8.0, order[1])
        );
    }
}

#[test]
fn the_longest_wait_and_the_tightest_grant_are_reported() {
    let (fast, slow, roomy) = (bucket("1/s"), bucket("1/min"), bucket("9/s"));
    let all = AllOf::new(vec![roomy.cost(1), fast.cost(1), slow.cost(1), roomy.cost(0)]);
    assert_eq!(all.try_acquire().unwrap().remaining(), 0);
    for verdict in [all.try_acquire(), all.acquire_blocking_with(Wait::up_to(secs(0.5)))] {
        assert_near(verdict.unwrap_err().retry_after().unwrap().as_secs_f64(), 60.0);
        assert_eq!(verdict.unwrap_err().limit_index(), 2);
    }
    let never = AllOf::new([slow.cost(1), fast.cost(2)]).acquire_blocking().unwrap_err();
    assert_eq!((never.retry_after(), never.limit_index()), (None, 1));
    assert!(AllOf::new(&[slow.cost(1)][..0]).acquire_blocking().is_ok());
}

#[test]
fn a_limit_listed_twice_pays_twice() {
    let limit = bucket("10/s");
    let too_much = AllOf::new([limit.cost(0), limit.cost(6), limit.cost(6)]);
    assert_eq!(too_much.try_acquire().unwrap_err().retry_after(), None);
    let denied = too_much.acquire_blocking().unwrap_err();
    assert_eq!((denied.reason(), denied.limit_index()), (Reason::ExceedsCapacity, 0));
    assert_eq!(AllOf::new([limit.cost(3), limit.cost(3)]).try_acquire().unwrap().remaining(), 4);
}

#[test]
fn racing_requests_charge_both_limits_alike() {
    let (a, b) = (bucket("30000/s"), bucket("40000/s"));
    let granted = race(4, |thread| {
        let mut costs = [a.cost(1), b.cost(2)];
        costs.rotate_left(thread % 2);
        (0..10_000).filter(|_| AllOf::new(costs).try_acquire().is_ok()).count() as f64
    });
    let granted: f64 = granted.iter().sum();
    assert_eq!((granted, a.available(), b.available()), (20_000.0, 10_000.0, 0.0));
}

async fn both(start: Instant, [(a, m), (b, n)]: [(&Rig, u64); 2]) -> JoinHandle<Ended> {
    let (a, b) = (Arc::clone(&a.bucket), Arc::clone(&b.bucket));
    launch(start, async move { AllOf::new([a.cost(m), b.cost(n)]).acquire().await }).await
}

#[tokio::test(start_paused = true)]
async fn waiting_on_one_limit_banks_nothing_from_another() {
    let (start, narrow, wide) = (Instant::now(), Rig::full("1/s burst 2"), Rig::full("100/s"));
    wide.bucket.pause_for(secs(10.0));
    let mut tasks = Vec::new();
    for _ in 0..5 {
        tasks.push(both(start, [(&narrow, 1), (&wide, 1)]).await);
    }
    assert_eq!(ends(tasks).await, [10.0, 10.0, 11.0, 12.0, 13.0].map(Ok));
}

#[tokio::test(start_paused = true)]
async fn a_long_line_at_one_limit_does_not_hold_up_another() {
    let (start, key, global) = (Instant::now(), Rig::empty("1/min"), Rig::full("5/s"));
    let mut tasks = Vec::new();
    for _ in 0..20 {
        tasks.push(both(start, [(&global, 1), (&key, 1)]).await);
    }
    assert!(global.bucket.try_acquire(5).is_ok());
    assert_eq!(ends([global.wait(5).await]).await, [Ok(1.0)]);
    tasks.drain(2..).for_each(|task| task.abort());
    assert_eq!(ends(tasks).await, [Ok(60.0), Ok(120.0)]);
}

#[tokio::test(start_paused = true)]
async fn takers_that_drain_each_limit_alone_do_not_starve_a_request_for_both() {
    let (start, a, b) = (Instant::now(), Rig::empty("10/s"), Rig::empty("3/s"));
    let task = both(start, [(&a, 7), (&b, 3)]).await;
    while !task.is_finished() && start.elapsed() < secs(60.0) {
        sleep(secs(0.01)).await;
        let _ = [&a, &b].map(|rig| rig.bucket.try_acquire_up_to(10));
    }
    assert!(ends([task]).await[0].unwrap() < 2.0);
}

#[tokio::test(start_paused = true)]
async fn opposite_orders_do_not_deadlock() {
    let (start, a, b) = (Instant::now(), Rig::empty("1/s"), Rig::empty("1/s"));
    let mut tasks = Vec::new();
    for _ in 0..2 {
        tasks.push(both(start, [(&a, 1), (&b, 1)]).await);
        tasks.push(both(start, [(&b, 1), (&a, 1)]).await);
    }
    assert_eq!(ends(tasks).await, [1.0, 2.0, 3.0, 4.0].map(Ok));
}
