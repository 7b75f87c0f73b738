//! What a leader knows of its followers: who is in sync, how much log to keep for them, and when
//! producers should wait for one that is close behind.

use std::collections::BTreeMap;
use std::time::Duration;

use millrace_runtime::Host;
use millrace_state::ReplicaId;
use raft::ProgressState;

use super::group::Membership;
use super::members::is_voter;
use super::space::Voters;
use super::storage::Node;
use super::timeouts::ELECTION_TIMEOUT;
use crate::node::RaftHead;

/// A follower that had all that was committed this recently may be promoted, or lead.
pub(super) const CURRENT: Duration = Duration::from_millis(250);
/// A follower that had all that was committed this recently counts as in sync.
pub(super) const IN_SYNC: Duration = Duration::from_secs(1);
/// Producers wait for a follower only while it keeps answering this quickly.
pub(super) const PROGRESS: Duration = Duration::from_millis(100);
/// Messages of entries from the disk that may be on their way to one follower.
pub(super) const CATCH_UP_MESSAGES_MAX: usize = 4;
/// How often a follower that is out of space is offered entries.
pub(super) const FULL_PAUSE: Duration = Duration::from_secs(1);

/// What a leader has seen of a follower in its term.
#[derive(Clone, Copy, Default)]
struct Follower {
    heard: Duration,
    /// When its log last grew, and to where.
    progressed: Duration,
    matched: u64,
    /// The commit index at the last tick, and when the follower last had such an index.
    target: u64,
    reached: Option<Duration>,
    is_full: bool,
    is_catching_up: bool,
}

/// The next entry that a follower needs, when only the disk has it.
pub(super) struct NextFromDisk {
    pub index: u64,
    /// Whether another message may be sent now.
    pub is_ready: bool,
}

pub(super) struct Followers {
    seen: BTreeMap<u64, Follower>,
    /// The most entry bytes kept in memory for followers.
    pub window_bytes: u64,
    /// The first index that some replica lacks, as the leader last said.
    pub keep_from: u64,
}

impl Followers {
    pub fn new(window_bytes: u64) -> Self {
        Self {
            seen: BTreeMap::new(),
            window_bytes,
            keep_from: 0,
        }
    }

    pub fn clear(&mut self) {
        self.seen.clear();
    }

    pub fn retain(&mut self, members: &Membership) {
        self.seen.retain(|id, _| members.contains(ReplicaId(*id)));
    }

    pub fn ids(&self) -> Vec<u64> {
        self.seen.keys().copied().collect()
    }

    pub fn is_full(&self, id: u64) -> bool {
        self.seen.get(&id).is_some_and(|seen| seen.is_full)
    }

    /// Takes a reply from a follower that has the log through `matched`. Says whether it has caught
    /// up for the first time in this term.
    pub fn hear(&mut self, node: &Node, head: &RaftHead, matched: u64, now: Duration) -> bool {
        let follower = self.seen.entry(head.from.0).or_insert(Follower {
            target: node.raft.raft_log.last_index(),
            ..Follower::default()
        });
        (follower.heard, follower.is_full) = (now, head.is_full);
        if matched > follower.matched {
            (follower.progressed, follower.matched) = (now, matched);
        }
        matched >= follower.target && follower.reached.replace(now).is_none()
    }

    /// Frees the entries in memory that no follower lacks. Says whether producers should wait.
    pub fn release_entries(&self, node: &mut Node, is_leader: bool, host: &dyn Host) -> bool {
        let (recent, window) = (node.store(), self.window_bytes);
        let mut unwanted = u64::MAX;
        let mut is_throttled = recent.bytes_after(recent.applied) > window;
        if is_leader && !self.seen.is_empty() {
            let now = host.now();
            for (_, seen, progress) in self.answering(node, now) {
                // Entries in memory would be sent to a full follower again at each heartbeat.
                if !seen.is_full || now < seen.progressed + FULL_PAUSE {
                    unwanted = unwanted.min(progress.matched);
                }
                // Letting it fall out of memory would cost the disk a read for each write.
                is_throttled |= progress.state == ProgressState::Replicate
                    && progress.next_idx >= recent.first_in_memory()
                    && now < seen.progressed + PROGRESS
                    && recent.bytes_after(progress.matched) > window / 4 * 3;
            }
        }
        node.mut_store().release(unwanted, window);
        is_throttled
    }

    /// On a leader, at each tick. `hold` is the first index that a snapshot's receiver needs.
    pub fn tick(&mut self, node: &Node, hold: Option<u64>) {
        // A new leader knows nothing of a silent member, which lacks no more than it did before.
        let members = node.raft.prs().iter();
        let lacked = members.map(|(_, member)| (member.matched + 1).max(self.keep_from));
        self.keep_from = lacked.chain(hold).min().unwrap_or_default();
        for follower in self.seen.values_mut() {
            follower.target = node.raft.raft_log.committed;
        }
    }

    pub fn count_voters(&self, node: &Node, now: Duration) -> Voters {
        let voters = || {
            self.answering(node, now)
                .filter(|(id, ..)| is_voter(node, *id))
        };
        let members = node.raft.prs().iter();
        Voters {
            with_space: voters().filter(|(_, seen, _)| !seen.is_full).count(),
            full: voters().filter(|(_, seen, _)| seen.is_full).count(),
            all: members.filter(|(id, _)| is_voter(node, **id)).count(),
        }
    }

    /// The leader, and the followers that had every committed entry within the last `period`.
    pub fn caught_up(&self, node: &Node, period: Duration, now: Duration) -> Vec<ReplicaId> {
        let is_current = |seen: &Follower| seen.reached.is_some_and(|at| now < at + period);
        let current = self
            .answering(node, now)
            .filter(|(_, seen, _)| is_current(seen));
        let ids = current.map(|(id, ..)| id).chain([node.raft.id]);
        let mut members: Vec<_> = ids.map(ReplicaId).collect();
        members.sort_unstable();
        members
    }

    /// Notes whether a task feeds the follower from the disk. Returns the mark as it was.
    pub fn mark_catching_up(&mut self, id: u64, is_catching_up: bool) -> bool {
        let follower = self.seen.get_mut(&id);
        follower.is_none_or(|it| std::mem::replace(&mut it.is_catching_up, is_catching_up))
    }

    pub fn next_from_disk(&self, node: &Node, id: u64, now: Duration) -> Option<NextFromDisk> {
        let (_, seen, progress) = self.answering(node, now).find(|(other, ..)| *other == id)?;
        let on_disk = node.raft.raft_log.first_index()..node.store().first_in_memory();
        // If messages were lost, only another one makes the follower say so.
        let may_send = progress.ins.count() < CATCH_UP_MESSAGES_MAX
            || now > seen.progressed + ELECTION_TIMEOUT;
        on_disk
            .contains(&progress.next_idx)
            .then_some(NextFromDisk {
                index: progress.next_idx,
                is_ready: may_send && !progress.is_paused(),
            })
    }

    /// Each follower that has answered lately, with Raft's record of it.
    fn answering<'a>(
        &'a self,
        node: &'a Node,
        now: Duration,
    ) -> impl Iterator<Item = (u64, &'a Follower, &'a raft::Progress)> {
        let recent = self
            .seen
            .iter()
            .filter(move |(_, seen)| now < seen.heard + ELECTION_TIMEOUT);
        recent.filter_map(|(&id, seen)| Some((id, seen, node.raft.prs().get(id)?)))
    }
}
