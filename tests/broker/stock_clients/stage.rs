//! A broker with one topic, and a ledger of what its producers were told is stored there.

use std::collections::{BTreeMap, BTreeSet};

use millrace_model::batch;
use millrace_model::compression::Codec;
use millrace_wire::v2::Command;
use millrace_wire::v2::extension::{FetchPosition, FetchRecords, decode_fetch_reply};

use super::driver::{Driver, Library};
use crate::support::{Broker, Setup, eventually, wait_for};

pub const TOPIC: &str = "events";
pub const GROUP: &str = "readers";
pub const PARTITIONS: u32 = 6;
const FIRST_TIMESTAMP_MS: usize = 1_700_000_000_000;

/// A partition and an offset.
pub type Place = (u32, u64);
/// Records as the drivers spell them.
pub type Ledger = BTreeMap<Place, String>;

pub struct Stage {
    pub broker: Broker,
    pub bootstrap: String,
    pub acknowledged: Ledger,
    records_made: usize,
}

/// A driver in `produce` mode, and the records that it has yet to acknowledge, by line.
pub struct Producer {
    pub driver: Driver,
    is_kcat: bool,
    /// Some libraries read an empty value as a null one, so their producers are given none.
    knows_empty: bool,
    pending: BTreeMap<usize, String>,
}

impl Stage {
    /// With no topic.
    pub fn bare() -> Self {
        let broker = Setup::new().start();
        Self {
            bootstrap: broker.listener("kafka").unwrap().to_string(),
            broker,
            acknowledged: Ledger::new(),
            records_made: 0,
        }
    }

    pub fn new() -> Self {
        let stage = Self::bare();
        stage.broker.client().create(TOPIC, PARTITIONS as i32);
        stage
    }

    /// Ends the broker with `end`, and starts it again on the same ports.
    pub fn restarted(self, end: fn(Broker) -> Setup) -> Self {
        let broker = end(self.broker).start();
        Self { broker, ..self }
    }

    pub fn producer(&self, library: &Library, settings: &[&str]) -> Producer {
        Producer {
            driver: library.start(&["produce", &self.bootstrap, TOPIC], settings),
            is_kcat: library.name == "kcat",
            knows_empty: !matches!(library.name, "kcat" | "kafka-go"),
            pending: BTreeMap::new(),
        }
    }

    pub fn consumer(&self, library: &Library, settings: &[&str]) -> Driver {
        library.start(&["consume", &self.bootstrap, TOPIC, GROUP], settings)
    }

    pub fn admin(&self, library: &Library) -> Driver {
        library.start(&["admin", &self.bootstrap], &[])
    }

    /// Hands over new records: with and without keys and headers, with null, empty and
    /// compressible values, and with timestamps that are out of order.
    pub fn send(&mut self, producer: &mut Producer, count: usize) {
        for number in self.records_made..self.records_made + count {
            let key = match number % 7 {
                // kafka-python refuses a record with neither a key nor a value.
                3 if number % 5 != 1 => "NULL".to_owned(),
                _ => format!("key-{number}"),
            };
            let value = match number % 5 {
                1 => "NULL".to_owned(),
                2 if producer.knows_empty => String::new(),
                _ => format!("välue-{number} ").repeat(40),
            };
            let headers = match number % 3 {
                0 => String::new(),
                _ => format!("number={number},empty="),
            };
            let timestamp = FIRST_TIMESTAMP_MS + (number ^ 1) * 1000;
            let record = format!("{timestamp}\t{key}\t{value}\t{headers}");
            let line = producer.driver.send(&record);
            producer.pending.insert(line, record);
        }
        self.records_made += count;
    }

    /// Waits until all that `producer` was handed is acknowledged, and returns the places.
    pub fn settle(&mut self, producer: &mut Producer) -> BTreeSet<Place> {
        let mut places = BTreeSet::new();
        eventually("every record to be acknowledged", || {
            assert_eq!(producer.driver.said("failed"), [""; 0]);
            for ack in producer.driver.said("ack") {
                let fields: Vec<u64> = ack.split('\t').map(|it| it.parse().unwrap()).collect();
                if let Some(record) = producer.pending.remove(&(fields[0] as usize)) {
                    let place = (fields[1] as u32, fields[2]);
                    assert_eq!(self.acknowledged.insert(place, record), None, "{place:?}");
                    places.insert(place);
                }
            }
            producer.pending.is_empty()
        });
        if producer.is_kcat {
            // It cannot set timestamps, so the ledger takes those that it chose.
            let (stored, _) = self.stored();
            for place in &places {
                let record = self.acknowledged.get_mut(place).unwrap();
                let digits = ..record.find('\t').unwrap();
                record.replace_range(digits, &stored[place][digits]);
            }
        }
        places
    }

