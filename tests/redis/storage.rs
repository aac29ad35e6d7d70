//! The stored hash: its format, its key, its expiry and its clock.

use std::collections::BTreeMap;

use futures_util::future::join_all;
use tokenwell::redis::{Error, MAX_KEY_BYTES, RedisLimiter};

use crate::common::{quota, secs};
use crate::rig::*;
use crate::server::Server;

/// Format version 1, which every later release must read: 3.5 of 10 tokens, at 7 a minute.
const VERSION_1: [(&str, &str); 7] = [
    ("version", "1"),
    ("tokens", "3"),
    ("fraction", "30000000"),
    ("refilled_at", "4000000030000000"),
    ("capacity", "10"),
    ("rate", "7/60000000us"),
    ("expires_at", "4000000086"),
];

fn write(rig: &Rig, key: &str, fields: &[(&str, &str)]) {
    for (field, value) in fields {
        rig.server.query::<()>(&["HSET", &stored(key), field, value]);
    }
}

#[tokio::test]
async fn version_1_is_written_field_for_field() {
    let rig = Rig::new().await;
    let limiter = rig.limiter("7/min burst 10");
    limiter.try_acquire("alice", 9).await.unwrap();
    rig.advance(30.0);
    limiter.try_acquire("alice", 1).await.unwrap();
    let hash: BTreeMap<String, String> = rig.server.query(&["HGETALL", "tokenwell:test:{:alice}"]);
    assert_eq!(hash, VERSION_1.map(|(field, value)| (field.into(), value.into())).into());
    assert_eq!(rig.expiry("alice"), Some(86));
    limiter.bucket("alice").pause_for(secs(90.0)).await.unwrap();
    assert_eq!(rig.hash("alice")["paused_for"], "90000000");
    assert_eq!(rig.expiry("alice"), Some(121));
}

#[tokio::test]
async fn version_1_is_read_from_literal_fields() {
    let rig = Rig::new().await;
    write(&rig, "alice", &VERSION_1);
    write(&rig, "bob", &VERSION_1);
    write(&rig, "bob", &[("paused_for", "45000000")]);
    rig.advance(60.0);
    let limiter = rig.limiter("7/min burst 10");
    assert_eq!(limiter.bucket("alice").available().await.unwrap(), 7.0);
    assert_eq!(denied(limiter.try_acquire("bob", 1).await).retry_after(), Some(secs(15.0)));
    assert_eq!(rig.limiter("5/s").bucket("alice").available().await.unwrap(), 5.0);
}

#[tokio::test]
async fn foreign_values_are_errors_that_name_the_key_and_touch_no_other() {
    let rig = Rig::new().await;
    let mut cases = vec![
        ("text".to_owned(), "not a hash"),
        ("list".into(), "not a hash"),
        ("hash".into(), "not a bucket"),
        ("newer".into(), "format version 2"),
    ];
    rig.server.run(&format!("SET {} hello", stored("text")));
    rig.server.run(&format!("RPUSH {} hello", stored("list")));
    write(&rig, "hash", &[("tokens", "5")]);
    write(&rig, "newer", &VERSION_1);
    write(&rig, "newer", &[("version", "2")]);
    for (field, _) in VERSION_1[1..].iter().chain(&[("paused_for", "")]) {
        for junk in ["", "many", "nan", "inf", "0.5", "1e30", "-1e30"] {
            let key = format!("{field}={junk}");
            let mut words = vec!["HSET".to_owned(), stored(&key)];
            words.extend(VERSION_1.iter().flat_map(|(f, v)| [f.to_string(), v.to_string()]));
            words.extend([field.to_string(), junk.into()]);
            rig.server.query::<()>(&words.iter().map(String::as_str).collect::<Vec<_>>());
            cases.push((key, "malformed"));
        }
    }
    write(&rig, "notes", &VERSION_1);
    write(&rig, "notes", &[("quota_notes", "own=yes")]);
    cases.push(("notes".into(), "malformed"));
    let dump = |key: &str| rig.server.query::<Vec<u8>>(&["DUMP", &stored(key)]);
    let before: Vec<_> = cases.iter().map(|(key, _)| dump(key)).collect();

    let limiter = &rig.limiter("7/min burst 1000");
    let pairs = cases.iter().map(|(key, _)| async move {
        tokio::join!(limiter.try_acquire(key, 1), limiter.try_acquire("sound", 1))
    });
    for (((key, found), (bad, good)), before) in cases.iter().zip(join_all(pairs).await).zip(before)
    {
        let Err(error @ Error::BadData { .. }) = bad else { panic!("{key}: {bad:?}") };
        assert!(error.to_string().contains(&stored(key)) && error.to_string().contains(found));
        good.unwrap();
        assert_eq!(dump(key), before, "{key}");
    }
    assert_eq!(rig.server.query::<i64>(&["TTL", &stored("hash")]), -1);
}

