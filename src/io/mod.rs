//! Readers and writers that spend one token on each byte.
//!
//! [`Throttled`] wraps `Read` and `Write`, and with the feature `tokio`, `AsyncThrottled` wraps
//! `AsyncRead` and `AsyncWrite`. Any number of them may share one bucket, and they take turns in
//! its queue. They charge the bytes that really moved, and move a buffer that is larger than the
//! capacity in pieces.
//!
//! A write waits for its tokens before the bytes go out. A read waits after the bytes have come in
//! and before the caller sees them, so an idle connection holds no tokens.

mod blocking;
#[cfg(feature = "tokio")]
mod nonblocking;

pub use blocking::Throttled;
#[cfg(feature = "tokio")]
pub use nonblocking::AsyncThrottled;
