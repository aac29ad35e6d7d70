//! A bucket limiting one caller, and then many threads.

use std::thread;
use std::time::{Duration, Instant};

use tokenwell::{Quota, QuotaError, TokenBucket};

fn main() -> Result<(), QuotaError> {
    one_caller()?;
    many_threads()
}

fn one_caller() -> Result<(), QuotaError> {
    let bucket = TokenBucket::new(Quota::new(10, 2.0)?);
    println!("{}: 15 requests, 100 ms apart", bucket.quota());
    let (start, mut passed) = (Instant::now(), 0);
    for request in 0..15 {
        thread::sleep((request * Duration::from_millis(100)).saturating_sub(start.elapsed()));
        let verdict = match bucket.try_acquire(1) {
            Ok(_) => {
                passed += 1;
                "granted".to_owned()
            }
            Err(denied) => {
                format!("refused, retry in {:.0?}", denied.retry_after().unwrap_or_default())
            }
        };
        println!("  {:2}  balance {:.2}  {verdict}", request + 1, bucket.available());
    }
    println!("{passed} passed, {} refused", 15 - passed);
    Ok(())
}

fn many_threads() -> Result<(), QuotaError> {
    let quota = Quota::new(1000, 100_000.0)?;
    let bucket = TokenBucket::new(quota);
    println!("\n{quota}: 8 threads asking as fast as they can for a second");
    let start = Instant::now();
    let ask = || {
        let (mut asked, mut admitted) = (0u64, 0u64);
        while start.elapsed() < Duration::from_secs(1) {
            asked += 1;
            admitted += u64::from(bucket.try_acquire(1).is_ok());
        }
        (asked, admitted)
    };
    let (asked, admitted) = thread::scope(|scope| {
        let threads: Vec<_> = (0..8).map(|_| scope.spawn(ask)).collect();
        let counts = threads.into_iter().map(|thread| thread.join().expect("`ask` does not panic"));
        counts.fold((0, 0), |total, count| (total.0 + count.0, total.1 + count.1))
    });
    let bound = quota.capacity() as f64 + quota.tokens_per_second() * start.elapsed().as_secs_f64();
    println!("{admitted} of {asked} admitted; the bound, capacity + rate * time, is {bound:.0}");
    Ok(())
}
