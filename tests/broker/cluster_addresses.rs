//! Nodes are known by their ids, and find each other at new addresses.

use crate::cluster_forming::{assert_rounds, write_rounds};
use crate::support::cluster::{INTERNAL_PORT, internal_address};
use crate::support::{Cluster, Setup};

/// Stops every node, and starts it on its host of `hosts`, with `find` saying where the others are.
fn relocate(cluster: &mut Cluster, hosts: &[String], find: impl Fn(Setup, &[String]) -> Setup) {
    let addresses = Vec::from_iter(hosts.iter().map(|host| format!("{host}:{INTERNAL_PORT}")));
    cluster.ids().into_iter().for_each(|id| cluster.kill(id));
    for (id, host) in (1..).zip(hosts) {
        let setup = cluster.setup(id).clone().on_host(host);
        let listen = internal_address(&setup);
        let setup = setup.set("cluster.listen", listen).unset("cluster.peers");
        cluster.configure(id, find(setup, &addresses));
        cluster.boot(id);
    }
    cluster.wait_writable();
    let status = cluster.wait_settled();
    let shown = status["brokers"].as_array().unwrap().iter();
    assert!(shown.map(|node| &node["addr"]).eq(&addresses), "{status}");
}

fn as_peers(setup: Setup, addresses: &[String]) -> Setup {
    let peers = (1..).zip(addresses).map(|(id, at)| format!("{id}@{at}"));
    setup.set("cluster.peers", Vec::from_iter(peers))
}

fn new_hosts(count: usize) -> Vec<String> {
    Vec::from_iter((0..count).map(|_| Setup::new().host()))
}

#[test]
fn nodes_that_all_move_or_swap_addresses_or_move_in_part_find_each_other_by_peers() {
    let mut cluster = Cluster::start(3);
    cluster.create("t", 3, "");
    let mut hosts = new_hosts(3);
    for round in 0..3 {
        write_rounds(&cluster, 3, round..round + 1);
        match round {
            0 => {}
            1 => hosts.rotate_left(1),
            _ => hosts[1..].clone_from_slice(&new_hosts(2)),
        }
        relocate(&mut cluster, &hosts, as_peers);
    }
    assert_rounds(&cluster, 3, 3);
}

#[test]
fn nodes_that_all_move_find_each_other_through_one_address_to_join() {
    let mut cluster = Cluster::start(4);
    cluster.wait_settled();
    // The node that they join through misses a change, so it cannot lead the catalog.
    cluster.stop(4);
    cluster.create("t", 4, "");
    write_rounds(&cluster, 4, 0..1);
    relocate(&mut cluster, &new_hosts(4), |setup, addresses| {
        setup.set("cluster.join", &addresses[3..])
    });
    write_rounds(&cluster, 4, 1..2);
    assert_rounds(&cluster, 4, 2);
}
