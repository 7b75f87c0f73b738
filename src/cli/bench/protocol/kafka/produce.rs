//! A Produce frame that is encoded once and then patched. It holds one batch for one partition.

use std::ops::Range;
use std::time::{SystemTime, UNIX_EPOCH};

use kafka_protocol::messages::ProduceRequest;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use millrace_model::batch::{self, BatchBuilder};
use millrace_model::compression::{self, Codec};
use millrace_wire::kafka::LENGTH_BYTES;

use super::call::{self, TIMEOUT_MS, check, only, text};
use super::transaction::Identity;
use crate::cli::bench::args::{Acks, Plan};
use crate::cli::bench::error::BenchError;
use crate::cli::bench::protocol::traits::{KEY_BYTES, Publisher, Transactor, key, patch};

/// The first version with variable-length sizes and tagged fields.
const FLEXIBLE: i16 = 9;
const CORRELATION_AT: usize = LENGTH_BYTES + 4;
// Places in a batch's header.
const CODEC_AT: usize = 22;
const BASE_TIMESTAMP_AT: usize = 27;
const BASE_SEQUENCE_AT: usize = 53;

pub(super) struct Template {
    version: i16,
    codec: Codec,
    idempotent: bool,
    identity: Option<Identity>,
    plain: Vec<u8>,
    /// The frame and its batch, if there is a codec.
    compressed: Vec<u8>,
    compressed_batch: Vec<u8>,
    /// The batch's size follows the partition.
    partition_at: usize,
    batch: Range<usize>,
    /// Where each value starts in the batch.
    values_at: Vec<u32>,
    value_bytes: usize,
    keys: Option<u64>,
    last_request: u64,
    /// What every reply holds between its correlation id and its partition, once one was decoded.
    reply_head: Vec<u8>,
    topic_bytes: usize,
}

/// Ends a frame that stops after its partition number, and says where the batch went.
fn append_batch(frame: &mut Vec<u8>, version: i16, batch: &[u8]) -> Range<usize> {
    if version >= FLEXIBLE {
        let mut size = batch.len() + 1;
        while size >= 0x80 {
            frame.push(size as u8 | 0x80);
            size >>= 7;
        }
        frame.push(size as u8);
    } else {
        frame.extend_from_slice(&(batch.len() as u32).to_be_bytes());
    }
    let place = frame.len()..frame.len() + batch.len();
    frame.extend_from_slice(batch);
    if version >= FLEXIBLE {
        // No tagged fields: for the partition, the topic and the request.
        frame.extend_from_slice(&[0; 3]);
    }
    call::set_length(frame);
    place
}

impl Template {
    pub(super) fn new(
        plan: &Plan,
        version: i16,
        producer: Option<(i64, i16)>,
        identity: Option<Identity>,
        values: &[&[u8]],
    ) -> Result<Self, BenchError> {
        let mut builder = BatchBuilder::new();
        if let Some((id, epoch)) = producer {
            builder.set_producer(id, epoch, 0);
        }
        if identity.is_some() {
            builder.set_transactional();
        }
        let push = |value: &&[u8]| {
            let key = plan.args.keys.map(|_| &[0; KEY_BYTES][..]);
            builder.push(0, key, Some(value), &[]);
            // Only the count of headers, one byte, follows a value.
            (builder.size() - 1 - value.len()) as u32
        };
        let values_at = values.iter().map(push).collect();

        let topic = TopicProduceData::default()
            .with_name(text(&plan.topic).into())
            .with_partition_data(vec![PartitionProduceData::default()]);
        let request = ProduceRequest::default()
            .with_acks(match plan.acks {
                Acks::None => 0,
                Acks::Leader => 1,
                Acks::All => -1,
            })
            .with_transactional_id(identity.as_ref().map(|it| it.id.clone()))
            .with_timeout_ms(TIMEOUT_MS)
            .with_topic_data(vec![topic]);
        let mut plain = call::encode(version, &request)?;
        // An empty batch takes four bytes in either encoding: a size, or a size and three tags.
        plain.truncate(plain.len() - 4);
        Ok(Self {
            version,
            codec: plan.args.compression.codec(),
            idempotent: producer.is_some(),
            identity,
            partition_at: plain.len() - 4,
            batch: append_batch(&mut plain, version, &builder.finish()),
            plain,
            compressed: Vec::new(),
            compressed_batch: Vec::new(),
            values_at,
            value_bytes: plan.args.size as usize,
            keys: plan.args.keys,
            last_request: 0,
            reply_head: Vec::new(),
            topic_bytes: plan.topic.len(),
        })
    }

