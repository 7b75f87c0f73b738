//! Wire v2 payloads: requests, record batches and typed errors.

use std::collections::BTreeMap;

pub(super) struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    pub fn take(&mut self, count: usize) -> &'a [u8] {
        self.0.split_off(..count).expect("a payload ends early")
    }

    pub fn array<const N: usize>(&mut self) -> [u8; N] {
        self.take(N).try_into().unwrap()
    }

    pub fn u16(&mut self) -> u16 {
        u16::from_be_bytes(self.array())
    }

    pub fn u32(&mut self) -> u32 {
        u32::from_be_bytes(self.array())
    }

    pub fn u64(&mut self) -> u64 {
        u64::from_be_bytes(self.array())
    }

    fn bytes(&mut self) -> &'a [u8] {
        let count = self.u32();
        self.take(count as usize)
    }

    fn text(&mut self) -> String {
        String::from_utf8(self.bytes().into()).unwrap()
    }

    fn finish(self) {
        assert!(self.0.is_empty(), "a payload has trailing bytes");
    }
}

fn put(out: &mut Vec<u8>, bytes: impl AsRef<[u8]>) {
    out.extend((bytes.as_ref().len() as u32).to_be_bytes());
    out.extend(bytes.as_ref());
}

/// A CRQ2 payload. Values may hold anything, and nothing is checked.
pub fn request(positionals: &[&str], fields: &[(&str, &str)]) -> Vec<u8> {
    let mut out = b"CRQ2\0\x02".to_vec();
    out.extend((positionals.len() as u16).to_be_bytes());
    positionals
        .iter()
        .for_each(|positional| put(&mut out, positional));
    out.extend((fields.len() as u16).to_be_bytes());
    for (name, value) in fields {
        put(&mut out, name);
        put(&mut out, value);
    }
    out
}

/// A CRQ2 payload from words, as the stock clients build it: `name=value`, or a positional.
pub fn request_line(line: &str) -> Vec<u8> {
    let words = line.split_whitespace();
    let positionals: Vec<_> = words.clone().filter(|word| !word.contains('=')).collect();
    request(
        &positionals,
        &words
            .filter_map(|word| word.split_once('='))
            .collect::<Vec<_>>(),
    )
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Producer {
    pub id: String,
    pub sequence: u64,
    pub epoch: i64,
}

/// Zero and empty fields are absent on the wire.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Record {
    pub offset: u64,
    pub value: Vec<u8>,
    pub timestamp: i64,
    pub producer: Option<Producer>,
    pub key: Vec<u8>,
    pub event_type: String,
    pub schema_version: u32,
    pub aggregate_version: u64,
    pub metadata: String,
    pub transactional_id: String,
    pub transaction_state: String,
    pub transaction_marker: String,
    pub control_type: String,
    pub event_id: String,
    pub payload_digest: String,
    /// Write version 3, as Go does, even if no field needs it.
    pub is_version_3: bool,
}

impl Record {
    pub fn new(value: impl AsRef<[u8]>) -> Self {
        Self {
            value: value.as_ref().into(),
            ..Self::default()
        }
    }

    pub fn keyed(key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> Self {
        Self {
            key: key.as_ref().into(),
            ..Self::new(value)
        }
    }

    fn encode(&self, topic: &str, partition: i32) -> Vec<u8> {
        let number = |bytes: &[u8]| bytes.iter().any(|&b| b != 0).then(|| bytes.to_vec());
        let text = |text: &[u8]| {
            let mut out = Vec::new();
            put(&mut out, text);
            (!text.is_empty()).then_some(out)
        };
        let producer = self.producer.as_ref().map(|producer| {
            let mut out = Vec::new();
            put(&mut out, &producer.id);
            out.extend(producer.sequence.to_be_bytes());
            out.extend(producer.epoch.to_be_bytes());
            out
        });
        let optional = [
            (0, number(&self.timestamp.to_be_bytes())),
            (1, producer),
            (2, text(&self.key)),
            (3, text(self.event_type.as_bytes())),
            (4, number(&self.schema_version.to_be_bytes())),
            (5, number(&self.aggregate_version.to_be_bytes())),
            (6, text(self.metadata.as_bytes())),
            (7, text(self.transactional_id.as_bytes())),
            (8, text(self.transaction_state.as_bytes())),
            (9, text(self.transaction_marker.as_bytes())),
            (10, text(self.control_type.as_bytes())),
            (15, text(self.event_id.as_bytes())),
            (16, text(self.payload_digest.as_bytes())),
        ];
        let presence: u64 = optional
            .iter()
            .map(|(bit, field)| u64::from(field.is_some()) << bit)
            .sum();
        let mut out = vec![
            0,
            if self.is_version_3 || presence >> 15 != 0 {
                3
            } else {
                2
            },
        ];
        out.extend(presence.to_be_bytes());
        put(&mut out, topic);
        out.extend(partition.to_be_bytes());
        out.extend(self.offset.to_be_bytes());
        put(&mut out, &self.value);
        optional
            .iter()
            .filter_map(|(_, field)| field.as_ref())
            .for_each(|field| out.extend(field));
        out
    }

    fn decode(bytes: &[u8], topic: &str, partition: i32) -> Self {
        let mut reader = Reader(bytes);
        let (version, presence) = (reader.u16(), reader.u64());
        assert_eq!(
            version,
            if presence >> 15 == 0 { 2 } else { 3 },
            "older clients read only 2"
        );
        assert_eq!((&*reader.text(), reader.u32() as i32), (topic, partition));
        let (offset, value) = (reader.u64(), reader.bytes().into());
        let mut record = Self {
            offset,
            value,
            ..Self::default()
        };
        for bit in (0..64).filter(|bit| presence >> bit & 1 == 1) {
            match bit {
                0 => record.timestamp = reader.u64() as i64,
                1 => {
                    let (id, sequence, epoch) = (reader.text(), reader.u64(), reader.u64() as i64);
                    record.producer = Some(Producer {
                        id,
                        sequence,
                        epoch,
                    });
                }
                2 => record.key = reader.bytes().into(),
                3 => record.event_type = reader.text(),
                4 => record.schema_version = reader.u32(),
                5 => record.aggregate_version = reader.u64(),
                6 => record.metadata = reader.text(),
                7 => record.transactional_id = reader.text(),
                8 => record.transaction_state = reader.text(),
                9 => record.transaction_marker = reader.text(),
                10 => record.control_type = reader.text(),
                11 => _ = reader.u16(),
                12 => _ = reader.u64(),
                13 | 14 => _ = reader.bytes(),
                15 => record.event_id = reader.text(),
                16 => record.payload_digest = reader.text(),
                _ => panic!("unknown presence bit {bit}"),
            }
        }
        reader.finish();
        record
    }
}

/// A CBV2 batch.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Batch {
    pub topic: String,
    pub partition: i32,
    pub acks: String,
    pub is_idempotent: bool,
    pub records: Vec<Record>,
}

