//! The move to the dead-letter topic, and redrive.

use millrace_client::{ConsumedRecord, ConsumerConfig, Start, dead_letter};
use millrace_model::batch::BatchBuilder;
use millrace_model::compression::Codec;

use super::*;

fn stored_count(client: &Client, topic: &str) -> u64 {
    let ranges = client.list_offsets(topic).unwrap_or_default();
    ranges.iter().map(|range| range.end).sum()
}

/// Waits for exactly `count` dead letters.
fn letters(client: &Client, topic: &str, count: u64) -> Vec<ConsumedRecord> {
    eventually("dead letters", || stored_count(client, topic) >= count);
    assert_eq!(stored_count(client, topic), count);
    let (mut consumer, mut all) = (client.consumer(ConsumerConfig::default()), Vec::new());
    consumer.assign_topic(topic, Start::Earliest).unwrap();
    while all.len() < count as usize {
        all.extend(consumer.fetch().unwrap());
    }
    all
}

fn header<'a>(record: &'a ConsumedRecord, name: &str) -> &'a str {
    str::from_utf8(record.header(name).unwrap()).unwrap()
}

#[test]
fn a_dead_letter_needs_no_worker_and_keeps_its_origin_through_a_redrive() {
    let (_broker, client) = start(2);
    configure(&client, |group| group.attempts = Some(2));
    let record = Record::new("v").key("k").header("h", "1").timestamp(77);
    send(
        &client,
        [Record::new("fine").partition(1), record.partition(1)],
    );
    client.ack(&receipts(&pop(&client, 1))).unwrap();
    let fail = || Vec::from_iter([0, 1].map(|_| gather(&client, 1, BRIEF)[0].attempt));
    assert_eq!(fail(), [1, 2]);
    letters(&client, "t.g.dlq", 1);
    assert_eq!((counts(&client).dead, pop(&client, 5).len()), (1, 0));

    assert_eq!(client.redrive("g", Some("t")).unwrap(), 1);
    assert_eq!(client.redrive("g", None).unwrap(), 0);
    assert_eq!(fail(), [1, 2]);
    for letter in letters(&client, "t.g.dlq", 2) {
        assert_eq!((letter.partition, letter.timestamp), (1, 77));
        assert_eq!(letter.key.as_deref(), Some(&b"k"[..]));
        let names = [
            "h",
            dead_letter::TOPIC,
            dead_letter::PARTITION,
            dead_letter::OFFSET,
            dead_letter::GROUP,
            dead_letter::ATTEMPTS,
        ];
        assert_eq!(
            names.map(|name| header(&letter, name)),
            ["1", "t", "1", "1", "g", "2"]
        );
        assert_eq!(letter.headers.len(), names.len());
    }
    assert_eq!(pop(&client, 5), []);
    assert_eq!(stored_count(&client, "t"), 2, "other readers see no copy");
    assert_refused(client.redrive("absent", None), "group_not_found");
}

#[test]
fn crashes_during_the_move_neither_lose_nor_repeat_a_dead_letter() {
    let (mut broker, client) = start(2);
    configure(&client, |group| group.attempts = Some(1));
    send_numbers(&client, 0..3000, 2);
    for _ in 0..3 {
        gather(&client, 1000, BRIEF);
        broker = broker.kill().start();
    }
    let letters = letters(&client, "t.g.dlq", 3000);
    let number = |letter: &ConsumedRecord| {
        let text = str::from_utf8(letter.value.as_deref().unwrap()).unwrap();
        text.parse::<u32>().unwrap()
    };
    let found = std::collections::BTreeSet::from_iter(letters.iter().map(number));
    assert_eq!((found.len(), counts(&client).dead), (3000, 3000));
    let setup = broker.stop();
    setup.offline(&["log", "check"]).success();
    assert!(
        !setup
            .offline(&["log", "dump"])
            .success()
            .contains("Unknown")
    );
}

#[test]
fn a_group_names_its_dead_letter_topic_where_the_default_is_invalid_or_taken() {
    let (_broker, client) = start(1);
    client.create_topic("t.g.dlq", TopicOptions::new()).unwrap();
    send_numbers(&client, 0..1, 1);
    for (group, named) in [("g", "first"), ("no spaces!", "second")] {
        let take = || client.pop("t", group, &options(1, BRIEF));
        assert_refused(take(), "invalid_dead_letter_topic");
        let mut options = QueueOptions::default();
        options.attempts = Some(1);
        for taken in ["t", "t.g.dlq"] {
            options.dead_letter_topic = Some(taken.into());
            let configured = client.configure_queue("t", group, &options);
            assert_refused(configured, "invalid_dead_letter_topic");
        }
        options.dead_letter_topic = Some(named.into());
        client.configure_queue("t", group, &options).unwrap();
        take().unwrap();
        assert_eq!(
            header(&letters(&client, named, 1)[0], dead_letter::GROUP),
            group
        );
    }
}

#[test]
fn the_dead_letter_topic_follows_its_source_and_comes_back_if_deleted() {
    let (_broker, client) = start(1);
    configure(&client, |group| group.attempts = Some(1));
    let grown = TopicOptions::new().partitions(4);
    client.alter_topic("t", grown).unwrap();
    for _ in 0..2 {
        send_numbers(&client, 0..4, 4);
        gather(&client, 4, BRIEF);
        for letter in letters(&client, "t.g.dlq", 4) {
            assert_eq!(
                header(&letter, dead_letter::PARTITION),
                letter.partition.to_string()
            );
        }
        client.delete_topic("t.g.dlq").unwrap();
    }
}

#[test]
fn messages_that_were_redriven_outlast_a_change_of_dead_letter_topic() {
    let (_broker, client) = start(1);
    configure(&client, |group| group.attempts = Some(1));
    send_numbers(&client, 0..2, 1);
    client.nack(&receipts(&gather(&client, 2, LONG))).unwrap();
    letters(&client, "t.g.dlq", 2);
    assert_eq!(client.redrive("g", None).unwrap(), 2);
    let held = pop(&client, 1);
    configure(&client, |group| {
        group.dead_letter_topic = Some("other".into())
    });
    client.nack(&receipts(&held)).unwrap();
    assert_eq!(values(&pop(&client, 9)), ["1"]);
    assert_eq!(
        header(&letters(&client, "other", 1)[0], dead_letter::OFFSET),
        "0"
    );
}

#[test]
fn messages_of_megabytes_or_of_very_many_headers_are_filtered_leased_and_moved() {
    let (broker, client) = start(1);
    let mut wanted = waiting(10, BRIEF);
    wanted.filter = millrace_client::Filter::sql("n = 'yes'");
    configure(&client, |group| group.attempts = Some(1));
    let (mut batch, large) = (BatchBuilder::new(), vec![b'x'; 3 << 20]);
    for (verdict, value) in [("no", &b"a"[..]), ("yes", &large), ("yes", &large)] {
        let mut headers = vec![(&b""[..], None); 20_000];
        headers.push((b"n", Some(verdict.as_bytes())));
        batch.push(1000, None, Some(value), &headers);
    }
    broker
        .kafka()
        .produce("t", 0, &batch.finish_compressed(Codec::Zstd));

    let mut taken = Vec::new();
    while taken.len() < 2 {
        taken.extend(client.pop("t", "g", &wanted).unwrap());
    }
    assert!(
        taken
            .iter()
            .all(|message| value(message).as_bytes() == large)
    );
    for letter in letters(&client, "t.g.dlq", 2) {
        assert!(header(&letter, "n") == "yes" && letter.value.as_deref() == Some(&large[..]));
    }
    assert_eq!(counts(&client).skipped, 1);
}
