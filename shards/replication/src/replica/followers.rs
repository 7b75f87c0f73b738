//! A leader's care of its followers: who is in sync, how much log to keep for them, holding
//! producers back for one that is close behind, and feeding one that is far behind from the disk.

use std::rc::Rc;
use std::time::Duration;

use millrace_state::{NodeId, ReplicaId};
use raft::ProgressState;
use raft::eraftpb::{Message, MessageType};

use super::driver::{APPEND_BYTES_MAX, Driver};
use super::elections::ELECTION_TIMEOUT;
use super::room::Voters;
use super::{Machine, Replica, convert};
use crate::cluster::{RaftHead, RaftKind};

/// A follower that had all that was committed this recently may be promoted, or lead.
const CURRENT: Duration = Duration::from_millis(250);
/// ... and this recently, counts as in sync.
const IN_SYNC: Duration = Duration::from_secs(1);
/// Producers wait for a follower only while it keeps answering this quickly.
const PROGRESS: Duration = Duration::from_millis(100);
/// Messages of entries from the disk that may be on their way to one follower.
const CATCH_UP_MESSAGES_MAX: usize = 4;
const CATCH_UP_PAUSE: Duration = Duration::from_millis(1);
/// How often a follower that is out of space is offered entries.
const FULL_PAUSE: Duration = Duration::from_secs(1);

/// What a leader has seen of a follower in its term.
#[derive(Clone, Copy, Default)]
pub(super) struct Follower {
    heard: Duration,
    /// When its log last grew, and to where.
    progressed: (Duration, u64),
    /// The commit index at the last tick, and when the follower last had such an index.
    target: u64,
    reached: Option<Duration>,
    is_full: bool,
    is_catching_up: bool,
}

impl Driver {
    /// How many voters have `index` on their disks.
    pub fn copies(&self, index: u64) -> usize {
        let progress = self.node.raft.prs();
        let voters = progress
            .iter()
            .filter(|(id, _)| progress.conf().voters().contains(**id));
        voters.filter(|(_, voter)| voter.matched >= index).count()
    }

    pub fn is_voter(&self, id: u64) -> bool {
        self.node.raft.prs().conf().voters().contains(id)
    }

    /// Each follower that has answered lately, with Raft's record of it.
    fn answering(&self, now: Duration) -> impl Iterator<Item = (u64, &Follower, &raft::Progress)> {
        let recent = self
            .followers
            .iter()
            .filter(move |(_, seen)| now < seen.heard + ELECTION_TIMEOUT);
        recent.filter_map(|(&id, seen)| Some((id, seen, self.node.raft.prs().get(id)?)))
    }
}

impl<M: Machine> Replica<M> {
    pub(super) fn hear_follower(&self, driver: &mut Driver, head: &RaftHead) {
        let raft = &driver.node.raft;
        let Some(progress) = raft.prs().get(head.from.0).filter(|_| self.is_leader()) else {
            return;
        };
        let now = self.context.host.now();
        let follower = driver.followers.entry(head.from.0).or_insert(Follower {
            target: raft.raft_log.last_index(),
            ..Follower::default()
        });
        (follower.heard, follower.is_full) = (now, head.is_full);
        if progress.matched > follower.progressed.1 {
            follower.progressed = (now, progress.matched);
        }
        if progress.matched >= follower.target && follower.reached.replace(now).is_none() {
            self.changed.raise();
        }
        driver.lease.hear(head, now);
        self.renew_lease(driver);
    }

