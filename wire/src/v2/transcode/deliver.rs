//! Stored batches to one CBV2 reply.
//!
//! CBV2 has no nulls and no headers: a null value arrives empty, and headers
//! other than the reserved ones are left out. Keys pass through as bytes.

use millrace_model::batch::{self, Batch, BatchError};
use millrace_model::event::header;
use millrace_model::steps::{Steps, at_once};

use crate::v2::cbv2::{self, Record, Transaction};
use crate::v2::publish::Producer;

const MARKER_PAYLOAD: &[u8] = b"__cursus_txn_control_marker__";
/// A larger record is converted in steps.
const AT_ONCE_BYTES_MAX: usize = 32 << 10;

/// Which records a reply may hold.
#[derive(Clone, Copy, Debug)]
pub struct Window {
    /// Records before this are skipped.
    pub from_offset: u64,
    /// The first offset not wanted.
    pub end_offset: Option<u64>,
    /// The most records.
    pub records_max: u32,
    /// The most bytes of encoded records. The first record goes in whatever
    /// its size, so that a reader always gets on.
    pub bytes_max: usize,
    /// The most that one compressed batch may expand to.
    pub decompressed_bytes_max: usize,
}

/// What a reply holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Delivered {
    /// The number of records.
    pub count: u32,
    /// Their encoded size. It passes the window's limit only with one record.
    pub bytes: usize,
    /// The offset of the first record.
    pub first_offset: Option<u64>,
    /// Where the next read starts. It also passes gaps and markers.
    pub next_offset: u64,
}

/// Appends a reply, which is complete after every call.
#[derive(Debug)]
pub struct ReplyWriter<'o> {
    writer: cbv2::Writer<'o>,
    window: Window,
    delivered: Delivered,
    full: bool,
    first_bytes_max: usize,
    needed: Option<usize>,
}

impl<'o> ReplyWriter<'o> {
    /// A reply with no records so far.
    pub fn new(out: &'o mut Vec<u8>, topic: &'o str, partition: i32, mut window: Window) -> Self {
        window.records_max = window.records_max.min(cbv2::RECORDS_MAX);
        Self {
            writer: cbv2::Writer::reply(out, topic, partition),
            window,
            delivered: Delivered {
                count: 0,
                bytes: 0,
                first_offset: None,
                next_offset: window.from_offset,
            },
            full: false,
            first_bytes_max: usize::MAX,
            needed: None,
        }
    }

    /// Keeps the records, even the first, within `room` bytes.
    pub fn within(mut self, room: usize) -> Self {
        self.window.bytes_max = self.window.bytes_max.min(room);
        self.first_bytes_max = room;
        self
    }

    /// The size of the first record, if it was left out for want of room.
    pub fn needed(&self) -> Option<usize> {
        self.needed
    }

    /// Adds what fits of the next stored batch, given the producer stored
    /// beside it (or the default). Returns whether there is room for more.
    pub fn push(&mut self, batch: &Batch<'_>, producer: Producer<'_>) -> Result<bool, BatchError> {
        self.push_in(batch, producer, None)
    }

    /// Like [`ReplyWriter::push`], and tells of the batch's transaction. A
    /// marker is delivered only if `transaction` has its decision.
    pub fn push_in(
        &mut self,
        batch: &Batch<'_>,
        producer: Producer<'_>,
        transaction: Option<Transaction<'_>>,
    ) -> Result<bool, BatchError> {
        let records = self
            .reads(batch, transaction)
            .then(|| batch.records(self.window.decompressed_bytes_max))
            .transpose()?;
        let plain = records.as_ref().map_or(&[][..], |records| records.plain());
        at_once(async |steps| {
            self.push_in_steps(batch, plain, producer, transaction, steps)
                .await
        })
    }

    /// Whether pushing `batch` would read its records.
    pub fn reads(&self, batch: &Batch<'_>, transaction: Option<Transaction<'_>>) -> bool {
        let is_shown = !batch.is_control() || transaction.is_some_and(|it| !it.marker.is_empty());
        is_shown
            && !self.full
            && batch.next_offset() > self.delivered.next_offset
            && batch.base_offset() < self.window.end_offset.unwrap_or(u64::MAX)
    }

