//! Scenarios for what only the gRPC SDKs have.

use std::collections::BTreeSet;

use super::driver::Client;
use super::sending::assert_has;
use super::stage::Stage;
use crate::support::{eventually, wait_for};

/// The SDKs for Python and Node.js always check a certificate, so they use no TLS with RocketMQ,
/// which makes up its own.
pub fn tls_keys(stage: Stage) -> String {
    match stage
        .server
        .with_millrace(|it| it.setup().dir().join("ca.pem"))
    {
        Some(authority) => format!("tls=true, trust={}", authority.display()),
        None => String::new(),
    }
}

/// Java's SDK uses TLS in every other scenario, as is its default.
pub fn without_tls(stage: Stage) {
    stage.create(1);
    let (producer, consumer) = (stage.producer("tls=false"), stage.consumer("tls=false"));
    consumer.receive_only(producer.send_each(["plain"]));
}

pub fn simple_consumers(stage: Stage) {
    stage.create(4);
    stage.server.configure_group(stage.topic, 2, false);
    let members = [(); 2].map(|()| stage.consumer("kind=simple, fail=poison"));
    let deliveries = || members.iter().flat_map(Client::messages);
    let producer = stage.producer("");
    let mut bodies = BTreeSet::new();
    eventually("both members to work", || {
        bodies.extend(producer.send_each([bodies.len()]));
        members.iter().all(|it| !it.messages().is_empty())
    });

    let sent = producer.send("body=poison, tag=t");
    let kept = format!("id={}, tag=t", &sent["id"]);
    assert_has(&stage.dead_letters().receive("poison"), &kept);
    let attempts = &members[0].attempts("poison") | &members[1].attempts("poison");
    assert_eq!(attempts, [1, 2, 3].into());

    let others = || Vec::from_iter(deliveries().filter(|it| &it["body"] != "poison"));
    eventually("every message", || others().len() >= bodies.len());
    let mut read = Vec::from_iter(others().iter().map(|it| it["body"].to_owned()));
    read.sort();
    assert_eq!(read, Vec::from_iter(bodies));
    for message in deliveries() {
        assert_has(&message, "corrupted=false");
    }
}

/// Each message group arrives in order, and one that fails holds up its group until it is dead.
fn fifo(stage: Stage, kind: &str) {
    const GROUPS: [&str; 4] = ["a", "b", "c", "d"];
    stage.create_for("FIFO", 2);
    stage.server.configure_group(stage.topic, 2, true);
    let members = [(); 2].map(|()| stage.consumer(&format!("kind={kind}, fail=a1")));
    let producer = stage.producer("");
    for step in 0..4 {
        for group in GROUPS {
            producer.send(&format!("body={group}{step}, order={group}"));
        }
    }
    // Node.js cannot read the list of delays that RocketMQ sends it, and so tries only once.
    let is_node_push = stage.rig.library.name == "rocketmq-grpc-node" && kind == "push";
    let retried = match is_node_push && !stage.is_millrace() {
        true => "0123",
        false => "011123",
    };
    for group in GROUPS {
        let steps = wait_for("a group's last message", || {
            let mut read = Vec::from_iter(members.iter().flat_map(Client::messages));
            read.retain(|it| &it["order"] == group);
            read.sort_by_key(|it| it.number);
            let steps = String::from_iter(read.iter().map(|it| &it["body"][1..]));
            steps.contains('3').then_some(steps)
        });
        let expected = if group == "a" { retried } else { "0123" };
        assert_eq!(steps, expected, "{group}");
    }
    stage.dead_letters().receive_only(["a1"]);
}

pub fn fifo_push(stage: Stage) {
    fifo(stage, "push");
}

pub fn fifo_simple(stage: Stage) {
    fifo(stage, "simple");
}
