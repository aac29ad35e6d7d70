//! Where a [`TokenBucket`](crate::TokenBucket) keeps its word, so that a bucket that stands alone
//! and a key of a keyed limiter share one set of verbs.

use crossbeam_utils::CachePadded;

use crate::quota::Quota;
use crate::sync::{Mutex, lock};
use crate::verdict::Denied;
use crate::wait::{BucketRef, BucketState, NEVER_RETIRED, Outcome, Pinned};

/// The storage of a bucket. It cannot be named or implemented outside this crate.
pub trait Storage: Sync {
    /// Runs `op` on the bucket's word, again if that was retired.
    fn visit<T>(&self, access: Access<T>, op: impl Fn(BucketRef<'_>) -> Outcome<T>) -> T;

    /// The bucket as a whole state, which can be waited on. It fails only if `may_refuse`.
    fn pin(&self, may_refuse: bool) -> Result<Pinned<'_>, Denied>;

    fn quota(&self) -> Quota;
}

/// What a visit may do to a key that is absent, or is under another quota.
#[derive(Debug)]
pub enum Access<T> {
    /// It changes nothing.
    Read,
    /// If there is no room for the key, this turns the refusal into the result.
    Take(fn(Denied) -> T),
    /// Room is made, so that no debt is lost.
    Adjust,
}

/// The storage of a bucket that stands alone.
#[derive(Debug)]
pub struct Own {
    pub(crate) state: CachePadded<BucketState>,
    /// The setters' lock, which takers never touch.
    pub(crate) quota: Mutex<Quota>,
}

impl Storage for Own {
    #[inline(always)]
    fn visit<T>(&self, _: Access<T>, op: impl Fn(BucketRef<'_>) -> Outcome<T>) -> T {
        op(self.state.bucket_ref()).expect(NEVER_RETIRED).0
    }

    fn pin(&self, _: bool) -> Result<Pinned<'_>, Denied> {
        Ok(Pinned::Own(&self.state))
    }

    fn quota(&self) -> Quota {
        *lock(&self.quota)
    }
}
