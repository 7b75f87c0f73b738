//! The consumer connections that stream from a lane: one for each partition and group.
//! A connection has one stream, so the connection limit bounds the table.

use millrace_state::PartitionId;
use rustc_hash::FxHashMap;

use super::Lane;
use crate::deferred::Ticket;
use crate::mesh::Responder;

type Key = (PartitionId, String);

#[derive(Default)]
pub(super) struct Streams {
    owners: FxHashMap<Key, Ticket>,
    claims: FxHashMap<Ticket, (Key, Responder<()>)>,
}

impl Streams {
    pub(super) fn release(&mut self, ticket: Ticket) {
        if let Some((key, responder)) = self.claims.remove(&ticket) {
            self.owners.remove(&key);
            responder.send(Ok(()));
        }
    }
}

impl Lane {
    /// Makes `ticket` the group's stream on a partition. It is answered when another replaces it.
    pub(crate) fn claim_stream(&self, ticket: Ticket, key: Key, replaced: Responder<()>) {
        let mut streams = self.streams.borrow_mut();
        if let Some(&previous) = streams.owners.get(&key) {
            streams.release(previous);
        }
        streams.owners.insert(key.clone(), ticket);
        streams.claims.insert(ticket, (key, replaced));
    }

    pub(crate) fn stream_count(&self) -> usize {
        self.streams.borrow().claims.len()
    }
}
