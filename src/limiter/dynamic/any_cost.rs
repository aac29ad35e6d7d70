//! [`AnyCost`]: a cost at a limit that may be in this process or in another.

use std::any::Any;
use std::fmt;

use super::answer::Answer;
use crate::local::Cost;
use crate::wait::Wait;

/// What [`Limiter::cost_at`](super::Limiter::cost_at) returns, for `AllOf` and permits to use.
pub struct AnyCost<'a>(pub(crate) Kept<'a>);

/// Where the bucket is kept.
pub(crate) enum Kept<'a> {
    Here(Cost<'a>),
    #[cfg_attr(not(feature = "redis"), expect(dead_code))]
    Elsewhere(Box<dyn RemoteCost>),
}

/// A cost at a limit on a server.
pub(crate) trait RemoteCost: Any + Send + Sync {
    /// Takes all of `costs` or none. They are all of this one's type. If the answer is dropped
    /// during a round trip, what that takes is given back.
    fn take_all<'a>(&self, costs: &'a [Box<dyn RemoteCost>], wait: Option<Wait>) -> Answer<'a>;

    /// After a grant, starts to refund or charge the difference to whoever granted it. A key that has
    /// gone idle meanwhile is put back on the quota that it was granted under.
    fn settle(&self, actual: u64);
}

impl<'a> From<Cost<'a>> for AnyCost<'a> {
    fn from(cost: Cost<'a>) -> Self {
        Self(Kept::Here(cost))
    }
}

impl fmt::Debug for AnyCost<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AnyCost").finish_non_exhaustive()
    }
}
