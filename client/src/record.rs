//! Records as they are sent, and as they are read back.

use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bytes::Bytes;
use millrace_model::batch::{self, Header};
use millrace_model::event::header;
use millrace_model::timer::When;
use millrace_wire::v2::cbv2;

use crate::error::Error;

const TIMER_HEADER_BYTES_MAX: usize = 48;

/// A record to send. It borrows its bytes, which `send` copies once.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Record<'a> {
    pub(crate) key: Option<&'a [u8]>,
    pub(crate) value: Option<&'a [u8]>,
    pub(crate) headers: Vec<Header<'a>>,
    pub(crate) partition: Option<u32>,
    pub(crate) timestamp_ms: Option<i64>,
    pub(crate) when: Option<When>,
}

impl<'a> Record<'a> {
    /// A record with this value, which may be empty.
    pub fn new(value: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        Self {
            value: Some(value.as_ref()),
            ..Self::default()
        }
    }

    /// A record with a null value. On a compacted topic it deletes its key.
    pub fn null() -> Self {
        Self::default()
    }

    /// Sets the key. Records with the same non-empty key share a partition.
    pub fn key(mut self, key: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        self.key = Some(key.as_ref());
        self
    }

    /// Adds a header. Names may repeat.
    pub fn header(mut self, name: &'a str, value: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        self.headers.push((name.as_bytes(), Some(value.as_ref())));
        self
    }

    /// Sets the tag, by which readers can [filter](crate::Filter).
    pub fn tag(self, tag: &'a str) -> Self {
        self.header(batch::TAG_HEADER, tag)
    }

    /// Adds a header with a null value.
    pub fn null_header(mut self, name: &'a str) -> Self {
        self.headers.push((name.as_bytes(), None));
        self
    }

    /// Chooses the partition, whatever the key.
    pub fn partition(mut self, partition: u32) -> Self {
        self.partition = Some(partition);
        self
    }

    /// Sets the time, in milliseconds since the Unix epoch. Default: now.
    pub fn timestamp(mut self, timestamp_ms: i64) -> Self {
        self.timestamp_ms = Some(timestamp_ms);
        self
    }

    /// Has the broker hold it for this long, at most 366 days. Its receipt then has a
    /// [`timer`](crate::Receipt::timer) in place of an offset.
    pub fn delay(mut self, delay: Duration) -> Self {
        self.when = Some(When::After(millis_rounded_up(delay)));
        self
    }

    /// Like [`Record::delay`], until this time by the broker's clock. A past time means now.
    pub fn deliver_at(mut self, time: SystemTime) -> Self {
        let at_ms = millis_rounded_up(time.duration_since(UNIX_EPOCH).unwrap_or_default());
        self.when = Some(When::At(at_ms.try_into().unwrap_or(i64::MAX)));
        self
    }

    /// Like [`Record::delay`], for one of RocketMQ's levels: 1 (1 s) to 18 (2 h).
    pub fn delay_level(mut self, level: u32) -> Self {
        self.when = Some(When::level(level.into()));
        self
    }

    /// At least what it adds to a batch.
    pub(crate) fn encoded_bytes_max(&self) -> usize {
        let field = |bytes: Option<&[u8]>| 5 + bytes.map_or(0, <[u8]>::len);
        let headers = self.headers.iter();
        let headers: usize = headers.map(|(n, v)| field(Some(n)) + field(*v)).sum();
        let timer = self.when.map_or(0, |_| TIMER_HEADER_BYTES_MAX);
        22 + timer + field(self.key) + field(self.value) + headers
    }
}

/// A record that was read. Its bytes share the buffer of their whole reply:
/// copy them to keep a few for long.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ConsumedRecord {
    /// The topic.
    pub topic: Arc<str>,
    /// The partition.
    pub partition: u32,
    /// Its place in the partition. Offsets rise, but may have gaps.
    pub offset: u64,
    /// Milliseconds since the Unix epoch.
    pub timestamp: i64,
    /// The key, if it has one.
    pub key: Option<Bytes>,
    /// The value; `None` is null.
    pub value: Option<Bytes>,
    /// Names and values, in the order written.
    pub headers: Vec<(String, Option<Bytes>)>,
}

impl ConsumedRecord {
    /// The value of the last header of this name, unless that is null.
    pub fn header(&self, name: &str) -> Option<&Bytes> {
        self.headers.iter().rfind(|h| h.0 == name)?.1.as_ref()
    }

    /// The tag, if it has one.
    pub fn tag(&self) -> Option<&Bytes> {
        self.header(batch::TAG_HEADER)
    }

    /// `record` must borrow from `buffer`.
    pub(crate) fn from_stored(
        topic: &Arc<str>,
        partition: u32,
        buffer: &Bytes,
        record: batch::Record<'_>,
    ) -> Self {
        let share = |bytes: Option<&[u8]>| bytes.map(|bytes| buffer.slice_ref(bytes));
        let headers = record
            .headers
            .map(|(name, value)| (text(name), share(value)));
        Self {
            topic: topic.clone(),
            partition,
            offset: record.offset,
            timestamp: record.timestamp,
            key: share(record.key),
            value: share(record.value),
            headers: headers.collect(),
        }
    }

    /// The records of a CBV2 payload, with its extra fields as the headers
    /// that they are stored as.
    pub(crate) fn from_cbv2(payload: &Bytes) -> Result<Vec<Self>, Error> {
        let batch = cbv2::Batch::decode(payload)?;
        let topic: Arc<str> = batch.topic.into();
        let partition = batch.partition.try_into().map_err(Error::protocol)?;
        let bytes = |bytes: &[u8]| (!bytes.is_empty()).then(|| payload.slice_ref(bytes));
        let number = |number: u64| (number != 0).then(|| Bytes::from(number.to_string()));
        let convert = |record: cbv2::Record<'_>| {
            let fields = [
                (header::EVENT_TYPE, bytes(record.event_type)),
                (header::SCHEMA_VERSION, number(record.schema_version.into())),
                (header::AGGREGATE_VERSION, number(record.aggregate_version)),
                (header::METADATA, bytes(record.metadata)),
                (header::EVENT_ID, bytes(record.event_id)),
                (header::PAYLOAD_DIGEST, bytes(record.payload_digest)),
            ];
            let present = fields.into_iter().filter(|(_, value)| value.is_some());
            Self {
                topic: topic.clone(),
                partition,
                offset: record.offset,
                timestamp: record.timestamp,
                key: bytes(record.key),
                value: Some(payload.slice_ref(record.payload)),
                headers: present.map(|(name, value)| (text(name), value)).collect(),
            }
        };
        batch.records().map(|record| Ok(convert(record?))).collect()
    }
}

fn millis_rounded_up(time: Duration) -> u64 {
    (time.as_nanos().div_ceil(1_000_000).try_into()).unwrap_or(u64::MAX)
}

fn text(name: &[u8]) -> String {
    String::from_utf8_lossy(name).into_owned()
}

pub(crate) fn now_ms() -> i64 {
    let since_epoch = SystemTime::now().duration_since(UNIX_EPOCH);
    since_epoch.map_or(0, |elapsed| elapsed.as_millis() as i64)
}
