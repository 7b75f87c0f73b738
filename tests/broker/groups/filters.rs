//! A group has one filter, so that no member commits past another's records.

use super::*;
use crate::support::{Cluster, Exit, assert_mentions, eventually};

fn run(broker: &Broker, line: &str) -> Exit {
    broker.cli(&Vec::from_iter(line.split(' ')), b"")
}

fn produce(broker: &Broker, tag: &str, value: &str) {
    (broker.cli(&["produce", "t", "--tag", tag], value.as_bytes())).success();
}

#[test]
fn the_first_member_fixes_the_filter_until_an_operator_replaces_it() {
    let (broker, _) = start(1);
    produce(&broker, "a", "a1");
    assert_eq!(
        run(&broker, "consume t --group g --tags a||c").success(),
        "a1\n"
    );
    let mut broker = broker;
    for end in [Broker::kill, Broker::stop] {
        broker = end(broker).start();
        for other in ["consume t --group g --tags b", "consume t --group g"] {
            assert_mentions(
                run(&broker, other).failure(),
                &["filter_conflict", "tags a||c"],
            );
        }
    }
    produce(&broker, "a", "a2");
    assert_eq!(
        run(&broker, "consume t --group g --tags c||a").success(),
        "a2\n"
    );

    assert_mentions(
        &run(&broker, "group filter g --tags b").success(),
        &["tags b"],
    );
    let broker = broker.kill().start();
    assert_mentions(
        run(&broker, "consume t --group g --tags a").failure(),
        &["filter_conflict", "tags b"],
    );
    produce(&broker, "b", "b1");
    assert_eq!(
        run(&broker, "consume t --group g --tags b").success(),
        "b1\n"
    );
    run(&broker, "group filter g").success();
    assert_eq!(run(&broker, "consume t --group g").success(), "");
    run(&broker, "group delete g").success();
    assert_mentions(
        run(&broker, "group filter g").failure(),
        &["group_not_found"],
    );
    assert_eq!(
        run(&broker, "consume t --group g --tags a").success(),
        "a1\na2\n"
    );
}

#[test]
fn a_cluster_stores_a_filter_once_all_its_nodes_can_and_keeps_it_through_a_failover() {
    let mut cluster = Cluster::start_with(3, |id, setup| match id {
        3 => setup.set("cluster.max_protocol", 2),
        _ => setup,
    });
    cluster.create("t", 1, "");
    run(cluster.any(), "consume t --group g").success();
    let set = "group filter g --tags a";
    assert_mentions(run(cluster.any(), set).failure(), &["needs protocol 3"]);
    // An older node could not parse these.
    for command in [
        "pop t --group q --where $a=1",
        "consume t --group h --where a$=1",
    ] {
        assert_mentions(run(cluster.any(), command).failure(), &["needs protocol 3"]);
    }
    cluster.stop(3);
    cluster.configure(3, cluster.setup(3).clone().unset("cluster.max_protocol"));
    cluster.boot(3);
    eventually("the filter", || run(cluster.any(), set).status.success());
    for id in 1..=3 {
        cluster.wait_settled();
        cluster.kill(id);
        let refused = run(cluster.any(), "consume t --group g --tags b");
        assert_mentions(refused.failure(), &["filter_conflict", "tags a"]);
        cluster.boot(id);
    }
}

#[test]
fn members_that_name_their_filter_only_as_they_read_are_held_to_one_too() {
    let (broker, mut client) = start(2);
    let [first, second] = ["m", "n"].map(|name| Member::join(&mut client, "g", name));
    let read =
        |member: &Member, filter: &str| member.says(&format!("partition=0 offset=0 {filter}"));
    // A reader that is no member commits nothing, and fixes nothing.
    let outsider = "topic=t group=g member=x partition=0 offset=0 tags=z";
    client
        .call(CONSUME, payload::request_line(outsider))
        .unwrap();
    client
        .call(CONSUME, payload::request_line(&read(&first, "tags=a")))
        .unwrap();
    for (member, filter) in [
        (&second, "tags=b"),
        (&second, "batch=1"),
        (&first, "where=n>1"),
    ] {
        assert_eq!(
            client.error(CONSUME, &read(member, filter)).code,
            "filter_conflict"
        );
    }
    let refusal = broker
        .client()
        .open_stream(&read(&second, "tags=b"))
        .outcome();
    assert_eq!(refusal.unwrap_err().code, "filter_conflict");
    let join = "topic=t group=g member=o tags=b";
    assert_eq!(client.error(JOIN_GROUP, join).code, "filter_conflict");
    client
        .call(CONSUME, payload::request_line(&read(&second, "tags=a")))
        .unwrap();
    client
        .call(CONSUME, payload::request_line(outsider))
        .unwrap();
    let group = client.json(DESCRIBE_GROUP, "group=g");
    assert_eq!(
        (&group["tags"], &group["generation"]),
        (&"a".into(), &2.into())
    );
    assert_mentions(
        run(&broker, "group filter g --tags b").failure(),
        &["group_in_use"],
    );
}
