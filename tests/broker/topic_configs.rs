//! Each topic config does what its name promises, and what a topic shows is what is in effect.

use kafka_protocol::messages::produce_response::PartitionProduceResponse;
use millrace_client::{Config, PopOptions, TransactionConfig, blocking};
use millrace_model::batch::{self, BatchBuilder};
use millrace_model::compression::Codec;
use millrace_wire::v2::{Command, RequestWriter};
use serde_json::Value;

use crate::kafka_topics::{amend, given, replace};
use crate::support::command::{ALTER_TOPIC_CONFIG, CREATE, DESCRIBE, METADATA};
use crate::support::kafka::{self, Kafka, builder, new_topic, records};
use crate::support::{
    Batch, Broker, Cluster, PATIENCE, Record, Setup, assert_mentions, eventually, json_lines,
    noise, wait_for,
};

const MESSAGE_TOO_LARGE: i16 = 10;
const INVALID_TIMESTAMP: i16 = 32;
const INVALID_CONFIG: i16 = 40;
const INVALID_RECORD: i16 = 87;
const HOUR_MS: i64 = 3_600_000;

#[track_caller]
fn run(broker: &Broker, command: &str, input: &str) -> String {
    let words = Vec::from_iter(command.split(' '));
    broker.cli(&words, input.as_bytes()).success()
}

/// A setting as `topic describe` shows it.
#[track_caller]
fn shown(broker: &Broker, topic: &str, name: &str) -> String {
    let topic = json_lines(&run(broker, &format!("topic describe {topic} --json"), "")).remove(0);
    let mut settings = topic["settings"].as_array().unwrap().iter();
    let setting = settings.find(|setting| setting["name"] == name).unwrap();
    setting["value"].as_str().unwrap().into()
}

fn connect(broker: &Broker) -> blocking::Client {
    let mut config = Config::new([broker.address()]);
    config.request_timeout = PATIENCE;
    blocking::Client::connect(config).unwrap()
}

fn blamed(result: &PartitionProduceResponse) -> (i16, Vec<i32>) {
    let indexes = result.record_errors.iter().map(|it| it.batch_index);
    (result.error_code, indexes.collect())
}

fn now_ms() -> i64 {
    std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() as i64
}

fn dated(timestamps: &[i64], codec: Codec) -> Vec<u8> {
    let mut batch = BatchBuilder::new();
    (timestamps.iter()).for_each(|time| batch.push(*time, None, Some(b"v"), &[]));
    batch.finish_compressed(codec)
}

#[test]
fn the_command_line_takes_kafkas_names() {
    let broker = Setup::new().start();
    let sets = "--set retention.ms=7200000 --set cleanup.policy=compact --set segment.ms=5";
    run(&broker, &format!("topic create t {sets}"), "");
    assert_eq!(shown(&broker, "t", "retention"), "2h");
    run(&broker, "topic alter t --set retention.ms=default", "");
    let expected = ["cleanup.policy=compact", "segment.ms=5"];
    assert_eq!(given(&mut broker.kafka(), "t"), expected);
    for (set, reason) in [
        ("retention.ms=2h", "whole number"),
        ("segment.mss=1", "the nearest is segment.ms"),
        ("remote.storage.enable=true", "only false"),
        ("max.message.bytes=100000000", "the most is"),
    ] {
        let refused = broker.cli(&["topic", "alter", "t", "--set", set], b"");
        assert_mentions(refused.failure(), &[reason]);
    }
}

#[test]
fn a_topics_name_and_existence_are_judged_before_its_configs() {
    let broker = Setup::new().start();
    let mut client = broker.kafka();
    client.create("t", 1, &[]);
    let bad = ("retention.ms", "soon");
    for (topic, altered, created) in [("missing", 3, 40), ("t", 40, 36), ("a b", 17, 17)] {
        let amended = client.call(1, &amend(topic, bad.0, 0, bad.1)).responses[0].error_code;
        let replaced = client.call(2, &replace(topic, bad.0, bad.1)).responses[0].error_code;
        let made = client.try_create(new_topic(topic, 1, &[bad])).error_code;
        assert_eq!((amended, replaced, made), (altered, altered, created));
    }
}

