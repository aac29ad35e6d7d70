//! What a call to Redis can end in, short of a grant.

use std::fmt;
use std::sync::Arc;

use crate::verdict::Denied;

/// The longest key, in bytes.
pub const MAX_KEY_BYTES: usize = 1024;

/// Why a call was not granted. Only [`Denied`](Self::Denied) is a verdict.
///
/// ```no_run
/// # use tokenwell::redis::{Error, RedisLimiter};
/// # async fn status(limiter: RedisLimiter) -> u16 {
/// match limiter.try_acquire("alice", 1).await {
///     Ok(_) => 200,
///     Err(Error::Denied(_)) => 429,
///     Err(_) => 503,
/// }
/// # }
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Error {
    /// The limit refused the request. Nothing was taken.
    Denied(Denied),
    /// Redis could not be reached, did not answer by the deadline, or could not serve the call.
    /// The call was applied once or not at all.
    Outage(Outage),
    /// As many calls are waiting to be sent as the store allows. This one was not sent.
    Overloaded,
    /// The key holds something other than a bucket in a known format. It was left alone.
    #[non_exhaustive]
    BadData {
        /// The whole key in Redis, with its prefix.
        key: String,
        /// What is there instead.
        found: String,
    },
    /// The key is longer than [`MAX_KEY_BYTES`].
    #[non_exhaustive]
    KeyTooLong {
        /// Its length.
        bytes: usize,
    },
    /// A setting or an argument cannot be used, for the reason given.
    Invalid(String),
}

/// The cause of an [`Error::Outage`]. It prints the server's address and what went wrong there.
#[derive(Clone, Debug)]
pub struct Outage {
    text: Arc<str>,
    /// The server is up, and turned down the credentials or the database number.
    pub(super) rejected: bool,
}

impl Outage {
    pub(super) fn new(server: &impl fmt::Display, cause: impl fmt::Display) -> Self {
        let text = format!("{server}: {cause}");
        // A server repeats the arguments of a command that it does not know, password and all.
        let text = text.split(", with args").next().unwrap_or_default().into();
        Self { text, rejected: false }
    }
}

impl fmt::Display for Outage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Denied(denied) => denied.fmt(f),
            Self::Outage(outage) => write!(f, "Redis is unavailable at {outage}"),
            Self::Overloaded => f.write_str("too many calls are waiting to be sent to Redis"),
            Self::BadData { key, found } => write!(f, "the Redis key {key:?} holds {found}"),
            Self::KeyTooLong { bytes } => {
                write!(f, "the key has {bytes} bytes, and the limit is {}", MAX_KEY_BYTES)
            }
            Self::Invalid(reason) => f.write_str(reason),
        }
    }
}

impl std::error::Error for Error {}

impl From<Denied> for Error {
    fn from(denied: Denied) -> Self {
        Self::Denied(denied)
    }
}
