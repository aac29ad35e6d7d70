//! The core: a bucket in one word, the verbs as arithmetic on it, and the loop that commits them.

mod balance;
pub(crate) mod cas;
mod packed;
mod slots;

pub(crate) use balance::{Balance, Step};
pub(crate) use cas::out_of_line;
pub(crate) use packed::Word;
#[cfg(feature = "keyed")]
pub(crate) use slots::Loaded;
pub(crate) use slots::Slots;
