//! What the supervisor and backups do with a [`Replica`]: ticks, lost links, handovers, changes of
//! members, and pauses.

use std::rc::Rc;
use std::time::Duration;

use millrace_state::{Error, LaneId, NodeId, Outcome, ReplicaId};
use raft::eraftpb::{Message, MessageType};

use super::consensus::Consensus;
use super::elections::Candidacy;
use super::followers::{CURRENT, IN_SYNC};
use super::group::Membership;
use super::handle::{Replica, Role};
use super::machine::{MEMBERSHIP_KIND, Machine};
use super::members::{is_sole_voter, is_voter};
use super::pause::PAUSE_MAX;
use super::timeouts::ELECTION_TIMEOUT;
use super::{catch_up, convert, storage};
use crate::node::{RaftHead, RaftKind, TornFlush, encode};

/// A write that takes longer than this means that the disk is stuck.
const WRITE_TIME_MAX: Duration = Duration::from_secs(3);

impl<M: Machine> Replica<M> {
    /// Lets it take part in its group. A sole voter elects itself here.
    pub(crate) fn start(&self) {
        if !self.consensus.borrow().is_started {
            self.with_consensus(|consensus| {
                consensus.is_started = true;
                if is_sole_voter(&consensus.node) {
                    drop(consensus.node.campaign());
                }
            });
        }
    }

    /// `rank` is its node's position in the plan. `hold` is the first index that the receiver of a
    /// snapshot needs.
    pub(crate) fn tick(self: &Rc<Self>, rank: usize, hold: Option<u64>) {
        let now = self.context.host.now();
        let previous = self.ticked.replace(now);
        if self.context.is_clustered() && self.log.stats().is_damaged() {
            self.is_damaged.set(true);
        }
        if let Some(cutoff) = previous.checked_sub(self.context.options.request_timeout) {
            let outcome = Outcome::Unknown;
            self.replies.fail(cutoff, &Error::Timeout { outcome });
        }
        self.with_consensus(|consensus| {
            let is_stuck = consensus
                .writes
                .front()
                .is_some_and(|write| previous > write.since + WRITE_TIME_MAX);
            if !self.is_leader() {
                self.tick_as_follower(consensus, rank, is_stuck);
            } else if is_stuck && !is_sole_voter(&consensus.node) {
                tracing::warn!(group = %self.group.describe(), "the disk is stuck; stepping down");
                consensus
                    .node
                    .raft
                    .become_follower(self.term(), raft::INVALID_ID);
            } else {
                self.tick_as_leader(consensus, hold, now);
            }
            self.keep_log(consensus, hold);
        });
        if let Role::HandingOver { deadline, .. } = self.role.get()
            && now >= deadline
        {
            self.with_consensus(|consensus| {
                consensus.node.raft.abort_leader_transfer();
                consensus.handovers.fail(now);
                self.role.set(Role::Serving);
            });
        }
        catch_up::start(self);
    }

    fn tick_as_follower(&self, consensus: &mut Consensus, rank: usize, is_stuck: bool) {
        let is_unable = is_stuck
            || self.has_lost_entries()
            || self.context.is_stopping.get()
            // raft-rs lets a sole voter win only with no write in flight.
            || (is_sole_voter(&consensus.node) && !consensus.writes.is_empty());
        let candidacy = if is_unable {
            Candidacy::Unable
        } else if consensus.promise.holds(self.ticked.get()) {
            Candidacy::Promised
        } else {
            Candidacy::Free { rank }
        };
        consensus
            .election
            .tick(&mut consensus.node, candidacy, &*self.context.host);
    }

    fn tick_as_leader(&self, consensus: &mut Consensus, hold: Option<u64>, now: Duration) {
        // A promise with a later stamp would make its follower refuse the handover.
        if consensus.node.raft.lead_transferee.is_none() {
            consensus.lease.advance(now);
        }
        consensus.node.tick();
        consensus.followers.tick(&consensus.node, hold);
        let voters = consensus.followers.count_voters(&consensus.node, now);
        self.space.count(&self.log, voters, now);
        for to in consensus.node.store().too_far_behind.take() {
            let message = Message {
                msg_type: MessageType::MsgAppend,
                from: self.id.0,
                to,
                term: self.term(),
                index: consensus.node.raft.raft_log.first_index(),
                ..Default::default()
            };
            if let Some((head, _)) = convert::to_peer(&message) {
                let kind = RaftKind::Behind;
                self.send_head(consensus, RaftHead { kind, ..head }, Vec::new());
            }
        }
    }

