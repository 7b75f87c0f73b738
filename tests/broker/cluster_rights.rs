//! A node that is cut off from the catalog, and so cannot learn that a user has been removed.

use std::time::{Duration, Instant};

use millrace_client::{TopicOptions, UserOptions};
use millrace_wire::v2::Command;

use crate::security::{self, connect, log_in, token_of, with_users};
use crate::support::relay::Relay;
use crate::support::{Batch, Cluster, Setup, command, eventually, kafka, wait_for};

const UNKNOWN: &str = "millrace_rights_unknown";
const UNAVAILABLE: &str = "cluster_not_available";
/// Longer than a node may go on without the catalog.
const STALE_AFTER: Duration = Duration::from_secs(11);

fn with_root(setup: Setup) -> Setup {
    with_users(setup, &[("root", "*")])
}

/// Each lane has one copy, so that node 3 could serve its own while it is cut off.
fn start(adjust: fn(Setup) -> Setup) -> (Relay, Cluster) {
    let alone = |_, setup| adjust(setup).set("cluster.replication_factor", 1);
    let (relay, mut cluster) = Relay::plan(3, alone);
    (1..=3).for_each(|id| cluster.boot(id));
    cluster.wait_writable();
    cluster.wait_balanced();
    (relay, cluster)
}

/// Makes the topic `t`, and returns its partition on node 3.
fn partition_of_node_3(cluster: &Cluster, user: Option<&str>) -> i32 {
    let config = security::config(cluster.node(1), user);
    let client = millrace_client::blocking::Client::connect(config).unwrap();
    (client.create_topic("t", TopicOptions::new().partitions(3))).unwrap();
    let mut kafka = cluster.node(3).kafka();
    if let Some(user) = user {
        assert_eq!(
            security::kafka::log_in(&mut kafka, user, &token_of(user)),
            0
        );
    }
    wait_for("node 3 to lead a partition", || {
        let mut partitions = kafka.topic("t").partitions.into_iter();
        Some(partitions.find(|it| it.leader_id == 3)?.partition_index)
    })
}

#[test]
fn a_cut_off_node_stops_serving_a_removed_user_and_serves_the_others_once_it_is_back() {
    let (relay, cluster) = start(with_root);
    let (root, node) = (connect(cluster.node(1), "root"), cluster.node(3));
    let everything = UserOptions::permitting(["*"]);
    root.add_user("ann", &token_of("ann"), &everything).unwrap();
    let partition = partition_of_node_3(&cluster, Some("root"));
    let open = |user| log_in(node.client(), user);
    let (mut ann, mut kept) = (open("ann"), open("root"));
    let batch = Batch::of("t", partition, ["m"]);
    ann.publish(&batch);

    let place = format!("topic=t partition={partition} offset=1 member=m");
    let (mut stream, mut poll, mut pop) = (open("ann"), open("ann"), open("ann"));
    stream.open_stream(&format!("{place} group=s"));
    poll.send(command::CONSUME, &format!("{place} wait_ms=30000"));
    root.create_topic("jobs", TopicOptions::new()).unwrap();
    pop.send(Command::POP.0, "topic=jobs group=q wait_ms=300000");
    let mut fetches = [-1, 0].map(|session_epoch| {
        let mut client = node.kafka();
        assert_eq!(
            security::kafka::log_in(&mut client, "ann", &token_of("ann")),
            0
        );
        let fetch = kafka::fetch("t", &[(partition, 1)]).with_session_epoch(session_epoch);
        let sent = client.send(11, &fetch.with_min_bytes(1).with_max_wait_ms(300_000));
        (client, Some(sent))
    });
    eventually("the reads to wait", || {
        node.metric("millrace_long_polls") >= 4.0 && node.metric("millrace_queue_waiters") == 1.0
    });

    relay.cut_off(Some(3));
    eventually("the user to be removed", || root.remove_user("ann").is_ok());
    assert_eq!(poll.receive().outcome().unwrap_err().code, UNAVAILABLE);
    assert!(pop.receive().outcome().is_err());
    assert!(stream.stream_end().contains("reason=error"));
    for (client, sent) in &mut fetches {
        assert_eq!(client.receive(sent.take().unwrap()).responses, []);
        let _unanswered = client.send(11, &kafka::fetch("t", &[(partition, 0)]));
        client.assert_closed();
    }
    assert_eq!(ann.try_publish(&batch).unwrap_err().code, UNAVAILABLE);
    assert_eq!(open("ann").error(command::LIST, "").code, UNAVAILABLE);
    assert_eq!((node.metric(UNKNOWN), node.probe("/ready").0), (1.0, 503));
    node.wait_for_log("cut off from the catalog");
    kept.ok(command::CLUSTER_STATUS, "");

    relay.cut_off(None);
    eventually("the node to serve again", || node.metric(UNKNOWN) == 0.0);
    let refusal = ann.try_publish(&batch).unwrap_err();
    assert_eq!(refusal.code, "authentication_required");
    assert_eq!(kept.publish(&batch), 1);
    // Whichever of them led the catalog, the others lost a node and went on.
    for id in [1, 2] {
        assert!(!cluster.node(id).logs().contains("not serving clients"));
    }
}

#[test]
fn a_node_that_has_lost_only_the_catalogs_leader_gives_its_lanes_to_a_node_that_serves() {
    let (relay, mut cluster) = Relay::plan(3, |_, setup| with_root(setup));
    (1..=3).for_each(|id| cluster.boot(id));
    cluster.wait_writable();
    cluster.wait_balanced();
    let mut kafka = security::kafka::session(cluster.any(), "root");
    let leader = kafka.call(9, &kafka::metadata(&[])).controller_id.0 as u32;
    let (cut_off, third) = (leader % 3 + 1, (leader + 1) % 3 + 1);
    let led = |id| cluster.node(id).metric("millrace_lane_leading");
    relay.cut(&[leader, cut_off]);
    eventually("the node to lead nothing", || {
        cluster.node(cut_off).metric(UNKNOWN) == 1.0 && led(leader) + led(third) == 3.0
    });
    relay.cut(&[]);
    eventually("the node to lead again", || led(cut_off) == 1.0);
}

#[test]
fn without_users_a_cut_off_node_goes_on_serving() {
    let (relay, cluster) = start(|setup| setup);
    let batch = Batch::of("t", partition_of_node_3(&cluster, None), ["m"]);
    relay.cut_off(Some(3));
    std::thread::sleep(STALE_AFTER);
    let node = cluster.node(3);
    assert_eq!((node.metric(UNKNOWN), node.probe("/ready").0), (0.0, 503));
    assert_eq!(node.client().publish(&batch), 0);
}

#[test]
fn elections_of_the_catalog_stop_no_node() {
    let mut cluster = Cluster::start_with(3, |_, setup| with_root(setup));
    let (began, mut rounds) = (Instant::now(), 0);
    // One of the three leads the catalog when its turn comes.
    while rounds < 3 || began.elapsed() < STALE_AFTER {
        let id = rounds % 3 + 1;
        assert!(!cluster.node(id).logs().contains("not serving clients"));
        cluster.kill(id);
        std::thread::sleep(Duration::from_secs(2));
        cluster.boot(id);
        cluster.wait_writable();
        rounds += 1;
    }
    for id in 1..=3 {
        assert!(!cluster.node(id).logs().contains("not serving clients"));
        assert_eq!(cluster.node(id).metric(UNKNOWN), 0.0);
    }
}
