//! Hooks, dry runs and changes of quota.

use axum::{Router, routing::get};
use http::Request;
use tokenwell::http::{Decision, RateLimitLayer, Rule};
use tokenwell::{ManualClock, TokenBucket};

use crate::common::{quota, secs};
use crate::support::*;

fn api() -> RateLimitLayer {
    frozen("3/min").name("api").rule(|request, _| match request.uri.path() {
        "/health" => Rule::exempt(),
        "/login" => Rule::new().quota("login", quota("5/min")),
        _ => Rule::new().cost(2),
    })
}

fn traffic() -> [http::request::Builder; 5] {
    [anyone(), anyone(), anyone().uri("/health"), anyone().uri("/login"), Request::builder()]
}

fn describe(decision: Decision<'_>) -> String {
    let (rule, outcome, cost) = (decision.rule(), decision.outcome(), decision.cost());
    let left = decision.granted().map(|granted| granted.remaining());
    let (key, refused) = (decision.key().map(ToString::to_string), decision.refusal().is_some());
    format!("{rule} {outcome} {cost} {left:?} {refused} {}", key.unwrap_or_default())
}

const DECISIONS: [&str; 5] = [
    "api granted 2 Some(1) false api:ip:192.0.2.1",
    "api denied 2 None true api:ip:192.0.2.1",
    "api exempt 0 None false ",
    "login granted 1 Some(4) false login:ip:192.0.2.1",
    "api invalid 2 None true ",
];

#[test]
fn every_hook_sees_every_decision_once() {
    let (layer, seen) = watched(api(), describe);
    let (layer, dry) = watched(layer, |decision| decision.is_dry_run());
    assert_eq!(statuses(&layer, traffic()), [200, 429, 200, 200, 500]);
    assert_eq!(*seen.lock().unwrap(), DECISIONS);
    assert_eq!(*dry.lock().unwrap(), [false; 5]);
}

#[test]
fn a_dry_run_reports_the_same_and_clients_see_nothing() {
    let (layer, seen) = watched(api().dry_run(true), describe);
    let (layer, dry) = watched(layer, |decision| decision.is_dry_run());
    for request in traffic() {
        let reply = send(&layer, request);
        assert_eq!((reply.status, reply.headers.len()), (200, 0));
    }
    assert_eq!(*seen.lock().unwrap(), DECISIONS);
    assert_eq!(*dry.lock().unwrap(), [true; 5]);
}

#[tokio::test]
async fn the_quota_changes_while_serving() {
    let (keyed, clock): (_, ManualClock) = timed("1/h");
    let single = RateLimitLayer::new(TokenBucket::with_clock(quota("1/h"), clock.clone()));
    // A key gains the difference in capacity, and a lone bucket keeps its balance.
    for (layer, gained) in [(keyed, 4), (single, 0)] {
        let limiter = layer.limiter();
        let url = serve(Router::new().route("/", get(async || "")).layer(layer)).await;
        assert_eq!(passed(2, &[&url]).await, 1);

        limiter.set_quota(quota("1/s burst 5"));
        assert_eq!(passed(5, &[&url]).await, gained);
        let refused = fetch(&url).await;
        assert_eq!(refused.limit_headers(), ["5", "0", "5"].map(Some));
        assert_eq!(refused.header("retry-after"), Some("1"));
        clock.advance(secs(3.5));
        assert_eq!(passed(5, &[&url]).await, 3);

        limiter.set_quota(quota("unlimited"));
        assert_eq!(passed(10, &[&url]).await, 10);
    }
}
