//! One small model for each race. `scripts/plant-bugs` shows that each one can fail.
#![cfg(test)]

#[cfg(not(tokenwell_loom))]
compile_error!("without `--cfg tokenwell_loom` the models would check nothing; run scripts/loom");

mod bucket;
mod keyed;
mod sharded;
mod waiting;

use std::sync::Arc;
use std::task::Waker;

use loom::sync::atomic::{AtomicU64, Ordering::Relaxed};
use tokenwell::{Clock, Quota};

const MILLI: u64 = 1_000_000;

/// Explores every schedule with up to three preemptions, or `LOOM_MAX_PREEMPTIONS`.
fn model(test: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(3);
    builder.max_branches = 10_000;
    builder.check(test);
}

fn quota(text: &str) -> Quota {
    text.parse().unwrap()
}

/// Runs `work` on another thread, which may go first.
///
/// Loom reorders only accesses that it sees conflict, and a thread's own load of the word hides the
/// other's from it. So the threads meet on an extra atomic here, and after each clock reading.
fn spawn<S: 'static, T: 'static>(
    shared: &Arc<S>,
    work: impl FnOnce(&S) -> T + 'static,
) -> loom::thread::JoinHandle<T> {
    let (shared, start) = (Arc::clone(shared), Arc::new(AtomicU64::new(0)));
    let meet = move || start.fetch_add(1, Relaxed);
    let meet_too = meet.clone();
    let thread = loom::thread::spawn(move || {
        meet_too();
        work(&shared)
    });
    meet();
    thread
}

/// A clock that ticks on every read. A frozen one would hide every race on stale readings.
#[derive(Clone)]
struct Ticking {
    now: Arc<AtomicU64>,
    tick: u64,
}

impl Ticking {
    /// Too wide for a stale reading to be put right by the confirmation of narrow refusals.
    fn wide() -> Self {
        Self::by(MILLI)
    }

    fn by(tick: u64) -> Self {
        Self { now: Arc::new(AtomicU64::new(1000 * MILLI)), tick }
    }

    fn advance(&self, nanos: u64) -> u64 {
        self.now.fetch_add(nanos, Relaxed)
    }
}

impl Clock for Ticking {
    fn now_nanos(&self) -> u64 {
        let now = self.advance(self.tick);
        self.advance(0);
        now
    }

    /// No timer ever fires, so a waiter that misses its wake-up deadlocks the model.
    fn wake_at(&self, _: u64, _: &Waker) -> bool {
        true
    }
}

/// Whole tokens, for quotas too slow to refill a hundredth of one during a model.
fn whole(available: f64) -> i64 {
    assert!((available - available.round()).abs() < 0.01, "{available}");
    available.round() as i64
}
