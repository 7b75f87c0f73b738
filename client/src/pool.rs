//! The connections to the brokers, and calls over them with retries, redirects and failover.
//!
//! A call has a connection to itself, so dropping its future disturbs no other.
//!
//! A slow reply may be a long poll or a busy disk. So a node that has been silent for a while is
//! probed on another connection, and is abandoned only if it fails the probe or has lost its quorum.

use std::future::pending;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;
use std::{fmt, io};

use async_io::Timer;
use bytes::Bytes;
use futures_lite::future::or;
use millrace_model::Outcome;
use millrace_wire::v2::{Command, OkLine, RequestWriter};

use crate::config::Config;
use crate::connection::{Address, Connection, exchange};
use crate::dial::dial;
use crate::error::Error;
use crate::nodes::{Nodes, Route};
use crate::retry::{Retries, within};
use crate::sync::lock;

/// What every feature sends its requests through. Clones are cheap and share their connections.
#[derive(Clone)]
pub(crate) struct Pool(Arc<Shared>);

struct Shared {
    config: Config,
    nodes: Mutex<Nodes>,
}

/// When a call may be sent again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Repeat {
    /// Running it twice does no harm.
    Always,
    /// Only if it certainly had no effect.
    IfNotAccepted,
    /// Only at once, to a node that the refusal names. The caller handles other failures.
    IfRedirected,
}

impl Pool {
    /// Tries each server once, and learns the other nodes from the first that answers.
    pub async fn connect(config: Config) -> Result<Self, Error> {
        let nodes = Mutex::new(Nodes::new(&config.servers));
        let pool = Self(Arc::new(Shared { config, nodes }));
        let mut connection = pool.connection(&None).await?;
        let listed = pool.list_nodes(&mut connection);
        // If this fails, so will the first call, which retries.
        if within(pool.config().connect_timeout, listed).await.is_ok() {
            pool.nodes().keep(connection);
        }
        Ok(pool)
    }

    /// The settings in use.
    pub fn config(&self) -> &Config {
        &self.0.config
    }

