//! Topics and their configs, administered over Kafka.

use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::create_topics_request::CreatableReplicaAssignment;
use kafka_protocol::messages::delete_topics_request::DeleteTopicState;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::*;

use crate::support::command::METADATA;
use crate::support::kafka::{Kafka, name, new_topic, text};
use crate::support::{Setup, assert_mentions};

pub const TOPIC: i8 = 2;
const BROKER: i8 = 4;

pub fn describe(kind: i8, name: &str) -> DescribeConfigsRequest {
    let resource = DescribeConfigsResource::default()
        .with_resource_type(kind)
        .with_resource_name(text(name))
        .with_configuration_keys(None);
    DescribeConfigsRequest::default().with_resources(vec![resource])
}

/// The configs that were set for a topic, as `name=value` in the order of their names.
pub fn given(client: &mut Kafka, topic: &str) -> Vec<String> {
    let configs = client
        .call(4, &describe(TOPIC, topic))
        .results
        .remove(0)
        .configs;
    let given = configs
        .into_iter()
        .filter(|config| config.config_source == 1);
    let mut given: Vec<_> = given
        .map(|one| format!("{}={}", one.name, one.value.unwrap()))
        .collect();
    given.sort();
    given
}

pub fn amend(
    topic: &str,
    config: &str,
    operation: i8,
    value: &str,
) -> IncrementalAlterConfigsRequest {
    let config = incremental_alter_configs_request::AlterableConfig::default()
        .with_name(text(config))
        .with_config_operation(operation)
        .with_value(Some(text(value)));
    let resource = incremental_alter_configs_request::AlterConfigsResource::default()
        .with_resource_type(TOPIC)
        .with_resource_name(text(topic))
        .with_configs(vec![config]);
    IncrementalAlterConfigsRequest::default().with_resources(vec![resource])
}

pub fn replace(topic: &str, config: &str, value: &str) -> AlterConfigsRequest {
    let config = alter_configs_request::AlterableConfig::default()
        .with_name(text(config))
        .with_value(Some(text(value)));
    let resource = alter_configs_request::AlterConfigsResource::default()
        .with_resource_type(TOPIC)
        .with_resource_name(text(topic))
        .with_configs(vec![config]);
    AlterConfigsRequest::default().with_resources(vec![resource])
}

#[test]
fn topics_are_created_grown_and_deleted_in_every_version() {
    let broker = Setup::new().start();
    let mut client = broker.kafka();
    for version in 0..=7 {
        let topic = new_topic("t", 2, &[]).with_replication_factor(3);
        let create = CreateTopicsRequest::default().with_topics(vec![topic]);
        let created = client.call(version, &create).topics.remove(0);
        assert_eq!(created.error_code, 0);
        assert_eq!(client.call(version, &create).topics[0].error_code, 36);
        let id = client.topic("t").topic_id;
        if version == 7 {
            assert_eq!(
                (
                    created.topic_id,
                    created.num_partitions,
                    created.replication_factor
                ),
                (id, 2, 1)
            );
            assert!(
                created
                    .configs
                    .unwrap()
                    .iter()
                    .any(|one| &one.name == "retention.ms")
            );
        }

        let topic = CreatePartitionsTopic::default()
            .with_name(name("t"))
            .with_assignments(None);
        let grow = CreatePartitionsRequest::default().with_topics(vec![topic.with_count(3)]);
        for (validate_only, code, partitions) in [(true, 0, 2), (false, 0, 3), (false, 37, 3)] {
            let grow = grow.clone().with_validate_only(validate_only);
            assert_eq!(client.call(version % 4, &grow).results[0].error_code, code);
            assert_eq!(client.topic("t").partitions.len(), partitions);
        }

        let (delete, by) = (DeleteTopicsRequest::default(), DeleteTopicState::default());
        let (delete, gone) = match version {
            ..6 => (delete.with_topic_names(vec![name("t")]), 3),
            6 => (delete.with_topics(vec![by.with_name(Some(name("t")))]), 3),
            _ => (delete.with_topics(vec![by.with_topic_id(id)]), 100),
        };
        for code in [0, gone] {
            assert_eq!(
                client.call(version.min(6), &delete).responses[0].error_code,
                code
            );
        }
    }
}

