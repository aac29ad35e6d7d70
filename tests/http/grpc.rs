//! gRPC refusals, as a real tonic client reads them from a real tonic server.

use http::Request;
use tokenwell::http::{RateLimitLayer, Rule, WaitLayer};
use tokenwell::{ManualClock, TokenBucket, Wait};
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Server};
use tonic::{Code, Status};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;
use tower::Layer;

use crate::common::{quota, secs};
use crate::support::*;

pub(crate) async fn serve_grpc(limit: RateLimitLayer) -> Channel {
    let (listener, url) = listen().await;
    let (_, health) = tonic_health::server::health_reporter();
    let server = Server::builder().layer(limit).add_service(health);
    tokio::spawn(server.serve_with_incoming(TcpIncoming::from(listener)));
    Channel::from_shared(url).unwrap().connect().await.unwrap()
}

pub(crate) async fn check(channel: &Channel) -> Result<tonic::metadata::MetadataMap, Status> {
    let reply = HealthClient::new(channel.clone()).check(HealthCheckRequest::default()).await?;
    Ok(reply.into_parts().0)
}

fn one_bucket(text: &str) -> RateLimitLayer {
    RateLimitLayer::new(TokenBucket::with_clock(quota(text), ManualClock::new()))
}

#[cfg(feature = "tonic")]
#[tokio::test]
async fn per_ip_reads_tonics_peer() {
    let limit = RateLimitLayer::per_ip(quota("1/h burst 2"));
    let (limit, keys) = watched(limit, |decision| decision.key().unwrap().to_string());
    let channel = serve_grpc(limit).await;
    for remaining in ["1", "0"] {
        assert_eq!(check(&channel).await.unwrap().get("x-ratelimit-remaining").unwrap(), remaining);
    }
    assert_eq!(check(&channel).await.unwrap_err().code(), Code::ResourceExhausted);
    assert_eq!(*keys.lock().unwrap(), ["default:ip:127.0.0.1"; 3]);
}

#[cfg(not(feature = "tonic"))]
#[tokio::test]
async fn without_the_feature_the_status_names_it() {
    let status = check(&serve_grpc(frozen("1/min")).await).await.unwrap_err();
    assert_eq!(status.code(), Code::Internal);
    assert!(status.message().ends_with("enable tokenwell's feature tonic"), "{status}");
}

#[tokio::test]
async fn a_refusal_is_status_8_with_pushback_rounded_up() {
    // The last wait is more milliseconds than 32 bits hold.
    for (text, pushback) in
        [("3/s burst 1", "334"), ("1/min", "60000"), ("1/30 days", "2147483647")]
    {
        let channel = serve_grpc(one_bucket(text)).await;
        check(&channel).await.unwrap();
        let status = check(&channel).await.unwrap_err();
        assert_eq!((status.code(), status.message()), (Code::ResourceExhausted, "rate limited"));
        assert_eq!(status.metadata().get("grpc-retry-pushback-ms").unwrap(), pushback);
    }
}

#[tokio::test]
async fn a_call_that_can_never_fit_is_told_not_to_retry() {
    let channel = serve_grpc(one_bucket("1/min").rule(|_, _| Rule::new().cost(2))).await;
    let status = check(&channel).await.unwrap_err();
    assert_eq!(status.code(), Code::ResourceExhausted);
    assert_eq!(status.metadata().get("grpc-retry-pushback-ms").unwrap(), "-1");
}

#[tokio::test]
async fn a_missing_key_is_an_invalid_argument() {
    let channel = serve_grpc(frozen("1/min").key_header("x-%41".parse().unwrap())).await;
    let status = check(&channel).await.unwrap_err();
    assert_eq!(status.code(), Code::InvalidArgument);
    assert_eq!(status.message(), "send the header x-%41 once, with a text value");
}

#[tokio::test]
async fn a_stream_flows_through_and_costs_one_token() {
    let channel = serve_grpc(one_bucket("2/min")).await;
    let reply = HealthClient::new(channel.clone()).watch(HealthCheckRequest::default()).await;
    assert!(reply.unwrap().into_inner().message().await.unwrap().is_some());
    assert_eq!(check(&channel).await.unwrap().get("x-ratelimit-remaining").unwrap(), "0");
}

#[tokio::test]
async fn a_replacement_is_sent_only_if_a_grpc_client_can_read_it() {
    let never = || one_bucket("1/min").rule(|_, _| Rule::new().cost(2));
    let page = never().respond_with(|_, _| http::Response::new("<h1>Busy</h1>".into()));
    let status = check(&serve_grpc(page).await).await.unwrap_err();
    assert_eq!(status.code(), Code::ResourceExhausted);

    let reworded = never().respond_with(|_, mut response| {
        response.headers_mut().insert("grpc-message", "upgrade".parse().unwrap());
        response
    });
    assert_eq!(check(&serve_grpc(reworded).await).await.unwrap_err().message(), "upgrade");
}

#[tokio::test]
async fn a_refusal_ends_the_stream_with_its_headers() {
    let limit = one_bucket("1/min").rule(|_, _| Rule::new().cost(2));
    let request = Request::builder().header("content-type", "application/grpc").body(());
    let service = limit.layer(tower::service_fn(who));
    let response = tower::ServiceExt::oneshot(service, request.unwrap()).await.unwrap();
    assert!(http_body::Body::is_end_stream(response.body()));
}

#[test]
fn only_grpc_content_types_get_grpc_answers() {
    let limit = frozen("1/min").rule(|_, _| Rule::new().cost(2));
    for (sent, status, answered) in [
        ("application/grpc", 200, "application/grpc"),
        ("application/grpc+proto", 200, "application/grpc"),
        ("Application/GRPC; x=secret", 200, "application/grpc"),
        ("application/grpc-web+proto", 200, "application/grpc-web"),
        ("application/grpc-web-text", 200, "application/grpc-web-text"),
        ("application/grpcurl", 429, "application/problem+json"),
        ("application/json", 429, "application/problem+json"),
        ("", 429, "application/problem+json"),
    ] {
        let reply = send(&limit, anyone().header("content-type", sent));
        assert_eq!((reply.status, reply.header("content-type")), (status, Some(answered)));
        assert_eq!(reply.header("grpc-status"), (status == 200).then_some("8"));
    }
}

#[tokio::test]
async fn the_waiting_layer_wraps_a_channel() {
    let channel = serve_grpc(one_bucket("unlimited")).await;
    let pace = WaitLayer::new(TokenBucket::new(quota("1/h"))).wait(Wait::up_to(secs(1.0)));
    let mut client = HealthClient::new(pace.layer(channel));
    client.check(HealthCheckRequest::default()).await.unwrap();
    let status = client.check(HealthCheckRequest::default()).await.unwrap_err();
    assert!(status.message().contains("the wait would be too long"), "{status}");
}
