//! Held records through the loss of a leader.

use std::collections::BTreeSet;

use millrace_client::{HalfConfig, Record};
use millrace_model::batch::BatchBuilder;
use millrace_wire::v2::{Command, RequestWriter};

use super::*;
use crate::support::{Batch, Cluster, eventually};

#[test]
fn timers_recalls_and_half_messages_hold_through_failovers() {
    let mut cluster = Cluster::start(3);
    cluster.create("t", 1, "");
    let lane = cluster.lane_of(&Batch::of("t", 0, ["first"]).idempotent("p", 0, 1));
    let client = connect(
        cluster
            .ids()
            .into_iter()
            .map(|id| cluster.node(id).address()),
    );
    let far = schedule(&client, (0..3).map(|n| (format!("far{n}"), YEAR)));
    let mut config = HalfConfig::new("g");
    config.first_check = Duration::ZERO;
    let mut expected = BTreeSet::from(["first".to_owned()]);
    for (round, far) in far[..2].iter().enumerate() {
        let name = format!("half{round}");
        let half = client
            .prepare_half("t", Record::new(&name), &config)
            .unwrap();
        let timer = |n: u64| (format!("{round}-{n}"), Duration::from_millis(n * 3));
        let (timers, before) = (Vec::from_iter((0..500).map(timer)), stored_count(&client));
        let handles = schedule(&client, timers.clone());
        expected.extend(timers.iter().map(|(value, _)| value.clone()).chain([name]));
        // Through a node that has to pass the request on.
        let leader = cluster.leader(lane);
        let follower = connect([cluster.node(leader % 3 + 1).address()]);
        if follower.recall(&handles[499]).unwrap() {
            expected.remove(&timers[499].0);
        }
        eventually("some to fire", || stored_count(&client) > before);
        cluster.kill(leader);

        assert!(client.recall(far).unwrap());
        assert_eq!(client.poll_checks("g", PATIENCE).unwrap()[0].handle, half);
        client.commit_half(&half).unwrap();
        cluster.boot(leader);
        cluster.wait_in_sync(lane, 3);
    }
    for id in cluster.ids() {
        eventually("one timer to be left", || {
            cluster.node(id).metric("millrace_timers_pending") == 1.0
        });
    }
    assert_eq!(stored(&client), Vec::from_iter(expected));
}

#[test]
fn a_half_message_is_neither_prepared_nor_committed_with_too_few_replicas_in_sync() {
    let mut cluster = Cluster::start(3);
    cluster.create("t", 1, "min_in_sync_replicas=3");
    let lane = cluster.lane_of(&Batch::of("t", 0, ["first"]).idempotent("p", 0, 1));
    let leader = cluster.leader(lane);
    let client = connect([cluster.node(leader).address()]);
    let prepare = |value| client.prepare_half("t", Record::new(value), &HalfConfig::new("g"));
    let [kept, dropped] = ["kept", "dropped"].map(|value| prepare(value).unwrap());
    let follower = leader % 3 + 1;
    cluster.kill(follower);
    cluster.wait_in_sync(lane, 2);

    let (mut batch, mut prepare, mut commit) = (BatchBuilder::new(), Vec::new(), Vec::new());
    batch.push(1, None, Some(b"refused"), &[]);
    RequestWriter::new(&mut prepare)
        .field("topic", "t")
        .field("partition", 0)
        .field("id", 1)
        .field("group", "g")
        .bytes("batch", &batch.finish());
    RequestWriter::new(&mut commit)
        .field("handle", &kept)
        .field("decision", "commit");
    for (command, payload) in [
        (Command::PREPARE_HALF, prepare),
        (Command::SETTLE_HALF, commit),
    ] {
        eventually("the refusal", || {
            let reply = cluster
                .node(leader)
                .client()
                .call(command.0, payload.clone());
            reply.unwrap_err().code == "insufficient_in_sync_replicas"
        });
    }
    client.roll_back_half(&dropped).unwrap();

    cluster.boot(follower);
    cluster.wait_in_sync(lane, 3);
    assert_eq!(client.commit_half(&kept).unwrap(), 1);
}
