//! What the benchmarks share: threads under a stopwatch, alternating rounds, and result tables.

/// The comparison runs governor too, which only this package depends on.
#[cfg(all(doctest, feature = "keyed"))]
#[doc = include_str!("../../docs/governor.md")]
struct Comparison;

pub mod buckets;
mod table;
mod timing;

pub use table::{Table, figure, ratio};
pub use timing::{Sample, alternate, median, pin_to_core, run_threads, wanted};
