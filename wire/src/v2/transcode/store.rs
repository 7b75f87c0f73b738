//! A PUBLISH, in either form, to stored batches. One bad record refuses all.

use std::io::Write;

use millrace_model::batch::{BatchBuilder, Header, SPARE_BYTES};
use millrace_model::binary::DecodeError;
use millrace_model::event::header;
use millrace_model::steps::{Steps, at_once};
use millrace_model::{Outcome, PRODUCER_ID_BYTES_MAX};
use smallvec::SmallVec;

use crate::v2::cbv2::{self, Record};
use crate::v2::command::Command;
use crate::v2::crq2::Request;
use crate::v2::error::TypedError;
use crate::v2::publish::{Acks, Producer, PublishAck};

/// The most that framing adds to a stored record that has no headers and
/// takes the broker's time.
const STORED_OVERHEAD_BYTES: usize = 18;

/// The most that its framing and the names and numbers of its headers add to a record.
const NAMES_BYTES_MAX: usize = 512;

/// The caller's time and limits.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// For records that bring no timestamp.
    pub now_ms: i64,
    /// For one record's key, value and headers together.
    pub record_bytes_max: usize,
    /// A batch ends before the record that would take it past this. A larger
    /// record gets a batch of its own.
    pub batch_bytes_max: usize,
}

/// Consecutive records of one producer, ready to store.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoredBatch<'a> {
    /// An uncompressed record batch at offset 0.
    pub bytes: Vec<u8>,
    /// Its producer and first sequence, to be stored beside it.
    pub producer: Producer<'a>,
    /// How many records it holds.
    pub count: u32,
    /// The latest record time.
    pub max_timestamp: i64,
    /// Whether some record lacks a key.
    pub has_keyless_record: bool,
}

/// A whole PUBLISH, ready to store.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Transcoded<'a> {
    /// At least one, in order.
    pub batches: SmallVec<[StoredBatch<'a>; 1]>,
    /// The reply, lacking only `last_offset`.
    pub ack: PublishAck<'a>,
}

/// Why a PUBLISH was refused. It converts into the [`TypedError`] to send.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum TranscodeError {
    #[error(transparent)]
    Decode(#[from] DecodeError),
    #[error("batch has no records")]
    Empty,
    #[error("clients may not set transaction or control fields")]
    TransactionFields,
    #[error("producer id is longer than {PRODUCER_ID_BYTES_MAX} bytes")]
    ProducerId,
    #[error("a record has {bytes} bytes; the limit is {bytes_max}")]
    RecordTooLarge { bytes: usize, bytes_max: usize },
}

impl From<TranscodeError> for TypedError {
    fn from(error: TranscodeError) -> Self {
        let typed = match error {
            TranscodeError::Decode(_) | TranscodeError::Empty => Self::new("batch_decode_failed"),
            TranscodeError::TransactionFields => Self::new("transaction_metadata_forbidden"),
            TranscodeError::ProducerId => Self::new("invalid_producer_id"),
            TranscodeError::RecordTooLarge { bytes, bytes_max } => Self::new("record_too_large")
                .with("size", bytes)
                .with("maximum", bytes_max),
        };
        typed.with_reason(error).with_outcome(Outcome::NotAccepted)
    }
}

/// A PUBLISH of one record, in CRQ2 form.
#[derive(Clone, Copy, Debug)]
pub struct SinglePublish<'a> {
    /// Where it goes.
    pub topic: &'a str,
    /// `None` leaves the choice to the server.
    pub partition: Option<u32>,
    /// What the producer waits for.
    pub acks: Acks,
    /// Whether the producer asks for its sequence to be checked.
    pub idempotent: bool,
    /// For [`store_record`].
    pub record: Record<'a>,
}

impl<'a> SinglePublish<'a> {
    /// Reads the fields. With `acks=0` even an error must not be sent.
    pub fn decode(request: &Request<'a>) -> Result<Self, TypedError> {
        let fields = request.fields(Command::PUBLISH);
        let partition = fields.optional::<i32>("partition")?;
        let acks = Acks::parse(fields.text("acks")?.unwrap_or_default());
        Ok(Self {
            topic: fields.required_text("topic")?,
            partition: partition.and_then(|partition| partition.try_into().ok()),
            acks: acks.ok_or_else(|| fields.invalid("acks"))?,
            idempotent: fields.optional("isIdempotent")?.unwrap_or(false),
            record: Record {
                payload: fields.required_bytes("message")?,
                key: request.bytes("key").unwrap_or_default(),
                producer: Producer {
                    id: fields.required_text("producerId")?,
                    epoch: fields.optional("epoch")?.unwrap_or(0),
                    sequence: fields.optional("seqNum")?.unwrap_or(0),
                },
                ..Record::default()
            },
        })
    }
}

