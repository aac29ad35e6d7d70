//! [`BlockingLimiter`], for programs with no async runtime.

use std::sync::Arc;

use tokio::runtime::{Builder, Handle, Runtime};

use super::error::Error;
use super::limiter::RedisLimiter;
use crate::quota::Quota;
use crate::verdict::Granted;

/// A [`RedisLimiter`] with a runtime of its own, on one thread. Clones share both, and calls from
/// many threads are merged.
///
/// Dropping the last clone waits for any [settlement](super::RedisBucket::settle) on its way.
///
/// # Panics
/// Every call that blocks panics inside an async runtime, where `RedisLimiter` is the one to use.
///
/// ```no_run
/// use tokenwell::redis::BlockingLimiter;
///
/// let limiter = BlockingLimiter::connect("redis://127.0.0.1", "api", "10/s".parse()?)?;
/// limiter.try_acquire("alice", 10)?;
/// limiter.acquire("alice", 1)?;
/// limiter.run(async |limiter| limiter.bucket("alice").refund(1).await)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct BlockingLimiter(Arc<OwnRuntime>);

#[derive(Debug)]
struct OwnRuntime {
    limiter: RedisLimiter,
    handle: Handle,
    /// `None` only while it is dropped.
    runtime: Option<Runtime>,
}

impl BlockingLimiter {
    /// [`RedisLimiter::connect`], blocking.
    ///
    /// # Errors
    /// As there, or if no thread can be started.
    pub fn connect(url: &str, name: &str, quota: Quota) -> Result<Self, Error> {
        Self::new(RedisLimiter::connect(url, name, quota))
    }

    /// The limiter that `setup` makes, for settings other than the defaults.
    ///
    /// # Errors
    /// If `setup` fails, or no thread can be started.
    ///
    /// ```no_run
    /// # use tokenwell::redis::{BlockingLimiter, RedisStore};
    /// let quota = "5/min".parse()?;
    /// let login = BlockingLimiter::new(async {
    ///     RedisStore::builder("redis://127.0.0.1").connect().await?.limiter("login", quota)
    /// })?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn new(setup: impl Future<Output = Result<RedisLimiter, Error>>) -> Result<Self, Error> {
        let runtime = Builder::new_multi_thread()
            .worker_threads(1)
            .thread_name("tokenwell-redis")
            .enable_all()
            .build()
            .map_err(|error| Error::Invalid(format!("cannot start a runtime: {error}")))?;
        let (limiter, handle) = (runtime.block_on(setup)?, runtime.handle().clone());
        Ok(Self(Arc::new(OwnRuntime { limiter, handle, runtime: Some(runtime) })))
    }

    /// [`RedisLimiter::try_acquire`], blocking for the round trip.
    pub fn try_acquire(&self, key: &str, n: u64) -> Result<Granted, Error> {
        self.run(async |limiter| limiter.try_acquire(key, n).await)
    }

    /// [`RedisBucket::acquire`](super::RedisBucket::acquire), blocking until the tokens have come.
    pub fn acquire(&self, key: &str, n: u64) -> Result<Granted, Error> {
        self.run(async |limiter| limiter.bucket(key).acquire(n).await)
    }

    /// Blocks on any other use of the limiter.
    pub fn run<T>(&self, call: impl AsyncFnOnce(&RedisLimiter) -> T) -> T {
        self.0.handle.block_on(call(&self.0.limiter))
    }
}

impl Drop for OwnRuntime {
    fn drop(&mut self) {
        let Some(runtime) = self.runtime.take() else { return };
        // Blocking inside another runtime would panic.
        if Handle::try_current().is_err() {
            runtime.block_on(self.limiter.store().flush());
        }
        runtime.shutdown_background();
    }
}
