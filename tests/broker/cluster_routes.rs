//! Wire v2 in a cluster: where each node sends a client, and the commands that move lanes.
//!
//! A busy machine may hold an election at any time, so a route is polled until it is as expected.

use serde_json::{Value, json};

use crate::support::command::*;
use crate::support::payload::{class, request_line};
use crate::support::{Batch, Cluster, WireError, eventually, wait_for};

fn call(cluster: &Cluster, id: u32, command: u16, line: &str) -> Result<String, WireError> {
    let reply = cluster
        .node(id)
        .client()
        .call(command, request_line(line))?;
    Ok(String::from_utf8_lossy(&reply).into())
}

fn field<'a>(reply: &'a str, name: &str) -> &'a str {
    let mut pairs = reply.split(' ').filter_map(|word| word.split_once('='));
    pairs.find(|(key, _)| *key == name).expect(reply).1
}

/// The first answer that does not ask for another try.
fn final_answer(cluster: &Cluster, command: u16, line: &str) -> Result<String, WireError> {
    wait_for(line, || {
        let answer = call(cluster, cluster.ids()[0], command, line);
        Some(answer).filter(|it| !it.as_ref().is_err_and(|error| error.is_retryable))
    })
}

/// Waits until all nodes name one leader for each partition of `t`, which alone serves reads.
fn agreed_leaders(cluster: &Cluster) -> Vec<u32> {
    wait_for("the nodes to agree on the leaders", || {
        let metadata = call(cluster, cluster.ids()[0], METADATA, "topic=t").ok()?;
        let (named, mut leaders) = (field(&metadata, "leaders"), Vec::new());
        for (partition, address) in named.split(',').enumerate() {
            let leader = cluster.at("wire", address)?;
            let read = format!("topic=t partition={partition} offset=0 member=m");
            for id in cluster.ids() {
                let own = call(cluster, id, METADATA, "topic=t").ok()?;
                let is_right = match call(cluster, id, CONSUME, &read) {
                    Ok(_) => id == leader,
                    Err(error) => {
                        (&*error.code, error.class) == ("NOT_LEADER", class::ROUTING)
                            && error.fields["leader"] == address
                    }
                };
                (is_right && field(&own, "leaders") == named).then_some(())?;
            }
            leaders.push(leader);
        }
        Some(leaders)
    })
}

/// As [`agreed_leaders`], for the coordinator of `g`.
fn agreed_coordinator(cluster: &Cluster) -> u32 {
    wait_for("the nodes to agree on the coordinator", || {
        let found = call(cluster, cluster.ids()[0], FIND_COORDINATOR, "group=g").ok()?;
        let (host, port) = (field(&found, "host"), field(&found, "port"));
        let coordinator = cluster.at("wire", &format!("{host}:{port}"))?;
        assert_eq!(field(&found, "coordinator_id"), coordinator.to_string());
        let is_right = |id| match call(cluster, id, FETCH_OFFSET, "topic=t partition=0 group=g") {
            Ok(_) => id == coordinator,
            Err(error) => {
                (&*error.code, error.class) == ("NOT_COORDINATOR", class::ROUTING)
                    && (&*error.fields["host"], &*error.fields["port"]) == (host, port)
            }
        };
        cluster
            .ids()
            .into_iter()
            .all(is_right)
            .then_some(coordinator)
    })
}

#[test]
fn every_node_forwards_writes_and_redirects_reads_before_and_after_a_failover() {
    let mut cluster = Cluster::start_with(3, |_, setup| setup.set("logging.level", "debug"));
    cluster.create("u", 3, "");
    cluster.create("t", 3, "");
    eventually("each node to lead a partition", || {
        let leaders = agreed_leaders(&cluster);
        (1..=3).all(|id| leaders.contains(&id))
    });
    let mut written = 0;
    let mut write_through_each = |cluster: &Cluster| {
        for id in cluster.ids() {
            for partition in 0..3 {
                let batch = Batch::of("t", partition, [written.to_string()]);
                let batch = batch.idempotent("p", 0, written + 1);
                let reply = wait_for("an acknowledgement", || {
                    cluster.node(id).client().try_publish(&batch).ok()
                });
                assert_eq!(reply["last_offset"], written);
            }
            written += 1;
        }
    };
    write_through_each(&cluster);
    eventually("a leader to log who sent a forwarded write", || {
        let mut client = cluster.node(1).client();
        let caller = format!("Some({})", client.stream.local_addr().unwrap());
        (0..3).for_each(|partition| drop(client.try_publish(&Batch::of("u", partition, ["x"]))));
        (2..=3).any(|id| cluster.node(id).logs().contains(&caller))
    });
    assert!(cluster.node(1).metric("millrace_forwarded_appends_total") > 0.0);

    cluster.kill(1);
    assert!(!agreed_leaders(&cluster).contains(&1));
    write_through_each(&cluster);
    for partition in 0..3 {
        assert_eq!(cluster.texts("t", partition), ["0", "1", "2", "3", "4"]);
    }
}

