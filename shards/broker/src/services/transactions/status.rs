//! What a coordinator answers.

use std::collections::BTreeSet;
use std::sync::Arc;

use millrace_state::LaneId;
use millrace_state::transactions::{
    Enlistment, Participant, Phase, Revocation, Transaction, Transactor, WriteCounts,
};
use serde::{Deserialize, Serialize};

use crate::lane::Lane;

/// A transactional id after a request.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TransactionStatus {
    pub enlistment: Enlistment,
    pub phase: Phase,
    pub revocation: Option<Revocation>,
    pub timeout_ms: i64,
    /// Since 1970.
    pub started_ms: i64,
    pub participant_count: usize,
    /// Empty unless it is ending, or was to be described.
    pub participants: Vec<Participant>,
    /// Zero until it has ended, unless it was to be described.
    pub write_counts: WriteCounts,
}

impl TransactionStatus {
    pub(super) fn new(
        lane: &Lane,
        id: &Arc<str>,
        known: &Transaction,
        with_participants: bool,
    ) -> Self {
        let who = Transactor {
            id: id.clone(),
            producer: known.producer,
            epoch: known.epoch,
        };
        Self {
            enlistment: Enlistment {
                who,
                number: known.number,
                coordinator: lane.id,
            },
            phase: known.phase,
            revocation: known.revocation,
            timeout_ms: known.timeout_ms,
            started_ms: lane.clock.wall_ms_of(known.started_ms),
            participant_count: known.participant_count,
            participants: match with_participants {
                true => known.participants.iter().cloned().collect(),
                false => Vec::new(),
            },
            write_counts: known.write_counts,
        }
    }

    pub fn who(&self) -> &Transactor {
        &self.enlistment.who
    }

    /// The lanes of the participants that are `wanted`.
    pub(super) fn lanes(&self, wanted: impl Fn(&Participant) -> bool) -> BTreeSet<LaneId> {
        let participants = self.participants.iter().filter(|one| wanted(one));
        participants.map(Participant::lane).collect()
    }
}
