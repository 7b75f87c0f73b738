//! A RocketMQ message as a record, and any record as a message.
//!
//! The body is the value, and properties are headers. The key is the message's group, or else the
//! first of its keys. What a record has no place for goes in one header of text, [`OWN_HEADER`].

use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr};

use millrace_model::PartitionId;
use millrace_model::batch::{BatchBuilder, Header, Record, TAG_HEADER};
use millrace_wire::rocketmq::{PROPERTIES_BYTES_MAX, Properties, StoredMessage, property};

use super::names::CLUSTER;
use super::position::Position;
use super::refusal::Refusal;

/// `BORN_MS BORN_HOST FLAG RECONSUME_TIMES`.
pub const OWN_HEADER: &str = "millrace-rocketmq";
/// Headers that begin so tell the broker what to do, or what it has done.
const RESERVED_PREFIX: &str = "millrace";
/// They are about one send or one delivery, and would be wrong for the next.
const NOT_KEPT: [&str; 7] = [
    property::WAIT,
    property::CLUSTER,
    property::DELAY_LEVEL,
    property::DELAY_SECONDS,
    property::DELAY_MS,
    property::IS_HALF,
    property::RECEIPT,
];
/// Left free in a delivered message's properties, for a receipt and for those of a retry.
const SPARE_PROPERTY_BYTES: usize = 768;
/// The part of that for a retry.
const RETRY_PROPERTY_BYTES: usize = 256;
/// What a message that is sent may have, so that all of them can be delivered.
const KEPT_PROPERTY_BYTES_MAX: usize = PROPERTIES_BYTES_MAX - SPARE_PROPERTY_BYTES;
/// No more could be properties, and a record may have millions.
const HEADERS_READ_MAX: usize = PROPERTIES_BYTES_MAX / 3;

#[derive(Clone, Debug)]
pub struct Message<'a> {
    pub body: &'a [u8],
    pub properties: Properties,
    /// By its producer's clock.
    pub born_ms: i64,
    pub born_host: SocketAddr,
    /// The application's own.
    pub flag: i32,
    pub reconsume_times: i32,
}

/// Where the messages of one reply are.
#[derive(Clone, Copy, Debug)]
pub struct Queue<'a> {
    /// As clients name it.
    pub topic: &'a str,
    pub id: u32,
    pub partition: PartitionId,
    pub store_host: SocketAddr,
}

fn is_kept(name: &str) -> bool {
    !NOT_KEPT.contains(&name)
}

impl<'a> Message<'a> {
    /// It leaves out the headers that properties cannot hold. A null value is an empty body.
    pub fn from_record(record: &Record<'a>) -> Self {
        let body = record.value.unwrap_or_default();
        let other_bytes = (record.encoded_bytes() - body.len()).min(PROPERTIES_BYTES_MAX);
        let mut message = Self {
            body,
            properties: Properties::with_capacity(other_bytes + 32),
            born_ms: record.timestamp,
            born_host: (Ipv4Addr::UNSPECIFIED, 0).into(),
            flag: 0,
            reconsume_times: 0,
        };
        let text = |bytes: &'a [u8]| {
            str::from_utf8(Some(bytes).filter(|it| it.len() <= PROPERTIES_BYTES_MAX)?).ok()
        };
        let headers = record.headers.clone().take(HEADERS_READ_MAX);
        let last = |wanted: &str| {
            let named = headers.clone().filter(|it| it.0 == wanted.as_bytes());
            text(named.last()?.1?)
        };
        let own = last(OWN_HEADER).and_then(|own| message.read_own_header(own));

