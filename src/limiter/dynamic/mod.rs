//! One interface over every store: the trait, its keys and its permits.

mod address;
mod answer;
mod any_cost;
mod bucket;
mod interface;
mod key;
mod local;
pub(crate) mod name;
mod permit;
mod refusal;
mod several;

pub use answer::Answer;
pub use any_cost::AnyCost;
#[cfg(feature = "redis")]
pub(crate) use any_cost::{Kept, RemoteCost};
pub use bucket::LimiterBucket;
pub use interface::{Adjustment, Limiter};
pub use key::{AsKey, Key};
pub use permit::Permit;
pub use refusal::Refusal;
pub use several::LimiterCost;
#[cfg(feature = "tower")]
pub(crate) use {
    address::Address,
    answer::{BoxFuture, When},
    key::{DEFAULT_IPV6_PREFIX, DEFAULT_RULE},
    refusal::BoxError,
};
