//! A leader's next step towards the catalog's plan for its group. No I/O.
//!
//! Members change one at a time. A new replica is a learner until it has caught up, and a voter
//! goes only if those that remain can commit without it.

use millrace_state::{NodeId, ReplicaId};

use crate::replica::Membership;

/// What the leader knows of one node that the plan names, or that has a member.
#[derive(Clone, Copy, Debug)]
pub(super) struct Candidate {
    pub node: NodeId,
    pub is_planned: bool,
    /// The replica that the node says it has, if it is live.
    pub announced: Option<ReplicaId>,
    pub is_damaged: bool,
    pub is_full: bool,
    /// It is live, and not stopping.
    pub is_running: bool,
    /// It is neither drained nor leaving, and serves clients.
    pub is_active: bool,
}

/// A group as its leader sees it.
pub(super) struct Situation {
    pub own: ReplicaId,
    pub membership: Membership,
    /// The planned ones first, in the plan's order.
    pub candidates: Vec<Candidate>,
    /// The members that answer and have caught up, the leader among them.
    pub current: Vec<ReplicaId>,
    /// Whether the first candidate should lead when it can.
    pub prefers_first: bool,
}

impl Situation {
    /// The voter that should lead instead, if any.
    pub fn successor(&self) -> Option<ReplicaId> {
        let ready = |candidate: &Candidate| {
            let replica = candidate.announced?;
            let is_ready =
                self.membership.voters.contains(&replica) && self.current.contains(&replica);
            (is_ready && candidate.is_running && !candidate.is_damaged).then_some(replica)
        };
        let active = |candidate: &Candidate| ready(candidate).filter(|_| candidate.is_active);
        let planned = || {
            self.candidates
                .iter()
                .filter(|candidate| candidate.is_planned)
        };
        let own = self.candidate(self.own).filter(|own| active(own).is_some());
        let active_with_space =
            |candidate: &Candidate| active(candidate).filter(|_| !candidate.is_full);
        let with_space = self
            .candidates
            .iter()
            .filter(|candidate| !candidate.is_full);
        let may_go_on = 2 * with_space.filter_map(ready).count() > self.membership.voters.len();
        let successor = match own {
            Some(own) if own.is_full && may_go_on => {
                self.candidates.iter().find_map(active_with_space)
            }
            Some(own) if own.is_planned => planned()
                .next()
                .filter(|_| self.prefers_first)
                .and_then(active_with_space),
            Some(_) => {
                (planned().find_map(active_with_space)).or_else(|| planned().find_map(active))
            }
            None => (self.candidates.iter().find_map(active_with_space))
                .or_else(|| self.candidates.iter().find_map(active)),
        };
        // A damaged copy is rebuilt only once it follows, so then a drained node will do.
        let is_damaged = self.candidate(self.own).is_some_and(|own| own.is_damaged);
        successor
            .or_else(|| planned().filter(|_| is_damaged).find_map(ready))
            .filter(|successor| *successor != self.own)
    }

    /// The membership after the next change, unless none is due.
    pub fn next_membership(&self) -> Option<Membership> {
        let Membership { voters, learners } = &self.membership;
        let mut next = self.membership.clone();
        if let Some(unwanted) = learners.iter().find(|learner| !self.is_wanted(**learner)) {
            next.learners.retain(|learner| learner != unwanted);
        } else if let Some(new) = self.new_learner() {
            next.learners.push(new);
        } else if let Some(spare) = voters.iter().find(|voter| self.may_drop(**voter)) {
            next.voters.retain(|voter| voter != spare);
        } else {
            // Two voters on one node would fail together, so the old one goes first.
            let is_ready = |learner: &&ReplicaId| {
                self.current.contains(learner)
                    && voters.iter().all(|voter| voter.node() != learner.node())
            };
            let ready = learners.iter().find(is_ready)?;
            next.learners.retain(|learner| learner != ready);
            next.voters.push(*ready);
        }
        Some(next)
    }

