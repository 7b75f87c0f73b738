//! The settings of a broker, and their defaults.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use millrace_shards::Options;
use millrace_state::cluster::ClientProtocol;
use tracing::level_filters::LevelFilter;

use super::listeners::{Entry, TlsFields, TlsMode};
use super::origins::{ConfigError, Origins};
use super::values::{Advertised, HostPort};
use super::{cluster, security};

/// Everything a broker is told at its start. `docs/configuration.md` lists the keys.
///
/// Get one from [`Config::default`], [`Config::from_file`], [`Config::load`], or by parsing TOML text.
#[derive(Clone, Debug)]
pub struct Config {
    pub(crate) listen: Option<HostPort>,
    pub(crate) advertise: Option<Advertised>,
    pub(crate) kafka_listen: Option<HostPort>,
    pub(crate) kafka_advertise: Option<Advertised>,
    /// `None` is whether `[security]` has a certificate, as it is for `kafka_tls`.
    pub(crate) tls: Option<bool>,
    pub(crate) kafka_tls: Option<bool>,
    pub(crate) rocketmq: OwnListener,
    pub(crate) rocketmq_grpc: OwnListener,
    pub(crate) listeners: Vec<Entry>,
    pub(crate) health_listen: Option<HostPort>,
    pub(crate) metrics_listen: Option<HostPort>,
    pub(crate) has_metrics_tls: bool,
    pub(crate) log_level: LevelFilter,
    pub(crate) log_format: LogFormat,
    /// `None` leaves the choice to the host, as it does for `memory_bytes`.
    pub(crate) cores: Option<Vec<usize>>,
    pub(crate) memory_bytes: Option<u64>,
    /// `None` leaves it to the sizes of memory and of a segment.
    pub(crate) flush_bytes_max: Option<usize>,
    /// `None` lets each topic raise the default.
    pub(crate) record_bytes_max: Option<usize>,
    /// The shards' options, but for the cores and the memory.
    pub(crate) options: Options,
    pub(crate) cluster: cluster::Section,
    pub(crate) security: security::Section,
    pub(crate) metadata_dir: PathBuf,
    pub(crate) data_dir: PathBuf,
    pub(super) shutdown_deadline: Duration,
    pub(crate) origins: Origins,
    pub(crate) has_cluster_section: bool,
}

/// The keys in `[broker]` of a listener that is off by default.
#[derive(Clone, Debug, Default)]
pub(crate) struct OwnListener {
    pub listen: Option<HostPort>,
    pub advertise: Option<Advertised>,
    pub tls: Option<TlsMode>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LogFormat {
    Text,
    Json,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            listen: Some(HostPort::loopback(9000)),
            advertise: None,
            kafka_listen: Some(HostPort::loopback(9092)),
            kafka_advertise: None,
            tls: None,
            kafka_tls: None,
            rocketmq: OwnListener::default(),
            rocketmq_grpc: OwnListener::default(),
            listeners: Vec::new(),
            health_listen: Some(HostPort::loopback(9080)),
            metrics_listen: Some(HostPort::loopback(9100)),
            has_metrics_tls: false,
            log_level: LevelFilter::INFO,
            log_format: LogFormat::Text,
            cores: None,
            memory_bytes: None,
            flush_bytes_max: None,
            record_bytes_max: None,
            options: Options::default(),
            cluster: cluster::Section::default(),
            security: security::Section::default(),
            metadata_dir: "millrace-data/metadata".into(),
            data_dir: "millrace-data/log".into(),
            shutdown_deadline: Duration::from_secs(30),
            origins: Origins::default(),
            has_cluster_section: false,
        }
    }
}

impl Config {
    /// The root of the catalog: `broker.metadata_dir`.
    pub fn metadata_dir(&self) -> &Path {
        &self.metadata_dir
    }

    /// The root of the lanes' logs: `store.data_dir`.
    pub fn data_dir(&self) -> &Path {
        &self.data_dir
    }

    /// How long a shutdown may take: `broker.shutdown_deadline`.
    pub fn shutdown_deadline(&self) -> Duration {
        self.shutdown_deadline
    }

    /// An error about `key`, with its line or its variable if it was set.
    pub(crate) fn refuse(&self, key: &str, problem: impl Into<String>) -> ConfigError {
        self.origins.refuse(key, problem)
    }

    /// Those of `[broker]` that are on, and then `[[listeners]]`.
    pub(crate) fn client_listeners(&self) -> Vec<Entry> {
        let (remoting, grpc) = (&self.rocketmq, &self.rocketmq_grpc);
        #[rustfmt::skip]
        let own = [
            (ClientProtocol::Wire, "broker.", &self.listen, &self.advertise, self.tls.map(TlsMode::from)),
            (ClientProtocol::Kafka, "broker.kafka_", &self.kafka_listen, &self.kafka_advertise, self.kafka_tls.map(TlsMode::from)),
            (ClientProtocol::RocketMq, "broker.rocketmq_", &remoting.listen, &remoting.advertise, remoting.tls),
            (ClientProtocol::RocketMqGrpc, "broker.rocketmq_grpc_", &grpc.listen, &grpc.advertise, grpc.tls),
        ];
        let own = own
            .into_iter()
            .filter_map(|(protocol, key_prefix, listen, advertise, mode)| {
                Some(Entry {
                    name: protocol.as_str().into(),
                    protocol,
                    listen: listen.clone()?,
                    advertise: advertise.clone(),
                    tls: TlsFields {
                        mode,
                        ..TlsFields::default()
                    },
                    key_prefix: key_prefix.into(),
                })
            });
        own.chain(self.listeners.iter().cloned()).collect()
    }

    /// `None` on a single node.
    pub(crate) fn cluster_listen(&self) -> Result<Option<&HostPort>, ConfigError> {
        match &self.cluster.listen {
            None if self.has_cluster_section => Err(self.refuse(
                "cluster.listen",
                "is required: the \"HOST:PORT\" on which to take connections from other nodes",
            )),
            listen => Ok(listen.as_ref()),
        }
    }

    /// Checks the `[cluster]` section, given what `cluster.listen` resolves to.
    pub(crate) fn check_cluster(
        &self,
        listen: SocketAddr,
    ) -> Result<cluster::Cluster, ConfigError> {
        if self.listen.is_none() {
            let problem =
                "cannot be \"off\" in a cluster, where clients are sent from node to node";
            return Err(self.refuse("broker.listen", problem));
        }
        self.cluster.check(&self.origins, listen)
    }
}
