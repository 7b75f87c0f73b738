//! Streams through crashes, retention, repair and the loss of nodes.

use serde_json::json;

use super::*;
use crate::support::command::*;
use crate::support::payload::class::*;
use crate::support::{Cluster, eventually, files_under, wait_for};

#[test]
fn every_acknowledged_version_outlasts_kills_with_appends_in_flight() {
    let (mut broker, _) = start(4, "");
    let (keys, mut acknowledged) = (["a", "b", "c"], [0; 3]);
    for round in 0..3 {
        let mut client = broker.client();
        let heads = keys.map(|key| version(&mut client, key));
        for (key, (head, acknowledged)) in keys.iter().zip(heads.iter().zip(acknowledged)) {
            assert!(
                *head >= acknowledged,
                "{key} fell from {acknowledged} to {head}"
            );
            let events = read(&mut client, READ_STREAM, &format!("key={key}")).1;
            assert_eq!(versions(&events), Vec::from_iter(1..=*head));
        }
        let sent = (1..=60).flat_map(|more| (0..3).map(move |at| (at, heads[at] + more)));
        for (at, version) in sent.clone() {
            client.send(APPEND_STREAM, &event_line(keys[at], version));
        }
        for (at, version) in sent.take(20 + 30 * round) {
            client.receive().outcome().unwrap();
            acknowledged[at] = version;
        }
        broker = broker.kill().start();
    }
}

#[test]
fn heads_and_snapshots_outlive_retention_and_a_restart_but_not_a_truncation() {
    let (broker, mut client) = start(1, "retention_bytes=1000");
    append(&mut client, "a", 1..=5);
    append(&mut client, "b", 1..=3);
    for version in 1..=3 {
        client.ok(
            SAVE_SNAPSHOT,
            &format!("topic=t key=b version={version} message=s{version}"),
        );
    }
    expire(&mut client);
    client.ok(CREATE, "topic=t retention_bytes=0");
    let broker = broker.stop().start();
    let mut client = broker.client();
    assert_eq!(broker.metric("millrace_stream_heads_cached"), 0.0);
    (client.error(APPEND_STREAM, &event_line("a", 1)))
        .assert_is(CONFLICT, "version_conflict current=5");
    append(&mut client, "a", 6..=7);
    let (page, events) = read(&mut client, READ_STREAM_HISTORY, "key=a from_version=1");
    assert_eq!(
        (versions(&events), &page["completeness"]),
        (vec![6, 7], &json!("partial"))
    );
    let (page, _) = read(&mut client, READ_STREAM, "key=b");
    assert_eq!(
        (&page["snapshot"]["payload"], &page["completeness"]),
        (&json!("s3"), &json!("complete"))
    );

    client.ok(TRUNCATE, "topic=t expected_revision=2");
    assert_eq!(
        &client.ok(READ_SNAPSHOT, "topic=t key=b")["snapshot"],
        "null"
    );
    append(&mut client, "a", 1..=1);
}

#[test]
fn replaced_snapshots_give_their_space_back_and_the_latest_stays() {
    let (broker, mut client) = start(1, "");
    append(&mut client, "a", 1..=40);
    client.ok(APPEND_STREAM, &event_line("b", 1));
    client.ok(SAVE_SNAPSHOT, "topic=t key=b version=1 message=kept");
    let state = "x".repeat(100_000);
    for version in 1..=40 {
        client.ok(
            SAVE_SNAPSHOT,
            &format!("topic=t key=a version={version} message={state}"),
        );
    }
    eventually("compaction", || {
        broker.metric("millrace_compacted_records_total") >= 10.0
    });
    let broker = broker.kill().start();
    let mut client = broker.client();
    assert_eq!(
        read(&mut client, READ_STREAM, "key=a").0["snapshot"]["version"],
        40
    );
    assert_eq!(
        read(&mut client, READ_STREAM, "key=b").0["snapshot"]["payload"],
        "kept"
    );
}

#[test]
fn a_repair_makes_a_lost_key_index_again() {
    let (broker, mut client) = start(1, "index_keys=true");
    append(&mut client, "a", 1..=9);
    client.ok(SAVE_SNAPSHOT, "topic=t key=a version=7 message=s");
    let setup = broker.stop();
    let mut files = files_under(&setup.data_dir());
    files.retain(|file| file.extension().is_some_and(|own| own == "keys"));
    files
        .iter()
        .for_each(|file| std::fs::remove_file(file).unwrap());
    assert!(setup.refusal().contains(".keys"));
    assert!(!setup.offline(&["log", "check"]).status.success());
    setup.offline(&["log", "repair"]).success();
    let broker = setup.start();
    let mut client = broker.client();
    let (page, events) = read(&mut client, READ_STREAM, "key=a");
    assert_eq!(
        (&page["snapshot"]["version"], versions(&events)),
        (&json!(7), vec![8, 9])
    );
    client.ok(SAVE_SNAPSHOT, "topic=t key=a version=9 message=s");
    let found = broker.cli(&["find", "t", "--key", "a"], b"").success();
    assert_eq!(found.lines().count(), 9);
}

#[test]
fn any_node_serves_a_stream_and_one_rebuilt_from_a_snapshot_goes_on_with_it() {
    let mut cluster = Cluster::start(3);
    cluster.create("t", 1, "event_sourcing=true index_keys=true");
    let lane = cluster.lane_of(&Batch::of("t", 0, ["plain"]).idempotent("p", 0, 1));
    // With an id, a try whose answer is lost can be made again.
    let append = |cluster: &Cluster, node: u32, version: u64| {
        let line = format!("{} event_id={version}", event_line("a", version));
        let mut client = cluster.node(node).client();
        eventually(&line, || {
            match client.call(APPEND_STREAM, request_line(&line)) {
                Err(error) if error.class == CONFLICT => panic!("{error:?}"),
                reply => reply.is_ok(),
            }
        });
    };
    (1..=3).for_each(|node| append(&cluster, node, node.into()));
    cluster.ask(SAVE_SNAPSHOT, "topic=t key=a version=2 message=s");

    let lost = cluster.leader(lane);
    cluster.kill(lost);
    append(&cluster, lost % 3 + 1, 4);
    cluster.wipe(lost);
    cluster.boot(lost);
    cluster.wait_writable();
    eventually("the rebuilt node to lead", || {
        let line = format!("topic=t partition=0 broker={lost}");
        _ = cluster
            .any()
            .client()
            .call(ELECT_LEADER, request_line(&line));
        cluster.leader(lane) == lost
    });
    append(&cluster, lost, 5);
    for node in 1..=3 {
        let mut client = cluster.node(node).client();
        let line = request_line("topic=t key=a");
        let envelope = wait_for("a read", || client.call(READ_STREAM, line.clone()).ok());
        assert!(String::from_utf8_lossy(&envelope).contains(r#""payload":"s""#));
        assert_eq!(versions(&client.receive_records()), [3, 4, 5]);
        let found = cluster.node(node).cli(&["find", "t", "--key", "a"], b"");
        assert_eq!(found.success().lines().count(), 5);
    }
}
