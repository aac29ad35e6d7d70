//! One bucket's state, and the verbs that must take account of those who wait on it.

use crate::balance::{Balance, Step};
use crate::cas;
use crate::clock::Clock;
use crate::line::Line;
use crate::scale::Scale;
use crate::slots::Slots;
use crate::sync::AtomicU64;
use crate::verdict::Verdict;

/// Everything that one bucket owns.
#[derive(Debug)]
pub struct State {
    pub(crate) word: AtomicU64,
    pub(crate) slots: Slots,
    pub(crate) line: Line,
}

impl State {
    /// A bucket that holds `balance`, which is in generation 0.
    #[inline]
    pub(crate) fn new(balance: Balance, max_waiters: u32) -> Self {
        Self {
            word: AtomicU64::new(balance.word().0),
            slots: Slots::new(balance.scale),
            line: Line::new(max_waiters),
        }
    }

    #[inline(always)]
    pub(crate) fn cell(&self) -> Cell<'_> {
        Cell { word: &self.word, slots: &self.slots, state: Some(self) }
    }

    /// Runs `verb` on a state that is owned or pinned.
    pub(crate) fn update<T>(&self, clock: &dyn Clock, verb: impl Fn(Balance) -> Step<T>) -> T {
        cas::update(&self.word, &self.slots, clock, verb).expect(NEVER_RETIRED)
    }

    /// Moves to `scale`. The caller holds the setters' lock, and reviews the waiters after it.
    pub(crate) fn rescale(
        &self,
        clock: &dyn Clock,
        scale: Scale,
        convert: fn(Balance, usize, Scale) -> Balance,
    ) {
        let generation = self.slots.stage(scale);
        self.update(clock, |old| Step::Write(convert(old, generation, scale).word(), ()));
    }
}

pub(crate) const NEVER_RETIRED: &str = "a word that is owned, pinned or locked is not retired";

/// A word and the quotas that it names.
#[derive(Clone, Copy, Debug)]
pub struct Cell<'a> {
    pub(crate) word: &'a AtomicU64,
    pub(crate) slots: &'a Slots,
    /// `None` for an ordinary key, which is a bare word that nobody waits on.
    pub(crate) state: Option<&'a State>,
}

/// A verb's result and the clock reading that it saw, or `None` if the word is retired.
pub(crate) type Outcome<T> = Option<(T, u64)>;

impl Cell<'_> {
    #[inline(always)]
    pub(crate) fn update<T>(
        self,
        clock: &impl Clock,
        verb: impl Fn(Balance) -> Step<T>,
    ) -> Outcome<T> {
        cas::update(
            self.word,
            self.slots,
            clock,
            #[inline(always)]
            move |balance| verb(balance).map(|out| (out, balance.now)),
        )
    }

    /// Decides on `n` tokens, leaving waiters theirs. `finish` sees the balance decided on.
    #[inline(always)]
    pub(crate) fn take<T>(
        self,
        clock: &impl Clock,
        n: u64,
        finish: impl Fn(Balance, Step<Verdict>) -> Step<T>,
    ) -> Outcome<T> {
        match self.state {
            Some(state) if !state.line.is_open() => {
                cas::out_of_line(move || Self::take_behind(state, clock, n, finish))
            }
            _ => self.update(
                clock,
                #[inline(always)]
                move |balance| finish(balance, balance.take(n)),
            ),
        }
    }

    fn take_behind<T>(
        state: &State,
        clock: &impl Clock,
        n: u64,
        finish: impl Fn(Balance, Step<Verdict>) -> Step<T>,
    ) -> Outcome<T> {
        let line = &state.line;
        state.cell().update(clock, |balance| {
            finish(balance, balance.take_behind(n, line.reserved(), line.paused_for(balance.now)))
        })
    }

    #[inline]
    pub(crate) fn take_up_to(self, clock: &impl Clock, n: u64) -> Outcome<u64> {
        self.update(clock, move |balance| match self.state {
            Some(state) if state.line.paused_for(balance.now) > 0 => Step::Keep(0),
            state => balance.take_up_to(n, state.map_or(0, |state| state.line.reserved())),
        })
    }

    /// Runs a verb that moves the balance, then re-times those who wait.
    #[inline]
    pub(crate) fn adjust(
        self,
        clock: &impl Clock,
        verb: impl Fn(Balance) -> Step<()>,
    ) -> Outcome<()> {
        let outcome = self.update(clock, move |balance| {
            match self.state.map_or(0, |state| state.line.bank(balance.now)) {
                0 => verb(balance),
                bank => verb(balance.banked(bank)),
            }
        });
        if let Some(state) = self.state.filter(|state| state.line.reserved() > 0) {
            state.retime_waiters(clock);
        }
        outcome
    }
}
