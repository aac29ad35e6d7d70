//! The layer as a tower citizen: readiness, errors, bodies, and a user's own limiter.

use std::convert::Infallible;
use std::future::{Ready, ready};
use std::task::{Context, Poll};

use bytes::Bytes;
use http::{HeaderMap, Request, Response};
use http_body_util::{BodyExt, Full};
use tokenwell::http::{Answer, Key, Limiter, RateLimit, RateLimitLayer, Refusal, WaitLayer};
use tokenwell::{Quota, TokenBucket, Wait};
use tower::{Layer, Service, ServiceExt, service_fn};

use crate::common::quota;
use crate::support::*;

/// Serves one call for each time that this very clone was polled ready.
#[derive(Debug, Default)]
struct Reserving(bool);

impl Clone for Reserving {
    fn clone(&self) -> Self {
        Self(false)
    }
}

impl Service<Request<()>> for Reserving {
    type Response = Response<String>;
    type Error = Infallible;
    type Future = Ready<Result<Response<String>, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        self.0 = true;
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Request<()>) -> Self::Future {
        assert!(std::mem::take(&mut self.0), "called without being ready");
        ready(Ok(Response::default()))
    }
}

/// A user's limiter that answers later, and is down for the key of 192.0.2.66.
struct Slow(std::sync::Arc<TokenBucket>);

impl Limiter for Slow {
    fn decide(&self, key: &Key, n: u64, _: Option<&Quota>) -> Answer<'static> {
        let (bucket, down) = (self.0.clone(), *key == Key::ip([192, 0, 2, 66].into()));
        Answer::later(async move {
            tokio::task::yield_now().await;
            if down {
                Err(Refusal::Outage("db.internal".into()))
            } else {
                Ok(bucket.try_acquire(n)?)
            }
        })
    }

    fn wait<'a>(&'a self, key: &'a Key, n: u64, quota: Option<&'a Quota>, _: Wait) -> Answer<'a> {
        self.decide(key, n, quota)
    }

    fn set_quota(&self, quota: Quota) {
        self.0.set_quota(quota);
    }
}

fn slow(text: &str) -> Slow {
    Slow(TokenBucket::new(quota(text)).into())
}

#[tokio::test]
async fn the_service_that_was_made_ready_is_the_one_called() {
    for layer in [frozen("2/h"), RateLimitLayer::new(slow("2/h"))] {
        let mut service = layer.layer(Reserving::default());
        for (status, remaining) in [(200, "1"), (200, "0"), (429, "0")] {
            let response = service.ready().await.unwrap().call(anyone().body(()).unwrap());
            let reply = Reply::read(response.await.unwrap()).await;
            assert_eq!((reply.status, reply.limit_headers()[1]), (status, Some(remaining)));
        }
    }
    let mut client = WaitLayer::new(slow("2/h")).layer(Reserving::default());
    for granted in [true, true, false] {
        assert_eq!(client.ready().await.unwrap().call(Request::new(())).await.is_ok(), granted);
    }
}

#[tokio::test]
async fn an_outage_is_a_503_whose_cause_only_the_hook_learns() {
    let (layer, causes) = watched(RateLimitLayer::new(slow("2/h")), |decision| {
        let cause = std::error::Error::source(decision.refusal().unwrap()).unwrap();
        format!("{} {cause}", decision.outcome())
    });
    let request = || from("192.0.2.66").body(()).unwrap();
    let reply = layer.layer(service_fn(who)).reply(request()).await;
    assert_eq!((reply.status, reply.limit_headers()), (503, [None; 3]));
    assert_eq!(reply.problem()["detail"], "the rate limiter is unavailable");
    assert_eq!(layer.dry_run(true).layer(service_fn(who)).reply(request()).await.status, 200);
    assert_eq!(*causes.lock().unwrap(), ["outage db.internal"; 2]);
}

#[tokio::test]
async fn requests_errors_bodies_and_trailers_pass_through() {
    let trailers = HeaderMap::from_iter([("sum".parse().unwrap(), 7.into())]);
    let echo = service_fn(async |request: Request<Vec<u8>>| {
        let body = Full::new(Bytes::from(request.body().clone()));
        let body = body.with_trailers(ready(Some(Ok(trailers.clone()))));
        if request.uri() == "/fail" { Err("failed") } else { Ok(Response::new(body)) }
    });
    let service = frozen("2/s").rule(|_, _| Default::default()).layer(echo);
    let response = service.clone().oneshot(anyone().body(b"sent".into()).unwrap()).await.unwrap();
    let body = response.into_body().collect().await.unwrap();
    assert_eq!(body.trailers(), Some(&trailers));
    assert_eq!(body.to_bytes(), "sent");
    assert_eq!(
        service.oneshot(anyone().uri("/fail").body(vec![]).unwrap()).await.err(),
        Some("failed")
    );
}

const _: () = {
    const fn shareable<T: Clone + Send + Sync + std::fmt::Debug>() {}
    shareable::<RateLimitLayer>();
    shareable::<RateLimit<Reserving>>();
    shareable::<WaitLayer>();
};