    pub(crate) fn nodes(&self) -> MutexGuard<'_, Nodes> {
        lock(&self.0.nodes)
    }

    /// Sends a CRQ2 request and returns its reply.
    pub(crate) async fn call(
        &self,
        command: Command,
        repeat: Repeat,
        fields: impl FnOnce(&mut RequestWriter<'_>),
    ) -> Result<Bytes, Error> {
        let mut payload = Vec::new();
        fields(&mut RequestWriter::new(&mut payload));
        let [reply] = self.call_raw(command, repeat, &payload).await?;
        Ok(reply)
    }

    /// As [`Pool::call`], to the node that coordinates `group`. It adds the field `group`.
    pub(crate) async fn call_group(
        &self,
        group: &str,
        command: Command,
        repeat: Repeat,
        fields: impl FnOnce(&mut RequestWriter<'_>),
    ) -> Result<Bytes, Error> {
        let mut payload = Vec::new();
        fields(RequestWriter::new(&mut payload).field("group", group));
        let mut route = self.nodes().coordinator(group);
        let result = self.call_at(&mut route, command, repeat, &payload).await;
        self.nodes().set_coordinator(group, route);
        result.map(|[reply]| reply)
    }

    /// Sends any request whose success is `FRAMES` frames long.
    pub(crate) async fn call_raw<const FRAMES: usize>(
        &self,
        command: Command,
        repeat: Repeat,
        payload: &[u8],
    ) -> Result<[Bytes; FRAMES], Error> {
        self.call_at(&mut None, command, repeat, payload).await
    }

    /// Leaves in `route` the node that the last redirect named, unless that has failed since.
    pub(crate) async fn call_at<const FRAMES: usize>(
        &self,
        route: &mut Route,
        command: Command,
        repeat: Repeat,
        payload: &[u8],
    ) -> Result<[Bytes; FRAMES], Error> {
        let mut retries = Retries::new(self.config());
        loop {
            let attempt = within(retries.time_left(), self.attempt(route, command, payload));
            let error = match attempt.await {
                Ok(frames) => return Ok(frames),
                Err(Error::Timeout(_)) => {
                    *route = None;
                    return Err(Error::Timeout(self.config().request_timeout));
                }
                Err(error) => error,
            };
            if error.is_retryable() {
                *route = self.follow(&error);
            }
            let may_repeat = match repeat {
                Repeat::Always => true,
                Repeat::IfNotAccepted => error.outcome() == Outcome::NotAccepted,
                Repeat::IfRedirected => retries.can_redirect(&error, route),
            };
            if !may_repeat {
                return Err(error);
            }
            retries.before_retry(error, route).await?;
        }
    }

    pub(crate) async fn attempt<const FRAMES: usize>(
        &self,
        route: &Route,
        command: Command,
        payload: &[u8],
    ) -> Result<[Bytes; FRAMES], Error> {
        let mut connection = self.connection(route).await?;
        let address = connection.address().clone();
        let exchange = async {
            if self.nodes().take_refresh() {
                // The request has not left, so its outcome is known.
                let listed = within(
                    self.config().failover_timeout,
                    self.list_nodes(&mut connection),
                );
                listed
                    .await
                    .map_err(|error| Error::unreachable(&address, error))?;
            }
            self.with_failover(&address, exchange(&mut connection, command, payload))
                .await
        };
        let result = exchange.await;
        if let Err(error) = &result {
            self.note_failure(&address, error);
        }
        if matches!(result, Ok(_) | Err(Error::Broker(_))) {
            self.nodes().keep(connection);
        }
        result
    }

    /// A connection for the caller to keep. Without a route, each node is tried once.
    pub(crate) async fn connection(&self, route: &Route) -> Result<Connection, Error> {
        let addresses = match route {
            Some(address) => vec![address.clone()],
            None => self.nodes().in_order(),
        };
        let config = self.config();
        let limit = match self.nodes().is_cluster() {
            true => config.connect_timeout.min(config.failover_timeout),
            false => config.connect_timeout,
        };
        let mut failure = Error::Invalid("no server address is configured".into());
        for address in addresses {
            if let Some(connection) = self.nodes().take_idle(&address) {
                return Ok(connection);
            }
            match dial(config, &address, limit).await {
                Ok(connection) => return Ok(connection),
                // Every node would refuse these credentials, and each try is slowed.
                Err(error @ Error::Broker(_)) if !error.is_retryable() => return Err(error),
                Err(error) => failure = error,
            }
            self.nodes().mark_lost(&address);
        }
        Err(failure)
    }

    /// Learns the cluster's members. Says whether the node is cut off from most of them.
    pub(crate) async fn list_nodes(&self, connection: &mut Connection) -> Result<bool, Error> {
        let mut payload = Vec::new();
        RequestWriter::new(&mut payload);
        let [reply] = match exchange(connection, Command::LIST_NODES, &payload).await {
            // A node that refuses is still alive.
            Err(Error::Broker(_)) => return Ok(false),
            reply => reply?,
        };
        let line = OkLine::decode(&reply)?;
        self.nodes().replace(line.get("nodes").unwrap_or_default());
        Ok(line.get("cut_off") == Some("true"))
    }

    /// Where `error` says to go, unless that node has just been lost.
    pub(crate) fn follow(&self, error: &Error) -> Route {
        let (address, mut nodes) = (error.redirect()?, self.nodes());
        let address = nodes.learn(&address);
        (!nodes.is_suspect(&address)).then_some(address)
    }

    /// Has other nodes tried first, if `error` may be this one's fault.
    pub(crate) fn note_failure(&self, address: &str, error: &Error) {
        match error {
            Error::Connect { .. } | Error::Disconnected { .. } | Error::Timeout(_) => {
                self.nodes().mark_lost(address);
            }
            _ if error.is_node_local() => _ = self.nodes().deprioritize(address),
            _ => {}
        }
    }

    /// How long a node may be silent before it is probed.
    pub(crate) fn probe_delay(&self) -> Duration {
        self.config().failover_timeout / 3
    }

    /// Waits for `work`, but fails early if the node at `address` fails a probe.
    pub(crate) async fn with_failover<T>(
        &self,
        address: &Address,
        work: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let failed = async {
            if !self.nodes().is_cluster() {
                return pending().await;
            }
            Timer::after(self.probe_delay()).await;
            Err(self.probe(address).await)
        };
        or(work, failed).await
    }

    /// Probes a silent node repeatedly, and resolves once it should be abandoned.
    pub(crate) async fn probe(&self, address: &Address) -> Error {
        let limit = self.config().failover_timeout - self.probe_delay();
        let route = Some(address.clone());
        let cause = loop {
            let check = async {
                let mut connection = self.connection(&route).await?;
                let is_cut_off = self.list_nodes(&mut connection).await?;
                self.nodes().keep(connection);
                Ok(is_cut_off)
            };
            match within(limit, check).await {
                Ok(true) if self.nodes().deprioritize(address) => {
                    break "it is cut off from its cluster";
                }
                Ok(_) | Err(Error::Broker(_)) => {}
                // A node that is stopping takes no connections, and still answers on those it has.
                Err(error) if error.is_refused_connection() => {}
                Err(_) => break "it has stopped answering",
            }
            Timer::after(self.probe_delay()).await;
        };
        Error::Disconnected {
            address: address.to_string(),
            source: io::Error::new(io::ErrorKind::TimedOut, cause).into(),
        }
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.config().servers.fmt(f)
    }
}
