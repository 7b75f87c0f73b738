//! Every listener of a node: what is checked before any is bound, and the binding.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::time::{Duration, Instant};

use millrace_shards::{Certificates, Endpoint, TlsSettings};
use millrace_state::cluster::{Address, Listener};
use tracing::warn;

use crate::config::{Config, ConfigError, HostPort, ListenerEntry, TlsMode};

/// The kernel takes a killed process's io_uring down in the background, and its pending accepts
/// hold the port meanwhile. A restart must outwait that.
const BIND_TIMEOUT: Duration = Duration::from_secs(3);
/// For each connection, beyond what is in flight.
const UNSENT_BYTES_MAX: libc::c_int = 128 << 10;

/// An address to bind, and the key that gave it.
#[derive(Clone, Debug)]
pub(crate) struct Binding {
    pub key: String,
    pub address: SocketAddr,
}

/// A client listener to bind.
#[derive(Debug)]
pub(crate) struct ClientBinding {
    pub entry: ListenerEntry,
    pub binding: Binding,
    pub tls: TlsMode,
    /// Its place in [`ListenerPlan::certificates`], if it takes TLS.
    pub certificates: Option<usize>,
}

#[derive(Debug)]
pub(crate) struct ListenerPlan {
    pub clients: Vec<ClientBinding>,
    /// Client listeners with the same settings share a set.
    pub certificates: Vec<Certificates>,
    pub health: Option<Binding>,
    pub metrics: Option<Binding>,
    pub metrics_certificates: Option<Certificates>,
    /// Set on a node of a cluster.
    pub internal: Option<Binding>,
}

impl ListenerPlan {
    pub fn new(config: &Config) -> Result<Self, ConfigError> {
        let optional = |key, address: Option<&HostPort>| {
            (address.map(|address| Binding::resolve(config, key, address))).transpose()
        };
        let metrics_tls = config.metrics_tls()?;
        let mut plan = Self {
            clients: Vec::new(),
            certificates: Vec::new(),
            internal: optional("cluster.listen", config.cluster_listen()?)?,
            health: optional("observability.health_listen", config.health_listen.as_ref())?,
            metrics: optional(
                "observability.metrics_listen",
                config.metrics_listen.as_ref(),
            )?,
            metrics_certificates: metrics_tls.map(|it| load(config, it)).transpose()?,
        };
        for entry in config.client_listeners() {
            let (tls, files) = config.tls_of(&entry)?;
            let client = ClientBinding {
                binding: Binding::resolve(config, &entry.key("listen"), &entry.listen)?,
                certificates: (tls != TlsMode::Off)
                    .then(|| plan.add_certificates(config, &entry, files))
                    .transpose()?,
                tls,
                entry,
            };
            plan.clients.push(client);
        }
        if let Some(settings) = config.default_tls()? {
            let used = plan.certificates.iter().chain(&plan.metrics_certificates);
            if !used
                .filter_map(Certificates::settings)
                .any(|it| it.certificate == settings.certificate)
            {
                load(config, settings)?;
                warn!("no listener uses security.tls_cert");
            }
        }
        plan.check_ports(config)?;
        plan.check_advertised(config)?;
        Ok(plan)
    }

    fn add_certificates(
        &mut self,
        config: &Config,
        entry: &ListenerEntry,
        files: Option<TlsSettings>,
    ) -> Result<usize, ConfigError> {
        let known = (self.certificates.iter()).position(|it| it.settings() == files.as_ref());
        if known.is_none() {
            self.certificates.push(match files {
                Some(settings) => load(config, settings)?,
                None => Certificates::throwaway().map_err(|error| {
                    config.refuse(
                        &entry.key("tls"),
                        format!("cannot make a certificate: {error}"),
                    )
                })?,
            });
        }
        Ok(known.unwrap_or(self.certificates.len() - 1))
    }

    fn check_ports(&self, config: &Config) -> Result<(), ConfigError> {
        let clients = self.clients.iter().map(|client| &client.binding);
        let others = [&self.health, &self.metrics, &self.internal];
        let all = Vec::from_iter(clients.chain(others.into_iter().flatten()));
        for (index, this) in all.iter().enumerate() {
            if let Some(other) = all[..index]
                .iter()
                .find(|b| overlap(b.address, this.address))
            {
                let problem = format!(
                    "{} is also taken by {} ({}); give each listener its own port",
                    this.address, other.key, other.address
                );
                return Err(config.refuse(&this.key, problem));
            }
        }
        Ok(())
    }

