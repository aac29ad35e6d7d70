//! Timing calls on several threads, and contenders in turn.

use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

/// What one timed run did.
#[derive(Debug)]
pub struct Sample {
    /// From the first thread's start to the last one's end.
    pub elapsed: Duration,
    /// By thread.
    pub calls: Vec<u64>,
    /// How many calls returned `true`.
    pub grants: u64,
}

impl Sample {
    /// Over all threads.
    pub fn total_calls(&self) -> u64 {
        self.calls.iter().sum()
    }

    /// Wall time per call over all threads: the inverse of total throughput.
    pub fn nanos_per_call(&self) -> f64 {
        self.elapsed.as_nanos() as f64 / self.total_calls() as f64
    }
}

/// Keeps this thread on one core, so that two threads of a short run do not share one by chance.
pub fn pin_to_core(index: usize) {
    let cores = core_affinity::get_core_ids().unwrap();
    core_affinity::set_for_current(cores[index % cores.len()]);
}

/// Makes a caller on each of `threads` threads, and calls them all in a loop for `duration`.
pub fn run_threads<F: FnMut() -> bool>(
    threads: usize,
    duration: Duration,
    caller: impl Fn(usize) -> F + Sync,
) -> Sample {
    const BATCH: u64 = 2048;
    let barrier = Barrier::new(threads);
    let run = |index| {
        pin_to_core(index);
        let (mut call, mut calls, mut grants) = (caller(index), 0, 0);
        barrier.wait();
        let start = Instant::now();
        while start.elapsed() < duration {
            for _ in 0..BATCH {
                grants += u64::from(call());
            }
            calls += BATCH;
        }
        (start, Instant::now(), calls, grants)
    };
    let runs: Vec<_> = thread::scope(|scope| {
        let handles: Vec<_> = (0..threads).map(|index| scope.spawn(move || run(index))).collect();
        handles.into_iter().map(|handle| handle.join().unwrap()).collect()
    });
    Sample {
        elapsed: runs.iter().map(|r| r.1).max().unwrap() - runs.iter().map(|r| r.0).min().unwrap(),
        calls: runs.iter().map(|run| run.2).collect(),
        grants: runs.iter().map(|run| run.3).sum(),
    }
}

/// Measures each contender once a round, so that all meet the same noise, and returns the medians.
pub fn alternate<const N: usize>(
    rounds: usize,
    mut contenders: [&mut dyn FnMut() -> f64; N],
) -> [f64; N] {
    let results: Vec<_> = (0..rounds).map(|_| contenders.each_mut().map(|run| run())).collect();
    std::array::from_fn(|index| median(results.iter().map(|round| round[index])))
}

/// The middle value.
pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Whether the command line names the table `name`, or names none.
pub fn wanted(name: &str) -> bool {
    let filters: Vec<_> = std::env::args().skip(1).filter(|arg| !arg.starts_with('-')).collect();
    filters.is_empty() || filters.contains(&name.to_owned())
}
