//! The Kafka protocol in a cluster: routes, leader epochs, and what survives a failover.

use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopic;
use kafka_protocol::messages::offset_for_leader_epoch_request::{
    OffsetForLeaderPartition, OffsetForLeaderTopic,
};
use kafka_protocol::messages::{
    FindCoordinatorRequest, InitProducerIdRequest, OffsetFetchRequest, OffsetForLeaderEpochRequest,
};

use crate::kafka_groups::member::{Member, NOT_COORDINATOR, assignment, position};
use crate::support::kafka::{self, builder, name, records, text};
use crate::support::{Cluster, eventually, wait_for};

const NOT_LEADER_OR_FOLLOWER: i16 = 6;
const COORDINATOR_LOAD_IN_PROGRESS: i16 = 14;
const OUT_OF_ORDER_SEQUENCE_NUMBER: i16 = 45;
const FENCED_LEADER_EPOCH: i16 = 74;
const UNKNOWN_LEADER_EPOCH: i16 = 75;

fn start() -> Cluster {
    let cluster = Cluster::start(3);
    cluster.create("t", 1, "");
    cluster
}

/// Waits until every node names the same running leader of `t`. Returns it and its epoch.
fn leader(cluster: &Cluster) -> (u32, i32) {
    wait_for("the nodes to agree on a leader", || {
        let mut routes = cluster.ids().into_iter().map(|id| {
            let partition = cluster.node(id).kafka().topic("t").partitions.pop()?;
            Some((*partition.leader_id as u32, partition.leader_epoch))
        });
        let route = routes.next()??;
        (cluster.ids().contains(&route.0) && routes.all(|it| it == Some(route))).then_some(route)
    })
}

fn numbered(producer: i64, sequence: i32) -> Vec<u8> {
    let mut batch = builder(&[sequence.to_string()]);
    batch.set_producer(producer, 0, sequence);
    batch.finish()
}

fn produce(cluster: &Cluster, batch: &[u8]) -> i64 {
    wait_for("an acknowledgement", || {
        let mut client = cluster.node(leader(cluster).0).kafka();
        let result = client.try_produce("t", 0, batch);
        (result.error_code == 0).then_some(result.base_offset)
    })
}

/// The error code, and where `epoch` ends.
fn epoch_end(cluster: &Cluster, id: u32, believed: i32, epoch: i32) -> (i16, i64) {
    let partition = OffsetForLeaderPartition::default()
        .with_current_leader_epoch(believed)
        .with_leader_epoch(epoch);
    let topic = OffsetForLeaderTopic::default()
        .with_topic(name("t"))
        .with_partitions(vec![partition]);
    let request = OffsetForLeaderEpochRequest::default().with_topics(vec![topic]);
    let response = cluster.node(id).kafka().call(4, &request);
    let end = &response.topics[0].partitions[0];
    (end.error_code, end.end_offset)
}

fn coordinator(cluster: &Cluster) -> u32 {
    let request = FindCoordinatorRequest::default().with_key(text("g"));
    wait_for("a coordinator", || {
        let found = cluster.any().kafka().call(3, &request);
        let id = cluster.at("kafka", &format!("{}:{}", found.host, found.port))?;
        assert_eq!(*found.node_id as u32, id);
        Some(id)
    })
}

#[test]
fn metadata_names_the_live_brokers_and_only_the_leader_serves_a_partition() {
    let mut cluster = start();
    for _ in 0..2 {
        eventually("the routes to hold", || {
            let (id, _) = leader(&cluster);
            let other = cluster.ids().into_iter().find(|it| *it != id).unwrap();
            let mut client = cluster.node(other).kafka();
            let mut metadata = client.call(12, &kafka::metadata(&["t"]));
            let listed = metadata.brokers.iter().map(|broker| {
                let at = cluster.at("kafka", &format!("{}:{}", broker.host, broker.port));
                at.filter(|id| *id == *broker.node_id as u32)
            });
            let refusals = [
                client.try_produce("t", 0, &numbered(7, 0)).error_code,
                client.fetch("t", 0, 0).error_code,
                client.list_offset("t", 0, -1).error_code,
                epoch_end(&cluster, other, -1, 0).0,
            ];
            let running = cluster.ids().len();
            listed.eq(cluster.ids().into_iter().map(Some))
                && refusals == [NOT_LEADER_OR_FOLLOWER; 4]
                && metadata.topics[0].partitions.pop().is_some_and(|it| {
                    let nodes = [it.replica_nodes, it.isr_nodes, it.offline_replicas];
                    nodes.map(|nodes| nodes.len()) == [3, running, 3 - running]
                })
        });
        assert_eq!(produce(&cluster, &numbered(7, 0)), 0);
        cluster.kill(leader(&cluster).0);
    }
    // The last node must not have its clients forget the others.
    eventually("all members to be listed", || {
        let metadata = cluster.any().kafka().call(12, &kafka::metadata(&["t"]));
        metadata.brokers.len() == 3
    });
}

