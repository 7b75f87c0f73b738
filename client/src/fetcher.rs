//! A consumer's connection to one node, with at most one fetch outstanding.
//!
//! The fetch is kept here between the consumer's calls, so dropping one of those loses nothing.

use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_lite::FutureExt;
use futures_lite::future::Boxed;
use millrace_wire::v2::Command;
use millrace_wire::v2::extension::{FetchRecords, SessionFetch, decode_session_reply};

use crate::connection::{Address, Connection};
use crate::error::Error;
use crate::nodes::Route;
use crate::pool::Pool;
use crate::retry::within;

type Fetch = Boxed<Result<(Connection, Result<Bytes, Error>), Error>>;

/// A topic and a partition number.
pub(crate) type TopicPartition = (Arc<str>, u32);

/// What the broker remembers of the connection's fetches.
#[derive(Default)]
enum Session {
    /// Nothing, so the next fetch names every partition and asks for a session.
    #[default]
    Closed,
    Open {
        id: u32,
        /// Of the last request.
        epoch: u32,
        /// The partitions of its reply, which are the only ones whose positions can have moved.
        reported: Vec<TopicPartition>,
    },
    /// The node runs 0.1.0.
    Unsupported,
}

#[derive(Default)]
pub(crate) struct Fetcher {
    idle: Option<Connection>,
    /// The lock is never taken. It lets a consumer be shared by reference between threads.
    outstanding: Option<Mutex<Fetch>>,
    turn: usize,
    session: Session,
    /// Whether a wait has passed with no records, during the consumer's current call.
    pub is_quiet: bool,
}

impl Fetcher {
    pub fn is_fetching(&self) -> bool {
        self.outstanding.is_some()
    }

    /// The node that has just answered.
    pub fn address(&self) -> Option<&Address> {
        self.idle.as_ref().map(Connection::address)
    }

    /// Rises with each call, to rotate which partition is served first in a reply.
    pub fn next_turn(&mut self) -> usize {
        let next = self.turn.wrapping_add(1);
        std::mem::replace(&mut self.turn, next)
    }

    /// Gives up an idle connection, so that the next fetch chooses its node again.
    pub fn release(&mut self) -> Option<Connection> {
        self.idle.take().inspect(|_| self.session = Session::Closed)
    }

    /// Gives up the outstanding fetch, and its connection with it. The next names every partition.
    pub fn abandon(&mut self) {
        if self.outstanding.take().is_some() || matches!(self.session, Session::Open { .. }) {
            self.session = Session::Closed;
        }
    }

    /// The partitions that the next fetch must name, or `None` for all.
    pub fn take_reported(&mut self) -> Option<Vec<TopicPartition>> {
        match &mut self.session {
            Session::Open { reported, .. } => Some(std::mem::take(reported)),
            _ => None,
        }
    }

    /// Notes a partition of the last reply.
    pub fn note_reported(&mut self, key: &TopicPartition) {
        if let Session::Open { reported, .. } = &mut self.session {
            reported.push(key.clone());
        }
    }

    fn encode(&mut self, fetch: FetchRecords<'_>) -> Vec<u8> {
        let mut payload = Vec::new();
        let (id, epoch) = match &mut self.session {
            Session::Closed => (0, 0),
            Session::Open { id, epoch, .. } => {
                *epoch = SessionFetch::next_epoch(*epoch);
                (*id, *epoch)
            }
            Session::Unsupported => {
                fetch.encode(&mut payload);
                return payload;
            }
        };
        let forgotten = Vec::new();
        SessionFetch {
            id,
            epoch,
            forgotten,
            fetch,
        }
        .encode(&mut payload);
        payload
    }

    /// Starts a fetch that may take `limit`. On an open connection it leaves at once.
    pub fn send_fetch(
        &mut self,
        pool: &Pool,
        route: &Route,
        fetch: FetchRecords<'_>,
        limit: Duration,
    ) {
        let payload = self.encode(fetch);
        let send = move |mut connection: Connection| -> Result<_, Error> {
            let id = connection.enqueue(Command::FETCH_RECORDS, |out| {
                out.extend_from_slice(&payload)
            })?;
            connection.write_ahead();
            Ok((connection, id))
        };
        let sent = self.idle.take().map(&send);
        let (pool, route) = (pool.clone(), route.clone());
        let fetch = async move {
            let (mut connection, id) = match sent {
                Some(sent) => sent?,
                None => send(pool.connection(&route).await?)?,
            };
            let address = connection.address().clone();
            let reply = within(limit, pool.with_failover(&address, connection.receive(id))).await;
            let reply = reply.inspect_err(|error| pool.note_failure(&address, error))?;
            let reply = reply
                .into_result()
                .inspect_err(|error| pool.note_failure(&address, error));
            Ok((connection, reply))
        };
        self.outstanding = Some(Mutex::new(fetch.boxed()));
    }

    /// The partitions in the reply to the outstanding fetch, if there is one. `None` if the broker
    /// has refused its session, so that it must be sent again.
    pub fn poll_reply(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Bytes>, Error>> {
        let Some(fetch) = &mut self.outstanding else {
            return Poll::Pending;
        };
        let result = ready!(
            fetch
                .get_mut()
                .unwrap_or_else(PoisonError::into_inner)
                .poll(cx)
        );
        self.outstanding = None;
        let taken = result.and_then(|(connection, reply)| {
            let partitions = self.take_session(reply)?;
            self.idle = Some(connection);
            Ok(partitions)
        });
        Poll::Ready(taken.inspect_err(|_| self.session = Session::Closed))
    }

    fn take_session(&mut self, reply: Result<Bytes, Error>) -> Result<Option<Bytes>, Error> {
        let code = reply.as_ref().err().and_then(Error::code);
        self.session = match (&self.session, code) {
            (Session::Unsupported, _) => return reply.map(Some),
            (Session::Open { .. }, Some("fetch_session_not_found")) => Session::Closed,
            (Session::Closed, Some("invalid_fetch")) => Session::Unsupported,
            (session, _) => {
                let reply = reply?;
                let (id, partitions) = decode_session_reply(&reply)?;
                let reported = Vec::new();
                self.session = match session {
                    _ if id == 0 => Session::Closed,
                    &Session::Open { epoch, .. } => Session::Open {
                        id,
                        epoch,
                        reported,
                    },
                    _ => Session::Open {
                        id,
                        epoch: 0,
                        reported,
                    },
                };
                return Ok(Some(reply.slice_ref(partitions)));
            }
        };
        Ok(None)
    }
}
