//! Messages inside a frame's body: those of a batch that is sent, and those that are delivered.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use super::properties::Properties;
use super::reader::Reader;

const MAGIC: u32 = 0xDAA3_20A7;
/// A stored message with no body, topic or properties, and with no addresses in its hosts.
const FIXED_BYTES: usize = 83;
/// No bytes, in zlib. Java reads a body of length 0 as null, at which its 4.9 consumers throw and
/// pass over the rest of the pull.
const EMPTY_ZLIB: &[u8] = &[0x78, 0x9C, 3, 0, 0, 0, 0, 1];

/// The bits of a message's `sysFlag`.
pub mod sys_flag {
    pub const COMPRESSED: i32 = 1;
    pub const PREPARED: i32 = 4;
    pub const COMMIT: i32 = 8;
    pub const ROLLBACK: i32 = 12;
    pub const BORN_HOST_V6: i32 = 16;
    pub const STORE_HOST_V6: i32 = 32;

    /// 0 and 3 are zlib, 1 is LZ4 and 2 is zstd.
    pub fn codec(flags: i32) -> i32 {
        flags >> 8 & 7
    }
}

/// One message of a batch.
#[derive(Clone, Copy, Debug)]
pub struct BatchItem<'a> {
    pub flag: i32,
    pub body: &'a [u8],
    pub properties: &'a [u8],
}

/// The messages in the body of a batch. A malformed one is `None`, and the last.
pub fn batch_items<'a>(body: &'a [u8]) -> impl Iterator<Item = Option<BatchItem<'a>>> {
    let item = |rest: &mut Reader<'a>| {
        // Its size, a magic number and a checksum, none of which RocketMQ checks.
        rest.bytes(12)?;
        Some(BatchItem {
            flag: rest.i32()?,
            body: rest.long_bytes()?,
            properties: rest.short_bytes()?,
        })
    };
    let mut rest = Reader(body);
    std::iter::from_fn(move || {
        let next = (!rest.0.is_empty()).then(|| item(&mut rest))?;
        if next.is_none() {
            rest.0 = &[];
        }
        Some(next)
    })
}

/// A message as pulls, POPs, searches and checks deliver it.
#[derive(Clone, Copy, Debug)]
pub struct StoredMessage<'a> {
    /// At most 127 bytes.
    pub topic: &'a str,
    pub queue_id: u32,
    pub queue_offset: u64,
    pub position: u64,
    /// The application's own.
    pub flag: i32,
    pub born_ms: i64,
    pub born_host: SocketAddr,
    pub store_ms: i64,
    pub store_host: SocketAddr,
    pub reconsume_times: i32,
    pub body: &'a [u8],
    pub properties: &'a Properties,
}

fn put_host(out: &mut Vec<u8>, host: SocketAddr) {
    match host.ip() {
        IpAddr::V4(address) => out.extend(address.octets()),
        IpAddr::V6(address) => out.extend(address.octets()),
    }
    out.extend(u32::from(host.port()).to_be_bytes());
}

impl StoredMessage<'_> {
    fn sent_body(&self) -> &[u8] {
        match self.body {
            [] => EMPTY_ZLIB,
            body => body,
        }
    }

    /// What [`StoredMessage::write`] appends.
    pub fn bytes(&self) -> usize {
        let address_bytes = |host: SocketAddr| if host.is_ipv6() { 16 } else { 4 };
        let addresses = address_bytes(self.born_host) + address_bytes(self.store_host);
        let texts = self.topic.len() + self.properties.as_str().len();
        FIXED_BYTES + addresses + self.sent_body().len() + texts
    }

    pub fn write(&self, out: &mut Vec<u8>) {
        out.reserve(self.bytes());
        self.write_head(out);
        out.extend_from_slice(self.body);
        self.write_tail(out);
    }

    /// All that comes before the body.
    pub fn write_head(&self, out: &mut Vec<u8>) {
        let (body, is_empty) = (self.sent_body(), self.body.is_empty());
        let flags = (i32::from(is_empty) * sys_flag::COMPRESSED)
            | (i32::from(self.born_host.is_ipv6()) * sys_flag::BORN_HOST_V6)
            | (i32::from(self.store_host.is_ipv6()) * sys_flag::STORE_HOST_V6);
        let checksum = crc_fast::crc32_iso_hdlc(body) & 0x7FFF_FFFF;
        for word in [self.bytes() as u32, MAGIC, checksum, self.queue_id] {
            out.extend(word.to_be_bytes());
        }
        out.extend(self.flag.to_be_bytes());
        out.extend(self.queue_offset.to_be_bytes());
        out.extend(self.position.to_be_bytes());
        out.extend(flags.to_be_bytes());
        out.extend(self.born_ms.to_be_bytes());
        put_host(out, self.born_host);
        out.extend(self.store_ms.to_be_bytes());
        put_host(out, self.store_host);
        out.extend(self.reconsume_times.to_be_bytes());
        out.extend([0; 8]);
        out.extend((body.len() as u32).to_be_bytes());
        if is_empty {
            out.extend_from_slice(body);
        }
    }

    /// All that comes after the body.
    pub fn write_tail(&self, out: &mut Vec<u8>) {
        let topic_bytes = i8::try_from(self.topic.len()).expect("longer names are hidden");
        let properties = self.properties.as_str();
        out.push(topic_bytes as u8);
        out.extend_from_slice(self.topic.as_bytes());
        out.extend((properties.len() as u16).to_be_bytes());
        out.extend_from_slice(properties.as_bytes());
    }
}

/// The id by which a client finds a message again: its broker's address and its position.
pub fn offset_id(store_host: SocketAddr, position: u64) -> impl fmt::Display {
    fmt::from_fn(move |formatter| {
        match store_host.ip() {
            IpAddr::V4(address) => write!(formatter, "{:08X}", address.to_bits())?,
            IpAddr::V6(address) => write!(formatter, "{:032X}", address.to_bits())?,
        }
        write!(formatter, "{:08X}{position:016X}", store_host.port())
    })
}
