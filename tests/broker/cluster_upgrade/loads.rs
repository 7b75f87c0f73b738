//! Clients that work through an upgrade. Each has a topic of its own, and checks it at the end.

use std::collections::BTreeMap;
use std::time::Duration;

use millrace_client::blocking::{Client, Producer};
use millrace_client::{ConsumedRecord, GroupConfig, PopOptions, Record, Start};

use crate::support::{eventually, noise, wait_for};

/// The numbers of a load's rounds, which end once the upgrade is over.
pub type Rounds<'a> = &'a mut dyn Iterator<Item = u64>;
type Load = fn(&Client, &str, Rounds<'_>);

/// The topic, its settings, and the load.
pub const LOADS: [(&str, &str, Load); 6] = [
    ("plain", "", plain),
    (
        "table",
        "cleanup_policy=compact tombstone_retention=1s",
        table,
    ),
    ("transactions", "cleanup_policy=compact", transactions),
    ("group", "retention=1h", group),
    ("queue", "", queue),
    ("timers", "", timers),
];

fn producer(client: &Client) -> Producer {
    client.producer(Default::default()).unwrap()
}

#[track_caller]
fn send(producer: &Producer, topic: &str, record: Record<'_>) {
    producer.send(topic, record).unwrap().wait().unwrap();
}

fn read_all(client: &Client, topic: &str) -> Vec<ConsumedRecord> {
    let end = client.partition_offsets(topic, 0).unwrap().end;
    let (mut consumer, mut records) = (client.consumer(Default::default()), Vec::new());
    consumer.assign_topic(topic, Start::Earliest).unwrap();
    while consumer.position(topic, 0) < Some(end) {
        records.extend(consumer.fetch().unwrap());
    }
    records
}

fn number(record: &ConsumedRecord) -> u64 {
    u64::from_le_bytes(record.value.as_deref().unwrap().try_into().unwrap())
}

fn numbers(client: &Client, topic: &str) -> Vec<u64> {
    read_all(client, topic).iter().map(number).collect()
}

fn plain(client: &Client, topic: &str, rounds: Rounds<'_>) {
    let producer = producer(client);
    let sent = rounds.inspect(|round| send(&producer, topic, Record::new(&round.to_le_bytes())));
    assert_eq!(Vec::from_iter(sent), numbers(client, topic));
}

/// Its values are large enough to fill segments, so that both releases checkpoint and clean.
fn table(client: &Client, topic: &str, rounds: Rounds<'_>) {
    let (producer, mut written) = (producer(client), BTreeMap::new());
    for round in rounds {
        let (key, value) = (
            (round % 20).to_string().into_bytes(),
            noise(round, 16 << 10),
        );
        if round % 7 == 0 {
            send(&producer, topic, Record::null().key(&key));
            written.remove(&key);
        } else {
            send(&producer, topic, Record::new(&value).key(&key));
            written.insert(key, value);
        }
    }
    let mut read = BTreeMap::new();
    for record in read_all(client, topic) {
        let key = record.key.unwrap().to_vec();
        match record.value {
            Some(value) => read.insert(key, value.to_vec()),
            None => read.remove(&key),
        };
    }
    assert!(read == written, "the table differs");
}

fn transactions(client: &Client, topic: &str, rounds: Rounds<'_>) {
    let mut producer = (client.transactional_producer(topic, Default::default())).unwrap();
    let mut committed = Vec::new();
    for round in rounds {
        let (mut transaction, value) = (producer.begin().unwrap(), round.to_le_bytes());
        (transaction.send(topic, Record::new(&value).key(&value))).unwrap();
        transaction.flush().unwrap();
        if round % 3 == 0 {
            transaction.abort().unwrap();
        } else {
            transaction.commit().unwrap();
            committed.push(round);
        }
    }
    eventually("the last commit to show", || {
        let read = numbers(client, topic);
        assert!(committed.starts_with(&read), "{read:?}");
        read == committed
    });
}

fn group(client: &Client, topic: &str, rounds: Rounds<'_>) {
    let (producer, mut end) = (producer(client), 0);
    let mut member = (client.group_consumer(topic, &[topic], GroupConfig::default())).unwrap();
    for round in rounds {
        send(&producer, topic, Record::new(&round.to_le_bytes()));
        // What is read again after a lost connection may come first.
        wait_for("the record", || {
            let read = Vec::from_iter(member.fetch().unwrap().iter().map(number));
            read.contains(&round).then_some(())
        });
        member.commit().unwrap();
        end += 1;
    }
    let described = client.describe_group(topic).unwrap();
    assert_eq!(described.partitions[0].committed, Some(end));
}

fn queue(client: &Client, topic: &str, rounds: Rounds<'_>) {
    let (producer, mut options) = (producer(client), PopOptions::default());
    (options.invisible, options.wait) = (Duration::from_secs(2), Duration::from_secs(1));
    for round in rounds {
        send(&producer, topic, Record::new(&round.to_le_bytes()));
        // A lease may end before its ack, and the message then comes again.
        wait_for("an ack", || {
            let message = client.pop(topic, topic, &options).unwrap().pop()?;
            assert_eq!(number(&message.record), round);
            client.ack(&[message.receipt]).ok()
        });
    }
    options.wait = options.invisible;
    assert_eq!(client.pop(topic, topic, &options).unwrap(), []);
}

fn timers(client: &Client, topic: &str, rounds: Rounds<'_>) {
    let (producer, delay) = (producer(client), Duration::from_millis(300));
    let sent = Vec::from_iter(rounds.inspect(|round| {
        send(
            &producer,
            topic,
            Record::new(&round.to_le_bytes()).delay(delay),
        );
    }));
    let mut fired = wait_for("every timer", || {
        Some(numbers(client, topic)).filter(|fired| fired.len() >= sent.len())
    });
    fired.sort_unstable();
    assert_eq!(fired, sent);
}
