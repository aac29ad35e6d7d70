//! [`KeyedLimiter`]: a bucket for each key.

mod batch;
mod bucket;
mod entry;
mod flood;
mod garbage;
mod key;
mod key_bucket;
mod key_quota;
mod limiter;
mod locked;
mod lookup;
mod map;
mod promoted;
mod room;
mod saved;
mod sweep;
mod table;

pub use key::{BorrowedKey, KeyHasher, OwnedKey};
pub use key_bucket::KeyBucket;
pub use limiter::KeyedLimiter;
pub use saved::SavedKey;
