//! The Redis back end, against real servers that these tests start and stop.
#![cfg(feature = "redis")]

#[path = "../common/mod.rs"]
mod common;
mod model;
mod rig;
mod server;
