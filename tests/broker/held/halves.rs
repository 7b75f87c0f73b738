//! Half messages on one node.

use millrace_client::{HalfConfig, Record};

use super::*;
use crate::support::{assert_mentions, eventually, wait_for};

fn eager(group: &str) -> HalfConfig {
    let mut config = HalfConfig::new(group);
    (config.first_check, config.check_interval) = (Duration::ZERO, Duration::from_millis(5));
    config
}

#[test]
fn a_half_message_is_hidden_until_its_one_decision_which_survives_a_kill() {
    let (broker, client) = start(Setup::new(), one_partition());
    let prepare = |value| {
        client
            .prepare_half("t", Record::new(value), &eager("g"))
            .unwrap()
    };
    let [kept, dropped, open] = ["kept", "dropped", "open"].map(prepare);
    assert_eq!(stored_count(&client), 0);
    assert_eq!(client.commit_half(&kept).unwrap(), 0);
    client.roll_back_half(&dropped).unwrap();

    let _broker = broker.kill().start();
    assert_eq!(client.commit_half(&kept).unwrap(), 0);
    client.roll_back_half(&dropped).unwrap();
    let conflicts = [
        client.roll_back_half(&kept),
        client.commit_half(&dropped).map(drop),
    ];
    for (conflict, state) in conflicts.into_iter().zip(["committed", "rolled_back"]) {
        let error = conflict.unwrap_err();
        assert_eq!(error.code(), Some("half_already_settled"));
        assert_eq!(error.broker().unwrap().field("state"), Some(state));
    }
    let mut forged = open.clone();
    forged.id ^= 1;
    assert_eq!(
        client.commit_half(&forged).unwrap_err().code(),
        Some("half_not_found")
    );

    let checks = client.poll_checks("g", PATIENCE).unwrap();
    assert_eq!((checks.len(), &checks[0].handle), (1, &open));
    assert_eq!(
        (value(&checks[0].record), checks[0].checks),
        ("open".into(), 1)
    );
    assert_eq!(client.commit_half(&open).unwrap(), 1);
    assert_eq!(stored(&client), ["kept", "open"]);
    assert!(
        client
            .poll_checks("g", Duration::from_millis(20))
            .unwrap()
            .is_empty()
    );
}

#[test]
fn a_check_s_answer_that_races_the_producer_s_decision_gives_one_outcome() {
    let (_broker, client) = start(Setup::new(), TopicOptions::new().partitions(3));
    let mut committed = Vec::new();
    for n in 10..50 {
        let value = n.to_string();
        let half = &client
            .prepare_half("t", Record::new(&value), &eager("g"))
            .unwrap();
        let client = &client;
        let [one, other, rollback] = std::thread::scope(|scope| {
            let decide = |commits| match commits {
                true => client.commit_half(half).ok(),
                false => client.roll_back_half(half).ok().map(|()| 0),
            };
            let racers = [true, true, false].map(|commits| scope.spawn(move || decide(commits)));
            racers.map(|racer| racer.join().unwrap())
        });
        assert!(one == other && one.is_some() != rollback.is_some());
        committed.extend(one.map(|_| value));
    }
    assert_eq!(stored(&client), committed);
}

#[test]
fn only_checks_that_a_producer_takes_count_and_an_operator_settles_the_parked() {
    let (broker, client) = start(Setup::new(), one_partition());
    let txn = |arguments: &[&str]| broker.cli(&[&["txn"], arguments].concat(), b"");
    let prepare = |value, group| {
        let times = ["--first-check", "1ms", "--check-interval", "5ms"];
        let handle = txn(&[&["prepare", "t", value, "--group", group], &times[..]].concat());
        handle.success().trim().to_owned()
    };
    let (unasked, unanswered) = (
        prepare("unasked", "absent"),
        prepare("unanswered", "silent"),
    );
    for count in 1..=15 {
        let checks = client.poll_checks("silent", PATIENCE).unwrap();
        assert_eq!(
            Vec::from_iter(checks.iter().map(|check| check.checks)),
            [count]
        );
    }
    let parked = wait_for("it to be parked", || {
        json_lines(&txn(&["halves", "--parked", "--json"]).success()).pop()
    });
    assert_eq!(
        (&parked["handle"], &parked["checks"]),
        (&unanswered.clone().into(), &15.into())
    );
    assert!(
        client
            .poll_checks("silent", Duration::from_millis(20))
            .unwrap()
            .is_empty()
    );
    eventually("the metric", || {
        broker.metric("millrace_halves_parked") == 1.0
    });
    let waiting = client.list_halves(Some("absent"), false).unwrap();
    assert_eq!(
        (waiting.len(), waiting[0].checks, waiting[0].parked),
        (1, 0, false)
    );
    assert_mentions(
        &txn(&["halves"]).success(),
        &[&unasked, "pending", "parked"],
    );
    let check = json_lines(&txn(&["checks", "--group", "absent", "--json"]).success()).remove(0);
    assert_eq!(
        (&check["value"], &check["checks"]),
        (&"unasked".into(), &1.into())
    );

    assert_eq!(txn(&["commit", &unanswered]).success(), "committed\n");
    assert_eq!(txn(&["rollback", &unasked]).success(), "rolled_back\n");
    assert_mentions(
        txn(&["commit", &unasked]).failure(),
        &["half_already_settled"],
    );
    assert_eq!(stored(&client), ["unanswered"]);
    assert_eq!(broker.metric("millrace_halves_pending"), 0.0);
}

#[test]
fn a_decision_is_forgotten_after_the_producer_expiry_and_never_made_twice() {
    let setup = Setup::new().set("broker.producer_expiry", "1s");
    let (broker, client) = start(setup, one_partition());
    let prepare = |value| client.prepare_half("t", Record::new(value), &eager("g"));
    let [open, kept] = ["open", "kept"].map(|value| prepare(value).unwrap());
    assert_eq!(client.commit_half(&kept).unwrap(), 0);
    let error = wait_for("the decision to expire", || client.commit_half(&kept).err());
    assert_eq!(error.code(), Some("half_not_found"));

    let _broker = broker.kill().start();
    let error = client.commit_half(&kept).unwrap_err();
    assert_eq!(error.code(), Some("half_not_found"));
    assert_eq!(client.commit_half(&open).unwrap(), 1);
    assert_eq!(stored(&client), ["kept", "open"]);
}
