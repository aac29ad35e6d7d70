//! What spans limiters: several limits at once, and one interface over every store.

mod all_of;
#[cfg(all(feature = "keyed", feature = "tokio"))]
pub(crate) mod dynamic;

pub use all_of::AllOf;
