//! The transaction commands of Wire v2.

use super::*;
use crate::support::command::*;
use crate::support::payload::class::*;
use crate::support::{Batch, assert_mentions, eventually};

fn status(client: &mut Client, id: &str) -> Fields {
    client.ok(TXN_STATUS, &format!("transactional_id={id}"))
}

/// Returns the fields that name the new member of `g`.
fn join(client: &mut Client, name: &str) -> String {
    let reply = client.ok(JOIN_GROUP, &format!("topic=t group=g member={name}"));
    let (member, generation) = (&reply["member"], &reply["generation"]);
    format!("topic=t group=g member={member} generation={generation}")
}

fn committed(client: &mut Client) -> String {
    client.ok(FETCH_OFFSET, "topic=t partition=0 group=g")["offset"].into()
}

/// The Go and Python SDKs open a connection for each command, and Go starts an epoch for each
/// transaction.
#[test]
fn the_sequence_of_the_sdks_commits_records_and_offsets_together() {
    let (broker, mut client) = start();
    let member = join(&mut client, "a");
    let mut producer_id = None;
    for (epoch, value) in ["first", "second"].into_iter().enumerate() {
        let init = broker.client().ok(INIT_PRODUCER_ID, "transactional_id=x");
        let number = producer_id.get_or_insert(init["producerId"].to_owned());
        let fields = format!("transactional_id=x producerId={number} epoch={epoch}");
        assert_eq!(init.line, format!("OK {fields}"));
        let call = |command, more: &str| {
            broker
                .client()
                .ok(command, &format!("{fields} {more}"))
                .line
        };
        assert_eq!(
            call(BEGIN_TXN, ""),
            format!("OK transactional_id=x state=open producerId={number} epoch={epoch}")
        );
        for partition in 0..2 {
            assert_eq!(
                call(
                    TXN_PUBLISH,
                    &format!("topic=t partition={partition} seqNum=1 message={value}")
                ),
                format!(
                    "OK transactional_id=x appended=true topic=t partition={partition} state=open"
                )
            );
        }
        let offsets = format!("{member} offsets=P0:{}", epoch + 1);
        assert_eq!(
            call(SEND_OFFSETS_TO_TXN, &offsets),
            "OK transactional_id=x staged_offsets=1"
        );
        status(&mut client, "x")
            .assert_has("mode=exactly_once state=open messages=2 participants=3 offsets=1");
        assert_eq!(client.read_all("t", 0).len(), epoch);
        assert_eq!(committed(&mut client), epoch.to_string());

        for _ in 0..2 {
            assert_eq!(
                call(END_TXN, "result=commit"),
                "OK transactional_id=x state=committed messages=2 offsets=1"
            );
        }
        assert_eq!(committed(&mut client), (epoch + 1).to_string());
        status(&mut client, "x").assert_has("state=committed messages=2 offsets=1");
    }
    (0..2).for_each(|partition| assert_committed(&broker, partition, &["first", "second"]));
}

#[test]
fn readers_stop_at_an_open_transaction_and_pass_aborted_records_and_markers() {
    let (broker, mut client) = start();
    client.publish(&Batch::of("t", 0, ["before"]));
    let (mut kept, mut dropped) = (Txn::begin(&mut client, "k"), Txn::begin(&mut client, "d"));
    dropped.publish(&mut client, 0, "dropped");
    kept.publish(&mut client, 0, "kept");
    client.publish(&Batch::of("t", 0, ["after"]));
    kept.end(&mut client, "commit");
    assert_committed(&broker, 0, &["before"]);
    let offsets = client.ok(LIST_OFFSETS, "topic=t partition=0");
    assert_eq!(&offsets["offsets"], "P0:earliest=0:latest=1:leo=5:hwm=5");

    let (mut poller, mut streamer) = (broker.client(), broker.client());
    poller.send(
        CONSUME,
        "topic=t partition=0 offset=1 member=m wait_ms=30000",
    );
    streamer.open_stream("topic=t partition=0 offset=1 group=s");
    assert_eq!(
        dropped.end(&mut client, "abort").line,
        "OK transactional_id=d state=aborted"
    );
    let streamed = Batch::decode(&streamer.stream_event().payload).records;
    for records in [poller.receive_records(), streamed] {
        let seen = records.iter().map(|it| (it.offset, &*it.transactional_id));
        assert_eq!(Vec::from_iter(seen), [(2, "k"), (3, "")]);
    }
    assert_committed(&broker, 0, &["before", "kept", "after"]);
    assert_eq!(
        broker.cli(&["consume", "t"], b"").success(),
        "before\nkept\nafter\n"
    );
    client.send(BROWSE_MESSAGES, "topic=t partition=0 from_offset=1");
    let page: serde_json::Value = serde_json::from_slice(&client.receive().payload).unwrap();
    assert_eq!(
        (&page["next_offset"], &page["has_more"]),
        (&6.into(), &false.into())
    );
    assert_eq!(client.receive_records().len(), 2);

    // Python's default for this field is read_uncommitted.
    let line = "topic=t partition=0 offset=1";
    assert_eq!(
        client
            .consume(&format!("{line} isolation_level=read_uncommitted"))
            .len(),
        2
    );
    let all = client.consume(&format!("{line} isolation=read_uncommitted"));
    let states = all
        .iter()
        .map(|it| (&*it.transaction_state, &*it.transaction_marker));
    assert_eq!(
        Vec::from_iter(states),
        [
            ("aborted", ""),
            ("committed", ""),
            ("", ""),
            ("committed", "commit"),
            ("aborted", "abort")
        ]
    );
    assert_eq!(all[4].value, b"__cursus_txn_control_marker__");
    assert_eq!(all[4].control_type, "transaction");
}

