//! What a group shows and allows to a user who may not read its topics.

use kafka_protocol::messages::OffsetFetchRequest;
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopic;
use millrace_client::{QueueOptions, TopicOptions};
use millrace_wire::v2::Command;

use super::{connect, kafka, listing, log_in, token_of, with_users};
use crate::kafka_groups::member::{GROUP_ID_NOT_FOUND, Member, position, text};
use crate::support::command::*;
use crate::support::{Broker, Client, Setup};

const TOPIC_AUTHORIZATION_FAILED: i16 = 29;
const NO_PERMISSION: &str = "NOT_AUTHORIZED_FOR_OPERATION";
const CLOSED: &str = "NOT_AUTHORIZED_FOR_TOPIC";

/// Only `root` may read `t-secret`. `reader` may read `t`, and `grouper` no topic.
fn start() -> Broker {
    let users = [
        ("root", "*"),
        ("reader", "topic.read,group,transaction"),
        ("grouper", "group"),
    ];
    let broker = with_users(Setup::new().shards(2), &users).start();
    let root = connect(&broker, "root");
    root.create_topic("t", TopicOptions::new().partitions(2))
        .unwrap();
    root.create_topic("t-secret", listing("root", "root"))
        .unwrap();
    broker
}

fn wire(broker: &Broker, user: &str) -> Client {
    log_in(broker.client(), user)
}

fn member(broker: &Broker, user: &str, group: &str) -> Member {
    let mut member = Member::new(broker, group);
    assert_eq!(kafka::log_in(&mut member.kafka, user, &token_of(user)), 0);
    member
}

#[track_caller]
fn assert_hides(shown: impl std::fmt::Debug) {
    let shown = format!("{shown:?}");
    assert!(!shown.contains("secret"), "{shown}");
}

#[test]
fn a_wire_member_must_be_allowed_to_read_every_topic_of_its_group() {
    let broker = start();
    let (mut root, mut reader) = (wire(&broker, "root"), wire(&broker, "reader"));
    root.ok(REGISTER_GROUP, "group=both topics=t,t-secret");
    root.ok(REGISTER_GROUP, "group=idle pattern=t*");
    let id = root.ok(JOIN_GROUP, "group=both member=m")["member"].to_owned();
    let claim = format!("group=both member={id} generation=1");
    let commit = |topic| format!("{claim} topic={topic} partition=0 offset=9");

    for (command, line) in [
        (REGISTER_GROUP, "group=new topic=t-secret".into()),
        (REGISTER_GROUP, "group=new topics=t,t-secret".into()),
        (REGISTER_GROUP, "group=new pattern=t*".into()),
        (REGISTER_GROUP, "group=both topic=t".into()),
        (REGISTER_GROUP, "group=idle topic=t".into()),
        (JOIN_GROUP, "group=new member=m topic=t-secret".into()),
        (JOIN_GROUP, "group=idle member=m".into()),
        (JOIN_GROUP, "group=both member=m topic=t".into()),
        (JOIN_GROUP, claim.clone()),
        (SYNC_GROUP, claim.clone()),
        (HEARTBEAT, claim.clone()),
        (LEAVE_GROUP, claim.clone()),
        (COMMIT_OFFSET, commit("t")),
        (COMMIT_OFFSET, commit("t-secret")),
    ] {
        let refused = wire(&broker, "grouper").error(command, &line);
        assert_eq!(refused.code, NO_PERMISSION, "{line}");
        let refused = reader.error(command, &line);
        assert_eq!(refused.code, CLOSED, "{line}");
        if !line.contains("secret") {
            assert_hides(refused);
        }
    }
    root.ok(HEARTBEAT, &claim).assert_has("generation=1");
    root.ok(FETCH_OFFSET, "group=both topic=t-secret partition=0")
        .assert_has("offset=0");
    root.ok(LIST_GROUPS, "").assert_has("groups=both,idle");
    reader.ok(JOIN_GROUP, "group=own member=m topic=t");
}

#[test]
fn a_member_is_refused_once_its_pattern_covers_a_closed_topic() {
    let broker = start();
    let mut reader = wire(&broker, "reader");
    reader.ok(REGISTER_GROUP, "group=g pattern=later*");
    let id = reader.ok(JOIN_GROUP, "group=g member=m")["member"].to_owned();
    connect(&broker, "root")
        .create_topic("later-secret", listing("root", "root"))
        .unwrap();
    let refused = reader.error(JOIN_GROUP, &format!("group=g member={id}"));
    assert_eq!(refused.code, CLOSED);
    assert_hides(refused);
}

