//! Ratios between single buckets from alternating rounds, and their latency and fairness.

use std::hint::black_box;
use std::sync::Barrier;
use std::time::Duration;

use tokenwell::{BareBucket, Clock, DefaultClock, Quota, ShardedBucket, TokenBucket};
use tokenwell_benches::buckets::{Bucket, CONTENDERS, Governor, Load, Run, StdMutex, work_alone};
use tokenwell_benches::{
    Table, alternate, figure, median, pin_to_core, ratio, run_threads, wanted,
};

const ROUNDS: usize = 9;
const ROUND: Duration = Duration::from_millis(25);

fn main() {
    let tables: [(_, fn(_)); 4] =
        [("floor", floor), ("bucket", throughput), ("latency", latency), ("sharded", sharded)];
    tables.into_iter().filter(|(name, _)| wanted(name)).for_each(|(name, table)| table(name));
}

fn timer(run: Run, load: Load, threads: usize, work: bool) -> impl FnMut() -> f64 {
    move || run(load, threads, work, ROUND).nanos_per_call()
}

fn floor(name: &'static str) {
    let clock = quanta::Clock::new();
    let bucket = TokenBucket::under(Load::Granted);
    let keep = || black_box(bucket.try_acquire(black_box(1))).is_ok();
    let (word, quota) = (
        black_box(Box::new(BareBucket::new())),
        black_box(Quota::per_second(1_000_000_000).unwrap()),
    );
    let passed_in = |_| {
        let (word, mut now) = (&*word, black_box(DefaultClock::new().now_nanos()));
        move || {
            now += 1;
            word.try_acquire(1, &quota, now).is_ok()
        }
    };
    let [counter, granted, refused, kept, bare, governor] = alternate(
        3 * ROUNDS,
        [
            &mut || run_threads(1, ROUND, |_| || black_box(clock.raw()) > 0).nanos_per_call(),
            &mut timer(TokenBucket::run, Load::Granted, 1, false),
            &mut timer(TokenBucket::run, Load::Refused, 1, false),
            &mut || run_threads(1, ROUND, |_| keep).nanos_per_call(),
            &mut || {
                let sample = run_threads(1, ROUND, passed_in);
                assert_eq!(sample.grants, sample.total_calls());
                sample.nanos_per_call()
            },
            &mut timer(Governor::run, Load::Granted, 1, false),
        ],
    );
    let mut table =
        Table::new(name, &["One thread", "ns", "Against the counter", "Gain on governor's grant"]);
    for (case, nanos) in [
        ("A bare counter read", counter),
        ("Granted", granted),
        ("Refused", refused),
        ("Granted, any cost, whole verdict kept", kept),
        ("`BareBucket`, granted, the time passed in", bare),
    ] {
        table.row(&[case.into(), figure(nanos), ratio(nanos, counter), ratio(governor, nanos)]);
    }
    table.save();
}

fn throughput(name: &'static str) {
    let names = CONTENDERS.map(|(name, _)| name);
    let gains = ["Gain on governor", "On best peer"];
    let mut table = Table::new(name, &[&["Load", "Work", "Threads"], &names[..], &gains].concat());
    for (work, load) in
        [false, true].into_iter().flat_map(|work| Load::ALL.map(|load| (work, load)))
    {
        for threads in
            [1, 2, 8].into_iter().filter(|threads| *threads < 8 || load == Load::Granted && !work)
        {
            let mut timers = CONTENDERS.map(|(_, run)| timer(run, load, threads, work));
            let nanos = alternate(ROUNDS, timers.each_mut().map(|timer| timer as _));
            let best = nanos[1..].iter().copied().fold(f64::MAX, f64::min);
            let case = [
                format!("{load:?}"),
                if work { "100 ns" } else { "none" }.into(),
                threads.to_string(),
            ];
            let gains = [nanos[1], best].map(|peer| ratio(peer, nanos[0]));
            table.row(&[&case[..], &nanos.map(figure), &gains].concat());
        }
    }
    table.save();
}

const PERCENTILES: [f64; 5] = [50.0, 90.0, 99.0, 99.9, 99.99];