#[test]
fn a_topic_that_is_refused_or_only_validated_is_not_created() {
    let broker = Setup::new().start();
    let mut client = broker.kafka();
    let on = |partition, node| {
        let assignment = CreatableReplicaAssignment::default()
            .with_partition_index(partition)
            .with_broker_ids(vec![BrokerId(node)]);
        new_topic("t", -1, &[]).with_assignments(vec![assignment])
    };
    let with = |config, value| new_topic("t", 1, &[(config, value)]);
    for (topic, code, reason) in [
        (new_topic("a b", 1, &[]), 17, "topic name"),
        (new_topic("__consumer_offsets", 1, &[]), 17, "reserved"),
        (new_topic("t", 0, &[]), 37, "at least 1"),
        (new_topic("t", i32::MAX, &[]), 44, "broker.max_partitions"),
        (
            new_topic("t", 1, &[]).with_replication_factor(0),
            38,
            "from 1",
        ),
        (on(0, 2), 39, "places partitions itself"),
        (on(1, 1), 39, "gaps"),
        (
            with("retention.mss", "1"),
            40,
            "the nearest is retention.ms",
        ),
        (with("retention.ms", "soon"), 40, "whole number"),
        (with("retention.ms", "-2"), 40, "at least -1"),
        (with("segment.bytes", "big"), 40, "whole number"),
        (with("cleanup.policy", "never"), 40, "compact"),
        (with("compression.type", "brotli"), 40, "lz4 or zstd"),
        (
            new_topic(
                "t",
                1,
                &[
                    ("min.compaction.lag.ms", "2"),
                    ("max.compaction.lag.ms", "1"),
                ],
            ),
            40,
            "more than max.compaction.lag.ms",
        ),
        (
            with("unclean.leader.election.enable", "true"),
            40,
            "only false",
        ),
        (with("message.timestamp.type", "Noon"), 40, "LogAppendTime"),
        (
            with("max.message.bytes", "100000000"),
            40,
            "broker.max_record_size",
        ),
        (with("max.message.bytes", "-1"), 40, "at least 0"),
        (
            new_topic("t", 1, &[("segment.ms", "1"); 300]),
            42,
            "configs",
        ),
    ] {
        let result = client.try_create(topic);
        assert_eq!(result.error_code, code, "{result:?}");
        assert_mentions(&result.error_message.unwrap(), &[reason]);
    }
    let twice = CreateTopicsRequest::default().with_topics(vec![new_topic("t", 1, &[]); 2]);
    assert!(
        client
            .call(7, &twice)
            .topics
            .iter()
            .all(|topic| topic.error_code == 42)
    );
    let check = CreateTopicsRequest::default()
        .with_topics(vec![on(0, 1)])
        .with_validate_only(true);
    let checked = client.call(7, &check).topics.remove(0);
    assert_eq!((checked.error_code, checked.num_partitions), (0, 1));
    assert_eq!(client.topic("t").error_code, 3);
}

#[test]
fn the_configs_of_streams_and_connect_are_kept_and_mean_our_settings() {
    let broker = Setup::new().start();
    let configs = [
        ("cleanup.policy", "compact,delete"),
        ("compression.type", "producer"),
        ("delete.retention.ms", "9223372036854775807"),
        ("durability", "persisted"),
        ("message.timestamp.type", "CreateTime"),
        ("min.compaction.lag.ms", "0"),
        ("min.insync.replicas", "1"),
        ("retention.bytes", "1048576"),
        ("retention.ms", "7200000"),
        ("segment.bytes", "52428800"),
    ];
    broker.kafka().create("t", 1, &configs);
    broker.kafka().create(
        "repartition",
        1,
        &[("retention.ms", "-1"), ("retention.bytes", "-1")],
    );
    let broker = broker.kill().start();
    let mut client = broker.kafka();
    assert_eq!(
        given(&mut client, "t"),
        configs.map(|(name, value)| format!("{name}={value}"))
    );
    assert_eq!(
        given(&mut client, "repartition"),
        ["retention.bytes=-1", "retention.ms=-1"]
    );
    let ours = broker.client().ok(METADATA, "topic=t");
    ours.assert_has("retention_hours=2 retention_bytes=1048576 cleanup_policy=delete,compact");
    assert_mentions(
        &broker.cli(&["topic", "describe", "t"], b"").success(),
        &["segment.bytes"],
    );

    // What is described can be given back, as tools that copy topics do.
    let all = client
        .call(4, &describe(TOPIC, "repartition"))
        .results
        .remove(0)
        .configs;
    let all: Vec<_> = all
        .iter()
        .map(|one| (one.name.as_str(), one.value.as_deref().unwrap()))
        .collect();
    client.create("copy", 1, &all);
    assert_eq!(given(&mut client, "copy").len(), all.len());
}