#[test]
fn offsets_sent_to_a_transaction_do_not_reveal_a_closed_subscription() {
    let broker = start();
    wire(&broker, "root").ok(REGISTER_GROUP, "group=g topic=t-secret");
    for (user, expected) in [("root", "t-secret"), ("reader", "*")] {
        let mut client = wire(&broker, user);
        let id = format!("transactional_id={user}");
        let producer = client.ok(Command::INIT_PRODUCER_ID.0, &id);
        let txn = format!(
            "{id} producerId={} epoch={}",
            &producer["producerId"], &producer["epoch"]
        );
        client.ok(Command::BEGIN_TXN.0, &txn);
        let line = format!("{txn} topic=t group=g member=m generation=1 offsets=P0:1");
        let refused = client.error(Command::SEND_OFFSETS_TO_TXN.0, &line);
        assert_eq!(refused.fields["expected"], expected, "{refused:?}");
    }
}

#[test]
fn offsets_of_closed_topics_are_refused_by_name_and_left_out_of_lists() {
    let broker = start();
    let commits = [
        position("t", 0, 1, -1, ""),
        position("t-secret", 0, 2, -1, ""),
    ];
    assert_eq!(member(&broker, "root", "g").commit_all(&commits), [0, 0]);
    assert_eq!(member(&broker, "root", "g").fetch(None), commits);
    assert_eq!(member(&broker, "reader", "g").fetch(None), commits[..1]);
    assert_eq!(member(&broker, "grouper", "g").fetch(None), []);

    for (user, topic, code) in [
        ("reader", "t-secret", CLOSED),
        ("grouper", "t", NO_PERMISSION),
        ("grouper", "absent", NO_PERMISSION),
    ] {
        let line = format!("group=g topic={topic} partition=0");
        assert_eq!(wire(&broker, user).error(FETCH_OFFSET, &line).code, code);
        let asked = OffsetFetchRequestTopic::default()
            .with_name(text(topic))
            .with_partition_indexes(vec![0]);
        let request = OffsetFetchRequest::default()
            .with_group_id(text("g"))
            .with_topics(Some(vec![asked]));
        let reply = member(&broker, user, "g").kafka.call(7, &request);
        let found = &reply.topics[0].partitions[0];
        assert_eq!(
            (reply.error_code, found.error_code, found.committed_offset),
            (0, TOPIC_AUTHORIZATION_FAILED, -1)
        );
    }
}

#[test]
fn descriptions_of_groups_leave_out_closed_topics() {
    let broker = start();
    let mut root = wire(&broker, "root");
    root.ok(REGISTER_GROUP, "group=g topics=t,t-secret");
    root.ok(JOIN_GROUP, "group=g member=m");
    for topic in ["t", "t-secret"] {
        connect(&broker, "root")
            .configure_queue(topic, "g", &QueueOptions::default())
            .unwrap();
    }
    for (user, partitions, queues) in [("root", 3, 2), ("reader", 2, 1), ("grouper", 0, 0)] {
        let described = connect(&broker, user).describe_group("g").unwrap();
        assert_eq!(
            (described.partitions.len(), described.queues.len()),
            (partitions, queues)
        );
        let status = wire(&broker, user).json(GROUP_STATUS, "group=g");
        assert_eq!(status["partition_count"], partitions);
        let over_kafka = member(&broker, user, "g").describe();
        assert_eq!(over_kafka.members.len(), 1);
        for shown in [
            format!("{described:?}"),
            status.to_string(),
            format!("{over_kafka:?}"),
        ] {
            assert_eq!(shown.contains("secret"), user == "root", "{shown}");
        }
    }

    let _live = member(&broker, "reader", "k").alone();
    let assignment_for = |user| {
        let shown = member(&broker, user, "k").describe().members.remove(0);
        (
            shown.member_metadata.contains(&b't'),
            shown.member_assignment.contains(&b't'),
        )
    };
    assert_eq!(assignment_for("reader"), (true, true));
    assert_eq!(assignment_for("grouper"), (false, false));
}

#[test]
fn kafka_lists_describes_and_deletes_queue_groups_with_consumer_groups() {
    let broker = start();
    let root = connect(&broker, "root");
    for (topic, group) in [("t", "queue"), ("t-secret", "queue"), ("t", "shared")] {
        root.configure_queue(topic, group, &QueueOptions::default())
            .unwrap();
    }
    let [mut queue, mut shared] = ["queue", "shared"].map(|name| member(&broker, "root", name));
    assert_eq!(shared.commit(1), 0);
    assert_eq!(queue.list(&[]), ["queue//Empty", "shared//Empty"]);
    assert_eq!(queue.state(), "Empty");

    assert_eq!((queue.delete_group(), shared.delete_group()), (0, 0));
    assert_eq!(queue.delete_group(), GROUP_ID_NOT_FOUND);
    assert_eq!(queue.state(), "Dead");
    wire(&broker, "root")
        .ok(LIST_GROUPS, "")
        .assert_has("count=0");
}
