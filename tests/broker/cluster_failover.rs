//! What clients keep, and are told, when nodes stop, die or stall.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use rustix::process::Signal;

use crate::support::cluster::by_lane;
use crate::support::command::*;
use crate::support::{Batch, Client, Cluster, eventually, wait_for};

fn record(number: u64) -> Batch {
    Batch::of("t", 0, [number.to_string()]).idempotent("p", 0, number + 1)
}

fn numbers(count: u64) -> Vec<String> {
    (0..count).map(|number| number.to_string()).collect()
}

/// Three nodes, and the lane of the one partition of `t`, which holds record 0.
fn start(settings: &str) -> (Cluster, u32) {
    let cluster = Cluster::start(3);
    cluster.create("t", 1, settings);
    let lane = cluster.lane_of(&record(0));
    (cluster, lane)
}

#[test]
fn a_stopping_node_hands_over_what_it_leads_before_anything_else() {
    let (mut cluster, lane) = start("");
    cluster.wait_balanced();
    (0..3).for_each(|lane| cluster.wait_in_sync(lane, 3));
    let mut leader = cluster.take(cluster.leader(lane));
    leader.signal(Signal::TERM);
    let exit = leader.exit();
    exit.success();
    let report = exit.report();
    assert_eq!(report["complete"], true);
    assert_eq!(report["components"][0]["component"], "replication");
    let (_, stopping) = exit.stderr.split_once("shutting down").unwrap();
    assert!(stopping.contains("handing leadership over"), "{stopping}");
    assert_eq!(cluster.publish(&record(1)), 1);
}

#[test]
fn a_batch_whose_acknowledgement_died_with_its_leader_is_stored_once() {
    let (mut cluster, lane) = start("");
    let leader = cluster.leader(lane);
    let mut client = cluster.node(leader).client();
    eventually("the batch to be stored, with its reply unread", || {
        client.send_batch(&record(1));
        cluster.texts("t", 0).len() == 2
    });
    cluster.kill(leader);
    assert_eq!(cluster.publish(&record(1)), 1);
    assert_eq!(cluster.publish(&record(2)), 2);
    assert_eq!(cluster.texts("t", 0), numbers(3));
}

#[test]
fn every_acknowledged_offset_outlasts_the_death_of_all_nodes_under_load() {
    let (mut cluster, _) = start("");
    let addresses: Vec<_> = (1..=3).map(|id| cluster.node(id).address()).collect();
    let (acknowledged, is_over) = (AtomicU64::new(0), AtomicBool::new(false));
    let produce = |address| {
        let mut client = Client::try_connect(address, crate::support::frame::Codec::None).ok()?;
        while !is_over.load(Relaxed) {
            let number = acknowledged.load(Relaxed) + 1;
            client.try_send(PUBLISH, record(number).encode()).ok()?;
            let reply = client.try_receive().ok()?.outcome().ok()?;
            let reply: serde_json::Value = serde_json::from_slice(&reply).unwrap();
            assert_eq!(reply["last_offset"], number);
            acknowledged.store(number, Relaxed);
        }
        Some(())
    };
    std::thread::scope(|scope| {
        let _over = RaiseOnDrop(&is_over);
        scope.spawn(|| {
            for address in addresses
                .iter()
                .cycle()
                .take_while(|_| !is_over.load(Relaxed))
            {
                produce(*address);
                std::thread::sleep(std::time::Duration::from_millis(20));
            }
        });
        for round in 0..3 {
            let before = acknowledged.load(Relaxed);
            eventually("progress", || acknowledged.load(Relaxed) > before + 20);
            (1..=3).for_each(|id| cluster.node(id).signal(Signal::STOP));
            cluster.ids().into_iter().for_each(|id| cluster.kill(id));
            (1..=3).for_each(|id| cluster.boot((id + round) % 3 + 1));
        }
    });
    let last = acknowledged.into_inner() + 1;
    assert_eq!(cluster.publish(&record(last)), last);
    assert_eq!(cluster.texts("t", 0), numbers(last + 1));
}

struct RaiseOnDrop<'a>(&'a AtomicBool);

