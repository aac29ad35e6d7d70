//! What spans limiters.

mod all_of;

pub use all_of::{AllOf, Cost};
