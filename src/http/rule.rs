//! What a closure may say about one request.

use crate::limiter::dynamic::{Key, Refusal};
use crate::quota::Quota;

/// How one request is limited. Whatever it leaves unsaid is as the layer has it.
///
/// ```
/// use tokenwell::Quota;
/// use tokenwell::http::{RateLimitLayer, Rule};
///
/// let login = Quota::per_minute(5)?;
/// let limit = RateLimitLayer::per_ip(Quota::per_second(100)?).rule(move |request, _client| {
///     match request.uri.path() {
///         "/health" => Rule::exempt(),
///         "/search" => Rule::new().cost(10),
///         "/report" => Rule::new().key("reports"),
///         "/login" => Rule::new().quota("login", login),
///         _ => Rule::new(),
///     }
/// });
/// # Ok::<(), tokenwell::QuotaError>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct Rule {
    pub(super) exempt: bool,
    pub(super) cost: u64,
    pub(super) key: Option<Result<Key, Refusal>>,
    pub(super) name: Option<&'static str>,
    pub(super) quota: Option<Quota>,
}

impl Rule {
    /// One token, from the bucket of the layer's own key, under the limiter's own quota.
    #[inline]
    pub const fn new() -> Self {
        Self { exempt: false, cost: 1, key: None, name: None, quota: None }
    }

    /// No limit. The limiter is not asked, and the request needs no key.
    #[inline]
    pub fn exempt() -> Self {
        Self { exempt: true, ..Self::new() }
    }

    /// Takes `n` tokens in place of one.
    #[inline]
    pub fn cost(self, n: u64) -> Self {
        Self { cost: n, ..self }
    }

    /// Draws on the bucket of `text`. A request whose key is over [`Key::MAX_TEXT`] bytes is refused.
    #[inline]
    pub fn key(self, text: impl AsRef<str>) -> Self {
        Self { key: Some(Key::text(text.as_ref())), ..self }
    }

    /// Puts the request under `quota`, as the rule `name`.
    ///
    /// Each name has its own buckets, so that requests under a generous quota cannot refill a strict
    /// one. A new quota under the same name keeps what was used, as a change of plan should.
    #[inline]
    pub fn quota(self, name: &'static str, quota: Quota) -> Self {
        Self { name: Some(name), quota: Some(quota), ..self }
    }
}

impl Default for Rule {
    fn default() -> Self {
        Self::new()
    }
}
