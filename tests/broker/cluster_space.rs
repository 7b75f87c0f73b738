//! A cluster in which one node has less room than the others.

use serde_json::json;

use crate::support::command::DELETE;
use crate::support::{Batch, Cluster, Setup, assert_mentions, eventually, noise, wait_for};

const LIMIT_MIB: u64 = 64;
const SMALL: u32 = 3;
const PARTITIONS: i32 = 3;
const VALUE_BYTES: usize = 512 << 10;

fn start(catch_up_size: &str) -> Cluster {
    let cluster = Cluster::start_with(3, |id, setup| {
        let setup = setup
            .set("store.max_flush_size", "256KiB")
            .set("cluster.catch_up_size", catch_up_size);
        match id {
            SMALL => limited(setup, LIMIT_MIB),
            _ => setup,
        }
    });
    cluster.create("t", PARTITIONS, "");
    cluster.wait_settled();
    cluster
}

fn limited(setup: Setup, mib: u64) -> Setup {
    setup.set("store.max_size", format!("{mib}MiB"))
}

#[track_caller]
fn assert_within_limit(cluster: &Cluster) {
    let mib = cluster.setup(SMALL).data_bytes() >> 20;
    assert!(mib <= LIMIT_MIB, "it has {mib} MiB");
}

/// Writes half as much again as the small node can hold. No write may be refused for lack of space.
fn outgrow(cluster: &Cluster) {
    let value = noise(1, VALUE_BYTES);
    for partition in (0..PARTITIONS).cycle().take(3 * LIMIT_MIB as usize) {
        let batch = Batch::of("t", partition, [value.clone()]);
        wait_for("an acknowledgement", || {
            let sent = cluster.node(1).client().try_publish(&batch);
            sent.inspect_err(|error| assert_ne!(error.code, "storage_full"))
                .ok()
        });
        assert_within_limit(cluster);
    }
}

fn wait_until_named(cluster: &Cluster) {
    eventually("the status to name the full node", || {
        assert_within_limit(cluster);
        let status = cluster.status(1);
        let nodes = status["brokers"].as_array().unwrap().iter();
        nodes
            .map(|node| &node["full"])
            .eq(&[json!(false), json!(false), json!(true)])
    });
    eventually("its metric to say so", || {
        cluster.node(SMALL).metric("millrace_store_full") == 1.0
    });
    assert_eq!(cluster.node(1).metric("millrace_store_full"), 0.0);
    cluster.node(1).wait_for_log("node is out of space");
    eventually("writes to go on", || {
        cluster.node(1).probe("/writable").0 == 200
    });
}

#[test]
fn a_node_that_fills_up_gives_up_its_lead_holds_nobody_up_and_catches_up_after_a_delete() {
    let cluster = start("1GiB");
    outgrow(&cluster);
    wait_until_named(&cluster);
    let status = cluster.node(1).cli(&["cluster", "status"], b"");
    assert_mentions(
        &String::from_utf8_lossy(&status.stdout),
        &["node 3 is out of space"],
    );

    cluster.ask(DELETE, "topic=t");
    eventually("the node to have room", || {
        assert_within_limit(&cluster);
        cluster.node(SMALL).metric("millrace_store_full") == 0.0
    });
    cluster.wait_settled();
    cluster.wait_balanced();
}

fn comes_back_to_more_than_it_can_hold(catch_up_size: &str, is_wiped: bool) {
    let mut cluster = start(catch_up_size);
    cluster.stop(SMALL);
    outgrow(&cluster);
    if is_wiped {
        cluster.wipe(SMALL);
    }
    cluster.boot(SMALL);
    wait_until_named(&cluster);
    for partition in 0..PARTITIONS {
        cluster.publish(&Batch::of("t", partition, ["more"]));
    }
    cluster.restart(SMALL);
    wait_until_named(&cluster);
    cluster.stop(SMALL);
    assert_within_limit(&cluster);

    cluster.configure(SMALL, limited(cluster.setup(SMALL).clone(), 4 * LIMIT_MIB));
    cluster.boot(SMALL);
    cluster.wait_settled();
    assert!(cluster.setup(SMALL).data_bytes() >> 20 > LIMIT_MIB);
}

#[test]
fn catching_up_by_entries_stops_at_the_limit_and_goes_on_under_a_higher_one() {
    comes_back_to_more_than_it_can_hold("1GiB", false);
}

#[test]
fn catching_up_by_whole_copies_stops_at_the_limit_and_goes_on_under_a_higher_one() {
    comes_back_to_more_than_it_can_hold("1MiB", true);
}
