//! A lane's side of a transaction. Every call may be repeated, and none needs room for records, so
//! transactions end on a full disk too.

use std::rc::Rc;
use std::sync::Arc;

use millrace_model::{Offset, PartitionId, ProducerId, batch};
use millrace_replication::Responder;
use millrace_replication::cluster::Op;
use millrace_runtime::{Counter, run_or_spawn};
use millrace_state::Error;
use millrace_state::entry::Change;
use millrace_state::footprint::Kind;
use millrace_state::offsets::Commit;
use millrace_state::producers::Producer;
use millrace_state::reserve::Addition;
use millrace_state::transactions::{
    Decision, Enlistment, Member, OPENING_BYTES, OpenTransaction, Participant, ParticipantStep,
    Transactor, TxnError, WriteCounts, pending_bytes,
};
use serde::{Deserialize, Serialize};

use crate::lane::{FairShare, Feature, Lane, NewBatch};
use crate::routing::{LaneCall, Router};
use crate::services::groups::{Claim, Groups};
use crate::services::records::check_and_propose;

/// A transaction with no more partitions than this ends in one step.
const MARKERS_AT_ONCE: usize = 32;

/// The first protocol in which participants are told whom a transaction counts against.
const USERS_PROTOCOL: u16 = 3;

pub(super) fn names_users(router: &Router) -> bool {
    router.context.protocol.get() >= USERS_PROTOCOL
}

