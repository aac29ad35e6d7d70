//! The line of waiters at one bucket.
//!
//! 1. A waiter holds no tokens. It is *called* when the balance covers it and all before it, and
//!    takes its tokens itself, as it returns. So cancelling has nothing to undo, and the word alone
//!    bounds what goes out at once.
//! 2. Takers that do not wait leave `reserved` tokens alone, so they cannot starve the line.
//! 3. While anyone waits, up to 2 ms of refill may pass the capacity (the *bank*), so that a late
//!    timer costs no rate.
//! 4. Whatever moves the balance, the quota or the pause settles the queue afterwards.

mod queue;

use std::task::Waker;

pub(crate) use queue::{Claim, Ticket, Turn};
use queue::{Queue, View};

use crate::balance::{Balance, Step};
use crate::clock::Clock;
use crate::scale::TIMER_SLACK;
use crate::state::State;
use crate::sync::{AtomicU64, Mutex, Ordering, lock};
use crate::verdict::{Denied, Granted};

pub(crate) const DEFAULT_MAX_WAITERS: u32 = 1_000_000;

/// The bank in nanoseconds, leaving a microsecond of the slack for rounding and clock error.
const BANK: u64 = TIMER_SLACK - 1000;

/// How long a bank outlives its line, in nanoseconds. A lone caller in a loop leaves the line empty
/// between its calls, and would otherwise lose the bank each time.
const GRACE: u64 = 10_000_000;

/// The atomics mirror what is behind the lock, for takers that must not take it. All are Relaxed:
/// a taker that misses a change is one that came before it. The exception is `reserved` in rule 4,
/// which [`State::join`] orders through the word.
#[derive(Debug)]
pub(crate) struct Line {
    reserved: AtomicU64,
    /// Zero once a taker has seen it pass.
    paused_until: AtomicU64,
    /// Until when a bank outlives its line; zero once a waiter has seen it end.
    grace_until: AtomicU64,
    pub(crate) max_waiters: u32,
    /// Made on first use: most buckets are never waited on.
    locked: Mutex<Option<Box<Locked>>>,
}

#[derive(Debug, Default)]
struct Locked {
    queue: Queue,
    paused_until: u64,
}

impl Line {
    #[inline]
    pub(crate) fn new(max_waiters: u32) -> Self {
        Self {
            reserved: AtomicU64::new(0),
            paused_until: AtomicU64::new(0),
            grace_until: AtomicU64::new(0),
            max_waiters,
            locked: Mutex::new(None),
        }
    }

    /// A line that holds back from takers what this one does now, with nobody in it.
    #[cfg(feature = "keyed")]
    pub(crate) fn likeness(&self) -> Self {
        Self {
            reserved: AtomicU64::new(self.reserved()),
            paused_until: AtomicU64::new(self.paused_until.load(Ordering::Relaxed)),
            ..Self::new(self.max_waiters)
        }
    }

    /// Whether nobody waits and no pause is set.
    #[inline(always)]
    pub(crate) fn is_open(&self) -> bool {
        self.reserved() | self.paused_until.load(Ordering::Relaxed) == 0
    }

    #[inline(always)]
    pub(crate) fn grace_until(&self) -> u64 {
        self.grace_until.load(Ordering::Relaxed)
    }

    /// The tokens that waiters want.
    #[inline(always)]
    pub(crate) fn reserved(&self) -> u64 {
        self.reserved.load(Ordering::Relaxed)
    }

    /// The nanoseconds of refill that may pass the capacity at `now` (rule 3).
    #[inline]
    pub(crate) fn bank(&self, now: u64) -> u64 {
        if self.reserved() > 0 || now < self.grace_until() { BANK } else { 0 }
    }

    /// The nanoseconds of pause left. Clears one that is over, which reopens the fast path.
    #[inline]
    pub(crate) fn paused_for(&self, now: u64) -> u64 {
        let until = self.paused_until.load(Ordering::Relaxed);
        if (1..=now).contains(&until) {
            // Failure means that a new pause was set, which must stay.
            let _ =
                self.paused_until.compare_exchange(until, 0, Ordering::Relaxed, Ordering::Relaxed);
        }
        until.saturating_sub(now)
    }
}

impl Locked {
    fn view(&self, line: &Line, balance: Balance) -> View {
        // What overflowed during a pause was not lost to a late timer.
        let bank = line.bank(balance.now).min(balance.now.saturating_sub(self.paused_until));
        let room = balance.ceiling(bank) as u64 >> balance.scale.shift;
        View {
            balance: balance.banked(bank),
            room: if balance.scale.is_unlimited() { u64::MAX } else { room },
            paused_for: self.paused_until.saturating_sub(balance.now),
        }
    }
}

impl State {
    /// Runs `op` under the line's lock, then wakes those that it called.
    fn with_line<T>(&self, op: impl FnOnce(&mut Locked) -> T) -> T {
        let mut guard = lock(&self.line.locked);
        let locked = guard.get_or_insert_default();
        let out = op(locked);
        self.publish(locked);
        let to_wake = std::mem::take(&mut locked.queue.to_wake);
        drop(guard);
        to_wake.into_iter().for_each(Waker::wake);
        out
    }

