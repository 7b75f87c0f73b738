//! A client that is over its quota waits, and is neither stored twice nor a burden to others.

use std::net::Shutdown;

use millrace_model::compression::Codec;

use crate::stock_clients::driver::Library;
use crate::support::kafka::{self, batch};
use crate::support::{Batch, Setup, eventually, noise};

#[test]
fn a_write_over_the_quota_is_answered_at_once_with_the_time_to_wait() {
    // Whichever shard keeps the quota's count, and whichever has the connection.
    let broker = Setup::new().start();
    for topic in ["a", "b", "c", "d"] {
        broker.client().create_with(topic, 1, "write_quota=1KB/s");
        let request = kafka::produce(topic, 0, &batch(&[noise(1, 900_000)]));
        let response = broker.kafka().call(10, &request);
        assert_eq!(response.responses[0].partition_responses[0].error_code, 0);
        assert!(
            (700_000..901_000).contains(&response.throttle_time_ms),
            "{response:?}"
        );
    }
    broker.client().create_with("wire", 1, "write_quota=1KB/s");
    assert_eq!(
        broker
            .client()
            .publish(&Batch::of("wire", 0, [noise(1, 900_000)])),
        0
    );
}

#[test]
fn librdkafka_stores_a_record_far_over_the_quota_once() {
    let Some(library) = Library::install("librdkafka") else {
        return;
    };
    let broker = Setup::new().shards(1).start();
    let (bootstrap, mut client) = (broker.listener("kafka").unwrap(), broker.client());
    client.create_with("t", 1, "write_quota=10KB/s");
    let mut producer = library.start(&["produce", &bootstrap.to_string(), "t"], &[]);
    producer.send(&format!("1\tk\t{}\t", "v".repeat(900_000)));
    eventually("the acknowledgement", || !producer.said("ack").is_empty());
    assert!(producer.said("ack")[0].starts_with("0\t0\t0\t"));
    assert_eq!(client.offsets("t", 0), 0..1);
}

#[test]
fn a_write_that_its_client_gave_up_during_a_pause_is_not_stored_unless_it_wants_no_answer() {
    let broker = Setup::new().start();
    let pause = |(topic, acks)| {
        broker.client().create_with(topic, 1, "write_quota=10KB/s");
        let mut client = broker.kafka();
        // At once, so that the client has left before the pause ends on any machine.
        let (mut frames, first) =
            client.frame(10, &kafka::produce(topic, 0, &batch(&[noise(1, 40_000)])));
        let (frame, second) = client.frame(
            10,
            &kafka::produce(topic, 0, &batch(&["late"])).with_acks(acks),
        );
        frames.extend(frame);
        std::io::Write::write_all(&mut client.stream, &frames).unwrap();
        client.stream.shutdown(Shutdown::Write).unwrap();
        assert!(client.receive(first).throttle_time_ms > 0);
        (client, second)
    };
    let [(mut waiting, sent), (mut silent, _)] = [("waiting", -1), ("silent", 0)].map(pause);
    assert_eq!(
        waiting.receive(sent).responses[0].partition_responses[0].error_code,
        7
    );
    assert_eq!(broker.client().offsets("waiting", 0), 0..1);
    silent.assert_closed();
    eventually("the record", || {
        broker.client().offsets("silent", 0) == (0..2)
    });
}

#[test]
fn a_paused_connection_is_not_idle() {
    let broker = Setup::new().set("broker.idle_timeout", "1s").start();
    broker.client().create_with("t", 1, "write_quota=10KB/s");
    let mut client = broker.kafka();
    let sent = [45_000, 1]
        .map(|bytes| client.send(10, &kafka::produce("t", 0, &batch(&[noise(1, bytes)]))));
    let offsets = sent.map(|it| client.receive(it).responses[0].partition_responses[0].base_offset);
    assert_eq!(offsets, [0, 1]);
}

#[test]
fn a_reader_that_leaves_while_over_its_quota_is_not_tried_again() {
    let broker = Setup::new().shards(1).start();
    let mut wire = broker.client();
    wire.create_with("t", 1, "read_quota=100KB/s");
    wire.publish(&Batch::of("t", 0, [noise(1, 900_000)]));
    let mut reader = broker.kafka();
    assert_eq!(kafka::records(&reader.fetch("t", 0, 0)).len(), 1);
    let _unanswered = reader.send(12, &kafka::fetch("t", &[(0, 0)]));
    let throttles = || broker.metric("millrace_read_throttles_total");
    eventually("the read to wait", || throttles() == 1.0);
    drop(reader);
    eventually("its connection to end", || {
        broker.metric("millrace_connections") == 1.0
    });
    assert_eq!(throttles(), 1.0);
}

#[test]
fn a_read_that_expands_a_batch_is_charged_for_what_it_sends() {
    let broker = Setup::new().shards(1).start();
    let mut wire = broker.client();
    wire.create_with("t", 1, "read_quota=100KB/s");
    let plain = batch(&[vec![b'x'; 300_000]]);
    let packed = millrace_model::batch::Batch::parse(&plain)
        .unwrap()
        .recompress(Codec::Zstd, usize::MAX)
        .unwrap();
    assert!(packed.len() < 1000);
    broker.kafka().produce("t", 0, &packed);
    for throttles in [0.0, 1.0] {
        assert_eq!(wire.consume("topic=t partition=0 offset=0").len(), 1);
        assert_eq!(broker.metric("millrace_read_throttles_total"), throttles);
    }
}
