//! CBV2, the batch format of the stock SDKs, for publishing and for delivery.
//!
//! Nothing is stored in this form: see [`transcode`](super::transcode).

use millrace_model::binary::{DecodeError, Decoded, Reader, patch, put_bytes, put_with, require};
use millrace_model::steps::Steps;

use super::publish::Producer;

const MAGIC: [u8; 4] = *b"CBV2";
const VERSION: u16 = 2;
/// The most records in one batch.
pub const RECORDS_MAX: u32 = 100_000;
/// What a record costs beside its topic name, payload and optional fields.
pub const RECORD_OVERHEAD_BYTES: usize = 34;

/// Whether `payload` starts as this format does.
pub fn has_magic(payload: &[u8]) -> bool {
    payload.starts_with(&MAGIC)
}

/// One record. As on the wire, a field that is zero or empty is absent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Record<'a> {
    /// Producers send 0.
    pub offset: u64,
    /// The value.
    pub payload: &'a [u8],
    /// Milliseconds since the Unix epoch.
    pub timestamp: i64,
    /// Who wrote it, and its sequence number.
    pub producer: Producer<'a>,
    /// The key.
    pub key: &'a [u8],
    /// The application's name for this kind of event.
    pub event_type: &'a [u8],
    /// The version of the payload's schema.
    pub schema_version: u32,
    /// The event's place in its stream.
    pub aggregate_version: u64,
    /// Free-form data beside the payload.
    pub metadata: &'a [u8],
    /// Fields that only the broker may set.
    pub transaction: Option<Transaction<'a>>,
    /// The event's identity. Needs record version 3.
    pub event_id: &'a [u8],
    /// SHA-256 of the payload, in hex. Needs record version 3.
    pub payload_digest: &'a [u8],
}

/// A record's transaction and control fields.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Transaction<'a> {
    /// The transactional id.
    pub id: &'a str,
    /// `open`, `committed` or `aborted`.
    pub state: &'a str,
    /// `commit` or `abort`.
    pub marker: &'a str,
    /// `transaction`.
    pub control_type: &'a str,
    /// The version of the control record.
    pub control_version: i16,
    /// The epoch of the coordinator that wrote it.
    pub control_coordinator_epoch: i64,
    /// The control record's key.
    pub control_key: &'a [u8],
    /// The control record's value.
    pub control_value: &'a [u8],
}

/// A batch whose header is sound. Records are checked as they are read.
#[derive(Clone, Copy, Debug)]
pub struct Batch<'a> {
    /// Whether the producer asks for its sequences to be checked.
    pub idempotent: bool,
    /// The topic of every record.
    pub topic: &'a str,
    /// The partition of every record.
    pub partition: i32,
    /// As sent: see [`Acks::parse`](super::Acks::parse).
    pub acks: &'a str,
    /// How many records it declares.
    pub count: u32,
    body: &'a [u8],
}

impl<'a> Batch<'a> {
    /// Reads the header of a whole payload.
    pub fn decode(payload: &'a [u8]) -> Result<Self, DecodeError> {
        let mut reader = Reader(payload);
        require(reader.u32("magic")?.to_be_bytes() == MAGIC, "CBV2 magic")?;
        require(reader.u16("version")? == VERSION, "CBV2 version")?;
        let flags = reader.u16("batch flags")?;
        require(flags <= 1, "batch flags")?;
        let (topic, partition) = (reader.text("topic")?, reader.i32("partition")?);
        let acks = reader.text("acks")?;
        reader.u64("first sequence")?;
        reader.u64("last sequence")?;
        let count = reader.u32("record count")?;
        require(count <= RECORDS_MAX, "record count")?;
        Ok(Self {
            idempotent: flags == 1,
            topic,
            partition,
            acks,
            count,
            body: reader.0,
        })
    }

    /// The records in order. An error is the last item.
    pub fn records(&self) -> Records<'a> {
        Records {
            topic: self.topic,
            partition: self.partition,
            reader: Reader(self.body),
            left: self.count,
            producer_id: "",
        }
    }
}

/// Yields exactly the declared number of records, or ends with an error.
#[derive(Clone, Debug)]
pub struct Records<'a> {
    topic: &'a str,
    partition: i32,
    reader: Reader<'a>,
    left: u32,
    /// The last id seen. Comparing with it is cheaper than checking UTF-8.
    producer_id: &'a str,
}

impl<'a> Iterator for Records<'a> {
    type Item = Result<Record<'a>, DecodeError>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        let result = match self.left.checked_sub(1) {
            Some(left) => {
                self.left = left;
                self.decode()
            }
            None => Err(self.reader.end("the last record").err()?),
        };
        if result.is_err() {
            (self.left, self.reader.0) = (0, &[]);
        }
        Some(result)
    }
}

impl<'a> Records<'a> {
    /// How many records, and how many bytes, are still unread.
    pub(super) fn remaining(&self) -> (usize, usize) {
        (self.left as usize, self.reader.0.len())
    }

