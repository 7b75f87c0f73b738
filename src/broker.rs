//! Starting and stopping a broker.
//!
//! The stages are: check the host and the configuration, assemble security, bind every listener,
//! serve HTTP, lock the store, start the shards, start replication. The store comes late so that a
//! taken port leaves no files, and HTTP early so that `/live` answers during recovery.

use std::error::Error;
use std::fmt;
use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::{Duration, Instant};

use millrace_shards::{Endpoint, Handle, Listeners, Node, Security, Store};
use prometheus_client::registry::Registry;
use tempfile::TempDir;
use tracing::{info, warn};

use crate::config::{Advertised, Config};
use crate::host::{Host, is_in_memory};
use crate::http;
use crate::plan::{Binding, Plan};
use crate::report::ShutdownReport;
use crate::shutdown::{Component, ShutdownStack};
use crate::status::Status;

/// The kernel takes a killed process's io_uring down in the background, and its pending accepts
/// hold the port meanwhile. A restart must outwait that.
const BIND_TIMEOUT: Duration = Duration::from_secs(3);
/// For each connection, beyond what is in flight.
const UNSENT_BYTES_MAX: libc::c_int = 128 << 10;

type Cause = Box<dyn Error + Send + Sync>;

/// A running broker. Dropping it shuts it down, and discards the report.
pub struct Broker {
    addresses: Addresses,
    pub(crate) shards: Handle,
    started: ShutdownStack,
    shutdown_deadline: Duration,
    /// The files of a temporary broker. They go after the shutdown.
    pub(crate) directory: Option<TempDir>,
}

/// Where a broker listens, with real ports in place of port 0. `None` is a listener that is off.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Addresses {
    /// Wire v2.
    pub wire: Option<SocketAddr>,
    /// The Kafka protocol.
    pub kafka: Option<SocketAddr>,
    /// `/live`, `/ready` and `/writable`.
    pub health: Option<SocketAddr>,
    /// `/metrics`.
    pub metrics: Option<SocketAddr>,
    /// The internal listener, for the other nodes of a cluster.
    pub cluster: Option<SocketAddr>,
}

/// A start that failed, and how the undoing of its earlier stages went.
#[derive(Debug, thiserror::Error)]
#[error("cannot start: {cause}; cleanup: {cleanup}")]
#[non_exhaustive]
pub struct StartError {
    /// The original error: a [`ConfigError`](crate::ConfigError) if a setting was refused.
    #[source]
    pub cause: Box<dyn Error + Send + Sync>,
    /// What had been started, and whether it stopped.
    pub cleanup: ShutdownReport,
}

impl Broker {
    /// Starts a broker, and returns once it has recovered its store and accepts requests.
    /// A node of a cluster may still be fenced then: `/ready` and `/writable` tell.
    ///
    /// This raises the process's soft limits on descriptors and locked memory. It installs no
    /// signal handler, logger or panic hook: see [`logging`](crate::logging).
    pub fn start(config: &Config) -> Result<Self, StartError> {
        Self::start_with(config, |_| (), || ())
    }

    /// Like [`Broker::start`], but calls `on_bound` before recovery, which may take a while, and
    /// `on_recovered` after it, before the node meets any other.
    pub fn start_with(
        config: &Config,
        on_bound: impl FnOnce(Addresses),
        on_recovered: impl FnOnce(),
    ) -> Result<Self, StartError> {
        let mut started = ShutdownStack::default();
        let shutdown_deadline = config.shutdown_deadline();
        match run_stages(config, &mut started, on_bound, on_recovered) {
            Ok((addresses, shards)) => Ok(Self {
                addresses,
                shards,
                directory: None,
                started,
                shutdown_deadline,
            }),
            Err(cause) => {
                let cleanup = started.stop_all(Instant::now() + shutdown_deadline);
                Err(StartError { cause, cleanup })
            }
        }
    }

    /// Where the broker listens.
    pub fn addresses(&self) -> Addresses {
        self.addresses
    }

    /// Stops admission, answers waiting requests, flushes and checkpoints, all within
    /// `broker.shutdown_deadline`.
    pub fn shutdown(self) -> ShutdownReport {
        let deadline = Instant::now() + self.shutdown_deadline;
        self.shutdown_by(deadline)
    }

    /// Like [`Broker::shutdown`], with the caller's deadline.
    pub fn shutdown_by(mut self, deadline: Instant) -> ShutdownReport {
        self.started.stop_all(deadline)
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        let _ = self
            .started
            .stop_all(Instant::now() + self.shutdown_deadline);
    }
}

impl fmt::Debug for Broker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Broker")
            .field("addresses", &self.addresses)
            .finish_non_exhaustive()
    }
}

