//! Waiting for tokens in Redis: ask, sleep until they are due, and ask again.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::all_of::{Claim, Taken};
use super::error::Error;
use super::level::Level;
use super::queue::Seat;
use crate::clock::nanos;
use crate::quota::TIMER_SLACK;
use crate::verdict::{Denied, Granted, Reason};
use crate::wait::Wait;

/// The longest that the first in line sleeps, in nanoseconds, as other processes cannot wake it.
const POLL: u64 = 250_000_000;

/// A waiter takes its tokens up to [`TIMER_SLACK`] before they are due, and then sleeps until they
/// are. So a timer that is late by that much loses no refill, and no waiter returns early.
pub(super) async fn wait_for(claim: &Claim<'_>, wait: Wait) -> Result<Granted, Error> {
    let (lines, start) = (&claim.store.lines, Instant::now());
    let time_left = || wait.longest.map(|longest| longest.saturating_sub(nanos(start.elapsed())));
    let place = lines.arrive(wait.urgent);
    let mut seat: Option<Seat<'_>> = None;
    loop {
        let has_turn = seat.as_ref().is_some_and(Seat::has_turn);
        let ahead =
            if has_turn { vec![0; claim.keys.len()] } else { lines.ahead(&claim.keys, place) };
        // For a waiter in mid-line, `ahead` counts the whole lane, so the wait is only a bound.
        let wait_is_exact = has_turn || seat.is_none();
        let lend_micros = time_left().unwrap_or(u64::MAX).min(TIMER_SLACK) / 1000;

        let denied = match claim.attempt(&ahead, lend_micros).await {
            Ok(Taken { granted, levels }) => {
                if let Some(mut seat) = seat {
                    seat.spare = Some(levels.iter().map(|level| spare(*level)).collect());
                }
                let paid = levels.iter().zip(&claim.costs).filter(|(_, cost)| cost.tokens > 0);
                let due = paid.filter_map(|(level, _)| Some(level.as_ref()?.wait_for(0))).max();
                if let Some(due @ 1..) = due {
                    sleep(Duration::from_nanos(due)).await;
                }
                return Ok(granted);
            }
            Err(Error::Denied(denied)) => denied,
            Err(error) => return Err(error),
        };
        let due = nanos(denied.retry_after().ok_or(denied)?);
        let refuse =
            |reason| Denied::after(reason, denied.standing, due).of_limit(denied.limit_index());
        let left = time_left();
        if left.is_some_and(|left| left == 0 || (wait_is_exact && due > left)) {
            return Err(refuse(Reason::WaitTooLong).into());
        }

        let (seat, asked_in_turn) = match &seat {
            Some(seat) => (seat, has_turn),
            None => {
                let costs = claim.costs.iter().map(|cost| cost.tokens).collect();
                let room = claim.costs.iter().map(|cost| cost.bucket.limiter.max_waiters).min();
                let joined = lines.join(&claim.keys, place, costs, room.unwrap_or(0));
                let joined = joined.ok_or_else(|| refuse(Reason::TooManyWaiters))?;
                (&*seat.insert(joined), ahead.iter().all(|owed| *owed == 0))
            }
        };
        let nap = match seat.sit_down() {
            // Those ahead left while it asked, so `due` is too late.
            true if !asked_in_turn => continue,
            true if due > TIMER_SLACK => Some((due - TIMER_SLACK).min(POLL)),
            true => Some(due),
            false => left,
        };
        match nap {
            Some(nap) => drop(timeout(Duration::from_nanos(nap), seat.wake.notified()).await),
            None => seat.wake.notified().await,
        }
    }
}

/// The tokens that a bucket could give to the next waiters at once.
fn spare(level: Option<Level>) -> u64 {
    level.map_or(u64::MAX, |level| (level.tokens() + level.terms.refill(TIMER_SLACK / 1000)) as u64)
}
