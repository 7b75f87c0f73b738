//! What a lane gives up at its limits, which takes minutes or days to come about.

use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_lite::future::poll_once;
use millrace_broker::LaneView;
use millrace_broker::api::{
    Claim, CommitOffsets, Committer, JoinGroup, LeaveGroup, ListGroups, NewOffsets, Request,
    Routing,
};
use millrace_model::batch::BatchBuilder;
use millrace_runtime::sim::Sim;
use millrace_shards::Options;
use millrace_state::producers::Producer;
use millrace_state::topics::{Expect, TopicChange};
use millrace_state::{Error, Topic};

use crate::client::{Client, Message};
use crate::node::{self, Node};
use crate::scenario::start;
use crate::world::World;

const MINUTE: Duration = Duration::from_secs(60);
const HOUR: Duration = Duration::from_secs(3600);

/// A node with one lane, and the topic `t`.
struct Rig {
    node: Rc<Node>,
    client: Client,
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
        let topic = node.any_shard().catalog().topic("t").unwrap().clone();
        let client = node.client();
        Self {
            node,
            client,
            topic,
        }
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
        let message = Message::new(batch.finish(), producer);
        self.node.process.block_on(
            self.client
                .publish(self.topic.partitions[partition], message),
        )
    }

    fn offsets(&self) -> NewOffsets {
        self.client.offsets(self.topic.partitions[0], 0).unwrap()
    }

    fn commit(&self, group: &str) -> Result<(), Error> {
        self.node
            .process
            .block_on(self.client.commit(group, self.offsets()))
    }

    fn commit_as(&self, group: &str, claim: &Claim) {
        let (committer, offsets) = (Committer::Wire(claim), self.offsets());
        self.send(CommitOffsets {
            group,
            committer,
            offsets,
        })
        .unwrap();
    }

    fn send<R: Request>(&self, request: R) -> Result<R::Reply, R::Error> {
        self.node.process.block_on(self.client.caller.send(request))
    }

    fn join(&self, group: &str) -> Result<Claim, Error> {
        let claim = |member: &str| Claim {
            topic: Some("t".into()),
            member: member.into(),
            generation: None,
        };
        let joined = self.send(JoinGroup {
            group,
            claim: &claim("m"),
            filter: None,
        })?;
        Ok(claim(&joined.member))
    }

    fn groups(&self) -> String {
        Vec::from_iter(self.send(ListGroups).unwrap()).join(" ")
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
    rig.send(LeaveGroup {
        group: "left",
        claim: &leaving,
    })
    .unwrap();
    rig.skip_days(2);
    rig.commit("revived").unwrap();
    assert_eq!(rig.groups(), "left live old oldest revived young");

    rig.commit("new").unwrap();
    assert_eq!(rig.groups(), "left live new old revived young");
    rig.join("newer").unwrap();
    assert_eq!(rig.groups(), "left live new newer revived young");
    assert_limit(rig.join("newest"), "broker.max_groups");
}

/// Calls `add` with rising numbers until it is refused for memory. Returns how many it took.
fn fill<T: std::fmt::Debug>(add: impl Fn(usize) -> Result<T, Error>) -> usize {
    let refused = (0..10_000).find(|number| add(*number).is_err());
    let count = refused.expect("the memory is limited");
    assert_limit(add(count), "broker.memory");
    count
}

#[test]
fn past_its_memory_only_new_state_is_refused_and_each_kind_keeps_some_room() {
    let sim = Sim::new(1);
    let rig = Rig::new(&sim, |options| options.state_bytes_min = 400 << 10);
    let producers = fill(|number| rig.publish(&format!("p{number}"), 0, 1));
    assert!((700..1100).contains(&producers), "{producers}");
    let member = rig.join("joined").unwrap();
    let groups = fill(|number| rig.commit(&format!("g{number}")));
    assert!((10..100).contains(&groups), "{groups}");
    fill(|number| rig.join(&format!("j{number}")));

    // The leader's two copies of its state share their rows meanwhile, and stay right.
    for number in 0..producers {
        let (name, offset) = (format!("p{number}"), (producers + number) as u64);
        assert_eq!(rig.publish(&name, 0, 2), Ok(offset));
        assert_eq!(rig.publish(&name, 0, 2), Ok(offset));
    }
    let end = |lane: &LaneView| {
        lane.state()
            .partitions()
            .get(rig.topic.partitions[0].id)
            .unwrap()
            .extent
            .end
            .0
    };
    assert_eq!(end(&rig.node.any_shard().lanes()[0]), 2 * producers as u64);
    rig.commit("g0").unwrap();
    rig.send(LeaveGroup {
        group: "joined",
        claim: &member,
    })
    .unwrap();

    // Idle producers give way, to other kinds too.
    rig.sleep(6 * MINUTE);
    rig.commit("later").unwrap();
    rig.publish("later", 0, 1).unwrap();
}

#[test]
fn an_append_that_waits_for_the_key_index_lets_other_connections_pass() {
    let sim = Sim::new(1);
    let rig = Rig::new(&sim, |_| {});
    let (node, shard) = (&rig.node, rig.node.any_shard());
    let change = TopicChange::Define {
        expect: Expect::Absent,
        partitions: Some(1),
        settings: vec![("index_keys".into(), "true".into())],
    };
    node.process.block_on(async {
        crate::admin::change_topic(node, "indexed", change).await;
        let indexed = shard.catalog().topic("indexed").unwrap().partitions[0];
        let publish = async |port: u16, place, keys: u16| {
            let (mut client, mut batch) = (node.client(), BatchBuilder::new());
            let address = Some(([127, 0, 0, 1], port).into());
            (client.caller, client.control) = shard.api().connect(address, Routing::Redirect);
            (0..keys).for_each(|key| batch.push(0, Some(&key.to_le_bytes()), None, &[]));
            let message = Message::new(batch.finish(), Producer::Anonymous);
            client.publish(place, message).await.unwrap();
        };
        publish(1, indexed, 2000).await;
        let mut waiting = pin!(publish(2, indexed, 1));
        assert!(poll_once(&mut waiting).await.is_none());
        publish(3, rig.topic.partitions[0], 1).await;
        assert!(poll_once(&mut waiting).await.is_none());
        waiting.await;
    });
}