    /// Whether `body`, a reply without its correlation id, starts as an earlier success did.
    fn repeats_a_success(&self, body: &[u8]) -> bool {
        let rest = body.strip_prefix(self.reply_head.as_slice());
        !self.reply_head.is_empty() && matches!(rest, Some([_, _, _, _, 0, 0, ..]))
    }

    /// Decodes a reply in full.
    fn check_reply(&mut self, reply: &[u8], body: &[u8]) -> Result<(), BenchError> {
        let decoded = call::decode::<ProduceRequest>(self.version, reply)?;
        let partition = only(&only(&decoded.responses)?.partition_responses)?;
        check(partition.error_code, partition.error_message.as_deref())?;
        // Tags, count of topics, the name's length, the name, count of partitions.
        let head_bytes = match (self.version >= FLEXIBLE, body.first()) {
            (false, _) => 4 + 2 + self.topic_bytes + 4,
            (true, Some(0)) => 3 + usize::from(self.topic_bytes >= 127) + self.topic_bytes + 1,
            (true, _) => 0,
        };
        self.reply_head = body.get(..head_bytes).unwrap_or_default().to_vec();
        Ok(())
    }
}

impl Publisher for Template {
    fn take_transactor(&mut self) -> Option<Box<dyn Transactor>> {
        Some(Box::new(self.identity.take()?))
    }

    fn prepare(
        &mut self,
        request: u64,
        partition: u32,
        first_sequence: u64,
        stamp: &mut dyn FnMut(u32, &mut [u8]),
    ) -> Result<(), BenchError> {
        self.last_request = request;
        let correlation = (request as u32).to_be_bytes();
        patch(&mut self.plain, CORRELATION_AT, correlation);
        patch(&mut self.plain, self.partition_at, partition.to_be_bytes());
        let plain = &mut self.plain[self.batch.clone()];
        for (position, at) in (0..).zip(&self.values_at) {
            stamp(position, &mut plain[*at as usize..][..self.value_bytes]);
        }
        if let Some(keys) = self.keys {
            // The value's length, a zigzag varint, lies between the key and the value.
            let before_bytes = KEY_BYTES + (2 * self.value_bytes).ilog2() as usize / 7 + 1;
            for (sequence, at) in (first_sequence..).zip(&self.values_at) {
                patch(plain, *at as usize - before_bytes, key(keys, sequence));
            }
        }
        if self.idempotent {
            let sequence = first_sequence as i32 & i32::MAX;
            patch(plain, BASE_SEQUENCE_AT, sequence.to_be_bytes());
        }
        let now = SystemTime::now().duration_since(UNIX_EPOCH);
        let now_ms = now.unwrap_or_default().as_millis() as i64;
        patch(plain, BASE_TIMESTAMP_AT, now_ms.to_be_bytes());
        if self.codec == Codec::None {
            // This also renews the checksum.
            batch::set_max_timestamp(plain, now_ms);
            return Ok(());
        }

        let (header, records) = plain.split_at(batch::HEADER_BYTES);
        let packed = &mut self.compressed_batch;
        header.clone_into(packed);
        packed[CODEC_AT] = self.codec.id();
        compression::compress(self.codec, records, packed);
        batch::set_max_timestamp(packed, now_ms);
        self.plain[..self.partition_at + 4].clone_into(&mut self.compressed);
        append_batch(&mut self.compressed, self.version, packed);
        Ok(())
    }

    fn frame(&self) -> &[u8] {
        match self.codec {
            Codec::None => &self.plain,
            _ => &self.compressed,
        }
    }

