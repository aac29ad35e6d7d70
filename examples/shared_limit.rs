//! Two processes under one limit of 20 a second, with a burst of 10.
//!
//! Start a Redis server, then give its URL:
//!
//! ```text
//! cargo run --example shared_limit --features redis -- redis://127.0.0.1:6379
//! ```

use std::error::Error;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use tokenwell::redis::{self, RedisLimiter};

const QUOTA: &str = "20/s burst 10";
const RUN: Duration = Duration::from_secs(3);

/// Asks for a token every millisecond or so, and counts the grants.
#[tokio::main(flavor = "current_thread")]
async fn work(url: &str) -> Result<u64, Box<dyn Error>> {
    let limiter = RedisLimiter::connect(url, "example", QUOTA.parse()?).await?;
    let (start, mut grants) = (Instant::now(), 0);
    while start.elapsed() < RUN {
        match limiter.try_acquire("shared_limit example", 1).await {
            Ok(_) => grants += 1,
            Err(redis::Error::Denied(_)) => {}
            Err(error) => return Err(error.to_string().into()),
        }
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    Ok(grants)
}

fn main() -> Result<(), Box<dyn Error>> {
    let url = std::env::args().nth(1).ok_or("usage: shared_limit redis://HOST:PORT")?;
    if std::env::args().nth(2).is_some_and(|role| role == "worker") {
        println!("{}", work(&url)?);
        return Ok(());
    }

    let mut worker = Command::new(std::env::current_exe()?);
    worker.args([&url, "worker"]).stdout(Stdio::piped());
    let (start, mut total) = (Instant::now(), 0);
    for child in [worker.spawn()?, worker.spawn()?] {
        let (id, output) = (child.id(), child.wait_with_output()?);
        if !output.status.success() {
            return Err(format!("process {id} failed").into());
        }
        let grants: u64 = String::from_utf8(output.stdout)?.trim().parse()?;
        println!("process {id} was granted {grants}");
        total += grants;
    }
    let (quota, seconds) = (QUOTA.parse::<tokenwell::Quota>()?, start.elapsed().as_secs_f64());
    let bound = (quota.capacity() as f64 + quota.tokens_per_second() * seconds).floor();
    println!("{total} in all over {seconds:.2} s, where {quota} allows {bound}");
    Ok(())
}
