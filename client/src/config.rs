//! How a client reaches the brokers.

use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use futures_lite::future::Boxed;
use millrace_model::compression::Codec;

use crate::security::{Credentials, Jwt, Tls};

/// The entry of [`Config::servers`] that stands for a broker in this process.
pub(crate) const IN_PROCESS: &str = "embedded";

/// Opens a connection to a broker in this process.
#[derive(Clone)]
pub(crate) struct Connector(pub Arc<dyn Fn() -> Boxed<io::Result<UnixStream>> + Send + Sync>);

impl fmt::Debug for Connector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(IN_PROCESS)
    }
}

/// Settings shared by everything made from one [`Client`](crate::Client).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// `host:port` of each broker, tried in turn. One node of a cluster is enough to find the rest.
    pub servers: Vec<String>,
    /// With whom every connection logs in. Default: nobody.
    pub credentials: Option<Credentials>,
    /// With what every connection logs in, in place of `credentials`. Default: none.
    pub jwt: Option<Jwt>,
    /// Default: none, so connections are in clear.
    pub tls: Option<Tls>,
    /// Offered for every frame. Default: none.
    pub compression: Codec,
    /// For reaching one address, handshake included. Default: 5 s.
    pub connect_timeout: Duration,
    /// For one call with its retries, and for a silent connection. Default: 30 s.
    pub request_timeout: Duration,
    /// In a cluster, how long a node may show no sign of life before it is left. Default: 1.5 s.
    pub failover_timeout: Duration,
    /// The first pause before a retry; later ones grow. Default: 20 ms.
    pub backoff_min: Duration,
    /// The longest pause before a retry. Default: 1 s.
    pub backoff_max: Duration,
    pub(crate) connector: Option<Connector>,
}

impl Config {
    /// The defaults, for these brokers.
    pub fn new(servers: impl IntoIterator<Item = impl ToString>) -> Self {
        Self {
            servers: servers.into_iter().map(|s| s.to_string()).collect(),
            credentials: None,
            jwt: None,
            tls: None,
            compression: Codec::None,
            connect_timeout: Duration::from_secs(5),
            request_timeout: Duration::from_secs(30),
            failover_timeout: Duration::from_millis(1500),
            backoff_min: Duration::from_millis(20),
            backoff_max: Duration::from_secs(1),
            connector: None,
        }
    }

    /// For the embedded broker. `connect` fails with `NotConnected` once that has stopped.
    #[doc(hidden)]
    pub fn in_process(
        connect: impl Fn() -> Boxed<io::Result<UnixStream>> + Send + Sync + 'static,
    ) -> Self {
        Self {
            connector: Some(Connector(Arc::new(connect))),
            ..Self::new([IN_PROCESS])
        }
    }
}
