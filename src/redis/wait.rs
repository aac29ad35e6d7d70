//! Waiting for tokens in Redis: ask, sleep until they are due, and ask again.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::error::Error;
use super::level::Level;
use super::queue::RedisWaiter;
use super::request::{Heard, Request, levels};
use crate::clock::nanos;
use crate::quota::TIMER_SLACK;
use crate::verdict::{Granted, Reason};
use crate::wait::Wait;

/// The longest that the first in the queue sleeps, in nanoseconds, as other processes cannot wake it.
const POLL: u64 = 250_000_000;

/// A waiter takes its tokens up to [`TIMER_SLACK`] before they are due, and then sleeps until they
/// are. So a timer that is late by that much loses no refill, and no waiter returns early.
pub(super) async fn wait_for(
    request: &Request<'_>,
    heard: &mut Heard,
    wait: Wait,
) -> Result<Granted, Error> {
    let (queues, start) = (&request.store.queues, Instant::now());
    let time_left = || wait.longest.map(|longest| longest.saturating_sub(nanos(start.elapsed())));
    let place = queues.arrive(wait.urgent);
    let mut waiter: Option<RedisWaiter<'_>> = None;
    loop {
        let has_turn = waiter.as_ref().is_some_and(RedisWaiter::has_turn);
        let ahead =
            if has_turn { vec![0; request.keys.len()] } else { queues.ahead(&request.keys, place) };
        // For a waiter that has joined and is not first, `ahead` counts those behind it too.
        let wait_is_exact = has_turn || waiter.is_none();
        let lend_micros = time_left().unwrap_or(u64::MAX).min(TIMER_SLACK) / 1000;

        let denied = match request.attempt(heard, &ahead, lend_micros).await {
            Ok(granted) => {
                if let Some(mut waiter) = waiter {
                    waiter.spare = Some(levels(heard).map(spare).collect());
                }
                let paid = levels(heard).zip(&request.costs).filter(|(_, cost)| cost.tokens > 0);
                let due = paid.filter_map(|(level, _)| Some(level?.wait_for(0))).max();
                if let Some(due @ 1..) = due {
                    sleep(Duration::from_nanos(due)).await;
                }
                return Ok(granted);
            }
            Err(Error::Denied(denied)) => denied,
            Err(error) => return Err(error),
        };
        let due = nanos(denied.retry_after().ok_or(denied)?);
        let left = time_left();
        if left.is_some_and(|left| left == 0 || (wait_is_exact && due > left)) {
            return Err(denied.because(Reason::WaitTooLong).into());
        }

        let (waiter, asked_in_turn) = match &waiter {
            Some(waiter) => (waiter, has_turn),
            None => {
                let costs = request.costs.iter().map(|cost| cost.tokens).collect();
                let room = request.costs.iter().map(|cost| cost.bucket.limiter.max_waiters).min();
                let joined = queues.join(&request.keys, place, costs, room.unwrap_or(0));
                let joined = joined.ok_or_else(|| denied.because(Reason::TooManyWaiters))?;
                (&*waiter.insert(joined), ahead.iter().all(|owed| *owed == 0))
            }
        };
        let nap = match waiter.uncall() {
            // Those ahead left while it asked, so `due` is too late.
            true if !asked_in_turn => continue,
            true if due > TIMER_SLACK => Some((due - TIMER_SLACK).min(POLL)),
            true => Some(due),
            false => left,
        };
        match nap {
            Some(nap) => drop(timeout(Duration::from_nanos(nap), waiter.wake.notified()).await),
            None => waiter.wake.notified().await,
        }
    }
}

/// The tokens that a bucket could give to the next waiters at once.
fn spare(level: Option<Level>) -> u64 {
    level.map_or(u64::MAX, |level| (level.tokens() + level.terms.refill(TIMER_SLACK / 1000)) as u64)
}
