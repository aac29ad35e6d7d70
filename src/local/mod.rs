//! The limiters that keep their buckets in this process.

mod bucket;
#[cfg(feature = "keyed")]
pub(crate) mod keyed;
mod sharded;
mod storage;
mod waiting;

pub use bucket::TokenBucket;
pub use sharded::ShardedBucket;
pub(crate) use storage::{Access, Storage};
pub(crate) use waiting::Piece;
#[cfg(feature = "tokio")]
pub(crate) use waiting::fit;
