//! FETCH_RECORDS: stored batches from several partitions, with a long poll.

use bytes::Bytes;
use millrace_model::binary::{DecodeError, Reader, patch, put_bytes, put_with, require};

use crate::splice::Splices;
use crate::v2::error::TypedError;

/// The first field of the request.
const LAYOUT_VERSION: u16 = 1;

/// The most partitions in one request.
pub const FETCH_PARTITIONS_MAX: usize = 16_384;

const DATA: u8 = 0;
const ERROR: u8 = 1;

/// Where to read one partition from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FetchPosition<'a> {
    /// The topic.
    pub topic: &'a str,
    /// The partition.
    pub partition: u32,
    /// The first offset wanted.
    pub offset: u64,
}

/// The request. It is answered once any partition has data or an error.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FetchRecords<'a> {
    /// How long to wait for that; 0 answers at once.
    pub wait_ms: u32,
    /// The limit for all partitions together. The first batch is returned whatever its size.
    pub bytes_max: u32,
    /// At least one. `bytes_max` is spent on them in order.
    pub partitions: Vec<FetchPosition<'a>>,
    /// Which of their records are wanted.
    pub filter: FilterText<'a>,
}

/// A filter as it is sent. An empty part asks for nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FilterText<'a> {
    /// Alternatives such as `A||B`.
    pub tags: &'a str,
    /// An SQL92 condition on headers.
    pub sql: &'a str,
}

impl<'a> FetchRecords<'a> {
    /// Appends the payload.
    pub fn encode(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(&LAYOUT_VERSION.to_be_bytes());
        for number in [self.wait_ms, self.bytes_max, self.partitions.len() as u32] {
            out.extend_from_slice(&number.to_be_bytes());
        }
        for position in &self.partitions {
            put_bytes(out, position.topic);
            out.extend_from_slice(&position.partition.to_be_bytes());
            out.extend_from_slice(&position.offset.to_be_bytes());
        }
        if self.filter != FilterText::default() {
            put_bytes(out, self.filter.tags);
            put_bytes(out, self.filter.sql);
        }
    }

    /// Reads a whole payload.
    pub fn decode(payload: &'a [u8]) -> Result<Self, DecodeError> {
        let mut reader = Reader(payload);
        require(reader.u16("version")? == LAYOUT_VERSION, "layout version")?;
        let (wait_ms, bytes_max) = (reader.u32("wait")?, reader.u32("byte limit")?);
        let count = reader.u32("partition count")? as usize;
        let allowed = 1..=FETCH_PARTITIONS_MAX;
        require(allowed.contains(&count), "partition count")?;
        let mut partitions = Vec::new();
        for _ in 0..count {
            partitions.push(FetchPosition {
                topic: reader.text("topic")?,
                partition: reader.u32("partition")?,
                offset: reader.u64("offset")?,
            });
        }
        let mut filter = FilterText::default();
        if !reader.0.is_empty() {
            (filter.tags, filter.sql) = (reader.text("tags")?, reader.text("condition")?);
        }
        reader.end("the filter")?;
        Ok(Self {
            wait_ms,
            bytes_max,
            partitions,
            filter,
        })
    }
}

/// A partition's bounds, and how far a reply has read it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LogRange {
    /// The first offset still kept.
    pub earliest_offset: u64,
    /// The first offset not yet readable.
    pub end_offset: u64,
    /// Where the next fetch starts.
    pub next_offset: u64,
}

/// What was read from one partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FetchedData<'a> {
    /// The bounds, and the next offset.
    pub range: LogRange,
    /// Whole stored batches, perhaps compressed. The first may begin before
    /// the offset asked for.
    pub batches: &'a [u8],
}

/// One partition's part of the reply.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FetchedPartition<'a> {
    /// The topic.
    pub topic: &'a str,
    /// The partition.
    pub partition: u32,
    /// Its data, or why there is none.
    pub result: Result<FetchedData<'a>, TypedError>,
}

/// Appends the reply, which is complete after every call. Partitions may come
/// in any order, and one with nothing to report may be left out.
#[derive(Debug)]
pub struct FetchReplyWriter<'o> {
    out: &'o mut Vec<u8>,
    count_at: usize,
    count: u32,
    /// Of the last partition's batches.
    length_at: usize,
    length: u32,
}

impl<'o> FetchReplyWriter<'o> {
    /// A reply with no partitions so far.
    pub fn new(out: &'o mut Vec<u8>) -> Self {
        let count_at = out.len();
        out.extend_from_slice(&[0; 4]);
        Self {
            out,
            count_at,
            count: 0,
            length_at: 0,
            length: 0,
        }
    }

    /// Adds a partition whose batches, if any, `batches` appends.
    pub fn data(
        &mut self,
        topic: &str,
        partition: u32,
        range: LogRange,
        batches: impl FnOnce(&mut Vec<u8>),
    ) {
        self.begin(topic, partition, DATA);
        for offset in [range.earliest_offset, range.end_offset, range.next_offset] {
            self.out.extend_from_slice(&offset.to_be_bytes());
        }
        self.length_at = self.out.len();
        put_with(self.out, batches);
        self.length = (self.out.len() - self.length_at - 4) as u32;
    }

    /// Adds a batch to the partition that [`FetchReplyWriter::data`] added last. A large one is left to
    /// `splices`.
    pub fn add_batch(&mut self, batch: &Bytes, splices: &mut Splices) {
        splices.put(self.out, batch);
        self.length += batch.len() as u32;
        patch(self.out, self.length_at, self.length.to_be_bytes());
    }

    /// Adds a partition that could not be read.
    pub fn error(&mut self, topic: &str, partition: u32, error: &TypedError) {
        self.begin(topic, partition, ERROR);
        put_with(self.out, |out| error.encode(out));
    }

    fn begin(&mut self, topic: &str, partition: u32, tag: u8) {
        self.count += 1;
        patch(self.out, self.count_at, self.count.to_be_bytes());
        put_bytes(self.out, topic);
        self.out.extend_from_slice(&partition.to_be_bytes());
        self.out.push(tag);
    }
}

/// Reads a whole reply.
pub fn decode_fetch_reply(payload: &[u8]) -> Result<Vec<FetchedPartition<'_>>, DecodeError> {
    let mut reader = Reader(payload);
    let count = reader.u32("partition count")? as usize;
    require(count <= FETCH_PARTITIONS_MAX, "partition count")?;
    let mut partitions = Vec::new();
    for _ in 0..count {
        let (topic, partition) = (reader.text("topic")?, reader.u32("partition")?);
        let result = match reader.u8("result tag")? {
            DATA => Ok(FetchedData {
                range: LogRange {
                    earliest_offset: reader.u64("earliest offset")?,
                    end_offset: reader.u64("end offset")?,
                    next_offset: reader.u64("next offset")?,
                },
                batches: reader.bytes("batches")?,
            }),
            ERROR => Err(TypedError::decode(reader.bytes("error")?)?),
            _ => return Err(DecodeError::Invalid("result tag")),
        };
        partitions.push(FetchedPartition {
            topic,
            partition,
            result,
        });
    }
    reader.end("the last partition")?;
    Ok(partitions)
}
