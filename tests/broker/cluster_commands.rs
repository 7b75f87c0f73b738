//! `millrace cluster`.

use std::path::Path;

use serde_json::{Value, json};

use crate::cluster_forming::{assert_rounds, write_rounds};
use crate::support::command::ELECT_LEADER;
use crate::support::{
    Cluster, Exit, Setup, assert_mentions, eventually, files_under, millrace, wait_for,
};

const PARTITIONS: i32 = 4;

fn start(nodes: u32) -> Cluster {
    let cluster = Cluster::start(nodes);
    cluster.create("t", PARTITIONS, "");
    write_rounds(&cluster, PARTITIONS, 0..2);
    cluster.wait_settled();
    cluster
}

fn run(cluster: &Cluster, line: &str) -> Exit {
    let line = format!("cluster {line} --timeout 100s");
    cluster.any().cli(&Vec::from_iter(line.split(' ')), b"")
}

fn json_of(exit: Exit) -> Value {
    serde_json::from_str(&exit.success()).unwrap()
}

/// Makes a change, which the lanes must have followed when the command ends.
fn change(cluster: &Cluster, line: &str) {
    let report = json_of(run(cluster, &format!("{line} --wait 100s --json")));
    assert_eq!(report["pending"], json!([]), "{report}");
}

/// One value for each member, once the cluster is at rest.
fn each_node(cluster: &Cluster, key: &str) -> Value {
    let status = wait_for("nothing to be pending", || {
        let status = serde_json::from_slice::<Value>(&run(cluster, "status --json").stdout);
        Some(status.unwrap()).filter(|status| status["pending"] == json!([]))
    });
    let nodes = status["nodes"].as_array().unwrap().iter();
    nodes.map(|node| node[key].clone()).collect()
}

fn recover(cluster: &Cluster, id: u32, flags: &str) -> Exit {
    let line = format!("cluster recover {flags}");
    cluster
        .setup(id)
        .offline(&Vec::from_iter(line.split_whitespace()))
}

#[test]
fn a_single_node_refuses_them() {
    let broker = Setup::new().start();
    let refusal = broker.cli(&["cluster", "status"], b"");
    assert_mentions(refusal.failure(), &["distribution_not_enabled"]);
    let refusal = broker.stop().offline(&["cluster", "recover", "--force"]);
    assert_mentions(refusal.failure(), &["no [cluster] section"]);
}

#[test]
fn the_status_is_settled_and_succeeds_only_while_any_one_node_can_stop() {
    let mut cluster = start(3);
    cluster.stop(3);
    let status = cluster.wait_settled();
    assert_eq!(status["settled"], false);
    assert_eq!(status["lanes"][0]["settled"], false);
    for line in ["status", "status --wait 300ms --json"] {
        let exit = run(&cluster, line);
        assert_mentions(exit.failure(), &["node 3 is down", "cannot spare a copy"]);
        assert_mentions(&String::from_utf8_lossy(&exit.stdout), &["node 3 is down"]);
    }

    // It is asked of the node that is down, before that starts.
    let server = status["brokers"][2]["client_addr"].as_str().unwrap();
    let wait = millrace(&["cluster", "status", "--wait", "100s", "--server", server]);
    let waiting = std::thread::spawn(|| crate::support::run(wait, b""));
    write_rounds(&cluster, PARTITIONS, 2..3);
    cluster.boot(3);
    assert_mentions(&waiting.join().unwrap().success(), &["sees it: settled"]);
    cluster.kill(1);
    write_rounds(&cluster, PARTITIONS, 3..4);
    assert_rounds(&cluster, PARTITIONS, 4);
}

