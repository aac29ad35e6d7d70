//! Several limits of one key, all or nothing.

use futures_util::future::join_all;
use tokenwell::redis::{AllOf, Error};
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
async fn limits_that_cannot_share_a_script_run_are_refused() {
    let rig = Rig::new().await;
    let (limiter, stranger) = (rig.limiter("500/h"), rig.stranger("500/h").await);
    let cost = limiter.bucket("k").cost(1);
    for (costs, cause) in [
        (vec![cost, limiter.bucket("other").cost(1)], "another key"),
        (vec![cost, stranger.bucket("k").cost(1)], "store"),
        (vec![cost, limiter.bucket_with("k", quota("1/s")).cost(1)], "another quota"),
        (vec![cost; 33], "at most 32"),
    ] {
        assert!(at_once(AllOf::new(costs).try_acquire()).unwrap_err().to_string().contains(cause));
    }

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