#[tokio::test]
async fn any_key_is_just_text_up_to_the_limit() {
    let rig = Rig::new().await;
    let limiter = rig.limiter("2/h");
    let longest = "é".repeat(MAX_KEY_BYTES / 2);
    let keys =
        ["", " ", "}", "{", "{}", "}x", "a b\r\n", "\0", "名前", "*", "%d']] error()", &longest];
    for key in keys {
        assert_eq!(drain(&limiter, key).await, 2, "{key:?}");
        assert_eq!(rig.hash(key)["tokens"], "0");
    }
    assert_eq!(rig.server.query::<usize>(&["DBSIZE"]), keys.len());
    let error = at_once(limiter.try_acquire(&(longest + "x"), 1)).unwrap_err();
    assert_eq!(error.to_string(), "the key has 1025 bytes, and the limit is 1024");
}

#[tokio::test]
async fn names_and_prefixes_keep_buckets_apart() {
    let server = Server::start();
    let (url, limit) = (server.url(), quota("2/h"));
    let store = patient(&url).connect().await.unwrap();
    for name in ["login", "anonymous"] {
        assert_eq!(drain(&store.limiter(name, limit).unwrap(), "192.0.2.1").await, 2);
    }
    assert_eq!(server.calls("hello"), 1, "named limiters share a connection");
    let shop = patient(&url).prefix("shop:eu").connect().await.unwrap();
    assert_eq!(drain(&shop.limiter("login", limit).unwrap(), "192.0.2.1").await, 2);
    assert!(server.query::<bool>(&["EXISTS", "shop:eu:login:{:192.0.2.1}"]));

    for (name, tokens) in [("sign-up", 2), ("reset", 2), ("sign-up", 0)] {
        let limiter = RedisLimiter::connect(&url, name, limit).await.unwrap();
        recovered(&limiter).await;
        assert_eq!(drain(&limiter, "k").await, tokens, "{name}");
    }

    for name in ["", "a:b", "{a}", "a b", &"x".repeat(129)] {
        assert!(store.limiter(name, limit).unwrap_err().to_string().contains("limiter name"));
    }
    assert!(
        patient(&url).prefix("a{}").connect().await.unwrap_err().to_string().contains("prefix")
    );
}

#[tokio::test]
async fn the_key_lives_until_the_bucket_is_full_debt_counted() {
    let rig = Rig::new().await;
    let limiter = rig.limiter("1/s burst 100");
    drain(&limiter, "k").await;
    rig.advance(11.0);
    assert_eq!(drain(&limiter, "k").await, 11);
    assert_eq!(rig.expiry("k"), Some(11 + 100 + 1));
    limiter.bucket("k").charge(500).await.unwrap();
    assert_eq!(rig.expiry("k"), Some(11 + 600 + 1));
}

#[tokio::test]
async fn a_key_expires_by_itself_and_looking_stores_none() {
    let server = Server::start();
    let limiter = limiter_of(patient(&server.url()), "10/s").await;
    limiter.bucket("k").check(1).await.unwrap();
    limiter.bucket("k").refund(1).await.unwrap();
    denied(limiter.try_acquire("k", 11).await);
    assert_eq!(server.calls("hset"), 0);
    limiter.try_acquire("k", 1).await.unwrap();
    assert_eq!(server.calls("hset"), 1);
    until("the key expires", async || !server.query::<bool>(&["EXISTS", &stored("k")])).await;
}