impl Drop for RaiseOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

#[test]
fn a_leader_with_stalled_followers_acknowledges_nothing_and_shows_readers_nothing() {
    let (cluster, lane) = start("");
    let leader = cluster.leader(lane);
    let followers = || {
        (1..=3)
            .filter(|id| *id != leader)
            .map(|id| cluster.node(id))
    };
    let mut client = cluster.node(leader).client();
    followers().for_each(|node| node.signal(Signal::STOP));
    let error = client.try_publish(&record(1)).unwrap_err();
    let read = cluster.try_values(leader, "t", 0, 0);
    assert!(read.is_none_or(|values| values.len() == 1));
    followers().for_each(|node| node.signal(Signal::CONT));

    cluster.wait_writable();
    let is_stored = cluster.texts("t", 0).len() == 2;
    assert!(
        !is_stored || error.fields["outcome"] == "unknown",
        "{error:?}"
    );
    assert_eq!(cluster.publish(&record(1)), 1);
    assert_eq!(cluster.texts("t", 0), numbers(2));
}

#[test]
fn a_stalled_leader_is_replaced_and_follows_when_it_wakes() {
    let (mut cluster, lane) = start("");
    let id = cluster.leader(lane);
    let stalled = cluster.take(id);
    let term =
        |node: &crate::support::Broker| by_lane(&node.metrics(), "millrace_lane_term")[&lane];
    let (mut client, old_term) = (stalled.client(), term(&stalled));
    stalled.signal(Signal::STOP);
    client.send_batch(&Batch::of("t", 0, ["late"]));
    assert_eq!(cluster.publish(&record(1)), 1);
    stalled.signal(Signal::CONT);
    cluster.adopt(id, stalled);

    let late = client.receive().outcome();
    eventually("it to learn of the new term", || {
        term(cluster.node(id)) > old_term
    });
    let texts = cluster.texts("t", 0);
    assert_eq!(texts[..2], numbers(2));
    assert!(late.is_err() || texts[2..] == ["late"], "{texts:?}");
}

#[test]
fn a_committed_offset_is_never_reported_lower_through_failovers() {
    let patient = |_, setup: crate::support::Setup| setup.set("broker.group_session_timeout", "1h");
    let mut cluster = Cluster::start_with(3, patient);
    cluster.create("t", 1, "");
    cluster.publish(&Batch::of("t", 0, numbers(10)).idempotent("p", 0, 1));
    let field = |reply: &str, name: &str| {
        let mut words = reply.split(' ');
        words
            .find_map(|word| word.strip_prefix(name))
            .unwrap()
            .to_owned()
    };
    let joined = cluster.ask(JOIN_GROUP, "topic=t group=g member=m");
    let member = format!("topic=t group=g member={}", field(&joined, "member="));
    let member = format!("{member} generation={}", field(&joined, "generation="));
    // One of the three coordinates the group when it is killed.
    for id in 1..=3 {
        cluster.ask(BATCH_COMMIT, &format!("{member} offsets=P0:{id}"));
        cluster.kill(id);
        let fetched = cluster.ask(FETCH_OFFSET, "topic=t partition=0 group=g");
        assert_eq!(field(&fetched, "offset="), id.to_string());
        cluster.boot(id);
        cluster.wait_writable();
    }
}

#[test]
fn too_few_replicas_in_sync_refuse_writes_to_the_topics_that_ask_for_more() {
    let (mut cluster, lane) = start("min_in_sync_replicas=3");
    cluster.create("lenient", 1, "");
    let follower = cluster.leader(lane) % 3 + 1;
    cluster.kill(follower);
    cluster.wait_in_sync(lane, 2);
    wait_for("the refusal", || {
        let error = cluster.any().client().try_publish(&record(1)).unwrap_err();
        (error.code == "insufficient_in_sync_replicas").then_some(())
    });
    cluster.publish(&Batch::of("lenient", 0, ["taken"]));
    assert_eq!(cluster.texts("t", 0), numbers(1));

    cluster.boot(follower);
    assert_eq!(cluster.publish(&record(1)), 1);
}