    /// After each turn of the driver: frees the entries that nobody lacks, and sets the throttle.
    pub(super) fn check_followers(&self, driver: &mut Driver) {
        let (suffix, window) = (driver.node.store(), driver.window_bytes);
        let mut unwanted = u64::MAX;
        let mut is_throttled = suffix.bytes_after(suffix.applied) > window;
        if self.is_leader() && !driver.followers.is_empty() {
            let now = self.context.host.now();
            for (_, seen, progress) in driver.answering(now) {
                // From memory, what it has no room for would be sent again at each heartbeat.
                if !seen.is_full || now < seen.progressed.0 + FULL_PAUSE {
                    unwanted = unwanted.min(progress.matched);
                }
                // Letting it fall out of memory would cost the disk a read for each write.
                is_throttled |= progress.state == ProgressState::Replicate
                    && progress.next_idx >= suffix.first_in_memory()
                    && now < seen.progressed.0 + PROGRESS
                    && suffix.bytes_after(progress.matched) > window / 4 * 3;
            }
        }
        self.is_throttled.set(is_throttled);
        driver.node.mut_store().release(unwanted, window);
    }

    pub(super) fn tick_followers(&self, driver: &mut Driver, hold: Option<u64>) {
        let raft = &driver.node.raft;
        let committed = raft.raft_log.committed;
        // A new leader knows nothing of a silent member, which lacks no more than it did before.
        let lacked = raft
            .prs()
            .iter()
            .map(|(_, member)| (member.matched + 1).max(driver.keep_from));
        driver.keep_from = lacked.chain(hold).min().unwrap_or_default();
        for follower in driver.followers.values_mut() {
            follower.target = committed;
        }
        let now = self.ticked.get();
        let voters = || {
            driver
                .answering(now)
                .filter(|(id, ..)| driver.is_voter(*id))
        };
        let members = driver.node.raft.prs().iter();
        self.count_room(Voters {
            with_room: voters().filter(|(_, seen, _)| !seen.is_full).count(),
            full: voters().filter(|(_, seen, _)| seen.is_full).count(),
            all: members.filter(|(id, _)| driver.is_voter(**id)).count(),
        });

        let suffix = driver.node.store();
        for to in suffix.too_far_behind.take() {
            let message = Message {
                msg_type: MessageType::MsgAppend,
                from: self.id.0,
                to,
                term: self.term(),
                index: driver.node.raft.raft_log.first_index(),
                ..Default::default()
            };
            if let Some((head, _)) = convert::to_peer(&message) {
                let kind = RaftKind::Behind;
                self.send_head(driver, RaftHead { kind, ..head }, Vec::new());
            }
        }
    }

    /// Any replica may lead next, so each keeps the log that the slowest lacks.
    pub(super) fn keep_log(&self, driver: &mut Driver, hold: Option<u64>) {
        driver.node.mut_store().first_on_disk = self.log.first_index();
        let cluster = self.context.options.cluster.as_ref();
        let (index, bytes_max) = match cluster {
            Some(cluster) if driver.node.raft.prs().iter().len() > 1 => {
                (driver.keep_from, cluster.catch_up_bytes)
            }
            _ => (u64::MAX, 0),
        };
        self.log.keep_from(index, bytes_max);
        self.log.hold_from(hold);
    }

    pub(super) fn followers_on(&self, driver: &Driver, node: NodeId) -> Vec<u64> {
        let members = driver.node.raft.prs().iter().map(|(id, _)| *id);
        members.filter(|id| ReplicaId(*id).node() == node).collect()
    }

    /// On a leader: the members that have caught up, itself among them.
    pub fn current_members(&self) -> Vec<ReplicaId> {
        self.members_current_within(CURRENT)
    }

    /// On a leader: the nodes whose voters keep up.
    pub fn in_sync(&self) -> Vec<NodeId> {
        let driver = self.driver.borrow();
        let members = self.members_current_within(IN_SYNC).into_iter();
        members
            .filter(|id| driver.is_voter(id.0))
            .map(ReplicaId::node)
            .collect()
    }

    fn members_current_within(&self, period: Duration) -> Vec<ReplicaId> {
        let (driver, now) = (self.driver.borrow(), self.context.host.now());
        let is_current = |seen: &Follower| seen.reached.is_some_and(|at| now < at + period);
        let current = driver
            .answering(now)
            .filter(|(_, seen, _)| is_current(seen));
        let mut members: Vec<_> = current
            .map(|(id, ..)| ReplicaId(id))
            .chain([self.id])
            .collect();
        members.sort_unstable();
        members
    }

