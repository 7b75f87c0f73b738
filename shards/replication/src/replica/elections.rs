//! When a follower campaigns, and how often a leader hands over.

use std::time::Duration;

use millrace_runtime::Host;
use millrace_state::{NodeId, ReplicaId};
use raft::StateRole;

use super::storage::Node;
use super::timeouts::{ELECTION_TICKS_MAX, ELECTION_TICKS_MIN};

const HANDOVER_PAUSE: Duration = Duration::from_secs(1);
const HANDOVER_PAUSE_MAX: Duration = Duration::from_secs(8);

/// The latest handover that a replica began.
#[derive(Clone, Copy)]
struct Handover {
    to: ReplicaId,
    began: Duration,
    /// The wait before the next one to the same replica. It doubles, so that a replica which keeps
    /// failing to take over does not keep the group in elections.
    pause: Duration,
}

/// Spaces out a leader's handovers.
#[derive(Default)]
pub(super) struct Handovers {
    last: Option<Handover>,
    /// No handover begins before this, after one that failed.
    not_before: Duration,
}

impl Handovers {
    /// The last handover, if it was recent and to the same replica.
    fn repeated(&self, to: ReplicaId, now: Duration) -> Option<Handover> {
        self.last
            .filter(|last| last.to == to && now < last.began + 2 * HANDOVER_PAUSE_MAX)
    }

    /// A node that is stopping does not wait out the pause between handovers to one replica.
    pub fn may_begin(&self, to: ReplicaId, now: Duration, is_stopping: bool) -> bool {
        let is_early = self
            .repeated(to, now)
            .is_some_and(|last| now < last.began + last.pause);
        now >= self.not_before && (!is_early || is_stopping)
    }

    pub fn begin(&mut self, to: ReplicaId, now: Duration) {
        let doubled = |last: Handover| (2 * last.pause).min(HANDOVER_PAUSE_MAX);
        let pause = self.repeated(to, now).map_or(HANDOVER_PAUSE, doubled);
        self.last = Some(Handover {
            to,
            began: now,
            pause,
        });
    }

    pub fn fail(&mut self, now: Duration) {
        self.not_before = now + HANDOVER_PAUSE;
    }
}

/// Whether a replica that does not lead may campaign.
pub(super) enum Candidacy {
    /// It could not serve if it won.
    Unable,
    /// It has promised its leader to help elect nobody.
    Promised,
    /// `rank` is its node's position in the group's plan.
    Free { rank: usize },
}

/// Decides when a replica that does not lead campaigns.
#[derive(Default)]
pub(super) struct ElectionTimer {
    /// Ticks until it campaigns early, because its leader closed their link.
    early_in: Option<usize>,
}

impl ElectionTimer {
    /// If the node that `closed` its link leads, the `rank`th of the others campaigns early.
    pub fn note_closed(&mut self, node: &mut Node, closed: NodeId, rank: usize) {
        let raft = &mut node.raft;
        if raft.leader_id != raft::INVALID_ID && ReplicaId(raft.leader_id).node() == closed {
            raft.leader_id = raft::INVALID_ID;
            self.early_in = Some(2 * rank);
        }
    }

    pub fn tick(&mut self, node: &mut Node, candidacy: Candidacy, host: &dyn Host) {
        let raft = &mut node.raft;
        let early_in = self
            .early_in
            .take()
            .filter(|_| raft.leader_id == raft::INVALID_ID);
        let rank = match candidacy {
            Candidacy::Unable => {
                // Its old leader's lease must still run out, or it would refuse every vote.
                raft.election_elapsed = (raft.election_elapsed + 1).min(ELECTION_TICKS_MIN);
                return;
            }
            Candidacy::Promised => {
                // Its own campaign would break the promise too.
                raft.set_randomized_election_timeout(ELECTION_TICKS_MAX - 1);
                node.tick();
                return;
            }
            Candidacy::Free { rank } => rank,
        };
        // The first founder of a new group need not wait to find that it has no leader.
        let is_first = raft.term == 0 && rank == 0;
        if raft.promotable()
            && raft.state != StateRole::Candidate
            && (early_in == Some(0) || is_first)
        {
            drop(node.campaign());
            return;
        }
        self.early_in = early_in.and_then(|ticks| ticks.checked_sub(1));
        let jitter = (host.random() % 2) as usize;
        raft.set_randomized_election_timeout(ELECTION_TICKS_MIN + 2 * rank.min(2) + jitter);
        node.tick();
    }
}
