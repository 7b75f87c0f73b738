//! Lag, as a description and as a metric, and retention passing a group.

use serde_json::json;

use super::*;
use crate::support::{assert_mentions, eventually, metric_sum};

fn await_metric(broker: &Broker, selector: &str, value: Option<f64>) {
    eventually(selector, || {
        metric_sum(&broker.metrics(), selector) == value
    });
}

#[test]
fn lag_counts_uncommitted_partitions_follows_commits_and_goes_with_its_group() {
    let (broker, mut client) = start(2);
    append(&mut client, 0, 10);
    append(&mut client, 1, 5);
    let member = Member::join(&mut client, "g", "m");
    member.commit(&mut client, "P0:7");
    let expected = json!({
        "name": "g", "protocol": "wire", "state": "stable", "generation": 1, "lag": 8,
        "members": [{"id": member.id, "partitions": 2}],
        "partitions": [
            {"topic": "t", "partition": 0, "committed": 7, "earliest": 0, "end": 10, "lag": 3, "member": member.id},
            {"topic": "t", "partition": 1, "committed": null, "earliest": 0, "end": 5, "lag": 5, "member": member.id},
        ],
    });
    assert_eq!(client.json(DESCRIBE_GROUP, "group=g"), expected);
    let selector = r#"millrace_group_lag{group="g",topic="t"}"#;
    await_metric(&broker, selector, Some(8.0));
    assert_eq!(broker.metric("millrace_group_members"), 1.0);

    member.commit(&mut client, "P0:10,P1:99");
    await_metric(&broker, selector, Some(0.0));
    client.ok(LEAVE_GROUP, &member.says(""));
    client.ok(DELETE_GROUP, "group=g");
    await_metric(&broker, selector, None);
}

#[test]
fn a_groups_name_stays_text_in_metrics_and_logs() {
    let (broker, mut client) = start(1);
    let fields = [
        ("topic", "t"),
        ("member", "m"),
        ("group", "a\"} 1\nforged\\"),
    ];
    client
        .call(JOIN_GROUP, payload::request(&[], &fields))
        .unwrap();
    let line = r#"millrace_group_lag{group="a\"} 1\nforged\\",topic="t"} 0"#;
    eventually(line, || broker.metrics().lines().any(|one| one == line));
    broker.wait_for_log("a member joined");
    assert!(!broker.logs().contains("\nforged"));
}

#[test]
fn a_lane_reports_the_thousand_largest_lags_and_counts_the_rest() {
    let (broker, mut client) = start_on(patient().shards(1), 1);
    append(&mut client, 0, 1);
    for group in 0..1005 {
        let to = if group < 5 { "latest" } else { "earliest" };
        client.json(RESET_GROUP, &format!("group={group} topic=t to={to}"));
    }
    await_metric(&broker, "millrace_groups", Some(1005.0));
    assert_eq!(broker.metric("millrace_group_lag_omitted"), 5.0);
    assert_eq!(broker.metric("millrace_group_lag"), 1000.0);
}

#[test]
fn retention_passing_a_commit_is_logged_and_counted_once() {
    let (broker, mut client) = start(1);
    append(&mut client, 0, 5);
    client.json(RESET_GROUP, "group=slow topic=t to=2");
    client.json(RESET_GROUP, "group=done topic=t to=latest");
    broker
        .cli(&["topic", "alter", "t", "--set", "retention=1ms"], b"")
        .success();
    broker.wait_for_log("retention has passed");

    // Two more groups appearing in turn show that further surveys have run.
    for (count, group) in [(3.0, "slow-too"), (4.0, "later")] {
        client.ok(REGISTER_GROUP, &format!("group={group} topic=t"));
        await_metric(&broker, "millrace_groups", Some(count));
    }
    assert_eq!(
        broker.metric("millrace_overtaken_group_positions_total"),
        1.0
    );
    let logs = broker.logs();
    let lines: Vec<_> = logs
        .lines()
        .filter(|line| line.contains("retention has passed"))
        .collect();
    assert_eq!(lines.len(), 1);
    assert_mentions(lines[0], &["WARN", "slow", "committed=2", "earliest=5"]);

    let consumed = broker.cli(&["consume", "t", "--group", "slow"], b"");
    assert_eq!(consumed.success(), "");
    assert_mentions(&consumed.stderr, &["skipped 3 offsets"]);
    assert_eq!(committed(&mut client, "slow", 0), 5);
}