    /// Notes that a link to or from `node` broke. If this end closed it, `node` will take back its
    /// promise.
    pub(crate) fn note_link_lost(&self, node: NodeId) {
        if self.is_leader() {
            self.with_consensus(|consensus| {
                let members = consensus.node.raft.prs().iter().map(|(id, _)| *id);
                let lost: Vec<_> = members.filter(|id| ReplicaId(*id).node() == node).collect();
                for id in lost {
                    consensus.node.report_unreachable(id);
                    consensus.lease.break_link(id);
                }
                self.renew_lease(consensus);
            });
        }
    }

    /// Notes that `node` closed its link. If it leads, the `rank`th of the others campaigns early. A
    /// pre-vote comes first, so a leader that is alive and has the others stays.
    pub(crate) fn note_closed(&self, node: NodeId, rank: usize) {
        self.with_consensus(|consensus| {
            consensus.promise.release(node);
            consensus
                .election
                .note_closed(&mut consensus.node, node, rank);
        });
    }

    /// Stops taking proposals, finishes those in flight, and has `to` take over.
    pub(crate) fn hand_over(&self, to: ReplicaId) {
        let now = self.context.host.now();
        let is_stopping = self.context.is_stopping.get();
        let may_begin = self
            .consensus
            .borrow()
            .handovers
            .may_begin(to, now, is_stopping);
        if self.role.get() != Role::Serving || !may_begin {
            return;
        }
        tracing::info!(group = %self.group.describe(), to = %to.node(), "handing leadership over");

        let deadline = now + ELECTION_TIMEOUT;
        self.with_consensus(|consensus| {
            consensus.handovers.begin(to, now);
            self.role.set(Role::HandingOver { to, deadline });
        });
    }

    /// The members that count.
    pub fn membership(&self) -> Membership {
        let consensus = self.consensus.borrow();
        consensus.members.current(consensus.node.store())
    }

    /// Proposes `next`, which differs from the members in one replica, unless a change is pending.
    pub(crate) fn change_members(&self, next: &Membership) {
        // Raft learns of a pending change only as it takes the proposal.
        self.with_consensus(|_| {});
        if self.check_running().is_ok() && !self.consensus.borrow().node.raft.has_pending_conf() {
            let nodes = |ids: &[ReplicaId]| ids.iter().map(|id| id.node().0).collect::<Vec<_>>();
            let (voters, learners) = (nodes(&next.voters), nodes(&next.learners));
            tracing::info!(group = %self.group.describe(), ?voters, ?learners, "changing members");
            self.propose_entry(millrace_io::Entry {
                index: 0,
                term: 0,
                kind: MEMBERSHIP_KIND,
                data: encode(next),
            });
        }
    }

    pub(crate) fn vote(&self) -> u64 {
        self.consensus.borrow().node.raft.vote
    }

    /// Whether the leader has said that only a snapshot can bring it up to date.
    pub(crate) fn is_behind(&self) -> bool {
        self.consensus.borrow().is_behind
    }

    /// The leader that has said that this replica is behind. It may be unable to serve until this
    /// replica has caught up.
    pub(crate) fn snapshot_source(&self) -> Option<NodeId> {
        let leader = self.consensus.borrow().node.raft.leader_id;
        let is_known = self.is_behind() && !self.is_leader() && leader != raft::INVALID_ID;
        is_known.then(|| ReplicaId(leader).node())
    }

    pub(crate) fn clear_behind(&self) {
        self.consensus.borrow_mut().is_behind = false;
    }

    /// Whether a snapshot at this index and term holds every entry of its log that can matter.
    pub(crate) fn is_covered_by(&self, index: u64, term: u64) -> bool {
        !self.is_leader() && self.log_end() <= (term, index)
    }

