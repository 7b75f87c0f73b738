//! Events that are appended inside transactions.

use millrace_client::{Config, Event, TransactionConfig, blocking};

use super::*;
use crate::support::payload::class::*;
use crate::support::{WireError, files_under};

const INIT_PRODUCER_ID: u16 = 26;
const BEGIN_TXN: u16 = 27;
const END_TXN: u16 = 30;
const TXN_APPEND_STREAM: u16 = 54;

/// The fields that name an open transaction.
struct Txn(String);

impl Txn {
    fn begin(client: &mut Client, id: &str) -> Self {
        let line = format!("transactional_id={id} timeout_ms=900000");
        let fields = client.ok(INIT_PRODUCER_ID, &line).line.split_off(3);
        client.ok(BEGIN_TXN, &fields);
        Self(fields)
    }

    fn append(
        &self,
        client: &mut Client,
        sequence: u64,
        key: &str,
        version: u64,
    ) -> Result<String, WireError> {
        let event = event_line(key, version).replace(" version", " expected_version");
        let line = format!("{} seqNum={sequence} {event}", self.0);
        let reply = client.call(TXN_APPEND_STREAM, request_line(&line))?;
        Ok(String::from_utf8(reply).unwrap())
    }

    fn end(&self, client: &mut Client, result: &str) {
        client.ok(END_TXN, &format!("{} result={result}", self.0));
    }
}

#[test]
fn a_transaction_reserves_its_streams_through_restarts_and_its_events_count_once_it_commits() {
    let (mut broker, mut client) = start(1, "index_keys=true");
    append(&mut client, "a", 1..=1);
    let txn = Txn::begin(&mut client, "x");
    for _ in 0..2 {
        let reply = txn.append(&mut client, 1, "a", 2).unwrap();
        assert_eq!(
            reply,
            "OK transactional_id=x appended=true topic=t partition=0 version=2 state=open"
        );
    }
    txn.append(&mut client, 2, "a", 3).unwrap();
    txn.append(&mut client, 3, "b", 1).unwrap();
    let rival = Txn::begin(&mut client, "y");
    let matches = |broker: &Broker| {
        broker
            .cli(&["find", "t", "--key", "a"], b"")
            .success()
            .lines()
            .count()
    };
    for stop in [Broker::kill, Broker::stop] {
        broker = stop(broker).start();
        client = broker.client();
        let reserved = "stream_version_reserved topic=t key=a transactional_id=x";
        (client.error(APPEND_STREAM, &event_line("a", 2))).assert_is(CONFLICT, reserved);
        (rival.append(&mut client, 1, "a", 4).unwrap_err()).assert_is(CONFLICT, reserved);
        let behind = txn.append(&mut client, 4, "a", 3).unwrap_err();
        behind.assert_is(CONFLICT, "stream_version_conflict current=3 expected=3");
        assert_eq!((version(&mut client, "a"), matches(&broker)), (1, 1));
        assert_eq!(versions(&read(&mut client, READ_STREAM, "key=a").1), [1]);
    }
    txn.end(&mut client, "commit");
    assert_eq!((version(&mut client, "b"), matches(&broker)), (1, 3));
    append(&mut client, "a", 4..=4);
    (txn.append(&mut client, 4, "a", 5).unwrap_err()).assert_is(VALIDATION, "transaction_not_open");
    let broker = broker.kill().start();
    assert_eq!(
        versions(&read(&mut broker.client(), READ_STREAM, "key=a").1),
        [1, 2, 3, 4]
    );
}

#[test]
fn an_aborted_event_leaves_its_version_free_even_to_a_key_index_that_is_made_again() {
    let (broker, mut client) = start(1, "");
    for id in ["aborted", "fenced"] {
        let txn = Txn::begin(&mut client, id);
        (1..=2).for_each(|version| drop(txn.append(&mut client, version, "a", version).unwrap()));
        match id {
            "aborted" => txn.end(&mut client, "abort"),
            _ => drop(Txn::begin(&mut client, id)),
        }
        assert_eq!(version(&mut client, "a"), 0);
    }
    append(&mut client, "a", 1..=1);
    let setup = broker.stop();
    for file in files_under(&setup.data_dir()) {
        if file.extension().is_some_and(|own| own == "keys") {
            std::fs::remove_file(file).unwrap();
        }
    }
    setup.offline(&["log", "repair"]).success();
    let broker = setup.start();
    let events = read(&mut broker.client(), READ_STREAM, "key=a").1;
    assert_eq!((versions(&events), events[0].offset), (vec![1], 6));
}

#[test]
fn the_rust_client_commits_events_and_records_together() {
    let (broker, mut wire) = start(2, "");
    let client = blocking::Client::connect(Config::new([broker.address().to_string()])).unwrap();
    let mut producer = client
        .transactional_producer("x", TransactionConfig::default())
        .unwrap();
    let mut txn = producer.begin().unwrap();
    for key in ["a", "b"] {
        txn.send("t", millrace_client::Record::new("plain").key(key))
            .unwrap();
        txn.append_event("t", key, 1, Event::new("moved")).unwrap();
    }
    assert_eq!(client.stream_version("t", "a").unwrap(), 0);
    txn.commit().unwrap();
    assert_eq!(["a", "b"].map(|key| version(&mut wire, key)), [1, 1]);
    assert_eq!(wire.read_text("t", 0), ["plain", "moved"]);
}

#[test]
fn an_event_id_is_checked_within_its_transaction_and_kept_only_by_a_commit() {
    let (broker, mut wire) = start(1, "");
    let client = blocking::Client::connect(Config::new([broker.address().to_string()])).unwrap();
    let aborted = Txn::begin(&mut wire, "y");
    let mut send = |sequence: u64, version: u64| {
        let event = format!("topic=t key=a expected_version={version} event_id=e message=lost");
        let line = format!("{} seqNum={sequence} {event}", aborted.0);
        wire.call(TXN_APPEND_STREAM, request_line(&line))
            .map(drop)
            .map_err(|error| error.code)
    };
    let conflict = "aggregate_identity_conflict";
    assert_eq!(
        [send(1, 1), send(2, 1), send(3, 2)],
        [Ok(()), Ok(()), Err(conflict.into())]
    );
    aborted.end(&mut wire, "abort");

    let mut producer = client
        .transactional_producer("x", TransactionConfig::default())
        .unwrap();
    let (mut txn, event) = (producer.begin().unwrap(), || Event::new("kept").id("e"));
    txn.append_event("t", "a", 1, event()).unwrap();
    txn.commit().unwrap();
    assert_eq!(
        client.append_event("t", "a", 1, event()).unwrap().version,
        1
    );
    let reused = client.append_event("t", "a", 2, event()).unwrap_err();
    assert_eq!(
        (reused.code(), version(&mut wire, "a")),
        (Some(conflict), 1)
    );
}
