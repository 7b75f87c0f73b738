//! Transactions in the Rust client.

use millrace_client::blocking;
use millrace_client::{Config, GroupConfig, Record, TransactionConfig};

use super::*;
use crate::support::{Batch, PATIENCE, wait_for};

fn connect(broker: &Broker) -> (blocking::Client, blocking::TransactionalProducer) {
    let mut config = Config::new([broker.address().to_string()]);
    config.request_timeout = PATIENCE;
    let client = blocking::Client::connect(config).unwrap();
    let mut config = TransactionConfig::default();
    config.timeout = PATIENCE;
    let producer = client.transactional_producer("x", config).unwrap();
    (client, producer)
}

#[test]
fn a_loop_that_aborts_rewinds_and_meets_a_rebalance_copies_each_record_once() {
    let (broker, mut wire) = start();
    wire.create("in", 1);
    let (client, mut producer) = connect(&broker);
    let join = || {
        client
            .group_consumer("g", &["in"], GroupConfig::default())
            .unwrap()
    };
    let mut consumer = join();
    let mut copy = |consumer: &mut blocking::GroupConsumer| {
        let records = wait_for("input", || {
            Some(consumer.fetch().unwrap()).filter(|it| !it.is_empty())
        });
        let mut transaction = producer.begin().unwrap();
        for record in &records {
            let output = Record::new(record.value.as_ref().unwrap()).partition(1);
            transaction.send("t", output).unwrap();
        }
        transaction.flush().unwrap();
        transaction.send_offsets(consumer).unwrap();
        transaction
    };
    wire.publish(&Batch::of("in", 0, ["a", "b"]));
    copy(&mut consumer).commit().unwrap();
    wire.publish(&Batch::of("in", 0, ["c"]));
    copy(&mut consumer).abort().unwrap();
    consumer.rewind();

    let mut overtaken = copy(&mut consumer);
    join().close().unwrap();
    assert_eq!(overtaken.commit().unwrap_err().code(), Some("GEN_MISMATCH"));
    overtaken.abort().unwrap();
    consumer.rewind();
    copy(&mut consumer).commit().unwrap();

    assert_committed(&broker, 1, &["a", "b", "c"]);
    assert_eq!(client.describe_group("g").unwrap().lag, Some(0));
}

#[test]
fn a_failed_write_bars_the_commit_and_a_fenced_producer_cannot_take_its_id_back() {
    let (broker, _) = start();
    let (_, mut producer) = connect(&broker);
    let mut transaction = producer.begin().unwrap();
    transaction
        .send("t", Record::new("half").partition(0))
        .unwrap();
    let refused = transaction.send("absent", Record::new("v")).unwrap_err();
    assert_eq!(refused.code(), Some("topic_not_found"));
    assert!(
        transaction
            .commit()
            .unwrap_err()
            .to_string()
            .contains("only be aborted")
    );

    // More than its buffer holds, and left open.
    let mut transaction = producer.begin().unwrap();
    for _ in 0..3 {
        transaction
            .send("t", Record::new(&vec![b'x'; 600_000]).partition(0))
            .unwrap();
    }
    let (client, mut successor) = connect(&broker);
    assert_eq!(
        transaction.commit().unwrap_err().code(),
        Some("producer_fenced")
    );
    assert_eq!(
        producer.begin().unwrap_err().code(),
        Some("producer_fenced")
    );

    let mut transaction = successor.begin().unwrap();
    transaction
        .send("t", Record::new("whole").partition(0))
        .unwrap();
    transaction.commit().unwrap();
    assert_committed(&broker, 0, &["whole"]);
    assert_eq!(client.describe_transaction("x").unwrap().records, 1);
}
