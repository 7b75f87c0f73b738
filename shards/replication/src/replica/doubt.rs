//! What a replica does about a flush that its start cut off. The flush looked torn, but it may have
//! been acknowledged and then damaged, and this copy and one that is down may be all that had it.
//!
//! So the replica votes, for others and for itself, as if it still had the flush. That ends when its
//! log has grown as far again, or when it has heard how long every other voter's log is: what none
//! of them has, nobody can save. After a power cut on all nodes, they all end it that way.
//!
//! It needs no messages of its own: without a leader, every voter asks for trial votes or grants them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use millrace_io::TornTail;
use millrace_state::{NodeId, ReplicaId};
use serde::{Deserialize, Serialize};

use super::driver::Driver;
use super::{Machine, Replica};
use crate::cluster::{RaftHead, RaftKind};

/// The end of a flush of which not even the term can be read.
const UNKNOWN: (u64, u64) = (u64::MAX, u64::MAX);
/// Each voter is heard twice. An answer may be from before the cut, or from before an entry reached
/// that voter from a leader which then lost it.
const ROUNDS: u32 = 2;
/// Longer than a voter goes without a campaign, and than a message is on its way.
const PATIENCE: Duration = Duration::from_secs(2);

/// The most that the flushes which were cut from a log can have promised. It is in the replica's
/// record before they are erased, and means nothing once the log has passed it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Doubt {
    term: u64,
    vote: u64,
    /// A term and an index.
    log_end: (u64, u64),
}

impl Doubt {
    pub(super) fn with(self, cut: TornTail) -> Self {
        // A vote, once cast, stays for its term.
        let (term, vote) = (self.term, self.vote).max((cut.term, cut.vote));
        let end = if cut.is_legible { cut.log_end } else { UNKNOWN };
        Self {
            term,
            vote,
            log_end: self.log_end.max(end),
        }
    }
}

/// What a replica in doubt has heard from the other voters.
#[derive(Default)]
pub(super) struct Inquiry {
    began: Option<Duration>,
    rounds: u32,
    /// In this round.
    heard: BTreeSet<ReplicaId>,
    longest: (u64, u64),
    /// Above the term of every voter that was heard.
    next_term: u64,
    /// Since when each voter's node has said that its copy is gone.
    gone: BTreeMap<ReplicaId, Duration>,
}

impl Driver {
    pub fn log_end(&self) -> (u64, u64) {
        let log = &self.node.raft.raft_log;
        (log.last_term(), log.last_index())
    }

    pub fn is_in_doubt(&self) -> bool {
        self.doubt.is_some_and(|it| self.log_end() < it.log_end)
    }

    /// Whether it may have forgotten a term or a vote. Then it must acknowledge nothing either.
    pub fn has_lost_term(&self) -> bool {
        self.doubt.is_some_and(|it| it.log_end == UNKNOWN)
    }

    /// Takes up the term and the vote of the flushes that were cut.
    pub fn recall_vote(&mut self) {
        let (raft, Doubt { term, vote, .. }) =
            (&mut self.node.raft, self.doubt.unwrap_or_default());
        if term > raft.term {
            raft.become_follower(term, raft::INVALID_ID);
        }
        if term == raft.term && raft.vote == raft::INVALID_ID {
            raft.vote = vote;
        }
    }

    /// While it is in doubt: notes what a message says of its sender's log, and says whether Raft
    /// may see it.
    pub fn admits_in_doubt(&mut self, head: &RaftHead, now: Duration) -> bool {
        let is_grant = head.kind == RaftKind::PreVoteReply && !head.reject;
        let is_voter = self.is_voter(head.from.0);
        let (has_lost_term, inquiry) = (self.has_lost_term(), &mut self.inquiry);
        let Some(doubt) = &mut self.doubt else {
            return true;
        };
        // A voter that grants this replica a trial vote has no more than it.
        if is_voter && (is_grant || head.kind == RaftKind::PreVote) {
            inquiry.heard.insert(head.from);
            inquiry.longest = inquiry.longest.max((head.log_term, head.index));
            inquiry.next_term = inquiry.next_term.max(head.term);
        }
        // A flush's end may be overestimated, but it held no more than its term's leader has.
        let is_fresh = inquiry.began.is_some_and(|began| now > began + PATIENCE);
        if head.kind == RaftKind::Heartbeat
            && head.term == doubt.log_end.0
            && head.index > 0
            && is_fresh
        {
            doubt.log_end.1 = doubt.log_end.1.min(head.index);
        }
        match head.kind {
            RaftKind::PreVote | RaftKind::Vote => (head.log_term, head.index) >= doubt.log_end,
            RaftKind::PreVoteReply => head.reject,
            RaftKind::VoteReply | RaftKind::TimeoutNow => false,
            _ => !has_lost_term,
        }
    }

    fn unheard(&self) -> Vec<ReplicaId> {
        let mut voters = self.membership().voters;
        voters.retain(|voter| voter.0 != self.node.raft.id && !self.inquiry.heard.contains(voter));
        voters
    }

    /// Lowers the doubt to what some voter still has.
    fn conclude(&mut self) {
        let (inquiry, raft) = (std::mem::take(&mut self.inquiry), &self.node.raft);
        let Some(doubt) = &mut self.doubt else {
            return;
        };
        if doubt.log_end == UNKNOWN {
            // Any vote that it forgot was for one of the others, so in a term below this.
            (doubt.term, doubt.vote) = (inquiry.next_term.max(raft.term + 1), raft.id);
        }
        doubt.log_end = doubt.log_end.min(inquiry.longest);
        self.recall_vote();
    }
}

impl<M: Machine> Replica<M> {
    /// For its record.
    pub fn doubt(&self) -> Option<Doubt> {
        self.driver.borrow().doubt
    }

    /// While it is in doubt, the nodes that it has yet to hear from.
    pub fn awaited(&self) -> Option<Vec<NodeId>> {
        let driver = self.driver.borrow();
        let nodes = || driver.unheard().into_iter().map(ReplicaId::node).collect();
        driver.is_in_doubt().then(nodes)
    }

    /// Takes the next step out of a doubt. A voter that `is_gone` will never be heard.
    pub fn inquire(&self, is_gone: impl Fn(ReplicaId) -> bool) {
        if !self.driver.borrow().is_in_doubt() {
            self.driver.borrow_mut().inquiry = Inquiry::default();
            return;
        }
        let now = self.context.host.now();
        self.with_driver(|driver| {
            driver.inquiry.began.get_or_insert(now);
            while driver.inquiry.rounds < ROUNDS {
                let (unheard, gone) = (driver.unheard(), &mut driver.inquiry.gone);
                gone.retain(|voter, _| is_gone(*voter));
                let is_awaited = |voter: &&ReplicaId| {
                    !is_gone(**voter) || now < *gone.entry(**voter).or_insert(now) + PATIENCE
                };
                if unheard.iter().filter(is_awaited).count() > 0 {
                    return;
                }
                driver.inquiry.heard.clear();
                driver.inquiry.rounds += 1;
            }
            driver.conclude();
            if !driver.is_in_doubt() {
                let group = self.group.describe();
                tracing::info!(%group, "no other copy has the flush that was cut; voting again");
            }
        });
    }
}