#[test]
fn drain_empties_a_node_and_add_and_rebalance_even_things_out_again() {
    let cluster = start(4);
    let address = cluster.node(4).address().to_string();
    let table = run(&cluster, "status --wait 100s").success();
    assert_mentions(&table, &["replication factor 3", "IN SYNC", &address]);
    assert_mentions(run(&cluster, "drain 9").failure(), &["node 9 is not in"]);

    change(&cluster, "drain 4");
    assert_eq!(each_node(&cluster, "standing")[3], "draining");
    assert_eq!(each_node(&cluster, "lanes_held"), json!([4, 4, 4, 0]));
    write_rounds(&cluster, PARTITIONS, 2..3);
    change(&cluster, "add 4");
    assert_eq!(each_node(&cluster, "lanes_held"), json!([3, 3, 3, 3]));
    assert_eq!(each_node(&cluster, "lanes_led"), json!([1, 1, 1, 1]));

    let follower = cluster.wait_settled()["partitions"][0]["replicas"][1].take();
    let line = format!("topic=t partition=0 broker={}", follower.as_str().unwrap());
    cluster.ask(ELECT_LEADER, &line);
    assert_ne!(each_node(&cluster, "lanes_led"), json!([1, 1, 1, 1]));
    change(&cluster, "rebalance");
    assert_eq!(each_node(&cluster, "lanes_led"), json!([1, 1, 1, 1]));
    assert_rounds(&cluster, PARTITIONS, 3);
}

#[test]
fn a_dead_node_is_replaced_and_the_cluster_then_outlives_another() {
    let mut cluster = start(3);
    cluster.kill(3);
    cluster.join(4, |setup| setup);
    eventually("node 4 to join", || cluster.status(1)["broker_count"] == 4);
    change(&cluster, "remove 3");
    assert_eq!(each_node(&cluster, "node"), json!([1, 2, 4]));
    cluster.wait_settled();
    cluster.kill(1);
    write_rounds(&cluster, PARTITIONS, 2..3);
    assert_rounds(&cluster, PARTITIONS, 3);
}

#[test]
fn a_removed_node_is_fenced_until_it_is_added_again() {
    let mut cluster = start(3);
    change(&cluster, "remove 1");
    eventually("it to say why it is fenced", || {
        cluster.node(1).probe("/ready").1.contains("was removed")
    });
    cluster.stop(1);
    assert_eq!(each_node(&cluster, "node"), json!([2, 3]));
    assert_mentions(run(&cluster, "status").failure(), &["cannot spare a copy"]);
    write_rounds(&cluster, PARTITIONS, 2..3);
    let waited = run(&cluster, "add 1 --wait 1ms");
    assert_mentions(waited.failure(), &["is committed", "node 1 has not joined"]);
    cluster.boot(1);
    change(&cluster, "add 1");
    cluster.wait_settled();
    cluster.kill(2);
    write_rounds(&cluster, PARTITIONS, 3..4);
    assert_rounds(&cluster, PARTITIONS, 4);
}

