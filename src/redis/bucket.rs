//! [`RedisBucket`] and its verbs.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::coop::consume_budget;

use super::client::Client;
use super::error::Error;
use super::fallback;
use super::key::{self, Parts};
use super::level::Terms;
use super::limiter::RedisLimiter;
use super::script::{Instruction, Op, Report, Verb};
use crate::quota::{Quota, YEAR};
use crate::verdict::Granted;

/// The longest pause, which keeps its end within the script's integers.
const MAX_PAUSE: Duration = Duration::from_nanos(100 * YEAR);

/// One key of a [`RedisLimiter`], with the verbs of a [`TokenBucket`](crate::TokenBucket).
///
/// Each verb is one round trip, on the server's clock, and exact to the microsecond. Under an
/// unlimited quota nothing is sent: every request is granted, and the other verbs do nothing.
///
/// # Errors
/// Any verb can end in any [`Error`], except that only a request is ever [`Error::Denied`].
///
/// # Cancel safety
/// A call that is dropped has been applied once or not at all.
///
/// ```no_run
/// # async fn run(limiter: tokenwell::redis::RedisLimiter) -> Result<(), tokenwell::redis::Error> {
/// let bucket = limiter.bucket("alice");
/// bucket.set_available(10).await?;
/// bucket.check(7).await?;
/// bucket.try_acquire(7).await?;
/// bucket.refund(2).await?;
/// bucket.lower_to(4).await?;
/// assert_eq!(bucket.try_acquire_up_to(9).await?, 4);
/// bucket.charge(5).await?;
/// assert!(bucket.available().await? < 0.0);
/// # Ok(()) }
/// ```
#[derive(Clone, Copy, Debug)]
pub struct RedisBucket<'a> {
    pub(super) limiter: &'a RedisLimiter,
    pub(super) key: &'a str,
    /// `None` follows the limiter's.
    pub(super) quota: Option<Quota>,
}

impl RedisLimiter {
    /// Takes `n` tokens from the bucket of `key`, as [`RedisBucket::try_acquire`] does.
    ///
    /// # Errors
    /// [`Error::Denied`] is a refusal, and any other error is no verdict.
    pub async fn try_acquire(&self, key: &str, n: u64) -> Result<Granted, Error> {
        self.bucket(key).try_acquire(n).await
    }

    /// The bucket of `key`, which is any text of up to [`MAX_KEY_BYTES`](super::MAX_KEY_BYTES).
    /// [`RedisBucket`] has examples.
    pub fn bucket<'a>(&'a self, key: &'a str) -> RedisBucket<'a> {
        RedisBucket { limiter: self, key, quota: None }
    }

    /// The same bucket under its own quota, such as that of a customer's plan. A stored balance is
    /// converted as by [`set_quota`](Self::set_quota).
    ///
    /// ```no_run
    /// # async fn run(limiter: tokenwell::redis::RedisLimiter) -> Result<(), Box<dyn std::error::Error>> {
    /// let plan = "1000/min".parse()?;
    /// assert_eq!(limiter.bucket_with("alice", plan).try_acquire(1).await?.capacity(), 1000);
    /// # Ok(()) }
    /// ```
    pub fn bucket_with<'a>(&'a self, key: &'a str, quota: Quota) -> RedisBucket<'a> {
        RedisBucket { limiter: self, key, quota: Some(quota) }
    }
}

impl<'a> RedisBucket<'a> {
    /// Takes `n` tokens if the bucket holds them, beyond any owed to waiters in this process.
    ///
    /// For up to 50 ms after a refusal, a request that still cannot succeed is refused without a
    /// round trip.
    pub async fn try_acquire(&self, n: u64) -> Result<Granted, Error> {
        self.request(Verb::Take, n).await
    }

    /// The verdict that [`try_acquire`](Self::try_acquire) would give, with nothing taken.
    pub async fn check(&self, n: u64) -> Result<Granted, Error> {
        self.request(Verb::Check, n).await
    }

