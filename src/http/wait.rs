//! The layer for outgoing requests, which waits where the other refuses.

use std::fmt;
use std::sync::Arc;
use std::task::{Context, Poll};

use http::Request;
use http::request::Parts;
use tower_layer::Layer;
use tower_service::Service;

use super::rule::Rule;
use super::service::take_ready;
use crate::limiter::dynamic::{BoxError, BoxFuture, DEFAULT_RULE, Key, Limiter};
use crate::wait::Wait;

/// Holds each of a client's requests back until it has its tokens. Every clone shares the limit,
/// and all requests share one key unless a [rule](Self::rule) says otherwise.
///
/// Requests wait as the limiter's own `acquire` does: in this process, first come, first served,
/// and one that is dropped while waiting takes nothing. The inner service is made ready first, so
/// a request leaves the moment that it is granted. Responses are untouched. A request that cannot
/// be granted is not sent, and fails with a boxed [`Refusal`](super::Refusal).
///
/// ```
/// use std::convert::Infallible;
///
/// use tokenwell::{Quota, TokenBucket, http::WaitLayer};
/// use tower::{ServiceBuilder, ServiceExt};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
/// let start = std::time::Instant::now();
/// let client = ServiceBuilder::new()
///     .layer(WaitLayer::new(TokenBucket::new(Quota::new(1, 100.0)?)))
///     .service_fn(async |_| Ok::<_, Infallible>("sent"));
/// for _ in 0..4 {
///     client.clone().oneshot(http::Request::new(())).await?;
/// }
/// assert!(start.elapsed().as_millis() >= 29);
/// # Ok(()) }
/// ```
#[derive(Clone)]
#[must_use]
pub struct WaitLayer {
    limiter: Arc<dyn Limiter>,
    rule: Arc<dyn Fn(&Parts) -> Rule + Send + Sync>,
    wait: Wait,
}

impl WaitLayer {
    /// A layer that waits on `limiter` for one token a request, for as long as it takes.
    pub fn new(limiter: impl Limiter) -> Self {
        Self { limiter: Arc::new(limiter), rule: Arc::new(|_| Rule::new()), wait: Wait::forever() }
    }

    /// Sets a longest wait, or the urgent lane.
    ///
    /// ```
    /// # use {std::time::Duration, tokenwell::{Quota, TokenBucket, Wait, http::WaitLayer}};
    /// let orders = WaitLayer::new(TokenBucket::new(Quota::per_second(10)?));
    /// let cancels = orders.clone().wait(Wait::up_to(Duration::from_secs(1)).urgent());
    /// # Ok::<(), tokenwell::QuotaError>(())
    /// ```
    pub fn wait(self, wait: Wait) -> Self {
        Self { wait, ..self }
    }

    /// Lets `choose` exempt each request or set its key, cost or quota.
    ///
    /// ```
    /// # use tokenwell::{KeyedLimiter, Quota, http::{Rule, WaitLayer}};
    /// let per_host = WaitLayer::new(KeyedLimiter::new(Quota::per_second(2)?))
    ///     .rule(|request| Rule::new().key(request.uri.host().unwrap_or_default()));
    /// # Ok::<(), tokenwell::QuotaError>(())
    /// ```
    pub fn rule(self, choose: impl Fn(&Parts) -> Rule + Send + Sync + 'static) -> Self {
        Self { rule: Arc::new(choose), ..self }
    }
}

impl fmt::Debug for WaitLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WaitLayer").field("wait", &self.wait).finish_non_exhaustive()
    }
}

impl<S> Layer<S> for WaitLayer {
    type Service = Waiting<S>;

    fn layer(&self, inner: S) -> Waiting<S> {
        Waiting { inner, layer: self.clone() }
    }
}

/// A client behind a [`WaitLayer`].
#[derive(Clone, Debug)]
pub struct Waiting<S> {
    inner: S,
    layer: WaitLayer,
}

impl<S, B> Service<Request<B>> for Waiting<S>
where
    S: Service<Request<B>, Future: Send, Error: Into<BoxError>> + Clone + Send + 'static,
    B: Send + 'static,
{
    type Response = S::Response;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<S::Response, BoxError>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.inner.poll_ready(context).map_err(Into::into)
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let (parts, body) = request.into_parts();
        let rule = (self.layer.rule)(&parts);
        let (limiter, wait) = (self.layer.limiter.clone(), self.layer.wait);
        let mut inner = take_ready(&mut self.inner);
        Box::pin(async move {
            if !rule.exempt {
                let key = rule.key.unwrap_or(Ok(Key::EVERYONE))?;
                let key = key.in_rule(rule.name.unwrap_or(DEFAULT_RULE));
                limiter.wait(&key, rule.cost, rule.quota.as_ref(), wait).await?;
            }
            inner.call(Request::from_parts(parts, body)).await.map_err(Into::into)
        })
    }
}