#[test]
fn only_the_records_that_break_a_rule_are_blamed() {
    let broker = Setup::new().start();
    let mut client = broker.kafka();
    client.create("t", 1, &[("cleanup.policy", "compact")]);
    let mut sent = BatchBuilder::new();
    for key in [Some(&b"a"[..]), None, Some(b"c")] {
        sent.push(1, key, Some(b"v"), &[]);
    }
    for codec in [Codec::None, Codec::Gzip] {
        let result = client.try_produce("t", 0, &sent.clone().finish_compressed(codec));
        assert_eq!(blamed(&result), (INVALID_RECORD, vec![1]));
    }
    let old = client.call(7, &kafka::produce("t", 0, &sent.finish()));
    let result = &old.responses[0].partition_responses[0];
    assert_eq!(blamed(result), (INVALID_RECORD, vec![]));

    let mut request = kafka::produce("t", 0, &kafka::batch(&["v"; 3000]));
    request.topic_data = vec![request.topic_data[0].clone(); 3];
    let topics = client.call(10, &request).responses;
    let named = (topics.iter()).map(|it| it.partition_responses[0].record_errors.len());
    assert_eq!(Vec::from_iter(named), [3000, 1096, 0]);
    assert_eq!(client.list_offset("t", 0, -1).offset, 0);

    client.create("small", 1, &[("max.decompressed.message.bytes", "100")]);
    let sent = builder(&[vec![0; 100], vec![0; 101]]);
    let result = client.try_produce("small", 0, &sent.clone().finish_compressed(Codec::Lz4));
    assert_eq!(blamed(&result), (INVALID_RECORD, vec![1]));
    assert_eq!(client.produce("small", 0, &sent.finish()), 0);
}

#[test]
fn a_producer_cannot_claim_the_brokers_time() {
    let broker = Setup::new().start();
    let mut client = broker.kafka();
    client.create("t", 1, &[]);
    let mut sent = kafka::batch(&["v"]);
    batch::set_log_append_time(&mut sent, 5);
    let result = client.try_produce("t", 0, &sent);
    assert_eq!(result.error_code, INVALID_TIMESTAMP);
}

#[test]
fn a_timestamp_beyond_its_topics_bounds_is_refused_in_both_protocols() {
    let broker = Setup::new().start();
    let mut client = broker.kafka();
    let bound = |name| (name, "3600000");
    let before = bound("message.timestamp.before.max.ms");
    let after = bound("message.timestamp.after.max.ms");
    let either = bound("message.timestamp.difference.max.ms");
    let stamped = ("message.timestamp.type", "LogAppendTime");
    let times = [-4, -1, 0, 1, 4].map(|halves| now_ms() + halves * HOUR_MS / 2);
    let rust = connect(&broker).producer(Default::default()).unwrap();
    for (topic, configs, bad) in [
        ("before", vec![before], vec![0]),
        ("after", vec![after], vec![4]),
        ("either", vec![either], vec![0, 4]),
        ("stamped", vec![before, after, stamped], vec![]),
        ("unbounded", vec![], vec![]),
    ] {
        client.create(topic, 1, &configs);
        for codec in [Codec::None, Codec::Snappy] {
            let code = if bad.is_empty() { 0 } else { INVALID_TIMESTAMP };
            let result = client.try_produce(topic, 0, &dated(&times, codec));
            assert_eq!(blamed(&result), (code, bad.clone()), "{topic}");
        }
        client.produce(topic, 0, &dated(&[-1], Codec::None));
        for (index, timestamp) in (0..).zip(times) {
            let record = Record {
                timestamp,
                ..Record::new("v")
            };
            let published = broker.client().try_publish(&Batch::new(topic, 0, [record]));
            let expected = bad.contains(&index).then_some("invalid_record");
            assert_eq!(published.err().map(|it| it.code).as_deref(), expected);
            let record = millrace_client::Record::new("v").timestamp(timestamp);
            let sent = rust.send(topic, record).unwrap().wait();
            assert_eq!(sent.is_err(), expected.is_some(), "{topic}: {sent:?}");
        }
    }
}