        let properties = &mut message.properties;
        let mut add = |name: &str, value: &str| {
            let bytes = properties.as_str().len() + name.len() + value.len() + 2;
            let spare = match name {
                property::RETRY_TOPIC | property::ORIGIN_MESSAGE_ID => RETRY_PROPERTY_BYTES,
                _ => 0,
            };
            _ = bytes <= KEPT_PROPERTY_BYTES_MAX + spare && properties.push(name, value);
        };
        // Clients filter by it again, so it must not be crowded out.
        if let Some(tag) = last(TAG_HEADER) {
            add(property::TAG, tag);
        }
        if let Some(key) = record.key.filter(|_| own.is_none()).and_then(text) {
            add(property::KEYS, key);
        }
        for (name, value) in headers.clone().filter_map(|it| Some((text(it.0)?, it.1?))) {
            if is_kept(name) && name != property::TAG && !name.starts_with(RESERVED_PREFIX) {
                text(value).inspect(|value| add(name, value));
            }
        }
        properties.push(property::CLUSTER, CLUSTER);
        message
    }

    fn read_own_header(&mut self, text: &str) -> Option<()> {
        let mut words = text.split(' ');
        (
            self.born_ms,
            self.born_host,
            self.flag,
            self.reconsume_times,
        ) = (
            words.next()?.parse().ok()?,
            words.next()?.parse().ok()?,
            words.next()?.parse().ok()?,
            words.next()?.parse().ok()?,
        );
        Some(())
    }

    /// For remoting to deliver it, as the record at `offset` with this timestamp.
    pub fn stored<'b>(&'b self, queue: Queue<'b>, offset: u64, store_ms: i64) -> StoredMessage<'b> {
        StoredMessage {
            topic: queue.topic,
            queue_id: queue.id,
            queue_offset: offset,
            position: Position::new(queue.partition, offset).0,
            flag: self.flag,
            born_ms: self.born_ms,
            born_host: self.born_host,
            store_ms,
            store_host: queue.store_host,
            reconsume_times: self.reconsume_times,
            body: self.body,
            properties: &self.properties,
        }
    }
}

/// What the broker adds to a message as it becomes a record.
pub(super) struct Stamp<'a> {
    pub now_ms: i64,
    /// The header that delays it.
    pub timer: Option<(&'static str, &'a str)>,
    /// As in RocketMQ, only the body counts. So a retry, with its added properties, always fits.
    pub record_bytes_max: usize,
}

impl Message<'_> {
    /// Adds it to `batch`, unless it cannot be a record of its topic.
    pub(super) fn push_to(
        &self,
        batch: &mut BatchBuilder,
        stamp: &Stamp<'_>,
    ) -> Result<(), Refusal> {
        let mut own = Vec::with_capacity(64);
        let (born_ms, host, flag) = (self.born_ms, self.born_host, self.flag);
        write!(own, "{born_ms} {host} {flag} {}", self.reconsume_times)
            .expect("a vector takes all that is written");

        let mut headers = Vec::<Header<'_>>::with_capacity(8);
        let (mut group, mut first_key, mut property_bytes) = (None, None, 0);
        for (name, value) in self.properties.iter().filter(|it| is_kept(it.0)) {
            property_bytes += name.len() + value.len() + 2;
            match name {
                property::SHARDING_KEY => group = Some(value).filter(|it| !it.is_empty()),
                property::KEYS => first_key = value.split(' ').find(|it| !it.is_empty()),
                _ if name.starts_with(RESERVED_PREFIX) => {
                    let remark = "a property's name may not begin with \"millrace\"";
                    return Err(Refusal::bad_message(remark));
                }
                _ => {}
            }
            let name = if name == property::TAG {
                TAG_HEADER
            } else {
                name
            };
            headers.push((name.as_bytes(), Some(value.as_bytes())));
        }
        // A retry's copy has used some of the spare room, and must still be taken.
        if property_bytes > KEPT_PROPERTY_BYTES_MAX && self.reconsume_times == 0 {
            return Err(Refusal::bad_message(format_args!(
                "the properties have {property_bytes} bytes, and {KEPT_PROPERTY_BYTES_MAX} is the most"
            )));
        }
        headers.push((OWN_HEADER.as_bytes(), Some(&own)));
        headers.extend((stamp.timer).map(|(name, time)| (name.as_bytes(), Some(time.as_bytes()))));

        let key = group.or(first_key).map(str::as_bytes);
        if self.body.len() > stamp.record_bytes_max {
            return Err(too_large(stamp.record_bytes_max));
        }
        batch.push(stamp.now_ms, key, Some(self.body), &headers);
        Ok(())
    }
}

pub(super) fn too_large(record_bytes_max: usize) -> Refusal {
    Refusal::too_large(format_args!(
        "the body is over this topic's limit of {record_bytes_max} bytes; \
         see broker.max_record_size and the topic's max.message.bytes"
    ))
}
