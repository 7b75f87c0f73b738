//! PUBLISH_RECORDS: one record batch, in the form in which it is stored.

use millrace_model::PRODUCER_ID_BYTES_MAX;
use millrace_model::binary::{DecodeError, Reader, put_bytes, require};

use crate::v2::publish::{Acks, Producer};

/// The first field of the request.
const LAYOUT_VERSION: u16 = 1;

/// The request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PublishRecords<'a> {
    /// Where the records go.
    pub topic: &'a str,
    /// The client chooses it.
    pub partition: u32,
    /// What the producer waits for.
    pub acks: Acks,
    /// Whether the producer asks for its sequences to be checked.
    pub idempotent: bool,
    /// The producer and the first record's sequence.
    pub producer: Producer<'a>,
    /// The rest of the payload, not yet parsed or validated.
    pub batch: &'a [u8],
}

impl<'a> PublishRecords<'a> {
    /// Appends the payload. The batch comes last, with no length before it.
    pub fn encode(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(&LAYOUT_VERSION.to_be_bytes());
        out.extend_from_slice(&[self.acks as u8, u8::from(self.idempotent)]);
        put_bytes(out, self.topic);
        out.extend_from_slice(&self.partition.to_be_bytes());
        put_bytes(out, self.producer.id);
        out.extend_from_slice(&self.producer.epoch.to_be_bytes());
        out.extend_from_slice(&self.producer.sequence.to_be_bytes());
        out.extend_from_slice(self.batch);
    }

    /// Reads a whole payload.
    pub fn decode(payload: &'a [u8]) -> Result<Self, DecodeError> {
        let mut reader = Reader(payload);
        require(reader.u16("version")? == LAYOUT_VERSION, "layout version")?;
        let acks = match reader.u8("acks")? {
            0 => Acks::None,
            1 => Acks::Leader,
            2 => Acks::All,
            _ => return Err(DecodeError::Invalid("acks")),
        };
        let flags = reader.u8("flags")?;
        require(flags <= 1, "flags")?;
        let (topic, partition) = (reader.text("topic")?, reader.u32("partition")?);
        let producer = Producer {
            id: reader.text("producer id")?,
            epoch: reader.i64("producer epoch")?,
            sequence: reader.u64("first sequence")?,
        };
        require(producer.id.len() <= PRODUCER_ID_BYTES_MAX, "producer id")?;
        // Leaves room to count through any batch without overflow.
        require(producer.sequence < 1 << 63, "first sequence")?;
        Ok(Self {
            topic,
            partition,
            acks,
            idempotent: flags == 1,
            producer,
            batch: reader.0,
        })
    }
}

/// Appends the reply: the offset of the batch's last record.
pub fn encode_publish_reply(out: &mut Vec<u8>, last_offset: u64) {
    out.extend_from_slice(&last_offset.to_be_bytes());
}

/// The offset of the batch's last record. Later fields are ignored.
pub fn decode_publish_reply(payload: &[u8]) -> Result<u64, DecodeError> {
    Reader(payload).u64("last offset")
}
