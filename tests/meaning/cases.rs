//! Inputs that once gave another result in memory than on Redis, or a wrong one in both.
//!
//! Unless a test says otherwise, the limiter's quota is 100 a day, the plan is 100,000 a day, and the
//! key has 40,000 left under the plan.

use std::time::Duration;

use futures_util::future::join_all;
use tokenwell::{ManualClock, Reason};

use crate::call::Verb::{Available, Check, Pause, Refund, Resume, Take, TakeUpTo};
use crate::call::{Seen, Target, Verb};
use crate::common::{quota, secs};
use crate::server::{PATIENCE, Server};
use crate::subject::{Subject, clock};

const KEY: Target = Target { key: "k", quota: None };

fn under(text: &str) -> Target {
    Target { quota: Some(quota(text)), ..KEY }
}

fn plan() -> Target {
    under("100000/day")
}

/// Runs `test` on a new limiter in each store, through each interface.
async fn in_every_store(text: &str, test: impl AsyncFn(&Subject, &ManualClock)) {
    let server = Server::start();
    for index in 0..4 {
        let clock = clock();
        println!("in store {index}");
        test(&Subject::every_keyed(&server, quota(text), &clock).await[index], &clock).await;
    }
}

#[track_caller]
fn assert_tokens(seen: Seen, tokens: f64) {
    assert!(
        matches!(seen, Seen::Tokens(it) if (it - tokens).abs() < 1e-3),
        "{seen:?} is not {tokens}"
    );
}

#[track_caller]
fn refusal(seen: Seen) -> (Reason, Option<f64>) {
    let Seen::Denied { reason, retry_after, .. } = seen else { panic!("{seen:?} is no refusal") };
    (reason, retry_after.map(|wait| (wait.as_secs_f64() * 1e3).round() / 1e3))
}

#[tokio::test]
async fn a_call_that_names_no_quota_leaves_the_key_on_its_plan() {
    let verbs: [(Verb, f64); 7] = [
        (Available, 40_000.0),
        (Check(1), 40_000.0),
        (Refund(1), 40_001.0),
        (Verb::Charge(1), 39_999.0),
        (Pause(secs(1.0)), 40_000.0),
        (Take(50_000), 40_000.0),
        (Take(5000), 35_000.0),
    ];
    for (verb, left) in verbs {
        in_every_store("100/day", async |store, _| {
            store.call(plan(), Take(60_000)).await;
            store.call(KEY, verb).await;
            assert_tokens(store.call(plan(), Available).await, left);
            assert_tokens(store.call(KEY, Available).await, left);
        })
        .await;
    }
}

#[tokio::test]
async fn a_read_under_another_quota_writes_nothing() {
    in_every_store("100/day", async |store, _| {
        store.call(plan(), Take(60_000)).await;
        assert_tokens(store.call(under("100/day"), Available).await, 100.0);
        assert!(!store.call(under("5/s"), Check(6)).await.is_granted());
        assert_tokens(store.call(KEY, Available).await, 40_000.0);
    })
    .await;
}

#[tokio::test]
async fn taking_under_a_plan_and_refunding_without_it_mints_nothing() {
    in_every_store("10/h", async |store, _| {
        let mut granted = 0;
        for _ in 0..100 {
            granted += 900 * u64::from(store.call(under("1000/h"), Take(900)).await.is_granted());
            store.call(KEY, Refund(1)).await;
        }
        assert_eq!(granted, 900);
    })
    .await;
}

#[tokio::test]
async fn an_upgrade_keeps_what_was_used_and_going_back_and_forth_adds_nothing() {
    in_every_store("100/day", async |store, clock| {
        store.call(KEY, Take(1)).await;
        assert_tokens(store.call(plan(), Available).await, 99_999.0);
        store.call(plan(), Take(59_999)).await;
        // Naming the limiter's quota takes the key off its plan, and leaves it full.
        store.call(under("100/day"), Take(0)).await;
        assert_tokens(store.call(KEY, Available).await, 100.0);
        clock.advance(secs(86_313.0));
        assert_tokens(store.call(plan(), Available).await, 100.0);
        // By now the plan would have refilled the other 99,900.
        clock.advance(secs(1.0));
        assert_tokens(store.call(plan(), Available).await, 100_000.0);
    })
    .await;
}

#[tokio::test]
async fn an_idle_key_is_back_under_the_limiters_quota_to_the_microsecond() {
    in_every_store("100/day", async |store, clock| {
        store.call(under("1000/s"), Take(1)).await;
        clock.advance(Duration::from_micros(999));
        assert_tokens(store.call(KEY, Available).await, 999.999);
        clock.advance(Duration::from_micros(1));
        assert_tokens(store.call(KEY, TakeUpTo(1000)).await, 100.0);
    })
    .await;
}

#[tokio::test]
async fn a_new_quota_holds_from_when_it_was_set_however_late_the_keys_next_call() {
    in_every_store("1/s burst 100", async |store, clock| {
        store.call(KEY, Take(100)).await;
        clock.advance(secs(10.0));
        store.set_quota(quota("5/s burst 120"));
        clock.advance(secs(2.0));
        assert_tokens(store.call(KEY, Available).await, 10.0 + 20.0 + 10.0);
        assert_eq!(refusal(store.call(KEY, Check(50)).await), (Reason::TooFewTokens, Some(2.0)));
        clock.advance(secs(2.0));
        assert_tokens(store.call(KEY, TakeUpTo(120)).await, 50.0);
    })
    .await;
}