/// The codec and the values of each batch, as a Kafka consumer gets them.
fn served(client: &mut Kafka, topic: &str) -> Vec<(Codec, Vec<Vec<u8>>)> {
    let bytes = client.fetch(topic, 0, 0).records.unwrap();
    let batches = batch::batches(&bytes).map(Result::unwrap);
    let read = |batch: batch::Batch<'_>| {
        batch.verify_checksum().unwrap();
        let records = batch.records(1 << 24).unwrap();
        let values = records.iter().map(|it| it.unwrap().value.unwrap().to_vec());
        (batch.codec(), values.collect())
    };
    batches.filter(|it| !it.is_control()).map(read).collect()
}

#[test]
fn a_batch_that_grows_and_waits_behind_a_long_poll_holds_up_no_other_connection() {
    let broker = Setup::new().shards(1).start();
    let (mut client, mut waiting) = (broker.kafka(), broker.client());
    client.create("t", 1, &[("compression.type", "uncompressed")]);
    client.create("idle", 1, &[]);
    let large = builder(&["x".repeat(3 << 20)]).finish_compressed(Codec::Zstd);
    let mut prepare = Vec::new();
    RequestWriter::new(&mut prepare)
        .field("topic", "t")
        .field("partition", 0)
        .field("id", 1)
        .field("group", "g")
        .bytes("batch", &large);
    waiting.send(Command::POP.0, "topic=idle group=g wait_ms=300000");
    waiting.try_send(Command::PREPARE_HALF.0, prepare).unwrap();
    eventually("the POP", || broker.metric("millrace_queue_waiters") == 1.0);
    (0..3).for_each(|offset| assert_eq!(client.produce("t", 0, &large), offset));
}

#[test]
fn readers_get_the_topics_codec_whatever_the_producer_used() {
    let mut broker = Setup::new().start();
    let names = ["uncompressed", "gzip", "snappy", "lz4", "zstd"];
    let value = "0123456789".repeat(7000);
    for name in names {
        let mut client = broker.kafka();
        client.create(name, 1, &[("compression.type", name)]);
        for (sequence, codec) in (0..).zip(Codec::ALL) {
            let mut sent = builder(&[&value]);
            sent.set_producer(7, 0, sequence);
            let sent = sent.finish_compressed(codec);
            for _retry in 0..2 {
                assert_eq!(client.produce(name, 0, &sent), i64::from(sequence));
            }
        }
        broker.client().publish(&Batch::of(name, 0, [&*value]));
        let (rust, record) = (connect(&broker), || millrace_client::Record::new(&value));
        let config = millrace_client::HalfConfig::new("g");
        let half = rust.prepare_half(name, record(), &config).unwrap();
        rust.commit_half(&half).unwrap();
        let config = TransactionConfig::default();
        let mut producer = rust.transactional_producer(name, config).unwrap();
        let mut transaction = producer.begin().unwrap();
        transaction.send(name, record()).unwrap();
        transaction.commit().unwrap();
    }
    broker = broker.kill().start();
    for (name, codec) in names.into_iter().zip(Codec::ALL) {
        let expected = vec![(codec, vec![value.clone().into_bytes()]); 8];
        assert!(served(&mut broker.kafka(), name) == expected, "{name}");
        let printed = run(&broker, &format!("consume {name}"), "");
        assert!(printed == format!("{value}\n").repeat(8), "{name}");
    }

    let sets = "--set event_sourcing=true --set compression.type=gzip";
    run(
        &broker,
        &format!("topic create e --partitions 1 {sets}"),
        "",
    );
    run(&broker, "stream append e --key k --id i", "a\nb\n");
    assert_eq!(run(&broker, "stream read e --key k", ""), "a\nb\n");
    assert_eq!(served(&mut broker.kafka(), "e")[1].0, Codec::Gzip);
}

