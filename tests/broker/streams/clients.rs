//! The Rust client's calls, and `millrace stream`.

use millrace_client::{Config, Event, blocking};

use super::*;
use crate::support::assert_mentions;

#[test]
fn the_rust_client_appends_reads_and_proves() {
    let (broker, _) = start(2, "idempotent=true aggregate_replay=true");
    let client = blocking::Client::connect(Config::new([broker.address().to_string()])).unwrap();
    let event = || {
        Event::new(b"\xff")
            .event_type("Opened")
            .metadata("m")
            .id("one")
    };
    let appended = client.append_event("t", "a", 1, event()).unwrap();
    assert_eq!(client.append_event("t", "a", 1, event()).unwrap(), appended);
    let late = client
        .append_event("t", "a", 3, Event::new("x").id("two"))
        .unwrap_err();
    assert_eq!(late.code(), Some("version_conflict"));
    assert_eq!(late.broker().unwrap().field("current"), Some("1"));
    client
        .append_event("t", "a", 2, Event::new("x").id("two"))
        .unwrap();
    assert_eq!(client.read_snapshot("t", "a").unwrap(), None);
    client.save_snapshot("t", "a", 1, "a b=c").unwrap();

    let page = client.read_stream("t", "a", 1).unwrap();
    assert_eq!(page.snapshot, client.read_snapshot("t", "a").unwrap());
    assert_eq!(page.snapshot.unwrap().payload, "a b=c");
    assert_eq!(
        (page.events.len(), page.version, page.next_version),
        (1, 2, None)
    );
    let first = &client.read_history("t", "a", 1, Some(1)).unwrap().events[0];
    assert_eq!(
        (&first.payload[..], &*first.event_type, &*first.id),
        (&b"\xff"[..], "Opened", "one")
    );
    assert_eq!(client.prove_stream("t", "a").unwrap().last_event_id, "two");
    assert_eq!(client.stream_version("t", "a").unwrap(), 2);
}

#[test]
fn the_command_appends_lines_at_an_expected_version_and_reads_them_back() {
    let (broker, _) = start(2, "");
    let run = |words: &str, input: &str| {
        let line = format!("stream {words} t --key a");
        broker.cli(&Vec::from_iter(line.split(' ')), input.as_bytes())
    };
    assert_eq!(run("version", "").success(), "0\n");
    for _ in 0..2 {
        let first = run("append --expect 0 --type Paid --id x", "one\ntwo\n");
        assert_eq!(first.success(), "1\n2\n");
    }
    assert_mentions(
        run("append --expect 1", "late\n").failure(),
        &["line 1", "version_conflict"],
    );
    assert_eq!(run("append", "three").success(), "3\n");
    assert_mentions(run("snapshot", "").failure(), &["no snapshot"]);
    run("snapshot --save 2", "state\n").success();
    assert_eq!(run("snapshot", "").success(), "state\n");
    assert_eq!(run("read", "").success(), "one\ntwo\nthree\n");
    let event: Value = run("read --from 2 --to 2 --json", "")
        .success()
        .parse()
        .unwrap();
    assert_eq!(
        (&event["version"], &event["type"]),
        (&2.into(), &"Paid".into())
    );
    assert_mentions(
        run("prove", "").failure(),
        &["aggregate_replay_not_enabled"],
    );
}

#[test]
fn the_load_generator_fills_and_reads_streams_and_removes_its_topics() {
    let broker = Setup::new().start();
    let line = "bench --streams 20 --duration 10ms --min-free 1 --json";
    let report = broker.cli(&Vec::from_iter(line.split(' ')), b"").success();
    let report: Value = report.parse().unwrap();
    assert_eq!(report["read_latency_us"]["samples"], 20);
    let appends = report["append_latency_us"]["samples"].as_f64().unwrap();
    assert_eq!(
        broker.metric("millrace_stream_appends_total"),
        200.0 + appends
    );
    assert_eq!(broker.cli(&["topic", "list"], b"").success(), "");
}
