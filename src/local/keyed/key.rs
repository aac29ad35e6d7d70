//! What a key must be able to do.

use std::hash::Hash;

/// What a [`KeyedLimiter`](crate::KeyedLimiter) needs of its keys. Every type with these traits has this one.
pub trait OwnedKey: Hash + Eq + Clone + Send + Sync + 'static {}

impl<K: Hash + Eq + Clone + Send + Sync + 'static> OwnedKey for K {}

/// A borrowed form of the key type `K`, such as `str` for `String`, or `K` itself. Every type that
/// can be turned into a `K` through [`ToOwned`] has this trait.
pub trait BorrowedKey<K>: Hash + Eq + Sync {
    /// The key to store, the first time that it is seen.
    fn to_key(&self) -> K;
}

impl<K, Q: Hash + Eq + Sync + ToOwned<Owned: Into<K>> + ?Sized> BorrowedKey<K> for Q {
    #[inline]
    fn to_key(&self) -> K {
        self.to_owned().into()
    }
}
