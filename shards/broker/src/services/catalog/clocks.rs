//! Compares this node's wall clock with those in the other nodes' statuses.

use std::collections::BTreeMap;

use millrace_state::NodeId;
use millrace_state::clock::PeerClocks;

const NEAR_MS: u64 = 1000;
/// No status is this long on its way.
const FAR_MS: i64 = 5 * 60_000;

/// How far this node's clock was ahead of each other's when that last spoke.
#[derive(Default)]
pub struct Clocks(BTreeMap<NodeId, i64>);

impl Clocks {
    pub fn hear(&mut self, node: NodeId, ahead_ms: i64) {
        self.0.insert(node, ahead_ms);
    }

    /// Forgets the nodes that are not live, and says what the rest make of this one's clock.
    pub fn judge(&mut self, is_live: impl Fn(NodeId) -> bool, member_count: usize) -> PeerClocks {
        self.0.retain(|node, _| is_live(*node));
        let live = self.0.len() + 1;
        let count = |is: fn(i64) -> bool| self.0.values().filter(|it| is(**it)).count();
        let agreeing = 1 + count(|ahead_ms| ahead_ms.unsigned_abs() <= NEAR_MS);
        if 2 * count(|ahead_ms| ahead_ms > FAR_MS) >= live {
            PeerClocks::Ahead
        } else if 2 * count(|ahead_ms| ahead_ms < -FAR_MS) > live {
            PeerClocks::Behind
        } else if 2 * agreeing > live && (live > 1 || member_count == 1) {
            PeerClocks::Agree
        } else {
            PeerClocks::Unsure
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn most_nodes_decide_and_of_two_the_later_clock_is_wrong() {
        let judge = |others: &[i64], member_count| {
            let mut clocks = Clocks((1..).map(NodeId).zip(others.iter().copied()).collect());
            clocks.judge(|_| true, member_count)
        };
        let far_ms = FAR_MS + 1;
        assert_eq!(judge(&[], 1), PeerClocks::Agree);
        assert_eq!(judge(&[], 3), PeerClocks::Unsure);
        assert_eq!(judge(&[5, far_ms], 3), PeerClocks::Agree);
        assert_eq!(judge(&[2000, 2000], 3), PeerClocks::Unsure);
        assert_eq!(judge(&[far_ms], 3), PeerClocks::Ahead);
        assert_eq!(judge(&[-far_ms], 3), PeerClocks::Unsure);
        assert_eq!(judge(&[-far_ms, -far_ms], 3), PeerClocks::Behind);
    }
}
