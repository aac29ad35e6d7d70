//! How much a bucket holds and how fast it refills.

mod definition;
mod error;
mod fraction;
#[cfg(feature = "std")]
mod parse;
mod print;
mod scale;

pub use definition::Quota;
pub use error::QuotaError;
#[cfg(feature = "std")]
pub(crate) use scale::TIMER_SLACK;
pub(crate) use scale::{Pace, Scale, YEAR};
