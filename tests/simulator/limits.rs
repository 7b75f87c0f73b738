//! What a lane gives up at its limits, which takes minutes or days to come about.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use millrace_broker::Shard;
use millrace_broker::api::NewBatch;
use millrace_broker::lane::Append;
use millrace_broker::routing::{Call, Routing};
use millrace_broker::services::groups::{
    Claim, CommitOffsets, Committer, JoinGroup, LeaveGroup, MemberCall, group_names,
};
use millrace_runtime::sim::Sim;
use millrace_shards::Options;
use millrace_state::offsets::Commit;
use millrace_state::producers::Producer;
use millrace_state::settings::Durability;
use millrace_state::topics::{Expect, TopicChange};
use millrace_state::{Error, Topic};
use millrace_wire::batch::BatchBuilder;

use crate::direct::Direct;
use crate::node::{self, Node};
use crate::scenario::start;
use crate::world::World;

const MINUTE: Duration = Duration::from_secs(60);
const HOUR: Duration = Duration::from_secs(3600);

/// A node with one lane, and the topic `t`.
struct Rig {
    node: Rc<Node>,
    shard: Rc<Shard>,
    topic: Arc<Topic>,
}

impl Rig {
    fn new(sim: &Sim, limit: impl FnOnce(&mut Options)) -> Self {
        let world = Rc::new(World::new(sim, None));
        node::format(&world, &world.disk);
        let mut options = node::small_options(&world);
        (options.cores, options.group_session_timeout) = (vec![0], 1000 * HOUR);
        limit(&mut options);
        let node = start(&world, options).unwrap();
        let change = TopicChange::Define {
            expect: Expect::Absent,
            partitions: Some(2),
            settings: Vec::new(),
        };
        node.process
            .block_on(crate::admin::change_topic(&node, "t", change));
        let shard = node.any_shard();
        let topic = shard.catalog().topic("t").unwrap().clone();
        Self { node, shard, topic }
    }

    fn sleep(&self, time: Duration) {
        self.node
            .process
            .block_on(self.node.process.host().sleep(time));
    }

    fn skip_days(&self, days: u32) {
        self.node.process.skip(days * 24 * HOUR);
        self.sleep(MINUTE);
    }

    fn publish(&self, name: &str, partition: usize, sequence: u64) -> Result<u64, Error> {
        let mut batch = BatchBuilder::new();
        batch.push(0, None, Some(b"v"), &[]);
        let producer = Producer::Named {
            name: name.into(),
            epoch: 0,
            sequence,
            idempotent: true,
        };
        let (place, batch) = (
            self.topic.partitions[partition],
            NewBatch::new(batch.finish(), 1, producer),
        );
        let append = Append::new(place.id, vec![batch], Durability::Replicated);
        let written = async { self.shard.append(place.lane, append, false).await };
        Ok(self.node.process.block_on(written)?.last_offset)
    }

    fn commit(&self, group: &str) -> Result<(), Error> {
        let commits = vec![Commit::new(&self.topic, 0, 0)?];
        let stored = crate::offsets::commit(&self.shard, group, commits, Vec::new());
        self.node.process.block_on(stored)
    }

    fn commit_as(&self, group: &str, claim: &Claim) {
        let call = CommitOffsets {
            group: group.into(),
            committer: Committer::Wire(claim.clone()),
            user: None,
            commits: vec![Commit::new(&self.topic, 0, 0).unwrap()],
            cleared: Vec::new(),
        };
        self.send(group, call).unwrap().unwrap();
    }

    fn send<C: Call>(&self, group: &str, call: C) -> Result<C::Reply, Error> {
        let lane = self.shard.catalog().coordinator(group);
        (self.node.process).block_on(self.shard.send(lane, call, Routing::Redirect))
    }

    fn join(&self, group: &str) -> Result<Claim, Error> {
        let claim = |member: &str| Claim {
            topic: Some("t".into()),
            member: member.into(),
            generation: None,
        };
        let member = MemberCall {
            group: group.into(),
            claim: claim("m"),
            user: None,
        };
        Ok(claim(
            &self
                .send(
                    group,
                    JoinGroup {
                        member,
                        filter: None,
                    },
                )?
                .member,
        ))
    }

    fn groups(&self) -> String {
        let names = self.node.process.block_on(group_names(&self.shard));
        Vec::from_iter(names.unwrap()).join(" ")
    }
}

#[track_caller]
fn assert_limit<T: std::fmt::Debug>(result: Result<T, Error>, key: &str) {
    let error = result.unwrap_err();
    assert!(
        matches!(&error, Error::LimitExceeded { limit, .. } if limit == key),
        "{error}"
    );
}

#[test]
fn a_producer_gives_way_to_a_new_one_only_after_five_idle_minutes() {
    let sim = Sim::new(1);
    let rig = Rig::new(&sim, |options| options.producers_max = 2);
    for (name, partition) in [("idle", 0), ("idle", 1), ("busy", 0)] {
        rig.publish(name, partition, 1).unwrap();
    }
    rig.sleep(4 * MINUTE);
    assert_limit(rig.publish("new", 0, 1), "broker.max_producers");
    assert_eq!(rig.publish("busy", 0, 2), Ok(2));
    rig.sleep(2 * MINUTE);
    assert_eq!(rig.publish("new", 0, 1), Ok(3));
    assert_eq!(rig.publish("busy", 0, 2), Ok(2));
    assert_limit(rig.publish("idle", 0, 2), "broker.max_producers");
    rig.sleep(4 * MINUTE);
    assert_eq!(rig.publish("idle", 0, 2), Ok(4));
}

#[test]
fn only_at_the_limit_do_empty_groups_go_that_were_idle_for_a_week_and_the_oldest_first() {
    let sim = Sim::new(1);
    let rig = Rig::new(&sim, |options| options.groups_max = 6);
    let leaving = rig.join("left").unwrap();
    let staying = rig.join("live").unwrap();
    for (group, claim) in [("left", &leaving), ("live", &staying)] {
        rig.commit_as(group, claim);
        rig.sleep(MINUTE);
    }
    for group in ["revived", "oldest", "old"] {
        rig.commit(group).unwrap();
        rig.sleep(MINUTE);
    }
    rig.commit("young").unwrap();
    rig.skip_days(6);
    assert_limit(rig.commit("new"), "broker.max_groups");
    rig.commit("young").unwrap();
    let member = MemberCall {
        group: "left".into(),
        claim: leaving,
        user: None,
    };
    rig.send("left", LeaveGroup(member)).unwrap();
    rig.skip_days(2);
    rig.commit("revived").unwrap();
    assert_eq!(rig.groups(), "left live old oldest revived young");

    rig.commit("new").unwrap();
    assert_eq!(rig.groups(), "left live new old revived young");
    rig.join("newer").unwrap();
    assert_eq!(rig.groups(), "left live new newer revived young");
    assert_limit(rig.join("newest"), "broker.max_groups");
}