fn run_stages(
    config: &Config,
    started: &mut ShutdownStack,
    on_bound: impl FnOnce(Addresses),
    on_recovered: impl FnOnce(),
) -> Result<(Addresses, Handle), Cause> {
    let began = Instant::now();
    let mut plan = Plan::new(config, &Host::prepare()?)?;
    info!(
        version = env!("CARGO_PKG_VERSION"),
        cores = ?plan.options.cores,
        memory_bytes = plan.options.memory_bytes,
        metadata_dir = ?config.metadata_dir(),
        data_dir = ?config.data_dir(),
        "starting"
    );

    let (mut registry, has_tls) = (Registry::default(), plan.certificates.is_some());
    let security = Security::start(plan.certificates, &plan.options.cores, &mut registry)?;
    started.push(Component::Security(security));

    let optional = |binding: Option<Binding>| binding.map(|b| bind(config, b)).transpose();
    let wire = optional(plan.wire)?;
    started.push(Component::Listeners);
    let (kafka, health, metrics, internal) = (
        optional(plan.kafka)?,
        optional(plan.health)?,
        optional(plan.metrics)?,
        optional(plan.internal)?,
    );
    let address =
        |listener: &Option<TcpListener>| listener.as_ref().map(TcpListener::local_addr).transpose();
    let addresses = Addresses {
        wire: address(&wire)?,
        kafka: address(&kafka)?,
        health: address(&health)?,
        metrics: address(&metrics)?,
        cluster: address(&internal)?,
    };
    let cluster = plan.cluster.as_ref().zip(addresses.cluster);
    plan.options.cluster = cluster.map(|(cluster, bound)| cluster.options(bound.port()));
    let listeners = Listeners {
        wire: wire
            .map(|wire| endpoint(wire, &config.advertise))
            .transpose()?,
        kafka: kafka
            .map(|kafka| endpoint(kafka, &config.kafka_advertise))
            .transpose()?,
    };

    let status = Arc::new(Status::new());
    if health.is_some() || metrics.is_some() {
        started.push(Component::Http(http::Server::start(
            health,
            metrics,
            status.clone(),
        )?));
    }
    on_bound(addresses);

    let store = Store::open(config.metadata_dir(), config.data_dir())?;
    for (key, dir) in [
        ("broker.metadata_dir", config.metadata_dir()),
        ("store.data_dir", config.data_dir()),
    ] {
        if is_in_memory(dir) {
            warn!(
                ?dir,
                "{key} is in memory: acknowledged writes will not survive a reboot"
            );
        }
    }
    let security = started.security().expect("it was recorded first");
    let credentials = plan.cluster.map(|cluster| cluster.credentials);
    let node = Node::start(
        plan.options,
        &store,
        listeners,
        credentials,
        security,
        &mut registry,
    );
    started.push(Component::Store(store));
    let node = node?;
    let shards = node.handle();
    status.set_running(shards.clone(), registry);
    started.push(Component::Shards(node, status.clone()));
    on_recovered();

    if let Some(listener) = internal {
        let started = shards.start_replication(listener);
        started.map_err(|error| format!("replication did not start: {error}"))?;
    }
    started.push(Component::Replication(shards.clone(), status));
    if !has_tls && shards.has_users() {
        warn_of_clear_tokens(addresses);
    }
    info!(elapsed = ?began.elapsed(), "ready");
    Ok((addresses, shards))
}

fn warn_of_clear_tokens(addresses: Addresses) {
    let exposed = [addresses.wire, addresses.kafka].into_iter().flatten();
    for address in exposed.filter(|address| !address.ip().is_loopback()) {
        warn!(%address, "tokens will cross the network in clear; set security.tls_cert and tls_key");
    }
}

/// Binds without SO_REUSEPORT, so that a port held by another broker is an error.
fn bind(config: &Config, Binding { key, address }: Binding) -> Result<TcpListener, Cause> {
    let give_up = Instant::now() + BIND_TIMEOUT;
    let listener = loop {
        match TcpListener::bind(address) {
            Ok(listener) => break listener,
            Err(error) if error.kind() == ErrorKind::AddrInUse && Instant::now() < give_up => {
                std::thread::sleep(Duration::from_millis(5));
            }
            Err(error) => {
                let problem = format!("cannot listen on {address}: {error}");
                return Err(config.refuse(key, problem).into());
            }
        }
    };
    // The kernel lowers the backlog to net.core.somaxconn.
    rustix::net::listen(&listener, i32::MAX)?;
    Ok(listener)
}

/// Left alone, the kernel takes megabytes of replies for each client that does not read, which
/// costs a shard time and is in no budget. Accepted sockets inherit the limit.
fn limit_unsent(listener: &TcpListener) -> std::io::Result<()> {
    let option = (libc::IPPROTO_TCP, libc::TCP_NOTSENT_LOWAT);
    millrace_runtime::uring::set_socket_option(listener, option, UNSENT_BYTES_MAX)
}

fn endpoint(listener: TcpListener, advertised: &Option<Advertised>) -> std::io::Result<Endpoint> {
    limit_unsent(&listener)?;
    let bound = listener.local_addr()?;
    let (host, port) = match advertised {
        Some(advertised) => (
            advertised.host.clone(),
            advertised.port.unwrap_or(bound.port()),
        ),
        None => (bound.ip().to_string(), bound.port()),
    };
    Ok(Endpoint {
        listener,
        host,
        port,
    })
}
