//! A consumer learns from leader epochs that offsets which it has read were cut off.

use std::os::unix::fs::FileExt;
use std::time::Duration;

use kafka_protocol::messages::offset_for_leader_epoch_request::{
    OffsetForLeaderPartition, OffsetForLeaderTopic,
};
use kafka_protocol::messages::{DeleteTopicsRequest, OffsetForLeaderEpochRequest};

use millrace_client::blocking::{Client, Consumer};
use millrace_client::{Config, ConsumerConfig, Filter, GroupConfig};

use crate::support::command::{DELETE, TRUNCATE};
use crate::support::kafka::{self, name};
use crate::support::{Batch, Broker, Cluster, Setup, eventually, files_under, wait_for};

const FENCED_LEADER_EPOCH: i16 = 74;

fn write(broker: &Broker, partition: i32, count: usize) {
    for _ in 0..count {
        let batch = Batch::of("t", partition, ["a", "b"]);
        eventually("a write", || broker.client().try_publish(&batch).is_ok());
    }
}

fn epoch(broker: &Broker, partition: i32) -> i32 {
    broker.kafka().topic("t").partitions[partition as usize].leader_epoch
}

/// Where the epoch in which a consumer has read ends, as it asks when the epoch has risen.
#[track_caller]
fn end_of(broker: &Broker, partition: i32, read_in: i32) -> i64 {
    assert!(epoch(broker, partition) > read_in, "it would not ask");
    wait_for("the end of an epoch", || {
        let asked = OffsetForLeaderPartition::default()
            .with_partition(partition)
            .with_current_leader_epoch(epoch(broker, partition))
            .with_leader_epoch(read_in);
        let topic = OffsetForLeaderTopic::default()
            .with_topic(name("t"))
            .with_partitions(vec![asked]);
        let request = OffsetForLeaderEpochRequest::default().with_topics(vec![topic]);
        let mut response = broker.kafka().call(4, &request);
        let end = response.topics[0].partitions.remove(0);
        (end.error_code == 0).then_some(end.end_offset)
    })
}

fn start() -> Broker {
    let broker = Setup::new().shards(1).start();
    broker.client().create("t", 1);
    broker
}

#[test]
fn each_epoch_ends_where_the_next_began() {
    let (mut broker, mut ends, mut end) = (start(), Vec::new(), 0);
    for batches in [0, 1, 9, 0, 40, 2, 0] {
        write(&broker, 0, batches);
        end += 2 * batches as i64;
        ends.push((epoch(&broker, 0), end));
        broker = broker.kill().start();
    }
    for (epoch, end) in ends {
        assert_eq!(end_of(&broker, 0, epoch), end, "epoch {epoch}");
    }
}

#[test]
fn a_truncation_fences_readers_and_ends_their_epoch_at_the_start() {
    let broker = start();
    write(&broker, 0, 2);
    let read_in = kafka::records(&broker.kafka().fetch("t", 0, 0))[3].partition_leader_epoch;
    broker.client().ok(TRUNCATE, "topic=t expected_revision=1");
    write(&broker, 0, 5);

    let mut fetch = kafka::fetch("t", &[(0, 4)]);
    fetch.topics[0].partitions[0].current_leader_epoch = read_in;
    let fetched = broker.kafka().call(12, &fetch);
    let code = fetched.responses[0].partitions[0].error_code;
    assert_eq!(code, FENCED_LEADER_EPOCH);
    assert_eq!(end_of(&broker, 0, read_in), 0);
}

#[test]
fn the_rust_consumer_reads_across_restarts_but_not_across_a_truncation_or_a_new_topic() {
    let mut broker = start();
    let client = Client::connect(Config::new([broker.address()])).unwrap();
    let mut config = ConsumerConfig::default();
    // So that its fetch ahead has been answered before each change.
    config.wait = Duration::ZERO;
    let mut consumer = client.consumer(config);
    consumer.assign("t", 0, 0);
    let read = |consumer: &mut Consumer| {
        wait_for("a fetch", || match consumer.fetch() {
            Ok(records) => records.first().map(|record| Ok(record.offset)),
            Err(error) if error.code() == Some("OFFSET_OUT_OF_RANGE") => {
                let cut_at = error.broker().unwrap().field("cut_at");
                cut_at.map(|offset| Err(offset.to_owned()))
            }
            Err(_) => None,
        })
    };
    write(&broker, 0, 1);
    assert_eq!(read(&mut consumer), Ok(0));
    broker = broker.kill().start();
    write(&broker, 0, 1);
    assert_eq!(read(&mut consumer), Ok(2));

    for (round, batches) in [3, 4].into_iter().enumerate() {
        if round == 0 {
            broker.client().ok(TRUNCATE, "topic=t expected_revision=1");
        } else {
            broker.client().ok(DELETE, "topic=t");
            broker.client().create("t", 1);
        }
        write(&broker, 0, batches);
        (0..2).for_each(|_| assert_eq!(read(&mut consumer), Err("0".into())));
        consumer.assign("t", 0, 0);
        assert_eq!(read(&mut consumer), Ok(0));
    }
}

