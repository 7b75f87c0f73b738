//! A replica's clock: elections, handing leadership over, and stepping down from a stuck disk.

use std::rc::Rc;
use std::time::Duration;

use millrace_state::{Error, NodeId, Outcome, ReplicaId};
use raft::StateRole;

use super::driver::Driver;
use super::{MEMBERSHIP_KIND, Machine, Membership, Replica, Role};
use crate::cluster::encode;

pub const TICK: Duration = Duration::from_millis(50);
pub(super) const HEARTBEAT_TICKS: usize = 2;
/// A follower that hears nothing campaigns after 400 to 650 ms: the earlier, the nearer it stands to
/// the head of its group's plan, so that two seldom split the vote.
pub(super) const ELECTION_TICKS_MIN: usize = 8;
pub(super) const ELECTION_TICKS_MAX: usize = 14;
pub(super) const ELECTION_TIMEOUT: Duration = TICK.saturating_mul(ELECTION_TICKS_MIN as u32);
/// A write that takes longer than this means that the disk is stuck.
const STUCK: Duration = Duration::from_secs(3);
const HANDOVER_PAUSE: Duration = Duration::from_secs(1);
const HANDOVER_PAUSE_MAX: Duration = Duration::from_secs(8);

/// The latest handover that a replica began.
#[derive(Clone, Copy)]
pub(super) struct Handover {
    to: ReplicaId,
    began: Duration,
    /// Before the next to the same replica. One that keeps failing to take over, or to keep what it
    /// took, must not leave the group in elections for most of the time.
    pause: Duration,
}

impl<M: Machine> Replica<M> {
    /// Lets it take part in its group. A sole voter elects itself here.
    pub fn start(&self) {
        if !self.driver.borrow().is_started {
            self.with_driver(|driver| {
                driver.is_started = true;
                if driver.is_sole_voter() {
                    drop(driver.node.campaign());
                }
            });
        }
    }

    /// `rank` is its node's place in the plan. `hold` is the first index that a copy under way needs.
    pub fn tick(self: &Rc<Self>, rank: usize, hold: Option<u64>) {
        let now = self.context.host.now();
        let previous = self.ticked.replace(now);
        if self.context.is_clustered() && self.log.stats().is_damaged() {
            self.is_damaged.set(true);
        }
        if let Some(cutoff) = previous.checked_sub(self.context.options.request_timeout) {
            let outcome = Outcome::Unknown;
            self.fail_held(cutoff, &Error::Timeout { outcome });
        }
        self.with_driver(|driver| {
            let is_stuck = driver
                .writes
                .front()
                .is_some_and(|write| previous > write.since + STUCK);
            if !self.is_leader() {
                self.tick_follower(driver, rank, is_stuck);
            } else if is_stuck && !driver.is_sole_voter() {
                tracing::warn!(group = %self.group.describe(), "the disk is stuck; stepping down");
                driver
                    .node
                    .raft
                    .become_follower(self.term(), raft::INVALID_ID);
            } else {
                // A promise with a later stamp would make its follower refuse the handover.
                if driver.node.raft.lead_transferee.is_none() {
                    driver.lease.advance(now);
                }
                driver.node.tick();
                self.tick_followers(driver, hold);
            }
            self.keep_log(driver, hold);
        });
        if let Role::HandingOver { deadline, .. } = self.role.get()
            && now >= deadline
        {
            self.with_driver(|driver| {
                driver.node.raft.abort_leader_transfer();
                driver.handover_from = now + HANDOVER_PAUSE;
                self.role.set(Role::Serving);
            });
        }
        self.start_catch_ups();
    }

    fn tick_follower(&self, driver: &mut Driver, rank: usize, is_stuck: bool) {
        let is_unfit = is_stuck
            || self.has_lost_entries()
            || self.context.is_stopping.get()
            // raft-rs lets a sole voter win only with no write in flight.
            || (driver.is_sole_voter() && !driver.writes.is_empty());
        let raft = &mut driver.node.raft;
        let hurry = driver
            .hurry
            .take()
            .filter(|_| raft.leader_id == raft::INVALID_ID);
        if is_unfit {
            // Its old leader's lease must still run out, or it would refuse every vote.
            raft.election_elapsed = (raft.election_elapsed + 1).min(ELECTION_TICKS_MIN);
            return;
        }
        if driver.promise.holds(self.ticked.get()) {
            // Its own campaign would break the promise too.
            raft.set_randomized_election_timeout(ELECTION_TICKS_MAX - 1);
            driver.node.tick();
            return;
        }
        // The first founder of a new group need not wait to find that it has no leader.
        let is_first = raft.term == 0 && rank == 0;
        if raft.promotable() && raft.state != StateRole::Candidate && (hurry == Some(0) || is_first)
        {
            drop(driver.node.campaign());
            return;
        }
        driver.hurry = hurry.and_then(|ticks| ticks.checked_sub(1));
        let jitter = (self.context.host.random() % 2) as usize;
        raft.set_randomized_election_timeout(ELECTION_TICKS_MIN + 2 * rank.min(2) + jitter);
        driver.node.tick();
    }