    #[inline]
    fn decode(&mut self) -> Decoded<Record<'a>> {
        let reader = &mut Reader(self.reader.bytes("record")?);
        let known_bits = match reader.u16("record version")? {
            2 => 15,
            3 => 17,
            _ => return Err(DecodeError::Invalid("record version")),
        };
        let presence = reader.u64("presence bits")?;
        require(presence >> known_bits == 0, "presence bits")?;
        let has = |bit: u32| presence & (1 << bit) != 0;
        let topic = reader.bytes("record topic")?;
        require(topic == self.topic.as_bytes(), "record topic")?;
        let partition = reader.i32("record partition")?;
        require(partition == self.partition, "record partition")?;

        let mut record = Record {
            offset: reader.u64("offset")?,
            payload: reader.bytes("payload")?,
            timestamp: when(has(0), || reader.i64("timestamp"))?,
            ..Record::default()
        };
        if has(1) {
            let id = reader.bytes("producer id")?;
            if id != self.producer_id.as_bytes() {
                self.producer_id =
                    str::from_utf8(id).map_err(|_| DecodeError::NotUtf8("producer id"))?;
            }
            record.producer = Producer {
                id: self.producer_id,
                sequence: reader.u64("sequence")?,
                epoch: reader.i64("producer epoch")?,
            };
        }
        record.key = when(has(2), || reader.bytes("key"))?;
        if presence >> 3 != 0 {
            record.event_type = when(has(3), || reader.bytes("event type"))?;
            record.schema_version = when(has(4), || reader.u32("schema version"))?;
            record.aggregate_version = when(has(5), || reader.u64("aggregate version"))?;
            record.metadata = when(has(6), || reader.bytes("metadata"))?;
            if (7..=14).any(has) {
                record.transaction = Some(decode_transaction(reader, has)?);
            }
            record.event_id = when(has(15), || reader.bytes("event id"))?;
            record.payload_digest = when(has(16), || reader.bytes("payload digest"))?;
        }
        reader.end("a record")?;
        Ok(record)
    }
}

#[inline]
fn when<T: Default>(present: bool, read: impl FnOnce() -> Decoded<T>) -> Decoded<T> {
    if present { read() } else { Ok(T::default()) }
}

#[cold]
fn decode_transaction<'a>(
    reader: &mut Reader<'a>,
    has: impl Fn(u32) -> bool,
) -> Decoded<Transaction<'a>> {
    let id = when(has(7), || reader.text("transactional id"))?;
    let mut one_of = |bit, what, words: &[&str]| {
        let word = when(has(bit), || reader.text(what))?;
        require(word.is_empty() || words.contains(&word), what).map(|()| word)
    };
    Ok(Transaction {
        id,
        state: one_of(8, "transaction state", &["open", "committed", "aborted"])?,
        marker: one_of(9, "transaction marker", &["commit", "abort"])?,
        control_type: one_of(10, "control type", &["transaction"])?,
        control_version: when(has(11), || reader.i16("control version"))?,
        control_coordinator_epoch: when(has(12), || reader.i64("coordinator epoch"))?,
        control_key: when(has(13), || reader.bytes("control key"))?,
        control_value: when(has(14), || reader.bytes("control value"))?,
    })
}

/// Appends a batch, which is complete after every call. The caller keeps it
/// within [`RECORDS_MAX`].
#[derive(Debug)]
pub struct Writer<'o> {
    out: &'o mut Vec<u8>,
    topic: &'o str,
    partition: i32,
    /// Where the first sequence, last sequence and count lie.
    totals_at: usize,
    count: u32,
    version_min: u16,
}

impl<'o> Writer<'o> {
    /// A producer's batch, so far empty.
    pub fn publish(
        out: &'o mut Vec<u8>,
        topic: &'o str,
        partition: i32,
        acks: &str,
        idempotent: bool,
    ) -> Self {
        out.extend_from_slice(&MAGIC);
        out.extend_from_slice(&VERSION.to_be_bytes());
        out.extend_from_slice(&u16::from(idempotent).to_be_bytes());
        put_bytes(out, topic);
        out.extend_from_slice(&partition.to_be_bytes());
        put_bytes(out, acks);
        let totals_at = out.len();
        out.extend_from_slice(&[0; 20]);
        Self {
            out,
            topic,
            partition,
            totals_at,
            count: 0,
            version_min: 2,
        }
    }

    /// A server's batch, so far empty.
    pub fn reply(out: &'o mut Vec<u8>, topic: &'o str, partition: i32) -> Self {
        Self::publish(out, topic, partition, "1", false)
    }

    /// Writes version 3 even where 2 would do. Older SDKs cannot read that.
    pub fn always_version_3(&mut self) {
        self.version_min = 3;
    }

    /// Adds a record.
    #[inline]
    pub fn push(&mut self, record: &Record<'_>) {
        self.push_within(record, usize::MAX);
    }

