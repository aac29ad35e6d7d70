//! Credentials, databases, sockets and settings.

use std::time::Duration;

use futures_util::future::join_all;
use tokenwell::redis::{Error, RedisLimiter, RedisStore};

use crate::common::quota;
use crate::rig::*;
use crate::server::Server;

const SECRET: &str = "s3cr3t";

async fn refusal(url: &str) -> String {
    let error = patient(url).connect().await.unwrap_err();
    assert!(matches!(error, Error::Invalid(_)) && !format!("{error} {error:?}").contains(SECRET));
    error.to_string()
}

#[tokio::test]
async fn a_password_and_a_database_are_used_and_never_shown() {
    let mut server = Server::with_config(&format!("requirepass {SECRET}"));
    server.password = Some(SECRET.into());
    let at = |login: &str, db: u32| format!("redis://{login}127.0.0.1:{}/{db}", server.port);
    let (login, url) = (format!(":{SECRET}@"), at(&format!(":{SECRET}@"), 3));
    let limiter = limiter_of(patient(&url), "5/day").await;
    assert_eq!(drain(&limiter, "k").await, 5);
    assert!(server.query::<String>(&["INFO", "keyspace"]).contains("db3:keys=1"));

    for url in [at("", 0), at(&format!(":{SECRET}x@"), 0), at(&login, 99)] {
        assert!(refusal(&url).await.contains("turned down"));
    }
    server.kill();
    let error = limiter.try_acquire("k", 1).await.unwrap_err();
    let shown = format!("{:?} {:?} {error} {error:?}", patient(&url), limiter.bucket("k").cost(1));
    assert!(!shown.contains(SECRET), "{shown}");
}

#[tokio::test]
async fn a_server_that_echoes_the_handshake_does_not_leak_the_password() {
    let server = Server::with_config("rename-command HELLO \"\"");
    let text = refusal(&format!("redis://:{SECRET}@127.0.0.1:{}", server.port)).await;
    assert!(text.contains("HELLO"), "{text}");
}

#[tokio::test]
async fn an_acl_user_needs_only_the_documented_commands_and_its_own_keys() {
    let server = Server::start();
    let commands = "+evalsha +eval +time +hmget +exists +hset +expireat";
    server.run(&format!("ACL SETUSER limiter on >{SECRET} ~tokenwell:test:* {commands}"));
    let url = format!("redis://limiter:{SECRET}@127.0.0.1:{}", server.port);
    let limiter = limiter_of(patient(&url), "5/day").await;
    let barred = limiter.store().limiter("barred", limiter.quota()).unwrap();
    let calls = [&limiter, &limiter, &barred, &limiter].map(|limiter| limiter.try_acquire("k", 1));
    let mut results = join_all(calls).await;
    assert!(outage(results.remove(2)).to_lowercase().contains("permission"));
    assert!(results.into_iter().all(is_granted), "one key's error reached another");
    assert_eq!(drain(&limiter, "k").await, 2);
}

#[cfg(unix)]
#[tokio::test]
async fn a_unix_socket_works() {
    let server = Server::with_config("unixsocket socket");
    let url = format!("unix://{}?db=2", server.path("socket").display());
    assert_eq!(drain(&limiter_of(patient(&url), "5/day").await, "k").await, 5);
    assert!(server.query::<String>(&["INFO", "keyspace"]).contains("db2:keys=1"));
}

#[tokio::test]
async fn bad_settings_are_errors_that_name_the_cause() {
    for url in ["", "127.0.0.1", &format!("redis://:{SECRET}@127.0.0.1:port")] {
        assert!(refusal(url).await.contains("bad Redis URL"));
    }
    let server = Server::start();
    let builder = || RedisStore::builder(&server.url());
    for (builder, cause) in [
        (builder().timeout(Duration::ZERO), "timeout"),
        (builder().timeout(Duration::MAX), "timeout"),
        (builder().max_queued(0), "max_queued"),
        (RedisStore::cluster([""; 0]), "empty"),
        (RedisStore::sentinel([""; 0], &server.url()), "empty"),
    ] {
        assert!(at_once(builder.connect()).unwrap_err().to_string().contains(cause));
    }
    #[cfg(not(feature = "redis-tls"))]
    assert!(refusal(&server.url().replace("redis:", "rediss:")).await.contains("redis-tls"));
}

#[tokio::test]
async fn dropping_the_last_limiter_closes_the_connection_and_ends_its_tasks() {
    let mut server = Server::start();
    let tasks = || tokio::runtime::Handle::current().metrics().num_alive_tasks();
    for up in [true, false] {
        let limiter = RedisLimiter::connect(&server.url(), "test", quota("5/s")).await.unwrap();
        assert!(tasks() > 0);
        drop(limiter);
        until("its tasks end", async || tasks() == 0).await;
        if up {
            let alone = || server.query::<String>(&["CLIENT", "LIST"]).lines().count() == 1;
            until("its connection closes", async || alone()).await;
            server.kill();
        }
    }
}

/// The trusted roots come from the environment, so the client that trusts the test's certificate
/// is a child process.
#[cfg(feature = "redis-tls")]
#[tokio::test]
async fn tls_works_and_checks_the_certificate() {
    if let Ok(url) = std::env::var("TOKENWELL_TEST_URL") {
        return assert_eq!(drain(&limiter_of(patient(&url), "5/day").await, "k").await, 5);
    }
    let folder = tempfile::TempDir::new().unwrap();
    let arguments = "req -x509 -newkey rsa:2048 -nodes -days 2 -keyout key -out cert -subj /CN=test \
        -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE";
    let mut openssl = std::process::Command::new("openssl");
    let made = openssl.args(arguments.split_whitespace()).current_dir(&folder).output();
    assert!(made.expect("this test needs openssl").status.success());
    let folder = folder.path().display();
    let server = Server::with_config(&format!(
        "tls-port {{spare}}\ntls-auth-clients no\ntls-cert-file {folder}/cert\ntls-key-file {folder}/key"
    ));
    let (_, port): (String, u16) = server.query(&["CONFIG", "GET", "tls-port"]);
    let url = format!("rediss://127.0.0.1:{port}");

    let untrusting = limiter_of(patient(&url), "5/day").await;
    assert!(outage(untrusting.try_acquire("k", 1).await).contains("certificate"));
    let mut child = this_test("connection::tls_works_and_checks_the_certificate");
    child.env("TOKENWELL_TEST_URL", url).env("SSL_CERT_FILE", format!("{folder}/cert"));
    let output = child.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert!(server.query::<bool>(&["EXISTS", &stored("k")]));
}
