//! `RedisLimiter` beside throttle-kit and a one-script-per-call GCRA, on one single-node server.
//!
//! The server has one core and the client, a single-threaded runtime, has another. The table
//! `redis_unpinned` leaves both to the scheduler, with a worker thread for each core.

#[path = "../tests/redis/server.rs"]
mod server;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use redis::aio::MultiplexedConnection;
use redis::io::tcp::TcpSettings;
use redis::{IntoConnectionInfo, Script};
use server::Server;
use throttle_kit::{RateLimitBackend, RedisBackend};
use tokenwell::Quota;
use tokenwell::redis::{AllOf, BlockingLimiter, Error, RedisLimiter, RedisStore};
use tokenwell_benches::{Table, alternate, figure, median, pin_to_core, ratio, wanted};
use tokio::runtime::{Builder, Runtime};

const ROUNDS: usize = 5;
const ROUND: Duration = Duration::from_millis(100);
const TIMEOUT: Duration = Duration::from_secs(10);

/// The least that a limiter on the server's clock can do with one script for each decision.
const GCRA: &str = "
local time = redis.call('TIME')
local now = time[1] * 1e6 + time[2]
local due = math.max(tonumber(redis.call('GET', KEYS[1])) or now, now) + ARGV[1]
local wait = due - now - ARGV[2]
if wait > 0 then return wait end
redis.call('SET', KEYS[1], string.format('%d', due), 'PX', string.format('%d', (due - now) / 1000 + 1))
return 0";

#[derive(Clone, Copy)]
struct Case {
    name: &'static str,
    tasks: u64,
    keys: usize,
    key_bytes: usize,
    /// Keys are drawn with a chance that falls as 1 / rank, in place of evenly.
    skewed: bool,
    capacity: u32,
    per_token: Duration,
    /// Every call is refused, in place of none.
    empty: bool,
}

const HOT: Case = Case {
    name: "256 tasks, one hot key, granted",
    tasks: 256,
    keys: 1,
    key_bytes: 12,
    skewed: false,
    capacity: 4_000_000,
    per_token: Duration::from_millis(1),
    empty: false,
};
const SPREAD: Case = Case { name: "256 tasks, 10,000 keys", keys: 10_000, ..HOT };
const FLOOD: Case = Case {
    name: "Flood on an empty key",
    capacity: 1,
    per_token: Duration::from_secs(3600),
    empty: true,
    ..HOT
};
const LONE: Case = Case { name: "One caller", tasks: 1, ..HOT };

const UNTUNED: [Case; 8] = [
    Case { name: "4 tasks, 10,000 keys", tasks: 4, ..SPREAD },
    Case { name: "32 tasks, 10,000 keys", tasks: 32, ..SPREAD },
    Case { name: "2,560 tasks, 10,000 keys", tasks: 2560, ..SPREAD },
    Case { name: "256 tasks, 1,000,000 keys, nearly all new", keys: 1_000_000, ..SPREAD },
    Case { name: "256 tasks, 10,000 skewed keys", skewed: true, ..SPREAD },
    Case { name: "256 tasks, 10,000 keys of 500 bytes", key_bytes: 500, ..SPREAD },
    Case {
        name: "256 tasks, 10,000 keys, a token a minute",
        per_token: Duration::from_secs(60),
        ..SPREAD
    },
    Case { name: "Flood on 1,000 empty keys", keys: 1000, ..FLOOD },
];

impl Case {
    fn quota(self) -> Quota {
        Quota::per(1, self.per_token).unwrap().with_capacity(self.capacity.into()).unwrap()
    }

    fn keys(self) -> Arc<[String]> {
        (0..self.keys).map(|index| format!("{index:0width$}", width = self.key_bytes)).collect()
    }

    fn pick(self, rng: &mut fastrand::Rng) -> usize {
        match self.skewed {
            true => (self.keys as f64).powf(rng.f64()) as usize - 1,
            false => rng.usize(..self.keys),
        }
    }
}

/// A limiter under test.
trait Contender: Send + Sync + 'static {
    /// Asks for one token.
    fn take(&self, key: &str) -> impl Future<Output = bool> + Send;
}

fn is_granted<T>(result: Result<T, Error>) -> bool {
    match result {
        Ok(_) => true,
        Err(Error::Denied(_)) => false,
        Err(error) => panic!("{error}"),
    }
}

