//! Acks, nacks and extensions. A receipt names its lane, which alone judges it.
//!
//! An ack in a transaction is a pledge: the lease stands until the transaction ends on its lane.

use std::collections::BTreeMap;
use std::rc::Rc;

use millrace_model::receipt::{Receipt, Settled};
use millrace_replication::Responder;
use millrace_replication::cluster::Op;
use millrace_runtime::join_all;
use millrace_state::queues::{QueueError, QueueGroupId, QueueId, Settlement, Staleness};
use millrace_state::settings::Durability;
use millrace_state::transactions::{Decision, Participant, Transactor};
use millrace_state::{Error, LaneId, PartitionId};
use serde::{Deserialize, Serialize};

use crate::lane::Lane;
use crate::routing::{Call, Router};
use crate::services::transactions::Request as TxnRequest;

#[derive(Clone, Serialize, Deserialize)]
pub struct Settle {
    verb: Settlement,
    /// Set for a pledge.
    transactor: Option<Transactor>,
    receipts: Vec<Receipt>,
}

impl Call for Settle {
    const OP: Op = Op(14);
    type Reply = Vec<Settled<Error>>;

    fn serve(self, shard: &Rc<Router>, lane: LaneId, responder: Responder<Self::Reply>) {
        shard.with_leader(lane, responder, |lane, responder| {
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
                    .and_then(|()| settle(shard, lane, receipt, self.verb))
            };
            let results = self.receipts.iter().map(settle).collect();
            lane.reply_when(Durability::Replicated, responder, Ok(results));
        });
    }
}

fn settle(shard: &Router, lane: &Lane, receipt: &Receipt, verb: Settlement) -> Settled<Error> {
    let (catalog, id) = (shard.catalog(), QueueGroupId(receipt.lease.group));
    let queue = QueueId {
        partition: PartitionId(receipt.lease.partition),
        group: id,
    };
    let group = match catalog.queue_groups().get(id) {
        Some(group) => group,
        None if catalog.queue_groups().is_deleted(id) => return Err(Staleness::Deleted.into()),
        // The catalog of a new leader may be behind.
        None if lane.proposed_state().queues().contains(queue) => return Err(Error::NotReady),
        None => return Err(QueueError::InvalidReceipt.into()),
    };
    let now_ms = lane.clock.stamp_ms();
    let judged = lane
        .proposed_state()
        .queues()
        .judge(group, receipt, verb, now_ms);
    let (change, renewed) = judged.map_err(|error| {
        let is_too_new = error == Staleness::Forgotten.into() && catalog.cluster().protocol() < 3;
        if is_too_new {
            Staleness::Settled.into()
        } else {
            error
        }
    })?;
    change.into_iter().for_each(|it| lane.change_queue(it));
    if let Some(soonest) =
        renewed.and_then(|_| lane.proposed_state().queues().exhausted(now_ms).next())
    {
        shard.queues.reaper.expect(lane, soonest.until_ms);
    }
    Ok(renewed.map(|(lease, until_ms)| (lease, lane.clock.wall_ms_of(until_ms))))
}

impl Router {
    /// Does `verb` with each receipt, and gives their results in order.
    pub async fn settle(
        self: &Rc<Self>,
        receipts: &[Receipt],
        verb: Settlement,
    ) -> Vec<Settled<Error>> {
        self.settle_for(None, receipts, verb).await
    }

    /// Acknowledges messages if the open transaction of `who` commits. A refused receipt aborts it,
    /// since another worker may publish the same output.
    pub async fn ack_in_transaction(
        self: &Rc<Self>,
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
                let abort = TxnRequest::End(who.clone(), Decision::Abort);
                self.transact(&who.id, abort).await.and(Err(error))
            }
            other => other.map_or(Ok(()), Err),
        }
    }

    async fn settle_for(
        self: &Rc<Self>,
        who: Option<&Transactor>,
        receipts: &[Receipt],
        verb: Settlement,
    ) -> Vec<Settled<Error>> {
        let catalog = self.catalog();
        let unknown = match catalog.may_lag {
            true => Error::NotReady,
            false => QueueError::InvalidReceipt.into(),
        };
        let mut results = vec![Err(unknown); receipts.len()];
        let mut by_lane: BTreeMap<LaneId, Vec<usize>> = BTreeMap::new();
        for (at, receipt) in receipts.iter().enumerate() {
            let lane = LaneId(receipt.lease.lane);
            if lane != LaneId::CATALOG && catalog.cluster().plan(lane).is_some() {
                by_lane.entry(lane).or_default().push(at);
            }
        }
        let ask = |(&lane, positions): (&LaneId, &Vec<usize>)| {
            let call = Settle {
                verb,
                transactor: who.cloned(),
                receipts: positions.iter().map(|&at| receipts[at]).collect(),
            };
            async move {
                if let Some(who) = who {
                    self.join_transaction(who, Participant::Lane(lane)).await?;
                }
                self.ask(lane, call).await
            }
        };
        let answers = join_all(by_lane.iter().map(ask)).await;
        for (positions, answer) in by_lane.values().zip(answers) {
            crate::services::records::scatter(&mut results, positions, answer);
        }
        results
    }
}
