//! What the benchmarks share: threads under a stopwatch, alternating rounds, and result tables.

pub mod buckets;
mod table;
mod timing;

pub use table::{Table, figure, ratio};
pub use timing::{Sample, alternate, median, pin_to_core, run_threads, wanted};
