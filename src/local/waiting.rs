//! The verbs that wait, for any [`Storage`]. `TokenBucket` documents them.

use super::storage::{Access, Storage};
use crate::verdict::{Denied, Granted, Reason, Verdict};
#[cfg(feature = "tokio")]
use crate::wait::nonblocking;
use crate::wait::{Taken, Ticket, Wait, Waiter, blocking, verdict};
use crate::word::{Balance, out_of_line};

#[cfg(feature = "tokio")]
#[inline]
pub(crate) fn acquire_with<'a>(
    storage: impl Storage<'a>,
    n: u64,
    wait: Wait,
) -> impl Future<Output = Verdict> + Send {
    nonblocking::AtHandOr::new(
        #[inline(always)]
        move || at_hand(storage, n, |granted, _| granted),
        move || wait_for(storage, n, wait),
    )
}

#[inline]
pub(crate) fn acquire_blocking_with<'a>(storage: impl Storage<'a>, n: u64, wait: Wait) -> Verdict {
    let at_hand = at_hand(storage, n, |granted, _| granted);
    at_hand.unwrap_or_else(|| out_of_line(move || verdict(block_for(storage, n, wait))))
}

/// The answer, if it can be given without joining the queue.
#[inline(always)]
fn at_hand<'a, T>(
    storage: impl Storage<'a>,
    n: u64,
    keep: impl Fn(Granted, Balance) -> T + Copy,
) -> Option<Result<T, Denied>> {
    let clock = storage.clock();
    storage.visit(
        Access::Take(|denied| Some(Err(denied))),
        #[inline(always)]
        move |bucket| {
            // Tokens that a late timer left over can be had only through the queue.
            if n > 0 && bucket.state.is_some_and(|state| state.waiters.bank_until() != 0) {
                return Some((None, 0));
            }
            bucket.take(clock, n, move |before, step| {
                step.map(|verdict| match verdict {
                    Err(denied) if denied.reason() != Reason::ExceedsCapacity => None,
                    verdict => Some(verdict.map(|granted| keep(granted, before))),
                })
            })
        },
    )
}

pub(crate) fn take_at_hand<'a>(storage: impl Storage<'a>, n: u64) -> Option<Taken> {
    at_hand(storage, n, |granted, before| (granted, before))
}

pub(crate) fn waiter<'a>(
    storage: impl Storage<'a>,
    ticket: Ticket,
    n: u64,
    wait: Wait,
) -> Result<Waiter<'a>, Denied> {
    Ok(Waiter::new(storage.pin(Access::Take(drop))?, storage.clock(), ticket, n, wait))
}

fn block_for<'a>(storage: impl Storage<'a>, n: u64, wait: Wait) -> Taken {
    blocking::block_on(&mut [waiter(storage, Ticket::new(wait.urgent), n, wait)?])
}

#[cfg(feature = "tokio")]
fn wait_for<'a>(
    storage: impl Storage<'a>,
    n: u64,
    wait: Wait,
) -> impl Future<Output = Taken> + Send {
    let waiter = waiter(storage, Ticket::new(wait.urgent), n, wait);
    async move { nonblocking::wait_on(&mut [waiter?]).await }
}

pub(crate) fn piece_blocking<'a>(storage: impl Storage<'a>, mut n: u64) -> Piece {
    loop {
        let taken =
            take_at_hand(storage, n).unwrap_or_else(|| block_for(storage, n, Wait::forever()));
        if let Some(piece) = fit(&mut n, taken) {
            return piece;
        }
    }
}

#[cfg(feature = "tokio")]
#[expect(
    clippy::manual_async_fn,
    reason = "callers need to know that it is `Send` for any storage"
)]
pub(crate) fn piece<'a>(
    storage: impl Storage<'a>,
    mut n: u64,
) -> impl Future<Output = Piece> + Send {
    async move {
        loop {
            let taken = match take_at_hand(storage, n) {
                Some(taken) => taken,
                None => wait_for(storage, n, Wait::forever()).await,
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
