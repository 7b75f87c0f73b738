//! What the broker remembers of producers: it says "stored" only of what is, and forgets none that
//! is active.

use kafka_protocol::messages::{InitProducerIdRequest, TransactionalId};
use millrace_client::blocking::Client;
use millrace_client::{Config, TopicOptions};
use millrace_wire::v2::Command;
use millrace_wire::v2::extension::PublishRecords;

use crate::stock_clients::driver::Library;
use crate::support::command::{DELETE, PUBLISH};
use crate::support::kafka::{self, Kafka, builder, values};
use crate::support::{Batch, Broker, Setup, assert_mentions, eventually};

const OUT_OF_ORDER: i16 = 45;
const POLICY_VIOLATION: i16 = 44;

/// Each record's value is its sequence.
fn numbered(id: i64, sequences: std::ops::Range<i32>) -> Vec<u8> {
    let texts = Vec::from_iter(sequences.clone().map(|sequence| sequence.to_string()));
    let mut builder = builder(&texts);
    builder.set_producer(id, 0, sequences.start);
    builder.finish()
}

fn code(client: &mut Kafka, batch: &[u8]) -> i16 {
    client.try_produce("t", 0, batch).error_code
}

fn await_expiry(broker: &Broker) {
    eventually("the expiry", || broker.metric("millrace_producers") == 0.0);
}

#[test]
fn a_second_batch_cannot_overtake_a_first_that_found_no_topic() {
    let broker = Setup::new().start();
    let (mut client, mut other) = (broker.kafka(), broker.kafka());
    assert_eq!(code(&mut client, &numbered(7, 0..2)), 3);
    other.create("t", 1, &[]);
    assert_eq!(code(&mut client, &numbered(7, 2..3)), OUT_OF_ORDER);
    // Nor with another producer's records there, on a connection that never saw the first.
    other.produce("t", 0, &numbered(8, 0..1));
    let broker = broker.kill().start();
    let mut client = broker.kafka();
    assert_eq!(code(&mut client, &numbered(7, 2..3)), OUT_OF_ORDER);
    client.produce("t", 0, &numbered(7, 0..2));
    client.produce("t", 0, &numbered(7, 2..3));
    assert_eq!(values(&client.fetch("t", 0, 0)), ["0", "0", "1", "2"]);
}

#[test]
fn nor_a_first_that_was_refused_where_its_producer_may_have_been_forgotten() {
    let broker = Setup::new().set("broker.producer_expiry", "1s").start();
    let mut client = broker.kafka();
    client.create("t", 1, &[]);
    (0..200).for_each(|id| _ = client.produce("t", 0, &numbered(id * 65, 0..1)));
    await_expiry(&broker);
    let mut damaged = numbered(7, 0..2);
    *damaged.last_mut().unwrap() ^= 1;
    assert_eq!(code(&mut client, &damaged), 2);
    assert_eq!(code(&mut client, &numbered(7, 2..3)), OUT_OF_ORDER);
    assert_eq!(client.produce("t", 0, &numbered(7, 0..2)), 200);
    assert_eq!(client.produce("t", 0, &numbered(7, 2..3)), 202);
}

#[test]
fn a_producer_that_outlives_its_topic_goes_on_at_its_sequence_but_none_overtakes_a_first_batch() {
    let broker = Setup::new().shards(1).start();
    let (mut client, mut wire) = (broker.kafka(), broker.client());
    client.create("t", 1, &[]);
    client.produce("t", 0, &numbered(7, 0..2));
    wire.ok(DELETE, "topic=t");
    assert_eq!(code(&mut client, &numbered(8, 0..1)), 3);
    client.create("t", 1, &[]);
    assert_eq!(client.produce("t", 0, &numbered(7, 2..3)), 0);
    assert_eq!(code(&mut client, &numbered(8, 1..2)), OUT_OF_ORDER);
}

#[test]
fn librdkafka_goes_on_in_a_topic_that_was_made_again() {
    goes_on_in_a_topic_that_was_made_again("librdkafka");
}

#[test]
fn so_does_javas_producer() {
    goes_on_in_a_topic_that_was_made_again("java");
}

fn goes_on_in_a_topic_that_was_made_again(library: &'static str) {
    let Some(library) = Library::install(library) else {
        return;
    };
    let broker = Setup::new().start();
    let (bootstrap, mut client) = (broker.listener("kafka").unwrap(), broker.client());
    client.create("t", 1);
    let arguments = ["produce", &bootstrap.to_string(), "t"];
    let mut producer = library.start(&arguments, &["enable.idempotence=true"]);
    for (sent, value) in (1..).zip(["old", "new"]) {
        client.ok(DELETE, "topic=t");
        client.create("t", 1);
        producer.send(&format!("1\tk\t{value}\t"));
        eventually("the acknowledgement", || {
            assert_eq!(producer.said("failed"), [""; 0]);
            producer.said("ack").len() == sent
        });
        assert_eq!(client.read_text("t", 0), [value]);
    }
}

#[test]
fn a_kafka_batch_that_reuses_sequences_is_no_retry() {
    let broker = Setup::new().start();
    let mut client = broker.kafka();
    client.create("t", 1, &[]);
    (0..7).for_each(|n| _ = client.produce("t", 0, &numbered(7, 2 * n..2 * n + 2)));
    let broker = broker.stop().start();
    let mut client = broker.kafka();
    for reused in [13..14, 12..13, 11..14, 10..14, 0..2] {
        let batch = numbered(7, reused.clone());
        assert_eq!(code(&mut client, &batch), OUT_OF_ORDER, "{reused:?}");
    }
    assert_eq!(client.produce("t", 0, &numbered(7, 4..6)), 4);
}