    fn publish(&self, locked: &Locked) {
        let reserved = locked.queue.tokens().try_into().unwrap_or(u64::MAX);
        self.line.reserved.store(reserved, Ordering::Relaxed);
    }

    fn view(&self, clock: &dyn Clock, locked: &Locked) -> View {
        self.update(clock, |balance| Step::Keep(locked.view(&self.line, balance)))
    }

    fn settle(&self, clock: &dyn Clock, locked: &mut Locked) -> View {
        let view = self.view(clock, locked);
        locked.queue.settle(&view);
        view
    }

    #[cold]
    pub(crate) fn retime_waiters(&self, clock: &dyn Clock) {
        // A key that nobody waits on is not pinned, and may have been retired by now.
        self.with_line(|locked| (locked.queue.tokens() > 0).then(|| self.settle(clock, locked)));
    }

    /// As [`State::retime_waiters`], and refuses at once all who can no longer be met.
    pub(crate) fn review_waiters(&self, clock: &dyn Clock) {
        if self.line.reserved() == 0 {
            return;
        }
        self.with_line(|locked| {
            let view = self.view(clock, locked);
            locked.queue.review(&view);
            locked.queue.settle(&view);
        });
    }

    pub(crate) fn pause_for(&self, clock: &dyn Clock, nanos: u64) {
        self.with_line(|locked| {
            locked.paused_until = locked.paused_until.max(clock.now_nanos().saturating_add(nanos));
            self.line.paused_until.store(locked.paused_until, Ordering::Relaxed);
        });
        self.review_waiters(clock);
    }

    /// Finds where a claim stands, with the clock reading, and registers `waker` for any change.
    pub(crate) fn turn(
        &self,
        clock: &dyn Clock,
        claim: Claim,
        presence: &mut Presence,
        waker: &Waker,
    ) -> Result<(Turn, Balance), Denied> {
        let waker = waker.clone();
        let mut spare = [None, None];
        self.with_line(|locked| {
            if *presence == Presence::New {
                let view = self.view(clock, locked);
                locked.queue.admit(claim, &view, self.line.max_waiters)?;
                if locked.queue.has_timekeeper(view.balance.now)
                    && locked.queue.is_last(claim.ticket)
                {
                    *presence = Presence::Queued;
                    locked.queue.join(claim);
                    locked.queue.swap_waker(claim.ticket, Some(waker));
                    return Ok((Turn::Behind, view.balance));
                }
            }
            if std::mem::replace(presence, Presence::Queued) != Presence::Queued {
                self.join(clock, locked, claim);
            }
            // Taken out first, so that settling does not wake the very task that is running.
            spare[0] = locked.queue.swap_waker(claim.ticket, None);
            let view = self.settle(clock, locked);
            spare[1] = locked.queue.swap_waker(claim.ticket, Some(waker));
            Ok((locked.queue.turn(claim, &view)?, view.balance))
        })
    }

    fn join(&self, clock: &dyn Clock, locked: &mut Locked, claim: Claim) {
        let (first, grace_until) = (locked.queue.tokens() == 0, self.line.grace_until());
        locked.queue.join(claim);
        if first {
            // This write drops overflow from before anyone waited. It also orders `reserved`: a
            // verb's CAS either precedes it, and the waiter sees the verb, or follows it, and the
            // verb sees `reserved`. Without it, each could miss the other.
            self.publish(locked);
            self.update(clock, |balance| {
                Step::Write(
                    balance.banked(if balance.now < grace_until { BANK } else { 0 }).word(),
                    (),
                )
            });
        }
    }

    /// Takes a called waiter's tokens and removes it, returning the balance that it took from too.
    /// `None` if it is not covered after all.
    pub(crate) fn collect(
        &self,
        clock: &dyn Clock,
        claim: Claim,
        slept: bool,
    ) -> Option<(Granted, Balance)> {
        let mut spare = None;
        self.with_line(|locked| {
            locked.queue.is_called(claim.ticket).then_some(())?;
            let (granted, before) = self.update(clock, |balance| {
                let View { balance, paused_for, .. } = locked.view(&self.line, balance);
                let step = balance.take_behind(claim.tokens, 0, paused_for);
                step.map(|verdict| Some((verdict.ok()?, balance)))
            })?;
            spare = locked.queue.leave(claim.ticket);
            let until =
                if slept { before.now.saturating_add(GRACE) } else { self.line.grace_until() };
            let has_bank = granted.0.missing < 0 && before.now < until;
            self.line.grace_until.store(if has_bank { until } else { 0 }, Ordering::Relaxed);
            if !locked.queue.has_timekeeper(before.now) {
                self.settle(clock, locked);
            }
            Some((granted, before))
        })
    }

    pub(crate) fn leave(&self, clock: &dyn Clock, ticket: Ticket) {
        let _spare = self.with_line(|locked| {
            let waker = locked.queue.leave(ticket);
            self.settle(clock, locked);
            waker
        });
    }
}

/// Whether a claim is in a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Presence {
    New,
    Queued,
    /// Admitted, and out of the queue for now. Its ticket keeps its place.
    Away,
}