impl Contender for RedisLimiter {
    async fn take(&self, key: &str) -> bool {
        is_granted(self.try_acquire(key, 1).await)
    }
}

struct Gcra(MultiplexedConnection, Script, Case);

impl Contender for Gcra {
    async fn take(&self, key: &str) -> bool {
        let Self(connection, script, case) = self;
        let interval = case.per_token.as_micros() as u64;
        let mut call = script.key(key);
        call.arg(interval).arg(interval * u64::from(case.capacity));
        call.invoke_async::<u64>(&mut connection.clone()).await.unwrap() == 0
    }
}

struct ThrottleKit(RedisBackend, throttle_kit::Quota);

impl Contender for ThrottleKit {
    async fn take(&self, key: &str) -> bool {
        self.0.check(key, &self.1).await.allowed
    }
}

/// Another way to ask a `RedisLimiter` and a second limit on the same key.
struct Verb(&'static str, RedisLimiter, RedisLimiter);

const VERBS: [&str; 7] = [
    "try_acquire",
    "try_acquire, the quota passed with the call",
    "check",
    "try_acquire, then refund",
    "try_acquire, then settle",
    "acquire with tokens at hand",
    "AllOf two limits",
];

impl Contender for Verb {
    async fn take(&self, key: &str) -> bool {
        let Self(verb, limiter, other) = self;
        let bucket = limiter.bucket(key);
        let granted = is_granted(match VERBS.iter().position(|name| name == verb).unwrap() {
            1 => limiter.bucket_with(key, other.quota()).try_acquire(1).await,
            2 => bucket.check(1).await,
            5 => bucket.acquire(1).await,
            6 => AllOf::new([bucket.cost(1), other.bucket(key).cost(1)]).try_acquire().await,
            _ => bucket.try_acquire(1).await,
        });
        if verb.ends_with("refund") {
            bucket.refund(1).await.unwrap();
        } else if verb.ends_with("settle") {
            bucket.settle(1, 2);
        }
        granted
    }
}

struct Bench {
    server: Server,
    runtime: Runtime,
}

impl Bench {
    fn limiter(&self, name: &str, case: Case) -> RedisLimiter {
        let store = RedisStore::builder(&self.server.url()).timeout(TIMEOUT).connect();
        self.runtime.block_on(store).unwrap().limiter(name, case.quota()).unwrap()
    }

    /// Decisions a second of tokenwell, the GCRA script and throttle-kit.
    fn compare(&self, case: Case) -> [f64; 3] {
        let (url, keys) = (self.server.url(), case.keys());
        let ours = Arc::new(self.limiter("bench", case));
        let (gcra, kit) = self.runtime.block_on(async {
            let no_delay = TcpSettings::default().set_nodelay(true);
            let info = url.as_str().into_connection_info().unwrap().set_tcp_settings(no_delay);
            let config = redis::AsyncConnectionConfig::new().set_response_timeout(Some(TIMEOUT));
            let client = redis::Client::open(info).unwrap();
            let connection = client.get_multiplexed_async_connection_with_config(&config).await;
            let gcra = Gcra(connection.unwrap(), Script::new(GCRA), case);
            let quota = throttle_kit::Quota::from_parts(case.per_token, case.capacity);
            (
                Arc::new(gcra),
                Arc::new(ThrottleKit(RedisBackend::connect(&url).await.unwrap(), quota)),
            )
        });
        alternate(
            ROUNDS,
            [
                &mut || self.rate(&ours, case, &keys),
                &mut || self.rate(&gcra, case, &keys),
                &mut || self.rate(&kit, case, &keys),
            ],
        )
    }

    /// Decisions a second over one round, on a database that starts with no keys.
    fn rate(&self, contender: &Arc<impl Contender>, case: Case, keys: &Arc<[String]>) -> f64 {
        self.server.run("FLUSHALL");
        self.runtime.block_on(async {
            // Every key is in use before the stopwatch starts, except where they are to be new.
            if case.keys <= SPREAD.keys {
                let warm = |task: usize| {
                    let (contender, keys) = (contender.clone(), keys.clone());
                    tokio::spawn(async move {
                        for key in keys.iter().skip(task).step_by(256) {
                            contender.take(key).await;
                        }
                    })
                };
                for task in (0..256).map(warm).collect::<Vec<_>>() {
                    task.await.unwrap();
                }
            }
            // Relaxed: the flag guards no other memory.
            let (stop, start) = (Arc::new(AtomicBool::new(false)), Instant::now());
            let caller = |task| {
                let (contender, keys, stop) = (contender.clone(), keys.clone(), stop.clone());
                tokio::spawn(async move {
                    let (mut rng, mut calls) = (fastrand::Rng::with_seed(task), 0u64);
                    while !stop.load(Relaxed) {
                        let granted = contender.take(&keys[case.pick(&mut rng)]).await;
                        assert_eq!(granted, !case.empty, "{}", case.name);
                        calls += 1;
                    }
                    calls
                })
            };
            let callers: Vec<_> = (0..case.tasks).map(caller).collect();
            tokio::time::sleep(ROUND).await;
            stop.store(true, Relaxed);
            let mut calls = 0;
            for caller in callers {
                calls += caller.await.unwrap();
            }
            calls as f64 / start.elapsed().as_secs_f64()
        })
    }

    fn table(&self, name: &'static str, cases: &[Case]) {
        if !wanted(name) {
            return;
        }
        let headings = [
            "Thousand decisions a second",
            "tokenwell",
            "GCRA script",
            "throttle-kit",
            "Against the best peer",
        ];
        let mut table = Table::new(name, &headings);
        for &case in cases {
            let rates @ [ours, gcra, kit] = self.compare(case);
            let cell = |rate: f64| match case.tasks {
                1 => format!("{} ({} µs a call)", figure(rate / 1e3), figure(1e6 / rate)),
                _ => figure(rate / 1e3),
            };
            let [a, b, c] = rates.map(cell);
            table.row(&[case.name.into(), a, b, c, ratio(ours, gcra.max(kit))]);
        }
        table.save();
    }

    fn verbs(&self) {
        let headings =
            ["Interface", "One caller, µs", "256 tasks on 10,000 keys, thousand a second"];
        let mut table = Table::new("redis_verbs", &headings);
        let limiter = self.limiter("bench", HOT);
        let other = limiter.store().limiter("other", HOT.quota()).unwrap();
        for name in VERBS {
            let verb = Arc::new(Verb(name, limiter.clone(), other.clone()));
            let [lone, spread] = [LONE, SPREAD]
                .map(|case| median((0..3).map(|_| self.rate(&verb, case, &case.keys()))));
            table.row(&[name.into(), figure(1e6 / lone), figure(spread / 1e3)]);
        }
        let url = self.server.url();
        let blocking = BlockingLimiter::connect(&url, "test", HOT.quota()).unwrap();
        let micros = median_micros(2000, || assert!(is_granted(blocking.try_acquire("key", 1))));
        table.row(&["BlockingLimiter::try_acquire", &figure(micros), ""]);
        let micros = median_micros(50, || {
            let limiter =
                self.runtime.block_on(RedisLimiter::connect(&url, "test", HOT.quota())).unwrap();
            self.runtime.block_on(limiter.try_acquire("key", 1)).unwrap();
        });
        table.row(&["connect and the first call", &figure(micros), ""]);
        table.save();
    }
}

fn median_micros(calls: usize, call: impl Fn()) -> f64 {
    median((0..calls).map(|_| {
        let start = Instant::now();
        call();
        start.elapsed().as_secs_f64() * 1e6
    }))
}

fn main() {
    let runtime = Builder::new_multi_thread().enable_all().build().unwrap();
    Bench { server: Server::start(), runtime }.table("redis_unpinned", &[HOT, SPREAD, FLOOD, LONE]);

    // The server inherits the core of the thread that starts it.
    let start_server = || {
        pin_to_core(1);
        Server::start()
    };
    let server = std::thread::spawn(start_server).join().unwrap();
    pin_to_core(0);
    let bench =
        Bench { server, runtime: Builder::new_current_thread().enable_all().build().unwrap() };
    bench.table("redis", &[HOT, SPREAD, FLOOD, LONE]);
    bench.table("redis_untuned", &UNTUNED);
    if wanted("redis_verbs") {
        bench.verbs();
    }
}