#[test]
fn a_new_epoch_fences_the_old_and_no_late_request_joins_its_transaction() {
    let (broker, mut client) = start();
    let member = join(&mut client, "a");
    let mut old = Txn::begin(&mut client, "x");
    old.publish(&mut client, 0, "old");
    let mut new = Txn::begin(&mut client, "x");
    new.publish(&mut client, 0, "new");
    for (command, more) in [
        (TXN_PUBLISH, old.next(0, "late")),
        (TXN_PUBLISH, old.next(1, "late")),
        (SEND_OFFSETS_TO_TXN, format!("{member} offsets=P0:1")),
        (END_TXN, "result=commit".into()),
        (END_TXN, "result=abort".into()),
        (BEGIN_TXN, String::new()),
    ] {
        let fenced = "producer_fenced transactional_id=x current_epoch=1 requested_epoch=0";
        old.error(&mut client, command, &more)
            .assert_is(FENCING, fenced);
    }
    new.end(&mut client, "commit")
        .assert_has("messages=1 offsets=0");
    let late = new.next(0, "late");
    (new.error(&mut client, TXN_PUBLISH, &late)).assert_is(VALIDATION, "transaction_not_open");
    assert_committed(&broker, 0, &["new"]);
    assert_eq!(client.offsets("t", 1), 0..0);
}

#[test]
fn wrong_states_and_fields_get_typed_errors_and_change_nothing() {
    let (broker, mut client) = start();
    let client = &mut client;
    client
        .error(TXN_STATUS, "txn=x")
        .assert_is(NOT_FOUND, "transaction_not_found");
    client
        .error(END_TXN, "txn=x producer_id=1 epoch=0")
        .assert_is(NOT_FOUND, "transaction_not_found");
    for (line, code) in [
        (String::new(), "missing_transactional_id"),
        (
            format!("txn={}", "x".repeat(256)),
            "invalid_transactional_id",
        ),
        ("txn=x timeout_ms=3600001".into(), "invalid_timeout_ms"),
        ("txn=x timeout_ms=0".into(), "invalid_timeout_ms"),
    ] {
        client
            .error(INIT_PRODUCER_ID, &line)
            .assert_is(VALIDATION, code);
    }
    let mut txn = Txn::init(client, "x", "timeout_ms=900000");
    let first = txn.next(0, "a");
    txn.error(client, TXN_PUBLISH, &first)
        .assert_is(VALIDATION, "transaction_not_open");
    txn.error(client, END_TXN, "")
        .assert_is(VALIDATION, "transaction_not_open");
    txn.ok(client, BEGIN_TXN, "");
    let used = "producer_reinitialization_required transactional_id=x epoch=0";
    txn.error(client, BEGIN_TXN, "").assert_is(CONFLICT, used);
    client
        .error(END_TXN, "txn=x producerId=7 epoch=0")
        .assert_is(VALIDATION, "invalid_producer_id");
    for (command, more, class, code) in [
        (
            TXN_PUBLISH,
            "topic=t message=a",
            VALIDATION,
            "missing_seq_num",
        ),
        (
            TXN_PUBLISH,
            "topic=t message=a seqNum=0",
            VALIDATION,
            "invalid_seq_num",
        ),
        (
            TXN_PUBLISH,
            "topic=t seqNum=1",
            VALIDATION,
            "missing_message",
        ),
        (
            TXN_PUBLISH,
            "topic=u message=a seqNum=1",
            NOT_FOUND,
            "topic_not_found",
        ),
        (
            TXN_PUBLISH,
            "topic=t message=a seqNum=1 partition=2",
            NOT_FOUND,
            "partition_not_found",
        ),
        (
            SEND_OFFSETS_TO_TXN,
            "topic=t group=g member=m generation=1 offsets=0:1",
            VALIDATION,
            "invalid_txn_offsets",
        ),
        (
            SEND_OFFSETS_TO_TXN,
            "topic=t group=g member=m generation=1 offsets=P0:1",
            NOT_FOUND,
            "group_not_found",
        ),
        (
            END_TXN,
            "result=maybe",
            VALIDATION,
            "invalid_transaction_result",
        ),
    ] {
        txn.error(client, command, more).assert_is(class, code);
    }
    status(client, "x").assert_has("state=open messages=0 participants=0");

    // Sequence numbers need only rise, and a repeat is stored once, wherever the broker put it.
    for sequence in [3, 3, 7, 3, 7] {
        txn.ok(
            client,
            TXN_PUBLISH,
            &format!("topic=t partition=-1 seqNum={sequence} message=m"),
        );
    }
    client
        .error(DELETE, "topic=t")
        .assert_is(CONFLICT, "topic_delete_blocked transactional_id=x");
    txn.end(client, "commit").assert_has("messages=2");
    txn.error(client, END_TXN, "result=abort")
        .assert_is(CONFLICT, "transaction_already_committed");
    let txn = Txn::begin(client, "x");
    txn.end(client, "abort");
    txn.error(client, END_TXN, "")
        .assert_is(CONFLICT, "transaction_aborted");
    assert_eq!(broker.cli(&["consume", "t"], b"").success(), "m\nm\n");
    client.ok(DELETE, "topic=t");
}

