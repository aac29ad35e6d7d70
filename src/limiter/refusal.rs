//! Why a request does not go on.

use std::fmt;

use http::HeaderName;

use crate::verdict::Denied;

pub(super) type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Strangers write keys, and the limiter must store them.
pub(super) const MAX_KEY_TEXT: usize = 512;

/// Why a request does not go on. Only [`Refusal::Denied`] is the limit itself.
///
/// An axum handler can return it, and answers as the layer would.
///
/// ```
/// use axum::response::IntoResponse;
/// use tokenwell::http::Refusal;
/// use tokenwell::{Quota, TokenBucket};
///
/// let denied = TokenBucket::new(Quota::per_hour(1)?).try_acquire(2).unwrap_err();
/// assert_eq!(Refusal::from(denied).into_response().status(), 429);
/// # Ok::<(), tokenwell::QuotaError>(())
/// ```
#[derive(Debug)]
#[non_exhaustive]
// A whole word for a tag, which an `Answer` shares: narrower fields make each copy stall.
#[repr(u64)]
pub enum Refusal {
    /// The limiter refused: 429, or gRPC status 8.
    Denied(Denied),
    /// The limiter could not decide: 503, or gRPC status 14. The client is not told the cause,
    /// which is this error's `source`.
    Outage(BoxError),
    /// The header that holds the key is missing, empty, repeated or not UTF-8: 400, or gRPC
    /// status 3.
    BadKeyHeader(HeaderName),
    /// The key is longer than [`Key::MAX_TEXT`](super::Key::MAX_TEXT): 400, or gRPC status 3.
    KeyTooLong,
    /// The server did not say who is connected: 500, or gRPC status 13.
    NoPeerAddress,
    /// A rule chose a quota, and the limiter is a single bucket: 500, or gRPC status 13.
    NotKeyed,
}

impl From<Denied> for Refusal {
    #[inline]
    fn from(denied: Denied) -> Self {
        Self::Denied(denied)
    }
}

/// Clients are sent this text, so it holds nothing from a request and no outage's cause.
impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Denied(denied) => denied.fmt(f),
            Self::Outage(_) => f.write_str("the rate limiter is unavailable"),
            Self::BadKeyHeader(name) => write!(f, "send the header {name} once, with a text value"),
            Self::KeyTooLong => {
                write!(f, "the rate limit key is over the limit of {} bytes", MAX_KEY_TEXT)
            }
            Self::NoPeerAddress => f.write_str(
                "the rate limiter has no peer address. With axum, serve \
                 app.into_make_service_with_connect_info::<SocketAddr>(); with hyper, insert the \
                 peer's SocketAddr into each request's extensions; with tonic, enable tokenwell's \
                 feature tonic",
            ),
            Self::NotKeyed => f.write_str(
                "a rule chose a quota, but a TokenBucket has only one; use a KeyedLimiter",
            ),
        }
    }
}

impl std::error::Error for Refusal {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match self {
            Self::Outage(cause) => Some(&**cause),
            _ => None,
        }
    }
}
