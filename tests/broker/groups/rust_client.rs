//! The Rust client's group consumer.

use std::time::{Duration, Instant};

use millrace_client::blocking::{self, GroupConsumer};
use millrace_client::{Config, GroupConfig, Start};

use super::*;
use crate::support::{PATIENCE, eventually};

fn connect(broker: &Broker) -> blocking::Client {
    let mut config = Config::new([broker.address()]);
    (config.connect_timeout, config.request_timeout) = (PATIENCE, PATIENCE);
    config.backoff_max = Duration::from_millis(100);
    blocking::Client::connect(config).unwrap()
}

fn config() -> GroupConfig {
    let mut config = GroupConfig::default();
    config.heartbeat_interval = Duration::from_millis(50);
    config.fetch.wait = Duration::from_millis(50);
    config
}

fn join(broker: &Broker) -> GroupConsumer {
    connect(broker)
        .group_consumer("g", &["t"], config())
        .unwrap()
}

/// Fetches at least `count` values, and sorts them.
#[track_caller]
fn read(consumer: &mut GroupConsumer, count: usize) -> Vec<String> {
    let mut values = Vec::new();
    eventually("records", || {
        let records = consumer.fetch().unwrap().into_iter();
        values.extend(records.map(|one| String::from_utf8(one.value.unwrap().into()).unwrap()));
        values.len() >= count
    });
    values.sort();
    values
}

#[track_caller]
fn await_share(consumer: &mut GroupConsumer, partitions: usize) {
    eventually("the rebalance", || {
        assert!(consumer.fetch().unwrap().is_empty());
        consumer.assignment().len() == partitions
    });
}

#[test]
fn members_hand_partitions_over_at_their_commits() {
    let (broker, mut client) = start(2);
    append(&mut client, 0, 1);
    append(&mut client, 1, 1);
    let mut first = join(&broker);
    assert_eq!(read(&mut first, 2), ["0.0", "1.0"]);

    // The commit comes a generation late, and holds for the partition that stays.
    let mut second = join(&broker);
    first.commit().unwrap();
    assert_eq!(first.assignment(), [("t", 0)]);
    assert_eq!([0, 1].map(|at| committed(&mut client, "g", at)), [1, 0]);
    assert_eq!(read(&mut second, 1), ["1.0"]);
    second.commit().unwrap();

    // What stays through a rebalance is not read again, committed or not.
    append(&mut client, 0, 1);
    assert_eq!(read(&mut first, 1), ["0.1"]);
    drop(second);
    await_share(&mut first, 2);
    client.create("t", 3);
    append(&mut client, 1, 1);
    append(&mut client, 2, 1);
    assert_eq!(read(&mut first, 2), ["1.1", "2.0"]);
    first.close().unwrap();
    assert_eq!(client.json(GROUP_STATUS, "group=g")["member_count"], 0);
}

#[test]
fn it_stays_a_member_without_fetching_while_a_silent_one_expires() {
    let setup = Setup::new().set("broker.group_session_timeout", "5s");
    let (broker, mut client) = start_on(setup, 1);
    let _consumer = join(&broker);
    let members = |client: &mut Client| client.json(DESCRIBE_GROUP, "group=g")["members"].take();
    let before = members(&mut client);
    Member::join(&mut client, "g", "silent");
    eventually("expiry", || {
        !members(&mut client).to_string().contains("silent")
    });
    assert_eq!(members(&mut client), before);
}

#[test]
fn it_resumes_from_the_commit_when_the_broker_is_killed_or_stopped_under_it() {
    for restart in [Broker::kill, Broker::stop] {
        let (broker, mut client) = start(1);
        append(&mut client, 0, 2);
        let mut consumer = join(&broker);
        assert_eq!(read(&mut consumer, 2), ["0.0", "0.1"]);
        consumer.commit().unwrap();
        append(&mut client, 0, 1);
        assert_eq!(read(&mut consumer, 1), ["0.2"]);

        let broker = restart(broker).start();
        let mut client = broker.client();
        append(&mut client, 0, 1);
        assert_eq!(read(&mut consumer, 2), ["0.2", "0.3"]);
        consumer.commit().unwrap();
        let group = connect(&broker).describe_group("g").unwrap();
        assert_eq!((group.generation, group.lag), (1, Some(0)));
    }
}

#[test]
fn a_stream_that_closes_with_no_end_frame_reopens_at_the_groups_commit() {
    let (broker, mut client) = start(1);
    append(&mut client, 0, 1);
    let mut stream = connect(&broker).subscribe("t", 0, "g", 0);
    assert_eq!(stream.receive().unwrap()[0].offset, 0);

    let broker = broker.kill().start();
    let mut client = broker.client();
    append(&mut client, 0, 4);
    Member::join(&mut client, "g", "m").commit(&mut client, "P0:3");
    assert_eq!(stream.receive().unwrap()[0].offset, 3);
}

#[test]
fn a_member_that_was_thrown_out_joins_again_and_does_not_commit_over_a_reset() {
    let (broker, mut client) = start(1);
    append(&mut client, 0, 3);
    let mut consumer = join(&broker);
    read(&mut consumer, 3);
    let admin = connect(&broker);
    let id = admin.describe_group("g").unwrap().members.remove(0).id;
    client.ok(LEAVE_GROUP, &format!("topic=t group=g member={id}"));
    admin.reset_group("g", "t", None, Start::Offset(1)).unwrap();

    consumer.commit().unwrap();
    assert_eq!(committed(&mut client, "g", 0), 1);
    assert_eq!(read(&mut consumer, 2), ["0.1", "0.2"]);
}

#[test]
fn a_start_at_the_end_is_not_taken_again_after_a_restart() {
    let (broker, mut client) = start(1);
    append(&mut client, 0, 2);
    let mut latest = config();
    latest.start = Start::Latest;
    let mut consumer = connect(&broker)
        .group_consumer("g", &["t"], latest)
        .unwrap();
    assert!(consumer.fetch().unwrap().is_empty());

    let broker = broker.kill().start();
    append(&mut broker.client(), 0, 1);
    assert_eq!(read(&mut consumer, 1), ["0.2"]);
}

#[test]
fn it_reads_and_commits_several_topics_by_name_or_by_pattern() {
    let (broker, mut client) = start(1);
    client.create("t2", 1);
    append(&mut client, 0, 1);
    client.publish(&Batch::of("t2", 0, ["other"]));
    let admin = connect(&broker);
    for (group, topics) in [("named", &["t2", "t"][..]), ("matched", &["t*"])] {
        let mut consumer = admin.group_consumer(group, topics, config()).unwrap();
        assert_eq!(read(&mut consumer, 2), ["0.0", "other"]);
        consumer.commit().unwrap();
        assert_eq!(admin.describe_group(group).unwrap().lag, Some(0));
        consumer.close().unwrap();
    }
    assert_eq!(admin.list_groups().unwrap(), ["matched", "named"]);

    let began = Instant::now();
    let error = admin
        .group_consumer("g", &["absent"], config())
        .unwrap_err();
    assert_eq!(error.code(), Some("topic_not_found"));
    assert!(began.elapsed() < PATIENCE, "it is not retried");
}