/// Converts a CBV2 batch. A new stored batch starts where the producer or its
/// epoch changes, where sequences stop counting up by one (or stop being all
/// zero), and at the byte limit.
pub fn store_batch<'a>(
    batch: &cbv2::Batch<'a>,
    options: &Options,
) -> Result<Transcoded<'a>, TranscodeError> {
    at_once(async |steps| store_batch_in_steps(batch, options, async || {}, steps).await)
}

/// As [`store_batch`]. It awaits `admit_batch` for each stored batch after the first.
pub async fn store_batch_in_steps<'a>(
    batch: &cbv2::Batch<'a>,
    options: &Options,
    admit_batch: impl AsyncFn(),
    steps: &mut Steps,
) -> Result<Transcoded<'a>, TranscodeError> {
    let mut splitter = Splitter::new(options);
    let mut records = batch.records();
    while let Some(record) = records.next() {
        let record = record?;
        let (bytes, batches) = (text_bytes(&record), splitter.done.len());
        if bytes > options.batch_bytes_max {
            splitter.warm(bytes, steps).await;
        }
        splitter.push(&record, || {
            let (count, bytes) = records.remaining();
            let producer_bytes = match record.producer.id.len() {
                0 => 0,
                id_bytes => id_bytes + 20,
            };
            let framing = cbv2::RECORD_OVERHEAD_BYTES + batch.topic.len() + producer_bytes;
            bytes.saturating_sub(count.saturating_mul(framing - STORED_OVERHEAD_BYTES))
        })?;
        if splitter.done.len() > batches {
            admit_batch().await;
        }
        steps.count(bytes).await;
    }
    splitter.finish()
}

/// Converts one record, giving exactly one batch.
pub fn store_record<'a>(
    record: &Record<'a>,
    options: &Options,
) -> Result<Transcoded<'a>, TranscodeError> {
    at_once(async |steps| store_record_in_steps(record, options, steps).await)
}

/// As [`store_record`].
pub async fn store_record_in_steps<'a>(
    record: &Record<'a>,
    options: &Options,
    steps: &mut Steps,
) -> Result<Transcoded<'a>, TranscodeError> {
    let (mut splitter, bytes) = (Splitter::new(options), text_bytes(record));
    if bytes > options.batch_bytes_max {
        splitter.warm(bytes, steps).await;
    }
    splitter.push(record, || 0)?;
    steps.count(bytes).await;
    splitter.finish()
}

/// The fields of a record whose size its client chooses.
#[inline]
fn text_bytes(record: &Record<'_>) -> usize {
    record.key.len() + record.payload.len() + header_text_bytes(record)
}

#[inline]
fn header_text_bytes(record: &Record<'_>) -> usize {
    record.event_type.len()
        + record.metadata.len()
        + record.event_id.len()
        + record.payload_digest.len()
}

struct Splitter<'a> {
    options: Options,
    done: SmallVec<[StoredBatch<'a>; 1]>,
    open: Option<Run<'a>>,
    /// For the next batch.
    warmed: Option<BatchBuilder>,
    last_sequence: u64,
}

struct Run<'a> {
    builder: BatchBuilder,
    producer: Producer<'a>,
    has_keyless_record: bool,
}

impl<'a> Splitter<'a> {
    fn new(options: &Options) -> Self {
        Self {
            options: *options,
            done: SmallVec::new(),
            open: None,
            warmed: None,
            last_sequence: 0,
        }
    }

    /// Prepares for a record of `bytes`, which gets a batch of its own.
    async fn warm(&mut self, bytes: usize, steps: &mut Steps) {
        if bytes <= self.options.record_bytes_max {
            self.warmed = Some(BatchBuilder::warmed(bytes + NAMES_BYTES_MAX, steps).await);
        }
    }