#[tokio::test]
async fn no_window_holds_more_than_a_hard_limit_across_a_change_of_burst() {
    let (large, small) = ("at most 100/min burst 90", "at most 100/min burst 5");
    for (before, after, by_name) in
        [(large, small, false), (small, large, false), (large, small, true), (small, large, true)]
    {
        // The caller takes all that it can each second, but rests before the change.
        for (change_at, rest) in [(1, 0), (30, 0), (70, 5), (100, 40)] {
            in_every_store(before, async |store, clock| {
                let mut taken = Vec::new();
                for second in 0..change_at + 130 {
                    if second == change_at && !by_name {
                        store.set_quota(quota(after));
                    }
                    let target = if by_name && second >= change_at { under(after) } else { KEY };
                    let wanted =
                        if (change_at - rest..change_at).contains(&second) { 0 } else { 100 };
                    let Seen::Tokens(tokens) = store.call(target, TakeUpTo(wanted)).await else {
                        panic!()
                    };
                    taken.push(tokens);
                    clock.advance(secs(1.0));
                }
                let most = taken.windows(61).map(|minute| minute.iter().sum()).fold(0.0, f64::max);
                assert!(most <= 100.0, "{most} from {before} at {change_at}");
                assert!(taken.iter().rev().take(60).sum::<f64>() >= 9.0, "it is still held back");
            })
            .await;
        }
    }
}

#[tokio::test]
async fn a_pause_leaves_waiters_on_their_plan() {
    in_every_store("10/s", async |store, clock| {
        let done = std::cell::Cell::new(0);
        let waiters = join_all((0..4).map(async |_| {
            assert!(store.acquire(under("1/min"), 1).await.is_granted());
            done.set(done.get() + 1);
        }));
        let driver = async {
            for (served, queued) in [(1, 240.0), (2, 180.0), (3, 120.0)] {
                // A newcomer's wait shows who is still in the queue, and under which quota.
                while done.get() < served
                    || refusal(store.call(KEY, Check(1)).await).1 != Some(queued)
                {
                    tokio::time::sleep(secs(0.005)).await;
                }
                store.call(KEY, Pause(secs(1.0))).await;
                clock.advance(secs(59.0));
                assert_eq!(refusal(store.call(KEY, Take(1)).await).1, Some(queued - 59.0));
                assert_eq!(done.get(), served);
                clock.advance(secs(1.0));
            }
        };
        tokio::time::timeout(PATIENCE, async { tokio::join!(waiters, driver) }).await.unwrap();
    })
    .await;
}

#[tokio::test]
async fn a_waiter_for_a_plans_whole_capacity_gets_it_however_late_it_looks() {
    in_every_store("100/day", async |store, clock| {
        store.call(plan(), Take(60_000)).await;
        let driver = async {
            while store.call(KEY, Check(1)).await.is_granted() {
                tokio::time::sleep(secs(0.005)).await;
            }
            clock.advance(secs(200_000.0));
        };
        assert!(tokio::join!(store.acquire(KEY, 100_000), driver).0.is_granted());
    })
    .await;
}

#[tokio::test]
async fn any_bucket_can_be_paused_and_resume_ends_any_pause() {
    for text in ["unlimited", "100/day"] {
        in_every_store(text, async |store, _| {
            store.call(KEY, Pause(Duration::MAX)).await;
            let century = 100.0 * 31_557_600.0;
            assert_eq!(refusal(store.call(KEY, Take(1)).await), (Reason::Paused, Some(century)));
            let resume = async {
                tokio::time::sleep(secs(0.02)).await;
                store.call(KEY, Resume).await
            };
            assert!(tokio::join!(store.acquire(KEY, 1), resume).0.is_granted());
            assert!(store.call(KEY, Take(1)).await.is_granted());
        })
        .await;
    }
}

#[tokio::test]
async fn costs_on_one_bucket_are_added_up_first() {
    in_every_store("10/s", async |store, _| {
        assert_eq!(
            refusal(store.take_all(&[(KEY, 6), (KEY, 6)]).await),
            (Reason::ExceedsCapacity, None)
        );
        assert!(store.take_all(&[(KEY, 3), (KEY, 3)]).await.is_granted());
        assert_eq!(
            refusal(store.take_all(&[(KEY, 3), (KEY, 3)]).await),
            (Reason::TooFewTokens, Some(0.2))
        );
    })
    .await;
}

#[test]
fn five_thousand_costs_get_a_verdict_on_a_small_stack() {
    let keys = (0..5000).map(|key| Target { key: key.to_string().leak(), quota: None });
    let distinct: Vec<_> = keys.map(|key| (key, 2)).collect();
    let test = async move || {
        in_every_store("3/day", async |store, _| {
            assert_eq!(refusal(store.take_all(&[(KEY, 1); 5000]).await).1, None);
            store.call(distinct[4321].0, Take(2)).await;
            assert!(matches!(store.take_all(&distinct).await, Seen::Denied { limit: 4321, .. }));
            store.call(distinct[4321].0, Refund(2)).await;
            assert!(store.take_all(&distinct).await.is_granted());
            assert_tokens(store.call(distinct[0].0, Available).await, 1.0);
        })
        .await;
    };
    let run = move || {
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(test())
    };
    std::thread::Builder::new().stack_size(2 << 20).spawn(run).unwrap().join().unwrap();
}