    /// Produces until every partition has gained a record, and returns the new places.
    pub fn produce(&mut self, producer: &mut Producer) -> BTreeSet<Place> {
        let mut places = BTreeSet::new();
        eventually("every partition to be written to", || {
            self.send(producer, 15);
            places.append(&mut self.settle(producer));
            partitions_of(&places).len() == PARTITIONS as usize
        });
        places
    }

    /// Produces until `members` share the partitions: each reads some of a round of records, no
    /// two read from one partition, and together they read it all.
    pub fn produce_until_shared(&mut self, producer: &mut Producer, members: &mut [&mut Driver]) {
        eventually("the members to share the partitions", || {
            let round = self.produce(producer);
            let shares = wait_for("the group to read a round of records", || {
                let share = |member: &mut &mut Driver| &self.read_by(member) & &round;
                let shares: Vec<_> = members.iter_mut().map(share).collect();
                let all: BTreeSet<_> = shares.iter().flatten().copied().collect();
                (all == round).then_some(shares)
            });
            let counts = shares.iter().map(|share| partitions_of(share).len());
            counts.clone().all(|count| count > 0) && counts.sum::<usize>() == PARTITIONS as usize
        });
    }

    /// The places that a consumer has read. Asserts that each held what was acknowledged there.
    #[track_caller]
    pub fn read_by(&self, consumer: &mut Driver) -> BTreeSet<Place> {
        let mut places = BTreeSet::new();
        for line in consumer.said("record") {
            let mut fields = line.splitn(3, '\t');
            let mut next = || fields.next().unwrap();
            let place = (next().parse().unwrap(), next().parse().unwrap());
            let expected = self.acknowledged.get(&place).map(String::as_str);
            assert_eq!(Some(next()), expected, "at {place:?}");
            places.insert(place);
        }
        places
    }

    /// Asserts that the topic holds what was acknowledged and no more, and that `members` read it.
    #[track_caller]
    pub fn assert_nothing_lost(&self, members: &mut [&mut Driver]) {
        self.assert_stored();
        let read: BTreeSet<_> = members.iter_mut().flat_map(|it| self.read_by(it)).collect();
        let places = self.acknowledged.keys();
        let lost: Vec<_> = places.filter(|place| !read.contains(place)).collect();
        assert!(lost.is_empty(), "no member read {lost:?}");
    }

    /// Asserts that the topic holds what was acknowledged and no more.
    #[track_caller]
    pub fn assert_stored(&self) {
        let (stored, _) = self.stored();
        for place in stored.keys().chain(self.acknowledged.keys()) {
            let expected = self.acknowledged.get(place);
            assert_eq!(stored.get(place), expected, "at {place:?}");
        }
    }

    /// The topic's records and the codecs of its batches, read over Wire v2 as they are stored.
    pub fn stored(&self) -> (Ledger, Vec<Codec>) {
        let (mut client, mut ledger, mut codecs) = (self.broker.client(), Ledger::new(), vec![]);
        for partition in 0..PARTITIONS {
            let (mut offset, end) = (0, client.offsets(TOPIC, partition as i32).end);
            while offset < end {
                let position = FetchPosition {
                    topic: TOPIC,
                    partition,
                    offset,
                };
                let (mut request, partitions) = (Vec::new(), vec![position]);
                let fetch = FetchRecords {
                    filter: Default::default(),
                    wait_ms: 0,
                    bytes_max: 1 << 20,
                    partitions,
                };
                fetch.encode(&mut request);
                let reply = client.call(Command::FETCH_RECORDS.0, request).unwrap();
                let fetched = decode_fetch_reply(&reply).unwrap().remove(0);
                for stored in batch::batches(fetched.result.unwrap().batches) {
                    let stored = stored.unwrap();
                    for record in stored.records(1 << 24).unwrap().iter() {
                        let record = record.unwrap();
                        ledger.insert((partition, record.offset), spelled(record));
                    }
                    codecs.push(stored.codec());
                    offset = stored.next_offset();
                }
            }
        }
        (ledger, codecs)
    }
}

fn partitions_of(places: &BTreeSet<Place>) -> BTreeSet<u32> {
    places.iter().map(|(partition, _)| *partition).collect()
}

fn spelled(record: batch::Record<'_>) -> String {
    fn shown(bytes: Option<&[u8]>) -> &str {
        bytes.map_or("NULL", |bytes| str::from_utf8(bytes).unwrap())
    }
    let header = |(name, value)| format!("{}={}", shown(Some(name)), shown(value));
    let headers = record.headers.map(header).collect::<Vec<_>>().join(",");
    let (key, value) = (shown(record.key), shown(record.value));
    format!("{}\t{key}\t{value}\t{headers}", record.timestamp)
}
