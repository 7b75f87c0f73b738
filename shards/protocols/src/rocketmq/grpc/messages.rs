//! gRPC's form of a message. What it has as fields, remoting has as properties, and so they are stored.

use std::net::SocketAddr;

use aws_lc_rs::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY};
use bytes::Bytes;
use millrace_runtime::pace;
use millrace_wire::rocketmq::grpc::{
    self, Code, Digest, DigestType, Encoding, MessageType, Resource, Status, SystemProperties, Time,
};
use millrace_wire::rocketmq::{PROPERTIES_BYTES_MAX, Properties, property};

use super::call::topic_name;
use crate::rocketmq::message::Message;
use crate::rocketmq::names::stored_name;
use crate::rocketmq::send::Compression;

/// The name that the producer gives its host. RocketMQ stores these two under the same names.
const BORN_HOST: &str = "__BORNHOST";
const TRACE_CONTEXT: &str = "TRACE_CONTEXT";
/// The properties that are not an application's.
const SYSTEM: [&str; 17] = [
    property::UNIQUE_KEY,
    property::TAG,
    property::KEYS,
    property::SHARDING_KEY,
    property::WAIT,
    property::CLUSTER,
    property::DELAY_LEVEL,
    property::DELAY_SECONDS,
    property::DELAY_MS,
    property::DELIVER_MS,
    property::IS_HALF,
    property::PRODUCER_GROUP,
    property::FIRST_CHECK_SECONDS,
    property::CHECKS,
    property::RECEIPT,
    BORN_HOST,
    TRACE_CONTEXT,
];
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
/// Hashing this much takes under a tenth of a millisecond.
const HASHED_BYTES_MAX: usize = 32 << 10;

/// A message that a producer has sent.
pub(super) struct Arrived {
    /// As the client names it.
    pub topic: String,
    /// Empty if the producer gave none.
    pub id: String,
    /// Messages of one group keep their order.
    pub group: Option<String>,
    pub compression: Option<Compression>,
    /// Whether it is neither delayed nor a half message.
    pub is_plain: bool,
    properties: Properties,
    born_ms: i64,
    body: Bytes,
}

/// Adds a property unless it is empty. `code` is for text that cannot be stored.
fn add(properties: &mut Properties, name: &str, value: &str, code: Code) -> Result<(), Status> {
    if value.is_empty() || properties.push(name, value) {
        return Ok(());
    }
    let bytes = properties.as_str().len() + name.len() + value.len() + 2;
    Err(match bytes > PROPERTIES_BYTES_MAX {
        true => Status::new(
            Code::MessagePropertiesTooLarge,
            "the properties are over 32 KiB",
        ),
        false => Status::new(code, "a name is empty, or some text holds the byte 1 or 2"),
    })
}

impl Arrived {
    pub fn new(message: grpc::Message) -> Result<Self, Status> {
        let topic = topic_name(&message.topic)?;
        let system = message.system_properties.unwrap_or_default();
        let is_half = match MessageType::try_from(system.message_type) {
            Ok(MessageType::Lite | MessageType::Priority) | Err(_) => {
                let text = "only normal, FIFO, delayed and transactional messages are supported";
                return Err(Status::new(Code::Unsupported, text));
            }
            Ok(kind) => kind == MessageType::Transaction,
        };
        let compression = match Encoding::try_from(system.body_encoding) {
            Ok(Encoding::Unspecified | Encoding::Identity) => None,
            Ok(Encoding::Gzip) if message.body.starts_with(&GZIP_MAGIC) => Some(Compression::Gzip),
            Ok(Encoding::Gzip) => Some(Compression::Zlib),
            Err(_) => {
                return Err(Status::new(
                    Code::Unsupported,
                    "the body's encoding is unknown",
                ));
            }
        };
        if system.tag().contains('|') {
            return Err(Status::new(Code::IllegalMessageTag, "a tag may not hold |"));
        }

        let mut properties = Properties::with_capacity(256);
        let mut add = |name: &str, value: &str, code| add(&mut properties, name, value, code);
        add(
            property::UNIQUE_KEY,
            &system.message_id,
            Code::IllegalMessageId,
        )?;
        add(property::TAG, system.tag(), Code::IllegalMessageTag)?;
        add(
            property::KEYS,
            &system.keys.join(" "),
            Code::IllegalMessageKey,
        )?;
        add(
            property::SHARDING_KEY,
            system.message_group(),
            Code::IllegalMessageGroup,
        )?;
        add(BORN_HOST, &system.born_host, Code::BadRequest)?;
        add(TRACE_CONTEXT, system.trace_context(), Code::BadRequest)?;
        let deliver_ms = (system.delivery_timestamp.as_ref().map(Time::ms)).filter(|ms| *ms > 0);
        if let Some(ms) = deliver_ms {
            add(property::DELIVER_MS, &ms.to_string(), Code::BadRequest)?;
        }
        if is_half {
            let group = stored_name(topic).unwrap_or_default();
            add(property::IS_HALF, "true", Code::BadRequest)?;
            add(property::PRODUCER_GROUP, &group, Code::BadRequest)?;
            if let Some(time) = &system.orphaned_transaction_recovery_duration {
                let seconds = time.seconds.to_string();
                add(property::FIRST_CHECK_SECONDS, &seconds, Code::BadRequest)?;
            }
        }
        for (name, value) in &message.user_properties {
            if SYSTEM.contains(&&**name) {
                let text = format!("the property {name} is the broker's own");
                return Err(Status::new(Code::IllegalMessagePropertyKey, text));
            }
            add(name, value, Code::IllegalMessagePropertyKey)?;
        }
        Ok(Self {
            topic: topic.into(),
            id: system.message_id,
            group: system.message_group.filter(|group| !group.is_empty()),
            compression,
            is_plain: !is_half && deliver_ms.is_none(),
            properties,
            born_ms: system.born_timestamp.as_ref().map_or(0, Time::ms),
            body: message.body,
        })
    }

