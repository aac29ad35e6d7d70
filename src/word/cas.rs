//! The one compare-and-swap loop that runs every verb of every in-process limiter.

use std::cell::Cell;
use std::time::{Duration, Instant};

use super::balance::{Balance, Step};
use super::slots::{Loaded, Slots};
use crate::clock::Clock;
use crate::sync::{AtomicU64, Ordering, per_thread};

/// A refusal is narrow if `speed >> NARROW` units, or 16 µs of refill, would have turned it. No
/// processor runs a counter read that far ahead of a load.
const NARROW: u32 = 40;

/// Writes to one word this many nanoseconds apart, or fewer, come from a caller that does little
/// else. Two such callers get more done by taking turns than by passing a cache line back and forth.
const BACK_TO_BACK: u64 = 40;

/// How long such a caller stays off the word after losing a race: many times a cache miss.
const TURN: Duration = Duration::from_micros(5);

per_thread! {
    /// The last word that this thread refused on an ordered clock reading. Its later readings
    /// cannot be older than that word, so a flood of refusals confirms each word once.
    static CONFIRMED: Cell<u64> = Cell::new(u64::MAX);
}

per_thread! {
    /// The clock reading of this thread's last write, plus the word's address, so that a write to
    /// another bucket does not look recent.
    static LAST_WRITE: Cell<u64> = Cell::new(0);
}

enum Attempt<T> {
    Done(T),
    Again(Again),
}

enum Again {
    /// Another thread wrote first, this many nanoseconds after this thread's last write.
    Lost(u64),
    /// Refused narrowly, by a reading that may be older than the word.
    Unsure,
    /// The quota changed between loads.
    Torn,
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
    match attempt(word, slots, clock, &verb, false) {
        Attempt::Done(out) => Some(out),
        Attempt::Again(why) => out_of_line(move || retry(word, slots, clock, verb, why)),
    }
}

/// Runs a slow path out of line, with its result in a place of its own. A plain call would share one
/// place in memory with the fast path, whose result then cannot stay in registers.
#[inline(always)]
pub(crate) fn out_of_line<T>(slow: impl FnOnce() -> T) -> T {
    #[cold]
    #[inline(never)]
    fn run<T>(slow: impl FnOnce() -> T, out: &mut Option<T>) {
        *out = Some(slow());
    }
    let mut out = None;
    run(slow, &mut out);
    out.expect("`run` has set it")
}

fn retry<C: Clock + ?Sized, T>(
    word: &AtomicU64,
    slots: &Slots,
    clock: &C,
    verb: impl Fn(Balance) -> Step<T>,
    mut why: Again,
) -> Option<T> {
    // Only before the first retry, so no call steps aside twice.
    if matches!(why, Again::Lost(gap) if gap <= BACK_TO_BACK) && cfg!(not(tokenwell_loom)) {
        let start = Instant::now();
        while start.elapsed() < TURN {
            std::hint::spin_loop();
        }
    }
    while !matches!(why, Again::Retired) {
        match attempt(word, slots, clock, &verb, matches!(why, Again::Unsure)) {
            Attempt::Done(out) => return Some(out),
            Attempt::Again(next) => why = next,
        }
    }
    None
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
        Loaded::Torn => return Attempt::Again(Again::Torn),
        Loaded::Retired => return Attempt::Again(Again::Retired),
    };
    // The clock is read after the word. The other way round, a thread that read it later could
    // commit first, and this one would see a balance a hair too low and refuse a valid request.
    let now = if ordered { clock.now_nanos_ordered() } else { clock.now_nanos() };
    match verb(Balance::read(seen, scale, now)) {
        Step::Write(next, out) => {
            let stamp = now.wrapping_add(std::ptr::from_ref(word).addr() as u64);
            // Release pairs with the word's load in `Slots::load`. Acquire pairs with the write that
            // a waiter makes on joining, so that a verb which follows it sees the waiter and
            // re-times it. Relaxed on failure: the value is not used.
            if word.compare_exchange(seen.0, next.0, Ordering::AcqRel, Ordering::Relaxed).is_err() {
                return Attempt::Again(Again::Lost(stamp.wrapping_sub(LAST_WRITE.with(Cell::get))));
            }
            LAST_WRITE.with(|last| last.set(stamp));
            Attempt::Done(out)
        }
        Step::Short(_, out) if ordered => {
            CONFIRMED.with(|confirmed| confirmed.set(seen.0));
            Attempt::Done(out)
        }
        Step::Short(units, _)
            if units as u64 <= scale.speed >> NARROW && CONFIRMED.with(Cell::get) != seen.0 =>
        {
            Attempt::Again(Again::Unsure)
        }
        Step::Keep(out) | Step::Short(_, out) => Attempt::Done(out),
    }
}