#[test]
fn epochs_only_rise_and_end_past_all_that_was_read_while_sequences_outlive_leaders() {
    let mut cluster = start();
    let request = InitProducerIdRequest::default().with_transactional_id(None);
    let producer = wait_for("a producer id", || {
        let response = cluster.any().kafka().call(4, &request);
        (response.error_code == 0).then_some(*response.producer_id)
    });
    for round in 0..3 {
        let batch = numbered(producer, round);
        assert_eq!(produce(&cluster, &batch), i64::from(round));
        let (old, old_epoch) = leader(&cluster);
        // A node that has just started must not name an epoch that it remembers from before.
        match round {
            0 => cluster.kill(old),
            1 => cluster.stop(old),
            _ => {
                (1..=3).for_each(|id| cluster.kill(id));
                (1..=3)
                    .filter(|id| *id != old)
                    .for_each(|id| cluster.boot(id));
            }
        }
        assert_eq!(produce(&cluster, &batch), i64::from(round), "a retry");
        let (_, seen) = leader(&cluster);
        assert!(seen > old_epoch);
        cluster.boot(old);
        eventually("the restarted node to know the leader", || {
            let topic = cluster.node(old).kafka().topic("t");
            let epoch = topic.partitions.first().map_or(-1, |it| it.leader_epoch);
            assert!(epoch == -1 || epoch >= seen, "{epoch} after {seen}");
            epoch != -1
        });
        cluster.wait_settled();
        eventually("the leader to judge epochs", || {
            let (id, epoch) = leader(&cluster);
            let (code, end) = epoch_end(&cluster, id, epoch, old_epoch);
            assert!(code != 0 || end == i64::from(round) + 1, "it ends at {end}");
            let wrong = [old_epoch, epoch + 1].map(|it| epoch_end(&cluster, id, it, old_epoch).0);
            code == 0 && wrong == [FENCED_LEADER_EPOCH, UNKNOWN_LEADER_EPOCH]
        });
    }
    let stored = wait_for("the records", || {
        let mut client = cluster.node(leader(&cluster).0).kafka();
        let gap = client.try_produce("t", 0, &numbered(producer, 5));
        let fetched = client.fetch("t", 0, 0);
        let is_served = (gap.error_code, fetched.error_code) == (OUT_OF_ORDER_SEQUENCE_NUMBER, 0);
        is_served.then(|| records(&fetched))
    });
    assert_eq!(stored.len(), 3);
    assert!(stored.is_sorted_by(|a, b| a.partition_leader_epoch < b.partition_leader_epoch));
}

#[test]
fn a_group_keeps_its_generation_assignment_and_commits_when_its_coordinator_dies() {
    let mut cluster = start();
    let mut member = Member::new(cluster.any(), "g").instance("static");
    let share = assignment("t", &[0]);
    let commit = [position("t", 0, 5, 3, "note")];
    eventually("the member to join and commit", || {
        member.reconnect(cluster.node(coordinator(&cluster)));
        member.join().error_code == 0
            && member.sync(&[(member.id(), share.clone())]).is_ok()
            && member.commit_all(&commit) == [0]
    });
    let fetch = OffsetFetchRequest::default()
        .with_group_id(text("g").into())
        .with_topics(None);
    eventually("another node to redirect", || {
        let other = cluster.node(coordinator(&cluster) % 3 + 1);
        member.reconnect(other);
        let codes = [member.heartbeat(), other.kafka().call(7, &fetch).error_code];
        codes == [NOT_COORDINATOR; 2]
    });

    cluster.kill(coordinator(&cluster));
    let fetched = wait_for("the new coordinator to know the member", || {
        member.reconnect(cluster.node(coordinator(&cluster)));
        let response = member.kafka.call(7, &fetch);
        let is_known = member.heartbeat() == 0 && member.sync(&[]) == Ok(share.clone());
        (response.error_code == 0 && is_known).then_some(response)
    });
    let kept = &fetched.topics[0].partitions[0];
    assert_eq!((kept.committed_offset, kept.committed_leader_epoch), (5, 3));
    assert_eq!(kept.metadata.as_deref(), Some("note"));
}

/// librdkafka drops the partitions of a redirected OffsetFetch until its next rebalance.
#[test]
fn a_consumers_offset_fetch_is_redirected_only_by_a_node_that_is_cut_off() {
    let mut cluster = start();
    let mut member = Member::new(cluster.any(), "g");
    eventually("a commit", || {
        member.reconnect(cluster.node(coordinator(&cluster)));
        member.commit_all(&[position("t", 0, 5, 3, "")]) == [0]
    });
    let topic = OffsetFetchRequestTopic::default().with_name(name("t"));
    let request = OffsetFetchRequest::default()
        .with_group_id(text("g").into())
        .with_topics(Some(vec![topic.with_partition_indexes(vec![0])]));
    let fetch = |cluster: &Cluster, id| {
        let response = cluster.node(id).kafka().call(7, &request);
        match response.error_code {
            0 => Ok(response.topics[0].partitions[0].committed_offset),
            code => Err(code),
        }
    };
    let every_node_answers = |cluster: &Cluster| {
        let answers = cluster.ids().into_iter().map(|id| fetch(cluster, id));
        let answers = Vec::from_iter(answers.filter(|it| *it != Err(COORDINATOR_LOAD_IN_PROGRESS)));
        assert!(answers.iter().all(|it| *it == Ok(5)), "{answers:?}");
        answers.len() == cluster.ids().len()
    };
    eventually("every node to answer", || every_node_answers(&cluster));
    cluster.kill(coordinator(&cluster));
    eventually("the others to answer", || every_node_answers(&cluster));

    let last = coordinator(&cluster);
    cluster.kill(cluster.ids().into_iter().find(|it| *it != last).unwrap());
    eventually("the last node to redirect", || {
        fetch(&cluster, last) == Err(NOT_COORDINATOR)
    });
}