    fn acknowledged(&mut self, reply: &[u8]) -> Result<u64, BenchError> {
        let (correlation, body) = (reply[LENGTH_BYTES..].split_first_chunk())
            .expect("a frame holds a correlation id at least");
        if !self.repeats_a_success(body) {
            self.check_reply(reply, body)?;
        }
        let age = (self.last_request as u32).wrapping_sub(u32::from_be_bytes(*correlation));
        Ok(self.last_request.saturating_sub(age.into()))
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;
    use kafka_protocol::messages::produce_response::{
        PartitionProduceResponse, TopicProduceResponse,
    };
    use kafka_protocol::messages::{ProduceResponse, RequestHeader, ResponseHeader};
    use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion};
    use millrace_model::batch::Batch;

    use super::*;
    use crate::cli::bench::Args;

    fn template(version: i16, topic: &str, codec: Codec) -> Template {
        #[derive(Parser)]
        struct Line {
            #[command(flatten)]
            args: Args,
        }
        let line = ["bench", "--topic", topic, "--compression", codec.name()];
        let plan = Plan::new(Line::parse_from(line).args, &[0]).unwrap();
        Template::new(&plan, version, Some((7, 1)), None, &[&[0; 100][..]; 70]).unwrap()
    }

    #[test]
    fn a_patched_frame_decodes_in_every_version_and_codec() {
        for (version, codec) in (3..=11).flat_map(|v| Codec::ALL.map(|codec| (v, codec))) {
            let mut template = template(version, "t", codec);
            let stamp = &mut |position, value: &mut [u8]| value.fill(position as u8);
            template.prepare(1, 0, 0, stamp).unwrap();
            template.prepare(2, 5, (1 << 31) + 3, stamp).unwrap();

            let frame = template.frame();
            assert_eq!(call::frame_bytes(frame).unwrap(), Some(frame.len()));
            let rest = &mut &frame[LENGTH_BYTES..];
            let header = RequestHeader::decode(rest, ProduceRequest::header_version(version));
            let request = ProduceRequest::decode(rest, version).unwrap();
            let data = &request.topic_data[0].partition_data[0];
            let correlation = header.unwrap().correlation_id;
            assert_eq!((correlation, data.index, rest.len()), (2, 5, 0));
            let batch = Batch::parse_exact(data.records.as_ref().unwrap()).unwrap();
            batch.verify_checksum().unwrap();
            assert_eq!((batch.codec(), batch.base_sequence()), (codec, 3));
            for (position, record) in (0..).zip(batch.records(1 << 20).unwrap().iter()) {
                let record = record.unwrap();
                assert_eq!(record.value, Some(&[position; 100][..]));
                assert_eq!(record.timestamp, batch.max_timestamp());
            }
        }
    }

    #[test]
    fn a_refusal_is_noticed_after_a_run_of_successes() {
        for (version, name_bytes) in (3..=11).flat_map(|v| [1, 126, 127].map(|n| (v, n))) {
            let name = "t".repeat(name_bytes);
            let reply = |error_code| {
                let partition = PartitionProduceResponse::default().with_error_code(error_code);
                let topic = TopicProduceResponse::default()
                    .with_name(text(&name).into())
                    .with_partition_responses(vec![partition]);
                let mut frame = vec![0; LENGTH_BYTES];
                let header = ResponseHeader::default().with_correlation_id(9);
                let body = ProduceResponse::default().with_responses(vec![topic]);
                (header.encode(&mut frame, ProduceResponse::header_version(version)))
                    .and_then(|()| body.encode(&mut frame, version))
                    .unwrap();
                frame
            };
            let mut template = template(version, &name, Codec::None);
            let request = (1 << 32) + 9;
            template.prepare(request + 2, 0, 0, &mut |_, _| {}).unwrap();
            assert_eq!(template.acknowledged(&reply(0)).unwrap(), request);
            assert!(template.repeats_a_success(&reply(0)[8..]));
            for error_code in [6, 256] {
                let refusal = template.acknowledged(&reply(error_code));
                assert!(matches!(refusal, Err(BenchError::Refused(_))));
            }
        }
    }
}
