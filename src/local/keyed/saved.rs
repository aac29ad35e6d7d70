//! Listing keys with their balances, and putting them back after a restart.

use std::fmt;
use std::hash::BuildHasher;
use std::time::Duration;

use super::key::OwnedKey;
use super::limiter::KeyedLimiter;
use super::map::SHARDS;
use crate::clock::{Clock, nanos};
use crate::quota::Quota;

/// One key as [`KeyedLimiter::save`] lists it. With the feature `serde` it can be stored.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct SavedKey<K> {
    /// The key.
    pub key: K,
    /// Its balance, negative in debt.
    pub available: f64,
    /// The quota that its last call passed, or `None` for the limiter's.
    pub quota: Option<Quota>,
    /// What was left of its pause.
    pub paused_for: Duration,
}

/// A list that [`KeyedLimiter::restore`] did not accept.
///
/// ```
/// # use {std::time::Duration, tokenwell::{KeyedLimiter, SavedKey}};
/// let limiter = KeyedLimiter::<u64>::new("5/h".parse()?);
/// let saved = SavedKey { key: 7, available: f64::NAN, quota: None, paused_for: Duration::ZERO };
/// let error = limiter.restore(&[saved], Duration::ZERO).unwrap_err();
/// assert_eq!(error.to_string(), "saved key 0 has a balance that is not a number");
/// # Ok::<(), tokenwell::QuotaError>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RestoreError {
    index: usize,
}

impl fmt::Display for RestoreError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "saved key {} has a balance that is not a number", self.index)
    }
}

impl std::error::Error for RestoreError {}

impl<K: OwnedKey, C: Clock, S: BuildHasher + Sync> KeyedLimiter<K, C, S> {
    /// Lists every key that is not full or is paused, in no order. Calls may go on meanwhile.
    ///
    /// ```
    /// # use {std::time::Duration, tokenwell::KeyedLimiter};
    /// let logins = KeyedLimiter::<String>::new("5/h".parse()?);
    /// logins.try_acquire("mallory", 5)?;
    /// let saved = logins.save();
    ///
    /// let logins = KeyedLimiter::<String>::new("5/h".parse()?);
    /// logins.restore(&saved, Duration::from_secs(30))?; // the restart took 30 s
    /// assert!(logins.try_acquire("mallory", 1).is_err());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn save(&self) -> Vec<SavedKey<K>> {
        let mut saved = Vec::new();
        for index in 0..SHARDS {
            let guard = &crossbeam_epoch::pin();
            let shard = self.map.lock(index, guard);
            saved.extend(shard.iter().filter_map(|(key, entry)| {
                let (balance, promoted) =
                    (entry.balance(&self.slots, &self.clock, guard), entry.promoted(guard));
                let paused_for =
                    promoted.map_or(0, |promoted| promoted.state.waiters.paused_for(balance.now));
                (balance.units < balance.scale.full() || paused_for > 0).then(|| SavedKey {
                    key: key.clone(),
                    available: balance.tokens().min(f64::MAX),
                    quota: promoted.and_then(|promoted| promoted.quota()),
                    paused_for: Duration::from_nanos(paused_for),
                })
            }));
        }
        saved
    }

    /// Puts back what [`save`](Self::save) listed `elapsed` ago, crediting the refill since.
    ///
    /// It never raises a balance, so it is safe after calls have begun. It may pass the limit on
    /// keys.
    ///
    /// # Errors
    /// If a balance is not a number. Nothing has been restored then.
    pub fn restore(&self, saved: &[SavedKey<K>], elapsed: Duration) -> Result<(), RestoreError> {
        if let Some(index) = saved.iter().position(|saved| saved.available.is_nan()) {
            return Err(RestoreError { index });
        }
        for SavedKey { key, available, quota, paused_for } in saved {
            let bucket = self.lend(key, *quota);
            bucket.adjust(|balance| {
                let then = (available * (1u64 << balance.scale.shift) as f64).floor() as i64;
                balance.lower_to_units(i128::from(then) + balance.scale.refill(nanos(elapsed)))
            });
            if *paused_for > elapsed {
                bucket.pause_for(*paused_for - elapsed);
            }
        }
        Ok(())
    }
}
