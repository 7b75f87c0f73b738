//! `millrace consume --group` and `millrace group`.

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use super::*;
use crate::cli_records::Piped;
use crate::support::{Exit, assert_mentions, eventually};

fn run(broker: &Broker, line: &str) -> Exit {
    broker.cli(&Vec::from_iter(line.split(' ')), b"")
}

#[test]
fn consume_commits_exactly_what_it_printed_and_goes_on_from_there() {
    let (broker, mut client) = start(3);
    (0..3).for_each(|partition| append(&mut client, partition, 4));
    let mut printed = run(&broker, "consume t --group g --count 5").success();
    assert_eq!(printed.lines().count(), 5);
    assert_mentions(
        &run(&broker, "group describe g").success(),
        &["empty", "lag 7"],
    );

    let broker = broker.kill().start();
    printed += &run(&broker, "consume t --group g").success();
    let mut lines: Vec<&str> = printed.lines().collect();
    lines.sort();
    let all = (0..12).map(|count| format!("{}.{}", count / 4, count % 4));
    assert_eq!(lines, Vec::from_iter(all));
    assert_eq!(
        run(&broker, "consume t --group g --from earliest").success(),
        ""
    );

    assert_eq!(
        run(&broker, "consume t --group new --from latest").success(),
        ""
    );
    append(&mut broker.client(), 1, 1);
    assert_eq!(run(&broker, "consume t --group new").success(), "1.4\n");
    assert_eq!(
        run(&broker, "consume t --group far --from 99").success(),
        ""
    );
    assert_eq!(committed(&mut broker.client(), "far", 1), 5);
}

#[test]
fn a_follower_outlasts_a_kill_and_leaves_its_group_when_interrupted() {
    let (broker, mut client) = start(1);
    append(&mut client, 0, 1);
    let mut follower = Piped::spawn(&broker, &["consume", "t", "--group", "g", "--follow"]);
    let mut lines = follower.lines();
    assert_eq!(lines.next().unwrap(), "0.0");
    eventually("the commit", || committed(&mut client, "g", 0) == 1);

    let broker = broker.kill().start();
    let mut client = broker.client();
    append(&mut client, 0, 1);
    assert_eq!(lines.next().unwrap(), "0.1");
    for line in ["group delete g", "group reset g --to earliest"] {
        assert_mentions(run(&broker, line).failure(), &["group_in_use"]);
    }
    assert_mentions(
        run(&broker, "topic delete t").failure(),
        &["topic_delete_blocked"],
    );

    kill_process(Pid::from_child(&follower.0), Signal::TERM).unwrap();
    follower.exit();
    assert_eq!(committed(&mut client, "g", 0), 2);
    run(&broker, "group delete g").success();
}

#[test]
fn groups_are_listed_described_reset_and_deleted() {
    let (broker, mut client) = start(2);
    append(&mut client, 0, 3);
    run(&broker, "consume t --group g").success();
    run(&broker, "group reset ahead --topic t --partition 0 --to 2").success();
    assert_eq!(run(&broker, "group list").success(), "ahead\ng\n");
    assert_eq!(run(&broker, "consume t --group ahead").success(), "0.2\n");

    let reset = run(&broker, "group reset g --to earliest --json").success();
    let group: Value = serde_json::from_str(&reset).unwrap();
    assert_eq!((&group["name"], &group["lag"]), (&"g".into(), &3.into()));
    assert_eq!(
        run(&broker, "group describe g").success(),
        "group g: empty, protocol wire, generation 2, members 0, lag 3\n\n\
         TOPIC  PARTITION  COMMITTED  EARLIEST  END  LAG  MEMBER\n\
         t      0          0          0         3    3    -\n\
         t      1          0          0         0    0    -\n"
    );
    run(&broker, "group delete g").success();
    assert_eq!(
        run(&broker, "group list --json").success(),
        "{\"name\":\"ahead\"}\n"
    );
    for line in [
        "group describe g",
        "group delete g",
        "group reset g --to latest",
    ] {
        assert_mentions(run(&broker, line).failure(), &["group_not_found"]);
    }
    let both = run(&broker, "consume t --group g --partition 0");
    assert_mentions(both.failure(), &["--group", "--partition"]);
}
