//! Where a server is, and opening a connection to it.

use std::fmt;
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::io::tcp::TcpSettings;
use redis::sentinel::{Sentinel, SentinelNodeConnectionInfo};
use redis::{
    AsyncConnectionConfig, ConnectionAddr, ConnectionInfo, ErrorKind, IntoConnectionInfo,
    ProtocolVersion, PushInfo, PushKind, RedisResult, TlsMode,
};

use super::error::{Error, Outage};
use super::script::MAX_INSTRUCTIONS;

/// The least time that a handshake is given, however short the deadline of calls.
const HANDSHAKE: Duration = Duration::from_secs(2);

/// One server, or whichever one the sentinels call the primary.
#[derive(Clone)]
pub(super) struct Target {
    /// With sentinels, the host is the name of their primary.
    info: ConnectionInfo,
    sentinels: Vec<ConnectionInfo>,
}

impl Target {
    pub(super) fn parse(url: &str, sentinels: &[String]) -> Result<Self, Error> {
        let info = parse(url)?;
        // Only under RESP3 does the client report that an idle connection has closed.
        let settings = info.redis_settings().clone().set_protocol(ProtocolVersion::RESP3);
        let info = info
            .set_redis_settings(settings)
            .set_tcp_settings(TcpSettings::default().set_nodelay(true));
        let sentinels = sentinels.iter().map(|url| parse(url)).collect::<Result<_, _>>()?;
        Ok(Self { info, sentinels })
    }

    /// Another server with the same credentials. An empty host means this one's.
    pub(super) fn at(&self, new_host: &str, new_port: u16) -> Self {
        let mut address = self.info.addr().clone();
        match &mut address {
            ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } => {
                *port = new_port;
                if !new_host.is_empty() {
                    *host = new_host.to_owned();
                }
            }
            _ => address = ConnectionAddr::Tcp(new_host.to_owned(), new_port),
        }
        Self { info: self.info.clone().set_addr(address), sentinels: Vec::new() }
    }

    pub(super) fn is_same_server(&self, other: &Self) -> bool {
        self.info.addr() == other.info.addr()
    }

    /// Names the server and the database on it.
    pub(super) fn database(&self) -> String {
        let sentinel = self.sentinels.first().map(|it| it.addr().to_string()).unwrap_or_default();
        format!("{self}/{} {sentinel}", self.info.redis_settings().db())
    }

    fn primary_name(&self) -> Option<&str> {
        match self.info.addr() {
            _ if self.sentinels.is_empty() => None,
            ConnectionAddr::Tcp(host, _) | ConnectionAddr::TcpTls { host, .. } => Some(host),
            _ => None,
        }
    }

    /// A connection that never resends a command, and calls `on_close` when it is lost.
    pub(super) async fn dial(
        &self,
        timeout: Duration,
        on_close: impl Fn() + Send + Sync + 'static,
    ) -> Result<MultiplexedConnection, Outage> {
        let on_close = OnClose(on_close);
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(Some(timeout.max(HANDSHAKE)))
            .set_response_timeout(None)
            .set_pipeline_buffer_size(4 * MAX_INSTRUCTIONS)
            .set_push_sender(move |push: PushInfo| {
                if push.kind == PushKind::Disconnection {
                    on_close.call();
                }
                Ok::<(), ()>(())
            });
        let connection = async {
            self.client().await?.get_multiplexed_async_connection_with_config(&config).await
        };
        connection.await.map_err(|error| {
            let mut outage = Outage::new(self, &error);
            outage.rejected = matches!(error.code(), Some("NOAUTH" | "WRONGPASS"))
                || ["switch database", "unknown command"]
                    .iter()
                    .any(|s| error.to_string().contains(s))
                || matches!(
                    error.kind(),
                    ErrorKind::AuthenticationFailed
                        | ErrorKind::InvalidClientConfig
                        | ErrorKind::RESP3NotSupported
                );
            outage
        })
    }

    async fn client(&self) -> RedisResult<redis::Client> {
        let Some(name) = self.primary_name() else { return redis::Client::open(self.info.clone()) };
        let mut primary = SentinelNodeConnectionInfo::default()
            .set_redis_connection_info(self.info.redis_settings().clone())
            .set_tcp_settings(self.info.tcp_settings().clone());
        if matches!(self.info.addr(), ConnectionAddr::TcpTls { .. }) {
            primary = primary.set_tls_mode(TlsMode::Secure);
        }
        Sentinel::build(self.sentinels.clone())?.async_master_for(name, Some(&primary)).await
    }
}

/// Also runs on drop, which is all that happens when a connection's runtime shuts down.
struct OnClose<F: Fn()>(F);

impl<F: Fn()> OnClose<F> {
    fn call(&self) {
        (self.0)();
    }
}

impl<F: Fn()> Drop for OnClose<F> {
    fn drop(&mut self) {
        self.call();
    }
}

fn parse(url: &str) -> Result<ConnectionInfo, Error> {
    // The URL may hold a password, so errors do not repeat it.
    let invalid = |cause: &dyn fmt::Display| Error::Invalid(format!("bad Redis URL: {cause}"));
    if url.starts_with("rediss:") || url.starts_with("valkeys:") {
        #[cfg(not(feature = "redis-tls"))]
        return Err(invalid(&"TLS needs tokenwell's feature `redis-tls`"));
        // This fails only if the program has chosen a provider already.
        #[cfg(feature = "redis-tls")]
        #[allow(deprecated, reason = "a program that wants post-quantum TLS installs its own")]
        let _ = rustls::crypto::ring::default_provider().install_default();
    }
    url.into_connection_info().map_err(|error| invalid(&error))
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.primary_name() {
            Some(name) => write!(f, "the Sentinel primary {name:?}"),
            None => self.info.addr().fmt(f),
        }
    }
}
