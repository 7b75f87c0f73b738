//! How long a leader may serve reads without asking anyone, and the promises that this rests on.
//!
//! A heartbeat carries a stamp: its leader's clock, no later than when it was sent. The follower
//! that takes it echoes the stamp, and promises to help elect nobody for [`PROMISE`]. The leader
//! serves until a little less than that after the newest stamp that a majority has echoed.
//!
//! | A promise ends early when | Because |
//! |---|---|
//! | The leader closes its link | It is dead, or has voided that follower's echoes as it closed |
//! | The leader hands over | It has voided all echoes up to the stamp that the candidate names |
//!
//! A replica that has just opened keeps the promise that it may have made before.

use std::collections::BTreeMap;
use std::time::Duration;

use millrace_state::NodeId;

use super::members;
use super::storage::Node;
use super::timeouts::{ELECTION_TICKS_MAX, ELECTION_TIMEOUT, TICK};
use crate::node::{RaftHead, RaftKind};

const PROMISE: Duration = ELECTION_TIMEOUT;
/// Allows for clocks whose rates differ by 5%.
const LEASE: Duration = PROMISE.saturating_sub(Duration::from_millis(20));
/// A proposal needs no lease, since a majority must take it. It is refused after this much silence.
const CONTACT: Duration = TICK.saturating_mul(ELECTION_TICKS_MAX as u32);

/// Earns no lease.
const OLDEST_STAMP: u64 = 1;

/// Until when a leader with other voters serves.
#[derive(Clone, Copy)]
pub(super) struct Expiry {
    pub reads: Duration,
    pub proposals: Duration,
}

/// A leader's side, in one term. Stamps are microseconds, and never zero.
#[derive(Default)]
pub(super) struct Lease {
    stamp: u64,
    /// The stamp of the latest handover, or the last before the term. No echo up to it counts.
    handed_over: u64,
    echoes: BTreeMap<u64, Echo>,
}

#[derive(Clone, Copy, Default)]
struct Echo {
    heard: Duration,
    stamp: u64,
    /// The stamp when its link last broke. No echo up to it counts.
    broken: u64,
}

/// A follower's side.
#[derive(Default)]
pub(super) struct Promise {
    until: Duration,
    /// `None` if it was made before this replica opened.
    leader: Option<NodeId>,
    term: u64,
    stamp: u64,
    /// With which the leader last asked this replica to take over.
    handover_stamp: u64,
}

impl Lease {
    pub fn new(now: Duration) -> Self {
        let mut lease = Self::default();
        lease.advance(now);
        lease.handed_over = lease.stamp - 1;
        lease
    }

    pub fn advance(&mut self, now: Duration) {
        self.stamp = now.as_micros() as u64 + OLDEST_STAMP + 1;
    }

    pub fn hear(&mut self, head: &RaftHead, now: Duration) {
        let echo = self.echoes.entry(head.from.0).or_default();
        echo.heard = now;
        if head.kind == RaftKind::HeartbeatReply {
            // A node of 0.1.0 echoes nothing.
            let stamp = head.stamp().unwrap_or(self.stamp);
            echo.stamp = echo.stamp.max(stamp.min(self.stamp));
        }
    }

    pub fn break_link(&mut self, follower: u64) {
        self.echoes.entry(follower).or_default().broken = self.stamp;
    }

    pub fn hand_over(&mut self) {
        self.handed_over = self.stamp;
    }

    /// Until when the leader may serve. `None` if it is the only voter, and needs no lease.
    pub fn renew(&mut self, node: &Node) -> Option<Expiry> {
        if members::is_sole_voter(node) {
            return None;
        }
        let progress = node.raft.prs();
        self.echoes.retain(|id, _| progress.get(*id).is_some());
        let is_voter = |id: &u64| members::is_voter(node, *id);
        let voters = progress.iter().filter(|(id, _)| is_voter(id)).count();
        Some(self.expiry(voters / 2, &is_voter))
    }

    /// `needed` other voters make a majority with the leader.
    fn expiry(&self, needed: usize, is_voter: &impl Fn(&u64) -> bool) -> Expiry {
        let of_majority = |until: &dyn Fn(&Echo) -> Duration| {
            let voters = self.echoes.iter().filter(|(id, _)| is_voter(id));
            let all = voters.map(|(_, echo)| until(echo));
            let holds = |at: &Duration| all.clone().filter(|other| other >= at).count() >= needed;
            all.clone().filter(holds).max().unwrap_or_default()
        };
        let since = |at: Duration, period| if at.is_zero() { at } else { at + period };
        Expiry {
            reads: of_majority(&|echo| {
                let counts = echo.stamp > echo.broken.max(self.handed_over);
                since(Duration::from_micros(echo.stamp * u64::from(counts)), LEASE)
            }),
            proposals: of_majority(&|echo| since(echo.heard, CONTACT)),
        }
    }
}