#[test]
fn a_higher_level_compresses_more_and_a_batch_may_not_grow_past_the_limit() {
    let broker = Setup::new().start();
    let mut client = broker.kafka();
    let text = String::from_iter((0..20_000u32).map(|n| format!("item {} ", n * n % 9973)));
    for (codec, levels) in [("gzip", ["1", "9"]), ("zstd", ["-5", "15"])] {
        let [low, high] = levels.map(|level| {
            let (topic, name) = (
                format!("{codec}{level}"),
                format!("compression.{codec}.level"),
            );
            client.create(&topic, 1, &[("compression.type", codec), (&name, level)]);
            client.produce(&topic, 0, &kafka::batch(&[&text]));
            client.fetch(&topic, 0, 0).records.unwrap().len()
        });
        assert!(high < low, "{codec}: {low} and {high}");
    }
    let (plain, small) = (
        ("compression.type", "uncompressed"),
        ("max.message.bytes", "1000"),
    );
    let sent = builder(&[[0; 2000]]).finish_compressed(Codec::Gzip);
    client.create("plain", 1, &[plain, small]);
    let result = client.try_produce("plain", 0, &sent);
    assert_eq!(result.error_code, MESSAGE_TOO_LARGE);
    client.create("as-sent", 1, &[small]);
    client.produce("as-sent", 0, &sent);
}

#[test]
fn an_empty_cleanup_policy_neither_deletes_nor_compacts() {
    let broker = Setup::new().start();
    let mut client = broker.kafka();
    for (topic, policy) in [("kept", ""), ("trimmed", "delete")] {
        let configs = [("cleanup.policy", policy), ("retention.ms", "1")];
        client.create(topic, 2, &configs);
        for partition in [0, 1] {
            client.produce(topic, partition, &kafka::batch(&["keyless"]));
        }
    }
    for partition in [0, 1] {
        eventually("the later records to expire", || {
            client.list_offset("trimmed", partition, -2).offset == 1
        });
    }
    assert_eq!(run(&broker, "consume kept", ""), "keyless\n".repeat(2));
    assert_eq!(given(&mut client, "kept")[0], "cleanup.policy=");
}

const LARGEST_BYTES: usize = 16 << 20;

/// With the memory that one shard has by default.
fn roomy(setup: Setup) -> Setup {
    setup.shards(1).set("broker.memory", "256MiB")
}

#[test]
fn a_topic_raises_its_size_limit_unless_the_operator_has_set_one() {
    let broker = roomy(Setup::new()).start();
    let mut client = broker.kafka();
    let limit = |bytes| [("max.message.bytes", bytes)];
    client.create("large", 1, &limit("10485760"));
    client.create("small", 1, &limit("1000"));
    client.create("plain", 1, &[]);
    let too_large = new_topic("huge", 1, &limit("17000000"));
    assert_eq!(client.try_create(too_large).error_code, INVALID_CONFIG);
    for (topic, bytes, is_taken) in [
        ("large", 10_000_000, true),
        ("large", 10_485_761, false),
        ("small", 900, true),
        ("small", 1001, false),
        ("plain", 5_000_000, false),
    ] {
        let value = vec![7; bytes];
        let code = client
            .try_produce(topic, 0, &kafka::batch(&[&value]))
            .error_code;
        assert_eq!(
            code,
            if is_taken { 0 } else { MESSAGE_TOO_LARGE },
            "{topic}"
        );
        let published = broker.client().try_publish(&Batch::of(topic, 0, [value]));
        let refusal = published.err().map(|it| it.code);
        assert_eq!(
            refusal.as_deref(),
            (!is_taken).then_some("record_too_large")
        );
    }
    // Wire v2's producers do not know the limit, so it is not on their batches.
    run(&broker, "produce small", &"line\n".repeat(1000));

    let broker = broker.stop().set("broker.max_record_size", "4MiB").start();
    let mut client = broker.kafka();
    let refused = client.try_create(new_topic("another", 1, &limit("10485760")));
    assert_mentions(&refused.error_message.unwrap(), &["broker.max_record_size"]);
    assert_eq!(given(&mut client, "large"), ["max.message.bytes=4325376"]);
    assert_eq!(shown(&broker, "large", "max.message.bytes"), "4325376");
    let result = client.try_produce("large", 0, &kafka::batch(&[vec![7; 5_000_000]]));
    assert_eq!(result.error_code, MESSAGE_TOO_LARGE);
    assert_eq!(records(&client.fetch("large", 0, 0)).len(), 1);
    run(&broker, "topic alter large --set retention=7d", "");
}

