//! The calls that the cursus SDKs for Go, Python and Java make, replayed in their order and on
//! their connections, from a client that shares no code with the broker.

use std::collections::BTreeMap;

use super::*;
use crate::support::{Record, frame};

const PARTITIONS: i32 = 4;
const BATCHES: u64 = 5;
const BATCH_RECORDS: u64 = 30;
const ROUND_RECORDS: u64 = BATCHES * BATCH_RECORDS;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Sdk {
    Go,
    Python,
    Java,
}

/// Fills every partition with its next `ROUND_RECORDS`, as an idempotent producer.
fn produce(sdk: Sdk, broker: &Broker, round: u64) {
    let create = format!("topic=t partitions={PARTITIONS}");
    match sdk {
        Sdk::Go => broker
            .client()
            .ok(CREATE, &format!("{create} idempotent=true")),
        _ => broker.client().ok(CREATE, &create),
    };
    if sdk == Sdk::Java {
        broker.client().ok(LIST, "topic=t");
    }
    let metadata = broker.client().ok(METADATA, "topic=t");
    for (partition, leader) in (0..).zip(metadata["leaders"].split(',')) {
        let (id, epoch, in_flight) = match sdk {
            Sdk::Go => (format!("go-p{partition}"), 1_798_185_600_123_456_789, 1),
            Sdk::Python => ("py-7f3a".into(), 1_798_185_600, 1),
            Sdk::Java => ("java-1b9d6bcd".into(), 1_798_185_600, 5),
        };
        let mut connection = Client::connect(leader.parse().unwrap());
        let starts = (0..BATCHES).map(|batch| round * ROUND_RECORDS + batch * BATCH_RECORDS);
        for window in Vec::from_iter(starts).chunks(in_flight) {
            for &start in window {
                let records = (start..start + BATCH_RECORDS).map(|offset| Record {
                    is_version_3: sdk == Sdk::Go,
                    ..Record::new(format!("{partition}.{offset}"))
                });
                let batch = Batch::new("t", partition, records);
                connection.send_batch(&batch.idempotent(&id, epoch, start + 1));
            }
            for &start in window {
                let ack = connection.receive().outcome().unwrap();
                let expected = serde_json::json!({
                    "status": "OK", "last_offset": start + BATCH_RECORDS - 1,
                    "producer_id": id, "producer_epoch": epoch,
                    "seq_start": start + 1, "seq_end": start + BATCH_RECORDS,
                });
                assert_eq!(
                    serde_json::from_slice::<serde_json::Value>(&ack).unwrap(),
                    expected
                );
            }
        }
    }
}

struct Consumer<'b> {
    sdk: Sdk,
    streams: bool,
    broker: &'b Broker,
    member: Member,
    positions: BTreeMap<i32, u64>,
    /// The lasting connections of polls and streams, by partition. Java's polls share one.
    readers: BTreeMap<i32, Client>,
    /// For heartbeats and commits, except Python's.
    coordinator: Client,
}

impl<'b> Consumer<'b> {
    fn start(sdk: Sdk, streams: bool, broker: &'b Broker) -> Self {
        let (member, coordinator) = Self::join(sdk, broker, "consumer");
        let mut consumer = Self {
            sdk,
            streams,
            broker,
            member,
            positions: BTreeMap::new(),
            readers: BTreeMap::new(),
            coordinator,
        };
        consumer.take_up();
        consumer
    }

    fn join(sdk: Sdk, broker: &Broker, name: &str) -> (Member, Client) {
        let found = broker.client().ok(FIND_COORDINATOR, "group=g");
        let address = format!("{}:{}", &found["host"], &found["port"]);
        let fresh = || Client::connect(address.parse().unwrap());
        let mut member = Member::join(&mut fresh(), "g", name);
        if sdk == Sdk::Go || member.partitions.is_empty() {
            member = Member::parse("g", &fresh().ok(SYNC_GROUP, &member.says("")).line);
        }
        (member, fresh())
    }

    fn take_up(&mut self) {
        let metadata = || self.broker.client().ok(METADATA, "topic=t");
        if self.sdk == Sdk::Java {
            metadata();
        }
        let position = |&at: &i32| (at, committed(&mut self.broker.client(), "g", at));
        self.positions = self.member.partitions.iter().map(position).collect();
        if self.sdk != Sdk::Java {
            metadata();
        }
        self.readers.clear();
    }

    fn coordinate(&mut self, command: u16, more: &str) -> Result<String, WireError> {
        if self.sdk == Sdk::Python {
            self.coordinator = self.broker.client();
        }
        self.member.try_call(&mut self.coordinator, command, more)
    }

    fn read_line(&self, partition: i32) -> String {
        let offset = match (self.sdk, self.streams, self.positions[&partition]) {
            (Sdk::Python, true, 0) => String::new(),
            (.., offset) => format!("offset={offset}"),
        };
        let options = match self.sdk {
            Sdk::Go => "batch=100",
            _ => "isolation_level=read_uncommitted",
        };
        self.member
            .says(&format!("partition={partition} {offset} {options}"))
    }