    /// Whether the members are exactly the planned nodes' replicas.
    pub fn is_settled(&self) -> bool {
        let Membership { voters, learners } = &self.membership;
        learners.is_empty()
            && self.has_planned_voters()
            && voters.iter().all(|voter| self.is_wanted(*voter))
    }

    fn candidate(&self, replica: ReplicaId) -> Option<&Candidate> {
        self.candidates
            .iter()
            .find(|candidate| candidate.node == replica.node())
    }

    /// A silent node's replica is still wanted: only its replacement shows that it is gone.
    fn is_wanted(&self, replica: ReplicaId) -> bool {
        self.candidate(replica).is_some_and(|candidate| {
            let is_replaced = candidate
                .announced
                .is_some_and(|announced| announced != replica);
            candidate.is_planned && !is_replaced && !candidate.is_damaged
        })
    }

    fn new_learner(&self) -> Option<ReplicaId> {
        let announced = self
            .candidates
            .iter()
            .filter_map(|candidate| candidate.announced);
        let mut wanted = announced.filter(|replica| self.is_wanted(*replica));
        wanted.find(|replica| !self.membership.contains(*replica))
    }

    fn has_planned_voters(&self) -> bool {
        let mut planned = self
            .candidates
            .iter()
            .filter(|candidate| candidate.is_planned);
        let voters = || self.membership.voters.iter();
        planned.all(|planned| {
            voters().any(|voter| voter.node() == planned.node && self.is_wanted(*voter))
        })
    }