#[test]
fn configs_are_described_in_every_version_however_many() {
    let broker = Setup::new().set("store.retention", "1h").start();
    let mut client = broker.kafka();
    client.create("t", 1, &[("segment.ms", "5")]);
    for version in 0..=4 {
        let mut request = describe(TOPIC, "t").with_include_synonyms(version >= 1);
        request.resources[0].configuration_keys =
            Some(vec![text("retention.ms"), text("segment.ms")]);
        let configs = client.call(version, &request).results.remove(0).configs;
        let found = configs.iter().map(|one| {
            (
                one.value.as_deref().unwrap(),
                one.is_default || one.config_source == 5,
            )
        });
        assert_eq!(found.collect::<Vec<_>>(), [("3600000", true), ("5", false)]);
    }
    let configs = client
        .call(4, &describe(BROKER, "1"))
        .results
        .remove(0)
        .configs;
    assert!(
        configs
            .iter()
            .any(|one| &one.name == "num.partitions" && one.read_only)
    );
    assert_eq!(
        client.call(4, &describe(BROKER, "2")).results[0].error_code,
        42
    );
    assert_eq!(
        client.call(4, &describe(TOPIC, "missing")).results[0].error_code,
        3
    );

    let mut repeated = describe(TOPIC, "t");
    repeated.resources = vec![repeated.resources[0].clone(); 10_000];
    let results = client.call(4, &repeated).results;
    assert_eq!((results[1999].error_code, results[2200].error_code), (0, 0));
}

#[test]
fn configs_are_amended_one_by_one_or_replaced_together() {
    let broker = Setup::new().start();
    let mut client = broker.kafka();
    client.create("t", 1, &[("auth_policy", "deny_read")]);
    let (set, delete, append, subtract) = (0, 1, 2, 3);
    for (version, config, operation, value, code, expected) in [
        (0, "retention.ms", set, "5", 0, "retention.ms=5"),
        (1, "retention.ms", append, "6", 40, "retention.ms=5"),
        (1, "retention.ms", 9, "6", 42, "retention.ms=5"),
        (1, "retention.ms", delete, "", 0, ""),
        (
            1,
            "cleanup.policy",
            append,
            "compact",
            0,
            "cleanup.policy=compact,delete",
        ),
        (
            1,
            "cleanup.policy",
            subtract,
            "delete",
            0,
            "cleanup.policy=compact",
        ),
        (1, "idempotent", set, "true", 40, "cleanup.policy=compact"),
    ] {
        let response = client.call(version, &amend("t", config, operation, value));
        assert_eq!(response.responses[0].error_code, code, "{response:?}");
        assert_eq!(given(&mut client, "t")[1..].join(" "), expected);
    }
    let check = amend("t", "segment.ms", set, "1").with_validate_only(true);
    assert_eq!(client.call(1, &check).responses[0].error_code, 0);
    assert_eq!(given(&mut client, "t").len(), 2);
    assert_eq!(
        client
            .call(1, &amend("missing", "segment.ms", set, "1"))
            .responses[0]
            .error_code,
        3
    );

    for (version, config) in (0..).zip(["segment.ms", "retention.ms", "flush.ms"]) {
        let resource = replace("t", config, "7").resources.remove(0);
        let resources = vec![resource.clone(), resource.with_resource_type(BROKER)];
        let results = client.call(
            version,
            &AlterConfigsRequest::default().with_resources(resources),
        );
        assert_eq!(
            (
                results.responses[0].error_code,
                results.responses[1].error_code
            ),
            (0, 42)
        );
        assert_eq!(
            given(&mut client, "t"),
            ["auth_policy=deny_read", &format!("{config}=7")]
        );
    }
}