#[test]
fn a_forced_recovery_goes_on_from_one_node_and_admits_the_others_only_emptied() {
    let mut cluster = start(3);
    assert_mentions(recover(&cluster, 1, "--force").failure(), &["is locked"]);
    // With node 3 down, an acknowledgement means that node 1 has the record.
    cluster.kill(3);
    write_rounds(&cluster, PARTITIONS, 2..3);
    (1..=2).for_each(|id| cluster.kill(id));

    // As if the kill had come between the two copies of a manifest.
    let files = files_under(&cluster.setup(1).metadata_dir());
    let has_ending = |file: &Path, ending: &str| file.extension().is_some_and(|it| it == ending);
    let manifest = files.iter().rfind(|it| has_ending(it, "manifest")).unwrap();
    std::fs::write(manifest, [0; 4096]).unwrap();

    let contents = |endings: &[&str]| {
        let roots = [cluster.setup(1).metadata_dir(), cluster.setup(1).data_dir()];
        let files = roots.iter().flat_map(|root| files_under(root));
        let files = files.filter(|file| endings.iter().any(|it| has_ending(file, it)));
        Vec::from_iter(files.map(|file| std::fs::read(file).unwrap()))
    };
    let (roles, logs) = (["store", "replica"], ["manifest", "segment", "checkpoint"]);
    let before = contents(&roles);
    let said = ["written off: 2,3", "acknowledged", "This was a preview"];
    assert_mentions(&recover(&cluster, 1, "").success(), &said);
    // The first preview tidies up after the kill. Nothing later may touch a log.
    let tidied = contents(&logs);
    assert_mentions(&recover(&cluster, 1, "").success(), &said);
    for (survivors, said) in [("2,3", "include this node"), ("1,9", "not a member")] {
        let refusal = recover(&cluster, 1, &format!("--force --survivors {survivors}"));
        assert_mentions(refusal.failure(), &[said]);
    }
    assert!(contents(&roles) == before);
    assert!(contents(&logs) == tidied);

    let report = json_of(recover(&cluster, 1, "--force --json"));
    assert!(contents(&roles) != before);
    assert_eq!(report["written_off"], json!([2, 3]));
    assert_eq!(report["lost_lanes"], json!([]));
    cluster.boot(1);
    cluster.wait_writable();
    write_rounds(&cluster, PARTITIONS, 3..4);
    assert_rounds(&cluster, PARTITIONS, 4);

    cluster.wait_settled();
    cluster.boot(2);
    cluster
        .node(1)
        .wait_for_log("a forced recovery went on without it");
    cluster.kill(2);
    for id in [2, 3] {
        cluster.wipe(id);
        cluster.boot(id);
    }
    cluster.wait_settled();
    cluster.kill(1);
    write_rounds(&cluster, PARTITIONS, 4..5);
    assert_rounds(&cluster, PARTITIONS, 5);
}

#[test]
fn a_forced_recovery_names_the_partitions_that_no_survivor_has_and_starts_them_empty() {
    let mut cluster = start(4);
    (1..=4).for_each(|id| cluster.kill(id));
    let report = json_of(recover(&cluster, 1, "--force --json"));
    assert_eq!(report["lost_lanes"].as_array().unwrap().len(), 1);
    cluster.boot(1);
    cluster.wait_writable();
    let partitions = report["partitions"].as_array().unwrap();
    assert_eq!(partitions.len(), PARTITIONS as usize);
    for partition in partitions {
        let texts = cluster.texts("t", partition["partition"].as_i64().unwrap() as i32);
        match partition["end"].as_u64() {
            Some(end) => assert!((end..=2).contains(&(texts.len() as u64)), "{partition}"),
            None => assert_eq!((texts.len(), &partition["survivors"]), (0, &json!([]))),
        }
    }
    cluster.any().cli(&["produce", "t"], b"more\n").success();
}

#[test]
fn two_survivors_of_five_go_on_from_the_longer_log_once_both_are_up() {
    let mut cluster = Cluster::start_with(5, |_, it| it.set("cluster.replication_factor", 5));
    cluster.create("t", PARTITIONS, "");
    write_rounds(&cluster, PARTITIONS, 0..1);
    cluster.wait_settled();
    // Node 1 misses the second round, and node 2 must have it.
    [1, 5].into_iter().for_each(|id| cluster.kill(id));
    write_rounds(&cluster, PARTITIONS, 1..2);
    (2..=4).for_each(|id| cluster.kill(id));
    for id in [1, 2] {
        let said = recover(&cluster, id, "--force --survivors 1,2").success();
        assert_mentions(&said, &["written off: 3,4,5", "This node is prepared"]);
    }
    cluster.boot(1);
    assert_eq!(cluster.node(1).probe("/writable").0, 503);
    cluster.boot(2);
    write_rounds(&cluster, PARTITIONS, 2..3);
    assert_rounds(&cluster, PARTITIONS, 3);
    assert_eq!(cluster.wait_settled()["broker_count"], 2);
}
