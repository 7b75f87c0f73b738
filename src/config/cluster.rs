//! The `[cluster]` section, and the checks that it must pass before anything is bound.

use std::net::SocketAddr;
use std::path::PathBuf;

use millrace_shards::{ClusterOptions, Credentials, CredentialsError, TlsFiles};
use millrace_state::NodeId;
use millrace_state::cluster::NODES_MAX;
use toml::de::DeValue;

use super::values::{self, Parsed, expected};
use super::{Advertised, Config, ConfigError, HostPort};

/// Kafka clients take a node's id as a signed number.
const NODE_ID_MAX: u32 = i32::MAX as u32;

/// The section as it was written.
#[derive(Clone, Debug)]
pub(super) struct Section {
    pub node_id: Option<NodeId>,
    pub listen: Option<HostPort>,
    pub advertise: Option<Advertised>,
    pub peers: Vec<(NodeId, HostPort)>,
    pub join: Vec<HostPort>,
    pub token_file: Option<PathBuf>,
    pub tls_cert: Option<PathBuf>,
    pub tls_key: Option<PathBuf>,
    pub tls_ca: Option<PathBuf>,
    pub replication_factor: Option<u8>,
    pub catch_up_bytes: u64,
    pub protocol_max: u16,
}

impl Default for Section {
    fn default() -> Self {
        Self {
            node_id: None,
            listen: None,
            advertise: None,
            peers: Vec::new(),
            join: Vec::new(),
            token_file: None,
            tls_cert: None,
            tls_key: None,
            tls_ca: None,
            replication_factor: None,
            catch_up_bytes: 1 << 30,
            protocol_max: millrace_shards::PROTOCOL_MAX,
        }
    }
}

/// A section that can work, with its secrets read.
#[derive(Debug)]
pub(crate) struct Cluster {
    pub credentials: Credentials,
    advertised: Advertised,
    options: ClusterOptions,
}

impl Cluster {
    /// The shards' options, once the internal listener has its port.
    pub fn options(&self, bound_port: u16) -> ClusterOptions {
        let host = self.advertised.host.clone();
        let port = self.advertised.port.unwrap_or(bound_port);
        ClusterOptions {
            advertise: HostPort { host, port }.to_string(),
            ..self.options.clone()
        }
    }
}

impl Config {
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

    pub(crate) fn replication_factor(&self) -> u8 {
        (self.cluster.replication_factor).unwrap_or(ClusterOptions::REPLICATION_FACTOR_DEFAULT)
    }

    /// Checks the section, given what `cluster.listen` resolves to.
    pub(crate) fn check_cluster(&self, listen: SocketAddr) -> Result<Cluster, ConfigError> {
        if self.listen.is_none() {
            let problem =
                "cannot be \"off\" in a cluster, where clients are sent from node to node";
            return Err(self.refuse("broker.listen", problem));
        }
        let section = &self.cluster;
        let node_id = section.node_id.ok_or_else(|| {
            self.refuse(
                "cluster.node_id",
                "is required: a number from 1 that no other node has",
            )
        })?;
        let own = section.peers.iter().find(|(id, _)| *id == node_id);
        match (section.peers.is_empty(), section.join.is_empty()) {
            (true, true) => {
                let problem = "set it to found a cluster, or set cluster.join to enter one";
                return Err(self.refuse("cluster.peers", problem));
            }
            (false, false) => {
                let problem =
                    "cannot be set with cluster.peers: a node founds a cluster or joins one";
                return Err(self.refuse("cluster.join", problem));
            }
            (false, true) if own.is_none() => {
                let problem =
                    format!("must list this node, {node_id}; a later node sets cluster.join");
                return Err(self.refuse("cluster.peers", problem));
            }
            _ => {}
        }
        let advertised = match (&section.advertise, own) {
            (Some(advertised), _) => advertised.clone(),
            (None, Some((_, own))) => Advertised {
                host: own.host.clone(),
                port: Some(own.port),
            },
            (None, None) if listen.ip().is_unspecified() => {
                let problem = format!(
                    "nodes cannot dial the wildcard address {listen}; set cluster.advertise"
                );
                return Err(self.refuse("cluster.listen", problem));
            }
            (None, None) => Advertised {
                host: listen.ip().to_string(),
                port: None,
            },
        };
        let peers = section.peers.iter();
        Ok(Cluster {
            credentials: self.credentials(&advertised.host)?,
            advertised,
            options: ClusterOptions {
                node_id,
                advertise: String::new(),
                peers: peers
                    .map(|(id, address)| (*id, address.to_string()))
                    .collect(),
                join: section.join.iter().map(HostPort::to_string).collect(),
                replication_factor: section.replication_factor,
                catch_up_bytes: section.catch_up_bytes,
                protocol_max: section.protocol_max,
            },
        })
    }

