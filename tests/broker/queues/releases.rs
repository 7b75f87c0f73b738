//! A nack with a delay, and giving a message up at once.

use std::time::Instant;

use millrace_client::WorkerConfig;

use super::*;

#[test]
fn a_delay_replaces_the_back_off_and_outlasts_a_crash() {
    let (broker, client) = start(1);
    send_numbers(&client, 0..2, 1);
    configure(&client, |it| {
        (it.attempts, it.backoff) = (Some(2), Some(vec![LONG]))
    });
    let first = receipts(&gather(&client, 2, LONG));
    assert_refused(client.nack_delayed(&first, 13 * LONG), "invalid_delay_ms");
    let (delay, began) = (Duration::from_millis(300), Instant::now());
    client.nack_delayed(&first[..1], LONG).unwrap();
    client.nack_delayed(&first[1..], delay).unwrap();
    assert_refused(client.ack(&first[..1]), "stale_receipt");
    let broker = broker.kill().start();

    let client = connect(&broker);
    let again = gather(&client, 1, LONG);
    assert_eq!((values(&again), again[0].attempt), (vec!["1"], 2));
    assert!(began.elapsed() >= delay - Duration::from_millis(1));
    assert_eq!((counts(&client).retrying, pop(&client, 2).len()), (1, 0));
    // No attempt is left to wait for.
    client.nack_delayed(&receipts(&again), LONG).unwrap();
    eventually("the dead letter", || counts(&client).dead == 1);
}

#[test]
fn a_message_that_is_given_up_is_dead_once_through_a_crash_and_frees_its_key() {
    let (broker, client) = start(1);
    send(
        &client,
        ["bad", "good"].map(|text| Record::new(text).key("k")),
    );
    let mut ordered = waiting(2, LONG);
    ordered.ordered = true;
    let bad = receipts(&client.pop("t", "g", &ordered).unwrap());
    client.dead_letter(&bad).unwrap();
    let broker = broker.kill().start();

    let client = connect(&broker);
    let good = client.pop("t", "g", &ordered).unwrap();
    assert_eq!(values(&good), ["good"]);
    client.dead_letter(&bad).unwrap();
    assert_refused(client.ack(&bad), "stale_receipt");
    client.ack(&receipts(&good)).unwrap();
    assert_refused(client.dead_letter(&receipts(&good)), "stale_receipt");
    assert_eq!(broker.cli(&["consume", "t.g.dlq"], b"").success(), "bad\n");
}

#[test]
fn a_worker_delays_one_job_and_gives_up_another() {
    let (_broker, client) = start(1);
    send_numbers(&client, 0..2, 1);
    let worker = client.worker("t", "g", WorkerConfig::default()).unwrap();
    worker
        .nack_delayed(worker.receive().unwrap(), LONG)
        .unwrap();
    worker.dead_letter(worker.receive().unwrap()).unwrap();
    eventually("the dead letter", || counts(&client).dead == 1);
    assert_eq!((counts(&client).retrying, counts(&client).leased), (1, 0));
}