#[tokio::test]
async fn time_is_the_servers_to_the_microsecond() {
    let rig = Rig::new().await;
    let (a, b) = (rig.limiter("10/s"), rig.stranger("10/s").await);
    rig.advance(0.999);
    assert_eq!(drain(&a, "k").await, 10);
    rig.advance(0.002);
    assert_eq!(drain(&b, "k").await, 0);

    // Without the test's clock the script reads TIME, so no client's clock can matter.
    let now = || rig.server.query::<(u64, u64)>(&["TIME"]);
    let limiter = limiter_of(patient(&rig.server.url()), "1/h").await;
    let (before, reads) = (now(), rig.server.calls("time"));
    limiter.try_acquire("real", 1).await.unwrap();
    assert_eq!(rig.server.calls("time"), reads + 1);
    let at: u64 = rig.hash("real")["refilled_at"].parse().unwrap();
    assert!((before..=now()).contains(&(at / 1_000_000, at % 1_000_000)));
}

#[tokio::test]
async fn two_processes_on_different_quotas_mint_nothing() {
    for calls_by_a in [1, 2] {
        let rig = Rig::new().await;
        let (a, b) = (rig.limiter("10/s"), rig.stranger("1/s burst 100").await);
        let (mut total, mut now) = (0, 0);
        while now <= 60 {
            for limiter in [&b].into_iter().chain(vec![&a; calls_by_a]) {
                total += drain(limiter, "k").await;
            }
            rig.advance(2.0);
            now += 2;
            // The server cannot see the test's clock, so expire the key for it.
            if rig.expiry("k").is_some_and(|expiry| expiry <= now) {
                rig.server.run("FLUSHALL");
            }
        }
        // Each 2 s is refilled at the rate of the process that comes next.
        assert_eq!(total, 100 + 30 * 2);
    }
}

#[tokio::test]
async fn a_clock_that_steps_back_mints_nothing_and_locks_no_one_out() {
    let rig = Rig::new().await;
    rig.advance(86_400.0);
    let before = rig.limiter("1/s burst 10");
    before.try_acquire("k", 7).await.unwrap();
    before.bucket("paused").pause_for(secs(5.0)).await.unwrap();

    let clock = clock_at(0.0);
    let after = store_on(&rig.server.url(), &clock).await.limiter("test", before.quota()).unwrap();
    let refusal = denied(after.try_acquire("k", 4).await);
    assert_eq!((refusal.remaining(), refusal.retry_after()), (3, Some(secs(1.0))));
    assert_eq!(denied(after.try_acquire("paused", 1).await).retry_after(), Some(secs(5.0)));
    clock.advance(secs(5.0));
    assert_eq!(drain(&after, "k").await, 8);
    assert_eq!(drain(&after, "paused").await, 10);
}

#[tokio::test]
async fn a_name_that_was_derived_from_the_quota_still_reaches_its_buckets() {
    let rig = Rig::new().await;
    for (field, value) in VERSION_1 {
        rig.server.query::<()>(&["HSET", "tokenwell:10@7/60000000us:{:alice}", field, value]);
    }
    rig.advance(30.0);
    let limiter = rig.store.limiter("10@7/60000000us", quota("7/min burst 10")).unwrap();
    assert_eq!(limiter.bucket("alice").available().await.unwrap(), 3.5);
}

#[tokio::test]
async fn a_plan_stored_without_notes_keeps_its_balance_when_it_is_named_again() {
    let rig = Rig::new().await;
    write(&rig, "alice", &VERSION_1);
    rig.advance(30.0);
    let limiter = rig.limiter("1/day");
    limiter.bucket_with("alice", quota("7/min burst 10")).try_acquire(1).await.unwrap();
    assert_eq!(limiter.bucket("alice").available().await.unwrap(), 2.5);
    assert_eq!(rig.hash("alice")["quota_notes"], "own=1 window=0 peak=0 peak_refill=0");

    limiter.bucket_with("alice", quota("1/day")).refund(0).await.unwrap();
    assert_eq!(rig.hash("alice")["quota_notes"], "own=0 window=0 peak=10 peak_refill=85714286");
}

#[tokio::test]
async fn a_key_does_not_outlive_a_pause_that_was_ended() {
    let rig = Rig::new().await;
    let limiter = rig.limiter("1/s");
    limiter.bucket("k").pause_for(std::time::Duration::MAX).await.unwrap();
    limiter.bucket("k").resume().await.unwrap();
    assert_eq!(rig.expiry("k"), Some(1));
}
