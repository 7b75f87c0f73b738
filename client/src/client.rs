//! The handle from which everything starts, and its one-at-a-time calls.
//!
//! A call has a connection to itself, so dropping its future disturbs no other.

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytes::Bytes;
use millrace_wire::v2::{Command, RequestWriter};

use crate::connection::Connection;
use crate::dial::Dialer;
use crate::retry::{Retries, within};
use crate::{Config, Error, Outcome};

const IDLE_CONNECTIONS_MAX: usize = 4;

/// A way to the brokers. Clones are cheap and share their connections.
#[derive(Clone)]
pub struct Client(Arc<Shared>);

struct Shared {
    dialer: Dialer,
    idle: Mutex<Vec<Connection>>,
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
    /// Connects to the first server that answers. Each is tried once, so that
    /// a wrong address fails at once; later calls reconnect with back-off.
    pub async fn connect(config: Config) -> Result<Self, Error> {
        let dialer = Dialer::new(config);
        let idle = Mutex::new(vec![dialer.dial().await?]);
        Ok(Self(Arc::new(Shared { dialer, idle })))
    }

    /// The settings in use.
    pub fn config(&self) -> &Config {
        &self.0.dialer.config
    }

    /// A connection for the caller to keep.
    pub(crate) async fn connection(&self) -> Result<Connection, Error> {
        loop {
            let Some(mut connection) = lock(&self.0.idle).pop() else {
                break;
            };
            if connection.is_usable() {
                return Ok(connection);
            }
        }
        self.0.dialer.dial().await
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

    /// Sends any request whose success is `FRAMES` frames long.
    pub(crate) async fn call_raw<const FRAMES: usize>(
        &self,
        command: Command,
        repeat: Repeat,
        payload: &[u8],
    ) -> Result<[Bytes; FRAMES], Error> {
        let mut retries = Retries::new(self.config());
        loop {
            let attempt = within(retries.time_left(), self.attempt(command, payload));
            match attempt.await {
                Ok(frames) => return Ok(frames),
                Err(Error::Timeout(_)) => {
                    return Err(Error::Timeout(self.config().request_timeout));
                }
                Err(error)
                    if repeat == Repeat::Always || error.outcome() == Outcome::NotAccepted =>
                {
                    retries.pause_after(error).await?;
                }
                Err(error) => return Err(error),
            }
        }
    }

    async fn attempt<const FRAMES: usize>(
        &self,
        command: Command,
        payload: &[u8],
    ) -> Result<[Bytes; FRAMES], Error> {
        let mut connection = self.connection().await?;
        let id = connection.enqueue(command, |out| out.extend_from_slice(payload))?;
        let mut result = Ok([const { Bytes::new() }; FRAMES]);
        for index in 0..FRAMES {
            let Ok(frames) = &mut result else { break };
            match connection.receive(id).await?.into_result() {
                Ok(frame) => frames[index] = frame,
                Err(refusal) => result = Err(refusal),
            }
        }
        let mut idle = lock(&self.0.idle);
        if idle.len() < IDLE_CONNECTIONS_MAX {
            idle.push(connection);
        }
        result
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Client")
            .field(&self.config().servers)
            .finish()
    }
}

/// Locks without spreading another thread's panic.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
