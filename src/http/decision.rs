//! What hooks are told about one request.

use crate::limiter::dynamic::{Key, Refusal};
use crate::verdict::Granted;

/// What a layer decided about one request. In a dry run, it is what would have been enforced.
///
/// ```
/// # use tokenwell::{Quota, http::RateLimitLayer};
/// let limit = RateLimitLayer::per_ip(Quota::per_second(5)?).on_decision(|decision| {
///     if let (Some(key), Some(refusal)) = (decision.key(), decision.refusal()) {
///         eprintln!("{key:?} asked {} for {}: {refusal}", decision.rule(), decision.cost());
///     }
/// });
/// # Ok::<(), tokenwell::QuotaError>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Decision<'a> {
    pub(super) asked: &'a Asked,
    /// `None` if exempt.
    pub(super) verdict: Option<Result<&'a Granted, &'a Refusal>>,
    pub(super) dry_run: bool,
}

/// What a request asked for.
#[derive(Debug)]
pub(super) struct Asked {
    pub(super) rule: &'static str,
    pub(super) key: Option<Key>,
    pub(super) cost: u64,
}

impl<'a> Decision<'a> {
    /// The name that the request's [`Rule`](super::Rule) chose, or else the
    /// [layer's](super::RateLimitLayer::name).
    pub fn rule(&self) -> &'static str {
        self.asked.rule
    }

    /// A label for metrics: `"granted"`, `"denied"`, `"exempt"`, `"outage"`, or `"invalid"` for any
    /// other [`Refusal`].
    pub fn outcome(&self) -> &'static str {
        match self.verdict {
            None => "exempt",
            Some(Ok(_)) => "granted",
            Some(Err(Refusal::Denied(_))) => "denied",
            Some(Err(Refusal::Outage(_))) => "outage",
            Some(Err(_)) => "invalid",
        }
    }

    /// The bucket that was asked; `None` if the request was exempt or had no key. A key from a
    /// header may be a secret.
    pub fn key(&self) -> Option<&'a Key> {
        self.asked.key.as_ref()
    }

    /// The tokens asked for; 0 if the request was exempt.
    pub fn cost(&self) -> u64 {
        self.asked.cost
    }

    /// The grant, if tokens were taken.
    pub fn granted(&self) -> Option<&'a Granted> {
        self.verdict?.ok()
    }

    /// Why the request was refused, if it was.
    pub fn refusal(&self) -> Option<&'a Refusal> {
        self.verdict?.err()
    }

    /// Whether the request goes on whatever was decided.
    pub fn is_dry_run(&self) -> bool {
        self.dry_run
    }
}