/// Wire v2's epochs outgrow the field that Kafka has for them. Readers do not act on it.
pub fn kafka_epoch(epoch: i64) -> i16 {
    epoch.try_into().unwrap_or(i16::MAX)
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Participate {
    /// Fails unless the participant has joined. It does not wait for replication.
    Check(Transactor, Participant),
    /// It does not wait for replication.
    Count(Enlistment),
    Enlist(Enlistment, Vec<Participant>),
    /// The last chance to refuse a Wire v2 commit.
    Prepare(Transactor),
    Close {
        enlistment: Enlistment,
        decision: Decision,
        is_revoked: bool,
    },
    /// As `Enlist`, but what it adds counts against this user.
    EnlistFor(Enlistment, Vec<Participant>, Arc<str>),
}

impl LaneCall for Participate {
    const OP: Op = Op(18);
    type Feature = TransactionParticipant;
    /// What the transaction has written on the lane, for `Count` and `Close`.
    type Reply = WriteCounts;

    fn serve(self, own: &Rc<TransactionParticipant>, responder: Responder<WriteCounts>) {
        let (lane, nothing) = (&own.lane, |()| WriteCounts::default());
        match self {
            Self::Check(who, participant) => {
                responder.send(own.check_enlisted(&who, &participant).map(nothing));
            }
            Self::Count(Enlistment { who, number, .. }) => {
                let write_counts = lane
                    .state()
                    .participants()
                    .write_counts(who.producer, number);
                responder.send(Ok(write_counts));
            }
            Self::Enlist(enlistment, added) => {
                lane.step(responder, || {
                    own.enlist(enlistment, added, None).map(nothing)
                });
            }
            Self::EnlistFor(enlistment, added, user) => {
                lane.step(responder, || {
                    own.enlist(enlistment, added, Some(&user)).map(nothing)
                });
            }
            Self::Prepare(who) => lane.step(responder, || own.prepare(&who).map(nothing)),
            Self::Close {
                enlistment,
                decision,
                is_revoked,
            } => {
                let own = own.clone();
                run_or_spawn(&*lane.host, async move {
                    match own.propose_end(&enlistment, decision, is_revoked).await {
                        Ok(counts) => own.lane.step(responder, || Ok(counts)),
                        Err(error) => responder.send(Err(error)),
                    }
                });
            }
        }
    }
}

/// One lane's part in the transactions that touch it. They are in the lane's state.
pub(super) struct TransactionParticipant {
    pub lane: Rc<Lane>,
    pub groups: Rc<Groups>,
    /// Transactions aborted here because their coordinator did not know them.
    pub orphaned: Counter,
    shares: FairShare<ProducerId>,
}

impl Feature for TransactionParticipant {
    fn lane(&self) -> &Lane {
        &self.lane
    }
}

impl TransactionParticipant {
    pub fn new(lane: Rc<Lane>, groups: Rc<Groups>) -> Self {
        Self {
            lane,
            groups,
            orphaned: Counter::default(),
            shares: FairShare::new("bytes of open transactions"),
        }
    }

    fn check_enlisted(&self, who: &Transactor, one: &Participant) -> Result<(), Error> {
        let proposed = self.lane.proposed_state();
        match proposed.participants().check_open(who)?.has(one) {
            true => Ok(()),
            false => Err(TxnError::NotEnlisted.into()),
        }
    }

    pub fn propose(&self, producer: ProducerId, step: ParticipantStep) {
        self.lane
            .propose(Change::Participant { producer, step }, Vec::new());
    }

    /// Whether this lane has closed the producer's transaction with this number, or a later one.
    pub fn has_ended(&self, producer: ProducerId, number: u64) -> bool {
        let proposed = self.lane.proposed_state();
        proposed.participants().is_past(producer, number)
    }

    /// The producer's transaction that is open on this lane.
    pub fn open(&self, producer: ProducerId) -> Option<Arc<OpenTransaction>> {
        let proposed = self.lane.proposed_state();
        proposed.participants().get(producer).cloned()
    }

    /// Refuses `bytes` more for a producer's transaction, if the shard has no room for them or they
    /// would leave other users too little.
    pub fn admit(&self, user: Option<&str>, key: ProducerId, bytes: usize) -> Result<(), Error> {
        let (lane, proposed) = (&*self.lane, self.lane.proposed_state());
        lane.check_room(Kind::Transactions, bytes)?;
        let open = proposed.participants();
        let units = bytes + open.get(key).map_or(OPENING_BYTES, |_| 0);
        let room = lane.tighter_room(open.room(), Kind::Transactions, 1);
        let left = |producer: &ProducerId| open.get(*producer).map_or(0, |it| it.bytes());
        (self
            .shares
            .admit_growth(&lane.context, user, Addition { key, units, room }, left))
        .inspect_err(|error| lane.context.limits.note_error(error))
    }

    fn enlist(
        &self,
        enlistment: Enlistment,
        mut added: Vec<Participant>,
        user: Option<&str>,
    ) -> Result<(), Error> {
        let (producer, number) = (enlistment.who.producer, enlistment.number);
        if self.has_ended(producer, number) {
            return Err(TxnError::NotOpen.into());
        }
        self.abort_older(producer, number);
        if let Some(open) = self.open(producer) {
            added.retain(|participant| !open.has(participant));
        }
        if !added.is_empty() {
            (self.lane.proposed_state().participants()).check_capacity(&added, &[])?;
            self.admit(user, producer, pending_bytes(&added, &[]))?;
            self.propose(producer, ParticipantStep::Enlist(enlistment, added));
        }
        Ok(())
    }

    /// Checks the members that sent offsets again, and makes readers of those wait for the decision.
    fn prepare(&self, who: &Transactor) -> Result<(), Error> {
        let open = (self.lane.proposed_state().participants().check_open(who)).cloned();
        // If it never opened here, nothing is pending. If it has ended, the coordinator says how.
        let Ok(open) = open else { return Ok(()) };
        for (group, staged) in &open.groups {
            if let Some(member) = &staged.member {
                let commits = Vec::from_iter(staged.commits.values().cloned());
                self.check_wire_member(group, member, &commits)?;
            }
        }
        if !open.is_sealed && !open.groups.is_empty() {
            self.propose(who.producer, ParticipantStep::Seal);
        }
        Ok(())
    }

    /// Fails unless `member` could commit these offsets now.
    pub fn check_wire_member(
        &self,
        group: &str,
        member: &Member,
        commits: &[Commit],
    ) -> Result<(), Error> {
        let claim = Claim {
            topic: Some(member.topic.clone()),
            member: member.id.clone(),
            generation: Some(member.generation),
        };
        self.groups.wire.check_member_commit(group, &claim, commits)
    }

    /// A coordinator begins a transaction only once the last has ended on every lane that it knows
    /// of. So an older one that is open here was never recorded, and cannot have committed.
    fn abort_older(&self, producer: ProducerId, number: u64) {
        if let Some(open) = self.open(producer).filter(|open| open.number < number) {
            self.abort(producer, &open);
        }
    }

    /// Aborts a transaction on this lane alone. Its coordinator must not know that it is here.
    pub fn abort(&self, producer: ProducerId, open: &OpenTransaction) {
        let (id, epoch) = (open.id.clone(), open.epoch);
        let who = Transactor {
            id,
            producer,
            epoch,
        };
        self.close(&who, open.number, Decision::Abort, false);
    }

    /// The partitions that await a marker from the producer's open transaction, with its first offsets.
    fn written(&self, producer: ProducerId) -> Vec<(PartitionId, Offset)> {
        (self.open(producer).iter())
            .flat_map(|open| open.partitions())
            .filter_map(|(partition, first_offset)| Some((partition, first_offset?)))
            .collect()
    }

    fn mark(
        &self,
        who: &Transactor,
        decision: Decision,
        (partition, first_offset): (PartitionId, Offset),
    ) {
        let (lane, commits) = (&*self.lane, decision == Decision::Commit);
        let bytes = batch::marker(
            who.producer.0,
            kafka_epoch(who.epoch),
            commits,
            lane.host.wall_ms(),
        );
        let marker = Producer::Marker {
            name: Box::from(&*who.id),
            id: who.producer,
            epoch: who.epoch,
            decision,
            first_offset,
        };
        // It fails only if the partition was deleted, which needs no marker.
        _ = check_and_propose(lane, partition, vec![NewBatch::new(bytes, 1, marker)]);
    }

    /// Proposes all that ends a transaction here, in the term of this call, and returns what the
    /// transaction wrote. There is no await after the last proposal.
    pub async fn propose_end(
        &self,
        enlistment: &Enlistment,
        decision: Decision,
        is_revoked: bool,
    ) -> Result<WriteCounts, Error> {
        let Enlistment { who, number, .. } = enlistment;
        self.mark_ahead(who, *number, decision).await?;
        self.lane.check_running()?;
        self.close(who, *number, decision, is_revoked);
        let proposed = self.lane.proposed_state();
        Ok(proposed.participants().write_counts(who.producer, *number))
    }

    /// Proposes the markers of a wide transaction a slice at a time, ahead of its close. A crash
    /// could always leave it with only some of them.
    async fn mark_ahead(
        &self,
        who: &Transactor,
        number: u64,
        decision: Decision,
    ) -> Result<(), Error> {
        let open = || self.open(who.producer).filter(|open| open.number == number);
        if open().is_none_or(|open| open.partitions().nth(MARKERS_AT_ONCE).is_none()) {
            return Ok(());
        }
        let term = self.lane.replica.term();
        for written in self.written(who.producer) {
            self.lane.pace_in(term).await?;
            // A repeat of the request may be at work too.
            let first_offset = open().and_then(|open| open.first_offset(written.0));
            if first_offset == Some(written.1) {
                self.mark(who, decision, written);
            }
        }
        Ok(())
    }

    /// Proposes the markers of a transaction that has not ended here yet, and its close.
    fn close(&self, who: &Transactor, number: u64, decision: Decision, is_revoked: bool) {
        let (producer, epoch) = (who.producer, who.epoch);
        if self.has_ended(producer, number) {
            return;
        }
        self.abort_older(producer, number);
        for written in self.written(producer) {
            self.mark(who, decision, written);
        }

        self.propose(
            producer,
            ParticipantStep::Close {
                epoch,
                number,
                decision,
                is_revoked,
            },
        );
    }
}
