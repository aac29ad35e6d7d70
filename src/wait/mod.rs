//! Waiting: one bucket's queue, and the timers that drive it. It does not know where buckets are kept.

pub(crate) mod blocking;
mod bucket_ref;
#[cfg(feature = "tokio")]
pub(crate) mod nonblocking;
mod options;
mod queue;
mod state;
mod turns;
mod waiter;
mod waiters;

pub(crate) use bucket_ref::{BucketRef, Outcome};
pub(crate) use options::MAX_PAUSE;
pub use options::Wait;
pub(crate) use queue::Ticket;
pub(crate) use state::{BucketState, NEVER_RETIRED, Pinned};
pub(crate) use waiter::{Taken, Waiter, verdict};
pub(crate) use waiters::DEFAULT_MAX_WAITERS;
