//! `TokenBucket` beside its peers under criterion. Times are wall time per call over all threads.

use std::time::Duration;

use criterion::{BenchmarkId, Criterion, SamplingMode};
use tokenwell_benches::buckets::{CONTENDERS, Load, thread_counts};

fn main() {
    let mut criterion = Criterion::default()
        .warm_up_time(Duration::from_millis(100))
        .measurement_time(Duration::from_millis(400))
        .sample_size(10)
        .configure_from_args();
    for (load, work) in Load::ALL.into_iter().flat_map(|load| [(load, false), (load, true)]) {
        let pace = if work { "100 ns apart" } else { "back to back" };
        let mut group = criterion.benchmark_group(format!("{load:?}, {pace}"));
        group.sampling_mode(SamplingMode::Flat);
        for threads in thread_counts() {
            for (name, run) in CONTENDERS {
                group.bench_function(BenchmarkId::new(name, threads), |bencher| {
                    // Threads run for a time, not a count. With a count, an unfair limiter would
                    // let one thread finish early and the rest run without contention.
                    bencher.iter_custom(|calls| {
                        let duration =
                            Duration::from_nanos(calls * 20).max(Duration::from_millis(2));
                        let per_call = run(load, threads, work, duration).nanos_per_call();
                        Duration::from_secs_f64(per_call * calls as f64 / 1e9)
                    });
                });
            }
        }
    }
    criterion.final_summary();
}