    fn may_drop(&self, voter: ReplicaId) -> bool {
        if voter == self.own || self.is_wanted(voter) {
            return false;
        }
        let rest = || {
            self.membership
                .voters
                .iter()
                .filter(|other| **other != voter)
        };
        let current = rest().filter(|other| self.current.contains(other)).count();
        let planned = self
            .candidates
            .iter()
            .filter(|candidate| candidate.is_planned)
            .count();
        let is_due = match self
            .candidate(voter)
            .filter(|candidate| candidate.is_planned)
        {
            // It still holds most of the data, so it goes only from a group at full strength whose
            // leader can rebuild it. Voters that need their own space back would wait for each
            // other, so they count, as long as the rest are a majority.
            Some(Candidate { announced, .. }) if *announced == Some(voter) => {
                let lacks_space = |it: &Candidate| it.is_damaged && it.is_full;
                let waiting = rest()
                    .filter(|other| !self.current.contains(other))
                    .filter(|other| self.candidate(**other).is_some_and(lacks_space))
                    .count();
                self.is_wanted(self.own)
                    && current + waiting + 1 >= planned
                    && (waiting == 0 || 2 * current > planned)
            }
            Some(_) => true,
            None => self.has_planned_voters(),
        };
        is_due && 2 * current > rest().count()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn id(node: u32, incarnation: u32) -> ReplicaId {
        ReplicaId::new(NodeId(node), incarnation)
    }

    fn live(replica: ReplicaId) -> Candidate {
        Candidate {
            node: replica.node(),
            is_planned: true,
            announced: Some(replica),
            is_damaged: false,
            is_full: false,
            is_running: true,
            is_active: true,
        }
    }

    /// The voters after each change, from three that node 1 leads.
    fn history(candidates: &[Candidate], current: &[ReplicaId]) -> Vec<Vec<ReplicaId>> {
        let mut membership = Membership {
            voters: vec![id(1, 0), id(2, 0), id(3, 0)],
            learners: Vec::new(),
        };
        std::iter::from_fn(|| {
            let situation = Situation {
                own: id(1, 0),
                membership: membership.clone(),
                candidates: candidates.to_vec(),
                current: current.to_vec(),
                prefers_first: true,
            };
            membership = situation.next_membership()?;
            Some(membership.voters.clone())
        })
        .collect()
    }

    #[test]
    fn a_wiped_node_comes_back_as_a_learner_and_replaces_its_old_voter() {
        let now = [id(1, 0), id(2, 0), id(3, 1)];
        let before = vec![id(1, 0), id(2, 0), id(3, 0)];
        assert_eq!(
            history(&now.map(live), &now),
            [before, now[..2].to_vec(), now.to_vec()]
        );
    }

    #[test]
    fn a_moved_replica_goes_only_once_its_successor_votes() {
        let all = [id(1, 0), id(2, 0), id(4, 0), id(3, 0)];
        let mut candidates = all.map(live);
        candidates[3].is_planned = false;
        let sizes = |current| {
            history(&candidates, current)
                .iter()
                .map(Vec::len)
                .collect::<Vec<_>>()
        };
        assert_eq!(sizes(&all), [3, 4, 3]);
        assert_eq!(sizes(&all[..2]), [3], "it has not caught up");
    }

    #[test]
    fn only_a_damaged_leader_hands_over_to_a_drained_node() {
        let all = [id(1, 0), id(2, 0), id(3, 0)];
        let membership = Membership {
            voters: all.to_vec(),
            learners: Vec::new(),
        };
        let successor = |own, is_damaged| {
            let mut candidates = all.map(live);
            candidates[0].is_damaged = is_damaged;
            (candidates[1].is_active, candidates[2].is_active) = (false, false);
            let situation = Situation {
                own,
                membership: membership.clone(),
                candidates: candidates.to_vec(),
                current: all.to_vec(),
                prefers_first: true,
            };
            situation.successor()
        };
        assert_eq!(successor(all[0], false), None);
        assert_eq!(successor(all[0], true), Some(all[1]));
        assert_eq!(successor(all[1], true), None, "it keeps the lead meanwhile");
        assert_eq!(successor(all[1], false), Some(all[0]));
    }

    #[test]
    fn two_of_five_that_need_their_space_back_are_dropped_one_at_a_time() {
        let all = [1, 2, 3, 4, 5].map(|node| id(node, 0));
        let membership = Membership {
            voters: all.to_vec(),
            learners: Vec::new(),
        };
        let voters_left = |sound: usize, is_full| {
            let mut candidates = all.map(live);
            for candidate in &mut candidates[sound..] {
                (candidate.is_damaged, candidate.is_full) = (true, is_full);
            }
            let situation = Situation {
                own: all[0],
                membership: membership.clone(),
                candidates: candidates.to_vec(),
                current: all[..sound].to_vec(),
                prefers_first: true,
            };
            situation.next_membership().map(|next| next.voters.len())
        };
        assert_eq!(voters_left(3, true), Some(4));
        assert_eq!(voters_left(3, false), None);
        assert_eq!(voters_left(2, true), None);
    }

    #[test]
    fn a_full_leader_hands_over_only_to_a_majority_with_room() {
        let all = [id(1, 0), id(2, 0), id(3, 0)];
        let membership = Membership {
            voters: all.to_vec(),
            learners: Vec::new(),
        };
        let successor = |own, full: &[usize]| {
            let mut candidates = all.map(live);
            full.iter().for_each(|at| candidates[*at].is_full = true);
            let situation = Situation {
                own,
                membership: membership.clone(),
                candidates: candidates.to_vec(),
                current: all.to_vec(),
                prefers_first: true,
            };
            situation.successor()
        };
        assert_eq!(successor(all[0], &[0]), Some(all[1]));
        assert_eq!(successor(all[1], &[0]), None, "it is not handed back");
        assert_eq!(successor(all[0], &[0, 1]), None);
    }

    #[test]
    fn a_damaged_voter_stays_while_another_is_down() {
        let all = [id(1, 0), id(2, 0), id(3, 0)];
        let mut candidates = all.map(live);
        candidates[2].is_damaged = true;
        assert_eq!(history(&candidates, &all), [all[..2].to_vec()]);
        assert!(history(&candidates, &[all[0], all[2]]).is_empty());
    }
}
