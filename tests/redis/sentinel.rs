//! A primary and a replica under Sentinel, through a failover.

use tokenwell::redis::RedisStore;

use crate::rig::*;
use crate::server::{PATIENCE, Server, eventually};

#[tokio::test]
async fn the_limiter_follows_a_failover_and_keeps_the_balance() {
    let config = "requirepass secret\nmasterauth secret\nrepl-diskless-sync-delay 0";
    let mut primary = Server::with_config(config);
    let mut replica =
        Server::with_config(&format!("{config}\nreplicaof 127.0.0.1 {}", primary.port));
    (primary.password, replica.password) = (Some("secret".into()), Some("secret".into()));
    let replica_says = |text| replica.query::<String>(&["INFO"]).contains(text);
    eventually("the replica is in step", || replica_says("master_link_status:up"));
    let sentinel = Server::sentinel(&format!(
        "sentinel monitor Limits 127.0.0.1 {} 1\nsentinel auth-pass Limits secret\n\
         sentinel down-after-milliseconds Limits 3000\nsentinel failover-timeout Limits 5000",
        primary.port
    ));
    eventually("the sentinel knows the replica", || {
        format!("{:?}", sentinel.query::<redis::Value>(&["SENTINEL", "REPLICAS", "Limits"]))
            .contains(r#""ok""#)
    });
    let mut dead_sentinel = Server::sentinel("");
    dead_sentinel.kill();

    let sentinels = [dead_sentinel.url(), sentinel.url()];
    let store = RedisStore::sentinel(sentinels, "redis://:secret@Limits/2").timeout(PATIENCE);
    let limiter = limiter_of(store, "10/day").await;
    recovered(&limiter).await;
    limiter.try_acquire("k", 4).await.unwrap();
    eventually("the replica has the key", || replica_says("db2:keys=1"));

    primary.kill();
    assert!(!outage(limiter.try_acquire("k", 1).await).contains("secret"));
    recovered(&limiter).await;
    assert!(replica_says("role:master"));
    assert_eq!(drain(&limiter, "k").await, 6);
}
