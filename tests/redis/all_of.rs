//! Several limits, all or nothing.

use futures_util::FutureExt;
use futures_util::future::join_all;
use tokenwell::redis::{AllOf, Error, OnOutage, RedisLimiter};
use tokenwell::{Reason, Wait};

use crate::common::{quota, secs};
use crate::rig::*;

#[tokio::test]
async fn a_refused_request_is_charged_to_none_in_either_order() {
    let rig = Rig::new().await;
    let wide = rig.limiter("1/min burst 10");
    let narrow = rig.store.limiter("narrow", quota("1/min burst 2")).unwrap();
    for (key, index) in [("forwards", 1), ("backwards", 0)] {
        let mut costs = [wide.bucket(key).cost(1), narrow.bucket(key).cost(1)];
        costs.swap(1, index);
        let both = AllOf::new(costs);
        let runs = rig.server.calls("evalsha");
        assert_eq!(both.try_acquire().await.unwrap().remaining(), 1);
        assert_eq!(rig.server.calls("evalsha"), runs + 1);
        let mut verdicts = join_all((0..9).map(|_| both.try_acquire())).await;
        verdicts.remove(0).unwrap();
        assert!(verdicts.into_iter().all(|verdict| denied(verdict).limit_index() == index));
        assert_eq!(drain(&wide, key).await, 8);
    }
}

#[tokio::test]
async fn the_longest_wait_is_reported_with_its_limit() {
    let rig = Rig::new().await;
    let limiters = [("free", "unlimited"), ("second", "1/s"), ("minute", "1/min")]
        .map(|(name, text)| rig.store.limiter(name, quota(text)).unwrap());
    let all = AllOf::new(limiters.each_ref().map(|limiter| limiter.bucket("k").cost(1)));
    all.try_acquire().await.unwrap();
    let refusal = denied(all.try_acquire().await);
    assert_eq!((refusal.limit_index(), refusal.retry_after()), (2, Some(secs(60.0))));
    let refusal = denied(all.acquire_with(Wait::up_to(secs(59.0))).await);
    assert_eq!((refusal.limit_index(), refusal.reason()), (2, Reason::WaitTooLong));

    let (minute, second) =
        (limiters[2].bucket("twice").cost(1), limiters[1].bucket("twice").cost(1));
    let refusal = denied(AllOf::new([second, minute, minute]).acquire().await);
    assert_eq!((refusal.limit_index(), refusal.retry_after()), (1, None));
    assert_eq!(drain(&limiters[1], "twice").await, 1);
}

#[tokio::test]
async fn bad_data_under_one_limit_charges_no_other() {
    let rig = Rig::new().await;
    let (broken, sound) = (rig.limiter("5/h"), rig.store.limiter("sound", quota("5/h")).unwrap());
    rig.server.run(&format!("SET {} hello", stored("k")));
    for order in [[&broken, &sound], [&sound, &broken]] {
        let result =
            AllOf::new(order.map(|limiter| limiter.bucket("k").cost(1))).try_acquire().await;
        assert!(matches!(result, Err(Error::BadData { key, .. }) if key == stored("k")));
    }
    assert_eq!(drain(&sound, "k").await, 5);
}

#[tokio::test]
async fn limits_of_different_keys_share_one_script_run() {
    let rig = Rig::new().await;
    let (customers, overall) =
        (rig.limiter("5/h"), rig.store.limiter("all", quota("7/h")).unwrap());
    let request = |key| AllOf::new([customers.bucket(key).cost(4), overall.bucket("all").cost(4)]);
    request("acme").try_acquire().await.unwrap();
    let runs = rig.server.calls("evalsha");
    assert_eq!(denied(request("globex").try_acquire().await).limit_index(), 1);
    assert_eq!((rig.server.calls("evalsha") - runs, drain(&customers, "globex").await), (1, 5));
}

#[tokio::test]
async fn racing_requests_that_span_servers_charge_both_limits_alike() {
    let (one, other) = (Rig::new().await, Rig::new().await);
    let (wide, narrow) = (one.limiter("500/day"), other.limiter("100/day"));
    let both = AllOf::new([wide.bucket("a").cost(2), narrow.bucket("b").cost(1)]);
    // All pass the first look, so most of them must give back what they took from the wide limit.
    let verdicts = join_all((0..200).map(|_| tokio::task::unconstrained(both.try_acquire()))).await;
    assert_eq!(verdicts.into_iter().map(is_granted).filter(|granted| *granted).count(), 100);
    assert_eq!([&one.hash("a")["tokens"], &other.hash("b")["tokens"]], ["300", "0"]);

    let writes = one.server.calls("hset");
    assert_eq!(denied(both.try_acquire().await).limit_index(), 1);
    assert_eq!(one.server.calls("hset"), writes, "a refusal took from the other limit");
}

