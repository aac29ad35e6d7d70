//! The service that [`RateLimitLayer`](super::RateLimitLayer) makes, and its future.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use crossbeam_utils::CachePadded;
use http::{Request, Response};
use pin_project_lite::pin_project;
use tower_service::Service;

use super::body::ResponseBody;
use super::decision::Asked;
use super::headers::LimitHeaders;
use super::rule::Rule;
use super::settings::Settings;
use crate::limiter::dynamic::{Address, Answer, When};

/// axum clones a service for every request. The padding keeps the settings, which every thread
/// reads, off the line of that reference count.
pub(super) type SharedSettings = Arc<CachePadded<Settings>>;

/// A service behind a [`RateLimitLayer`](super::RateLimitLayer). It is ready when the inner service
/// is, and its errors are the inner service's: a refusal is a response.
#[derive(Clone, Debug)]
pub struct RateLimit<S> {
    pub(super) inner: S,
    pub(super) settings: SharedSettings,
}

impl<S, B, R> Service<Request<B>> for RateLimit<S>
where
    S: Service<Request<B>, Response = Response<R>> + Clone,
{
    type Response = Response<ResponseBody<R>>;
    type Error = S::Error;
    type Future = ResponseFuture<S, B>;

    #[inline]
    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    #[inline]
    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        let settings = &self.settings;
        let client = settings.proxies.resolve(&mut request);
        let mut asked = Asked { rule: settings.name, key: None, cost: 0 };
        // Two calls, so that the first is compiled for the rule that it knows.
        let answer = match &settings.rule {
            None => settings.ask(Rule::new(), request.headers(), client, &mut asked),
            Some(choose) => {
                let (parts, body) = request.into_parts();
                let rule = choose(&parts, client.map(Address::ip));
                request = Request::from_parts(parts, body);
                settings.ask(rule, request.headers(), client, &mut asked)
            }
        };
        let verdict = match &answer.0 {
            When::Now(verdict) => Some(verdict.as_ref()),
            When::Later(_) => return self.defer(request, asked, answer),
            When::Never => None,
        };
        match settings.enforce(&asked, verdict, request.headers()) {
            Ok(headers) => ResponseFuture {
                stage: Stage::Serving { future: self.inner.call(request), headers },
            },
            Err(response) => ResponseFuture { stage: Stage::Refused { response: Some(response) } },
        }
    }
}

/// Takes the service that was polled ready, and leaves a clone, which may not be.
pub(super) fn take_ready<S: Clone>(service: &mut S) -> S {
    let clone = service.clone();
    std::mem::replace(service, clone)
}

impl<S> RateLimit<S> {
    /// Holds the request until a limiter in another process has answered.
    #[inline(never)]
    fn defer<B>(
        &mut self,
        request: Request<B>,
        asked: Asked,
        answer: Answer<'static>,
    ) -> ResponseFuture<S, B>
    where
        S: Service<Request<B>> + Clone,
    {
        let (inner, settings) = (take_ready(&mut self.inner), self.settings.clone());
        let held = Some(Box::new((Self { inner, settings }, request, asked)));
        ResponseFuture { stage: Stage::Deciding { answer, held } }
    }
}

pin_project! {
    /// The response of a [`RateLimit`] service.
    pub struct ResponseFuture<S: Service<Request<B>>, B> {
        #[pin]
        stage: Stage<S, B>,
    }
}

pin_project! {
    #[project = StageProjection]
    enum Stage<S: Service<Request<B>>, B> {
        Deciding { answer: Answer<'static>, held: Option<Box<(RateLimit<S>, Request<B>, Asked)>> },
        Serving { #[pin] future: S::Future, headers: Option<LimitHeaders> },
        Refused { response: Option<Response<Bytes>> },
    }
}

impl<S, B, R> Future for ResponseFuture<S, B>
where
    S: Service<Request<B>, Response = Response<R>>,
{
    type Output = Result<Response<ResponseBody<R>>, S::Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        const COMPLETED: &str = "a ResponseFuture was polled after it completed";
        let mut stage = self.project().stage;
        loop {
            match stage.as_mut().project() {
                StageProjection::Deciding { answer, held } => {
                    let verdict = ready!(Pin::new(answer).poll(context));
                    let (RateLimit { mut inner, settings }, request, asked) =
                        *held.take().expect(COMPLETED);
                    match settings.enforce(&asked, Some(verdict.as_ref()), request.headers()) {
                        Ok(headers) => {
                            stage.set(Stage::Serving { future: inner.call(request), headers })
                        }
                        Err(response) => {
                            return Poll::Ready(Ok(response.map(ResponseBody::refusal)));
                        }
                    }
                }
                StageProjection::Serving { future, headers } => {
                    let mut response = ready!(future.poll(context))?;
                    if let Some(headers) = headers {
                        headers.write(&mut response);
                    }
                    return Poll::Ready(Ok(response.map(ResponseBody::inner)));
                }
                StageProjection::Refused { response } => {
                    let response = response.take().expect(COMPLETED);
                    return Poll::Ready(Ok(response.map(ResponseBody::refusal)));
                }
            }
        }
    }
}

impl<S: Service<Request<B>>, B> fmt::Debug for ResponseFuture<S, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
