//! Queues across three nodes, and through the death of one.

use super::*;
use crate::support::{Batch, Cluster};

#[test]
fn any_node_serves_a_queue_and_a_failover_keeps_leases_acks_and_waiters() {
    let mut cluster = Cluster::start(3);
    cluster.create("t", 1, "");
    let lane = cluster.lane_of(&Batch::of("t", 0, ["0"]));
    cluster.wait_balanced();
    let leader = cluster.leader(lane);
    let [near, far] = [1, 2].map(|step| (leader + step - 1) % 3 + 1);
    let (client, other) = (connect(cluster.node(near)), connect(cluster.node(far)));
    configure(&client, |group| group.attempts = Some(2));
    send_numbers(&client, 1..4, 1);
    let held = gather(&client, 4, LONG);
    other.ack(&[held[0].receipt]).unwrap();

    let retried = std::thread::scope(|scope| {
        let waiter = scope.spawn(|| gather(&other, 1, LONG));
        await_waiters(cluster.node(far), 1);
        cluster.kill(leader);
        client.nack(&[held[1].receipt]).unwrap();
        waiter.join().unwrap()
    });
    assert_eq!((value(&retried[0]), retried[0].attempt), ("1", 2));
    assert_eq!(pop(&client, 9), []);
    client.ack(&[held[0].receipt, held[2].receipt]).unwrap();
    assert_refused(other.ack(&[held[1].receipt]), "stale_receipt");

    other.extend(retried[0].receipt, BRIEF).unwrap();
    eventually("the dead letter", || counts(&client).dead == 1);
    assert_eq!(cluster.texts("t.g.dlq", 0), ["1"]);
    assert_eq!(other.redrive("g", None).unwrap(), 1);
    assert_eq!(values(&gather(&client, 1, LONG)), ["1"]);
    assert_eq!((counts(&other).acked, counts(&other).leased), (2, 2));
    other.delete_group("g").unwrap();
    assert_eq!(client.list_groups().unwrap(), [""; 0]);
}

#[test]
fn one_pop_gathers_from_the_lanes_of_every_node() {
    let cluster = Cluster::start(3);
    cluster.create("t", 6, "");
    cluster.wait_balanced();
    let clients = [1, 2, 3].map(|id| connect(cluster.node(id)));
    send_numbers(&clients[0], 0..60, 6);
    let all = gather(&clients[1], 60, LONG);
    assert_eq!(numbers(&all), Vec::from_iter(0..60));
    clients[2].ack(&receipts(&all)).unwrap();
    assert_eq!(counts(&clients[0]).acked, 60);
}
