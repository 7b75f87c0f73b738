//! Whatever happens to a topic and to its reader's positions, a reader with a session knows after
//! each fetch exactly what one without is told. A failure prints its seed.

use fastrand::Rng;
use kafka_protocol::messages::DeleteTopicsRequest;
use millrace_client::blocking::Client;
use millrace_model::batch::BatchBuilder;

use super::*;
use crate::security::config;
use crate::transactions::Producer;

const PARTITIONS: i32 = 24;
const STEPS: usize = 250;

/// Changes the topic at random.
struct Writer {
    client: Kafka,
    producer: Producer,
    is_in_transaction: bool,
}

impl Writer {
    fn new(broker: &Broker) -> Self {
        let mut client = broker.kafka();
        Self {
            producer: Producer::init(&mut client, "x"),
            client,
            is_in_transaction: false,
        }
    }

    fn end_transaction(&mut self, commits: bool) {
        if std::mem::take(&mut self.is_in_transaction) {
            assert_eq!(self.producer.end(&mut self.client, commits), 0);
        }
    }

    fn step(&mut self, broker: &Broker, random: &mut Rng) {
        let partition = random.i32(0..PARTITIONS);
        match random.u32(0..100) {
            ..55 => {
                let (mut batch, tag) = (BatchBuilder::new(), [b"A", b"B"][random.usize(..2)]);
                batch.push(1000, None, Some(b"v"), &[(b"millrace-tag", Some(tag))]);
                self.client.produce("t", partition, &batch.finish());
            }
            55..75 => {
                self.producer.write(&mut self.client, partition, "v");
                self.is_in_transaction = true;
            }
            75..85 => self.end_transaction(random.bool()),
            85..98 => _ = delete_before(&mut self.client, partition, random.i64(-1..4)),
            last => {
                self.end_transaction(false);
                if last == 98 {
                    let client = Client::connect(config(broker, None)).unwrap();
                    client.truncate_topic("t").unwrap();
                } else {
                    let delete = DeleteTopicsRequest::default().with_topic_names(vec![name("t")]);
                    self.client.call(5, &delete);
                    self.client.create("t", PARTITIONS, &[]);
                }
                *self = Self::new(broker);
            }
        }
    }
}

/// Seeks, gives partitions up, and takes others, one of which does not exist.
fn move_positions(offsets: &mut Offsets, random: &mut Rng) {
    let partition = random.i32(0..=PARTITIONS);
    match random.u32(0..8) {
        0 if offsets.len() > 18 => _ = offsets.remove(&partition),
        1 => _ = offsets.insert(partition, random.i64(0..4)),
        _ => {}
    }
}

/// Runs `fetch` after each few changes.
fn run<R>(
    seed: u64,
    new_reader: impl FnOnce(&Broker) -> R,
    mut fetch: impl FnMut(&mut R, &Broker, &mut Rng),
) {
    eprintln!("seed {seed}");
    let ((broker, _), random) = (start(PARTITIONS), &mut Rng::with_seed(seed));
    let (mut writer, mut reader) = (Writer::new(&broker), new_reader(&broker));
    for _ in 0..STEPS {
        (0..random.u32(0..3)).for_each(|_| writer.step(&broker, random));
        fetch(&mut reader, &broker, random);
    }
    let read = broker.metric("millrace_session_partitions_read_total");
    let fetches = broker.metric("millrace_session_fetches_total");
    assert!(
        fetches >= STEPS as f64 && read < fetches * 18.0,
        "{read} in {fetches}"
    );
}

fn seeds() -> impl Iterator<Item = u64> {
    // The second seeks back over records that a filter has just refused.
    [1, 14_200_668_730_089_405_352, fastrand::u64(..)].into_iter()
}

#[test]
fn kafka_readers_with_and_without_sessions_agree() {
    for (seed, version) in seeds().zip([7, 11, 12]) {
        let new_reader = |broker: &Broker| {
            let reader = KafkaReader {
                version,
                ..KafkaReader::new(broker.kafka(), from_start(0..PARTITIONS))
            };
            (reader, Parts::new(), broker.kafka())
        };
        run(
            seed,
            new_reader,
            |(reader, known, remembered), broker, random| {
                move_positions(&mut reader.offsets, random);
                if random.u32(0..30) == 0 {
                    reader.template.isolation_level ^= 1;
                }
                let mut from = Vec::from_iter(reader.offsets.clone());
                let turn = random.usize(..from.len());
                from.rotate_left(turn);
                let whole = fetch("t", &from).with_isolation_level(reader.template.isolation_level);
                // A connection's first fetch is never served from a session.
                let expected = broker.kafka().call(version, &whole);
                let (changed, listed) = (reader.fetch(), remembered.call(version, &whole));

                // What a reply leaves out has no records and no error, and the bounds that it had.
                known.retain(|partition, part| {
                    reader.offsets.contains_key(partition) && part.error_code == 0
                });
                for part in known.values_mut() {
                    (part.records, part.aborted_transactions) = (Some("".into()), Some(Vec::new()));
                }
                known.extend(changed);
                // A transaction's markers may still be on their way.
                if broker.kafka().call(version, &whole) == expected {
                    assert_eq!(listed, expected);
                    assert_eq!(*known, parts(expected));
                }
                for (partition, _) in known.iter().filter(|(_, part)| part.error_code == 1) {
                    let start = broker.kafka().list_offset("t", *partition, -2).offset;
                    reader.offsets.insert(*partition, start);
                }
            },
        );
    }
}

#[test]
fn wire_readers_with_and_without_sessions_agree() {
    for (seed, tags) in seeds().zip(["", "A", "B"]) {
        let new_reader = |broker: &Broker| {
            let reader = WireReader {
                tags,
                ..WireReader::new(broker.client(), from_start(0..PARTITIONS))
            };
            (reader, WireParts::new(), broker.client())
        };
        run(seed, new_reader, |(reader, known, plain), _, random| {
            move_positions(&mut reader.offsets, random);
            let mut whole = Vec::new();
            wire_fetch(&Vec::from_iter(reader.offsets.clone()), 0, tags).encode(&mut whole);
            let mut ask =
                || wire_parts(&plain.call(Command::FETCH_RECORDS.0, whole.clone()).unwrap());

            known.retain(|partition, part| reader.offsets.contains_key(partition) && part.is_ok());
            for (partition, part) in known.iter_mut() {
                let (range, batches) = part.as_mut().unwrap();
                (range.next_offset, *batches) = (reader.offsets[partition] as u64, Vec::new());
            }
            let expected = ask();
            known.extend(reader.fetch().unwrap());
            if ask() == expected {
                assert_eq!(*known, expected);
            }
            for (partition, part) in known.iter() {
                if part
                    .as_ref()
                    .is_err_and(|code| code == "OFFSET_OUT_OF_RANGE")
                {
                    reader
                        .offsets
                        .insert(*partition, plain.offsets("t", *partition).start as i64);
                }
            }
        });
    }
}
