//! `KeyedLimiter` beside its peers: known keys, a stream of new ones, memory, and the slowest call.

use std::hash::BuildHasher;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use governor::state::keyed::DashMapStateStore;
use tokenwell::{KeyedLimiter, OwnedKey, Quota};
use tokenwell_benches::buckets::governor_quota;
use tokenwell_benches::{Table, alternate, figure, median, ratio, run_threads, wanted};

#[global_allocator]
static HEAP: cap::Cap<std::alloc::System> = cap::Cap::new(std::alloc::System, usize::MAX);

const ROUND: Duration = Duration::from_millis(60);
const HOUR: Duration = Duration::from_secs(3600);

fn main() {
    let tables: [(_, fn(_)); 3] =
        [("keyed", known), ("keyed-stream", stream), ("keyed-growth", growth)];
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

/// The least that a limiter on papaya could do: one clock read and one CAS, and no clean-up.
struct Papaya<K> {
    map: papaya::HashMap<K, AtomicU64, ahash::RandomState>,
    clock: quanta::Clock,
    interval: u64,
    burst: u64,
}

impl<K: OwnedKey> Keyed<K> for Papaya<K> {
    fn new(capacity: u32, period: Duration) -> Self {
        let (interval, burst) = ((period / capacity).as_nanos() as u64, period.as_nanos() as u64);
        Self { map: papaya::HashMap::default(), clock: quanta::Clock::new(), interval, burst }
    }

    #[inline]
    fn take(&self, key: &K) -> bool {
        let (map, now) = (self.map.pin(), self.clock.delta_as_nanos(0, self.clock.raw()));
        let word =
            map.get(key).unwrap_or_else(|| map.get_or_insert(key.clone(), AtomicU64::new(0)));
        let next = |at: u64| Some(at.max(now) + self.interval).filter(|at| *at <= now + self.burst);
        word.fetch_update(Relaxed, Relaxed, next).is_ok()
    }
}

/// A key in the form that rate-net checks fastest.
trait RateNetKey: OwnedKey {
    fn check(&self, limiter: &rate_net::RateLimiter) -> rate_net::Decision;
}

impl RateNetKey for u64 {
    fn check(&self, limiter: &rate_net::RateLimiter) -> rate_net::Decision {
        limiter.check(*self)
    }
}

impl RateNetKey for IpAddr {
    fn check(&self, limiter: &rate_net::RateLimiter) -> rate_net::Decision {
        limiter.check(*self)
    }
}

impl RateNetKey for String {
    fn check(&self, limiter: &rate_net::RateLimiter) -> rate_net::Decision {
        limiter.check_bytes(self)
    }
}

impl<K: RateNetKey> Keyed<K> for rate_net::RateLimiter {
    fn new(capacity: u32, period: Duration) -> Self {
        Self::builder()
            .quota(capacity, period)
            .eviction(rate_net::Eviction::capacity(1 << 24))
            .build()
    }

    #[inline]
    fn take(&self, key: &K) -> bool {
        key.check(self).is_allow()
    }
}

/// A limiter that knows `keys`, as a timer of granted calls on those in `order`.
fn timer<'a, K: OwnedKey, L: Keyed<K> + 'a>(
    keys: &[K],
    order: &'a [K],
    threads: usize,
) -> impl FnMut() -> f64 + 'a {
    // Too large to run out, and too slow for any key to fill up and be dropped.
    let limiter = L::new(10_000_000, 9 * 365 * 24 * HOUR);
    keys.iter().for_each(|key| assert!(limiter.take(key)));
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

fn known_rows<K: RateNetKey>(
    table: &mut Table,
    kind: &str,
    count: u64,
    skewed: bool,
    key: fn(u64) -> K,
) {
    let mut rng = fastrand::Rng::with_seed(count);
    let keys: Vec<_> = (0..count).map(key).collect();
    let mut pick =
        || if skewed { (count as f64).powf(rng.f64()) as u64 - 1 } else { rng.u64(..count) };
    let order: Vec<_> = (0..1 << 21).map(|_| key(pick())).collect();
    for threads in [1, 2] {
        let nanos = alternate(
            7,
            [
                &mut timer::<K, KeyedLimiter<K>>(&keys, &order, threads),
                &mut timer::<K, Governor<K>>(&keys, &order, threads),
                &mut timer::<K, Governor<K, ahash::RandomState>>(&keys, &order, threads),
                &mut timer::<K, Papaya<K>>(&keys, &order, threads),
                &mut timer::<K, rate_net::RateLimiter>(&keys, &order, threads),
            ],
        );
        let case = [kind.into(), count.to_string(), threads.to_string()];
        table.row(&[&case[..], &nanos.map(figure), &[ratio(nanos[1], nanos[0])]].concat());
    }
}

fn known(name: &'static str) {
    fn scatter(index: u64) -> u64 {
        index.wrapping_mul(0x9e37_79b9_7f4a_7c15)
    }
    let address = |index| match index % 4 {
        0 => IpAddr::V6(Ipv6Addr::from_bits(u128::from(scatter(index)) << 64)),
        _ => IpAddr::V4(Ipv4Addr::from_bits(scatter(index) as u32)),
    };
    let limiters = ["tokenwell", "governor", "governor, ahash", "papaya, ahash", "rate-net"];
    let mut table = Table::new(
        name,
        &[&["Key", "Keys", "Threads"], &limiters[..], &["Gain on governor"]].concat(),
    );
    for count in [1000, 1_000_000] {
        known_rows(&mut table, "`u64`", count, false, scatter);
        known_rows(&mut table, "`IpAddr`", count, false, address);
        known_rows(&mut table, "20-byte string", count, false, |index| {
            format!("key-{:016x}", scatter(index))
        });
    }
    known_rows(&mut table, "`u64`, Zipf", 100_000, true, scatter);
    known_rows(&mut table, "200-byte string", 10_000, false, |index| {
        format!("{:0200}", scatter(index))
    });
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
