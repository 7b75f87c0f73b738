//! The requests that await a reply, of the client ids whose home is this shard.
//!
//! A reply goes to the connection that sent its request. Client ids can be guessed, so an id alone
//! lets nobody receive a reply or send one.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Weak};
use std::time::Duration;

use millrace_replication::cluster::Context;
use millrace_replication::limits::MEMORY_KEY;
use millrace_state::reserve::{Addition, Room};
use millrace_state::{Error, TopicId};
use serde::{Deserialize, Serialize};

use super::connection::ConnectionKey;
use crate::lane::FairShare;

/// A row, apart from its key's text.
const ROW_BYTES: usize = 320;

/// Both are of the requester's choosing.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RequestKey {
    pub client_id: Arc<str>,
    pub correlation_id: Arc<str>,
}

impl RequestKey {
    /// The key of a row that only says that the client has made requests lately. It takes no reply.
    pub(super) fn of_client(&self) -> Self {
        Self {
            client_id: self.client_id.clone(),
            correlation_id: "".into(),
        }
    }

    fn bytes(&self) -> usize {
        ROW_BYTES + self.client_id.len() + self.correlation_id.len()
    }
}

#[derive(Clone)]
pub(super) struct OpenRequest {
    pub user: Option<Arc<str>>,
    pub connection: ConnectionKey,
    pub alive: Weak<()>,
    pub topic: TopicId,
    pub sent_at: Duration,
    pub expires_at: Duration,
}

impl OpenRequest {
    fn is_connected(&self) -> bool {
        self.alive.strong_count() > 0
    }
}

pub(super) struct Requests {
    rows: BTreeMap<RequestKey, OpenRequest>,
    by_expiry: BTreeSet<(Duration, RequestKey)>,
    bytes: usize,
    bytes_max: usize,
    shares: FairShare<RequestKey>,
}

impl Requests {
    pub fn new(bytes_max: usize) -> Self {
        Self {
            rows: BTreeMap::new(),
            by_expiry: BTreeSet::new(),
            bytes: 0,
            bytes_max,
            shares: FairShare::new("bytes of requests that await replies"),
        }
    }

    /// A service may pass a request on with its properties, so the first sender keeps it. Once that
    /// connection is closed, its user can send the request again.
    pub fn put(
        &mut self,
        context: &Context,
        key: RequestKey,
        mut request: OpenRequest,
    ) -> Result<(), Error> {
        match self.rows.get(&key) {
            Some(old) if old.user != request.user => return Ok(()),
            Some(old) if old.connection == request.connection => {
                request.sent_at = old.sent_at;
                self.remove(&key);
            }
            Some(old) if old.is_connected() => return Ok(()),
            Some(_) => self.remove(&key),
            None => self.admit(context, &key, request.user.as_deref())?,
        }
        self.bytes += key.bytes();
        self.by_expiry.insert((request.expires_at, key.clone()));
        self.rows.insert(key, request);
        Ok(())
    }

    fn admit(&self, context: &Context, key: &RequestKey, user: Option<&str>) -> Result<(), Error> {
        let units = key.bytes();
        (context.limits).check(MEMORY_KEY, self.bytes + units - 1, self.bytes_max)?;
        let addition = Addition {
            key: key.clone(),
            units,
            room: Room::of(self.bytes, self.bytes_max),
        };
        (self.shares)
            .admit(context, user, addition, |key| self.rows.contains_key(key))
            .inspect_err(|error| context.limits.note_error(error))
    }

    /// Unless its connection is closed.
    pub fn get(&self, key: &RequestKey) -> Option<&OpenRequest> {
        self.rows.get(key).filter(|it| it.is_connected())
    }

    pub fn remove(&mut self, key: &RequestKey) {
        if let Some((key, request)) = self.rows.remove_entry(key) {
            self.bytes -= key.bytes();
            self.by_expiry.remove(&(request.expires_at, key));
        }
    }

    /// Says whether there was one.
    pub fn remove_one_expired(&mut self, now: Duration) -> bool {
        let first = self.by_expiry.first().filter(|(at, _)| *at <= now).cloned();
        first.inspect(|(_, key)| self.remove(key)).is_some()
    }
}
