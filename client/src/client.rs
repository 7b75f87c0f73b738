//! The handle from which everything starts, and its one-at-a-time calls.
//!
//! A call has a connection to itself, so dropping its future disturbs no other.

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytes::Bytes;
use millrace_wire::v2::{Command, RequestWriter};

use crate::connection::Connection;
use crate::nodes::{Nodes, Route};
use crate::retry::{Retries, within};
use crate::{Config, Error, Outcome};

/// A way to the brokers. Clones are cheap and share their connections.
#[derive(Clone)]
pub struct Client(Arc<Shared>);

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
}

impl Client {
    /// Connects to the first server that answers, and learns its cluster's other nodes from it.
    /// Each is tried once, so that a wrong address fails at once; later calls reconnect with
    /// back-off.
    pub async fn connect(config: Config) -> Result<Self, Error> {
        let nodes = Mutex::new(Nodes::new(&config.servers));
        let client = Self(Arc::new(Shared { config, nodes }));
        let mut connection = client.connection(&None).await?;
        let listed = client.list_nodes(&mut connection);
        // If this fails, so will the first call, which retries.
        if within(client.config().connect_timeout, listed)
            .await
            .is_ok()
        {
            client.nodes().keep(connection);
        }
        Ok(client)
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

    /// As [`Client::call`], to the node that coordinates `group`. It adds the field `group`.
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
            if repeat == Repeat::IfNotAccepted && error.outcome() != Outcome::NotAccepted {
                return Err(error);
            }
            retries.go_on(error, route).await?;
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
            self.guard(&address, exchange(&mut connection, command, payload))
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
}

/// One request and its reply, on a connection that has no other outstanding.
pub(crate) async fn exchange<const FRAMES: usize>(
    connection: &mut Connection,
    command: Command,
    payload: &[u8],
) -> Result<[Bytes; FRAMES], Error> {
    let id = connection.enqueue(command, |out| out.extend_from_slice(payload))?;
    let mut frames = [const { Bytes::new() }; FRAMES];
    for frame in &mut frames {
        *frame = connection.receive(id).await?.into_result()?;
    }
    Ok(frames)
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Client")
            .field(&self.config().servers)
            .finish()
    }
}

/// Starts a thread that nobody joins.
pub(crate) fn spawn(name: &str, run: impl FnOnce() + Send + 'static) -> Result<(), Error> {
    match std::thread::Builder::new().name(name.into()).spawn(run) {
        Ok(_) => Ok(()),
        Err(error) => Err(Error::System(error.into())),
    }
}

/// Locks without spreading another thread's panic.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
