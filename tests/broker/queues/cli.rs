//! `millrace pop`, `ack`, `nack`, `extend`, the queue parts of `millrace group`, and the metrics.

use serde_json::Value;

use super::*;
use crate::support::{Exit, assert_mentions};

fn run(broker: &Broker, line: &str) -> Exit {
    broker.cli(&Vec::from_iter(line.split(' ')), b"")
}

fn json(broker: &Broker, line: &str) -> Value {
    serde_json::from_str(&run(broker, &format!("{line} --json")).success()).unwrap()
}

#[test]
fn a_shell_can_work_a_queue() {
    let (broker, client) = start(1);
    send(&client, ["one", "two", "three"].map(Record::new));
    let configure = "group configure g --topic t --attempts 1 --backoff ladder";
    assert_eq!(json(&broker, configure)["backoff_ms"][15], 7_200_000);

    let line = run(&broker, "pop t --group g --invisible 1h").success();
    let (one, value) = line.trim_end().split_once('\t').unwrap();
    assert_eq!(value, "one");
    let two = json(&broker, "pop t --group g --invisible 1h --wait 1s");
    assert_eq!((&two["value"], &two["attempt"]), (&"two".into(), &1.into()));
    let two = two["receipt"].as_str().unwrap();
    let renewed = json(&broker, &format!("extend {two} --invisible 1h"));
    let renewed = renewed["receipt"].as_str().unwrap();
    let partly = run(&broker, &format!("ack {one} {two}"));
    assert_mentions(partly.failure(), &["stale_receipt", "1 of 2"]);
    assert_mentions(run(&broker, "ack nonsense").failure(), &["invalid_receipt"]);
    run(&broker, &format!("nack {renewed}")).success();
    eventually("the dead letter", || counts(&client).dead == 1);
    assert_eq!(run(&broker, "consume t.g.dlq").success(), "two\n");

    assert_eq!(run(&broker, "group list").success(), "g\n");
    let described = run(&broker, "group describe g").success();
    assert_mentions(&described, &["attempts 1", "t.g.dlq", "READY"]);
    assert_eq!(json(&broker, "group redrive g")["redriven"], 1);
    assert_eq!(pop(&client, 1).len(), 1);
    let metric = |name| {
        let selector = format!("millrace_queue_{name}{{group=\"g\",topic=\"t\"}}");
        crate::support::metric_sum(&broker.metrics(), &selector).unwrap_or(-1.0)
    };
    eventually("the metrics", || {
        ["ready", "leased", "acked_total", "dead_total"].map(metric) == [1.0; 4]
            && metric("oldest_age_ms") > 0.0
    });

    run(&broker, "group delete g").success();
    assert_mentions(
        run(&broker, "group describe g").failure(),
        &["group_not_found"],
    );
    assert_eq!(
        run(&broker, "pop t --group g --count 9")
            .success()
            .lines()
            .count(),
        3
    );
    assert_eq!(run(&broker, "pop t --group g").success(), "");
}

#[test]
fn a_shell_can_choose_a_start_delay_a_message_and_give_one_up() {
    let (broker, client) = start(1);
    send(&client, [Record::new("old")]);
    assert_eq!(run(&broker, "pop t --group g --start latest").success(), "");
    assert_eq!(json(&broker, "pop t --group h --start 1h")["value"], "old");
    assert_mentions(
        &run(&broker, "pop t --group g --start soon").stderr,
        &["latest"],
    );

    send(&client, ["later", "never"].map(Record::new));
    let [later, never] = receipts(&gather(&client, 2, LONG))[..] else {
        unreachable!()
    };
    run(&broker, &format!("nack {later} --delay 1h")).success();
    run(&broker, &format!("nack {never} --dead")).success();
    eventually("the dead letter", || counts(&client).dead == 1);
    assert_eq!(run(&broker, "consume t.g.dlq").success(), "never\n");
    assert_eq!(counts(&client).retrying, 1);
}
