//! How a replica votes after recovery has cut a torn flush from its log. The flush may have been
//! acknowledged and then damaged, and the only other copy of it may be on a node that is down.
//!
//! So the replica votes, for others and for itself, as if it still had the flush. That ends when its
//! log has grown as far again, or when it has heard how long every other voter's log is: an entry
//! that none of them has cannot be saved. After a power cut on all nodes, they all end it that way.
//!
//! It needs no messages of its own: without a leader, every voter asks for pre-votes or grants them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use millrace_state::ReplicaId;

use super::members::{Members, is_voter};
use super::storage::{Node, log_end};
use crate::node::{RaftHead, RaftKind, TornFlush};

/// Each voter is heard twice. An answer may be from before the cut, or from before an entry reached
/// that voter from a leader which then lost it.
const ROUNDS: u32 = 2;
/// Longer than a voter goes without a campaign, and than a message is on its way.
const SILENCE_MAX: Duration = Duration::from_secs(2);

/// What has been heard of the other voters' logs.
#[derive(Default)]
struct VoterPoll {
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

/// Limits the votes of a replica whose log may have lost an acknowledged flush.
pub(super) struct VoteGuard {
    torn_flush: Option<TornFlush>,
    poll: VoterPoll,
}

impl VoteGuard {
    pub fn new(torn_flush: Option<TornFlush>) -> Self {
        Self {
            torn_flush,
            poll: VoterPoll::default(),
        }
    }

    pub fn torn_flush(&self) -> Option<TornFlush> {
        self.torn_flush
    }

    /// Forgets what the other voters have said.
    pub fn reset(&mut self) {
        self.poll = VoterPoll::default();
    }

    /// Counts the rounds in which every other voter was heard, and after the last one lowers the
    /// torn flush to what they have. Says whether it did. A voter that `is_gone` is not waited for.
    pub fn advance(
        &mut self,
        node: &mut Node,
        members: &Members,
        is_gone: impl Fn(ReplicaId) -> bool,
        now: Duration,
    ) -> bool {
        self.poll.began.get_or_insert(now);
        while self.poll.rounds < ROUNDS {
            let (unheard, gone) = (self.unheard(node, members), &mut self.poll.gone);
            gone.retain(|voter, _| is_gone(*voter));
            let is_awaited = |voter: &&ReplicaId| {
                !is_gone(**voter) || now < *gone.entry(**voter).or_insert(now) + SILENCE_MAX
            };
            // Not `any`: the wait for each gone voter must start now.
            if unheard.iter().filter(is_awaited).count() > 0 {
                return false;
            }
            self.poll.heard.clear();
            self.poll.rounds += 1;
        }
        self.conclude(node);
        true
    }

    /// Whether the log is still shorter than the torn flush may have made it.
    pub fn is_active(&self, node: &Node) -> bool {
        self.torn_flush.is_some_and(|it| log_end(node) < it.log_end)
    }

    /// Whether it may have forgotten a term or a vote. Then it must acknowledge nothing either.
    pub fn has_lost_term(&self) -> bool {
        self.torn_flush
            .is_some_and(|it| it.log_end == TornFlush::UNKNOWN)
    }

    /// Restores the term and the vote of the flushes that were cut.
    pub fn recall_vote(&self, node: &mut Node) {
        let (raft, TornFlush { term, vote, .. }) =
            (&mut node.raft, self.torn_flush.unwrap_or_default());
        if term > raft.term {
            raft.become_follower(term, raft::INVALID_ID);
        }
        if term == raft.term && raft.vote == raft::INVALID_ID {
            raft.vote = vote;
        }
    }

    /// While it is active: notes what a message says of its sender's log, and says whether Raft
    /// may see it.
    pub fn admits(&mut self, node: &Node, head: &RaftHead, now: Duration) -> bool {
        let is_grant = head.kind == RaftKind::PreVoteReply && !head.reject;
        let is_voter = is_voter(node, head.from.0);
        let (has_lost_term, poll) = (self.has_lost_term(), &mut self.poll);
        let Some(torn_flush) = &mut self.torn_flush else {
            return true;
        };
        // A voter grants a pre-vote only if its log is no longer than this one.
        if is_voter && (is_grant || head.kind == RaftKind::PreVote) {
            poll.heard.insert(head.from);
            poll.longest = poll.longest.max((head.log_term, head.index));
            poll.next_term = poll.next_term.max(head.term);
        }
        // A flush's end may be overestimated, but it held no more than its term's leader has.
        let is_fresh = poll.began.is_some_and(|began| now > began + SILENCE_MAX);
        if head.kind == RaftKind::Heartbeat
            && head.term == torn_flush.log_end.0
            && head.index > 0
            && is_fresh
        {
            torn_flush.log_end.1 = torn_flush.log_end.1.min(head.index);
        }
        match head.kind {
            RaftKind::PreVote | RaftKind::Vote => (head.log_term, head.index) >= torn_flush.log_end,
            RaftKind::PreVoteReply => head.reject,
            RaftKind::VoteReply | RaftKind::TimeoutNow => false,
            _ => !has_lost_term,
        }
    }

    /// The other voters that have not been heard in this round.
    pub fn unheard(&self, node: &Node, members: &Members) -> Vec<ReplicaId> {
        let mut voters = members.current(node.store()).voters;
        voters.retain(|voter| voter.0 != node.raft.id && !self.poll.heard.contains(voter));
        voters
    }

    /// Lowers the torn flush to what some voter still has.
    fn conclude(&mut self, node: &mut Node) {
        let (poll, raft) = (std::mem::take(&mut self.poll), &node.raft);
        let Some(torn_flush) = &mut self.torn_flush else {
            return;
        };
        if torn_flush.log_end == TornFlush::UNKNOWN {
            // Any vote that it forgot was for one of the others, so in a term below this.
            (torn_flush.term, torn_flush.vote) = (poll.next_term.max(raft.term + 1), raft.id);
        }
        torn_flush.log_end = torn_flush.log_end.min(poll.longest);
        self.recall_vote(node);
    }
}
