//! Two teams, each allowed everything under a prefix of its own and nothing else.
//!
//! Red has work of every kind under way. Blue sends each request of each protocol with one of red's
//! names in place of its own, and red's work must then be as it was. `starving` has the quotas.

mod kafka;
mod rocketmq;
mod wire;

use std::time::Duration;

use millrace_client::{
    Acl, AclOperation, HalfConfig, HalfHandle, PopOptions, ProducerConfig, QueueReceipt, Record,
    ResourceType, TimerHandle, TopicOptions, UserOptions, blocking,
};
use millrace_wire::v2::Command;

use super::callers::ROOT;
use super::deployment::{Deployment, Protocol};
use super::sessions::WireSession;
use crate::security::{send, token_of};

const RED: &str = "red";
const BLUE: &str = "blue";
/// Both may read and write it.
const SHARED: &str = "common";
/// Is in every name and value of red's, and in nothing that blue may see.
const MARK: &str = "red.";

/// What a team has under way.
struct Team {
    name: &'static str,
    client: blocking::Client,
    session: WireSession,
    /// The fields that name its member of `TEAM.group`.
    member: String,
    /// The producer id and the epoch of the open transaction of `TEAM.id`.
    producer: (i64, i64),
    lease: QueueReceipt,
    /// Of a message of [`SHARED`].
    shared_lease: QueueReceipt,
    timer: TimerHandle,
    half: HalfHandle,
}

impl Team {
    fn begin(deployment: &Deployment, root: &blocking::Client, name: &'static str) -> Self {
        let own = |label: &str| format!("{name}.{label}");
        let all = |resource| Acl::allow(name, AclOperation::All, resource, &own("")).prefixed();
        let on_shared = |operation| Acl::allow(name, operation, ResourceType::Topic, SHARED);
        root.add_user(name, &token_of(name), &UserOptions::default())
            .unwrap();
        root.add_acls(&[
            all(ResourceType::Topic),
            all(ResourceType::Group),
            all(ResourceType::TransactionalId),
            on_shared(AclOperation::Read),
            on_shared(AclOperation::Write),
        ])
        .unwrap();
        let client = deployment.client(Some(name)).unwrap();
        let (topic, one) = (own("topic"), TopicOptions::new().partitions(1));
        client.create_topic(&topic, one.clone()).unwrap();
        let events = one.set("event_sourcing", "true");
        client.create_topic(&own("events"), events).unwrap();
        deployment.wait_for_topic(&own("events"));

        let value = own("value");
        let record = || Record::new(&value).key("k");
        send(&client, &topic, record()).unwrap();
        let mut pop = PopOptions::default();
        (pop.invisible, pop.wait) = (Duration::from_secs(3600), Duration::from_secs(30));
        let lease = |topic: &str| client.pop(topic, &own("queue"), &pop).unwrap()[0].receipt;
        let (lease, shared_lease) = (lease(&topic), lease(SHARED));
        let producer = client.producer(ProducerConfig::default()).unwrap();
        let later = producer.send(&topic, record().delay(Duration::from_secs(3600)));
        let half = client.prepare_half(&topic, record(), &HalfConfig::new(own("id")));

        let mut session = WireSession::new(deployment, Some(name));
        let event = format!("topic={} key=k version=1 message={value}", own("events"));
        session.ok(Command::APPEND_STREAM, &event);
        let group = format!("group={} topic={topic}", own("group"));
        let joined = session.ok(Command::JOIN_GROUP, &format!("{group} member=m"));
        let member = format!(
            "member={} generation={}",
            &joined["member"], &joined["generation"]
        );
        let commit = format!("{group} {member} partition=0 offset=1");
        session.ok(Command::COMMIT_OFFSET, &commit);
        let begin = format!(
            "transactional_id={} begin=true timeout_ms=3600000",
            own("id")
        );
        let begun = session.ok(Command::INIT_PRODUCER_ID, &begin);
        let mut team = Self {
            producer: (
                begun["producerId"].parse().unwrap(),
                begun["epoch"].parse().unwrap(),
            ),
            timer: later.unwrap().wait().unwrap().timer.unwrap(),
            half: half.unwrap(),
            name,
            client,
            session,
            member,
            lease,
            shared_lease,
        };
        for topic in [&*topic, SHARED] {
            let line = format!("{} topic={topic} partition=0 seqNum=1", team.transaction());
            (team.session).ok(Command::TXN_PUBLISH, &format!("{line} message={value}"));
        }
        team
    }

    fn transaction(&self) -> String {
        let (name, (producer, epoch)) = (self.name, self.producer);
        format!("transactional_id={name}.id producerId={producer} epoch={epoch}")
    }

