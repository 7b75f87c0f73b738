//! FETCH_RECORDS in a session, raw and through the Rust client.

use millrace_client::{ConsumerConfig, Start, UserOptions};
use millrace_model::batch::BatchBuilder;

use super::*;
use crate::security::{self, connect, log_in, token_of, with_users};
use crate::support::kafka::batch;

const NOT_FOUND: &str = "fetch_session_not_found";

#[test]
fn a_wait_passes_what_its_filter_refuses_and_reports_how_far_it_got() {
    let (broker, mut client) = start(40);
    let mut reader = WireReader {
        tags: "A",
        ..WireReader::new(broker.client(), from_start(0..40))
    };
    assert_eq!(reader.fetch().unwrap().len(), 40);
    reader.send(30_000);
    for (partition, tag) in [(4, b"B"), (4, b"B"), (6, b"A")] {
        until(&broker, "long_polls", 2);
        let mut tagged = BatchBuilder::new();
        tagged.push(1000, None, Some(b"v"), &[(b"millrace-tag", Some(tag))]);
        client.produce("t", partition, &tagged.finish());
    }
    let parts = reader
        .receive()
        .unwrap()
        .into_iter()
        .map(|(partition, part)| {
            let (range, records) = part.unwrap();
            (partition, range.next_offset, batches(&records).count())
        });
    assert_eq!(Vec::from_iter(parts), [(4, 2, 0), (6, 1, 1)]);
    assert_eq!(reader.fetch(), Ok(WireParts::new()));
}

#[test]
fn a_session_keeps_no_name_that_is_too_long_for_a_topic() {
    let (broker, _client) = start(1);
    let mut client = broker.client();
    for (bytes, is_kept) in [(249, true), (250, false)] {
        let (topic, mut payload) = ("n".repeat(bytes), Vec::new());
        let mut fetch = wire_fetch(&[(0, 0)], 0, "");
        fetch.partitions[0].topic = &topic;
        let request = SessionFetch {
            id: 0,
            epoch: 0,
            forgotten: Vec::new(),
            fetch,
        };
        request.encode(&mut payload);
        client.try_send(Command::FETCH_RECORDS.0, payload).unwrap();
        let reply = client.receive().outcome().unwrap();
        let (id, rest) = decode_session_reply(&reply).unwrap();
        assert_eq!(id > 0, is_kept);
        assert!(wire_parts(rest)[&0].is_err());
    }
}

#[test]
fn a_session_that_holds_mostly_forgotten_partitions_ends_and_gives_its_memory_back() {
    let (broker, _client) = start(1);
    let mut reader = WireReader::new(broker.client(), from_start([0]));
    let ended = (1..30).find_map(|round| {
        reader.offsets = from_start((100 * round..100 * (round + 1)).chain([0]));
        reader.fetch().err()
    });
    assert_eq!(ended.as_deref(), Some("fetch_session_not_found"));
    until(&broker, "fetch_session_bytes", 0);
}

#[test]
fn a_session_is_only_for_its_next_epoch_and_for_the_user_who_opened_it() {
    let broker = with_users(Setup::new(), &[("root", "*")]).start();
    let root = connect(&broker, "root");
    root.add_user(
        "ann",
        &token_of("ann"),
        &UserOptions::permitting(["topic.read"]),
    )
    .unwrap();
    root.create_topic("t", security::listing("root", "root"))
        .unwrap();
    let mut reader = WireReader::new(log_in(broker.client(), "root"), from_start([0]));
    reader.fetch().unwrap();
    reader.epoch += 1;
    assert_eq!(reader.fetch().unwrap_err(), NOT_FOUND);
    reader.epoch -= 1;
    assert_eq!(reader.fetch(), Ok(WireParts::new()));

    reader.client = log_in(reader.client, "ann");
    assert_eq!(reader.fetch().unwrap_err(), NOT_FOUND);
    let refused = WireReader::new(reader.client, from_start([0]))
        .fetch()
        .unwrap();
    assert_eq!(refused[&0], Err("NOT_AUTHORIZED_FOR_TOPIC".into()));
}

#[test]
fn the_rust_client_reads_each_record_once_through_seeks_and_a_kill_and_asks_for_no_idle_partition()
{
    let (mut broker, _) = start(200);
    let client =
        millrace_client::blocking::Client::connect(security::config(&broker, None)).unwrap();
    let mut consumer = client.consumer(ConsumerConfig::default());
    consumer.assign_topic("t", Start::Earliest).unwrap();
    let next = |consumer: &mut millrace_client::blocking::Consumer| {
        let records = crate::support::wait_for("a record", || {
            Some(consumer.fetch().unwrap()).filter(|it| !it.is_empty())
        });
        Vec::from_iter(
            records
                .iter()
                .map(|record| (record.partition, record.offset)),
        )
    };
    for life in 0..2 {
        let mut producer = broker.kafka();
        for partition in 0..50 {
            producer.produce("t", partition * 3, &batch(&["v"]));
            assert_eq!(next(&mut consumer), [(partition as u32 * 3, life)]);
        }
        let received = broker.metric("millrace_received_bytes_total");
        assert!(received < 50.0 * 1000.0, "{received}");
        assert!(broker.metric("millrace_session_partitions_read_total") < 1000.0);
        consumer.assign("t", 3, life);
        assert_eq!(next(&mut consumer), [(3, life)]);
        broker = broker.kill().start();
    }
}
