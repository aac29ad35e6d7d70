//! [`KeyedLimiter`]: a bucket for each key.

mod bucket;
mod entry;
mod flood;
mod garbage;
mod key;
mod limiter;
mod lookup;
mod map;
mod promoted;
mod saved;
mod sweep;
mod table;

pub use bucket::KeyBucket;
pub use key::{BorrowedKey, OwnedKey};
pub use limiter::KeyedLimiter;
pub use saved::{RestoreError, SavedKey};
