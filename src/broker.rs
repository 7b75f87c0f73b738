//! Starting and stopping a broker.
//!
//! The stages are: check the host and the configuration, assemble security, bind every listener,
//! serve HTTP, lock the store, start the shards, start replication. The store comes late so that a
//! taken port leaves no files, and HTTP early so that `/live` answers during recovery.

use std::error::Error;
use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use millrace_shards::{Certificates, Handle, Node, Security, Store};
use millrace_state::cluster::Listener;
use prometheus_client::registry::Registry;
use tempfile::TempDir;
use tracing::{info, warn};

use crate::config::{Cluster, Config};
use crate::host::{Host, is_in_memory};
use crate::http;
use crate::listeners::Binding;
use crate::plan::Plan;
use crate::report::ShutdownReport;
use crate::rotation::Rotation;
use crate::shutdown::{Component, ShutdownStack};
use crate::status::Status;

type Cause = Box<dyn Error + Send + Sync>;

/// A running broker. Dropping it shuts it down, and discards the report.
pub struct Broker {
    addresses: Addresses,
    listeners: Vec<BoundListener>,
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
    /// RocketMQ's remoting protocol.
    pub rocketmq: Option<SocketAddr>,
    /// RocketMQ's gRPC protocol.
    pub rocketmq_grpc: Option<SocketAddr>,
    /// `/live`, `/ready` and `/writable`.
    pub health: Option<SocketAddr>,
    /// `/metrics`.
    pub metrics: Option<SocketAddr>,
    /// The internal listener, for the other nodes of a cluster.
    pub cluster: Option<SocketAddr>,
}

/// A listener that is on.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BoundListener {
    /// `wire`, `kafka`, `rocketmq`, `rocketmq-grpc`, `cluster`, `health`, `metrics`, or the name of
    /// one of `[[listeners]]`.
    pub name: String,
    /// With a real port in place of port 0.
    pub address: SocketAddr,
}

impl Addresses {
    fn of(listeners: &[BoundListener]) -> Self {
        let find = |name| Some(listeners.iter().find(|it| it.name == name)?.address);
        Self {
            wire: find("wire"),
            kafka: find("kafka"),
            rocketmq: find("rocketmq"),
            rocketmq_grpc: find("rocketmq-grpc"),
            health: find("health"),
            metrics: find("metrics"),
            cluster: find("cluster"),
        }
    }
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
        on_bound: impl FnOnce(&[BoundListener]),
        on_recovered: impl FnOnce(),
    ) -> Result<Self, StartError> {
        let mut started = ShutdownStack::default();
        let shutdown_deadline = config.shutdown_deadline();
        match run_stages(config, &mut started, on_bound, on_recovered) {
            Ok((listeners, shards)) => Ok(Self {
                addresses: Addresses::of(&listeners),
                listeners,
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

    /// Every listener that is on, those of `[[listeners]]` too.
    pub fn listeners(&self) -> &[BoundListener] {
        &self.listeners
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
    on_bound: impl FnOnce(&[BoundListener]),
    on_recovered: impl FnOnce(),
) -> Result<(Vec<BoundListener>, Handle), Cause> {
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

    let (mut registry, mut planned) = (Registry::default(), plan.listeners);
    let sets = planned.certificates.iter_mut();
    Certificates::register(sets.chain(&mut planned.metrics_certificates), &mut registry);
    let security = Security::start(
        planned.certificates,
        plan.logins,
        &plan.options.cores,
        &mut registry,
    )?;
    started.push(Component::Security(security));

    started.push(Component::Listeners);
    let (mut endpoints, mut bound, mut exposed) = (Vec::new(), Vec::new(), Vec::new());
    for client in &planned.clients {
        let (endpoint, address) = client.bind(config)?;
        let Listener {
            name,
            protocol,
            has_tls: tls,
            address: advertised,
        } = endpoint.listener.clone();
        let optional_tls = (!tls && client.certificates.is_some()).then_some(true);
        info!(listener = name, %address, %protocol, %advertised, tls, optional_tls, "listening");
        if !tls && !address.ip().is_loopback() {
            exposed.push((address, client.entry.key("tls")));
        }
        bound.push(BoundListener { name, address });
        endpoints.push(endpoint);
    }
    let mut bind = |name: &str, binding: &Option<Binding>| {
        let socket = binding.as_ref().map(|it| it.bind(config)).transpose()?;
        Ok::<_, Cause>(socket.map(|(socket, address)| {
            info!(listener = name, %address, "listening");
            let name = name.into();
            bound.push(BoundListener { name, address });
            socket
        }))
    };
    let internal = bind("cluster", &planned.internal)?;
    let health = bind("health", &planned.health)?;
    let metrics = bind("metrics", &planned.metrics)?;
    let addresses = Addresses::of(&bound);
    let cluster = plan.cluster.as_ref().zip(addresses.cluster);
    plan.options.cluster = cluster.map(|(cluster, bound)| cluster.options(bound.port()));
    if let (Some(address), None) = (addresses.metrics, &planned.metrics_certificates)
        && !address.ip().is_loopback()
    {
        exposed.push((address, "observability.metrics_tls".into()));
    }

    let status = Arc::new(Status::new());
    if health.is_some() || metrics.is_some() {
        started.push(Component::Http(http::Server::start(
            health,
            metrics,
            planned.metrics_certificates,
            status.clone(),
        )?));
    }
    on_bound(&bound);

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
    let credentials = plan.cluster.as_ref().map(|it| it.credentials.clone());
    let refusal_without_users = config
        .security
        .refuse_without_users(&config.origins, &plan.options.users);
    let node = Node::start(
        plan.options,
        &store,
        endpoints,
        credentials,
        security,
        &mut registry,
    );
    started.push(Component::Store(store));
    let node = node?;
    let shards = node.handle();
    started.push(Component::Shards(node, status.clone()));
    if let Some(Cluster {
        files, contents, ..
    }) = plan.cluster
    {
        let rotation = Rotation::start(files, contents, shards.clone(), &mut registry)?;
        started.push(Component::Rotation(rotation));
    }
    // A node of a cluster may yet learn of users from the others, so it only logs their lack.
    if let Some(refusal) = refusal_without_users
        && addresses.cluster.is_none()
        && !shards.has_users()
    {
        return Err(refusal.into());
    }
    status.set_running(shards.clone(), registry);
    on_recovered();

    if let Some(listener) = internal {
        let started = shards.start_replication(listener);
        started.map_err(|error| format!("replication did not start: {error}"))?;
    }
    started.push(Component::Replication(shards.clone(), status));
    if !exposed.is_empty() && shards.has_users() {
        for (address, key) in exposed {
            warn!(%address, "tokens will cross the network in clear; set security.tls_cert and tls_key, and {key} = true");
        }
    }
    info!(elapsed = ?began.elapsed(), "ready");
    Ok((bound, shards))
}