#[test]
fn the_largest_record_is_forwarded_replicated_and_read_in_every_way() {
    let mut cluster = Cluster::start_with(3, |_, setup| roomy(setup));
    cluster.create("t", 1, "max.message.bytes=16908288 min.insync.replicas=3");
    let lane = cluster.lane_of(&Batch::of("t", 0, ["small"]));
    cluster.wait_settled();
    let (leader, value) = (cluster.leader(lane), noise(1, LARGEST_BYTES));
    let first = cluster.node(leader).client().offsets("t", 0).end;
    let mut follower = cluster.node(leader % 3 + 1).client();
    let batch = Batch::of("t", 0, [value.clone()]).idempotent("p", 0, 1);
    let offset = wait_for("the record to be stored", || {
        follower.try_publish(&batch).ok()
    });
    assert_eq!(offset["last_offset"], first);

    cluster.kill(leader);
    assert!(cluster.values("t", 0, first) == [value.clone()]);
    let node = cluster.node(cluster.leader(lane));
    let fetched = records(&node.kafka().fetch("t", 0, first as i64));
    assert!(fetched[0].value.as_deref() == Some(&value[..]));
    let rust = connect(node);
    eventually("the record to be popped", || {
        let popped = rust
            .pop("t", "g", &PopOptions::default())
            .unwrap_or_default();
        (popped.iter()).any(|it| it.record.value.as_deref() == Some(&value[..]))
    });
}

#[test]
fn the_largest_record_is_delayed_and_compacted() {
    let broker = roomy(Setup::new()).start();
    let compacts = "cleanup.policy=compact segment.ms=1 min.cleanable.dirty.ratio=0";
    let settings = format!("max.message.bytes=16908288 {compacts}");
    broker.client().create_with("t", 1, &settings);
    let producer = connect(&broker).producer(Default::default()).unwrap();
    let values = [1, 2].map(|seed| noise(seed, LARGEST_BYTES - 100));
    let [old, new] = (values.each_ref()).map(|it| millrace_client::Record::new(it).key("k"));
    let delayed = new.delay(std::time::Duration::from_millis(1));
    for record in [old, delayed] {
        producer.send("t", record).unwrap().wait().unwrap();
    }
    eventually("the older value to go", || {
        broker
            .client()
            .publish(&Batch::new("t", 0, [Record::keyed("other", "")]));
        let read = broker.client().read_all("t", 0);
        let kept = read.iter().filter(|it| it.key == b"k").map(|it| &it.value);
        kept.eq([&values[1]])
    });
}

#[test]
fn a_single_node_shows_one_copy_and_asks_for_no_more_in_sync() {
    let broker = Setup::new().start();
    let (mut kafka, mut wire) = (broker.kafka(), broker.client());
    let topic = new_topic("t", 1, &[("min.insync.replicas", "2")]).with_replication_factor(3);
    assert_eq!(kafka.try_create(topic).error_code, 0);
    kafka.produce("t", 0, &kafka::batch(&["v"]));
    let record = millrace_client::Record::new("v");
    let (rust, config) = (connect(&broker), millrace_client::HalfConfig::new("g"));
    (rust.commit_half(&rust.prepare_half("t", record, &config).unwrap())).unwrap();
    assert_eq!(given(&mut kafka, "t"), ["min.insync.replicas=2"]);
    assert_eq!(shown(&broker, "t", "min_in_sync_replicas"), "1");
    let altered = wire.ok(ALTER_TOPIC_CONFIG, "topic=t min_in_sync_replicas=3");
    altered.assert_has("min_in_sync_replicas=3 effective_min_in_sync_replicas=1");
    assert_shows_copies(&broker, 1);
}

/// Of the topic `t`, everywhere.
#[track_caller]
fn assert_shows_copies(broker: &Broker, copies: usize) {
    let (mut wire, field) = (broker.client(), format!("replication_factor={copies}"));
    assert_eq!(shown(broker, "t", "replication_factor"), copies.to_string());
    wire.ok(METADATA, "topic=t").assert_has(&field);
    wire.ok(CREATE, &format!("topic=t {field}"))
        .assert_has(&field);
    let described = wire.json(DESCRIBE, "topic=t");
    assert_eq!(described["definition"]["replication_factor"], copies);
    let partition = broker.kafka().topic("t").partitions.remove(0);
    assert_eq!(partition.replica_nodes.len(), copies);
}

