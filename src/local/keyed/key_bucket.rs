//! [`KeyBucket`]: a limiter, a key and the quota that a call names. `bucket.rs` has its verbs.

use super::key::KeyHasher;
use super::limiter::KeyedLimiter;
use crate::clock::DefaultClock;
use crate::quota::Quota;

/// One key of a [`KeyedLimiter`], with all the verbs of a [`TokenBucket`](crate::TokenBucket) but
/// `set_quota`. It only borrows the limiter and the key, so its futures and costs can outlive it.
///
/// ```
/// # use tokenwell::{AllOf, KeyedLimiter};
/// let limiter = KeyedLimiter::<String>::new("5/h".parse()?);
/// let costs: Vec<_> = ["alice", "bob"].iter().map(|user| limiter.bucket(*user).cost(2)).collect();
/// AllOf::new(costs).try_acquire()?;
/// assert_eq!(limiter.bucket("bob").try_acquire_up_to(9), 3);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct KeyBucket<'a, K, Q: ?Sized = K, C = DefaultClock, S = KeyHasher> {
    pub(super) limiter: &'a KeyedLimiter<K, C, S>,
    pub(super) key: &'a Q,
    /// The quota that the call names.
    pub(super) quota: Option<Quota>,
}

impl<K, Q: ?Sized, C, S> Clone for KeyBucket<'_, K, Q, C, S> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<K, Q: ?Sized, C, S> Copy for KeyBucket<'_, K, Q, C, S> {}
