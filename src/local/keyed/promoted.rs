//! A key that needs more than a word: it has a quota of its own, a pause, or waiters.

use crate::clock::Clock;
use crate::quota::{Quota, Scale};
use crate::sync::{AtomicBool, Mutex, Ordering, lock};
use crate::wait::BucketState;
use crate::word::{Balance, Loaded};

#[derive(Debug)]
pub(super) struct Promoted {
    pub(super) state: BucketState,
    /// Whether `quota` is `Some`, for callers that take no lock. Acquire and Release, so
    /// that a caller who sees the new flag is decided under the new quota.
    has_quota: AtomicBool,
    /// The quota that came with the last call, or `None` for the limiter's.
    quota: Mutex<Option<Quota>>,
}

impl Promoted {
    pub(super) fn new(state: BucketState, quota: Option<Quota>) -> Self {
        Self { state, has_quota: AtomicBool::new(quota.is_some()), quota: Mutex::new(quota) }
    }

    pub(super) fn quota(&self) -> Option<Quota> {
        *lock(&self.quota)
    }

    /// Whether it is under `quota`, or under the limiter's if that is `None`.
    #[inline(always)]
    pub(super) fn is_under(&self, quota: Option<Quota>) -> bool {
        let BucketState { slots, word, .. } = &self.state;
        self.has_quota.load(Ordering::Acquire) == quota.is_some()
            && quota.is_none_or(
                |quota| matches!(slots.load(word), Loaded::Live(_, scale) if scale == quota.scale),
            )
    }

    /// Moves to `quota`, whose scale is `scale`. The shard's lock is the setters' lock.
    pub(super) fn set_quota(&self, clock: &dyn Clock, quota: Option<Quota>, scale: Scale) {
        self.state.rescale(clock, scale, convert);
        self.has_quota.store(quota.is_some(), Ordering::Release);
        *lock(&self.quota) = quota;
    }
}

impl AsRef<BucketState> for Promoted {
    fn as_ref(&self) -> &BucketState {
        &self.state
    }
}

/// [`Balance::convert`] for a key. One that is full might have been dropped, so it stays full.
pub(super) fn convert(old: Balance, generation: usize, scale: Scale) -> Balance {
    if old.units < old.scale.full() {
        old.convert(generation, scale)
    } else {
        Balance::full(generation, scale, old.now)
    }
}
