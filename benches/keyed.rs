//! `KeyedLimiter` beside governor: known keys, batches, a stream of new ones, memory, and the slowest call.

use std::hash::BuildHasher;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use compact_str::CompactString;
use governor::state::keyed::DashMapStateStore;
use tokenwell::{Key, KeyHasher, KeyedLimiter, OwnedKey, Quota};
use tokenwell_benches::buckets::governor_quota;
use tokenwell_benches::{Table, alternate, figure, median, ratio, run_threads, wanted};
use uuid::Uuid;

#[global_allocator]
static HEAP: cap::Cap<std::alloc::System> = cap::Cap::new(std::alloc::System, usize::MAX);

const ROUND: Duration = Duration::from_millis(60);
const HOUR: Duration = Duration::from_secs(3600);

fn main() {
    let tables: [(_, fn(_)); 4] = [
        ("keyed", known),
        ("keyed-batch", batch),
        ("keyed-stream", stream),
        ("keyed-growth", growth),
    ];
    tables.into_iter().filter(|(name, _)| wanted(name)).for_each(|(name, table)| table(name));
}

trait Keyed<K>: Sync {
    /// A limiter whose keys refill `capacity` in `period`.
    fn new(capacity: u32, period: Duration) -> Self;
    fn take(&self, key: &K) -> bool;
    /// Whatever the user has to call to drop old keys.
    fn sweep(&self) {}
}

impl<K: OwnedKey> Keyed<K> for KeyedLimiter<K> {
    fn new(capacity: u32, period: Duration) -> Self {
        Self::new(Quota::per(capacity.into(), period).unwrap())
    }

    #[inline]
    fn take(&self, key: &K) -> bool {
        self.try_acquire(key, 1).is_ok()
    }
}

type Governor<K, S = std::hash::RandomState> =
    governor::RateLimiter<K, DashMapStateStore<K, S>, governor::clock::DefaultClock>;

impl<K: OwnedKey, S: BuildHasher + Clone + Default + Send + Sync> Keyed<K> for Governor<K, S> {
    fn new(capacity: u32, period: Duration) -> Self {
        Self::dashmap_with_hasher(governor_quota(capacity, period), S::default())
    }

    #[inline]
    fn take(&self, key: &K) -> bool {
        self.check_key(key).is_ok()
    }

    fn sweep(&self) {
        self.retain_recent();
    }
}

fn knowing<K, L: Keyed<K>>(keys: &[K]) -> L {
    // Too large to run out, and too slow for any key to fill up and be dropped.
    let limiter = L::new(10_000_000, 9 * 365 * 24 * HOUR);
    keys.iter().for_each(|key| assert!(limiter.take(key)));
    limiter
}

/// A limiter that knows `keys`, as a timer of granted calls on those in `order`.
fn timer<'a, K: OwnedKey, L: Keyed<K> + 'a>(
    keys: &[K],
    order: &'a [K],
    threads: usize,
) -> impl FnMut() -> f64 + 'a {
    let limiter = knowing::<K, L>(keys);
    move || {
        let limiter = &limiter;
        let sample = run_threads(threads, ROUND, |thread| {
            let mut keys = order.iter().cycle().skip(thread * order.len() / threads);
            move || limiter.take(keys.next().unwrap())
        });
        assert_eq!(sample.grants, sample.total_calls());
        sample.nanos_per_call()
    }
}

/// `count` keys, and two million picks from them.
fn keys_and_order<K>(count: u64, skewed: bool, key: fn(u64) -> K) -> (Vec<K>, Vec<K>) {
    let mut rng = fastrand::Rng::with_seed(count);
    let mut pick =
        || if skewed { (count as f64).powf(rng.f64()) as u64 - 1 } else { rng.u64(..count) };
    ((0..count).map(key).collect(), (0..1 << 21).map(|_| key(pick())).collect())
}

fn known_row<K: OwnedKey>(table: &mut Table, kind: &str, count: u64, key: fn(u64) -> K) {
    let (keys, order) = keys_and_order(count, kind.ends_with("Zipf"), key);
    let mut row = vec![kind.into(), count.to_string()];
    for threads in [1, 2] {
        let [ours, default, same_hasher] = alternate(
            7,
            [
                &mut timer::<K, KeyedLimiter<K>>(&keys, &order, threads),
                &mut timer::<K, Governor<K>>(&keys, &order, threads),
                &mut timer::<K, Governor<K, KeyHasher>>(&keys, &order, threads),
            ],
        );
        row.extend([figure(ours), ratio(default, ours), ratio(same_hasher, ours)]);
    }
    table.row(&row);
}