#[test]
fn a_filtered_consumer_goes_back_for_matches_among_the_offsets_that_it_passed_before_a_restore() {
    let broker = start();
    let produce = |broker: &Broker, tag: &str, lines: &str| {
        (broker.cli(&["produce", "t", "--tag", tag], lines.as_bytes())).success();
    };
    let file = broker.setup().dir().join("backup");
    let file = file.to_str().unwrap();
    produce(&broker, "wanted", "old\n");
    broker.cli(&["backup", file], b"").success();
    produce(&broker, "other", "1\n2\n");
    let client = Client::connect(Config::new([broker.address()])).unwrap();
    let mut config = ConsumerConfig::default();
    (config.wait, config.filter) = (Duration::ZERO, Filter::tags("wanted"));
    let mut consumer = client.consumer(config);
    consumer.assign("t", 0, 0);
    eventually("the end", || {
        consumer.fetch().unwrap();
        consumer.position("t", 0) == Some(3)
    });

    let setup = (broker.stop().set("broker.metadata_dir", "m2")).set("store.data_dir", "d2");
    setup.offline(&["restore", file]).success();
    let restored = setup.start();
    produce(&restored, "wanted", "a\nb\nc\n");
    let first = wait_for("a record", || consumer.fetch().ok()?.into_iter().next());
    assert_eq!(first.offset, 1);
}

#[test]
fn a_group_consumer_reads_a_topic_that_was_made_again_from_its_start() {
    let broker = start();
    let client = Client::connect(Config::new([broker.address()])).unwrap();
    let mut config = GroupConfig::default();
    config.fetch.wait = Duration::ZERO;
    let mut consumer = client.group_consumer("g", &["t"], config).unwrap();
    write(&broker, 0, 1);
    eventually("the records", || consumer.fetch().unwrap().len() == 2);
    let deletion = DeleteTopicsRequest::default().with_topic_names(vec![name("t")]);
    assert_eq!(broker.kafka().call(4, &deletion).responses[0].error_code, 0);
    broker.client().create("t", 1);
    write(&broker, 0, 3);
    let first = wait_for("a record", || consumer.fetch().ok()?.into_iter().next());
    assert_eq!(first.offset, 0);
}

#[test]
fn after_a_restore_a_later_epoch_ends_where_the_backup_did() {
    let broker = start();
    write(&broker, 0, 2);
    let file = broker.setup().dir().join("backup");
    let file = file.to_str().unwrap();
    broker.cli(&["backup", file], b"").success();
    let broker = broker.stop().start();
    write(&broker, 0, 2);

    let setup = Setup::new().shards(1);
    setup.offline(&["restore", file]).success();
    let restored = setup.start();
    write(&restored, 0, 5);
    assert_eq!(end_of(&restored, 0, epoch(&broker, 0)), 4);

    // Each second of the backup's age is an epoch.
    std::thread::sleep(Duration::from_secs(2));
    let setup = Setup::new().shards(1);
    setup.offline(&["restore", file]).success();
    let again = setup.start();
    write(&again, 0, 9);
    assert_eq!(end_of(&again, 0, epoch(&restored, 0)), 4);
}

#[test]
fn after_a_repair_an_epoch_that_was_lost_whole_ends_where_the_rest_does() {
    let broker = start();
    write(&broker, 0, 2);
    let setup = broker.stop();
    let contents = |file| (std::fs::read(&file).unwrap(), file);
    let before = Vec::from_iter(files_under(&setup.data_dir().join("lane-0")));
    let before = Vec::from_iter(before.into_iter().map(contents));
    let broker = setup.start();
    write(&broker, 0, 2);
    let read_in = epoch(&broker, 0);
    broker.kill();

    // Nothing is left of the second run, and a repair is called for.
    for (bytes, file) in &before {
        std::fs::write(file, bytes).unwrap();
        if file.extension().is_some_and(|it| it == "run") {
            let file = std::fs::File::options().write(true).open(file).unwrap();
            file.write_all_at(&[0; 8], 0).unwrap();
        }
    }
    assert!(
        setup
            .offline(&["log", "repair"])
            .success()
            .contains("repaired")
    );
    let broker = setup.start();
    write(&broker, 0, 5);
    assert_eq!(end_of(&broker, 0, read_in), 4);
}

#[test]
fn after_a_forced_recovery_an_epoch_ends_with_what_the_survivor_had() {
    let mut cluster = Cluster::start(4);
    cluster.create("t", 4, "");
    cluster.wait_settled();
    (0..4).for_each(|partition| write(cluster.node(2), partition, 1));
    cluster.stop(1);
    (0..4).for_each(|partition| write(cluster.node(2), partition, 2));
    let read_in = [0, 1, 2, 3].map(|partition| epoch(cluster.node(2), partition));
    (2..=4).for_each(|id| cluster.kill(id));

    // With more cores than lanes are left, a new lane takes the partition that it has no copy of.
    cluster.configure(1, cluster.setup(1).clone().shards(4));
    let recovery = ["cluster", "recover", "--force"];
    cluster.setup(1).offline(&recovery).success();
    cluster.boot(1);
    cluster.wait_writable();
    for (partition, read_in) in (0..).zip(read_in) {
        let kept = cluster.values("t", partition, 0).len() as i64;
        assert!(kept <= 2);
        write(cluster.node(1), partition, 5);
        assert_eq!(end_of(cluster.node(1), partition, read_in), kept);
    }
}