    /// The term and index of its last entry.
    pub(crate) fn log_end(&self) -> (u64, u64) {
        storage::log_end(&self.consensus.borrow().node)
    }

    /// Every replica that its log names as a member, in unapplied entries too.
    pub(crate) fn known_members(&self) -> Vec<ReplicaId> {
        let consensus = self.consensus.borrow();
        consensus.members.all_known(consensus.node.store())
    }

    /// Whether its log still names replicas that a forced recovery banned.
    pub(crate) fn names_banned(&self) -> bool {
        let consensus = self.consensus.borrow();
        consensus.members.names_banned(consensus.node.store())
    }

    /// On a leader: the members that have caught up, itself among them.
    pub(crate) fn current_members(&self) -> Vec<ReplicaId> {
        let (consensus, now) = (self.consensus.borrow(), self.context.host.now());
        consensus.followers.caught_up(&consensus.node, CURRENT, now)
    }

    /// On a leader: the nodes whose voters keep up.
    pub fn in_sync(&self) -> Vec<NodeId> {
        let (consensus, now) = (self.consensus.borrow(), self.context.host.now());
        let members = consensus.followers.caught_up(&consensus.node, IN_SYNC, now);
        let voters = members
            .into_iter()
            .filter(|id| is_voter(&consensus.node, id.0));
        voters.map(ReplicaId::node).collect()
    }

    /// On a leader: the most committed entries that a member lacks.
    pub fn lag(&self) -> u64 {
        let raft = &self.consensus.borrow().node.raft;
        let lags = raft
            .prs()
            .iter()
            .map(|(_, member)| raft.raft_log.committed.saturating_sub(member.matched));
        lags.max().filter(|_| self.is_leader()).unwrap_or(0)
    }

    /// What its record should say of torn flushes.
    pub(crate) fn torn_flush(&self) -> Option<TornFlush> {
        self.consensus.borrow().guard.torn_flush()
    }

    /// While a torn flush limits its votes: the nodes that it has yet to hear from.
    pub fn unheard_voters(&self) -> Option<Vec<NodeId>> {
        let Consensus {
            guard,
            node,
            members,
            ..
        } = &*self.consensus.borrow();
        let unheard = guard
            .is_active(node)
            .then(|| guard.unheard(node, members))?;
        Some(unheard.into_iter().map(ReplicaId::node).collect())
    }

    /// Takes the next step towards voting freely after a torn flush. A voter that `is_gone` will
    /// never be heard.
    pub(crate) fn resolve_torn_flush(&self, is_gone: impl Fn(ReplicaId) -> bool) {
        {
            let Consensus { guard, node, .. } = &mut *self.consensus.borrow_mut();
            if !guard.is_active(node) {
                return guard.reset();
            }
        }
        let now = self.context.host.now();
        self.with_consensus(|consensus| {
            let Consensus {
                guard,
                node,
                members,
                ..
            } = consensus;
            if guard.advance(node, members, is_gone, now) && !guard.is_active(node) {
                let group = self.group.describe();
                tracing::info!(%group, "no other copy has the flush that was cut; voting again");
            }
        });
    }

    /// Has a serving leader write, send and apply nothing until [`Replica::resume`], or for 200 ms
    /// at most. Requests queue as they would for a slow disk.
    pub fn pause(self: &Rc<Self>, ticket: u64) -> Result<(), Error> {
        self.check_running()?;
        // The catalog's followers act on what is committed, and may have done so already.
        let is_overtaken = self.group == LaneId::CATALOG
            && self.consensus.borrow().node.raft.raft_log.committed > self.applied();
        if is_overtaken || self.pause.is_active() {
            return Err(Error::not_leader(self.group));
        }
        self.pause.begin(ticket);
        let replica = self.clone();
        self.context.host.spawn(Box::pin(async move {
            replica.context.host.sleep(PAUSE_MAX).await;
            replica.resume(ticket);
        }));
        Ok(())
    }

    /// Returns whether that pause had lasted until now. The replica runs once the caller yields.
    pub fn resume(&self, ticket: u64) -> bool {
        let was_paused = self.pause.end(ticket);
        if was_paused {
            self.work.raise();
        }
        was_paused
    }
}
