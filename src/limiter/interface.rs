//! [`Limiter`]: what the layers ask of a limiter, wherever its buckets are.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use super::key::Key;
use super::refusal::Refusal;
use crate::quota::Quota;
use crate::verdict::Granted;
use crate::wait::Wait;

pub(super) type BoxFuture<'a, T> = Pin<Box<dyn Future<Output = T> + Send + 'a>>;

/// A limiter as layers and handlers see it: a [`TokenBucket`](crate::TokenBucket), which ignores
/// the key, a [`KeyedLimiter<Key>`](crate::KeyedLimiter), a `RedisLimiter`, or an `Arc` of one.
///
/// Code that holds an `Arc<dyn Limiter>` moves from one machine to many by changing the line that
/// makes it. The verbs are not called `try_acquire` and `acquire`, so that importing this trait
/// never hides a limiter's own.
///
/// ```
/// use std::sync::Arc;
///
/// use tokenwell::http::{Key, Limiter, Refusal};
/// use tokenwell::{KeyedLimiter, Quota};
///
/// async fn export(limiter: &dyn Limiter, user: &str, rows: u64) -> Result<String, Refusal> {
///     let granted = limiter.decide(&Key::text(user)?, rows, None).await?;
///     Ok(format!("{} rows left", granted.remaining()))
/// }
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let limiter: Arc<dyn Limiter> = Arc::new(KeyedLimiter::new(Quota::per_day(1000)?));
/// assert_eq!(export(&limiter, "alice", 600).await?, "400 rows left");
/// assert!(export(&limiter, "alice", 600).await.is_err());
///
/// limiter.set_quota(Quota::unlimited());
/// assert!(export(&limiter, "alice", 600).await.is_ok());
/// # Ok(()) }
/// ```
pub trait Limiter: Send + Sync + 'static {
    /// Takes `n` tokens from the bucket of `key` if it holds them, as `try_acquire` does. A `quota`
    /// takes the place of the limiter's own for that bucket. Await the answer: a limiter in another
    /// process is not asked until then.
    fn decide(&self, key: &Key, n: u64, quota: Option<&Quota>) -> Answer<'static>;

    /// Waits for `n` tokens from the bucket of `key` and takes them, as `acquire_with` does.
    fn wait<'a>(&'a self, key: &'a Key, n: u64, quota: Option<&'a Quota>, wait: Wait)
    -> Answer<'a>;

    /// Changes the limiter's own quota while it is in use. Balances are kept.
    fn set_quota(&self, quota: Quota);

    /// Whether keys matter. If not, a request needs none.
    fn is_keyed(&self) -> bool {
        true
    }
}

impl<L: Limiter + ?Sized> Limiter for Arc<L> {
    #[inline]
    fn decide(&self, key: &Key, n: u64, quota: Option<&Quota>) -> Answer<'static> {
        L::decide(self, key, n, quota)
    }

    fn wait<'a>(
        &'a self,
        key: &'a Key,
        n: u64,
        quota: Option<&'a Quota>,
        wait: Wait,
    ) -> Answer<'a> {
        L::wait(self, key, n, quota, wait)
    }

    fn set_quota(&self, quota: Quota) {
        L::set_quota(self, quota);
    }

    fn is_keyed(&self) -> bool {
        L::is_keyed(self)
    }
}

impl fmt::Debug for dyn Limiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Limiter").field("is_keyed", &self.is_keyed()).finish_non_exhaustive()
    }
}

/// A [`Limiter`]'s verdict, as a future. One that is known at once allocates nothing.
///
/// ```
/// # use tokenwell::http::{Answer, Refusal};
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() {
/// assert!(Answer::now(Err(Refusal::KeyTooLong)).await.is_err());
/// assert!(Answer::later(async { Err(Refusal::Outage("timed out".into())) }).await.is_err());
/// # }
/// ```
#[must_use = "await the verdict"]
pub struct Answer<'a>(pub(super) When<'a>);

pub(super) enum When<'a> {
    Now(Result<Granted, Refusal>),
    Later(BoxFuture<'a, Result<Granted, Refusal>>),
    /// The limiter was not asked, or the verdict has been taken.
    Never,
}

impl<'a> Answer<'a> {
    /// A verdict that is known already.
    #[inline]
    pub fn now(verdict: Result<Granted, Refusal>) -> Self {
        Self(When::Now(verdict))
    }

    /// The verdict that `future` comes to.
    pub fn later(future: impl Future<Output = Result<Granted, Refusal>> + Send + 'a) -> Self {
        Self(When::Later(Box::pin(future)))
    }
}

impl Future for Answer<'_> {
    type Output = Result<Granted, Refusal>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        if let When::Later(future) = &mut self.0 {
            return future.as_mut().poll(context);
        }
        match std::mem::replace(&mut self.0, When::Never) {
            When::Now(verdict) => Poll::Ready(verdict),
            _ => panic!("an Answer was polled after it completed"),
        }
    }
}

impl fmt::Debug for Answer<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Answer").finish_non_exhaustive()
    }
}
