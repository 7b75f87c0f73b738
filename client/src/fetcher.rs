//! A consumer's connection to one node, with at most one fetch outstanding.
//!
//! The fetch is kept here between the consumer's calls, so dropping one of those loses nothing.

use std::sync::{Mutex, PoisonError};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_lite::FutureExt;
use futures_lite::future::Boxed;
use millrace_wire::v2::Command;

use crate::connection::{Address, Connection};
use crate::error::Error;
use crate::nodes::Route;
use crate::pool::Pool;
use crate::retry::within;

type Fetch = Boxed<Result<(Connection, Bytes), Error>>;

#[derive(Default)]
pub(crate) struct Fetcher {
    idle: Option<Connection>,
    /// The lock is never taken. It lets a consumer be shared by reference between threads.
    outstanding: Option<Mutex<Fetch>>,
    turn: usize,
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
        self.idle.take()
    }

    /// Gives up the outstanding fetch, and its connection with it.
    pub fn abandon(&mut self) {
        self.outstanding = None;
    }

    /// Starts a fetch that may take `limit`. On an open connection it leaves at once.
    pub fn send_fetch(&mut self, pool: &Pool, route: &Route, payload: Vec<u8>, limit: Duration) {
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
            let reply = reply.and_then(|reply| reply.into_result());
            let reply = reply.inspect_err(|error| pool.note_failure(&address, error))?;
            Ok((connection, reply))
        };
        self.outstanding = Some(Mutex::new(fetch.boxed()));
    }

    /// The reply to the outstanding fetch, if there is one.
    pub fn poll_reply(&mut self, cx: &mut Context<'_>) -> Poll<Result<Bytes, Error>> {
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
        Poll::Ready(result.map(|(connection, reply)| {
            self.idle = Some(connection);
            reply
        }))
    }
}
