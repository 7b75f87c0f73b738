//! The soak's clients. Each checks what it was promised, and returns a line on what it did.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Command;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use millrace_client::blocking::{Client, Consumer};
use millrace_client::{
    ConsumedRecord, ConsumerConfig, Event, FindOptions, GroupConfig, HalfConfig, PopOptions,
    QueueOptions, Record, Start, TopicOptions, TransactionConfig,
};

use super::Soak;
use crate::support::{PATIENCE, eventually, noise, run, wait_for};

pub(super) const ALL: [fn(&Soak) -> String; 6] =
    [stream, compacted, transactions, events, queue, chores];

const PARTITIONS: u32 = 3;
const WAIT: Duration = Duration::from_millis(100);

pub(super) fn create_topics(client: &Client) {
    let kept = || {
        TopicOptions::new()
            .partitions(PARTITIONS)
            .set("retention", "3m")
    };
    for (topic, options) in [
        (
            "orders",
            kept().set("compression", "zstd").set("index_keys", "true"),
        ),
        (
            "prices",
            TopicOptions::new()
                .partitions(PARTITIONS)
                .set("cleanup_policy", "compact")
                .set("segment.ms", "1000"),
        ),
        ("ledger", kept()),
        ("accounts", kept().set("event_sourcing", "true")),
        ("jobs", kept()),
    ] {
        client.create_topic(topic, options).unwrap();
    }
    let mut options = QueueOptions::default();
    (options.attempts, options.backoff) = (Some(3), Some(vec![WAIT]));
    client.configure_queue("jobs", "workers", &options).unwrap();
}

fn text(record: &ConsumedRecord) -> String {
    String::from_utf8_lossy(record.value.as_deref().unwrap()).into()
}

fn reader(client: &Client, topic: &str) -> Consumer {
    let mut config = ConsumerConfig::default();
    config.wait = WAIT;
    let mut consumer = client.consumer(config);
    consumer.assign_topic(topic, Start::Earliest).unwrap();
    consumer
}

/// Gives `take` each record until `has_ended` holds, and then up to the topic's end.
fn read_all(
    client: &Client,
    topic: &str,
    has_ended: impl Fn() -> bool,
    mut take: impl FnMut(ConsumedRecord),
) {
    let mut consumer = reader(client, topic);
    while !has_ended() {
        consumer.fetch().unwrap().into_iter().for_each(&mut take);
    }
    let ranges = client.list_offsets(topic).unwrap();
    eventually("the end of the topic", || {
        consumer.fetch().unwrap().into_iter().for_each(&mut take);
        ranges
            .iter()
            .all(|it| consumer.position(topic, it.partition) >= Some(it.end))
    });
}

/// An idempotent producer and a group. A record's value follows from its place.
fn stream(soak: &Soak) -> String {
    let value =
        |partition: u32, offset: u64| noise(offset * 8 + u64::from(partition), 500).repeat(2);
    let (client, mut config) = (soak.client(), GroupConfig::default());
    config.fetch.wait = WAIT;
    let mut group = client
        .group_consumer("billing", &["orders"], config)
        .unwrap();
    let produce = || {
        let (producer, mut sent) = (client.producer(Default::default()).unwrap(), 0);
        for _ in soak.paced(20) {
            for (offset, partition) in
                (sent..sent + 10).flat_map(|it| (0..PARTITIONS).map(move |to| (it, to)))
            {
                let (key, value) = (format!("order-{offset}"), value(partition, offset));
                producer
                    .send("orders", Record::new(&value).key(&key).partition(partition))
                    .unwrap();
            }
            producer.flush().unwrap();
            sent += 10;
        }
        sent
    };
    let mut next = [0; PARTITIONS as usize];
    let mut consume = || {
        for record in group.fetch().unwrap() {
            let next = &mut next[record.partition as usize];
            assert!(record.offset <= *next, "offset {next} was passed over");
            assert!(record.value.unwrap() == value(record.partition, record.offset));
            *next = (record.offset + 1).max(*next);
        }
        // One that a rebalance refuses is made good by the next.
        _ = group.commit();
        next
    };
    let sent = std::thread::scope(|scope| {
        let producing = scope.spawn(produce);
        while !producing.is_finished() {
            consume();
        }
        producing.join().unwrap()
    });
    eventually("the last order", || {
        consume() == [sent; PARTITIONS as usize]
    });
    format!(
        "stream: {} records, each read at its offset",
        sent * u64::from(PARTITIONS)
    )
}

