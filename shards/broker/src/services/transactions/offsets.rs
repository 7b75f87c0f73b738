//! A group's offsets inside a transaction. They wait on the group's lane, and are stored when the
//! transaction commits there.
//!
//! A partition's next owner must not start at an offset that a transaction is about to move. Kafka
//! checks the member once, so its offsets are unstable from then on. Wire v2 checks it again just
//! before the decision, and until that check the old offsets may be read.

use std::rc::Rc;
use std::sync::Arc;

use millrace_replication::Responder;
use millrace_replication::cluster::Op;
use millrace_state::Error;
use millrace_state::kafka_groups::{Caller, Refusal};
use millrace_state::offsets::{Commit, check_group_name};
use millrace_state::transactions::{Member, ParticipantStep, Transactor, TxnError, pending_bytes};
use serde::{Deserialize, Serialize};

use super::participant::TransactionParticipant;
use crate::routing::LaneCall;

/// The consumer whose offsets a producer sends.
#[derive(Clone, Debug)]
pub enum GroupMember {
    Wire(Member),
    Kafka(Caller),
}

/// Offsets for a transaction, with their member as its protocol names it.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Stage<M> {
    pub who: Transactor,
    pub group: Arc<str>,
    pub member: M,
    pub commits: Vec<Commit>,
    /// Whom the offsets count against. Only [`StageWireOffsetsFor`] takes it to another node.
    #[serde(skip)]
    pub user: Option<Arc<str>>,
}

pub(super) type StageWireOffsets = Stage<Member>;
pub(super) type StageKafkaOffsets = Stage<Caller>;

impl LaneCall for StageWireOffsets {
    const OP: Op = Op(19);
    type Feature = TransactionParticipant;
    type Reply = ();

    fn serve(self, own: &Rc<TransactionParticipant>, responder: Responder<()>) {
        own.lane.step(responder, || {
            own.check_wire_member(&self.group, &self.member, &self.commits)?;
            stage(
                own,
                &self.who,
                self.user.as_deref(),
                self.group,
                Some(self.member),
                self.commits,
            )
        });
    }
}

/// [`StageWireOffsets`], with its user.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct StageWireOffsetsFor(pub StageWireOffsets, pub Arc<str>);

impl LaneCall for StageWireOffsetsFor {
    const OP: Op = Op(171);
    type Feature = TransactionParticipant;
    type Reply = ();

    fn serve(self, own: &Rc<TransactionParticipant>, responder: Responder<()>) {
        let Self(mut call, user) = self;
        call.user = Some(user);
        call.serve(own, responder);
    }
}

impl LaneCall for StageKafkaOffsets {
    const OP: Op = Op(80);
    /// A late copy could be taken for the next transaction's.
    const IS_REPEATABLE: bool = false;
    type Feature = TransactionParticipant;
    type Reply = Result<(), Refusal>;

    fn serve(self, own: &Rc<TransactionParticipant>, responder: Responder<Self::Reply>) {
        own.lane.step(responder, || {
            check_group_name(&self.group)?;
            let verdict = own.groups.check_kafka_txn_commit(&self.group, &self.member);
            if verdict.is_ok() {
                stage(
                    own,
                    &self.who,
                    self.user.as_deref(),
                    self.group,
                    None,
                    self.commits,
                )?;
            }
            Ok(verdict)
        });
    }
}

/// Proposes to keep `commits` until the transaction ends. `member` is checked again before a commit.
fn stage(
    own: &TransactionParticipant,
    who: &Transactor,
    user: Option<&str>,
    group: Arc<str>,
    member: Option<Member>,
    commits: Vec<Commit>,
) -> Result<(), Error> {
    own.groups
        .limits
        .make_room_for_commits(user, &group, &commits)?;
    {
        let proposed = own.lane.proposed_state();
        let open = proposed.participants().check_open(who)?;
        let staged = open.groups.get(&group).ok_or(TxnError::NotEnlisted)?;
        if let (Some(old), Some(new)) = (&staged.member, &member)
            && (&old.id, old.generation) != (&new.id, new.generation)
        {
            return Err(TxnError::MixedOffsets.into());
        }
        proposed.participants().check_capacity(&[], &commits)?;
        own.admit(user, who.producer, pending_bytes(&[], &commits))?;
    }
    own.propose(
        who.producer,
        ParticipantStep::Stage {
            group,
            member,
            commits,
        },
    );
    Ok(())
}
