//! The one compare-and-swap loop that runs every verb of every in-process limiter.

use std::cell::Cell;

use crate::balance::{Balance, Step};
use crate::clock::Clock;
use crate::slots::{Loaded, Slots};
use crate::sync::{AtomicU64, Ordering, per_thread};

/// A refusal is narrow if `speed >> NARROW` units, or 16 µs of refill, would have turned it. No
/// processor runs a counter read that far ahead of a load.
const NARROW: u32 = 40;

per_thread! {
    /// The last word that this thread followed with an ordered clock reading. Its later readings
    /// cannot be older than that word, so a flood of refusals confirms each word once.
    static CONFIRMED: Cell<u64> = Cell::new(u64::MAX);
}

enum Attempt<T> {
    Done(T),
    /// Another thread wrote first.
    Lost,
    /// Refused narrowly, by a reading that may be older than the word.
    Unsure,
    Retired,
}

/// Runs `verb` on `word` until it commits or declines to write. `None` if the word is retired.
#[inline(always)]
pub(crate) fn update<C: Clock + ?Sized, T>(
    word: &AtomicU64,
    slots: &Slots,
    clock: &C,
    verb: impl Fn(Balance) -> Step<T>,
) -> Option<T> {
    let (mut ordered, mut losses) = (false, 0);
    loop {
        match attempt(word, slots, clock, &verb, ordered) {
            Attempt::Done(out) => return Some(out),
            Attempt::Retired => return None,
            Attempt::Unsure => ordered = true,
            Attempt::Lost => {
                back_off(losses);
                (ordered, losses) = (false, losses + 1);
            }
        }
    }
}

#[inline(always)]
fn attempt<C: Clock + ?Sized, T>(
    word: &AtomicU64,
    slots: &Slots,
    clock: &C,
    verb: &impl Fn(Balance) -> Step<T>,
    ordered: bool,
) -> Attempt<T> {
    let (seen, scale) = match slots.load(word) {
        Loaded::Live(seen, scale) => (seen, scale),
        Loaded::Torn => return Attempt::Lost,
        Loaded::Retired => return Attempt::Retired,
    };
    // The clock is read after the word. The other way round, a thread that read it later could
    // commit first, and this one would see a balance a hair too low and refuse a valid request.
    let now = if ordered {
        CONFIRMED.with(|confirmed| confirmed.set(seen.0));
        clock.now_nanos_ordered()
    } else {
        clock.now_nanos()
    };
    match verb(Balance::read(seen, scale, now)) {
        // Release pairs with the word's load in `Slots::load`. Acquire pairs with the write that a
        // waiter makes on joining, so that a verb which follows it sees the waiter and re-times it.
        // Relaxed on failure: the value is not used.
        Step::Write(next, out) => {
            match word.compare_exchange(seen.0, next.0, Ordering::AcqRel, Ordering::Relaxed) {
                Ok(_) => Attempt::Done(out),
                Err(_) => Attempt::Lost,
            }
        }
        Step::Short(units, _)
            if units as u64 <= scale.speed >> NARROW && CONFIRMED.with(Cell::get) != seen.0 =>
        {
            Attempt::Unsure
        }
        Step::Keep(out) | Step::Short(_, out) => Attempt::Done(out),
    }
}

/// Stays off the word for a moment, so that the winner makes many calls for one cache miss.
#[cold]
fn back_off(losses: u32) {
    if cfg!(not(tokenwell_loom)) {
        for _ in 0..32 << losses.min(2) {
            std::hint::spin_loop();
        }
    }
}