    /// All that its user can see of its own, but for times.
    fn state(&self) -> String {
        let (client, own) = (&self.client, |label| format!("{}.{label}", self.name));
        let mut topics = client.list_topics().unwrap();
        assert!(topics.contains(&own("queue.common.dlq")), "{topics:?}");
        topics.retain(|name| name.starts_with(self.name));
        let topics = Vec::from_iter(topics.iter().map(|it| client.describe_topic(it).unwrap()));
        let mut groups = Vec::from_iter(
            (client.list_groups().unwrap().iter()).map(|it| client.describe_group(it).unwrap()),
        );
        for group in &mut groups {
            group.queues.retain(|queue| queue.topic != SHARED);
            (group.queues.iter_mut()).for_each(|queue| queue.counts.oldest_age_ms = 0);
        }
        let mut transaction = client.describe_transaction(&own("id")).unwrap();
        transaction.age_ms = None;
        let halves = client.list_halves(None, false).unwrap();
        let halves = Vec::from_iter(halves.into_iter().map(|half| half.handle));
        format!("{topics:#?} {groups:#?} {transaction:#?} {halves:#?}")
    }

    /// Shows that nothing has fenced it.
    fn finish(mut self) {
        let (topic, commit) = (format!("{}.topic", self.name), self.transaction());
        (self.session).ok(Command::END_TXN, &format!("{commit} result=commit"));
        let member = format!("group={}.group topic={topic} {}", self.name, self.member);
        self.session.ok(Command::HEARTBEAT, &member);
        self.client.ack(&[self.lease, self.shared_lease]).unwrap();
        assert!(self.client.recall(&self.timer).unwrap());
        self.client.commit_half(&self.half).unwrap();
        let stored = self.client.browse(&topic, 0, 0, 9).unwrap().records;
        let values = Vec::from_iter(stored.into_iter().map(|it| it.value.unwrap()));
        assert_eq!(values, ["red.value"; 3]);
    }
}

/// The names that fill a request. Those that end in `absent` are of nothing that exists.
#[derive(Clone, Copy, Debug)]
pub struct Names<'a> {
    pub topic: &'a str,
    /// For the requests that change or delete a topic.
    pub changed_topic: &'a str,
    pub group: &'a str,
    pub id: &'a str,
}

/// Blue's own, which it needs for nothing else.
pub const OWN: Names = Names {
    topic: "blue.topic",
    changed_topic: "blue.absent",
    group: "blue.absent",
    id: "blue.spare",
};

/// Blue's names with one of red's in each place, and the same with one that red does not have.
fn intrusions() -> impl Iterator<Item = (&'static str, Names<'static>, Names<'static>)> {
    let topic = |topic| Names {
        topic,
        changed_topic: topic,
        ..OWN
    };
    let group = |group| Names { group, ..OWN };
    let id = |id| Names { id, ..OWN };
    let topics = ["red.topic", "red.events", "red.topic.red.queue.dlq"];
    (topics
        .into_iter()
        .map(move |it| (it, topic(it), topic(ABSENT))))
    .chain(["red.group", "red.queue"].map(|it| (it, group(it), group(ABSENT))))
    .chain([("red.id", id("red.id"), id(ABSENT))])
}

const ABSENT: &str = "red.absent";

/// Blue was refused, and cannot tell from the refusal whether the name exists, or learn another.
#[track_caller]
fn assert_tells_nothing(what: &str, name: &str, reply: &str, reply_if_absent: &str) {
    assert_eq!(
        reply.replace(name, ABSENT),
        reply_if_absent,
        "{what} with {name}"
    );
    assert!(!reply.replace(name, "").contains(MARK), "{what}: {reply}");
}

pub fn are_kept_apart(deployment: &Deployment) {
    let root = deployment.client(Some(ROOT)).unwrap();
    root.create_topic(SHARED, TopicOptions::new().partitions(1))
        .unwrap();
    send(&root, SHARED, Record::new("for all").key("k")).unwrap();
    let [red, blue] = [RED, BLUE].map(|name| Team::begin(deployment, &root, name));
    let before = red.state();
    for protocol in deployment.protocols() {
        match protocol {
            Protocol::Wire => wire::intrude(deployment, &red, &blue),
            Protocol::Kafka => kafka::intrude(deployment, &red),
            Protocol::RocketMq | Protocol::RocketMqGrpc => {
                rocketmq::intrude(deployment, *protocol, &red)
            }
        }
    }
    assert_eq!(red.state(), before);
    red.finish();
}