/// A request takes 5 from one server, and the other then stalls for `stall` seconds and refuses.
async fn balance_after_a_lost_race(start: u64, stall: f64, cancelled: bool) -> u64 {
    let (one, other) = (Rig::new().await, Rig::new().await);
    let (first, second) = (one.limiter("1/s burst 10"), other.limiter("1/day"));
    first.bucket("k").set_available(start).await.unwrap();
    second.bucket("load the script").refund(1).await.unwrap();
    let both = AllOf::new([first.bucket("k").cost(5), second.bucket("k").cost(1)]);
    let mut request = Box::pin(both.try_acquire());
    // It is polled only by hand, so it stops between its look and its take.
    assert!((&mut request).now_or_never().is_none());
    until("it has looked", async || other.server.calls("hmget") >= 2).await;
    drain(&second, "k").await;
    other.server.pause();
    let interference = async {
        let taken = async || first.bucket("k").available().await.unwrap() < start as f64;
        until("it has taken", taken).await;
        one.advance(stall);
        drain(&first, "k").await;
    };
    tokio::select! {
        () = interference => other.server.resume(),
        verdict = &mut request => panic!("{verdict:?} came from a server that is stopped"),
    }
    if cancelled {
        drop(request);
        until("it gives back", async || first.bucket("k").available().await.unwrap() > 0.0).await;
    } else {
        assert_eq!(denied(request.await).limit_index(), 1);
    }
    drain(&first, "k").await
}

#[tokio::test]
async fn giving_back_across_servers_mints_nothing_and_survives_cancellation() {
    for (start, stall, left) in [(10, 5.0, 0), (10, 2.0, 3), (10, 0.0, 5), (6, 3.0, 5), (6, 6.0, 3)]
    {
        assert_eq!(balance_after_a_lost_race(start, stall, false).await, left);
    }
    assert_eq!(balance_after_a_lost_race(10, 0.0, true).await, 5);
}

#[tokio::test]
async fn a_fallback_answers_only_for_the_limits_whose_server_is_down() {
    let (up, mut down) = (Rig::new().await, Rig::new().await);
    down.server.kill();
    let (customers, strict) = (up.limiter("3/day"), down.limiter("100/day"));
    let open = strict.clone().on_outage(OnOutage::Allow);
    let with = |overall| {
        AllOf::new([customers.bucket("k").cost(1), RedisLimiter::bucket(overall, "all").cost(1)])
    };
    outage(with(&strict).try_acquire().await);
    for _ in 0..3 {
        assert!(with(&open).try_acquire().await.unwrap().is_fallback());
    }
    let refusal = denied(with(&open).try_acquire().await);
    assert_eq!((refusal.limit_index(), refusal.is_fallback()), (0, false));
}

#[tokio::test]
async fn many_requests_on_many_limits_are_all_or_nothing() {
    let rig = Rig::new().await;
    let limiter = rig.limiter("500/h");
    let most: Vec<_> =
        (0..32).map(|n| rig.store.limiter(&format!("l{n}"), limiter.quota())).collect();
    let all = AllOf::new(Vec::from_iter(most.iter().flatten().map(|l| l.bucket("k").cost(5))));
    let verdicts = join_all((0..130).map(|_| all.try_acquire())).await;
    assert_eq!(verdicts.into_iter().map(is_granted).filter(|granted| *granted).count(), 100);
}

#[tokio::test]
async fn waiting_on_one_limit_neither_banks_nor_holds_up_another() {
    let rig = Rig::new().await;
    let (fast, slow) = (rig.limiter("1/s"), rig.store.limiter("slow", quota("3/h")).unwrap());
    drain(&slow, "k").await;
    let both = AllOf::new([fast.bucket("k").cost(1), slow.bucket("k").cost(1)]);
    let done = std::cell::Cell::new(0);
    let waiter = async || {
        both.acquire().await.unwrap();
        done.set(done.get() + 1);
    };
    tokio::join!(join_all([waiter(), waiter(), waiter()]), async {
        assert_eq!(drain(&fast, "k").await, 1);
        rig.advance(3600.0);
        for expected in 1..=3 {
            until("the next is granted", async || done.get() >= expected).await;
            assert_eq!(
                slow.bucket("k").available().await.unwrap().round(),
                f64::from(3 - expected)
            );
            assert_eq!(done.get(), expected);
            rig.advance(1.0);
        }
    });
}

#[tokio::test]
async fn one_bucket_through_two_connections_is_added_up_too() {
    let rig = Rig::new().await;
    let (ours, theirs) = (rig.limiter("100/h"), rig.stranger("100/h").await);
    let twice = AllOf::new([ours.bucket("k").cost(60), theirs.bucket("k").cost(60)]);
    assert_eq!(denied(twice.try_acquire().await).retry_after(), None);
}
