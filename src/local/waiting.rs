//! [`TokenBucket`]'s verbs that wait.

use std::time::Duration;

use super::bucket::TokenBucket;
use super::storage::{Access, Storage};
use crate::clock::{Clock, nanos};
use crate::verdict::{Denied, Granted, Reason};
#[cfg(feature = "tokio")]
use crate::wait::nonblocking;
use crate::wait::{Taken, Ticket, Wait, Waiter, blocking, verdict};
use crate::word::{Balance, out_of_line};

impl<C: Clock> TokenBucket<C> {
    /// This bucket with room for `max_waiters` in each lane, in place of 1,000,000. More are
    /// refused at once, with [`Reason::TooManyWaiters`].
    ///
    /// ```
    /// # use tokenwell::{Quota, Reason, TokenBucket};
    /// let bucket = TokenBucket::new(Quota::per_hour(1)?).with_max_waiters(0);
    /// bucket.acquire_blocking(1)?;
    /// assert_eq!(bucket.acquire_blocking(1).unwrap_err().reason(), Reason::TooManyWaiters);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[must_use]
    pub fn with_max_waiters(mut self, max_waiters: u32) -> Self {
        self.storage.state.waiters.max_waiters = max_waiters;
        self
    }
}

impl<C: Clock, S: Storage> TokenBucket<C, S> {
    /// Waits for `n` tokens and takes them. It needs a tokio runtime with timers.
    ///
    /// # Fairness
    /// First come, first served, among tasks and blocked threads alike; neither small requests nor
    /// [`try_acquire`](Self::try_acquire) can starve a large one. Every verb that changes the
    /// balance or the quota re-times those who wait. A timer that fires up to 2 ms late costs no
    /// rate, so up to the capacity plus 2 ms of refill can go out at once.
    ///
    /// # Cancel safety
    /// The tokens are taken as the future completes. Dropping it sooner takes nothing, and those
    /// behind move up. A future that is kept but no longer polled keeps its place, and holds them up.
    ///
    /// # Errors
    /// If `n` exceeds the capacity, now or after a change of quota, or too many are waiting.
    ///
    /// ```
    /// # use tokenwell::{Quota, TokenBucket};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let start = std::time::Instant::now();
    /// let bucket = TokenBucket::new(Quota::new(1, 100.0)?);
    /// for _ in 0..4 {
    ///     bucket.acquire(1).await?;
    /// }
    /// assert!(start.elapsed().as_millis() >= 29);
    /// # Ok(()) }
    /// ```
    #[cfg(feature = "tokio")]
    #[inline]
    pub fn acquire(&self, n: u64) -> impl Future<Output = Result<Granted, Denied>> + Send {
        self.acquire_with(n, Wait::forever())
    }

    /// [`acquire`](Self::acquire) with a longest wait, or in the urgent lane.
    ///
    /// ```
    /// # use {std::time::Duration, tokenwell::{Quota, TokenBucket, Wait}};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let bucket = TokenBucket::new(Quota::per_hour(1)?);
    /// let briefly = Wait::up_to(Duration::from_secs(1));
    /// assert!(bucket.acquire_with(1, briefly).await.is_ok());
    /// assert!(bucket.acquire_with(1, briefly).await.is_err());
    /// # Ok(()) }
    /// ```
    #[cfg(feature = "tokio")]
    #[inline]
    pub fn acquire_with(
        &self,
        n: u64,
        wait: Wait,
    ) -> impl Future<Output = Result<Granted, Denied>> + Send {
        nonblocking::AtHandOr::new(
            #[inline(always)]
            move || self.at_hand(n, |granted, _| granted),
            move || self.wait_for(n, wait),
        )
    }

    /// Blocks the thread until `n` tokens have come, and takes them. Waiters are served first come,
    /// first served, and up to the capacity plus 2 ms of refill can go out at once.
    ///
    /// # Errors
    /// If `n` exceeds the capacity, now or after a change of quota, or too many are waiting.
    ///
    /// ```
    /// # use tokenwell::{Quota, TokenBucket};
    /// let start = std::time::Instant::now();
    /// let bucket = TokenBucket::new(Quota::new(1, 100.0)?);
    /// for _ in 0..4 {
    ///     bucket.acquire_blocking(1)?;
    /// }
    /// assert!(start.elapsed().as_millis() >= 29);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[inline]
    pub fn acquire_blocking(&self, n: u64) -> Result<Granted, Denied> {
        self.acquire_blocking_with(n, Wait::forever())
    }

    /// [`acquire_blocking`](Self::acquire_blocking) with a longest wait, or in the urgent lane.
    /// [`Wait`] has an example.
    #[inline]
    pub fn acquire_blocking_with(&self, n: u64, wait: Wait) -> Result<Granted, Denied> {
        let at_hand = self.at_hand(n, |granted, _| granted);
        at_hand.unwrap_or_else(|| out_of_line(move || verdict(self.block_for(n, wait))))
    }

