//! How much a bucket holds and how fast it refills.

mod definition;
mod error;
mod fraction;
mod parse;
mod print;
mod scale;

pub use definition::Quota;
pub use error::QuotaError;
pub(crate) use scale::{Pace, Scale, TIMER_SLACK, YEAR};
