//! Requests that change very many topics or commits at once.

use std::time::Duration;

use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::*;

use crate::kafka_groups::member::{Member, position};
use crate::kafka_topics::{amend, given};
use crate::support::Setup;
use crate::support::kafka::{Kafka, batch, metadata, name, new_topic};

const UNKNOWN_TOPIC: i16 = 3;
const INVALID_TOPIC: i16 = 17;
const TOPIC_EXISTS: i16 = 36;
const POLICY_VIOLATION: i16 = 44;
const NON_EMPTY_GROUP: i16 = 68;

fn names(count: usize) -> Vec<String> {
    (0..count).map(|number| format!("t{number}")).collect()
}

fn delete(client: &mut Kafka, names: &[String]) -> Vec<i16> {
    let names = names.iter().map(|it| name(it)).collect();
    let response = client.call(5, &DeleteTopicsRequest::default().with_topic_names(names));
    response.responses.iter().map(|it| it.error_code).collect()
}

#[test]
fn each_of_many_topics_in_one_request_has_its_own_result() {
    let broker = Setup::new()
        .shards(2)
        .set("broker.max_topics", 1100)
        .start();
    let (mut client, mut names) = (broker.kafka(), names(1103));
    client.create("t7", 1, &[]);
    names[600] = "not a name".into();
    let topics = names.iter().map(|it| new_topic(it, 1, &[])).collect();
    let created = client
        .call(7, &CreateTopicsRequest::default().with_topics(topics))
        .topics;
    let mut expected = vec![0; 1103];
    (expected[7], expected[600]) = (TOPIC_EXISTS, INVALID_TOPIC);
    expected[1101..].fill(POLICY_VIOLATION);
    assert_eq!(
        Vec::from_iter(created.iter().map(|it| it.error_code)),
        expected
    );

    let names = &names[..600];
    let grow = |it: &String| {
        CreatePartitionsTopic::default()
            .with_name(name(it))
            .with_count(3)
            .with_assignments(None)
    };
    let request = CreatePartitionsRequest::default().with_topics(names.iter().map(grow).collect());
    assert!(
        client
            .call(3, &request)
            .results
            .iter()
            .all(|it| it.error_code == 0)
    );
    let mut request = amend("t5", "retention.bytes", 0, "4096");
    request.resources.extend(
        names
            .iter()
            .flat_map(|it| amend(it, "retention.ms", 0, "60000").resources),
    );
    assert!(
        client
            .call(1, &request)
            .responses
            .iter()
            .all(|it| it.error_code == 0)
    );

    let broker = broker.kill().start();
    let mut client = broker.kafka();
    assert_eq!(
        given(&mut client, "t5"),
        ["retention.bytes=4096", "retention.ms=60000"]
    );
    for topic in ["t0", "t300", "t599"] {
        assert_eq!(client.produce(topic, 2, &batch(&["x"])), 0);
    }
    let codes = delete(&mut client, &[names, &names[599..]].concat());
    assert_eq!(codes, [vec![0; 600], vec![UNKNOWN_TOPIC]].concat());
    let all = client.call(12, &MetadataRequest::default().with_topics(None));
    assert_eq!(all.topics.len(), 500);
}

#[test]
fn metadata_creates_every_topic_that_it_names_once_for_all_who_ask() {
    let (broker, names) = (Setup::new().shards(2).start(), names(600));
    let request = metadata(&Vec::from_iter(names.iter().map(String::as_str)));
    let mut clients = [broker.kafka(), broker.kafka(), broker.kafka()];
    let sent = clients.each_mut().map(|client| client.send(12, &request));
    let replies = clients
        .iter_mut()
        .zip(sent)
        .map(|(client, sent)| client.receive(sent).topics);
    let replies = Vec::from_iter(replies);
    assert_eq!(
        replies[0]
            .iter()
            .filter(|it| it.partitions.len() == 4)
            .count(),
        600
    );
    assert!(replies.iter().all(|reply| *reply == replies[0]));
}

#[test]
fn a_wide_commit_is_stored_whole_and_goes_with_its_group_or_its_topic() {
    let broker = Setup::new().shards(1).start();
    broker.kafka().create("t", 2000, &[]);
    let positions = Vec::from_iter((0..2000).map(|at| position("t", at, at.into(), -1, "")));
    for group in ["a", "b", "c"] {
        assert_eq!(
            Member::new(&broker, group).commit_all(&positions),
            [0; 2000]
        );
    }
    let request = DeleteGroupsRequest::default().with_groups_names(vec![GroupId("a".into())]);
    assert_eq!(broker.kafka().call(2, &request).results[0].error_code, 0);
    let broker = broker.kill().start();
    assert_eq!(Member::new(&broker, "a").fetch(None), []);
    assert_eq!(Member::new(&broker, "b").fetch(None), positions);
    assert_eq!(delete(&mut broker.kafka(), &["t".into()]), [0]);
    assert_eq!(
        broker.kafka().call(4, &ListGroupsRequest::default()).groups,
        []
    );
}

#[test]
fn a_join_that_races_a_wide_deletion_finds_all_of_the_commits_or_none() {
    let broker = Setup::new().shards(1).start();
    broker.kafka().create("t", 10_000, &[]);
    let positions = Vec::from_iter((0..10_000).map(|at| position("t", at, 1, -1, "")));
    for (group, head_start_ms) in [("a", 0), ("b", 2), ("c", 10)] {
        let (mut admin, mut member) = (broker.kafka(), Member::new(&broker, group).at(3));
        assert_eq!(member.commit_all(&positions), [0; 10_000]);
        let request = DeleteGroupsRequest::default().with_groups_names(vec![GroupId(group.into())]);
        let sent = admin.send(2, &request);
        std::thread::sleep(Duration::from_millis(head_start_ms));
        assert_eq!(member.join().error_code, 0);
        let left = Member::new(&broker, group).fetch(None).len();
        let code = admin.receive(sent).results[0].error_code;
        assert!(
            matches!((code, left), (0, 0) | (NON_EMPTY_GROUP, 10_000)),
            "{code}, {left}"
        );
    }
}