    /// As [`ReplyWriter::push_in`]. `plain` is the batch's body, decompressed, if it
    /// [`reads`](ReplyWriter::reads) that.
    pub async fn push_in_steps(
        &mut self,
        batch: &Batch<'_>,
        plain: &[u8],
        producer: Producer<'_>,
        transaction: Option<Transaction<'_>>,
        steps: &mut Steps,
    ) -> Result<bool, BatchError> {
        let end_offset = self.window.end_offset.unwrap_or(u64::MAX);
        if self.full || batch.next_offset() <= self.delivered.next_offset {
            return Ok(!self.full);
        }
        if self.reads(batch, transaction) {
            for stored in batch.records_in(plain) {
                let stored = stored?;
                if stored.offset >= end_offset {
                    break;
                }
                if stored.offset < self.delivered.next_offset {
                    steps.count(0).await;
                    continue;
                }
                let room = match self.delivered.count {
                    count if count == self.window.records_max => {
                        self.full = true;
                        return Ok(false);
                    }
                    0 => self.first_bytes_max,
                    _ => self.window.bytes_max.saturating_sub(self.delivered.bytes),
                };
                let bytes = match stored.encoded_bytes() <= AT_ONCE_BYTES_MAX {
                    true => self.writer.push_within(
                        &convert(&stored, stored.headers.clone(), producer, &transaction),
                        room,
                    ),
                    false => {
                        let headers = stored.headers.clone().narrow(is_reserved, steps).await;
                        let record = convert(&stored, headers, producer, &transaction);
                        Box::pin(self.writer.push_in_steps(&record, room, steps)).await
                    }
                };
                if bytes > room {
                    self.needed = Some(bytes).filter(|_| self.delivered.count == 0);
                    self.full = true;
                    return Ok(false);
                }
                self.delivered.count += 1;
                self.delivered.bytes += bytes;
                self.delivered.first_offset.get_or_insert(stored.offset);
                self.delivered.next_offset = stored.offset + 1;
                steps.count(bytes + 16 * stored.headers.len()).await;
            }
        }
        let passed = batch.next_offset().min(end_offset);
        self.delivered.next_offset = self.delivered.next_offset.max(passed);
        self.full = passed == end_offset || self.delivered.count == self.window.records_max;
        Ok(!self.full)
    }

    /// The records so far.
    pub fn count(&self) -> u32 {
        self.delivered.count
    }

    /// Their encoded size.
    pub fn bytes(&self) -> usize {
        self.delivered.bytes
    }

    /// What the reply holds.
    pub fn finish(self) -> Delivered {
        self.delivered
    }
}

#[inline]
fn convert<'a>(
    stored: &batch::Record<'a>,
    headers: impl Iterator<Item = batch::Header<'a>>,
    mut producer: Producer<'a>,
    transaction: &Option<Transaction<'a>>,
) -> Record<'a> {
    fn number<T: std::str::FromStr + Default>(digits: &[u8]) -> T {
        let parsed = str::from_utf8(digits).ok().and_then(|t| t.parse().ok());
        parsed.unwrap_or_default()
    }
    if producer.sequence != 0 {
        producer.sequence = producer.sequence.wrapping_add(stored.offset_delta.into());
    }
    let mut record = Record {
        offset: stored.offset,
        payload: stored.value.unwrap_or_default(),
        timestamp: stored.timestamp,
        producer,
        key: stored.key.unwrap_or_default(),
        ..Record::default()
    };
    for (name, value) in headers {
        let value = value.unwrap_or_default();
        match name {
            header::EVENT_TYPE => record.event_type = value,
            header::SCHEMA_VERSION => record.schema_version = number(value),
            header::AGGREGATE_VERSION => record.aggregate_version = number(value),
            header::METADATA => record.metadata = value,
            header::EVENT_ID => record.event_id = value,
            header::PAYLOAD_DIGEST => record.payload_digest = value,
            _ => {}
        }
    }
    if let Some(mut transaction) = *transaction {
        if !transaction.marker.is_empty() {
            (transaction.control_type, transaction.control_version) = ("transaction", 2);
            transaction.control_key = std::mem::take(&mut record.key);
            transaction.control_value = std::mem::replace(&mut record.payload, MARKER_PAYLOAD);
        }
        record.transaction = Some(transaction);
    }
    record
}

/// Whether [`convert`] reads the header with this name.
fn is_reserved(name: &[u8]) -> bool {
    [
        header::EVENT_TYPE,
        header::SCHEMA_VERSION,
        header::AGGREGATE_VERSION,
        header::METADATA,
        header::EVENT_ID,
        header::PAYLOAD_DIGEST,
    ]
    .contains(&name)
}
