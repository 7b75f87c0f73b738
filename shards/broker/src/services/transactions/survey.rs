//! What operators see of transactions: the ids that coordinators know, and the open transactions
//! that hold partitions back.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;

use millrace_replication::Responder;
use millrace_replication::cluster::Op;
use millrace_runtime::join_all;
use millrace_state::transactions::Phase;
use millrace_state::{Error, LaneId, PartitionId, Topic};
use serde::{Deserialize, Serialize};

use super::TransactionStatus;
use crate::lane::Lane;
use crate::routing::{Call, Router};

/// The ids in one answer between nodes.
const PAGE_MAX: usize = 1024;
/// The holds in one answer.
const HOLDS_MAX: usize = 2048;

/// An id and its phase, as Kafka lists them.
pub type Listed = (Arc<str>, i64, Phase);

/// A page of a lane's ids.
#[derive(Clone, Serialize, Deserialize)]
pub struct ListTransactions {
    after: Arc<str>,
    only_unfinished: bool,
}

impl Call for ListTransactions {
    const OP: Op = Op(20);
    type Reply = Vec<TransactionStatus>;

    fn serve(self, shard: &Rc<Router>, lane: LaneId, responder: Responder<Self::Reply>) {
        shard.with_leader(lane, responder, |lane, responder| {
            lane.step(responder, || {
                let proposed = lane.proposed_state();
                let page = (proposed.transactions().after(&self.after))
                    .filter(|(_, known)| !self.only_unfinished || known.is_unfinished())
                    .map(|(id, known)| TransactionStatus::new(lane, id, known, false));
                Ok(page.take(PAGE_MAX).collect())
            });
        });
    }
}

/// An open transaction's part in one partition.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hold {
    pub id: Arc<str>,
    pub partition: PartitionId,
    /// Readers of committed records stop here. `None` if it has written nothing yet.
    pub first_offset: Option<u64>,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum ListHolds {
    On(BTreeSet<PartitionId>),
    Of(i64),
}

impl Call for ListHolds {
    const OP: Op = Op(21);
    type Reply = Vec<Hold>;

    fn serve(self, shard: &Rc<Router>, lane: LaneId, responder: Responder<Self::Reply>) {
        shard.with_leader(lane, responder, |lane, responder| {
            let mut holds = Vec::new();
            for (producer, open) in lane.state().participants().iter() {
                let is_wanted = |(partition, _): &(PartitionId, _)| match &self {
                    Self::On(partitions) => partitions.contains(partition),
                    Self::Of(wanted) => producer == *wanted,
                };
                let hold = |(partition, first_offset)| Hold {
                    id: open.id.clone(),
                    partition,
                    first_offset,
                };
                holds.extend(open.partitions().filter(is_wanted).map(hold));
            }
            holds.sort_by_key(|hold| hold.first_offset.unwrap_or(u64::MAX));
            holds.truncate(HOLDS_MAX);
            responder.send(Ok(holds));
        });
    }
}

impl Router {
    /// The first ids after `after` in the whole cluster, in order. Empty once there are no more.
    pub async fn list_transactions(
        self: &Rc<Self>,
        after: &str,
        only_unfinished: bool,
    ) -> Result<Vec<TransactionStatus>, Error> {
        let call = ListTransactions {
            after: after.into(),
            only_unfinished,
        };
        let mut all: Vec<TransactionStatus> = self.ask_every_lane(call).await?.concat();
        all.sort_by(|one, other| one.who().id.cmp(&other.who().id));
        all.truncate(PAGE_MAX);
        Ok(all)
    }

    /// The open transactions that have joined a partition of `topic`.
    pub async fn holds_on(self: &Rc<Self>, topic: &Topic) -> Result<Vec<Hold>, Error> {
        let places = || topic.partitions.iter();
        let lanes = BTreeSet::from_iter(places().map(|place| place.lane));
        let ask = |lane| {
            let here = places().filter(|place| place.lane == lane);
            self.ask(lane, ListHolds::On(here.map(|place| place.id).collect()))
        };
        let asked = join_all(lanes.into_iter().map(ask)).await;
        Ok(asked.into_iter().collect::<Result<Vec<_>, _>>()?.concat())
    }

    /// Where one transaction holds partitions back, on the lanes that answer.
    pub async fn holds_of(self: &Rc<Self>, status: &TransactionStatus) -> Vec<Hold> {
        let lanes = BTreeSet::from_iter(status.participants.iter().map(|one| one.lane()));
        let ask = |lane| self.ask(lane, ListHolds::Of(status.who().producer));
        let asked = join_all(lanes.into_iter().map(ask)).await;
        asked.into_iter().flatten().flatten().collect()
    }
}

impl Lane {
    pub fn listed_transactions(&self) -> Vec<Listed> {
        let proposed = self.proposed_state();
        let all = proposed.transactions().after("");
        all.map(|(id, known)| (id.clone(), known.producer, known.phase))
            .collect()
    }
}
