//! The consumer connections that stream from a lane: one for each partition and group.
//! A connection has one stream, so the connection limit bounds the table.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use millrace_replication::Responder;
use millrace_replication::cluster::Op;
use millrace_state::PartitionId;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::lane::{Feature, Lane, Ticket};
use crate::routing::LaneCall;

type Key = (PartitionId, String);

pub struct Subscriptions {
    lane: Rc<Lane>,
    owners: RefCell<FxHashMap<Key, Ticket>>,
    claims: RefCell<FxHashMap<Ticket, (Key, Responder<()>)>>,
}

impl Feature for Subscriptions {
    fn lane(&self) -> &Lane {
        &self.lane
    }
}

impl Subscriptions {
    pub(super) fn new(lane: Rc<Lane>) -> Self {
        Self {
            lane,
            owners: RefCell::default(),
            claims: RefCell::default(),
        }
    }

    pub fn count(&self) -> usize {
        self.claims.borrow().len()
    }

    pub(super) fn release(&self, ticket: Ticket) {
        let claim = self.claims.borrow_mut().remove(&ticket);
        if let Some((key, responder)) = claim {
            self.owners.borrow_mut().remove(&key);
            responder.send(Ok(()));
        }
    }

    /// A node that has gone cannot take its claims back.
    fn release_lost(&self) {
        let (context, tickets) = (
            &self.lane.context,
            Vec::from_iter(self.claims.borrow().keys().copied()),
        );
        let is_lost = |ticket: &Ticket| {
            ticket.node != context.node && context.cluster_status().status(ticket.node).is_none()
        };
        tickets
            .into_iter()
            .filter(is_lost)
            .for_each(|ticket| self.release(ticket));
    }
}

/// Makes `ticket` the group's subscription to a partition. It is answered when another replaces it.
#[derive(Clone, Serialize, Deserialize)]
pub struct ClaimPartition {
    pub ticket: Ticket,
    pub partition: PartitionId,
    pub group: String,
}

impl LaneCall for ClaimPartition {
    const OP: Op = Op(42);
    type Feature = Subscriptions;
    type Reply = ();

    fn wait(&self) -> Duration {
        Duration::from_secs(u32::MAX.into())
    }

    fn serve(self, subscriptions: &Rc<Subscriptions>, replaced: Responder<()>) {
        let key = (self.partition, self.group);
        if self.ticket.node != subscriptions.lane.context.node {
            subscriptions.release_lost();
        }
        let previous = subscriptions.owners.borrow().get(&key).copied();
        previous
            .into_iter()
            .for_each(|ticket| subscriptions.release(ticket));
        subscriptions
            .owners
            .borrow_mut()
            .insert(key.clone(), self.ticket);
        subscriptions
            .claims
            .borrow_mut()
            .insert(self.ticket, (key, replaced));
    }
}