#[test]
fn a_group_is_sent_to_its_coordinator_and_keeps_its_member_when_that_dies() {
    let mut cluster = Cluster::start_with(3, |_, it| it.set("broker.group_session_timeout", "1h"));
    cluster.create("t", 1, "");
    let joined = cluster.ask(JOIN_GROUP, "topic=t group=g member=m");
    let (member, generation) = (field(&joined, "member"), field(&joined, "generation"));
    let first = agreed_coordinator(&cluster);
    cluster.kill(first);
    assert_ne!(agreed_coordinator(&cluster), first);
    let beat = format!("topic=t group=g member={member} generation={generation}");
    cluster.ask(HEARTBEAT, &beat);
    for id in cluster.ids() {
        let listed = wait_for("the list", || call(&cluster, id, LIST_GROUPS, "").ok());
        assert_eq!(field(&listed, "groups"), "g");
    }
    let blocked = final_answer(&cluster, DELETE, "topic=t").unwrap_err();
    assert_eq!(blocked.code, "topic_delete_blocked");
}

#[test]
fn any_node_changes_topics_and_describes_the_cluster_and_none_takes_internal_commands() {
    let mut cluster = Cluster::start(3);
    for id in 1..=3 {
        let line = format!("topic=t{id} partitions=2");
        eventually(&line, || call(&cluster, id, CREATE, &line).is_ok());
        const RAFT_APPLY: u16 = 43;
        let refused = call(&cluster, id, RAFT_APPLY, "").unwrap_err();
        assert_eq!(refused.class, class::AUTHORIZATION, "{refused:?}");
    }
    let line = r#"topic=big settings={"replication_factor":"4"}"#;
    let refused = final_answer(&cluster, CREATE_TOPIC, line).unwrap_err();
    refused.assert_is(
        class::VALIDATION,
        "invalid_topic_setting setting=replication_factor",
    );
    cluster.publish(&Batch::of("t1", 0, ["a", "b"]).idempotent("p", 0, 1));
    let counts = |status: &Value| {
        let keys = ["partition_count", "under_replicated_partitions"];
        keys.map(|key| status[key].as_u64().unwrap())
    };
    let first = wait_for("the partitions", || {
        let status = cluster.wait_settled();
        let first = &status["partitions"][0];
        (counts(&status) == [6, 0] && first["committed_hwm"] == 2).then(|| first.clone())
    });
    assert_eq!(
        (&first["key"], &first["isr"]),
        (&json!("t1-0"), &first["replicas"])
    );

    let gone = cluster.node(3).address().to_string();
    cluster.kill(3);
    assert_eq!(counts(&cluster.wait_settled()), [6, 6]);
    let listed = cluster.ask(LIST_CLUSTER, "");
    let brokers: Value = serde_json::from_str(field(&listed, "brokers")).unwrap();
    let third = ["id", "client_addr", "status"].map(|key| brokers[2][key].as_str().unwrap());
    assert_eq!(third, ["3", &gone, "inactive"]);
}

#[test]
fn elections_and_reassignments_move_a_partitions_lane_or_are_refused_with_a_reason() {
    let mut cluster = Cluster::start(4);
    cluster.create("t", 1, "");
    cluster.publish(&Batch::of("t", 0, ["kept"]).idempotent("p", 0, 1));
    let replicas = |status: &Value| -> Vec<u32> {
        let names = status["partitions"][0]["replicas"]
            .as_array()
            .unwrap()
            .iter();
        Vec::from_iter(names.map(|name| name.as_str().unwrap().parse().unwrap()))
    };
    let before = cluster.wait_settled();
    let (lane, held) = (&before["partitions"][0]["lane"], replicas(&before));
    let outsider = 10 - held.iter().sum::<u32>();
    let elect = |node| format!("topic=t partition=0 broker={node}");
    let reassign = |nodes: &str| format!("topic=t partition=0 replicas={nodes}");

    for (command, line, code) in [
        (ELECT_LEADER, elect(outsider), "leader_election_rejected"),
        (ELECT_LEADER, elect(9), "leader_election_rejected"),
        (
            REASSIGN_PARTITION,
            reassign("1,2"),
            "replica_reassignment_rejected",
        ),
        (
            REASSIGN_PARTITION,
            reassign("1,2,2"),
            "replica_reassignment_rejected",
        ),
        (
            REASSIGN_PARTITION,
            reassign("1,2,9"),
            "replica_reassignment_rejected",
        ),
    ] {
        let refused = final_answer(&cluster, command, &line).unwrap_err();
        refused.assert_is(class::CONFLICT, code);
        assert!(refused.fields.contains_key("reason"));
    }
    let malformed = final_answer(&cluster, REASSIGN_PARTITION, &reassign("a,b,c"));
    assert_eq!(malformed.unwrap_err().class, class::VALIDATION);
    assert_eq!(replicas(&cluster.wait_settled()), held);

    let elected = cluster.ask(ELECT_LEADER, &elect(held[1]));
    let said = ["scope", "lane", "leader"].map(|name| field(&elected, name));
    assert_eq!(said, ["lane", &lane.to_string(), &held[1].to_string()]);
    eventually("it to lead", || agreed_leaders(&cluster) == [held[1]]);

    let wanted = [outsider, held[0], held[2]];
    let names = wanted.map(|node| node.to_string()).join(",");
    let moved = cluster.ask(REASSIGN_PARTITION, &reassign(&names));
    assert_eq!(field(&moved, "scope"), "lane");
    eventually("the move", || replicas(&cluster.wait_settled()) == wanted);
    cluster.node(held[1]).wait_for_log("files are removed");
    cluster.kill(held[1]);
    eventually("the new copy to serve", || {
        cluster.try_values(outsider, "t", 0, 0) == Some(vec![b"kept".to_vec()])
    });
}
