//! The tower middleware.
#![cfg(feature = "tower")]

#[path = "../common/mod.rs"]
mod common;

mod forwarding;
mod fuzz;
mod grpc;
mod keys;
mod operators;
#[cfg(feature = "redis")]
mod redis;
mod responses;
mod servers;
mod service;
mod support;
mod waiting;
