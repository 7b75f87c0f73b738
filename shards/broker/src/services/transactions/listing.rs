//! What operators see of transactions: the ids that coordinators know, and the open transactions
//! in partitions.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;

use millrace_model::{Offset, ProducerId};
use millrace_replication::Responder;
use millrace_replication::cluster::Op;
use millrace_state::PartitionId;
use millrace_state::transactions::{Phase, Transaction, TxnError};
use serde::{Deserialize, Serialize};

use super::participant::kafka_epoch;
use super::status::TransactionStatus;
use crate::lane::Lane;
use crate::routing::LaneCall;

/// In one page of statuses.
pub(super) const STATUSES_MAX: usize = 1024;
/// In one lane's answer.
const OPEN_PARTITIONS_MAX: usize = 2048;

/// Asks for a page of a lane's ids.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct ListStatuses {
    pub after: Arc<str>,
    pub only_unfinished: bool,
}

impl LaneCall for ListStatuses {
    const OP: Op = Op(20);
    type Feature = Lane;
    type Reply = Vec<TransactionStatus>;

    fn serve(self, lane: &Rc<Lane>, responder: Responder<Self::Reply>) {
        lane.step(responder, || {
            let proposed = lane.proposed_state();
            let page = (proposed.transactions().after(&self.after))
                .filter(|(_, known)| !self.only_unfinished || known.is_unfinished())
                .map(|(id, known)| TransactionStatus::new(lane, id, known, false));
            Ok(page.take(STATUSES_MAX).collect())
        });
    }
}

/// A transactional id, as Kafka lists them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ListedId {
    pub id: Arc<str>,
    pub producer: ProducerId,
    pub phase: Phase,
}

/// Asks for all of a lane's ids.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct ListIds;

impl LaneCall for ListIds {
    const OP: Op = Op(81);
    type Feature = Lane;
    type Reply = Vec<ListedId>;

    fn serve(self, lane: &Rc<Lane>, responder: Responder<Self::Reply>) {
        let listed = |(id, known): (&Arc<str>, &Arc<Transaction>)| ListedId {
            id: id.clone(),
            producer: known.producer,
            phase: known.phase,
        };
        lane.step(responder, || {
            let proposed = lane.proposed_state();
            Ok(proposed.transactions().after("").map(listed).collect())
        });
    }
}

/// A partition that an open transaction has joined.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OpenPartition {
    /// The transactional id.
    pub id: Arc<str>,
    pub partition: PartitionId,
    /// Readers of committed records stop here. `None` if it has written nothing yet.
    pub first_offset: Option<Offset>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum ListOpenPartitions {
    Among(BTreeSet<PartitionId>),
    OfProducer(ProducerId),
}

impl LaneCall for ListOpenPartitions {
    const OP: Op = Op(21);
    type Feature = Lane;
    type Reply = Vec<OpenPartition>;

    fn serve(self, lane: &Rc<Lane>, responder: Responder<Self::Reply>) {
        let mut found = Vec::new();
        for (producer, open) in lane.state().participants().iter() {
            let is_wanted = |(partition, _): &(PartitionId, _)| match &self {
                Self::Among(partitions) => partitions.contains(partition),
                Self::OfProducer(wanted) => producer == *wanted,
            };
            let describe = |(partition, first_offset)| OpenPartition {
                id: open.id.clone(),
                partition,
                first_offset,
            };
            found.extend(open.partitions().filter(is_wanted).map(describe));
        }
        found.sort_by_key(|it| it.first_offset.unwrap_or(Offset::MAX));
        found.truncate(OPEN_PARTITIONS_MAX);
        responder.send(Ok(found));
    }
}

/// Asks for the id of a producer's transaction that is open on the lane. It fails if that has
/// another epoch.
#[derive(Clone, Serialize, Deserialize)]
pub struct FindTransactionalId {
    pub producer: ProducerId,
    /// As [`kafka_epoch`] gives it.
    pub epoch: i16,
}

impl LaneCall for FindTransactionalId {
    const OP: Op = Op(82);
    type Feature = Lane;
    type Reply = Option<Arc<str>>;

    fn serve(self, lane: &Rc<Lane>, responder: Responder<Self::Reply>) {
        let open = lane.state().participants().get(self.producer).cloned();
        responder.send(match open {
            Some(open) if kafka_epoch(open.epoch) != self.epoch => Err(TxnError::Revoked.into()),
            open => Ok(open.map(|open| open.id.clone())),
        });
    }
}
