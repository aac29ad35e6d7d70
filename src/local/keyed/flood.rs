//! How long an idle key is kept.

/// How long a key has been idle before it is dropped, in nanoseconds. A busy key under a generous
/// quota is idle between its calls, and would otherwise be dropped and added all the time.
pub(super) const GRACE: u64 = 250_000_000;

/// The same during a flood of keys that are used once. It keeps them few enough to stay in cache.
const BRIEF_GRACE: u64 = 5_000_000;

/// Tells such a flood by watching whether one dropped key comes back.
#[derive(Default)]
pub(super) struct Flood {
    is_on: bool,
    /// The watched key's hash, and when it was dropped.
    watched: Option<(u64, u64)>,
}

impl Flood {
    #[inline]
    pub(super) fn added(&mut self, hash: u64) {
        self.is_on &= self.watched.take_if(|(watched, _)| *watched == hash).is_none();
    }

    pub(super) fn dropped(&mut self, hash: u64, now: u64) {
        self.watched.get_or_insert((hash, now));
    }

    pub(super) fn grace(&mut self, now: u64) -> u64 {
        self.is_on |=
            self.watched.take_if(|(_, since)| now.saturating_sub(*since) >= GRACE).is_some();
        if self.is_on { BRIEF_GRACE } else { GRACE }
    }
}
