//! Merged calls and local refusals: fewer script runs, and the same verdicts.

use fastrand::Rng;
use futures_util::future::join_all;
use tokenwell::redis::{AllOf, Error, RedisLimiter};

use crate::common::{quota, secs};
use crate::rig::*;
use crate::server::Server;

/// One seeded call, and all that it returned.
async fn any_call(limiters: &[RedisLimiter; 2], seed: u64) -> String {
    let mut rng = Rng::with_seed(seed);
    let (key, n) = (["a", "a", "b", "c"][rng.usize(..4)], [1, 1, 1, 2, 0, 60][rng.usize(..6)]);
    let bucket = limiters[usize::from(rng.u8(..8) == 0)].bucket(key);
    let both = AllOf::new(limiters.each_ref().map(|limiter| limiter.bucket(key).cost(n)));
    match rng.u8(..24) {
        0 => format!("{:?}", bucket.refund(n).await),
        1 => format!("{:?}", bucket.charge(n.min(3)).await),
        2 => format!("{:?}", bucket.try_acquire_up_to(n).await),
        3 => format!("{:?}", bucket.available().await),
        4..=7 => format!("{:?}", bucket.check(n).await),
        8 => format!("{:?}", limiters[0].bucket_with(key, quota("3/s burst 40")).check(n).await),
        9 | 10 => format!("{:?}", both.try_acquire().await),
        _ => format!("{:?}", bucket.try_acquire(n).await),
    }
}

#[tokio::test]
async fn merging_changes_no_verdict() {
    let rig = Rig::new().await;
    let pair = |name: &str| {
        [("x", "7/s burst 50"), ("y", "1/s burst 9")].map(|(suffix, text)| {
            rig.store.limiter(&format!("{name}{suffix}"), quota(text)).unwrap()
        })
    };
    let (merged, single) = (pair("merged"), pair("single"));
    merged[0].try_acquire("load the script", 1).await.unwrap();
    for round in 0..12 {
        let seeds = round * 1000..round * 1000 + 300;
        let runs = rig.server.calls("evalsha");
        // Unconstrained, so that the calls are made in the order listed.
        let calls = seeds.clone().map(|seed| tokio::task::unconstrained(any_call(&merged, seed)));
        let verdicts = join_all(calls).await;
        assert!(rig.server.calls("evalsha") - runs <= 5, "the calls were not merged");
        for (seed, verdict) in seeds.zip(verdicts) {
            assert_eq!(verdict, any_call(&single, seed).await, "seed {seed}");
        }
        rig.advance(1.234_567);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn racing_tasks_get_the_capacity_and_each_balance_once() {
    let rig = Rig::new().await;
    let limiter = rig.limiter("3000/day");
    let caller = |_| {
        let limiter = limiter.clone();
        tokio::spawn(async move {
            let mut seen = vec![];
            loop {
                match limiter.try_acquire("hot", 1).await {
                    Ok(granted) => seen.push(granted.remaining()),
                    refusal => break (denied(refusal), seen).1,
                }
            }
        })
    };
    let seen = join_all((0..300).map(caller)).await;
    let mut seen: Vec<_> = seen.into_iter().flat_map(Result::unwrap).collect();
    seen.sort_unstable();
    assert_eq!(seen, Vec::from_iter(0..3000));
}

#[tokio::test]
async fn one_call_is_one_round_trip_and_most_leave_the_expiry_alone() {
    let rig = Rig::new().await;
    let limiter = rig.limiter("1000/s");
    for _ in 0..100 {
        limiter.try_acquire("k", 1).await.unwrap();
    }
    let calls = ["evalsha", "eval", "hmget", "hset", "expireat"].map(|name| rig.server.calls(name));
    assert_eq!(calls, [100, 1, 100, 100, 1]);
}

#[tokio::test]
async fn a_flood_is_refused_locally_for_50_ms_and_no_longer() {
    let rig = Rig::new().await;
    let (ours, theirs) = (rig.limiter("1/s burst 5"), rig.stranger("1/s burst 5").await);
    ours.try_acquire("k", 4).await.unwrap();
    denied(ours.try_acquire("k", 2).await);
    rig.advance(0.049_999);
    assert_eq!(denied(at_once(ours.try_acquire("k", 2))).retry_after(), Some(secs(0.950_001)));
    ours.bucket("k").check(1).await.expect("a smaller request may still succeed");

    denied(ours.try_acquire("k", 2).await);
    theirs.bucket("k").refund(1).await.unwrap();
    rig.advance(0.05);
    ours.try_acquire("k", 2).await.unwrap();
}

#[tokio::test]
async fn a_local_refusal_ends_when_tokens_come_or_this_process_adds_them() {
    let rig = Rig::new().await;
    let limiter = rig.limiter("100/s burst 1");
    let bucket = limiter.bucket("k");
    for top_up in ["time", "refund", "set", "settle"] {
        drain(&limiter, "k").await;
        denied(bucket.try_acquire(1).await);
        denied(at_once(bucket.try_acquire(1)));
        match top_up {
            "time" => rig.advance(0.01),
            "refund" => bucket.refund(1).await.unwrap(),
            "set" => bucket.set_available(1).await.unwrap(),
            _ => bucket.settle(1, 0),
        }
        assert!(is_granted(bucket.try_acquire(1).await), "{top_up}");
    }

    // A refusal that is overtaken by a refund is not remembered.
    let (refusal, refund) = tokio::join!(bucket.try_acquire(1), bucket.refund(1));
    denied(refusal);
    refund.unwrap();
    bucket.try_acquire(1).await.unwrap();
}

#[tokio::test]
async fn calls_past_the_bound_are_refused_at_once_and_dropped_ones_are_not_sent() {
    let server = Server::start();
    let limiter = limiter_of(patient(&server.url()).max_queued(3), "100/day").await;
    // The first is sent directly, and the next three wait. Nothing else runs meanwhile.
    let mut calls = Vec::from([1, 2, 4, 8].map(|n| Box::pin(limiter.try_acquire("k", n))));
    for call in &mut calls {
        assert!(futures_util::FutureExt::now_or_never(call).is_none());
    }
    assert!(matches!(at_once(limiter.try_acquire("k", 16)), Err(Error::Overloaded)));
    drop(calls.remove(2));
    assert!(join_all(calls).await.iter().all(Result::is_ok));
    assert_eq!(drain(&limiter, "k").await, 100 - 1 - 2 - 8);
}
