//! What operators see of transactions: the ids that coordinators know, and the open transactions
//! in partitions.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;

use millrace_model::{Offset, ProducerId};
use millrace_replication::Responder;
use millrace_replication::cluster::Op;
use millrace_runtime::{collect_paced, pace, run_or_spawn};
use millrace_state::transactions::{Phase, Transaction, TxnError};
use millrace_state::{LaneState, PartitionId};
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
        let own = lane.clone();
        lane.read(responder, async move |state| {
            let mut page = Vec::new();
            for (id, known) in state.transactions().after(&self.after) {
                if page.len() == STATUSES_MAX {
                    break;
                }
                if !self.only_unfinished || known.is_unfinished() {
                    page.push(TransactionStatus::new(&own, id, known, false));
                }
                pace().await;
            }
            Ok(page)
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
        lane.read(responder, async move |state| {
            Ok(collect_paced(state.transactions().after("").map(listed)).await)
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
        let state = lane.state().clone();
        run_or_spawn(&*lane.host, async move {
            responder.send(Ok(self.list(&state).await))
        });
    }
}

impl ListOpenPartitions {
    /// Those with the lowest first offsets.
    async fn list(&self, state: &LaneState) -> Vec<OpenPartition> {
        let keep_lowest = |found: &mut Vec<OpenPartition>| {
            found.sort_by_key(|it| it.first_offset.unwrap_or(Offset::MAX));
            found.truncate(OPEN_PARTITIONS_MAX);
        };
        let mut found = Vec::new();
        for (producer, open) in state.participants().iter() {
            pace().await;
            if matches!(self, Self::OfProducer(wanted) if producer != *wanted) {
                continue;
            }
            for (partition, first_offset) in open.partitions() {
                if !matches!(self, Self::Among(wanted) if !wanted.contains(&partition)) {
                    let id = open.id.clone();
                    found.push(OpenPartition {
                        id,
                        partition,
                        first_offset,
                    });
                }
                if found.len() == 2 * OPEN_PARTITIONS_MAX {
                    keep_lowest(&mut found);
                }
                pace().await;
            }
        }
        keep_lowest(&mut found);
        found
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
