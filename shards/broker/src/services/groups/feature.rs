//! All that one lane keeps for the groups that it coordinates.

use std::rc::Rc;

use millrace_runtime::Class;
use millrace_state::GroupProtocol;
use millrace_state::kafka_groups::{Caller, Refusal};

use super::deletions::Deletions;
use super::directory::Directory;
use super::kafka::{KafkaGroups, Verdict};
use super::limits::GroupLimits;
use super::wire::WireGroups;
use crate::lane::{Feature, Lane, LaneListener};

pub struct Groups {
    pub(super) lane: Rc<Lane>,
    pub(super) kafka: Rc<KafkaGroups>,
    pub directory: Rc<Directory>,
    pub limits: Rc<GroupLimits>,
    pub wire: WireGroups,
    pub(super) deletions: Rc<Deletions>,
}

impl Feature for Groups {
    fn lane(&self) -> &Lane {
        &self.lane
    }
}

impl LaneListener for Groups {
    fn term_changed(&self) {
        self.kafka.reset();
        self.wire.reset();
    }
}

impl Groups {
    pub(super) fn start(lane: &Rc<Lane>) -> Rc<Self> {
        let kafka = Rc::new(KafkaGroups::new(lane.clone()));
        let directory = Rc::new(Directory::new(lane.clone(), kafka.clone()));
        let limits = Rc::new(GroupLimits::new(
            lane.clone(),
            kafka.clone(),
            directory.clone(),
        ));
        let groups = Rc::new(Self {
            lane: lane.clone(),
            wire: WireGroups::new(lane.clone(), directory.clone(), limits.clone()),
            kafka,
            deletions: Rc::default(),
            directory,
            limits,
        });
        lane.listen(&groups);
        let own = groups.clone();
        lane.spawn(async move { own.kafka.run_timers().await });
        let own = groups.clone();
        lane.spawn(async move { own.wire.run_timers().await });
        let limits = groups.limits.clone();
        lane.spawn_in(
            Class::Background,
            async move { limits.list_idle_groups().await },
        );
        groups
    }

    /// Whether a Kafka client may commit offsets for the group. A member's session is renewed.
    pub fn check_kafka_commit(&self, group: &str, caller: &Caller) -> Verdict<()> {
        self.check_not_wire(group)?;
        self.kafka
            .step(|live, now, _| live.handle_commit(now, group, caller))
    }

    /// The same in a transaction, which may commit during a rebalance.
    pub fn check_kafka_txn_commit(&self, group: &str, caller: &Caller) -> Verdict<()> {
        // Older producers cannot name a member, and rely on their epoch alone.
        if caller.generation < 0 && caller.member.is_empty() {
            return self.check_not_wire(group);
        }
        match self.check_kafka_commit(group, caller) {
            Err(Refusal::Rebalancing) => Ok(()),
            verdict => verdict,
        }
    }

    fn check_not_wire(&self, group: &str) -> Verdict<()> {
        (self.directory.check_protocol(group, GroupProtocol::Kafka))
            .map_err(|_| Refusal::UnknownMember)
    }
}