    /// Takes as many whole tokens as are at hand, up to `n`, and returns how many.
    pub async fn try_acquire_up_to(&self, n: u64) -> Result<u64, Error> {
        Ok(self.operate(Verb::UpTo, n as f64).await?.map_or(n, |(got, _)| got))
    }

    /// The balance now, with its fraction: negative in debt, and infinite if unlimited.
    pub async fn available(&self) -> Result<f64, Error> {
        Ok(self.operate(Verb::Check, 0.0).await?.map_or(f64::INFINITY, |(_, balance)| balance))
    }

    /// Adds `n` tokens, up to the capacity.
    pub async fn refund(&self, n: u64) -> Result<(), Error> {
        self.operate(Verb::Add, n as f64).await.map(drop)
    }

    /// Takes `n` tokens whatever the balance. Debt saturates as it does
    /// [in process](crate::TokenBucket::charge).
    pub async fn charge(&self, n: u64) -> Result<(), Error> {
        self.operate(Verb::Add, -(n as f64)).await.map(drop)
    }

    /// Sets the balance to `n`, or to the capacity if that is less.
    pub async fn set_available(&self, n: u64) -> Result<(), Error> {
        self.operate(Verb::Set, n as f64).await.map(drop)
    }

    /// Lowers the balance to `n` if it is higher.
    pub async fn lower_to(&self, n: u64) -> Result<(), Error> {
        self.operate(Verb::Lower, n as f64).await.map(drop)
    }

    /// Grants nothing, in any process, for `duration` or 100 years, whichever is less. The bucket
    /// goes on refilling. Of overlapping pauses the latest end holds.
    ///
    /// ```no_run
    /// # async fn run(limiter: tokenwell::redis::RedisLimiter) -> Result<(), tokenwell::redis::Error> {
    /// limiter.bucket("exchange").pause_for(std::time::Duration::from_secs(30)).await?;
    /// assert!(limiter.try_acquire("exchange", 1).await.is_err());
    /// # Ok(()) }
    /// ```
    pub async fn pause_for(&self, duration: Duration) -> Result<(), Error> {
        let micros = duration.min(MAX_PAUSE).as_nanos().div_ceil(1000);
        self.operate(Verb::Pause, micros as f64).await.map(drop)
    }

    /// Refunds or charges the difference between the `estimated` cost that was taken and the
    /// `actual` one, without `await`, so it can run in `Drop` and on any thread.
    ///
    /// It is sent in the background, ahead of this store's later calls on the key. A failure goes to
    /// [`RedisLimiter::on_hidden_error`]. [`RedisStore::flush`](super::RedisStore::flush) waits for it.
    ///
    /// ```no_run
    /// use tokenwell::redis::RedisLimiter;
    ///
    /// struct Completion {
    ///     limiter: RedisLimiter,
    ///     user: String,
    ///     estimated: u64,
    ///     streamed: u64,
    /// }
    ///
    /// impl Drop for Completion {
    ///     fn drop(&mut self) {
    ///         self.limiter.bucket(&self.user).settle(self.estimated, self.streamed);
    ///     }
    /// }
    /// ```
    pub fn settle(&self, estimated: u64, actual: u64) {
        let amount = (i128::from(estimated) - i128::from(actual)) as f64;
        let instructions = match self.instruction(Verb::Add, amount) {
            Ok(Some(instruction)) if amount != 0.0 => Arc::from([instruction]),
            Ok(_) => return,
            Err(error) => return self.limiter.fallback.reveal(&error),
        };
        let store = self.store();
        let admitted = match store.admit(&instructions, false) {
            Ok(admitted) => admitted,
            Err(error) => return self.settle_locally(instructions[0].op, error),
        };
        let (limiter, key, quota) = (self.limiter.clone(), self.key.to_owned(), self.quota);
        let settling = store.settling.subscribe();
        store.router.settings.spawn(async move {
            let bucket = RedisBucket { limiter: &limiter, key: &key, quota };
            match bucket.store().finish(&instructions, admitted).await {
                Ok(_) => bucket.store().queues.wake_first(&instructions[0].key),
                Err(error) => bucket.settle_locally(instructions[0].op, error),
            }
            drop(settling);
        });
    }

