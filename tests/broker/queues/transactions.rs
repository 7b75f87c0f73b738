//! Acks inside transactions, and what POP sees of transactions.

use millrace_client::TransactionConfig;
use millrace_client::blocking::{Transaction, TransactionalProducer};

use super::waits::woken_by;
use super::*;

fn producer(client: &Client, id: &str) -> TransactionalProducer {
    let mut config = TransactionConfig::default();
    config.timeout = Duration::from_secs(600);
    client.transactional_producer(id, config).unwrap()
}

/// An open transaction that has written `value` to `topic`.
fn writing(producer: &mut TransactionalProducer, topic: &str, value: &str) -> Transaction {
    let mut transaction = producer.begin().unwrap();
    transaction.send(topic, Record::new(value)).unwrap();
    transaction.flush().unwrap();
    transaction
}

fn start_with_output() -> (Broker, Client) {
    let (broker, client) = start(1);
    let one = TopicOptions::new().partitions(1);
    client.create_topic("out", one).unwrap();
    (broker, client)
}

fn output(broker: &Broker) -> String {
    broker.cli(&["consume", "out"], b"").success()
}

#[test]
fn pop_gets_only_what_is_committed_and_a_commit_wakes_it() {
    let (broker, client) = start(1);
    let mut producer = producer(&client, "x");
    writing(&mut producer, "t", "aborted").abort().unwrap();
    let mut open = writing(&mut producer, "t", "committed");
    send(&client, [Record::new("behind")]);
    assert_eq!((pop(&client, 9).len(), counts(&client).ready), (0, 0));
    let woken = woken_by(&broker, &waiting(9, LONG), || open.commit().unwrap()).unwrap();
    assert_eq!(values(&woken), ["committed", "behind"]);
    client.ack(&receipts(&woken)).unwrap();
    assert_eq!((pop(&client, 9).len(), counts(&client).acked), (0, 2));
}

#[test]
fn an_ack_and_its_output_commit_together_through_an_abort_and_a_crash() {
    let (broker, client) = start_with_output();
    send_numbers(&client, 0..1, 1);
    let (held, mut producer) = (receipts(&pop(&client, 1)), producer(&client, "x"));
    let mut first = writing(&mut producer, "out", "first");
    first.ack(&held).unwrap();
    assert_refused(client.nack(&held), "stale_receipt");
    first.abort().unwrap();
    assert_eq!((counts(&client).leased, &*output(&broker)), (1, ""));

    let mut second = writing(&mut producer, "out", "second");
    second.ack(&held).unwrap();
    let broker = broker.kill().start();
    second.commit().unwrap();
    assert_eq!((counts(&client).acked, &*output(&broker)), (1, "second\n"));

    let mut third = writing(&mut producer, "out", "third");
    assert_refused(third.ack(&held), "stale_receipt");
    third.commit().unwrap_err();
    assert_eq!(output(&broker), "second\n");
}

#[test]
fn a_worker_that_lost_its_lease_cannot_publish() {
    let (broker, client) = start_with_output();
    send_numbers(&client, 0..1, 1);
    let slow = receipts(&gather(&client, 1, BRIEF));
    let quick = receipts(&gather(&client, 1, LONG));
    let mut late = writing(&mut producer(&client, "slow"), "out", "slow");
    let mut timely = writing(&mut producer(&client, "quick"), "out", "quick");
    timely.ack(&quick).unwrap();
    assert_refused(late.ack(&slow), "stale_receipt");
    timely.commit().unwrap();
    // The late transaction came first, so it would hold this back if it were still open.
    assert_eq!(output(&broker), "quick\n");
}

#[test]
fn a_commit_frees_the_key_for_a_waiter() {
    let (broker, client) = start(1);
    send(&client, ["1", "2"].map(|text| Record::new(text).key("k")));
    let mut ordered = waiting(9, LONG);
    ordered.ordered = true;
    let held = receipts(&client.pop("t", "g", &ordered).unwrap());
    let mut transaction = producer(&client, "x").begin().unwrap();
    transaction.ack(&held).unwrap();
    let woken = woken_by(&broker, &ordered, || transaction.commit().unwrap());
    assert_eq!(values(&woken.unwrap()), ["2"]);
}
