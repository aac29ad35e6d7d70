//! What a limiter answers while Redis cannot.

use std::num::NonZeroU32;
use std::sync::{Arc, OnceLock};

use super::error::Error;
use super::script::{Op, Verb};
use crate::local::keyed::KeyedLimiter;
use crate::quota::{Quota, YEAR};
use crate::verdict::{Denied, Granted, Reason, Standing};

/// What a limiter does with a call that ends in [`Error::Outage`]. Other errors always reach the
/// caller, and more than the capacity is always refused.
///
/// ```no_run
/// use std::num::NonZeroU32;
/// use tokenwell::redis::{OnOutage, RedisLimiter};
///
/// # async fn run() -> Result<(), Box<dyn std::error::Error>> {
/// let replicas = NonZeroU32::new(4).unwrap();
/// let limiter = RedisLimiter::connect("redis://127.0.0.1", "100/s".parse()?)
///     .await?
///     .on_outage(OnOutage::Share(replicas))
///     .on_hidden_error(|error| eprintln!("limiting to 25/s in process: {error}"));
/// # Ok(()) }
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnOutage {
    /// Return the error.
    #[default]
    Fail,
    /// Report as a full bucket would, and remember nothing.
    Allow,
    /// Report from a bucket in this process with one in so many parts of the capacity (at least 1)
    /// and of the rate. A request too large for that share gets the error.
    Share(NonZeroU32),
}

type Hook = Arc<dyn Fn(&Error) + Send + Sync>;

#[derive(Default)]
pub(super) struct Fallback {
    policy: OnOutage,
    hook: Option<Hook>,
    shares: OnceLock<KeyedLimiter<String>>,
}

impl Fallback {
    pub(super) fn with_policy(&self, policy: OnOutage) -> Self {
        Self { policy, hook: self.hook.clone(), shares: OnceLock::new() }
    }

    pub(super) fn with_hook(&self, hook: Hook) -> Self {
        Self { hook: Some(hook), ..self.with_policy(self.policy) }
    }

    /// Shows the user an error that no caller will see.
    pub(super) fn reveal(&self, error: &Error) {
        if let Some(hook) = &self.hook {
            hook(error);
        }
    }

    fn covers(&self, error: &Error) -> bool {
        self.policy != OnOutage::Fail && matches!(error, Error::Outage(_))
    }

    /// The in-process buckets and their share of `quota`, if that is the policy.
    fn share(&self, quota: Quota) -> Option<(&KeyedLimiter<String>, Quota)> {
        let OnOutage::Share(parts) = self.policy else { return None };
        let capacity = (quota.capacity() / u64::from(parts.get())).max(1);
        // Just above the slowest rate that a quota of this capacity may have.
        let slowest = (capacity as f64 / 10.0).max(1.0) * 1.000_001e9 / YEAR as f64;
        let rate = (quota.tokens_per_second() / f64::from(parts.get())).max(slowest);
        // Only an unlimited quota has no share.
        let share = Quota::new(capacity, rate).unwrap_or(quota);
        Some((self.shares.get_or_init(|| KeyedLimiter::new(share)), share))
    }
}

/// A bucket as its fallback sees it.
pub(super) struct Local<'a> {
    pub(super) fallback: &'a Fallback,
    pub(super) key: &'a str,
    pub(super) quota: Quota,
}

/// Answers a request, to take or only to check, that ended in `error`.
#[cold]
pub(super) fn request(
    costs: &[(Local<'_>, u64)],
    verb: Verb,
    error: Error,
) -> Result<Granted, Error> {
    if !matches!(error, Error::Outage(_)) {
        return Err(error);
    }
    let mut granted = Granted::UNLIMITED;
    let mut shares = Vec::new();
    for (index, (bucket, tokens)) in costs.iter().enumerate() {
        let quota = bucket.quota;
        let Some(left) = quota.capacity().checked_sub(*tokens) else {
            let standing = Standing::timed(0, quota.capacity(), 0);
            return Err(Denied::after(Reason::ExceedsCapacity, standing, 0).of_limit(index).into());
        };
        match bucket.fallback.share(quota) {
            Some((limiter, share)) => shares.push((index, limiter.bucket_with(bucket.key, share))),
            None if quota.is_unlimited() => {}
            None => {
                let full_after = (*tokens as f64 / quota.tokens_per_second() * 1e9) as i64;
                let standing = Standing::timed(left, quota.capacity(), full_after);
                granted = granted.or_tighter(Granted(standing));
            }
        }
    }
    let limited = || costs.iter().filter(|cost| !cost.0.quota.is_unlimited());
    if limited().any(|cost| !cost.0.fallback.covers(&error)) {
        return Err(error);
    }
    let local: Vec<_> = shares.iter().map(|(index, share)| share.cost(costs[*index].1)).collect();
    let verdict = match (verb, &*shares) {
        (Verb::Check, [(index, share)]) => share.check(costs[*index].1),
        _ => crate::limiter::AllOf::new(local).try_acquire(),
    };
    let verdict = match verdict {
        // "Never" would be untrue: Redis may grant it later.
        Err(denied) if denied.reason() == Reason::ExceedsCapacity => return Err(error),
        Err(denied) => Err(denied.of_limit(shares[denied.limit_index()].0).into()),
        Ok(share) => Ok(granted.or_tighter(share)),
    };
    limited().for_each(|cost| cost.0.fallback.reveal(&error));
    verdict
}

/// Answers any other operation that ended in `error`, with the tokens taken and the balance.
#[cold]
pub(super) fn operation(bucket: Local<'_>, op: Op, error: Error) -> Result<(u64, f64), Error> {
    let (fallback, quota) = (&bucket.fallback, bucket.quota);
    if !fallback.covers(&error) {
        return Err(error);
    }
    fallback.reveal(&error);
    let n = op.amount.abs() as u64;
    let Some((limiter, share)) = fallback.share(quota) else {
        return Ok((n.min(quota.capacity()), quota.capacity() as f64));
    };
    // A balance that is set is the whole limit's, so this process has its part of it.
    let part = (n as f64 * share.capacity() as f64 / quota.capacity() as f64) as u64;
    let (share, mut got) = (limiter.bucket_with(bucket.key, share), 0);
    match op.verb {
        Verb::UpTo => got = share.try_acquire_up_to(n),
        Verb::Add if op.amount < 0.0 => share.charge(n),
        Verb::Add => share.refund(n),
        Verb::Set => share.set_available(part),
        Verb::Lower => share.lower_to(part),
        Verb::Pause => share.pause_for(std::time::Duration::from_micros(n)),
        Verb::Take | Verb::Check | Verb::Gate | Verb::Commit => {}
    }
    Ok((got, share.available()))
}