    fn check_advertised(&self, config: &Config) -> Result<(), ConfigError> {
        let planned = |client: &ClientBinding| client.listener(client.binding.address);
        for (index, client) in self.clients.iter().enumerate() {
            let (key, address) = (client.entry.key("advertise"), client.binding.address);
            if client.entry.advertise.is_none() && address.ip().is_unspecified() {
                let problem =
                    format!("clients cannot dial the wildcard address {address}; set {key}");
                return Err(config.refuse(&client.binding.key, problem));
            }
            let this = planned(client);
            let mut earlier = self.clients[..index].iter().map(planned);
            if let Some(other) = earlier.find(|other| other.address == this.address)
                && this.is_in_catalog()
                && this.address.port != 0
            {
                let problem = format!(
                    "the listener {} advertises {} too; give each its own address",
                    other.name, this.address
                );
                return Err(config.refuse(&key, problem));
            }
        }
        Ok(())
    }
}

impl ClientBinding {
    /// What it is to its clients, once it is bound at `bound`.
    fn listener(&self, bound: SocketAddr) -> Listener {
        let advertised = self.entry.advertise.as_ref();
        Listener {
            name: self.entry.name.clone(),
            protocol: self.entry.protocol,
            address: Address {
                host: advertised.map_or(bound.ip().to_string(), |it| it.host.clone()),
                port: advertised.and_then(|it| it.port).unwrap_or(bound.port()),
            },
            has_tls: self.tls == TlsMode::Required,
        }
    }

    /// Also returns the address that it got.
    pub fn bind(&self, config: &Config) -> Result<(Endpoint, SocketAddr), ConfigError> {
        let (socket, bound) = self.binding.bind(config)?;
        // Left alone, the kernel takes megabytes of replies for each client that does not read, which
        // costs a shard time and is in no budget. Accepted sockets inherit the limit.
        let option = (libc::IPPROTO_TCP, libc::TCP_NOTSENT_LOWAT);
        millrace_runtime::uring::set_socket_option(&socket, option, UNSENT_BYTES_MAX)
            .map_err(|error| self.binding.refuse(config, error))?;
        let endpoint = Endpoint {
            socket,
            listener: self.listener(bound),
            certificates: self.certificates,
        };
        Ok((endpoint, bound))
    }
}

impl Binding {
    fn resolve(config: &Config, key: &str, name: &HostPort) -> Result<Self, ConfigError> {
        let refuse =
            |why: String| config.refuse(key, format!("cannot resolve {:?}: {why}", name.host));
        let address = (&*name.host, name.port)
            .to_socket_addrs()
            .map_err(|error| refuse(error.to_string()))?
            .min_by_key(SocketAddr::is_ipv6)
            .ok_or_else(|| refuse("it has no address".into()))?;
        let key = key.into();
        Ok(Self { key, address })
    }

    /// Binds without SO_REUSEPORT, so that a port held by another broker is an error. Also returns
    /// the address that it got.
    pub fn bind(&self, config: &Config) -> Result<(TcpListener, SocketAddr), ConfigError> {
        let give_up = Instant::now() + BIND_TIMEOUT;
        let bound = loop {
            match TcpListener::bind(self.address) {
                Err(error) if error.kind() == ErrorKind::AddrInUse && Instant::now() < give_up => {
                    std::thread::sleep(Duration::from_millis(5));
                }
                bound => break bound,
            }
        };
        let listening = bound.and_then(|socket| {
            // The kernel lowers the backlog to net.core.somaxconn.
            rustix::net::listen(&socket, i32::MAX)?;
            socket.local_addr().map(|address| (socket, address))
        });
        listening.map_err(|error| self.refuse(config, error))
    }

    fn refuse(&self, config: &Config, error: io::Error) -> ConfigError {
        let problem = format!("cannot listen on {}: {error}", self.address);
        config.refuse(&self.key, problem)
    }
}

fn load(config: &Config, settings: TlsSettings) -> Result<Certificates, ConfigError> {
    Certificates::load(settings).map_err(|error| config.refuse(&error.key, error.problem))
}

fn overlap(a: SocketAddr, b: SocketAddr) -> bool {
    // The IPv6 wildcard takes IPv4 too.
    let covers =
        |a: SocketAddr, b: SocketAddr| a.ip().is_unspecified() && (a.is_ipv6() || b.is_ipv4());
    a.port() != 0 && a.port() == b.port() && (a.ip() == b.ip() || covers(a, b) || covers(b, a))
}