#[test]
fn a_rebalance_before_the_end_refuses_the_commit() {
    let (broker, mut client) = start();
    let member = join(&mut client, "a");
    let mut txn = Txn::begin(&mut client, "x");
    txn.publish(&mut client, 0, "output");
    txn.ok(
        &mut client,
        SEND_OFFSETS_TO_TXN,
        &format!("{member} offsets=P0:5"),
    );
    join(&mut client, "b");
    txn.error(&mut client, END_TXN, "")
        .assert_is(FENCING, "GEN_MISMATCH");
    status(&mut client, "x").assert_has("state=open");
    txn.end(&mut client, "abort");
    assert_eq!(committed(&mut client), "0");
    assert_committed(&broker, 0, &NOTHING);
}

#[test]
fn an_open_transaction_times_out_and_frees_its_partitions() {
    let (broker, mut client) = start();
    // On a slow machine the time may be up before the record is in.
    let mut txn = None;
    eventually("a record in a short transaction", || {
        let txn = txn.insert(Txn::init(&mut client, "x", "timeout_ms=500 begin=true"));
        let line = format!("{} {}", txn.next(0, "late"), txn.fields);
        client
            .call(TXN_PUBLISH, crate::support::payload::request_line(&line))
            .is_ok()
    });
    client.publish(&Batch::of("t", 0, ["plain"]));
    eventually("the timeout", || client.read_text("t", 0) == ["plain"]);
    txn.unwrap()
        .error(&mut client, END_TXN, "")
        .assert_is(CONFLICT, "transaction_aborted");
    assert!(broker.metric("millrace_transactions_timed_out_total") >= 1.0);
}

#[test]
fn the_command_line_shows_what_holds_a_partition_back_and_frees_it() {
    let (broker, mut client) = start();
    let run = |line: &str| broker.cli(&Vec::from_iter(line.split(' ')), b"");
    Txn::begin(&mut client, "done").end(&mut client, "commit");
    client.publish(&Batch::of("t", 1, ["before"]));
    let mut txn = Txn::begin(&mut client, "stuck");
    txn.publish(&mut client, 1, "held");
    client.publish(&Batch::of("t", 1, ["after"]));

    let listed = run("txn list").success();
    assert_eq!(listed.lines().count(), 2, "{listed}");
    assert_mentions(&listed, &["stuck  open"]);
    assert_mentions(&run("txn list --all").success(), &["done   committed"]);
    for line in ["txn list --topic t --json", "txn describe stuck --json"] {
        let found: serde_json::Value = serde_json::from_str(&run(line).success()).unwrap();
        assert_eq!(
            (&found["id"], &found["records"]),
            (&"stuck".into(), &1.into())
        );
        let hold = serde_json::json!([{"topic": "t", "partition": 1, "first_offset": 1}]);
        assert_eq!(found["partitions"], hold);
    }
    assert_mentions(
        &run("txn describe stuck").success(),
        &["HOLDS FROM", "t      1          1"],
    );
    assert_eq!(broker.metric("millrace_transactions_joined"), 1.0);

    run("txn abort stuck").success();
    assert_committed(&broker, 1, &["before", "after"]);
    assert_mentions(
        &run("txn describe stuck").success(),
        &["aborted (operator)"],
    );
    txn.error(&mut client, END_TXN, "")
        .assert_is(CONFLICT, "transaction_aborted");
    assert_mentions(
        run("txn abort done").failure(),
        &["transaction_already_committed"],
    );
    assert_mentions(
        run("txn describe none").failure(),
        &["transaction_not_found"],
    );
    assert_eq!(run("txn list --json").success(), "");
}

#[test]
fn a_sequence_that_was_skipped_is_never_taken_for_a_repeat() {
    let (_broker, mut client) = start();
    let txn = Txn::begin(&mut client, "x");
    let record = |sequence| format!("topic=t partition=0 seqNum={sequence} message=m");
    for sequence in (5..40).step_by(2) {
        txn.ok(&mut client, TXN_PUBLISH, &record(sequence));
        let skipped = txn.error(
            &mut client,
            TXN_PUBLISH,
            &record(if sequence == 5 { 4 } else { 6 }),
        );
        skipped.assert_is(CONFLICT, "idempotency_gap");
    }
}
