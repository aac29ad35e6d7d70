//! One waiting request, at one limit or several: the mechanism behind every call that waits.

use std::ops::ControlFlow::{self, Break, Continue};
use std::task::Waker;
use std::time::Duration;

use super::options::Wait;
use super::queue::{Claim, Ticket, Turn};
use super::state::Pinned;
use super::turns::Presence;
use crate::clock::Clock;
use crate::verdict::{Denied, Granted, Verdict};
use crate::word::Balance;

/// A grant, with the balance that it was taken from, so that it can be given back.
pub(crate) type Taken = Result<(Granted, Balance), Denied>;

/// A request's place at one limit. Dropping it gives the place up.
pub(crate) struct Waiter<'a> {
    pub(crate) state: Pinned<'a>,
    clock: &'a dyn Clock,
    pub(crate) claim: Claim,
    presence: Presence,
    /// While it is called: the nanoseconds in which this limit refills the claim.
    refill: Option<u64>,
    slept: bool,
}

impl<'a> Waiter<'a> {
    pub(crate) fn new(
        state: Pinned<'a>,
        clock: &'a dyn Clock,
        ticket: Ticket,
        tokens: u64,
        wait: Wait,
    ) -> Self {
        let deadline =
            wait.longest.map_or(u64::MAX, |longest| clock.now_nanos().saturating_add(longest));
        let claim = Claim { ticket, tokens, deadline };
        Self { state, clock, claim, presence: Presence::New, refill: None, slept: false }
    }

    /// Returns the nanoseconds until its tokens are due, as far as is known, and until it must look
    /// again without being woken.
    fn turn(&mut self, waker: &Waker) -> Result<(u64, u64), Denied> {
        let (turn, Balance { now, scale, .. }) =
            self.state.turn(self.clock, self.claim, &mut self.presence, waker)?;
        self.refill = None;
        let due = match turn {
            Turn::Called => {
                self.refill = Some(scale.pace(0).nanos_for(scale.units(self.claim.tokens)));
                return Ok((0, u64::MAX));
            }
            Turn::Next(due) => due,
            Turn::Behind => u64::MAX,
        };
        self.slept = true;
        let alarm = due.min(self.claim.deadline);
        let timer = alarm < u64::MAX && !self.clock.wake_at(alarm, waker);
        Ok((due.saturating_sub(now), if timer { alarm.saturating_sub(now) } else { u64::MAX }))
    }

    fn leave(&mut self) {
        if std::mem::replace(&mut self.presence, Presence::Away) == Presence::Queued {
            self.state.leave(self.clock, self.claim.ticket);
        }
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.leave();
    }
}

/// Advances a request that has at least one waiter. `Continue` holds the time after which to poll
/// again if `waker` has not been woken.
pub(super) fn poll(
    waiters: &mut [Waiter<'_>],
    waker: &Waker,
) -> ControlFlow<Taken, Option<Duration>> {
    // A lone waiter is nearly always woken because it has been called, so it need not ask first.
    if matches!(waiters, [Waiter { presence: Presence::Queued, .. }])
        && let Some(taken) = collect(waiters)
    {
        return Break(Ok(taken));
    }
    loop {
        let (mut longest, mut timer, mut refusal) = (0, u64::MAX, None);
        for (index, waiter) in waiters.iter_mut().enumerate() {
            match waiter.turn(waker) {
                Ok((due_in, alarm_in)) => {
                    (longest, timer) = (longest.max(due_in), timer.min(alarm_in))
                }
                Err(denied) => refusal = Some(denied.of_limit(index).or_longer(refusal)),
            }
        }
        if let Some(denied) = refusal {
            return Break(Err(denied));
        }
        if waiters.iter().any(|waiter| waiter.refill.is_none()) {
            // Staying called holds up that limit's other users, so stay only where the rest is due
            // sooner than the claim refills. That always holds for the oldest request at its
            // slowest limit, so none starves.
            let idle =
                |waiter: &&mut Waiter<'_>| waiter.refill.is_some_and(|refill| refill < longest);
            waiters.iter_mut().filter(idle).for_each(Waiter::leave);
            return Continue((timer < u64::MAX).then(|| Duration::from_nanos(timer)));
        }
        if let Some(taken) = collect(waiters) {
            return Break(Ok(taken));
        }
    }
}

/// Takes the tokens of every waiter or of none.
fn collect(waiters: &mut [Waiter<'_>]) -> Option<(Granted, Balance)> {
    let (waiter, rest) = waiters.split_first_mut()?;
    let (granted, before) = waiter.state.collect(waiter.clock, waiter.claim, waiter.slept)?;
    waiter.presence = Presence::Away;
    if rest.is_empty() {
        return Some((granted, before));
    }
    let others = collect(rest);
    if others.is_none() {
        waiter
            .state
            .bucket_ref()
            .adjust(&waiter.clock, |balance| balance.give_back(waiter.claim.tokens, before));
    }
    Some((granted.or_tighter(others?.0), before))
}

pub(crate) fn verdict(taken: Taken) -> Verdict {
    taken.map(|(granted, _)| granted)
}
