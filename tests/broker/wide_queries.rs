//! Requests that carry no records, but name or describe very many things, are answered whole.

use kafka_protocol::messages::describe_producers_request::TopicRequest;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestGroup;
use kafka_protocol::messages::*;

use crate::kafka_topics::{TOPIC, describe};
use crate::support::command::*;
use crate::support::frame::Codec;
use crate::support::kafka::{batch, list_offsets, metadata, name, text};
use crate::support::{Client, Setup};

const DESCRIBE_GROUP: u16 = 0x4005;
const PARTITIONS: i32 = 8000;

#[test]
fn many_wide_descriptions_at_once_are_all_whole_in_little_memory() {
    let broker = Setup::new().shards(1).set("broker.memory", "64MiB").start();
    broker.kafka().create("t", PARTITIONS, &[]);
    let ask = |version| {
        let mut client = broker.kafka();
        let request = match version {
            2 | 9 | 12 => MetadataRequest::default().with_topics(None),
            _ => metadata(&["t", "t"]).with_allow_auto_topic_creation(true),
        };
        let sent = client.send(version, &request);
        (client, sent)
    };
    let asked = Vec::from_iter((0..=12).map(ask));
    let codecs = [
        Codec::None,
        Codec::Gzip,
        Codec::Snappy,
        Codec::Lz4,
        Codec::Zstd,
    ];
    for codec in codecs {
        let mut client = Client::try_connect(broker.address(), codec).unwrap();
        let described = client.json(DESCRIBE_TOPIC, "topic=t");
        let partitions = described["partitions"].as_array().unwrap();
        assert_eq!(partitions.len(), PARTITIONS as usize);
        assert_eq!(partitions.last().unwrap()["partition"], PARTITIONS - 1);
    }
    for (mut client, sent) in asked {
        let [topic] = &client.receive(sent).topics[..] else {
            panic!("a topic is described once");
        };
        assert!(
            topic
                .partitions
                .iter()
                .map(|it| it.partition_index)
                .eq(0..PARTITIONS)
        );
    }
}

#[test]
fn a_request_for_every_partition_gets_each_answer_in_its_place() {
    let broker = Setup::new().start();
    let mut client = broker.kafka();
    client.create("t", PARTITIONS, &[]);
    client.produce("t", 5000, &batch(&["a", "b"]));

    let mut request = list_offsets("t", 0, -1);
    let first = request.topics[0].partitions[0].clone();
    let numbers = (0..=PARTITIONS).rev();
    let partitions = numbers
        .clone()
        .map(|it| first.clone().with_partition_index(it));
    request.topics[0].partitions = partitions.collect();
    let found = client.call(7, &request).topics.remove(0).partitions;
    assert!(found.iter().map(|it| it.partition_index).eq(numbers));
    let unusual = found
        .iter()
        .filter(|it| it.offset != 0)
        .map(|it| (it.partition_index, it.offset));
    assert_eq!(Vec::from_iter(unusual), [(PARTITIONS, -1), (5000, 2)]);

    let commit = |number| {
        OffsetCommitRequestPartition::default()
            .with_partition_index(number)
            .with_committed_offset(number.into())
    };
    let topic = OffsetCommitRequestTopic::default()
        .with_name(name("t"))
        .with_partitions((0..PARTITIONS).map(commit).collect());
    let request = OffsetCommitRequest::default()
        .with_group_id(text("g").into())
        .with_topics(vec![topic]);
    let stored = client.call(8, &request).topics.remove(0).partitions;
    assert!(stored.len() == PARTITIONS as usize && stored.iter().all(|it| it.error_code == 0));
    let group = OffsetFetchRequestGroup::default()
        .with_group_id(text("g").into())
        .with_topics(None);
    let request = OffsetFetchRequest::default().with_groups(vec![group; 3]);
    let [group] = &client.call(8, &request).groups[..] else {
        panic!("a group is listed once");
    };
    let offsets = group.topics[0]
        .partitions
        .iter()
        .map(|it| it.committed_offset);
    assert!(offsets.eq(0..PARTITIONS.into()));
    let described = broker.client().json(DESCRIBE_GROUP, "group=g");
    assert_eq!(described["partitions"][7999]["committed"], 7999);

    let topic = TopicRequest::default()
        .with_name(name("t"))
        .with_partition_indexes((0..PARTITIONS).collect());
    let request = DescribeProducersRequest::default().with_topics(vec![topic; 2]);
    let counts = client
        .call(0, &request)
        .topics
        .into_iter()
        .map(|it| it.partitions.len());
    assert_eq!(Vec::from_iter(counts), [PARTITIONS as usize, 0]);

    let dirs = client.call(4, &DescribeLogDirsRequest::default().with_topics(None));
    let topics = dirs.results.iter().flat_map(|dir| &dir.topics);
    assert_eq!(
        topics.map(|it| it.partitions.len()).sum::<usize>(),
        PARTITIONS as usize
    );
}

#[test]
fn the_configs_of_thousands_of_topics_come_whole() {
    let broker = Setup::new().start();
    let mut client = broker.kafka();
    client.create("t", 1, &[("retention.ms", "1234567")]);
    let mut request = describe(TOPIC, "t");
    let one = client.call(4, &request).results.remove(0);
    request.resources = vec![request.resources[0].clone(); 4000];
    request.resources.extend(describe(TOPIC, "gone").resources);
    let mut results = client.call(4, &request).results;
    assert_ne!(results.pop().unwrap().error_code, 0);
    assert!(results.len() * one.configs.len() > 80_000);
    assert!(results.len() == 4000 && results.iter().all(|it| *it == one));
    assert_eq!(client.topic("t").error_code, 0);
}
