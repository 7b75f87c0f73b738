//! FETCH_RECORDS: stored batches from several partitions, with a long poll.

use bytes::Bytes;
use millrace_model::binary::{DecodeError, Reader, patch, put_bytes, put_with, require};

use crate::splice::Splices;
use crate::v2::error::TypedError;

/// The first field of the request.
const LAYOUT_VERSION: u16 = 1;
/// The same, of a [`SessionFetch`].
const SESSION_LAYOUT_VERSION: u16 = 2;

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
        self.encode_fields(out);
    }

    fn encode_fields(&self, out: &mut Vec<u8>) {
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
        Self::decode_fields(reader, 1)
    }

    fn decode_fields(mut reader: Reader<'a>, count_min: usize) -> Result<Self, DecodeError> {
        let (wait_ms, bytes_max) = (reader.u32("wait")?, reader.u32("byte limit")?);
        let count = reader.u32("partition count")? as usize;
        let allowed = count_min..=FETCH_PARTITIONS_MAX;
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

/// The request within a fetch session, in which the broker remembers the connection's partitions.
/// Its reply begins with the session's id: see [`decode_session_reply`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SessionFetch<'a> {
    /// 0 asks for a new session, and `fetch` then names every partition.
    pub id: u32,
    /// 0 in that request. Later ones count from 1, and start again after `i32::MAX`.
    pub epoch: u32,
    /// The topics and partitions that are no longer wanted.
    pub forgotten: Vec<(&'a str, u32)>,
    /// It names the partitions that are new or are to be read from another offset, if there are any.
    pub fetch: FetchRecords<'a>,
}

impl<'a> SessionFetch<'a> {
    /// Whether a payload is one of these, and not a plain [`FetchRecords`].
    pub fn is_layout_of(payload: &[u8]) -> bool {
        payload.starts_with(&SESSION_LAYOUT_VERSION.to_be_bytes())
    }

    /// The epoch that follows `epoch`.
    pub fn next_epoch(epoch: u32) -> u32 {
        epoch % i32::MAX as u32 + 1
    }

    /// Appends the payload.
    pub fn encode(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(&SESSION_LAYOUT_VERSION.to_be_bytes());
        for number in [self.id, self.epoch, self.forgotten.len() as u32] {
            out.extend_from_slice(&number.to_be_bytes());
        }
        for (topic, partition) in &self.forgotten {
            put_bytes(out, topic);
            out.extend_from_slice(&partition.to_be_bytes());
        }
        self.fetch.encode_fields(out);
    }

    /// Reads a whole payload.
    pub fn decode(payload: &'a [u8]) -> Result<Self, DecodeError> {
        let mut reader = Reader(payload);
        require(
            reader.u16("version")? == SESSION_LAYOUT_VERSION,
            "layout version",
        )?;
        let (id, epoch) = (reader.u32("session")?, reader.u32("epoch")?);
        require((id == 0) == (epoch == 0), "epoch")?;
        let count = reader.u32("forgotten count")? as usize;
        require(count <= FETCH_PARTITIONS_MAX, "forgotten count")?;
        let mut forgotten = Vec::new();
        for _ in 0..count {
            forgotten.push((reader.text("topic")?, reader.u32("partition")?));
        }
        let fetch = FetchRecords::decode_fields(reader, usize::from(id == 0))?;
        Ok(Self {
            id,
            epoch,
            forgotten,
            fetch,
        })
    }
}

/// Splits the reply to a [`SessionFetch`] into the session's id, which is 0 if there is none, and
/// what [`decode_fetch_reply`] reads.
pub fn decode_session_reply(payload: &[u8]) -> Result<(u32, &[u8]), DecodeError> {
    let mut reader = Reader(payload);
    Ok((reader.u32("session")?, reader.0))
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
