//! One shard's links to other nodes: [`Network`](crate::cluster::Network) over TCP.
//!
//! ```text
//! tcp_network   `TcpNetwork`, which owns the rest
//! listener      accepts, moves a socket to its channel's shard, and delivers what it carries
//! incoming      the connections from other nodes
//! outgoing      one connection for each peer and channel, with its queue
//! endpoint      what every link needs of its node and shard
//! handshake     versions and authentication
//! credentials   the token and the certificates
//! throwaway     TLS for nodes that have no certificates
//! pipe          frames on a connection that has passed the handshake
//! socket        TCP options, and host names
//! fault         why a link failed
//! ```
//!
//! Messages go one way on a connection, from the node that dialled it. Nothing is sent twice: a
//! link that fails drops what it holds, and tells the shard.

mod credentials;
mod endpoint;
mod fault;
#[doc(hidden)]
pub mod fuzzing;
mod handshake;
mod incoming;
mod listener;
mod outgoing;
mod pipe;
mod socket;
mod tcp_network;
mod throwaway;

pub use credentials::{Credentials, CredentialsError, TlsFiles, Tokens};
pub use tcp_network::TcpNetwork;