    /// Adds a record unless it takes more than `bytes_max`. Returns the size
    /// that it takes, either way.
    #[inline]
    pub fn push_within(&mut self, record: &Record<'_>, bytes_max: usize) -> usize {
        let start = self.out.len();
        self.put(record, put_bytes);
        let bytes = self.out.len() - start;
        match bytes > bytes_max {
            true => self.out.truncate(start),
            false => self.count_in(record),
        }
        bytes
    }

    /// As [`Writer::push_within`], for a record that may be large. One that does not fit is not copied.
    pub async fn push_in_steps(
        &mut self,
        record: &Record<'_>,
        bytes_max: usize,
        steps: &mut Steps,
    ) -> usize {
        let (start, mut strings) = (self.out.len(), Vec::new());
        self.put(record, |out, string| {
            out.extend_from_slice(&(string.len() as u32).to_be_bytes());
            strings.push((out.len() - start, string));
        });
        let mut rest = self.out.split_off(start);
        let bytes = rest.len()
            + strings
                .iter()
                .map(|(_, string)| string.len())
                .sum::<usize>();
        if bytes <= bytes_max {
            patch(&mut rest, 0, (bytes as u32 - 4).to_be_bytes());
            steps.reserve(self.out, bytes).await;
            let mut from = 0;
            for (at, string) in strings {
                self.out
                    .extend_from_slice(&rest[std::mem::replace(&mut from, at)..at]);
                steps.extend(self.out, string).await;
            }
            self.out.extend_from_slice(&rest[from..]);
            self.count_in(record);
        }
        bytes
    }

    #[inline]
    fn put<'r>(&mut self, record: &Record<'r>, mut put_string: impl FnMut(&mut Vec<u8>, &'r [u8])) {
        put_with(self.out, |out| {
            let head_at = out.len();
            out.extend_from_slice(&[0; 10]);
            put_bytes(out, self.topic);
            out.extend_from_slice(&self.partition.to_be_bytes());
            out.extend_from_slice(&record.offset.to_be_bytes());
            put_string(out, record.payload);
            let presence = put_optional_fields(out, record, put_string);
            let version = if presence >> 15 == 0 {
                self.version_min
            } else {
                3
            };
            patch(out, head_at, version.to_be_bytes());
            patch(out, head_at + 2, presence.to_be_bytes());
        });
    }

    #[inline]
    fn count_in(&mut self, record: &Record<'_>) {
        let sequence = record.producer.sequence.to_be_bytes();
        if self.count == 0 {
            patch(self.out, self.totals_at, sequence);
        }
        self.count += 1;
        patch(self.out, self.totals_at + 8, sequence);
        patch(self.out, self.totals_at + 16, self.count.to_be_bytes());
    }
}

/// Writes the fields that are present, and notes their bits.
struct Optional<'o, F> {
    put_string: F,
    out: &'o mut Vec<u8>,
    presence: u64,
}

impl<'r, F: FnMut(&mut Vec<u8>, &'r [u8])> Optional<'_, F> {
    #[inline]
    fn number<const N: usize>(&mut self, bit: u32, value: [u8; N]) {
        if value != [0; N] {
            self.presence |= 1 << bit;
            self.out.extend_from_slice(&value);
        }
    }

    #[inline]
    fn string(&mut self, bit: u32, value: &'r (impl AsRef<[u8]> + ?Sized)) {
        if !value.as_ref().is_empty() {
            self.presence |= 1 << bit;
            (self.put_string)(self.out, value.as_ref());
        }
    }
}

#[inline]
fn put_optional_fields<'r>(
    out: &mut Vec<u8>,
    record: &Record<'r>,
    put_string: impl FnMut(&mut Vec<u8>, &'r [u8]),
) -> u64 {
    let mut fields = Optional {
        put_string,
        out,
        presence: 0,
    };
    fields.number(0, record.timestamp.to_be_bytes());
    let Producer {
        id,
        epoch,
        sequence,
    } = record.producer;
    if !id.is_empty() || epoch != 0 || sequence != 0 {
        fields.presence |= 1 << 1;
        put_bytes(fields.out, id);
        fields.out.extend_from_slice(&sequence.to_be_bytes());
        fields.out.extend_from_slice(&epoch.to_be_bytes());
    }
    fields.string(2, record.key);
    fields.string(3, record.event_type);
    fields.number(4, record.schema_version.to_be_bytes());
    fields.number(5, record.aggregate_version.to_be_bytes());
    fields.string(6, record.metadata);
    if let Some(transaction) = &record.transaction {
        fields.string(7, transaction.id);
        fields.string(8, transaction.state);
        fields.string(9, transaction.marker);
        fields.string(10, transaction.control_type);
        fields.number(11, transaction.control_version.to_be_bytes());
        fields.number(12, transaction.control_coordinator_epoch.to_be_bytes());
        fields.string(13, transaction.control_key);
        fields.string(14, transaction.control_value);
    }
    fields.string(15, record.event_id);
    fields.string(16, record.payload_digest);
    fields.presence
}