    /// On a leader: the most committed entries that a member lacks.
    pub fn lag(&self) -> u64 {
        let raft = &self.driver.borrow().node.raft;
        let lags = raft
            .prs()
            .iter()
            .map(|(_, member)| raft.raft_log.committed.saturating_sub(member.matched));
        lags.max().filter(|_| self.is_leader()).unwrap_or(0)
    }

    pub(super) fn start_catch_ups(self: &Rc<Self>) {
        let ids: Vec<u64> = self.driver.borrow().followers.keys().copied().collect();
        for id in ids
            .into_iter()
            .filter(|id| self.next_from_disk(*id).is_some())
        {
            if !self.mark_catching_up(id, true) {
                self.context.host.spawn(Box::pin(self.clone().catch_up(id)));
            }
        }
    }

    /// Returns the mark as it was.
    fn mark_catching_up(&self, id: u64, is_catching_up: bool) -> bool {
        let mut driver = self.driver.borrow_mut();
        let follower = driver.followers.get_mut(&id);
        follower
            .is_none_or(|follower| std::mem::replace(&mut follower.is_catching_up, is_catching_up))
    }

    /// The index that a follower needs next if only the disk has it, and whether to send it now.
    fn next_from_disk(&self, id: u64) -> Option<(u64, bool)> {
        let (driver, now) = (self.driver.borrow(), self.context.host.now());
        let (_, seen, progress) = driver.answering(now).find(|(other, ..)| *other == id)?;
        let on_disk =
            driver.node.raft.raft_log.first_index()..driver.node.store().first_in_memory();
        // If messages were lost, only another one makes the follower say so.
        let has_room = progress.ins.count() < CATCH_UP_MESSAGES_MAX
            || now > seen.progressed.0 + ELECTION_TIMEOUT;
        let is_due = self.is_leader() && !self.is_stopped() && on_disk.contains(&progress.next_idx);
        is_due.then_some((progress.next_idx, has_room && !progress.is_paused()))
    }

    /// Reads one message's worth at a time, and leaves the disk alone for half as long again.
    async fn catch_up(self: Rc<Self>, id: u64) {
        let (host, term) = (&self.context.host, self.term());
        while let Some((from, is_ready)) = self.next_from_disk(id).filter(|_| self.term() == term) {
            let began = host.now();
            if !is_ready {
                host.sleep(CATCH_UP_PAUSE).await;
                continue;
            }
            let is_current = |index, term| self.state.group.borrow().term(index) == Some(term);
            let entries = self
                .log
                .entries(from, APPEND_BYTES_MAX as usize, &is_current)
                .await;
            let Some(entries) = entries.ok().filter(|entries| !entries.is_empty()) else {
                break;
            };
            let mut is_stalled = false;
            self.with_driver(|driver| {
                let progress = driver.node.raft.prs().get(id);
                if let Some(progress) = progress.filter(|_| self.is_leader()) {
                    is_stalled = progress.ins.count() >= CATCH_UP_MESSAGES_MAX;
                    let entries = entries.into_iter().map(convert::to_raft).collect();
                    driver
                        .node
                        .store()
                        .fetched
                        .borrow_mut()
                        .insert(from, entries);
                    driver.node.raft.send_append(id);
                    driver.node.store().fetched.take();
                }
            });
            let is_full = (self.driver.borrow().followers.get(&id)).is_some_and(|it| it.is_full);
            host.sleep(if is_full {
                FULL_PAUSE
            } else if is_stalled {
                PROGRESS
            } else {
                (host.now() - began) / 2
            })
            .await;
        }
        if self.term() == term {
            self.mark_catching_up(id, false);
        }
    }
}
