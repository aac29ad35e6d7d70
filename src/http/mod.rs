//! Rate limiting as tower middleware, for axum, hyper and tonic.
//!
//! [`RateLimitLayer`] refuses incoming requests over a limit, and [`WaitLayer`] holds outgoing ones
//! back. Both reach their limiter through [`Limiter`], which handlers can call too.
//!
//! ```
//! use std::net::SocketAddr;
//!
//! use axum::{Router, routing::get};
//! use tokenwell::{Quota, http::RateLimitLayer};
//!
//! let limit = RateLimitLayer::per_ip(Quota::per_minute(60)?);
//! // Behind a load balancer, list its addresses, or all clients share its bucket:
//! let limit = limit.trust_proxies(["10.0.0.0/8"])?;
//!
//! let app = Router::new().route("/", get(|| async { "hello" })).layer(limit);
//! let service = app.into_make_service_with_connect_info::<SocketAddr>(); // for axum::serve
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod body;
mod client_ip;
mod decision;
mod error;
mod headers;
mod hops;
mod layer;
mod response;
mod rule;
mod service;
mod settings;
mod wait;

pub use body::ResponseBody;
pub use client_ip::ClientIp;
pub use decision::Decision;
pub use error::LayerError;
pub use layer::RateLimitLayer;
pub use rule::Rule;
pub use service::{RateLimit, ResponseFuture};
pub use wait::{WaitLayer, Waiting};

#[doc(no_inline)]
pub use crate::limiter::dynamic::{Answer, Key, Limiter, Refusal};