fn scatter(index: u64) -> u64 {
    index.wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

fn address(index: u64) -> IpAddr {
    match index % 4 {
        0 => IpAddr::V6(Ipv6Addr::from_bits(u128::from(scatter(index)) << 64)),
        _ => IpAddr::V4(Ipv4Addr::from_bits(scatter(index) as u32)),
    }
}

fn text<T: From<String>>(index: u64) -> T {
    format!("user_{:017x}", scatter(index)).into()
}

fn known(name: &'static str) {
    let gains = ["Gain on governor", "With our hasher"];
    let headings =
        [&["Key", "Keys", "1 thread, ns"][..], &gains, &["2 threads, ns"], &gains].concat();
    let table = &mut Table::new(name, &headings);
    for count in [1000, 1_000_000] {
        known_row(table, "`u64`", count, scatter);
        known_row(table, "`IpAddr`", count, address);
        known_row(table, "22-byte `String`", count, text::<String>);
        known_row(table, "22-byte `CompactString`", count, text::<CompactString>);
    }
    known_row(table, "22-byte `Arc<str>`", 1000, text::<Arc<str>>);
    known_row(table, "`(u32, u16)`", 1000, |index| (scatter(index) as u32, index as u16));
    known_row(table, "`Uuid`", 1000, |index| Uuid::from_u64_pair(scatter(index), scatter(!index)));
    known_row(table, "`Key`, an address", 1000, |index| Key::ip(address(index)));
    known_row(table, "`Key`, 22 bytes", 1000, |index| Key::text(&text::<String>(index)).unwrap());
    known_row(table, "`u64`, Zipf", 100_000, scatter);
    known_row(table, "200-byte `String`", 10_000, |index| format!("{:0200}", scatter(index)));
    table.save();
}

fn batch_row<K: OwnedKey>(table: &mut Table, kind: &str, count: u64, key: fn(u64) -> K) {
    let (keys, order) = keys_and_order(count, false, key);
    let limiter = &knowing::<K, KeyedLimiter<K>>(&keys);
    let batches = |size: usize| {
        let mut batches = order.chunks_exact(size).cycle();
        move || {
            let (start, mut requests, mut grants) = (Instant::now(), 0, 0);
            while start.elapsed() < ROUND {
                for batch in batches.by_ref().take(64) {
                    let costs = batch.iter().map(|key| (key, 1));
                    limiter
                        .try_acquire_each(costs, |verdict| grants += usize::from(verdict.is_ok()));
                    requests += size;
                }
            }
            assert_eq!(grants, requests);
            start.elapsed().as_nanos() as f64 / requests as f64
        }
    };
    let [few, small, large, default, same_hasher] = alternate(
        7,
        [
            &mut batches(4),
            &mut batches(32),
            &mut batches(64),
            &mut timer::<K, Governor<K>>(&keys, &order, 1),
            &mut timer::<K, Governor<K, KeyHasher>>(&keys, &order, 1),
        ],
    );
    let slower = small.max(large);
    let figures = [
        figure(few),
        figure(small),
        figure(large),
        ratio(default, slower),
        ratio(same_hasher, slower),
    ];
    table.row(&[&[kind.into(), count.to_string()][..], &figures].concat());
}

fn batch(name: &'static str) {
    let headings =
        ["Key", "Keys", "In fours", "In 32s", "In 64s", "Gain on governor", "With our hasher"];
    let table = &mut Table::new(name, &headings);
    for count in [3000, 700_000, 3_000_000] {
        batch_row(table, "`u64`", count, scatter);
        batch_row(table, "`IpAddr`", count, address);
        batch_row(table, "22-byte `String`", count, text::<String>);
    }
    table.save();
}

/// Nanoseconds a call, and the most MB held in each half of the run.
fn stream_run<L: Keyed<u64>>(calls: u64) -> [f64; 3] {
    let (before, mut peaks) = (HEAP.allocated(), [0, 0]);
    let (limiter, start) = (L::new(10, Duration::from_millis(100)), Instant::now());
    for key in 0..calls {
        assert!(limiter.take(&key));
        if key % (1 << 16) == 0 {
            let peak = &mut peaks[usize::from(key >= calls / 2)];
            *peak = HEAP.allocated().saturating_sub(before).max(*peak);
        }
        if key % (1 << 20) == 0 {
            limiter.sweep();
        }
    }
    [start.elapsed().as_nanos() as f64 / calls as f64, peaks[0] as f64 / 1e6, peaks[1] as f64 / 1e6]
}

/// Runs ours and governor's in turn, and adds a row of medians for each of their figures.
fn compare<const N: usize>(
    table: &mut Table,
    labels: [String; N],
    runs: [&dyn Fn() -> [f64; N]; 2],
) {
    let rounds: Vec<_> = (0..3).map(|_| runs.map(|run| run())).collect();
    for (index, label) in labels.into_iter().enumerate() {
        let [ours, theirs] = [0, 1].map(|who| median(rounds.iter().map(|round| round[who][index])));
        table.row(&[label, figure(ours), figure(theirs), ratio(theirs, ours)]);
    }
}

fn stream(name: &'static str) {
    let mut table = Table::new(name, &["100 million new keys", "tokenwell", "governor", "Gain"]);
    let calls = 100_000_000;
    let labels =
        ["ns a call", "Most MB held, first half", "Most MB held, second half"].map(String::from);
    compare(
        &mut table,
        labels,
        [&|| stream_run::<KeyedLimiter<u64>>(calls), &|| stream_run::<Governor<u64>>(calls)],
    );
    table.save();
}

/// The fewest and most bytes a key from 1 to 10 million keys, and the slowest call in µs.
fn growth_run<L: Keyed<u64>>() -> [f64; 3] {
    let (before, clock) = (HEAP.allocated(), quanta::Clock::new());
    let (limiter, mut least, mut most, mut slowest) = (L::new(10, HOUR), f64::MAX, 0f64, 0);
    for key in 1..=10_000_000 {
        let start = clock.raw();
        assert!(limiter.take(&key));
        slowest = slowest.max(clock.raw() - start);
        if key >= 1_000_000 && key % 10_000 == 0 {
            let bytes = HEAP.allocated().saturating_sub(before) as f64 / key as f64;
            (least, most) = (least.min(bytes), most.max(bytes));
        }
    }
    [least, most, clock.delta_as_nanos(0, slowest) as f64 / 1e3]
}

fn growth(name: &'static str) {
    let mut table =
        Table::new(name, &["From 1 to 10 million `u64` keys", "tokenwell", "governor", "Gain"]);
    let labels = ["Fewest bytes a key", "Most bytes a key", "Slowest call, µs"].map(String::from);
    compare(&mut table, labels, [&growth_run::<KeyedLimiter<u64>>, &growth_run::<Governor<u64>>]);
    table.save();
}