    /// Notes that a link to or from `node` broke. If this end closed it, `node` will take back its
    /// promise.
    pub fn lose(&self, node: NodeId) {
        if self.is_leader() {
            self.with_driver(|driver| {
                for id in self.followers_on(driver, node) {
                    driver.node.report_unreachable(id);
                    driver.lease.break_link(id);
                }
                self.renew_lease(driver);
            });
        }
    }

    /// Notes that `node` closed its link. If it leads, the `rank`th of the others campaigns early. A
    /// pre-vote comes first, so a leader that is alive and has the others stays.
    pub fn note_closed(&self, node: NodeId, rank: usize) {
        self.with_driver(|driver| {
            driver.promise.release(node);
            let raft = &mut driver.node.raft;
            if raft.leader_id != raft::INVALID_ID && ReplicaId(raft.leader_id).node() == node {
                raft.leader_id = raft::INVALID_ID;
                driver.hurry = Some(2 * rank);
            }
        });
    }

    /// Stops taking proposals, finishes those in flight, and has `to` take over.
    pub fn hand_over(&self, to: ReplicaId) {
        let now = self.context.host.now();
        let (last, from) = {
            let driver = self.driver.borrow();
            (driver.handover, driver.handover_from)
        };
        let repeated =
            last.filter(|last| last.to == to && now < last.began + 2 * HANDOVER_PAUSE_MAX);
        let is_early = repeated.is_some_and(|last| now < last.began + last.pause);
        if self.role.get() != Role::Serving
            || now < from
            || (is_early && !self.context.is_stopping.get())
        {
            return;
        }
        tracing::info!(group = %self.group.describe(), to = %to.node(), "handing leadership over");
        let pause = repeated.map_or(HANDOVER_PAUSE, |last| {
            (2 * last.pause).min(HANDOVER_PAUSE_MAX)
        });
        let deadline = now + ELECTION_TIMEOUT;
        self.with_driver(|driver| {
            driver.handover = Some(Handover {
                to,
                began: now,
                pause,
            });
            self.role.set(Role::HandingOver { to, deadline });
        });
    }

    pub(super) fn continue_handover(&self, driver: &mut Driver) {
        if let Role::HandingOver { to, .. } = self.role.get()
            && driver.node.raft.lead_transferee.is_none()
            && self.applied() == self.proposed.get()
        {
            driver.lease.hand_over();
            self.renew_lease(driver);
            driver.node.transfer_leader(to.0);
        }
    }

    /// The members that count.
    pub fn membership(&self) -> Membership {
        self.driver.borrow().membership()
    }

    /// Every replica that its log names as a member, in entries that are not applied too.
    pub fn known_members(&self) -> Vec<ReplicaId> {
        let driver = self.driver.borrow();
        let entries = driver.node.store().in_memory();
        let pending =
            entries.filter_map(|entry| postcard::from_bytes::<Membership>(&entry.context).ok());
        let all = pending.chain([driver.stored_membership()]);
        let mut members: Vec<_> = all
            .flat_map(|set| [set.voters, set.learners].concat())
            .collect();
        members.sort_unstable();
        members.dedup();
        members
    }

    /// Proposes `next`, which differs from the members in one replica, unless a change is pending.
    pub fn change_members(&self, next: &Membership) {
        // Raft learns of a pending change only as it takes the proposal.
        self.with_driver(|_| {});
        if self.check_running().is_ok() && !self.driver.borrow().node.raft.has_pending_conf() {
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

    /// Whether its log still names replicas that a forced recovery banned.
    pub fn names_banned(&self) -> bool {
        let driver = self.driver.borrow();
        !driver.banned.is_empty() && driver.stored_membership() != driver.membership()
    }

    pub fn vote(&self) -> u64 {
        self.driver.borrow().node.raft.vote
    }

    /// Whether the leader has said that only a snapshot can bring it up to date.
    pub fn is_behind(&self) -> bool {
        self.driver.borrow().is_behind
    }

    /// The leader that said so, even if it cannot serve until this replica has caught up.
    pub fn ahead_leader(&self) -> Option<NodeId> {
        let leader = self.driver.borrow().node.raft.leader_id;
        let is_known = self.is_behind() && !self.is_leader() && leader != raft::INVALID_ID;
        is_known.then(|| ReplicaId(leader).node())
    }

    pub fn clear_behind(&self) {
        self.driver.borrow_mut().is_behind = false;
    }

    /// Whether a snapshot at this index and term holds every entry of its log that can matter.
    pub fn is_covered_by(&self, index: u64, term: u64) -> bool {
        !self.is_leader() && self.log_end() <= (term, index)
    }

    /// The term and index of its last entry.
    pub fn log_end(&self) -> (u64, u64) {
        self.driver.borrow().log_end()
    }
}
