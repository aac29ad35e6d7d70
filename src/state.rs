//! Where a bucket's word lives, and the verbs that must take account of those who wait on it.

use std::ops::Deref;
use std::sync::Arc;

use crossbeam_utils::CachePadded;

use crate::balance::{Balance, Step};
use crate::cas;
use crate::clock::Clock;
use crate::line::Line;
use crate::quota::Quota;
use crate::slots::Slots;
use crate::sync::{AtomicU64, Mutex, lock};
use crate::verdict::{Denied, Verdict};

/// Everything that one bucket owns. In this order, the word and what takers only read are more
/// than a cache line apart.
#[derive(Debug)]
#[repr(C)]
pub struct State {
    slots: Slots,
    pub(crate) line: Line,
    /// The setters' lock, which takers never touch.
    quota: Mutex<Quota>,
    pub(crate) word: AtomicU64,
}

impl State {
    /// A full bucket.
    pub(crate) fn new(quota: Quota, now: u64) -> Self {
        Self {
            slots: Slots::new(quota.scale),
            line: Line::new(),
            quota: Mutex::new(quota),
            word: AtomicU64::new(Balance::full(0, quota.scale, now).word().0),
        }
    }

    #[inline(always)]
    pub(crate) fn cell(&self) -> Cell<'_> {
        Cell { word: &self.word, slots: &self.slots, state: Some(self) }
    }

    /// Runs `verb` on a state that is owned or pinned.
    pub(crate) fn update<T>(&self, clock: &dyn Clock, verb: impl Fn(Balance) -> Step<T>) -> T {
        self.cell().update(clock, verb).expect(NEVER_RETIRED)
    }

    pub(crate) fn quota(&self) -> Quota {
        *lock(&self.quota)
    }

    /// Moves to `quota`, taking the new balance from `convert`, which has the signature of
    /// [`Balance::convert`].
    pub(crate) fn set_quota(&self, clock: &dyn Clock, quota: Quota, convert: Convert) {
        let mut current = lock(&self.quota);
        if std::mem::replace(&mut *current, quota) == quota {
            return;
        }
        let generation = self.slots.stage(quota.scale);
        self.update(clock, |old| Step::Write(convert(old, generation, quota.scale).word(), ()));
        drop(current);
        self.review_waiters(clock);
    }
}

pub(crate) type Convert = fn(Balance, usize, crate::scale::Scale) -> Balance;

const NEVER_RETIRED: &str = "only a key that nobody has pinned is retired";

/// A word and the quotas that it names. Each method returns `None` if the word is retired.
#[derive(Clone, Copy, Debug)]
pub struct Cell<'a> {
    pub(crate) word: &'a AtomicU64,
    pub(crate) slots: &'a Slots,
    /// `None` for an ordinary key, which is a bare word that nobody waits on.
    pub(crate) state: Option<&'a State>,
}

impl Cell<'_> {
    #[inline(always)]
    pub(crate) fn update<C: Clock + ?Sized, T>(
        self,
        clock: &C,
        verb: impl Fn(Balance) -> Step<T>,
    ) -> Option<T> {
        cas::update(self.word, self.slots, clock, verb)
    }

    /// Decides on `n` tokens, leaving waiters theirs. `finish` sees the balance decided on.
    #[inline(always)]
    pub(crate) fn take<T>(
        self,
        clock: &impl Clock,
        n: u64,
        finish: impl Fn(Balance, Step<Verdict>) -> Step<T>,
    ) -> Option<T> {
        match self.state {
            Some(state) if !state.line.is_open() => Self::take_behind(state, clock, n, finish),
            _ => self.update(
                clock,
                #[inline(always)]
                move |balance| finish(balance, balance.take(n)),
            ),
        }
    }

    #[cold]
    #[inline(never)]
    fn take_behind<T>(
        state: &State,
        clock: &impl Clock,
        n: u64,
        finish: impl Fn(Balance, Step<Verdict>) -> Step<T>,
    ) -> Option<T> {
        let line = &state.line;
        state.cell().update(clock, |balance| {
            finish(balance, balance.take_behind(n, line.reserved(), line.paused_for(balance.now)))
        })
    }

    #[inline]
    pub(crate) fn take_up_to(self, clock: &impl Clock, n: u64) -> Option<u64> {
        self.update(clock, |balance| match self.state {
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
    ) -> Option<()> {
        let slack = self.state.map_or(0, |state| state.line.slack());
        self.update(clock, |balance| verb(balance.banked(slack)))?;
        if let Some(state) = self.state.filter(|state| state.line.reserved() > 0) {
            state.retime_waiters(clock);
        }
        Some(())
    }
}

/// A [`State`] that cannot be retired while this is held.
#[derive(Debug)]
pub enum Pinned<'a> {
    Borrowed(&'a State),
    Shared(Arc<State>),
}

impl Deref for Pinned<'_> {
    type Target = State;

    fn deref(&self) -> &State {
        match self {
            Self::Borrowed(state) => state,
            Self::Shared(state) => state,
        }
    }
}

/// What a [`TokenBucket`](crate::TokenBucket) keeps its word in: [`Own`], or a key of a keyed
/// limiter. It cannot be named or implemented outside this crate.
pub trait Storage: Sync {
    /// Runs `op` on the bucket's word, again if that was retired. If there is no room for a new
    /// word, `refuse` gives the result; without it, room is made, so that no debt is lost.
    fn visit<T>(
        &self,
        clock: &impl Clock,
        refuse: Option<fn(Denied) -> T>,
        op: impl Fn(Cell<'_>) -> Option<T>,
    ) -> T;

    /// The bucket as a whole state that can be waited on. Only if `may_refuse` can this fail.
    fn pin(&self, clock: &impl Clock, may_refuse: bool) -> Result<Pinned<'_>, Denied>;

    fn quota(&self) -> Quota;
}

/// The storage of a bucket that stands alone, on cache lines of its own.
#[derive(Debug)]
pub struct Own(pub(crate) CachePadded<State>);

impl Storage for Own {
    #[inline(always)]
    fn visit<T>(
        &self,
        _: &impl Clock,
        _: Option<fn(Denied) -> T>,
        op: impl Fn(Cell<'_>) -> Option<T>,
    ) -> T {
        op(self.0.cell()).expect(NEVER_RETIRED)
    }

    fn pin(&self, _: &impl Clock, _: bool) -> Result<Pinned<'_>, Denied> {
        Ok(Pinned::Borrowed(&self.0))
    }

    fn quota(&self) -> Quota {
        self.0.quota()
    }
}