/// Each granted call's time at [`PERCENTILES`], one counter read included.
fn percentiles<B: Bucket>(threads: usize) -> [f64; 5] {
    let (bucket, clock, barrier) =
        (B::under(Load::Granted), quanta::Clock::new(), Barrier::new(threads));
    let time_calls = |index| {
        pin_to_core(index);
        let mut times = vec![1; 4_000_000];
        times.clear();
        barrier.wait();
        let (start, mut before) = (clock.raw(), clock.raw());
        while clock.delta(start, before) < ROUND && times.len() < times.capacity() {
            assert!(bucket.take());
            let after = clock.raw();
            times.push(after - std::mem::replace(&mut before, after));
        }
        times
    };
    let mut times: Vec<_> = std::thread::scope(|scope| {
        let handles: Vec<_> =
            (0..threads).map(|index| scope.spawn(move || time_calls(index))).collect();
        handles.into_iter().flat_map(|handle| handle.join().unwrap()).collect()
    });
    times.sort_unstable();
    PERCENTILES
        .map(|p| clock.delta_as_nanos(0, times[(times.len() as f64 * p / 100.0) as usize]) as f64)
}

fn latency(name: &'static str) {
    fn round<B: Bucket>(threads: usize) -> (&'static str, [f64; 5], f64) {
        let sample = B::run(Load::Granted, threads, false, ROUND);
        let share = *sample.calls.iter().min().unwrap() as f64 / sample.total_calls() as f64;
        (B::NAME, percentiles::<B>(threads), 100.0 * share)
    }
    let headings = ["Threads", "Limiter", "p50", "p90", "p99", "p99.9", "p99.99", "Smallest share"];
    let mut table = Table::new(name, &headings);
    for threads in [2, 8] {
        let contenders = [round::<TokenBucket>, round::<Governor>, round::<StdMutex>];
        let rounds: Vec<_> = (0..ROUNDS).map(|_| contenders.map(|round| round(threads))).collect();
        for index in 0..contenders.len() {
            let mut row = vec![threads.to_string(), rounds[0][index].0.into()];
            row.extend(
                (0..5).map(|p| format!("{:.0}", median(rounds.iter().map(|r| r[index].1[p])))),
            );
            row.push(format!("{:.0}%", median(rounds.iter().map(|round| round[index].2))));
            table.row(&row);
        }
    }
    table.save();
}

fn sharded(name: &'static str) {
    let headings = [
        "Load",
        "Threads",
        "ShardedBucket",
        "TokenBucket",
        "governor",
        "Gain on TokenBucket",
        "On governor",
    ];
    let mut table = Table::new(name, &headings);
    for load in Load::ALL {
        for threads in
            [1, 2, 8, 200].into_iter().filter(|threads| *threads < 8 || load == Load::Granted)
        {
            let runs = [ShardedBucket::run, TokenBucket::run, Governor::run];
            let mut timers = runs.map(|run| timer(run, load, threads, false));
            let nanos = alternate(ROUNDS, timers.each_mut().map(|timer| timer as _));
            let gains = [nanos[1], nanos[2]].map(|other| ratio(other, nanos[0]));
            table.row(
                &[&[format!("{load:?}"), threads.to_string()][..], &nanos.map(figure), &gains]
                    .concat(),
            );
        }
    }
    let mut timers = [ShardedBucket::run, TokenBucket::run, Governor::run]
        .map(|run| timer(run, Load::Granted, 2, true));
    let [ours, plain, governor] = timers.each_mut();
    let [alone, with_calls @ ..] = alternate(
        3 * ROUNDS,
        [&mut || work_alone(2, ROUND).nanos_per_call(), ours, plain, governor],
    );
    // Less than the rounds can tell apart counts as that much.
    let added = with_calls.map(|nanos| (nanos - alone).max(0.5));
    let gains = [added[1], added[2]].map(|other| ratio(other, added[0]));
    table.row(
        &[
            &["Granted, time added to 100 ns of work".into(), "2".into()][..],
            &added.map(figure),
            &gains,
        ]
        .concat(),
    );
    table.save();
}
