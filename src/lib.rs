//! An exact, lock-free token bucket.

mod all_of;
mod balance;
mod bucket;
mod cas;
mod clock;
#[cfg(feature = "tower")]
pub mod http;
pub mod io;
#[cfg(feature = "keyed")]
mod keyed;
mod line;
mod quota;
#[cfg(feature = "redis")]
pub mod redis;
mod scale;
mod sharded;
mod slots;
mod state;
mod storage;
mod sync;
mod verdict;
mod wait;
mod word;

pub use all_of::{AllOf, Cost};
pub use bucket::TokenBucket;
#[cfg(feature = "tokio")]
pub use clock::TokioClock;
pub use clock::{Clock, DefaultClock, ManualClock, StdClock};
#[cfg(feature = "keyed")]
pub use keyed::{Key, KeyBucket, KeyedLimiter, RestoreError, SavedKey};
pub use quota::{Quota, QuotaError};
pub use sharded::ShardedBucket;
pub use verdict::{Denied, Granted, Reason};
pub use wait::Wait;
