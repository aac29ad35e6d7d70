//! Many tasks trading against an exchange that counts weight and orders in fixed windows.
//!
//! The exchange is a mock on loopback, with windows of seconds so that the run is short.

use std::error::Error;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokenwell::{AllOf, Quota, TokenBucket, Wait};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

type Failure = Box<dyn Error + Send + Sync>;

/// The published limits: a name, a count and its window.
const LIMITS: [(&str, u64, Duration); 2] =
    [("weight", 6000, Duration::from_secs(2)), ("orders", 100, Duration::from_secs(1))];

/// What each kind of request costs in weight and orders, whether it is urgent, and how many tasks
/// send it: new orders, order queries, account queries, order books, and cancels.
const REQUESTS: [([u8; 2], bool, usize); 5] = [
    ([1, 1], false, 40),
    ([4, 0], false, 20),
    ([20, 0], false, 10),
    ([50, 0], false, 10),
    ([1, 0], true, 1),
];

const RUN: Duration = Duration::from_secs(6);

#[tokio::main]
async fn main() -> Result<(), Failure> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    let exchange = Arc::new(Exchange { opened: Instant::now(), books: Mutex::default() });
    tokio::spawn(Arc::clone(&exchange).serve(listener));

    // A small burst leaves most of the limit as steady rate. The window is widened because requests
    // that leave evenly spaced may arrive bunched.
    let quota = |(_, limit, window): (_, u64, Duration)| {
        Quota::at_most(limit, window * 51 / 50, limit / 50)
    };
    let limits =
        Arc::new([TokenBucket::new(quota(LIMITS[0])?), TokenBucket::new(quota(LIMITS[1])?)]);
    let mut tasks = tokio::task::JoinSet::new();
    for (costs, urgent, count) in REQUESTS {
        for _ in 0..count {
            tasks.spawn(trade(
                TcpStream::connect(address).await?,
                Arc::clone(&limits),
                costs,
                urgent,
            ));
        }
    }
    // The tasks end only by failing.
    if let Ok(Some(ended)) = tokio::time::timeout(RUN, tasks.join_next()).await {
        ended??;
    }

    let books = exchange.books.lock().expect("the exchange does not panic");
    println!("{} tasks, {} requests, {} rejected", tasks.len(), books.requests, books.rejected);
    for ((name, limit, window), used) in LIMITS.into_iter().zip(&books.used) {
        let windows = &used[..RUN.div_duration_f64(window) as usize];
        let share = windows.iter().sum::<u64>() as f64 / (limit * windows.len() as u64) as f64;
        println!(
            "{name}: {:.1}% of {limit} per {window:?} used; by window {windows:?}",
            100.0 * share
        );
    }
    if books.rejected > 0 { Err("the exchange rejected requests".into()) } else { Ok(()) }
}

async fn trade(
    mut stream: TcpStream,
    limits: Arc<[TokenBucket; 2]>,
    costs: [u8; 2],
    urgent: bool,
) -> Result<(), Failure> {
    let [weight, orders] = &*limits;
    let wait = if urgent { Wait::forever().urgent() } else { Wait::forever() };
    loop {
        AllOf::new([weight.cost(costs[0].into()), orders.cost(costs[1].into())])
            .acquire_with(wait)
            .await?;
        stream.write_all(&costs).await?;
        match u64::try_from(stream.read_i64().await?) {
            // Follow the exchange's own count, in case something else spends from it too.
            Ok(weight_left) => weight.lower_to(weight_left),
            Err(_) => weight.pause_for(LIMITS[0].2),
        }
        if urgent {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }
}

/// The mock. A request is its two costs, and the reply is the weight left, or -1 for a rejection.
struct Exchange {
    opened: Instant,
    books: Mutex<Books>,
}

#[derive(Default)]
struct Books {
    /// For each limit, what was used in each window.
    used: [Vec<u64>; 2],
    requests: u64,
    rejected: u64,
}

impl Exchange {
    async fn serve(self: Arc<Self>, listener: TcpListener) {
        while let Ok((mut stream, _)) = listener.accept().await {
            let exchange = Arc::clone(&self);
            tokio::spawn(async move {
                let mut costs = [0; 2];
                while stream.read_exact(&mut costs).await.is_ok()
                    && stream.write_i64(exchange.count(costs)).await.is_ok()
                {}
            });
        }
    }

    fn count(&self, costs: [u8; 2]) -> i64 {
        let mut books = self.books.lock().expect("the exchange does not panic");
        let left = [0, 1].map(|index| {
            let ((_, limit, window), used) = (LIMITS[index], &mut books.used[index]);
            let now = self.opened.elapsed().div_duration_f64(window) as usize;
            used.resize(now + 1, 0);
            used[now] += u64::from(costs[index]);
            limit as i64 - used[now] as i64
        });
        let rejected = left.iter().any(|left| *left < 0);
        books.requests += 1;
        books.rejected += u64::from(rejected);
        if rejected { -1 } else { left[0] }
    }
}
