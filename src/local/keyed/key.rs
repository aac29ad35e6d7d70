//! What a key must be able to do, and how it is hashed.

use std::fmt;
use std::hash::{BuildHasher, Hash};

use ahash::{AHasher, RandomState};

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

/// The default hasher of a [`KeyedLimiter`](crate::KeyedLimiter): aHash with random keys, so that
/// strangers cannot choose keys that collide.
///
/// ```
/// use std::hash::BuildHasher;
/// use tokenwell::KeyHasher;
///
/// assert_ne!(KeyHasher::default().hash_one("alice"), KeyHasher::default().hash_one("alice"));
/// ```
#[derive(Clone)]
pub struct KeyHasher(AHasher);

impl Default for KeyHasher {
    fn default() -> Self {
        Self(RandomState::new().build_hasher())
    }
}

impl BuildHasher for KeyHasher {
    type Hasher = AHasher;

    /// It copies a finished hasher. Building one writes it in 8-byte pieces, which a key's `Hash` then
    /// reads 16 at a time unless it is inlined, and the processor stalls for a third of the call.
    #[inline(always)]
    fn build_hasher(&self) -> AHasher {
        self.0.clone()
    }
}

/// Leaves out the keys.
impl fmt::Debug for KeyHasher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KeyHasher").finish_non_exhaustive()
    }
}
