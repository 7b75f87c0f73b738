//! A group's members: those that the log names, less those that a forced recovery banned.

use millrace_state::ReplicaId;
use raft::eraftpb::{ConfChange, ConfChangeType};

use super::group::Membership;
use super::storage::{Node, RecentEntries};
use crate::node::ReplicaRecord;

pub(super) struct Members {
    founders: Vec<ReplicaId>,
    banned: Vec<ReplicaId>,
    own: ReplicaId,
}

impl Members {
    pub fn new(record: &ReplicaRecord) -> Self {
        Self {
            founders: record.founders.clone(),
            banned: record.banned.clone(),
            own: record.replica.unwrap_or_default(),
        }
    }

    pub fn is_banned(&self, replica: ReplicaId) -> bool {
        self.banned.contains(&replica)
    }

    /// The members according to the applied entries, banned replicas included.
    fn stored(&self, recent: &RecentEntries) -> Membership {
        let applied = recent.group.borrow().membership.clone();
        applied.unwrap_or_else(|| Membership {
            voters: self.founders.clone(),
            learners: Vec::new(),
        })
    }

    /// The members that count.
    pub fn current(&self, recent: &RecentEntries) -> Membership {
        self.stored(recent).without(&self.banned, self.own)
    }

    /// Whether the log still names a banned replica.
    pub fn names_banned(&self, recent: &RecentEntries) -> bool {
        !self.banned.is_empty() && self.stored(recent) != self.current(recent)
    }

    /// Every replica that the log names as a member, in unapplied entries too.
    pub fn all_known(&self, recent: &RecentEntries) -> Vec<ReplicaId> {
        let entries = recent.in_memory();
        let pending =
            entries.filter_map(|entry| postcard::from_bytes::<Membership>(&entry.context).ok());
        let all = pending.chain([self.stored(recent)]);
        let mut members: Vec<_> = all
            .flat_map(|set| [set.voters, set.learners].concat())
            .collect();
        members.sort_unstable();
        members.dedup();
        members
    }

    /// Brings raft-rs's members in line with the applied ones. It takes one change at a time, and
    /// never a group with no voter, so voters are added first. Returns the members, unless
    /// there is no voter and nothing was done.
    pub fn apply(&self, node: &mut Node) -> raft::Result<Option<Membership>> {
        let wanted = self.current(node.store());
        if wanted.voters.is_empty() {
            return Ok(None);
        }
        let known = node.raft.prs().conf().to_conf_state();
        let added = |ids: &[ReplicaId], known: &[u64], change| {
            let new = ids.iter().filter(|id| !known.contains(&id.0));
            new.map(|id| (change, id.0)).collect::<Vec<_>>()
        };
        let mut changes = added(&wanted.voters, &known.voters, ConfChangeType::AddNode);
        changes.extend(added(
            &wanted.learners,
            &known.learners,
            ConfChangeType::AddLearnerNode,
        ));
        let gone = known
            .voters
            .iter()
            .chain(&known.learners)
            .filter(|id| !wanted.contains(ReplicaId(**id)));
        changes.extend(gone.map(|id| (ConfChangeType::RemoveNode, *id)));
        for (change_type, node_id) in changes {
            node.apply_conf_change(&ConfChange {
                change_type,
                node_id,
                ..Default::default()
            })?;
        }
        Ok(Some(wanted))
    }
}

pub(super) fn is_voter(node: &Node, id: u64) -> bool {
    node.raft.prs().conf().voters().contains(id)
}

pub(super) fn is_sole_voter(node: &Node) -> bool {
    node.raft.prs().is_singleton() && node.raft.promotable()
}

/// How many voters have `index` on their disks.
pub(super) fn copies(node: &Node, index: u64) -> usize {
    let progress = node.raft.prs();
    let voters = progress
        .iter()
        .filter(|(id, _)| progress.conf().voters().contains(**id));
    voters.filter(|(_, voter)| voter.matched >= index).count()
}
