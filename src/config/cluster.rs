//! The `[cluster]` section, and the checks that it must pass before anything is bound.

use std::net::SocketAddr;
use std::path::PathBuf;

use millrace_shards::{ClusterOptions, Credentials};
use millrace_state::NodeId;
use millrace_state::cluster::NODES_MAX;
use toml::de::DeValue;

use super::credentials::{CredentialContents, CredentialFiles, FileProblem};
use super::origins::{ConfigError, Origins};
use super::values::{self, Advertised, HostPort, Parsed, expected};

/// Kafka clients take a node's id as a signed number.
const NODE_ID_MAX: u32 = i32::MAX as u32;

/// The section as it was written.
#[derive(Clone, Debug)]
pub(crate) struct Section {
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
    pub files: CredentialFiles,
    /// What `credentials` were made of.
    pub contents: CredentialContents,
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

impl Section {
    pub(crate) fn replication_factor(&self) -> u8 {
        (self.replication_factor).unwrap_or(ClusterOptions::REPLICATION_FACTOR_DEFAULT)
    }

    /// Checks the section, given what `cluster.listen` resolves to.
    pub(super) fn check(
        &self,
        origins: &Origins,
        listen: SocketAddr,
    ) -> Result<Cluster, ConfigError> {
        let node_id = self.node_id.ok_or_else(|| {
            origins.refuse(
                "cluster.node_id",
                "is required: a number from 1 that no other node has",
            )
        })?;
        let own = self.peers.iter().find(|(id, _)| *id == node_id);
        match (self.peers.is_empty(), self.join.is_empty()) {
            (true, true) => {
                let problem = "set it to found a cluster, or set cluster.join to enter one";
                return Err(origins.refuse("cluster.peers", problem));
            }
            (false, false) => {
                let problem =
                    "cannot be set with cluster.peers: a node founds a cluster or joins one";
                return Err(origins.refuse("cluster.join", problem));
            }
            (false, true) if own.is_none() => {
                let problem =
                    format!("must list this node, {node_id}; a later node sets cluster.join");
                return Err(origins.refuse("cluster.peers", problem));
            }
            _ => {}
        }
        let advertised = match (&self.advertise, own) {
            (Some(advertised), _) => advertised.clone(),
            (None, Some((_, own))) => Advertised {
                host: own.host.clone(),
                port: Some(own.port),
            },
            (None, None) if listen.ip().is_unspecified() => {
                let problem = format!(
                    "nodes cannot dial the wildcard address {listen}; set cluster.advertise"
                );
                return Err(origins.refuse("cluster.listen", problem));
            }
            (None, None) => Advertised {
                host: listen.ip().to_string(),
                port: None,
            },
        };
        let files = CredentialFiles {
            token: self.token_file.clone(),
            tls: [&self.tls_cert, &self.tls_key, &self.tls_ca].map(Clone::clone),
            host: advertised.host.clone(),
        };
        let refuse = |FileProblem { key, problem }| origins.refuse(key, problem);
        let contents = files.read().map_err(refuse)?;
        let peers = self.peers.iter();
        Ok(Cluster {
            credentials: files.credentials(&contents).map_err(refuse)?,
            files,
            contents,
            advertised,
            options: ClusterOptions {
                node_id,
                advertise: String::new(),
                peers: peers
                    .map(|(id, address)| (*id, address.to_string()))
                    .collect(),
                join: self.join.iter().map(HostPort::to_string).collect(),
                replication_factor: self.replication_factor,
                catch_up_bytes: self.catch_up_bytes,
                protocol_max: self.protocol_max,
            },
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
