//! Kafka and Wire v2 groups share their offsets and their names.

use bytes::Buf;
use kafka_protocol::messages::ConsumerProtocolAssignment;
use kafka_protocol::protocol::Decodable;

use super::member::*;
use super::start;
use crate::support::command::*;
use crate::support::{Client, assert_mentions};
use crate::support::{eventually, metric_sum};

/// The fields that name the new member.
fn join(wire: &mut Client) -> String {
    let joined = wire.ok(JOIN_GROUP, "topic=t group=g member=m");
    let (member, generation) = (&joined["member"], &joined["generation"]);
    format!("topic=t group=g member={member} generation={generation}")
}

fn start_with_records() -> (crate::support::Broker, Client) {
    let broker = start()
        .stop()
        .set("broker.group_session_timeout", "10m")
        .start();
    let mut wire = broker.client();
    wire.publish(&crate::support::Batch::of("t", 0, ["a", "b", "c"]));
    (broker, wire)
}

#[test]
fn a_group_changes_protocol_and_keeps_its_place() {
    let (broker, mut wire) = start_with_records();
    let mut member = Member::new(&broker, "g").alone();
    assert_eq!((member.commit(1), member.leave()), (0, 0));
    let fields = join(&mut wire);
    let fetched = wire.ok(FETCH_OFFSET, "topic=t partition=0 group=g");
    fetched.assert_has("offset=1");
    wire.ok(COMMIT_OFFSET, &format!("{fields} partition=0 offset=3"));
    wire.ok(LEAVE_GROUP, &fields);
    assert_eq!(Member::new(&broker, "g").alone().committed(), 3);
}

#[test]
fn kafka_sees_a_live_wire_group_and_cannot_disturb_it() {
    let (broker, mut wire) = start_with_records();
    let fields = join(&mut wire);
    let mut kafka = Member::new(&broker, "g");
    assert_eq!(kafka.join_once().error_code, INCONSISTENT_GROUP_PROTOCOL);
    assert_eq!(kafka.commit(1), UNKNOWN_MEMBER_ID);
    assert_eq!(kafka.delete_group(), NON_EMPTY_GROUP);
    let codes = vec![GROUP_SUBSCRIBED_TO_TOPIC, 0];
    assert_eq!(kafka.delete_offsets(&["t", "u"]), Ok(codes));

    assert_eq!(kafka.list(&[]), ["g/consumer/Stable"]);
    let mut member = kafka.describe().members.remove(0);
    assert_mentions(&fields, &[&member.member_id]);
    let version = member.member_assignment.get_i16();
    let assignment = ConsumerProtocolAssignment::decode(&mut member.member_assignment, version);
    let topic = &assignment.unwrap().assigned_partitions[0];
    assert_eq!(
        (topic.topic.as_str(), &topic.partitions[..]),
        ("t", &[0, 1][..])
    );

    wire.ok(LEAVE_GROUP, &fields);
    assert_eq!(kafka.state(), "Empty");
    assert_eq!(kafka.delete_group(), 0);
}

#[test]
fn wire_sees_a_live_kafka_group_and_cannot_disturb_it() {
    let (broker, mut wire) = start_with_records();
    let mut member = Member::new(&broker, "g").alone();
    let refusal = wire.error(JOIN_GROUP, "topic=t group=g member=m");
    assert_mentions(&format!("{refusal:?}"), &["kafka"]);
    wire.error(DELETE, "topic=t");
    wire.error(TRUNCATE, "topic=t expected_revision=1");
    wire.ok(DELETE, "topic=u");

    let listed = broker.cli(&["group", "list", "--json"], b"").success();
    assert_mentions(&listed, &["\"g\""]);
    let described = broker.cli(&["group", "describe", "g"], b"").success();
    assert_mentions(&described, &["kafka", &member.id()]);

    assert_eq!((member.heartbeat(), member.leave()), (0, 0));
    wire.ok(DELETE, "topic=t");
}

#[test]
fn a_kafka_group_has_lag_and_is_reset_and_deleted_only_once_it_is_empty() {
    let broker = start();
    broker
        .cli(&["produce", "t", "--partition", "0"], b"a\nb\nc\n")
        .success();
    let mut member = Member::new(&broker, "g").alone();
    assert_eq!(member.commit(2), 0);
    let lag = r#"millrace_group_lag{group="g",topic="t"}"#;
    eventually("the lag", || {
        metric_sum(&broker.metrics(), lag) == Some(1.0)
    });

    let reset = || {
        broker.cli(
            &[
                "group",
                "reset",
                "g",
                "--to",
                "1",
                "--topic",
                "t",
                "--partition",
                "0",
            ],
            b"",
        )
    };
    let delete = || broker.cli(&["group", "delete", "g"], b"");
    for refused in [reset(), delete()] {
        assert!(refused.failure().contains("protocol=kafka"), "{refused:?}");
    }
    assert_eq!(member.leave(), 0);
    reset().success();
    assert_eq!(member.committed(), 1);
    delete().success();
    assert_eq!(member.committed(), -1);
    assert!(member.list(&[]).is_empty());
}
