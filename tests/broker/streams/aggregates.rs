//! Topics with `aggregate_replay`: the identity of events, and proofs.

use serde_json::json;

use super::*;
use crate::support::payload::class::*;

const PROOF: u16 = 52;
const RANGE_READ: u16 = 53;
const SETTINGS: &str = "idempotent=true aggregate_replay=true";

fn line(version: u64) -> String {
    let event = event_line("m", version);
    format!("{event} event_id=e{version} event_type=Move producerId=p seqNum={version}")
}

fn json_after(client: &mut Client, command: u16, fields: &str) -> Value {
    let reply = client.ok(command, &format!("topic=t match_id=m {fields}"));
    reply.line.split_once('=').unwrap().1.parse().unwrap()
}

#[test]
fn an_identical_retry_gets_the_first_result_even_after_a_crash_and_any_other_a_conflict() {
    let (broker, mut client) = start(1, SETTINGS);
    let sent = [1, 1, 2, 3].map(|version| client.send(APPEND_STREAM, &line(version)));
    let replies = sent.map(|_| client.receive().outcome().unwrap());
    assert_eq!(replies[0], replies[1]);
    let broker = broker.kill().start();
    let mut client = broker.client();
    client
        .ok(APPEND_STREAM, &line(2))
        .assert_has("version=2 offset=1");
    for other in [
        line(2).replace("m.2", "changed"),
        line(2)
            .replace("e2", "another")
            .replace("seqNum=2", "seqNum=4"),
        line(4).replace("e4", "e2"),
        line(4).replace("seqNum=4", "seqNum=3"),
    ] {
        (client.error(APPEND_STREAM, &other)).assert_is(CONFLICT, "aggregate_identity_conflict");
    }
    let ahead = line(5).replace("seqNum=5", "seqNum=4");
    (client.error(APPEND_STREAM, &ahead)).assert_is(CONFLICT, "version_conflict current=3");
    (client.error(APPEND_STREAM, &event_line("m", 4))).assert_is(VALIDATION, "missing_event_id");
    let published = client.try_publish(&Batch::of("t", 0, ["x"]).acks("all"));
    (published.unwrap_err()).assert_is(VALIDATION, "aggregate_publish_requires_append_stream");
    let events = read(&mut client, READ_STREAM, "key=m").1;
    assert_eq!(
        (versions(&events), &*events[2].event_id),
        (vec![1, 2, 3], "e3")
    );
    assert_eq!(
        events[0].payload_digest,
        "9ef2752950bb06e242332e310fa66b63c115ca0203db61165c5ee5710f72dc8c"
    );
}

#[test]
fn a_proof_holds_until_retention_takes_the_first_event() {
    let (_broker, mut client) = start(1, &format!("{SETTINGS} retention_bytes=1000"));
    let refusal = |client: &mut Client, command, fields: &str| {
        client.error(command, &format!("topic=t match_id=m {fields}"))
    };
    refusal(&mut client, PROOF, "").assert_is(CONFLICT, "aggregate_proof_proof_unavailable");
    (1..=3).for_each(|version| drop(client.ok(APPEND_STREAM, &line(version))));
    let proof = json_after(&mut client, PROOF, "partition=0 expected_last_sequence=3");
    let expected = json!({
        "topic": "t", "partition": 0, "match_id": "m", "status": "complete", "proof_hwm": 3,
        "earliest_retained_sequence": 1, "latest_retained_sequence": 3, "event_count": 3,
        "first_offset": 0, "last_offset": 2, "first_event_id": "e1", "last_event_id": "e3",
        "sequence_complete": true, "retention_complete_from_sequence_one": true,
    });
    assert_eq!(proof, expected);
    let event = json!({
        "offset": 1, "match_id": "m", "event_sequence": 2, "event_id": "e2", "event_type": "Move",
        "payload": "m.2",
    });
    let range = json_after(&mut client, RANGE_READ, "from_sequence=2 to_sequence=2");
    assert_eq!(range, json!({ "proof": proof, "events": [event] }));
    for (command, fields, code) in [
        (
            PROOF,
            "expected_last_sequence=4",
            "aggregate_proof_sequence_gap",
        ),
        (
            RANGE_READ,
            "from_sequence=2 to_sequence=4",
            "aggregate_range_incomplete",
        ),
        (
            RANGE_READ,
            "from_sequence=1 to_sequence=3 max_records=2",
            "aggregate_range_incomplete",
        ),
    ] {
        refusal(&mut client, command, fields).assert_is(CONFLICT, code);
    }
    refusal(&mut client, PROOF, "partition=1").assert_is(VALIDATION, "invalid_partition");

    expire(&mut client);
    let error = refusal(&mut client, PROOF, "");
    error.assert_is(CONFLICT, "aggregate_proof_retention_gap");
    assert_eq!(
        error.fields["proof"].parse::<Value>().unwrap()["event_count"],
        0
    );
}

#[test]
fn an_event_whose_sequence_was_passed_over_is_not_called_stored() {
    let broker = Setup::new().set("broker.producer_expiry", "1s").start();
    let mut client = broker.client();
    client.create_with("t", 1, &format!("event_sourcing=true {SETTINGS}"));
    client.ok(APPEND_STREAM, &line(1));
    crate::support::eventually("the expiry", || broker.metric("millrace_producers") == 0.0);
    let broker = broker.stop().unset("broker.producer_expiry").start();
    let mut client = broker.client();
    client.ok(APPEND_STREAM, &line(2).replace("seqNum=2", "seqNum=3"));
    let late = line(3).replace("seqNum=3", "seqNum=2");
    (client.error(APPEND_STREAM, &late)).assert_is(CONFLICT, "idempotency_gap");
}