    /// Paces work that may be larger than the capacity: waits for `n` tokens or for the capacity,
    /// whichever is less, and returns how many it took. It is as fair and as cancel safe as
    /// [`acquire`](Self::acquire).
    ///
    /// # Errors
    /// If too many are waiting.
    ///
    /// ```
    /// # use tokenwell::{Quota, TokenBucket};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let bucket = TokenBucket::new(Quota::new(100, 10_000.0)?);
    /// let (mut rows, mut batches) = (250, vec![]);
    /// while rows > 0 {
    ///     let batch = bucket.acquire_piece(rows).await?;
    ///     batches.push(batch);
    ///     rows -= batch;
    /// }
    /// assert_eq!(batches, [100, 100, 50]);
    /// # Ok(()) }
    /// ```
    #[cfg(feature = "tokio")]
    pub async fn acquire_piece(&self, n: u64) -> Result<u64, Denied> {
        Ok(self.piece(n).await?.0)
    }

    /// Paces work that may be larger than the capacity: blocks for `n` tokens or for the capacity,
    /// whichever is less, and returns how many it took.
    ///
    /// # Errors
    /// If too many are waiting.
    ///
    /// ```
    /// # use tokenwell::{Quota, TokenBucket};
    /// let bucket = TokenBucket::new(Quota::new(100, 10_000.0)?);
    /// assert_eq!(bucket.acquire_piece_blocking(250)?, 100);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn acquire_piece_blocking(&self, n: u64) -> Result<u64, Denied> {
        Ok(self.piece_blocking(n)?.0)
    }

    /// Grants nothing for `duration`, as a provider's `Retry-After` asks. The bucket goes on
    /// refilling. Of overlapping pauses the latest end holds, and no refund or new quota ends one.
    ///
    /// ```
    /// # use {std::time::Duration, tokenwell::{ManualClock, Quota, TokenBucket}};
    /// let bucket = TokenBucket::with_clock(Quota::per_second(10)?, ManualClock::new());
    /// bucket.pause_for(Duration::from_secs(30));
    /// bucket.pause_for(Duration::from_secs(5));
    /// assert_eq!(bucket.try_acquire(1).unwrap_err().retry_after(), Some(Duration::from_secs(30)));
    /// # Ok::<(), tokenwell::QuotaError>(())
    /// ```
    pub fn pause_for(&self, duration: Duration) {
        if let Ok(state) = self.storage.pin(false) {
            state.pause_for(&self.clock, nanos(duration));
        }
    }

    /// The answer, if it can be given without joining the line.
    #[inline(always)]
    fn at_hand<T>(
        &self,
        n: u64,
        keep: impl Fn(Granted, Balance) -> T + Copy,
    ) -> Option<Result<T, Denied>> {
        self.storage.visit(
            Access::Take(|denied| Some(Err(denied))),
            #[inline(always)]
            move |bucket| {
                if n > 0 && bucket.state.is_some_and(|state| state.waiters.grace_until() != 0) {
                    return Some((None, 0));
                }
                bucket.take(&self.clock, n, move |before, step| {
                    step.map(|verdict| match verdict {
                        Err(denied) if denied.reason() != Reason::ExceedsCapacity => None,
                        verdict => Some(verdict.map(|granted| keep(granted, before))),
                    })
                })
            },
        )
    }

    pub(crate) fn take_at_hand(&self, n: u64) -> Option<Taken> {
        self.at_hand(n, |granted, before| (granted, before))
    }

    pub(crate) fn waiter(&self, ticket: Ticket, n: u64, wait: Wait) -> Result<Waiter<'_>, Denied> {
        Ok(Waiter::new(self.storage.pin(true)?, &self.clock, ticket, n, wait))
    }

    fn block_for(&self, n: u64, wait: Wait) -> Taken {
        blocking::block_on(&mut [self.waiter(Ticket::new(wait.urgent), n, wait)?])
    }

    #[cfg(feature = "tokio")]
    async fn wait_for(&self, n: u64, wait: Wait) -> Taken {
        nonblocking::wait_on(&mut [self.waiter(Ticket::new(wait.urgent), n, wait)?]).await
    }

    pub(crate) fn piece_blocking(&self, mut n: u64) -> Piece {
        loop {
            let taken = self.take_at_hand(n).unwrap_or_else(|| self.block_for(n, Wait::forever()));
            if let Some(piece) = fit(&mut n, taken) {
                return piece;
            }
        }
    }

    #[cfg(feature = "tokio")]
    pub(crate) async fn piece(&self, mut n: u64) -> Piece {
        loop {
            let taken = match self.take_at_hand(n) {
                Some(taken) => taken,
                None => self.wait_for(n, Wait::forever()).await,
            };
            if let Some(piece) = fit(&mut n, taken) {
                return piece;
            }
        }
    }
}

/// The tokens taken, and the balance that they were taken from.
pub(crate) type Piece = Result<(u64, Balance), Denied>;

/// The piece that a request for `n` came to, or `None` with `n` cut to the capacity.
pub(crate) fn fit(n: &mut u64, taken: Taken) -> Option<Piece> {
    match taken {
        Err(denied) if denied.reason() == Reason::ExceedsCapacity => {
            *n = denied.capacity();
            None
        }
        taken => Some(taken.map(|(_, before)| (*n, before))),
    }
}
