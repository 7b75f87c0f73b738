//! The Raft state of one replica: raft-rs's node, and the parts that Millrace adds to it.

use std::collections::VecDeque;
use std::time::Duration;

use millrace_io::{HardState, Recovered, WriteId};
use millrace_state::{LaneId, ReplicaId};
use raft::RawNode;
use raft::eraftpb::{self, ConfState, Message};

use super::convert;
use super::elections::{ElectionTimer, Handovers};
use super::error::ReplicaError;
use super::followers::Followers;
use super::group::Membership;
use super::lease::{Lease, Promise};
use super::members::Members;
use super::storage::{Node, RecentEntries};
use super::timeouts::{ELECTION_TICKS_MAX, ELECTION_TICKS_MIN, HEARTBEAT_TICKS};
use super::vote_guard::VoteGuard;
use crate::node::{Context, ReplicaRecord};

/// One message to a follower has this much, or one entry.
pub(super) const APPEND_BYTES_MAX: u64 = 1 << 20;

/// A write in flight.
pub(super) struct Write {
    pub id: WriteId,
    /// The last `Ready` that it makes durable.
    pub ready: u64,
    pub term: u64,
    pub since: Duration,
    pub then_send: Vec<Message>,
}

pub(super) struct Consensus {
    pub node: Node,
    pub members: Members,
    pub followers: Followers,
    pub election: ElectionTimer,
    pub handovers: Handovers,
    pub lease: Lease,
    pub promise: Promise,
    pub guard: VoteGuard,
    /// The leader has said that its log no longer reaches back to this one.
    pub is_behind: bool,
    pub is_started: bool,
    pub writes: VecDeque<Write>,
    /// The entries that are committed and durable here, and not applied yet.
    pub committed: VecDeque<millrace_io::Entry>,
    /// The last write that is durable, and its term.
    pub durable: WriteId,
    pub durable_term: u64,
}

impl Consensus {
    pub fn new(
        context: &Context,
        group: LaneId,
        record: &ReplicaRecord,
        mut recent: RecentEntries,
        recovered: Recovered,
        memory_bytes: usize,
    ) -> Result<Self, ReplicaError> {
        let HardState { term, vote, commit } = recovered.hard_state;
        recent.hard_state = eraftpb::HardState {
            term,
            vote,
            commit,
            ..Default::default()
        };
        let id = record.replica.unwrap_or_default();
        let members = Members::new(record);
        let Membership { voters, learners } = members.current(&recent);
        let ids = |replicas: Vec<ReplicaId>| replicas.into_iter().map(|id| id.0);
        recent.conf_state = ConfState::from((ids(voters), ids(learners)));
        for entry in recovered.unapplied {
            recent.push(convert::to_raft(entry));
        }
        let config = raft::Config {
            id: id.0,
            applied: recovered.applied_index,
            election_tick: ELECTION_TICKS_MIN,
            max_election_tick: ELECTION_TICKS_MAX,
            heartbeat_tick: HEARTBEAT_TICKS,
            max_size_per_msg: APPEND_BYTES_MAX,
            pre_vote: true,
            check_quorum: true,
            // A lane's followers serve nobody, so the next append or heartbeat tells them soon enough.
            skip_bcast_commit: group != LaneId::CATALOG,
            ..Default::default()
        };
        let logger = slog::Logger::root(slog::Discard, slog::o!());
        let mut node = RawNode::new(&config, recent, &logger)?;
        if term < record.term_min {
            node.raft.become_follower(record.term_min, raft::INVALID_ID);
        }
        let flush_bytes = context.options.flush_bytes_max;
        let window_bytes = (memory_bytes / 4).clamp(4 * flush_bytes, 16 * flush_bytes);
        let guard = VoteGuard::new(record.torn_flush);
        guard.recall_vote(&mut node);
        Ok(Self {
            node,
            members,
            followers: Followers::new(window_bytes as u64),
            election: ElectionTimer::default(),
            handovers: Handovers::default(),
            lease: Lease::default(),
            promise: Promise::inherited(term, context.host.now()),
            guard,
            is_behind: false,
            is_started: false,
            writes: VecDeque::new(),
            committed: VecDeque::new(),
            durable: WriteId(0),
            durable_term: term,
        })
    }
}