#[test]
fn a_changed_replication_factor_takes_effect_once_every_node_has_it() {
    const KEY: &str = "cluster.replication_factor";
    let mut cluster = Cluster::start_with(3, |_, setup| setup.shards(1).set(KEY, 2));
    cluster.create("t", 1, "replication_factor=1");
    cluster.publish(&Batch::of("t", 0, ["kept"]).idempotent("p", 0, 1));
    let settle_on = |cluster: &Cluster, copies: usize| {
        eventually("every lane to have its copies", || {
            let status = cluster.wait_settled();
            let in_sync = |it: &Value| it["isr"].as_array().unwrap().len() == copies;
            status["replication_factor"] == copies && in_sync(&status["partitions"][0])
        });
        assert_shows_copies(cluster.node(3), copies);
        assert_eq!(cluster.texts("t", 0), ["kept"]);
    };
    for (old, new) in [(2, 3), (3, 2)] {
        for id in 1..=3 {
            settle_on(&cluster, old);
            cluster.stop(id);
            cluster.configure(id, cluster.setup(id).clone().set(KEY, new));
            cluster.boot(id);
        }
        settle_on(&cluster, new);
    }
}

#[test]
fn a_setting_that_an_older_node_cannot_obey_waits_for_the_upgrade() {
    let held_back = |_, setup: Setup| setup.set("cluster.max_protocol", 2);
    let cluster = Cluster::start_with(1, held_back);
    let mut client = cluster.any().kafka();
    let defaults = [
        ("compression.type", "producer"),
        ("min.compaction.lag.ms", "0"),
        ("remote.log.copy.disable", "false"),
    ];
    client.create("t", 1, &defaults);
    assert_eq!(given(&mut client, "t"), ["min.compaction.lag.ms=0"]);
    client.create("packed", 1, &[("compression.type", "zstd")]);
    assert_eq!(given(&mut client, "packed"), ["compression=zstd"]);
    let replaced = client.call(2, &replace("t", "segment.ms", "5"));
    assert_eq!(replaced.responses[0].error_code, 0);
    for (name, value) in [
        ("cleanup.policy", ""),
        ("compression.type", "gzip"),
        ("compression.zstd.level", "9"),
        ("max.compaction.lag.ms", "1000"),
        ("max.message.bytes", "8388608"),
        ("message.timestamp.after.max.ms", "3600000"),
        ("min.insync.replicas", "2"),
    ] {
        for validate_only in [true, false] {
            let request = amend("t", name, 0, value).with_validate_only(validate_only);
            let refusal = client.call(1, &request).responses.remove(0).error_message;
            assert_mentions(&refusal.unwrap(), &["needs protocol 3 on every node"]);
        }
    }
}

#[test]
fn events_can_be_copied_to_a_plain_topic_but_not_to_a_stream() {
    let broker = Setup::new().start();
    for (topic, is_sourced) in [
        ("events", true),
        ("forged", true),
        ("a", false),
        ("b", false),
    ] {
        (broker.client()).create_with(topic, 1, &format!("event_sourcing={is_sourced}"));
    }
    run(
        &broker,
        "stream append events --key k --type T --id i",
        "one\n",
    );
    let printed = run(&broker, "consume events --json", "");
    assert_mentions(&printed, &["millrace.v2.aggregate_version"]);
    let mut client = broker.kafka();
    let fetched = client.fetch("events", 0, 0).records.unwrap();
    client.produce("a", 0, &fetched);
    run(&broker, "produce b --input json", &printed);
    for copy in ["a", "b"] {
        assert_eq!(run(&broker, &format!("consume {copy} --json"), ""), printed);
    }
    let result = client.try_produce("forged", 0, &fetched);
    assert_eq!(result.error_code, INVALID_RECORD);
    let refused = broker.cli(
        &["produce", "forged", "--input", "json"],
        printed.as_bytes(),
    );
    assert_mentions(refused.failure(), &["invalid_aggregate_version"]);
    assert_eq!(client.list_offset("forged", 0, -1).offset, 0);
}
