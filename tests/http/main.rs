//! The tower middleware.
#![cfg(feature = "tower")]

#[path = "../common/mod.rs"]
mod common;

mod forwarding;
mod fuzz;
mod grpc;
mod keys;
mod operators;
mod responses;
mod servers;
mod service;
mod support;
mod waiting;
