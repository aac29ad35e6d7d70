//! Everything that one bucket owns.

use super::waiters::Waiters;
use crate::clock::Clock;
use crate::quota::Scale;
use crate::sync::{AtomicU64, const_fn};
use crate::word::{Balance, Slots, Step, Word, cas};

/// Everything that one bucket owns.
#[derive(Debug)]
pub(crate) struct BucketState {
    pub(crate) word: AtomicU64,
    pub(crate) slots: Slots,
    pub(crate) waiters: Waiters,
}

impl BucketState {
    const_fn! {
        /// A bucket that starts from `word`, which is under `scale`.
        #[inline]
        pub(crate) fn new(word: Word, scale: Scale, max_waiters: u32) -> Self {
            Self {
                word: AtomicU64::new(word.in_generation(0).0),
                slots: Slots::new(scale),
                waiters: Waiters::new(max_waiters),
            }
        }
    }

    /// Runs `verb` on a state that is owned or pinned.
    pub(crate) fn update<T>(&self, clock: &dyn Clock, verb: impl Fn(Balance) -> Step<T>) -> T {
        cas::update(&self.word, (&self.slots, clock), verb).expect(NEVER_RETIRED)
    }

    /// Moves to `scale`. The caller holds the setters' lock, and reviews the waiters after it.
    pub(crate) fn rescale(
        &self,
        clock: &dyn Clock,
        scale: Scale,
        convert: impl Fn(Balance, usize) -> Balance,
    ) {
        let generation = self.slots.stage(scale);
        self.update(clock, |old| Step::Write(convert(old, generation).word(), ()));
    }
}

pub(crate) const NEVER_RETIRED: &str = "a word that is owned, pinned or locked is not retired";

/// A [`BucketState`] that cannot be retired while this is held.
pub(crate) enum Pinned<'a> {
    Lone(&'a BucketState),
    #[cfg(feature = "keyed")]
    Key(std::sync::Arc<dyn AsRef<BucketState> + Send + Sync>),
}

impl std::ops::Deref for Pinned<'_> {
    type Target = BucketState;

    fn deref(&self) -> &BucketState {
        match self {
            Self::Lone(state) => state,
            #[cfg(feature = "keyed")]
            Self::Key(key) => (**key).as_ref(),
        }
    }
}
