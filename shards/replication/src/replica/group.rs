//! What Raft itself needs to remember of the applied entries: who the members are, and where each
//! term began. It is the first chunk of every checkpoint.

use std::collections::VecDeque;

use millrace_state::ReplicaId;
use serde::{Deserialize, Serialize};

/// A follower that is more elections behind than this gets a snapshot.
const TERMS_MAX: usize = 256;

/// The members of a Raft group. An entry that changes them holds the whole new set.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Membership {
    pub voters: Vec<ReplicaId>,
    /// They get entries, and do not vote.
    pub learners: Vec<ReplicaId>,
}

impl Membership {
    pub fn contains(&self, replica: ReplicaId) -> bool {
        self.voters.contains(&replica) || self.learners.contains(&replica)
    }

    /// The members that count after a forced recovery. If no voter is left, `own` is the only one.
    pub(super) fn without(mut self, banned: &[ReplicaId], own: ReplicaId) -> Self {
        self.voters.retain(|voter| !banned.contains(voter));
        self.learners.retain(|learner| !banned.contains(learner));
        if self.voters.is_empty() && !banned.is_empty() {
            self.voters.push(own);
            self.learners.retain(|learner| *learner != own);
        }
        self
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct GroupState {
    /// `None` while the members are the founders.
    pub membership: Option<Membership>,
    /// The first index and the term of each recent leader's entries.
    terms: VecDeque<(u64, u64)>,
}

impl GroupState {
    pub fn note(&mut self, index: u64, term: u64) {
        if self.terms.back().is_none_or(|(_, last)| *last != term) {
            if self.terms.len() == TERMS_MAX {
                self.terms.pop_front();
            }
            self.terms.push_back((index, term));
        }
    }

    /// Of an applied entry, if it is recent enough.
    pub fn term(&self, index: u64) -> Option<u64> {
        let began = self.terms.iter().rev().find(|(first, _)| *first <= index);
        began.map(|(_, term)| *term).or((index == 0).then_some(0))
    }

    /// The first entry whose predecessor's term is known, so that it can be sent.
    pub(crate) fn first_sendable(&self) -> u64 {
        match self.terms.front() {
            Some(&(first @ 2.., _)) => first + 1,
            _ => 1,
        }
    }
}
