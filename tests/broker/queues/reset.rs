//! `millrace group reset` on a queue group.

use millrace_client::Start;

use super::*;
use crate::support::{Cluster, assert_mentions};

fn reset(broker: &Broker, options: &str) -> serde_json::Value {
    let line = format!("group reset g --json {options}");
    serde_json::from_str(&broker.cli(&Vec::from_iter(line.split(' ')), b"").success()).unwrap()
}

#[test]
fn a_reset_moves_the_queue_voids_its_receipts_and_makes_no_consumer_group() {
    let (broker, client) = start(2);
    send_numbers(&client, 0..6, 2);
    let old = receipts(&gather(&client, 6, LONG));
    client.ack(&old[..4]).unwrap();

    let group = reset(&broker, "--topic t --to earliest");
    assert_eq!(group["queues"][0]["counts"]["ready"], 6);
    assert_eq!(group["partitions"], serde_json::json!([]));
    let broker = broker.kill().start();
    let client = connect(&broker);
    assert_refused(client.ack(&old[..1]), "stale_receipt");
    let again = gather(&client, 6, LONG);
    assert_eq!(numbers(&again), [0, 1, 2, 3, 4, 5]);
    assert!(again.iter().all(|message| message.attempt == 1));
    let broker = broker.stop().start();
    let client = connect(&broker);
    assert_refused(client.ack(&old[5..]), "stale_receipt");
    (0..2).for_each(|_| client.ack(&receipts(&again)).unwrap());

    reset(&broker, "--topic t --partition 1 --to 1");
    assert_eq!(numbers(&gather(&client, 2, LONG)), [3, 5]);
    send_numbers(&client, 6..9, 2);
    reset(&broker, "--to latest");
    let counts = counts(&client);
    assert_eq!((counts.ready, counts.leased, counts.skipped), (0, 0, 5));
    send_numbers(&client, 9..10, 2);
    assert_eq!(numbers(&pop(&client, 10)), [9]);
}

#[test]
fn a_reset_wakes_a_waiting_worker_and_moves_a_consumer_group_of_the_same_name() {
    let (broker, client) = start(1);
    send_numbers(&client, 0..2, 1);
    broker.cli(&["consume", "t", "--group", "g"], b"").success();
    client.ack(&receipts(&gather(&client, 2, LONG))).unwrap();
    std::thread::scope(|scope| {
        let worker = scope.spawn(|| gather(&connect(&broker), 1, LONG));
        await_waiters(&broker, 1);
        assert_eq!(reset(&broker, "--to 1")["partitions"][0]["committed"], 1);
        assert_eq!(numbers(&worker.join().unwrap()), [1]);
    });
}

#[test]
fn a_cluster_resets_a_queue_on_every_lane_once_all_its_nodes_can() {
    let mut cluster = Cluster::start_with(3, |id, setup| match id {
        3 => setup.set("cluster.max_protocol", 2),
        _ => setup,
    });
    cluster.create("t", 6, "");
    let client = connect(cluster.node(1));
    send_numbers(&client, 0..6, 6);
    gather(&client, 6, LONG);
    let refused = client.reset_group("g", "t", None, Start::Earliest);
    assert_mentions(&refused.unwrap_err().to_string(), &["needs protocol 3"]);
    cluster.stop(3);
    cluster.configure(3, cluster.setup(3).clone().unset("cluster.max_protocol"));
    cluster.boot(3);
    eventually("the reset", || {
        client.reset_group("g", "t", None, Start::Earliest).is_ok()
    });
    assert_eq!(numbers(&gather(&client, 6, LONG)), [0, 1, 2, 3, 4, 5]);
}
