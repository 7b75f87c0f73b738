//! Leases on queue messages, the receipts that settle them, and their encodings.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde::{Deserialize, Serialize};

use crate::binary::{DecodeError, Reader, put_bytes, require};
use crate::ids::{LaneId, PartitionId, QueueGroupId};
use crate::offset::Offset;
use crate::queue::QUEUE_BATCH_MAX;

/// Makes the text of a receipt start with a letter, so that it never looks like an option.
const TEXT_VERSION: u8 = 1;

/// Names one lease on consecutive messages. Clients treat it as opaque.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct LeaseId {
    /// The lane that granted it.
    pub lane: LaneId,
    /// The queue group's id.
    pub group: QueueGroupId,
    /// The partition's id.
    pub partition: PartitionId,
    /// The offset of its first message.
    pub first: Offset,
    /// How many messages it covers.
    pub count: u32,
    /// How many leases each of them has had, this one included.
    pub version: u32,
    /// Proves that the broker made it.
    pub seal: u64,
}

/// The right to settle some consecutive messages of a lease.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Receipt {
    /// The lease.
    pub lease: LeaseId,
    /// How many of its messages come before these.
    pub skip: u32,
    /// How many these are.
    pub count: u32,
}

impl LeaseId {
    /// The receipt for all of its messages.
    pub fn receipt(self) -> Receipt {
        Receipt {
            lease: self,
            skip: 0,
            count: self.count,
        }
    }

    /// Appends its 44 bytes.
    pub fn encode(&self, out: &mut Vec<u8>) {
        for number in [self.group.0, self.partition.0, self.first.0, self.seal] {
            out.extend_from_slice(&number.to_be_bytes());
        }
        for number in [self.lane.0, self.count, self.version] {
            out.extend_from_slice(&number.to_be_bytes());
        }
    }

    /// Reads what [`LeaseId::encode`] wrote.
    pub fn decode(reader: &mut Reader<'_>) -> Result<Self, DecodeError> {
        Ok(Self {
            group: QueueGroupId(reader.u64("lease")?),
            partition: PartitionId(reader.u64("lease")?),
            first: Offset(reader.u64("lease")?),
            seal: reader.u64("lease")?,
            lane: LaneId(reader.u32("lease")?),
            count: reader.u32("lease")?,
            version: reader.u32("lease")?,
        })
    }
}

impl Receipt {
    /// Its offsets, unless it names none, or some outside its lease.
    pub fn offsets(&self) -> Option<Range<Offset>> {
        let end = self.skip.checked_add(self.count)?;
        let last = self.lease.first.checked_add(end.into())?;
        (self.count > 0 && end <= self.lease.count)
            .then(|| self.lease.first + self.skip.into()..last)
    }

    /// Appends it to the value of a `receipts` field.
    pub fn encode(&self, out: &mut Vec<u8>) {
        self.lease.encode(out);
        out.extend_from_slice(&self.skip.to_be_bytes());
        out.extend_from_slice(&self.count.to_be_bytes());
    }

    /// Reads the value of a `receipts` field.
    pub fn decode_all(bytes: &[u8]) -> Result<Vec<Self>, DecodeError> {
        let (mut reader, mut receipts) = (Reader(bytes), Vec::new());
        while !reader.0.is_empty() {
            require(receipts.len() < QUEUE_BATCH_MAX as usize, "receipt count")?;
            receipts.push(Self {
                lease: LeaseId::decode(&mut reader)?,
                skip: reader.u32("receipt")?,
                count: reader.u32("receipt")?,
            });
        }
        Ok(receipts)
    }
}

/// One word with a checksum, so that a receipt that was mistyped never names another message.
impl fmt::Display for Receipt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut bytes = vec![TEXT_VERSION];
        self.encode(&mut bytes);
        bytes.extend_from_slice(&crc_fast::crc32_iscsi(&bytes).to_be_bytes());
        f.write_str(&BASE64_URL_SAFE_NO_PAD.encode(bytes))
    }
}

/// Text that is not a receipt, or that has been altered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("this is not a receipt")]
pub struct InvalidReceipt;

impl FromStr for Receipt {
    type Err = InvalidReceipt;

    fn from_str(text: &str) -> Result<Self, InvalidReceipt> {
        let decode = || {
            let bytes = BASE64_URL_SAFE_NO_PAD.decode(text).ok()?;
            let (checked, checksum) = bytes.split_last_chunk()?;
            let fields = checked.strip_prefix(&[TEXT_VERSION])?;
            let [receipt] = Self::decode_all(fields).ok()?[..] else {
                return None;
            };
            (crc_fast::crc32_iscsi(checked) == u32::from_be_bytes(*checksum)).then_some(receipt)
        };
        decode().ok_or(InvalidReceipt)
    }
}

/// The messages of one lease, in the reply to POP. The reply is these, back to back, both to a
/// Wire v2 client and between nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Leased<'a> {
    /// The topic that holds them: the dead-letter topic, for messages that were redriven.
    pub topic: &'a str,
    /// The partition's number.
    pub partition: u32,
    /// The lease.
    pub lease: LeaseId,
    /// Which delivery of them this is, from 1.
    pub attempt: u32,
    /// When the lease ends, by the broker's clock.
    pub until_ms: i64,
    /// Uncompressed record batches that hold exactly the lease's messages, in order.
    pub batches: &'a [u8],
}

impl<'a> Leased<'a> {
    /// How many bytes it takes.
    pub fn encoded_len(&self) -> usize {
        const FIXED_BYTES: usize = 4 + 4 + 44 + 4 + 8 + 4;
        FIXED_BYTES + self.topic.len() + self.batches.len()
    }

    /// Appends all of it that comes before the bytes of its batches.
    pub fn encode_header(&self, out: &mut Vec<u8>) {
        put_bytes(out, self.topic);
        out.extend_from_slice(&self.partition.to_be_bytes());
        self.lease.encode(out);
        out.extend_from_slice(&self.attempt.to_be_bytes());
        out.extend_from_slice(&self.until_ms.to_be_bytes());
        out.extend_from_slice(&(self.batches.len() as u32).to_be_bytes());
    }

    /// Appends it.
    pub fn encode(&self, out: &mut Vec<u8>) {
        self.encode_header(out);
        out.extend_from_slice(self.batches);
    }

    /// Reads a whole reply.
    pub fn decode_all(payload: &'a [u8]) -> Result<Vec<Self>, DecodeError> {
        let (mut reader, mut all) = (Reader(payload), Vec::new());
        while !reader.0.is_empty() {
            let (topic, partition) = (reader.text("topic")?, reader.u32("partition")?);
            all.push(Self {
                topic,
                partition,
                lease: LeaseId::decode(&mut reader)?,
                attempt: reader.u32("attempt")?,
                until_ms: reader.i64("end of the lease")?,
                batches: reader.bytes("batches")?,
            });
        }
        Ok(all)
    }
}

/// What became of one receipt: for EXTEND, the lease that replaces it and when that ends.
pub type Settled<E> = Result<Option<(LeaseId, i64)>, E>;
