//! Commits, and where reads start.

use super::*;
use crate::support::payload::class::*;

#[test]
fn a_commit_never_falls_and_a_batch_is_all_or_nothing() {
    let (_broker, mut client) = start(2);
    let member = Member::join(&mut client, "g", "m");
    for _ in 0..2 {
        let reply = client.ok(COMMIT_OFFSET, &member.says("partition=1 offset=5"));
        assert_eq!(reply.line, "OK");
    }
    for (offsets, class, code) in [
        ("P0:9,P1:4", CONFLICT, "offset_regression"),
        ("P0:9,P2:9", NOT_FOUND, "partition_not_found"),
        ("P0:9,P0:9", VALIDATION, "invalid_batch_commit_entry"),
        ("P0:9,P1:-1", VALIDATION, "invalid_batch_commit_entry"),
        ("P0:9,", VALIDATION, "invalid_batch_commit_entry"),
        ("", VALIDATION, "missing_offsets"),
    ] {
        let error = client.error(BATCH_COMMIT, &member.says(&format!("offsets={offsets}")));
        error.assert_is(class, code);
    }
    assert_eq!([0, 1].map(|at| committed(&mut client, "g", at)), [0, 5]);

    assert_eq!(member.commit(&mut client, "P0:2,P1:6").line, "OK batched=2");
    client
        .ok(BATCH_COMMIT, &member.says("P0:3"))
        .assert_has("batched=1");
    assert_eq!([0, 1].map(|at| committed(&mut client, "g", at)), [3, 6]);
    assert_eq!(committed(&mut client, "other", 1), 0);
}

#[test]
fn a_read_starts_at_the_later_of_its_offset_and_the_commit() {
    let (broker, mut client) = start(1);
    append(&mut client, 0, 9);
    let member = Member::join(&mut client, "g", "m");
    let first = |client: &mut Client, more: &str| {
        client.consume(&format!("topic=t partition=0 batch=1 {more}"))[0].offset
    };
    assert_eq!(first(&mut client, "group=g offset=0"), 0);
    member.commit(&mut client, "P0:4");
    assert_eq!(first(&mut client, "group=g offset=1"), 4);
    assert_eq!(first(&mut client, "group=g offset=6"), 6);
    assert_eq!(first(&mut client, "group=g offset=0"), 4);
    assert_eq!(first(&mut client, "group=h offset=0"), 0);
    assert_eq!(committed(&mut client, "g", 0), 4, "reading never commits");

    for (more, start) in [("", 4), ("autoOffsetReset=latest", 4), ("offset=7", 7)] {
        let mut stream = broker.client();
        stream.send(STREAM, &format!("topic=t partition=0 group=g {more}"));
        let payloads = std::iter::repeat_with(|| stream.receive().outcome().unwrap());
        let data = payloads
            .take(100)
            .find(|payload| !payload.is_empty())
            .unwrap();
        assert_eq!(Batch::decode(&data).records[0].offset, start, "{more}");
    }
}

#[test]
fn a_reader_that_goes_on_from_its_last_reply_does_not_ask_the_groups_core_again() {
    const POLLS: u64 = 200;
    let (broker, mut client) = start(1);
    append(&mut client, 0, POLLS);
    // Of so many groups, some live on the core that the partition does not.
    let groups = ["a", "b", "c", "d", "e", "f", "g", "h"];
    let mut hops = |step: u64| {
        let before = broker.metric("millrace_mesh_requests_total");
        for group in groups {
            for offset in (0..POLLS).map(|poll| poll * step) {
                let line = format!("topic=t partition=0 batch=1 group={group} offset={offset}");
                assert_eq!(client.consume(&line)[0].offset, offset);
            }
        }
        broker.metric("millrace_mesh_requests_total") - before
    };
    let (continuing, repeating) = (hops(1), hops(0));
    assert!(
        continuing < POLLS as f64 && repeating >= POLLS as f64,
        "{continuing} {repeating}"
    );
}

#[test]
fn an_idle_group_can_be_reset_either_way_and_deleted_but_a_live_one_cannot() {
    let (_broker, mut client) = start(2);
    append(&mut client, 0, 5);
    append(&mut client, 1, 3);
    let member = Member::join(&mut client, "g", "m");
    member.commit(&mut client, "P0:4,P1:1");
    for command in [RESET_GROUP, DELETE_GROUP] {
        let error = client.error(command, "group=g topic=t to=earliest");
        error.assert_is(CONFLICT, "group_in_use group=g protocol=wire");
    }
    client.ok(LEAVE_GROUP, &member.says(""));
    client
        .error(RESET_GROUP, "group=g topic=t to=5")
        .assert_is(CONFLICT, "OFFSET_OUT_OF_RANGE partition=1 latest=3");
    for (target, expected) in [
        ("to=2 partition=1", [4, 2]),
        ("to=earliest", [0, 0]),
        ("to=latest", [5, 3]),
    ] {
        client.json(RESET_GROUP, &format!("group=g topic=t {target}"));
        assert_eq!([0, 1].map(|at| committed(&mut client, "g", at)), expected);
    }
    client
        .ok(DELETE_GROUP, "group=g")
        .assert_has("deleted=true");
    assert_eq!(committed(&mut client, "g", 0), 0);
    client.ok(LIST_GROUPS, "").assert_has("count=0");
}
