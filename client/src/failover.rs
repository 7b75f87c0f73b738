//! Choosing a node, and leaving one that has failed.
//!
//! A slow reply proves nothing: a long poll or a busy disk takes its time. So a node that has been
//! silent for a while is asked a question that needs no waiting, on another connection, and is left
//! if it does not answer that, or says that it has lost the other nodes.

use std::future::pending;
use std::io;
use std::time::Duration;

use async_io::Timer;
use futures_lite::future::or;
use millrace_wire::v2::{Command, OkLine, RequestWriter};

use crate::client::exchange;
use crate::connection::Connection;
use crate::dial::dial;
use crate::nodes::{Address, Route};
use crate::retry::within;
use crate::{Client, Error};

impl Client {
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
            self.nodes().lose(&address);
        }
        Err(failure)
    }

    /// Learns the cluster's members. Says whether the node is cut off from most of them.
    pub(crate) async fn list_nodes(&self, connection: &mut Connection) -> Result<bool, Error> {
        let mut payload = Vec::new();
        RequestWriter::new(&mut payload);
        let [reply] = match exchange(connection, Command::LIST_NODES, &payload).await {
            // A refusal is a sign of life too.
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
                self.nodes().lose(address);
            }
            _ if error.is_of_one_node() => _ = self.nodes().shun(address),
            _ => {}
        }
    }

    /// How long a node may be silent before it is asked whether it is there.
    pub(crate) fn silence_allowed(&self) -> Duration {
        self.config().failover_timeout / 3
    }

    /// Waits for `work`, which needs the node at `address`, for as long as that is worth it.
    pub(crate) async fn guard<T>(
        &self,
        address: &Address,
        work: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let failed = async {
            if !self.nodes().is_cluster() {
                return pending().await;
            }
            Timer::after(self.silence_allowed()).await;
            Err(self.doubt(address).await)
        };
        or(work, failed).await
    }

    /// Checks on a silent node again and again, and resolves if it should be left.
    pub(crate) async fn doubt(&self, address: &Address) -> Error {
        let limit = self.config().failover_timeout - self.silence_allowed();
        let route = Some(address.clone());
        let cause = loop {
            let check = async {
                let mut connection = self.connection(&route).await?;
                let is_cut_off = self.list_nodes(&mut connection).await?;
                self.nodes().keep(connection);
                Ok(is_cut_off)
            };
            match within(limit, check).await {
                Ok(true) if self.nodes().shun(address) => break "it is cut off from its cluster",
                Ok(_) | Err(Error::Broker(_)) => {}
                // A node that is stopping takes no connections, and still answers on those it has.
                Err(error) if error.is_refused_connection() => {}
                Err(_) => break "it has stopped answering",
            }
            Timer::after(self.silence_allowed()).await;
        };
        Error::Disconnected {
            address: address.to_string(),
            source: io::Error::new(io::ErrorKind::TimedOut, cause).into(),
        }
    }
}