    /// It can be taken once.
    pub fn take(&mut self, peer: SocketAddr) -> Message<'_> {
        Message {
            body: &self.body,
            properties: std::mem::take(&mut self.properties),
            born_ms: self.born_ms,
            born_host: SocketAddr::new(peer.ip().to_canonical(), peer.port()),
            flag: 0,
            reconsume_times: 0,
        }
    }
}

/// All of a stored message but its body. `system` has what is known of this delivery of it, and an id
/// for a record that has none.
pub(super) async fn describe(
    message: &Message<'_>,
    topic: Resource,
    mut system: SystemProperties,
) -> grpc::Message {
    let (mut described, mut is_half) = (grpc::Message::default(), false);
    for (name, value) in message.properties.iter().filter(|it| !it.1.is_empty()) {
        match name {
            property::UNIQUE_KEY => system.message_id = value.into(),
            property::TAG => system.tag = Some(value.into()),
            property::KEYS => {
                let keys = value.split(' ').filter(|key| !key.is_empty());
                system.keys = keys.map(String::from).collect();
            }
            property::SHARDING_KEY => system.message_group = Some(value.into()),
            property::DELIVER_MS => {
                system.delivery_timestamp = value.parse().ok().map(valid_time);
            }
            property::PRODUCER_GROUP => is_half = true,
            BORN_HOST => system.born_host = value.into(),
            TRACE_CONTEXT => system.trace_context = Some(value.into()),
            _ if SYSTEM.contains(&name) => {}
            _ => drop(described.user_properties.insert(name.into(), value.into())),
        }
    }
    if system.born_host.is_empty() {
        system.born_host = message.born_host.ip().to_string();
    }
    system.set_message_type(match system {
        _ if is_half => MessageType::Transaction,
        _ if system.delivery_timestamp.is_some() => MessageType::Delay,
        _ if system.message_group.is_some() => MessageType::Fifo,
        _ => MessageType::Normal,
    });
    system.set_body_encoding(Encoding::Identity);
    system.born_timestamp = Some(valid_time(message.born_ms));
    system.body_digest = Some(digest(message.body).await);
    (described.topic, described.system_properties) = (Some(topic), Some(system));
    described
}

/// A producer can store any number as a time, and Java's client fails a whole reply for one that is
/// outside protobuf's range.
pub(super) fn valid_time(ms: i64) -> Time {
    const END_OF_9999_MS: i64 = 253_402_300_799_999;
    Time::from_ms(ms.clamp(0, END_OF_9999_MS))
}

/// The SDKs agree on how to write a SHA-1, and not on how to write a CRC.
async fn digest(body: &[u8]) -> Digest {
    const DIGITS: &[u8; 16] = b"0123456789ABCDEF";
    let mut hash = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
    for piece in body.chunks(HASHED_BYTES_MAX) {
        hash.update(piece);
        pace().await;
    }
    let hash = hash.finish();
    let halves = hash.as_ref().iter().flat_map(|byte| [byte >> 4, byte & 15]);
    Digest {
        kind: DigestType::Sha1.into(),
        checksum: halves
            .map(|half| char::from(DIGITS[usize::from(half)]))
            .collect(),
    }
}