    /// `later_bytes` estimates the stored size of the records after this one.
    #[inline]
    fn push(
        &mut self,
        record: &Record<'a>,
        later_bytes: impl FnOnce() -> usize,
    ) -> Result<(), TranscodeError> {
        if record.transaction.is_some() {
            return Err(TranscodeError::TransactionFields);
        }
        if header_text_bytes(record) == 0
            && record.schema_version == 0
            && record.aggregate_version == 0
        {
            return self.append(record, &[], later_bytes);
        }
        let (mut schema, mut aggregate) = ([0; 20], [0; 20]);
        let schema = decimal(&mut schema, record.schema_version.into());
        let aggregate = decimal(&mut aggregate, record.aggregate_version);
        let (mut headers, mut count) = ([(&[][..], None); 6], 0);
        for (name, value) in [
            (header::EVENT_TYPE, record.event_type),
            (header::SCHEMA_VERSION, schema),
            (header::AGGREGATE_VERSION, aggregate),
            (header::METADATA, record.metadata),
            (header::EVENT_ID, record.event_id),
            (header::PAYLOAD_DIGEST, record.payload_digest),
        ] {
            if !value.is_empty() {
                headers[count] = (name, Some(value));
                count += 1;
            }
        }
        self.append(record, &headers[..count], later_bytes)
    }

    #[inline]
    fn append(
        &mut self,
        record: &Record<'a>,
        headers: &[Header<'_>],
        later_bytes: impl FnOnce() -> usize,
    ) -> Result<(), TranscodeError> {
        let header_bytes = |(name, value): &Header<'_>| name.len() + value.map_or(0, <[u8]>::len);
        let bytes = record.key.len()
            + record.payload.len()
            + headers.iter().map(header_bytes).sum::<usize>();
        let bytes_max = self.options.record_bytes_max;
        if bytes > bytes_max {
            return Err(TranscodeError::RecordTooLarge { bytes, bytes_max });
        }
        // Room for a full-width timestamp delta, and for each header's lengths.
        let stored_bytes = bytes + STORED_OVERHEAD_BYTES + 9 + 6 * headers.len();

        let producer = record.producer;
        let next_sequence = match self.last_sequence {
            0 => Some(0),
            last => last.checked_add(1),
        };
        let mut expect_more = true;
        if let Some(run) = &self.open {
            // A client that changes producer all the time must not make every
            // small batch reserve room for the whole rest of its request.
            expect_more = Some(producer.sequence) == next_sequence
                && producer.epoch == run.producer.epoch
                && (std::ptr::eq(producer.id, run.producer.id) || producer.id == run.producer.id);
            if !expect_more || run.builder.size() + stored_bytes > self.options.batch_bytes_max {
                self.close();
            }
        }
        if self.open.is_none() && producer.id.len() > PRODUCER_ID_BYTES_MAX {
            return Err(TranscodeError::ProducerId);
        }
        let run = self.open.get_or_insert_with(|| {
            let expected = stored_bytes + if expect_more { later_bytes() } else { 0 };
            let capacity = expected.min(self.options.batch_bytes_max.max(stored_bytes));
            Run {
                builder: self
                    .warmed
                    .take()
                    .unwrap_or_else(|| BatchBuilder::with_capacity(capacity)),
                producer,
                has_keyless_record: false,
            }
        });
        let timestamp = match record.timestamp {
            0 => self.options.now_ms,
            given => given,
        };
        let key = Some(record.key).filter(|key| !key.is_empty());
        let value = Some(record.payload);
        run.builder.push(timestamp, key, value, headers);
        run.has_keyless_record |= key.is_none();
        self.last_sequence = producer.sequence;
        Ok(())
    }

    fn close(&mut self) {
        let Some(run) = self.open.take() else { return };
        let (count, max_timestamp) = (run.builder.count(), run.builder.max_timestamp());
        let mut bytes = run.builder.finish();
        if bytes.capacity() > 2 * (bytes.len() + SPARE_BYTES) {
            bytes.shrink_to(bytes.len() + SPARE_BYTES);
        }
        self.done.push(StoredBatch {
            bytes,
            producer: run.producer,
            count,
            max_timestamp,
            has_keyless_record: run.has_keyless_record,
        });
    }

    fn finish(mut self) -> Result<Transcoded<'a>, TranscodeError> {
        self.close();
        let first = self.done.first().ok_or(TranscodeError::Empty)?.producer;
        Ok(Transcoded {
            batches: self.done,
            ack: PublishAck {
                last_offset: 0,
                producer_epoch: first.epoch,
                producer_id: first.id.into(),
                seq_start: first.sequence,
                seq_end: self.last_sequence,
            },
        })
    }
}

/// `number` in decimal; zero, being absent, is empty.
fn decimal(buffer: &mut [u8; 20], number: u64) -> &[u8] {
    let mut free = &mut buffer[..];
    if number != 0 {
        write!(free, "{number}").expect("20 digits hold any u64");
    }
    let unused = free.len();
    &buffer[..buffer.len() - unused]
}