fn compacted(soak: &Soak) -> String {
    let (client, mut latest, mut count) = (soak.client(), BTreeMap::new(), 0);
    let producer = client.producer(Default::default()).unwrap();
    for round in soak.paced(50) {
        for number in round * 20..(round + 1) * 20 {
            let (key, value) = (format!("item-{}", number % 1009), format!("{number:0200}"));
            producer
                .send("prices", Record::new(&value).key(&key))
                .unwrap();
            latest.insert(key.into_bytes(), value);
            count += 1;
        }
        producer.flush().unwrap();
    }
    let (mut read, mut kept) = (BTreeMap::new(), 0);
    read_all(
        &client,
        "prices",
        || true,
        |record| {
            read.insert(record.key.clone().unwrap().to_vec(), text(&record));
            kept += 1;
        },
    );
    assert!(read == latest);
    format!("compaction: {count} records, of which {kept} are left, with each key's last")
}

/// Each writes its number to every partition, and one in five is aborted.
fn transactions(soak: &Soak) -> String {
    let client = soak.client();
    let transact = || {
        let mut producer =
            (client.transactional_producer("teller", TransactionConfig::default())).unwrap();
        let attempt = |number: u64| {
            let (value, commits) = (number.to_string(), !number.is_multiple_of(5));
            let ended = producer.begin().and_then(|mut transaction| {
                for partition in 0..PARTITIONS {
                    transaction.send("ledger", Record::new(&value).partition(partition))?;
                }
                transaction.flush()?;
                if commits {
                    transaction.commit()
                } else {
                    transaction.abort()
                }
            });
            (value, (ended.is_ok() || !commits).then_some(commits))
        };
        Vec::from_iter(soak.paced(30).map(attempt))
    };
    let mut seen = BTreeMap::<String, u32>::new();
    let outcomes = std::thread::scope(|scope| {
        let transacting = scope.spawn(transact);
        let take = |record| *seen.entry(text(&record)).or_default() += 1;
        read_all(&client, "ledger", || transacting.is_finished(), take);
        transacting.join().unwrap()
    });
    for (value, is_committed) in &outcomes {
        let count = seen.get(value).copied().unwrap_or(0);
        assert!(
            [0, PARTITIONS].contains(&count),
            "transaction {value} has {count} records"
        );
        assert!(
            is_committed.is_none_or(|it| it == (count > 0)),
            "transaction {value}"
        );
    }
    assert!(!seen.is_empty());
    let unknown = outcomes.iter().filter(|it| it.1.is_none()).count();
    format!(
        "transactions: {}, each whole or absent; {unknown} ended in an error",
        outcomes.len()
    )
}

fn events(soak: &Soak) -> String {
    let (client, mut versions) = (soak.client(), [0; 20]);
    for number in soak.paced(30) {
        let at = number as usize % versions.len();
        let (key, version, id) = (
            format!("account-{at}"),
            versions[at] + 1,
            number.to_string(),
        );
        client
            .append_event("accounts", &key, version, Event::new(&id).id(&id))
            .unwrap();
        versions[at] = version;
        if version % 10 == 0 {
            let page = client
                .read_history("accounts", &key, version - 9, None)
                .unwrap();
            let read = page
                .events
                .iter()
                .map(|event| event.id.parse::<u64>().unwrap());
            assert!(
                read.eq((0..10).rev().map(|back| number - 20 * back)),
                "{key}"
            );
            client
                .save_snapshot("accounts", &key, version, &id)
                .unwrap();
        }
    }
    for (at, version) in versions.iter().enumerate() {
        assert_eq!(
            client
                .stream_version("accounts", &format!("account-{at}"))
                .unwrap(),
            *version
        );
    }
    format!(
        "event streams: {} events, with no gap",
        versions.iter().sum::<u64>()
    )
}

