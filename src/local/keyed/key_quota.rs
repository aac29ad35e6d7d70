//! What a key remembers of its quotas. docs/limiter.md has the rules.

use std::time::Duration;

use crate::quota::{Quota, Scale};

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct KeyQuota {
    /// `None` if the key follows the limiter's quota.
    pub(super) own: Option<Quota>,
    /// The [`Quota::window`] of the quota in force.
    pub(super) window: u64,
    pub(super) peak: Peak,
}

/// The larger quotas that a key has had. It is all zero unless the key has moved down from one.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Peak {
    /// The largest of their capacities.
    pub(super) capacity: u64,
    /// The longest that any of them takes to refill from empty, in nanoseconds.
    pub(super) refill: u64,
}

impl Peak {
    /// This, for a key that has also had `earlier` and is now under `present`.
    pub(super) fn with(self, earlier: Scale, present: Scale) -> Self {
        let capacity = self.capacity.max(earlier.capacity);
        if present.capacity >= capacity || present.is_unlimited() {
            Self::default()
        } else if present.capacity < earlier.capacity {
            let refill = earlier.pace(0).nanos_for(earlier.full().into());
            Self { capacity, refill: self.refill.max(refill) }
        } else {
            self
        }
    }

    /// A quota that leaves this peak behind when a key moves down from it. `None` if there is no peak.
    pub(super) fn as_quota(self) -> Option<Quota> {
        Quota::per(self.capacity, Duration::from_nanos(self.refill)).ok()
    }
}

impl KeyQuota {
    /// That of a key which has had only the limiter's quota, whose window is `window`.
    pub(super) fn following(window: u64) -> Self {
        Self { window, ..Self::default() }
    }

    /// That of a key which has had only `quota`.
    pub(super) fn own(quota: Quota) -> Self {
        Self { own: Some(quota), ..Self::following(quota.window()) }
    }

    /// The nanoseconds for which a key under `present` must have been full before it is idle.
    ///
    /// The larger quotas must have had time to refill what the present one has no room for, or the
    /// key could go back to one and find it full too soon. A hard limit must be remembered until its
    /// last grant has left the window.
    pub(super) fn linger(&self, present: Scale) -> u64 {
        let Peak { capacity, refill } = self.peak;
        let beyond = u128::from(capacity.saturating_sub(present.capacity));
        let rest = (u128::from(refill) * beyond).div_ceil(capacity.max(1).into());
        self.window.max(rest as u64)
    }
}