#[test]
fn a_sequence_that_was_passed_over_is_never_called_stored() {
    let broker = Setup::new().set("broker.producer_expiry", "2s").start();
    let mut client = broker.client();
    client.create("t", 1);
    let batch =
        |name: &str, first, count| Batch::of("t", 0, vec!["v"; count]).idempotent(name, 0, first);
    (0..400).for_each(|n| _ = client.publish(&batch(&format!("p{n}"), 1, 1)));
    await_expiry(&broker);
    // All in one go, so that the new producers do not expire in between.
    let timer = |sequence| {
        let mut records = millrace_model::batch::BatchBuilder::new();
        let delay = (&b"millrace-delay-ms"[..], Some(&b"3600000"[..]));
        records.push(0, None, Some(b"v"), &[delay]);
        let request = PublishRecords {
            topic: "t",
            partition: 0,
            acks: millrace_client::Acks::All,
            idempotent: true,
            producer: millrace_wire::v2::Producer {
                id: "timers",
                epoch: 0,
                sequence,
            },
            batch: &records.finish(),
        };
        let mut payload = Vec::new();
        request.encode(&mut payload);
        (Command::SCHEDULE_RECORDS.0, payload)
    };
    let plain = |first, count| (PUBLISH, batch("new", first, count).encode());
    let requests = [
        plain(2, 1),
        plain(1, 1),
        plain(1, 2),
        plain(1, 3),
        timer(2),
        timer(1),
    ];
    for (command, payload) in requests {
        client.try_send(command, payload).unwrap();
    }
    let refusals = [(); 6].map(|()| client.receive().outcome().err().map(|it| it.code));
    let gap = Some("idempotency_gap");
    assert_eq!(
        refusals.each_ref().map(Option::as_deref),
        [None, gap, gap, gap, None, gap]
    );
    assert_eq!(client.offsets("t", 0).end, 401);
}

#[test]
fn a_new_producer_is_refused_at_the_limit_and_the_active_ones_are_kept() {
    let key = "broker.max_producers";
    let broker = Setup::new().shards(1).set(key, 2).start();
    let (mut wire, mut client) = (broker.client(), broker.kafka());
    client.create("t", 3, &[]);
    let named = |name, partition| Batch::of("t", partition, ["v"]).idempotent(name, 0, 1);
    for _ in 0..2 {
        for partition in 0..3 {
            assert_eq!(client.produce("t", partition, &numbered(7, 0..1)), 0);
            assert_eq!(wire.publish(&named("a", partition)), 1);
        }
        let refused = client.try_produce("t", 0, &numbered(8, 0..1));
        assert_eq!(refused.error_code, POLICY_VIOLATION);
        assert_mentions(&refused.error_message.unwrap(), &[key]);
        let refused = wire.try_publish(&named("b", 0)).unwrap_err();
        assert_eq!(
            (&*refused.code, &*refused.fields["limit"]),
            ("limit_exceeded", key)
        );
    }
    assert_eq!(wire.publish(&Batch::of("t", 0, ["anonymous"])), 2);
    let reached = format!("millrace_limit_reached_total{{limit=\"{key}\"}}");
    assert_eq!(broker.metric(&reached), 4.0);
    assert_eq!(broker.metric("millrace_refused_producers_total"), 4.0);
}

#[test]
fn a_lane_remembers_132_producers_on_1000_partitions() {
    let broker = Setup::new()
        .shards(1)
        .set("broker.memory", "256MiB")
        .set("store.segment_size", "32MiB")
        .start();
    let admin = Client::connect(Config::new([broker.address()])).unwrap();
    admin
        .create_topic("t", TopicOptions::new().partitions(1000))
        .unwrap();
    let mut client = broker.kafka();
    for id in (0..132).chain([0]) {
        let mut request = kafka::produce("t", 0, &numbered(id, 0..1));
        let partitions = &mut request.topic_data[0].partition_data;
        *partitions = Vec::from_iter((0..1000).map(|it| partitions[0].clone().with_index(it)));
        for answer in &client.call(10, &request).responses[0].partition_responses {
            assert_eq!((answer.error_code, answer.base_offset), (0, id));
        }
    }
    assert_eq!(broker.metric("millrace_producers"), 132_000.0);
}

#[test]
fn a_new_transactional_id_is_refused_at_the_limit_and_the_active_ones_are_kept() {
    let broker = Setup::new()
        .shards(1)
        .set("store.segment_size", "32MiB")
        .start();
    let init = |id: &str| {
        InitProducerIdRequest::default()
            .with_transactional_id(Some(TransactionalId(kafka::text(id))))
            .with_transaction_timeout_ms(60_000)
    };
    // A connection's requests take turns, and many connections share a write.
    let mut clients = Vec::from_iter((0..256).map(|_| broker.kafka()));
    let first = clients[0].call(4, &init("0"));
    for round in 0..128 {
        let numbers = (256 * round..).zip(&mut clients);
        let sent = Vec::from_iter(numbers.map(|(id, it)| it.send(4, &init(&id.to_string()))));
        for (client, sent) in clients.iter_mut().zip(sent) {
            assert_eq!(client.receive(sent).error_code, 0);
        }
    }
    assert_eq!(
        clients[0].call(4, &init("new")).error_code,
        POLICY_VIOLATION
    );
    broker.wait_for_log("the limit of 32768 on a lane's transactional ids");
    assert_eq!(
        broker.metric("millrace_refused_transactional_ids_total"),
        1.0
    );
    let again = clients[0].call(4, &init("0"));
    assert_eq!(
        (again.producer_id, again.producer_epoch),
        (first.producer_id, 2)
    );
}