/// Plain, delayed, half and Kafka messages all go to one queue, whose worker must get each.
fn queue(soak: &Soak) -> String {
    let (client, promised) = (soak.client(), Mutex::new(BTreeSet::new()));
    let promise = |value: String| _ = promised.lock().unwrap().insert(value);
    let wire = || {
        let producer = client.producer(Default::default()).unwrap();
        for number in soak.paced(20) {
            let [plain, timer, half] =
                ["plain", "timer", "half"].map(|kind| format!("{kind} {number}"));
            producer
                .send("jobs", Record::new(&plain).tag("plain"))
                .unwrap();
            producer
                .send("jobs", Record::new(&timer).delay(10 * WAIT))
                .unwrap();
            producer.flush().unwrap();
            [plain, timer].into_iter().for_each(promise);
            let prepared =
                client.prepare_half("jobs", Record::new(&half), &HalfConfig::new("shop"));
            if prepared
                .and_then(|handle| client.commit_half(&handle))
                .is_ok()
            {
                promise(half);
            }
        }
    };
    let kafka = || {
        for round in soak.paced(2000) {
            let values = Vec::from_iter((0..100).map(|number| format!("kafka {round} {number}")));
            let settings = "security.protocol=SASL_SSL sasl.mechanism=SCRAM-SHA-256 sasl.username=root enable.idempotence=true";
            let mut kcat = Command::new("kcat");
            kcat.args(["-P", "-t", "jobs"]).args(&soak.kafka);
            kcat.args(settings.split(' ').map(|setting| format!("-X{setting}")));
            if run(kcat, values.join("\n").as_bytes()).status.success() {
                values.into_iter().for_each(promise);
            }
        }
    };
    let (mut options, mut done) = (PopOptions::default(), BTreeSet::new());
    (options.count, options.wait, options.invisible) = (100, WAIT, 50 * WAIT);
    let is_poison = |value: &str| value.starts_with("plain") && value.ends_with("00");
    let work = |done: &mut BTreeSet<String>| {
        let messages = client.pop("jobs", "workers", &options).unwrap().into_iter();
        let (bad, good): (Vec<_>, Vec<_>) = messages.partition(|it| is_poison(&text(&it.record)));
        done.extend(good.iter().map(|message| text(&message.record)));
        let [bad, good] =
            [bad, good].map(|some| Vec::from_iter(some.into_iter().map(|it| it.receipt)));
        // A lease that lapsed in a failover only brings its message back.
        _ = (client.ack(&good), client.nack(&bad));
    };
    std::thread::scope(|scope| {
        let producers = [scope.spawn(wire), scope.spawn(kafka)];
        while !producers.iter().all(|it| it.is_finished()) {
            work(&mut done);
        }
    });
    let (mut left, mut dead) = (promised.into_inner().unwrap(), 0);
    let (count, by_kafka) = (
        left.len(),
        left.iter().filter(|it| it.starts_with("kafka")).count(),
    );
    let mut letters = wait_for("a dead letter", || {
        work(&mut done);
        client
            .list_offsets("jobs.workers.dlq")
            .ok()
            .map(|_| reader(&client, "jobs.workers.dlq"))
    });
    let deadline = Instant::now() + PATIENCE;
    while !left.is_empty() {
        for letter in letters.fetch().unwrap() {
            dead += usize::from(left.remove(&text(&letter)));
        }
        work(&mut done);
        left.retain(|value| !done.contains(value));
        assert!(Instant::now() < deadline, "{:?} is missing", left.first());
    }
    format!(
        "queue: {count} plain, delayed, half and Kafka ({by_kafka}) messages, all worked; {dead} dead letters"
    )
}

/// Topics come and go, keys are searched for, and backups are taken. A kill may fail any one.
fn chores(soak: &Soak) -> String {
    let (client, mut backups) = (soak.client(), 0);
    for round in soak.paced(3000) {
        _ = client.create_topic("scratch", TopicOptions::new());
        _ = client.find("orders", b"order-7", &FindOptions::default());
        _ = client.delete_topic("scratch");
        if round % 30 == 0 || backups == 0 {
            let whole = |mut backup: millrace_client::blocking::Backup| {
                std::iter::from_fn(|| backup.next_bytes().transpose()).all(|part| part.is_ok())
            };
            backups += usize::from(client.backup().is_ok_and(whole));
        }
    }
    format!("backups: {backups}")
}