impl Batch {
    /// With `acks=1`.
    pub fn new(topic: &str, partition: i32, records: impl IntoIterator<Item = Record>) -> Self {
        let records = records.into_iter().collect();
        Self {
            topic: topic.into(),
            partition,
            acks: "1".into(),
            is_idempotent: false,
            records,
        }
    }

    pub fn of(topic: &str, partition: i32, values: impl IntoIterator<Item: AsRef<[u8]>>) -> Self {
        Self::new(topic, partition, values.into_iter().map(Record::new))
    }

    pub fn acks(self, acks: &str) -> Self {
        Self {
            acks: acks.into(),
            ..self
        }
    }

    /// Names the producer, and numbers the records from `first_sequence`.
    pub fn numbered(mut self, id: &str, epoch: i64, first_sequence: u64) -> Self {
        for (record, sequence) in self.records.iter_mut().zip(first_sequence..) {
            record.producer = Some(Producer {
                id: id.into(),
                sequence,
                epoch,
            });
        }
        self
    }

    /// Numbered, flagged as idempotent, and with `acks=all`.
    pub fn idempotent(self, id: &str, epoch: i64, first_sequence: u64) -> Self {
        Self {
            is_idempotent: true,
            ..self.numbered(id, epoch, first_sequence).acks("all")
        }
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut out = b"CBV2\0\x02\0".to_vec();
        out.push(self.is_idempotent.into());
        put(&mut out, &self.topic);
        out.extend(self.partition.to_be_bytes());
        put(&mut out, &self.acks);
        for record in [self.records.first(), self.records.last()] {
            let producer = record.and_then(|record| record.producer.as_ref());
            out.extend(
                producer
                    .map_or(0, |producer| producer.sequence)
                    .to_be_bytes(),
            );
        }
        out.extend((self.records.len() as u32).to_be_bytes());
        for record in &self.records {
            put(&mut out, record.encode(&self.topic, self.partition));
        }
        out
    }

    /// Decodes a batch that a server sent.
    pub fn decode(bytes: &[u8]) -> Self {
        let mut reader = Reader(bytes);
        assert_eq!(reader.take(8), b"CBV2\0\x02\0\0");
        let (topic, partition) = (reader.text(), reader.u32() as i32);
        assert_eq!(reader.text(), "1");
        reader.take(16);
        let count = reader.u32();
        let records = (0..count).map(|_| Record::decode(reader.bytes(), &topic, partition));
        let batch = Self::new(&topic, partition, records);
        reader.finish();
        batch
    }
}

/// The classes of a typed error.
pub mod class {
    pub const VALIDATION: u8 = 1;
    pub const AUTHORIZATION: u8 = 2;
    pub const ROUTING: u8 = 3;
    pub const AVAILABILITY: u8 = 4;
    pub const CONFLICT: u8 = 5;
    pub const FENCING: u8 = 6;
    pub const NOT_FOUND: u8 = 7;
    pub const INTERNAL: u8 = 8;
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WireError {
    pub code: String,
    pub class: u8,
    pub is_retryable: bool,
    pub fields: BTreeMap<String, String>,
}

impl WireError {
    pub fn decode(bytes: &[u8]) -> Self {
        let mut reader = Reader(bytes);
        let (code, [class, retryable]) = (reader.text(), reader.array());
        assert!(!code.is_empty() && (1..=8).contains(&class) && retryable <= 1);
        assert_eq!(
            reader.text(),
            "",
            "{code}: prose belongs in the reason field"
        );
        let fields: Vec<_> = (0..reader.u16())
            .map(|_| (reader.text(), reader.text()))
            .collect();
        reader.finish();
        assert!(fields.is_sorted_by(|a, b| a.0 < b.0), "{code}: {fields:?}");
        let is_retryable = retryable == 1;
        assert_eq!(
            is_retryable,
            matches!(class, class::ROUTING | class::AVAILABILITY),
            "{code}"
        );
        Self {
            code,
            class,
            is_retryable,
            fields: fields.into_iter().collect(),
        }
    }

    /// Asserts the class and a line such as `topic_not_found topic=t`. Further fields may exist.
    #[track_caller]
    pub fn assert_is(&self, class: u8, line: &str) {
        let mut words = line.split(' ');
        assert_eq!(
            (&*self.code, self.class),
            (words.next().unwrap(), class),
            "{self:?}"
        );
        for (name, value) in words.map(|word| word.split_once('=').unwrap()) {
            assert_eq!(
                self.fields.get(name).map(|value| &**value),
                Some(value),
                "{self:?}"
            );
        }
    }
}
