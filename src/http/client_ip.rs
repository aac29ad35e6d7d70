//! Who sent a request: the peer, or the client that trusted proxies name.

use std::net::{IpAddr, SocketAddr};

use axum::extract::connect_info::MockConnectInfo;
use axum::extract::{ConnectInfo, FromRequestParts};
use http::request::Parts;
use http::{Extensions, HeaderMap, HeaderName, Request};
use ipnet::IpNet;

use super::error::{BadSetting, LayerError};
use super::hops;
use crate::limiter::dynamic::{Address, Refusal};

/// The client's address as the layer resolved it: the one that
/// [trusted proxies](super::RateLimitLayer::trust_proxies) forwarded, or else the peer's. It is
/// never IPv4-mapped. In axum it is an extractor.
///
/// ```
/// use axum::{Router, routing::get};
/// use tokenwell::http::ClientIp;
///
/// let app: Router = Router::new().route("/", get(async |ClientIp(ip)| ip.to_string()));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ClientIp(pub IpAddr);

/// The extension that a layer with trusted proxies leaves. A layer without them leaves none, which
/// saves every request an allocation.
#[derive(Clone, Copy)]
struct Resolved(Address);

impl ClientIp {
    /// The client of the request that has these extensions, for hyper and tonic handlers. `None` if
    /// the server gave no peer address.
    ///
    /// ```
    /// # use {std::net::SocketAddr, tokenwell::http::ClientIp};
    /// let mut request = http::Request::new(());
    /// request.extensions_mut().insert("[::ffff:192.0.2.1]:5000".parse::<SocketAddr>()?);
    /// assert_eq!(ClientIp::of(request.extensions()), Some(ClientIp("192.0.2.1".parse()?)));
    /// # Ok::<(), std::net::AddrParseError>(())
    /// ```
    #[inline]
    pub fn of(extensions: &Extensions) -> Option<Self> {
        client(extensions).map(|client| Self(client.ip()))
    }
}

impl<S: Sync> FromRequestParts<S> for ClientIp {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Refusal> {
        Self::of(&parts.extensions).ok_or(Refusal::NoPeerAddress)
    }
}

#[inline(always)]
fn client(extensions: &Extensions) -> Option<Address> {
    extensions.get().map(|&Resolved(client)| client).or_else(|| peer(extensions))
}

/// The other end of the connection, from wherever the server puts it.
#[inline(always)]
fn peer(extensions: &Extensions) -> Option<Address> {
    let peer = extensions.get().map(|ConnectInfo::<SocketAddr>(peer)| peer);
    #[cfg(feature = "tonic")]
    let peer = peer.or_else(|| {
        extensions.get::<tonic::transport::server::TcpConnectInfo>()?.remote_addr.as_ref()
    });
    match peer.or_else(|| extensions.get()) {
        Some(peer) => Some(peer.ip().into()),
        None => unusual_peer(extensions).map(|peer| peer.ip().into()),
    }
}

#[cold]
fn unusual_peer(extensions: &Extensions) -> Option<SocketAddr> {
    let peer = extensions.get().map(|&MockConnectInfo(peer)| peer);
    // Where the program does its own TLS, the address is in a type that exists only with tonic's
    // TLS features, so tonic must do the looking.
    #[cfg(feature = "tonic")]
    let peer = peer.or_else(|| {
        tonic::Request::from_parts(Default::default(), extensions.clone(), ()).remote_addr()
    });
    peer
}

/// The proxies whose word is taken, and the one header that they write.
#[derive(Clone, Debug)]
pub(super) struct Proxies {
    trusted: Vec<IpNet>,
    pub(super) header: HeaderName,
}

impl Proxies {
    pub(super) fn none() -> Self {
        Self { trusted: Vec::new(), header: HeaderName::from_static("x-forwarded-for") }
    }

    /// Adds an address or a network.
    pub(super) fn trust(&mut self, text: &str) -> Result<(), LayerError> {
        let written = text.trim();
        let network = (written.parse().or_else(|_| written.parse::<IpAddr>().map(IpNet::from)))
            .map_err(|_| BadSetting::NotANetwork(text.to_owned()))?;
        // Addresses are unmapped before they are compared, so networks must be too.
        let network = match (network, network.network().to_canonical()) {
            (IpNet::V6(mapped), v4 @ IpAddr::V4(_)) => {
                IpNet::new_assert(v4, mapped.prefix_len() - 96)
            }
            _ => network,
        };
        if network.prefix_len() == 0 {
            return Err(BadSetting::TrustsEveryone(text.to_owned()).into());
        }
        self.trusted.push(network);
        Ok(())
    }

    /// The client's address, which [`ClientIp::of`] gives from now on.
    #[inline(always)]
    pub(super) fn resolve<B>(&self, request: &mut Request<B>) -> Option<Address> {
        if self.trusted.is_empty() {
            return client(request.extensions());
        }
        let client = self.walk(peer(request.extensions())?.ip(), request.headers()).into();
        request.extensions_mut().insert(Resolved(client));
        Some(client)
    }

    /// Each trusted hop vouches for the one to its left. Where it names no address the walk ends at
    /// that proxy: skipping the entry would reach text that the client wrote.
    fn walk(&self, peer: IpAddr, headers: &HeaderMap) -> IpAddr {
        let (mut client, mut hops) = (peer, hops::from_the_right(headers, &self.header));
        while self.trusted.iter().any(|network| network.contains(&client))
            && let Some(Some(hop)) = hops.next()
        {
            client = hop;
        }
        client
    }
}
