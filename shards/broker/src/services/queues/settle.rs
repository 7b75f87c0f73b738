//! Acks, nacks, extensions and giving up. A receipt names its lane, which alone checks it.
//!
//! After an ack in a transaction, the lease lasts until the transaction ends on its lane.

use std::collections::BTreeMap;
use std::rc::Rc;

use millrace_model::receipt::{Receipt, Settled};
use millrace_replication::Responder;
use millrace_replication::cluster::Op;
use millrace_runtime::join_all;
use millrace_state::queues::{QueueError, QueueId, Settlement, Staleness};
use millrace_state::settings::Durability;
use millrace_state::transactions::{Decision, Participant, Transactor};
use millrace_state::{Error, LaneId};
use serde::{Deserialize, Serialize};

use super::lane_queues::propose_change;
use super::leader::{QueueLeader, serve_as_leader};
use crate::lane::Lane;
use crate::routing::{Call, Router};
use crate::services::records::scatter;
use crate::services::transactions::{CoordinatorRequest, Transactions};

/// The first protocol that has [`Staleness::Forgotten`].
const FORGOTTEN_PROTOCOL: u16 = 3;

#[derive(Clone, Serialize, Deserialize)]
pub struct Settle {
    settlement: Settlement,
    /// Set for an ack in a transaction.
    transactor: Option<Transactor>,
    receipts: Vec<Receipt>,
}

impl Call for Settle {
    const OP: Op = Op(14);
    type Reply = Vec<Settled<Error>>;

    fn serve(self, router: &Rc<Router>, lane: LaneId, responder: Responder<Self::Reply>) {
        serve_as_leader(
            router,
            lane,
            responder,
            |leader, lane: Rc<Lane>, responder| {
                if let Err(error) = lane.check_running() {
                    return responder.send(Err(error));
                }
                let is_open = |who| {
                    lane.proposed_state()
                        .participants()
                        .check_open(who)
                        .map(drop)
                };
                let open = self.transactor.as_ref().map_or(Ok(()), is_open);
                let settle = |receipt| {
                    open.clone()
                        .and_then(|()| settle(&leader, &lane, receipt, self.settlement))
                };
                let results = self.receipts.iter().map(settle).collect();
                lane.reply_when(Durability::Replicated, responder, Ok(results));
            },
        );
    }
}

fn settle(
    leader: &QueueLeader,
    lane: &Lane,
    receipt: &Receipt,
    settlement: Settlement,
) -> Settled<Error> {
    let (catalog, id) = (lane.context.catalog(), receipt.lease.group);
    let queue = QueueId {
        partition: receipt.lease.partition,
        group: id,
    };
    let group = match catalog.queue_groups().get(id) {
        Some(group) => group,
        None if catalog.queue_groups().is_deleted(id) => return Err(Staleness::Deleted.into()),
        // The catalog of a new leader may be behind.
        None if lane.proposed_state().queues().contains(queue) => return Err(Error::NotReady),
        None => return Err(QueueError::InvalidReceipt.into()),
    };
    if settlement.protocol() > catalog.cluster().protocol().max(1) {
        // This node's catalog is behind its caller's.
        return Err(Error::NotReady);
    }
    let now_ms = lane.clock.stamp_ms();
    let checked = lane
        .proposed_state()
        .queues()
        .check_receipt(group, receipt, settlement, now_ms);
    let (change, renewed) = checked.map_err(|error| {
        // An older node could not decode this cause.
        let is_too_new = error == Staleness::Forgotten.into()
            && catalog.cluster().protocol() < FORGOTTEN_PROTOCOL;
        if is_too_new {
            Staleness::Settled.into()
        } else {
            error
        }
    })?;
    if let Some(change) = change {
        propose_change(lane, change);
    }
    if let Some(soonest) =
        renewed.and_then(|_| lane.proposed_state().queues().exhausted(now_ms).next())
    {
        leader.dead_letters.wake_at(lane, soonest.until_ms);
    }
    Ok(renewed.map(|(lease, until_ms)| (lease, lane.clock.wall_ms_of(until_ms))))
}

/// Sends receipts to their lanes. One for each shard.
pub struct Settler {
    pub(super) router: Rc<Router>,
    pub(super) transactions: Rc<Transactions>,
}

impl Settler {
    /// Applies `settlement` to each receipt, and gives their results in order.
    pub async fn settle(
        &self,
        receipts: &[Receipt],
        settlement: Settlement,
    ) -> Vec<Settled<Error>> {
        self.settle_for(None, receipts, settlement).await
    }

    /// Acknowledges messages if the open transaction of `who` commits. A refused receipt aborts it,
    /// since another worker may publish the same output.
    pub async fn ack_in_transaction(
        &self,
        who: &Transactor,
        receipts: &[Receipt],
    ) -> Result<(), Error> {
        let producer = who.producer;
        let results = self.settle_for(
            Some(who),
            receipts,
            Settlement::TransactionalAck { producer },
        );
        let errors = results.await.into_iter().filter_map(Result::err);
        match errors.max_by_key(|error| matches!(error, Error::Queue(_))) {
            Some(error @ Error::Queue(_)) => {
                let abort = CoordinatorRequest::End(who.clone(), Decision::Abort);
                self.transactions
                    .transact(&who.id, abort)
                    .await
                    .and(Err(error))
            }
            other => other.map_or(Ok(()), Err),
        }
    }

    async fn settle_for(
        &self,
        who: Option<&Transactor>,
        receipts: &[Receipt],
        settlement: Settlement,
    ) -> Vec<Settled<Error>> {
        let catalog = self.router.catalog();
        let unknown = match catalog.may_lag {
            true => Error::NotReady,
            false => QueueError::InvalidReceipt.into(),
        };
        let mut results = vec![Err(unknown); receipts.len()];
        let mut by_lane: BTreeMap<LaneId, Vec<usize>> = BTreeMap::new();
        for (at, receipt) in receipts.iter().enumerate() {
            let lane = receipt.lease.lane;
            if lane != LaneId::CATALOG && catalog.cluster().plan(lane).is_some() {
                by_lane.entry(lane).or_default().push(at);
            }
        }
        let ask = |(&lane, positions): (&LaneId, &Vec<usize>)| {
            let call = Settle {
                settlement,
                transactor: who.cloned(),
                receipts: positions.iter().map(|&at| receipts[at]).collect(),
            };
            async move {
                if let Some(who) = who {
                    self.transactions
                        .join_transaction(who, Participant::Lane(lane))
                        .await?;
                }
                self.router.ask(lane, call).await
            }
        };
        let answers = join_all(by_lane.iter().map(ask)).await;
        for (positions, answer) in by_lane.values().zip(answers) {
            scatter(&mut results, positions, answer);
        }
        results
    }
}