impl Promise {
    /// For a replica that opens in `term`. In term 0 it has never had a leader.
    pub fn inherited(term: u64, now: Duration) -> Self {
        Self {
            until: if term > 0 { now + PROMISE } else { now },
            ..Self::default()
        }
    }

    pub fn holds(&self, now: Duration) -> bool {
        now < self.until
    }

    /// Takes a heartbeat of the current term.
    pub fn renew(&mut self, head: &RaftHead, now: Duration) {
        let is_same = self.term == head.term;
        let stamp = head.stamp().unwrap_or(0);
        self.stamp = stamp.max(if is_same { self.stamp } else { 0 });
        (self.until, self.leader, self.term) = (now + PROMISE, Some(head.from.node()), head.term);
    }

    pub fn release(&mut self, node: NodeId) {
        if self.leader == Some(node) {
            self.until = Duration::ZERO;
        }
    }

    /// Whether Raft may see a request for a vote, or an order to take over.
    pub fn admits(&mut self, head: &RaftHead, now: Duration) -> bool {
        let (leaders_term, is_handover) = match head.kind {
            RaftKind::TimeoutNow => (head.term, true),
            _ => (head.term.saturating_sub(1), head.is_handover),
        };
        if leaders_term < self.term {
            // Raft refuses it, and may tell its sender so.
            return true;
        }
        // A leader whose handover failed serves again, on promises with later stamps.
        let is_stale = leaders_term == self.term && head.stamp().is_some_and(|it| it < self.stamp);
        if is_handover && !is_stale && self.leader.is_some() {
            self.until = Duration::ZERO;
        }
        if head.kind == RaftKind::TimeoutNow && !self.holds(now) {
            self.handover_stamp = head.stamp().unwrap_or(0);
        }
        !self.holds(now)
    }
}

/// Gives an outgoing message its stamp, if it is of a kind that has one.
pub(super) fn stamp(head: &mut RaftHead, lease: &Lease, promise: &Promise) {
    head.set_stamp(match head.kind {
        RaftKind::Heartbeat => lease.stamp,
        RaftKind::HeartbeatReply if head.term == promise.term => promise.stamp,
        RaftKind::HeartbeatReply => OLDEST_STAMP,
        RaftKind::TimeoutNow => lease.handed_over,
        RaftKind::Vote if head.is_handover => promise.handover_stamp,
        _ => return,
    });
}

#[cfg(test)]
mod tests {
    use millrace_state::ReplicaId;

    use super::*;

    fn message(kind: RaftKind, from: u32, term: u64, stamp: u64) -> RaftHead {
        RaftHead {
            kind,
            from: ReplicaId::new(NodeId(from), 0),
            to: ReplicaId::new(NodeId(9), 0),
            term,
            log_term: 0,
            index: 0,
            commit: 0,
            commit_term: 0,
            reject: false,
            reject_hint: stamp,
            is_handover: kind == RaftKind::Vote,
            keep_from: 0,
            is_full: false,
            entries: Vec::new(),
        }
    }

    /// One leader of term 1 and one follower, with every message delayed at random.
    #[test]
    fn a_follower_helps_elect_nobody_while_its_echoes_give_a_lease() {
        for seed in 0..300 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut now = Duration::from_secs(1);
            let (mut lease, mut promise) = (Lease::new(now), Promise::default());
            let (mut under_way, mut leased) = (Vec::new(), 0);
            let follower = ReplicaId::new(NodeId(2), 0).0;
            for _ in 0..400 {
                now += Duration::from_millis(random.u64(1..40));
                match random.u8(..40) {
                    0 => {
                        // A link keeps its order, so it gets no older heartbeat than it had.
                        under_way.retain(|head: &RaftHead| {
                            head.kind != RaftKind::Heartbeat || head.stamp() >= Some(promise.stamp)
                        });
                        promise = Promise::inherited(1, now);
                    }
                    1 => {
                        lease.break_link(follower);
                        promise.release(NodeId(1));
                    }
                    2 => {
                        lease.hand_over();
                        under_way.push(message(RaftKind::Vote, 3, 2, lease.handed_over));
                    }
                    3..14 => {
                        lease.advance(now);
                        under_way.push(message(RaftKind::Heartbeat, 1, 1, lease.stamp));
                    }
                    _ if under_way.is_empty() => {}
                    _ => match under_way.swap_remove(random.usize(..under_way.len())) {
                        head if head.kind == RaftKind::Heartbeat => {
                            promise.renew(&head, now);
                            under_way.push(message(RaftKind::HeartbeatReply, 2, 1, promise.stamp));
                        }
                        head if head.kind == RaftKind::Vote => _ = promise.admits(&head, now),
                        head => lease.hear(&head, now),
                    },
                }
                let is_leased = now < lease.expiry(1, &|_| true).reads;
                let votes = promise.admits(&message(RaftKind::PreVote, 3, 2, 0), now);
                assert!(!(is_leased && votes), "seed {seed}");
                leased += u32::from(is_leased);
            }
            assert!(leased > 0, "seed {seed}");
        }
    }
}