    fn settle_locally(&self, op: Op, error: Error) {
        if let Err(error) = fallback::operation(self.local(), op, error) {
            self.limiter.fallback.reveal(&error);
        }
    }

    /// The quota that calls through this handle carry.
    pub fn quota(&self) -> Quota {
        self.quota.unwrap_or_else(|| self.limiter.quota())
    }

    pub(super) fn store(&self) -> &'a Client {
        &self.limiter.limit.store.0
    }

    pub(super) fn terms(&self) -> Option<Terms> {
        self.quota.map_or_else(|| self.limiter.terms(), Terms::of)
    }

    pub(super) fn local(&self) -> fallback::Local<'a> {
        fallback::Local { fallback: &self.limiter.fallback, key: self.key, quota: self.quota() }
    }

    fn key_parts(&self) -> Result<Parts<'a>, Error> {
        key::parts(&self.limiter.limit.key_start, self.key)
    }

    pub(super) fn redis_key(&self) -> Result<String, Error> {
        self.key_parts().map(key::join)
    }

    /// `None` if the quota is unlimited.
    fn instruction(&self, verb: Verb, amount: f64) -> Result<Option<Instruction>, Error> {
        let key = self.redis_key()?;
        Ok(self.terms().map(|terms| Instruction { key, terms, op: Op { verb, amount, keep: 0.0 } }))
    }

    async fn request(&self, verb: Verb, n: u64) -> Result<Granted, Error> {
        // A loop of calls that are answered in process must not starve the runtime.
        consume_budget().await;
        let (store, parts) = (self.store(), self.key_parts()?);
        let Some(terms) = self.terms() else { return Ok(Granted::UNLIMITED) };
        let nobody_first = n == 0 || store.queues.is_empty();
        let owed = if nobody_first { 0 } else { store.queues.owed(&key::join(parts)) };
        let miss = match store.refusals.look(parts, terms, n.saturating_add(owed)) {
            Ok(level) => return Err(level.denied(n, owed).into()),
            Err(miss) => miss,
        };
        let op = Op { verb, amount: n as f64, keep: owed as f64 };
        let instructions = Arc::from([Instruction { key: key::join(parts), terms, op }]);
        let answers = async { store.router.finish(store.router.admit(instructions, true)?).await };
        let Report { got, level } = match answers.await {
            Ok(answers) => answers[0],
            Err(error) => return fallback::request(&[(self.local(), n)], verb, error),
        };
        store.refusals.record(miss, parts, (got == 0).then_some(level));
        match verb {
            _ if got == 0 => Err(level.denied(n, owed).into()),
            Verb::Check => Ok(level.minus(n).granted()),
            _ => Ok(level.granted()),
        }
    }

    /// Runs a verb that cannot be refused, and returns the tokens that it took and the balance
    /// that it left. `None` if the quota is unlimited.
    async fn operate(&self, verb: Verb, amount: f64) -> Result<Option<(u64, f64)>, Error> {
        consume_budget().await;
        let Some(mut instruction) = self.instruction(verb, amount)? else { return Ok(None) };
        let store = self.store();
        instruction.op.keep = store.queues.owed(&instruction.key) as f64;
        let instructions: Arc<[Instruction]> = Arc::from([instruction]);
        let answers = store.run(instructions.clone()).await;
        if !matches!(verb, Verb::Check | Verb::UpTo) {
            store.queues.wake_first(&instructions[0].key);
        }
        match answers {
            Ok(answers) => Ok(Some((answers[0].got, answers[0].level.tokens()))),
            Err(error) => fallback::operation(self.local(), instructions[0].op, error).map(Some),
        }
    }
}
