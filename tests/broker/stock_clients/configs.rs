//! Our topic configs against the list in Kafka's own broker.

use std::collections::BTreeMap;

use super::driver::{Driver, Library};
use crate::kafka_topics::{TOPIC, amend, describe, given};
use crate::support::Setup;
use crate::support::kafka::new_topic;

/// Where Kafka's default would not be true of us.
const OWN_DEFAULTS: [(&str, &str); 5] = [
    ("flush.messages", "1"),
    ("flush.ms", "0"),
    ("max.message.bytes", "4325376"),
    ("message.timestamp.after.max.ms", "9223372036854775807"),
    ("retention.ms", "-1"),
];

/// Kafka's types, by their numbers in the protocol.
const TYPES: [&str; 8] = [
    "", "BOOLEAN", "STRING", "INT", "SHORT", "LONG", "DOUBLE", "LIST",
];

/// The type and the default of each config.
fn kafkas_list(kafka: &mut Driver) -> BTreeMap<String, (String, String)> {
    let names = kafka.ask("names");
    let entry = |name: &str| {
        let answer = kafka.ask(&format!("default {name}"));
        let fields = Vec::from_iter(answer.split(' '));
        (name.into(), (fields[1].into(), fields[2].into()))
    };
    names.split(' ').skip(1).map(entry).collect()
}

#[test]
fn a_topic_has_kafkas_configs_and_takes_all_their_defaults_as_mirror_maker_sends_them() {
    let Some(library) = Library::install("kafka-configs") else {
        return;
    };
    let kafkas = kafkas_list(&mut library.start(&[], &[]));
    let broker = Setup::new().start();
    let mut client = broker.kafka();
    client.create("t", 1, &[]);
    let described = client.call(4, &describe(TOPIC, "t")).results.remove(0);
    let ours = BTreeMap::from_iter(described.configs.into_iter().map(|it| {
        let kind = TYPES[it.config_type as usize].to_owned();
        (it.name.to_string(), (kind, it.value.unwrap().to_string()))
    }));
    let mut expected = kafkas.clone();
    for (name, default) in OWN_DEFAULTS {
        expected.get_mut(name).unwrap().1 = default.into();
    }
    assert_eq!(ours, expected);

    let configs = Vec::from_iter(kafkas.iter().map(|(name, (_, default))| match &**name {
        "cleanup.policy" => (&**name, "compact"),
        _ => (&**name, &**default),
    }));
    let mirrored = new_topic("source.t", 2, &configs).with_replication_factor(2);
    let created = client.try_create(mirrored);
    assert_eq!(created.error_code, 0, "{created:?}");
    let broker = broker.kill().start();
    let mut client = broker.kafka();
    assert_eq!(client.topic("source.t").partitions.len(), 2);
    let mut sent = Vec::from_iter(configs.iter().map(|(name, it)| format!("{name}={it}")));
    sent.sort();
    assert_eq!(given(&mut client, "source.t"), sent);
}

/// Whether we take a value, where that is not what Kafka does.
fn own_verdict(name: &str, value: &str) -> Option<bool> {
    let number = value.parse::<i32>();
    match name {
        "remote.storage.enable" | "unclean.leader.election.enable" if value == "true" => {
            Some(false)
        }
        "max.message.bytes" if number.as_ref().is_ok_and(|bytes| *bytes > 16 << 20) => Some(false),
        "segment.bytes" if number.is_ok_and(|bytes| bytes >= 14) => Some(true),
        // They are never read.
        _ if name.ends_with("throttled.replicas") => Some(true),
        _ => None,
    }
}

#[test]
fn a_value_is_refused_just_where_kafka_refuses_it_or_we_cannot_keep_its_promise() {
    let Some(library) = Library::install("kafka-configs") else {
        return;
    };
    let (mut kafka, broker) = (library.start(&[], &[]), Setup::new().start());
    let mut client = broker.kafka();
    client.create("t", 1, &[]);
    let values = "-131073 -131072 -3 -2 -1 0 1 3 4 9 10 13 14 17 18 22 23 1048576 2147483639 \
        2147483647 2147483648 9223372036854775807 9223372036854775808 0.25 1.5 true false never \
        compact delete,compact,delete none uncompressed gzip snappy lz4 zstd LogAppendTime ";
    let mut differences = Vec::new();
    for name in kafkas_list(&mut kafka).keys() {
        let checks = values
            .split(' ')
            .map(|value| (value, kafka.send(&format!("check\t{name}\t{value}"))));
        let checks = Vec::from_iter(checks);
        // Once this is answered, so are they.
        kafka.ask("names");
        let answers = kafka.lines();
        for (value, line) in checks {
            let request = amend("t", name, 0, value).with_validate_only(true);
            let is_taken = client.call(1, &request).responses[0].error_code == 0;
            if is_taken != own_verdict(name, value).unwrap_or(answers[line] == "ok") {
                differences.push(format!("{name}={value}: Kafka says {}", answers[line]));
            }
        }
    }
    assert_eq!(differences, [""; 0]);
}