    fn credentials(&self, host: &str) -> Result<Credentials, ConfigError> {
        let section = &self.cluster;
        let token = self.read_file("cluster.token_file", &section.token_file)?;
        let keys = ["cluster.tls_cert", "cluster.tls_key", "cluster.tls_ca"];
        let files = [
            self.read_file(keys[0], &section.tls_cert)?,
            self.read_file(keys[1], &section.tls_key)?,
            self.read_file(keys[2], &section.tls_ca)?,
        ];
        let tls = match &files {
            [None, None, None] => None,
            [Some(certificate), Some(key), Some(authority)] => Some(TlsFiles {
                certificate,
                key,
                authority,
                host,
            }),
            _ => {
                let missing = files.iter().position(Option::is_none).unwrap_or(0);
                let problem = "is required: TLS between nodes needs tls_cert, tls_key and tls_ca";
                return Err(self.refuse(keys[missing], problem));
            }
        };
        Credentials::new(token.as_deref(), tls).map_err(|error| {
            let key = match error {
                CredentialsError::Missing => "cluster",
                CredentialsError::ShortToken(_) => "cluster.token_file",
                CredentialsError::Certificate(_) => keys[0],
                CredentialsError::Key(_) => keys[1],
                CredentialsError::Authority(_) => keys[2],
            };
            self.refuse(key, error.to_string())
        })
    }
}

pub(super) fn node_id(value: &DeValue) -> Parsed<NodeId> {
    values::integer(value, 1..=NODE_ID_MAX).map(NodeId)
}

pub(super) fn peers(value: &DeValue) -> Parsed<Vec<(NodeId, HostPort)>> {
    let peers = list(
        value,
        "\"ID@HOST:PORT\", such as \"1@10.0.0.1:9001\"",
        |text| {
            let (id, address) = text.split_once('@')?;
            let id = id
                .trim()
                .parse()
                .ok()
                .filter(|id| (1..=NODE_ID_MAX).contains(id))?;
            Some((NodeId(id), values::dialable(address)?))
        },
    )?;
    for (index, (id, address)) in peers.iter().enumerate() {
        if peers[..index].iter().any(|(other, _)| other == id) {
            return Err(format!("lists node {id} twice"));
        }
        if peers[..index].iter().any(|(_, other)| other == address) {
            return Err(format!("lists {address} twice"));
        }
    }
    Ok(peers)
}

pub(super) fn join(value: &DeValue) -> Parsed<Vec<HostPort>> {
    list(
        value,
        "\"HOST:PORT\", such as \"10.0.0.1:9001\"",
        values::dialable,
    )
}

fn list<T>(value: &DeValue, form: &str, parse: impl Fn(&str) -> Option<T>) -> Parsed<Vec<T>> {
    let items = value
        .as_array()
        .ok_or_else(|| expected(format_args!("a list of {form}"), value))?;
    if !(1..=NODES_MAX).contains(&items.len()) {
        return Err(format!(
            "lists {} nodes; expected 1 to {NODES_MAX}",
            items.len()
        ));
    }
    let item = |item: &toml::Spanned<DeValue>| {
        let item = item.get_ref();
        item.as_str()
            .and_then(&parse)
            .ok_or_else(|| expected(form, item))
    };
    items.iter().map(item).collect()
}
