//! A lane's side of a transaction. Every call may be repeated, and none needs room for records, so
//! transactions end on a full disk too.

use std::rc::Rc;

use millrace_model::batch;
use millrace_replication::Responder;
use millrace_replication::cluster::Op;
use millrace_state::entry::Change;
use millrace_state::producers::Producer;
use millrace_state::transactions::{
    Decision, Enlistment, Participant, ParticipantStep, Tally, Transactor, TxnError,
};
use millrace_state::{Catalog, Error, LaneId};
use serde::{Deserialize, Serialize};

use super::kafka_epoch;
use crate::lane::{Lane, NewBatch};
use crate::routing::{Call, Router};
use crate::services::records::check_and_propose;

#[derive(Clone, Serialize, Deserialize)]
pub enum Participate {
    /// Fails unless the participant has joined. It waits for nothing.
    Check(Transactor, Participant),
    /// It waits for nothing.
    Count(Enlistment),
    Enlist(Enlistment, Vec<Participant>),
    Prepare(Transactor),
    Close {
        enlistment: Enlistment,
        decision: Decision,
        is_revoked: bool,
    },
}

impl Call for Participate {
    const OP: Op = Op(18);
    /// What the transaction has written on the lane, for `Count` and `Close`.
    type Reply = Tally;

    fn serve(self, shard: &Rc<Router>, lane: LaneId, responder: Responder<Tally>) {
        let nothing = |()| Tally::default();
        shard.with_leader(lane, responder, |lane, responder| match self {
            Self::Check(who, participant) => {
                responder.send(lane.check_enlisted(&who, &participant).map(nothing));
            }
            Self::Count(Enlistment { who, number, .. }) => {
                let tally = lane.state().participants().tally(who.producer, number);
                responder.send(Ok(tally));
            }
            Self::Enlist(enlistment, added) => {
                lane.step(responder, || lane.enlist(enlistment, added).map(nothing));
            }
            Self::Prepare(who) => lane.step(responder, || {
                (lane.prepare_transaction(&shard.catalog(), &who)).map(nothing)
            }),
            Self::Close {
                enlistment: Enlistment { who, number, .. },
                decision,
                is_revoked,
            } => lane.step(responder, || {
                lane.close_transaction(&who, number, decision, is_revoked);
                Ok(lane
                    .proposed_state()
                    .participants()
                    .tally(who.producer, number))
            }),
        });
    }
}

impl Lane {
    pub fn check_enlisted(&self, who: &Transactor, one: &Participant) -> Result<(), Error> {
        match self
            .proposed_state()
            .participants()
            .check_open(who)?
            .has(one)
        {
            true => Ok(()),
            false => Err(TxnError::NotEnlisted.into()),
        }
    }

    pub fn participate(&self, producer: i64, step: ParticipantStep) {
        self.propose(Change::Participant { producer, step }, Vec::new());
    }

    fn enlist(&self, enlistment: Enlistment, mut added: Vec<Participant>) -> Result<(), Error> {
        let (producer, number) = (enlistment.who.producer, enlistment.number);
        if self
            .proposed_state()
            .participants()
            .is_past(producer, number)
        {
            return Err(TxnError::NotOpen.into());
        }
        self.abort_older(producer, number);
        if let Some(open) = self.proposed_state().participants().get(producer) {
            added.retain(|participant| !open.has(participant));
        }
        if !added.is_empty() {
            self.proposed_state()
                .participants()
                .check_room(&added, &[])?;
            self.participate(producer, ParticipantStep::Enlist(enlistment, added));
        }
        Ok(())
    }

    /// The last chance to refuse a Wire v2 commit.
    fn prepare_transaction(&self, catalog: &Catalog, who: &Transactor) -> Result<(), Error> {
        // If it never opened here, nothing is pending. If it has ended, the coordinator says how.
        let Ok(open) = self
            .proposed_state()
            .participants()
            .check_open(who)
            .cloned()
        else {
            return Ok(());
        };
        self.seal_offsets(catalog, who, &open)
    }

    /// A coordinator begins a transaction only once the last has ended on every lane that it knows
    /// of. So an older one that is open here was never recorded, and cannot have committed.
    fn abort_older(&self, producer: i64, number: u64) {
        let open = self.proposed_state().participants().get(producer).cloned();
        if let Some(open) = open.filter(|open| open.number < number) {
            let (id, epoch) = (open.id.clone(), open.epoch);
            let who = Transactor {
                id,
                producer,
                epoch,
            };
            self.close_transaction(&who, open.number, Decision::Abort, false);
        }
    }

    /// Proposes the markers of a transaction that has not ended here yet, and its close.
    pub fn close_transaction(
        &self,
        who: &Transactor,
        number: u64,
        decision: Decision,
        is_revoked: bool,
    ) {
        let Transactor {
            producer, epoch, ..
        } = *who;
        if self
            .proposed_state()
            .participants()
            .is_past(producer, number)
        {
            return;
        }
        self.abort_older(producer, number);
        let written: Vec<_> = (self
            .proposed_state()
            .participants()
            .get(producer)
            .into_iter())
        .flat_map(|open| open.partitions())
        .filter_map(|(partition, first_offset)| Some((partition, first_offset?)))
        .collect();
        let commits = decision == Decision::Commit;
        for (partition, first_offset) in written {
            let bytes = batch::marker(producer, kafka_epoch(epoch), commits, self.host.wall_ms());
            let marker = Producer::Marker {
                name: Box::from(&*who.id),
                id: producer,
                epoch,
                decision,
                first_offset,
            };
            // It fails only if the partition was deleted, which needs no marker.
            _ = check_and_propose(self, partition, vec![NewBatch::new(bytes, 1, marker)], None);
        }
        let close = ParticipantStep::Close {
            epoch,
            number,
            decision,
            is_revoked,
        };
        // Its acks free keys, and its abort lets leases end.
        for queue in self
            .proposed_state()
            .queues()
            .acked_in_transaction(producer)
        {
            self.polls.wake_queue_watches(queue.group);
        }
        self.participate(producer, close);
    }
}
