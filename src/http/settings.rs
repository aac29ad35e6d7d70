//! A layer's settings, and the two steps that they govern: asking the limiter, and acting on its
//! verdict.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use bytes::Bytes;
use http::request::Parts;
use http::{HeaderMap, HeaderName, Response};

use super::client_ip::Proxies;
use super::decision::{Asked, Decision};
use super::headers::LimitHeaders;
use super::response;
use super::rule::Rule;
use crate::limiter::dynamic::{
    Address, Answer, DEFAULT_IPV6_PREFIX, DEFAULT_RULE, Key, Limiter, Refusal, When,
};
use crate::verdict::Granted;

type ChooseRule = dyn Fn(&Parts, Option<IpAddr>) -> Rule + Send + Sync;
type OnDecision = dyn Fn(Decision<'_>) + Send + Sync;
type Respond = dyn Fn(Decision<'_>, Response<Bytes>) -> Response<Bytes> + Send + Sync;

#[derive(Clone)]
pub(super) struct Settings {
    pub(super) limiter: Arc<dyn Limiter>,
    pub(super) name: &'static str,
    pub(super) proxies: Proxies,
    pub(super) ipv6_prefix: u8,
    pub(super) key_header: Option<HeaderName>,
    pub(super) rule: Option<Arc<ChooseRule>>,
    pub(super) hooks: Vec<Arc<OnDecision>>,
    pub(super) respond: Option<Arc<Respond>>,
    pub(super) limit_headers: bool,
    pub(super) dry_run: bool,
}

impl Settings {
    pub(super) fn new(limiter: Arc<dyn Limiter>) -> Self {
        Self {
            limiter,
            name: DEFAULT_RULE,
            proxies: Proxies::none(),
            ipv6_prefix: DEFAULT_IPV6_PREFIX,
            key_header: None,
            rule: None,
            hooks: Vec::new(),
            respond: None,
            limit_headers: true,
            dry_run: false,
        }
    }

    /// Fills in what the request claims, and puts that to the limiter unless it is exempt.
    #[inline(always)]
    pub(super) fn ask(
        &self,
        rule: Rule,
        request: &HeaderMap,
        client: Option<Address>,
        asked: &mut Asked,
    ) -> Answer<'static> {
        if rule.exempt {
            return Answer(When::Never);
        }
        (asked.rule, asked.cost) = (rule.name.unwrap_or(self.name), rule.cost);
        let key = match rule.key.unwrap_or_else(|| self.key(request, client)) {
            Ok(key) => key,
            Err(_) if !self.limiter.is_keyed() => Key::EVERYONE,
            Err(refusal) => return Answer::now(Err(refusal)),
        };
        let key = asked.key.insert(key.in_rule(asked.rule));
        self.limiter.decide(key, rule.cost, rule.quota.as_ref())
    }

    /// The key of a request whose rule chose none.
    #[inline(always)]
    fn key(&self, headers: &HeaderMap, client: Option<Address>) -> Result<Key, Refusal> {
        let Some(name) = &self.key_header else {
            let Some(client) = client else { return Err(Refusal::NoPeerAddress) };
            return Ok(Key::network(client, self.ipv6_prefix));
        };
        // With two lines, a client could show the limiter one key and the authenticator another.
        let mut lines = headers.get_all(name).iter().map(|line| str::from_utf8(line.as_bytes()));
        match (lines.next(), lines.next()) {
            (Some(Ok(text)), None) if !text.is_empty() => Key::text(text),
            _ => Err(Refusal::BadKeyHeader(name.clone())),
        }
    }

    /// Reports the decision. Gives the headers for the inner service's response, or the response
    /// that takes its place.
    #[inline(always)]
    pub(super) fn enforce(
        &self,
        asked: &Asked,
        verdict: Option<Result<&Granted, &Refusal>>,
        request: &HeaderMap,
    ) -> Result<Option<LimitHeaders>, Response<Bytes>> {
        let decision = Decision { asked, verdict, dry_run: self.dry_run };
        self.hooks.iter().for_each(|hook| hook(decision));
        match verdict.filter(|_| !self.dry_run) {
            Some(Ok(granted)) if self.limit_headers => Ok(LimitHeaders::of(granted)),
            Some(Err(refusal)) => Err(self.refuse(decision, refusal, request)),
            _ => Ok(None),
        }
    }

    fn refuse(
        &self,
        decision: Decision<'_>,
        refusal: &Refusal,
        request: &HeaderMap,
    ) -> Response<Bytes> {
        let grpc = response::grpc_content_type(request);
        let standard = || {
            let mut response = match grpc {
                Some(content_type) => response::grpc(refusal, content_type),
                None => response::problem(refusal, Some(decision.rule())),
            };
            if let (true, Refusal::Denied(denied)) = (self.limit_headers, refusal)
                && let Some(headers) = LimitHeaders::of(&Granted::new(denied.standing))
            {
                headers.write(&mut response);
            }
            response
        };
        let Some(respond) = &self.respond else { return standard() };
        let replaced = respond(decision, standard());
        let readable = grpc.is_none() || replaced.headers().contains_key(response::GRPC_STATUS);
        if readable { replaced } else { standard() }
    }
}

impl fmt::Debug for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Settings")
            .field("name", &self.name)
            .field("proxies", &self.proxies)
            .field("ipv6_prefix", &self.ipv6_prefix)
            .field("key_header", &self.key_header)
            .field("limit_headers", &self.limit_headers)
            .field("dry_run", &self.dry_run)
            .finish_non_exhaustive()
    }
}