    /// Reads each of its partitions up to `end`, and returns the values.
    fn read_to(&mut self, end: u64) -> Vec<String> {
        let mut values = Vec::new();
        loop {
            let unread = self.positions.iter().filter(|(_, next)| **next < end);
            let unread: Vec<i32> = unread.map(|(partition, _)| *partition).collect();
            if unread.is_empty() {
                return values;
            }
            let is_shared = self.sdk == Sdk::Java && !self.streams;
            let slot = |partition| if is_shared { 0 } else { partition };
            if self.sdk == Sdk::Python && !self.streams {
                self.readers.clear();
            }
            for &partition in &unread {
                let line = self.read_line(partition);
                let is_open = self.readers.contains_key(&slot(partition));
                let reader = self.readers.entry(slot(partition));
                let reader = reader.or_insert_with(|| self.broker.client());
                if !(self.streams && is_open) {
                    reader.send(if self.streams { STREAM } else { CONSUME }, &line);
                }
            }
            for partition in unread {
                let reply = self.readers.get_mut(&slot(partition)).unwrap().receive();
                assert_eq!(reply.status, frame::OK, "{reply:?}");
                if self.streams && reply.payload.is_empty() {
                    continue;
                }
                for record in Batch::decode(&reply.payload).records {
                    let next = self.positions.insert(partition, record.offset + 1);
                    assert_eq!(next, Some(record.offset));
                    values.push(String::from_utf8(record.value).unwrap());
                }
            }
        }
    }

    fn commit(&mut self) -> Result<String, WireError> {
        let pairs = self
            .positions
            .iter()
            .map(|(at, next)| format!("P{at}:{next}"));
        let list = Vec::from_iter(pairs).join(",");
        match (self.sdk, self.positions.first_key_value()) {
            (Sdk::Python, Some((at, next))) if self.positions.len() == 1 => {
                self.coordinate(COMMIT_OFFSET, &format!("partition={at} offset={next}"))
            }
            (Sdk::Go, _) => self.coordinate(BATCH_COMMIT, &format!("offsets={list}")),
            _ => self.coordinate(BATCH_COMMIT, &list),
        }
    }

    /// One heartbeat, and the SDK's recovery if it is fenced. Returns whether it was.
    fn beat(&mut self) -> bool {
        let Err(error) = self.coordinate(HEARTBEAT, "") else {
            return false;
        };
        assert_eq!(error.class, payload::class::FENCING);
        let (sdk, broker) = (self.sdk, self.broker);
        self.member = match sdk {
            Sdk::Go => match self.coordinate(JOIN_GROUP, "").unwrap_err() {
                error if error.code == "GEN_MISMATCH" => {
                    self.member.generation = error.fields["current"].parse().unwrap();
                    Member::parse("g", &self.coordinate(SYNC_GROUP, "").unwrap())
                }
                _ => Self::join(sdk, broker, "consumer").0,
            },
            Sdk::Python => Self::join(sdk, broker, &self.member.id).0,
            Sdk::Java => {
                // It comes back under its first name, and its old self stays until it times out.
                let old = self.member.clone();
                let mut new = Self::join(sdk, broker, "consumer").0;
                if expire(broker, &old) {
                    new.follow(&mut self.coordinator);
                }
                new
            }
        };
        self.take_up();
        true
    }

    fn close(mut self) {
        if self.sdk != Sdk::Java {
            self.commit().unwrap();
        }
        let leave = match self.sdk {
            Sdk::Go => self.member.says(""),
            _ => format!("topic=t group=g member={}", self.member.id),
        };
        self.broker
            .client()
            .ok(LEAVE_GROUP, &leave)
            .assert_has("left=true");
    }
}

/// Has the effect of a member's timeout without the wait. Returns whether it was still there.
fn expire(broker: &Broker, member: &Member) -> bool {
    let line = payload::request_line(&format!("topic=t group=g member={}", member.id));
    broker.client().call(LEAVE_GROUP, line).is_ok()
}

/// One consumer is joined by another, is thrown out and returns, and is left alone again.
fn replay(sdk: Sdk, streams: bool) {
    let broker = patient().start();
    produce(sdk, &broker, 0);
    let mut first = Consumer::start(sdk, streams, &broker);
    let mut values = first.read_to(ROUND_RECORDS);
    first.commit().unwrap();
    assert!(!first.beat());

    // A Java member's recovery fences the others in turn, so there the rebalance comes from a
    // partner that follows without joining again, as Go's do.
    let partner = if sdk == Sdk::Java { Sdk::Go } else { sdk };
    let mut second = Consumer::start(partner, streams, &broker);
    assert_eq!(first.commit().unwrap_err().code, "GEN_MISMATCH");
    for round in 1..=2 {
        assert!(first.beat());
        second.beat();
        assert!(!first.beat() && !second.beat(), "the group settles");
        assert_shared(&[&first.member, &second.member], PARTITIONS);
        produce(sdk, &broker, round);
        for consumer in [&mut first, &mut second] {
            values.extend(consumer.read_to((round + 1) * ROUND_RECORDS));
            consumer.commit().unwrap();
        }
        if round == 1 {
            assert!(expire(&broker, &first.member));
            assert_eq!(first.commit().unwrap_err().code, "member_not_found");
        }
    }

    second.close();
    assert!(first.beat());
    produce(sdk, &broker, 3);
    values.extend(first.read_to(4 * ROUND_RECORDS));
    first.commit().unwrap();
    first.close();

    let of_partition = |at| (0..4 * ROUND_RECORDS).map(move |offset| format!("{at}.{offset}"));
    let mut expected: Vec<String> = (0..PARTITIONS).flat_map(of_partition).collect();
    expected.sort();
    values.sort();
    assert!(values == expected, "each record is read once");
    let group = broker.client().json(DESCRIBE_GROUP, "group=g");
    assert_eq!(
        (&group["state"], &group["lag"]),
        (&"empty".into(), &0.into())
    );
}

#[test]
fn the_go_sdks_calls_deliver_each_record_once_through_rebalances() {
    replay(Sdk::Go, false);
    replay(Sdk::Go, true);
}

#[test]
fn the_python_sdks_calls_deliver_each_record_once_through_rebalances() {
    replay(Sdk::Python, false);
    replay(Sdk::Python, true);
}

#[test]
fn the_java_sdks_calls_deliver_each_record_once_through_rebalances() {
    replay(Sdk::Java, false);
    replay(Sdk::Java, true);
}
