//! Wire v2. Publishing is the stock SDKs' CBV2 PUBLISH, producer fields and all. A consumer of one
//! partition uses CONSUME, and a consumer of several uses FETCH_RECORDS.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fmt::Display;
use std::io::{Read, Write};
use std::net::SocketAddr;
use std::ops::Range;
use std::sync::Arc;

use millrace_model::batch;
use millrace_model::compression::Codec;
use millrace_wire::v2::extension::{
    FetchPosition, FetchRecords, SessionFetch, TopicChange, TopicDescription, decode_fetch_reply,
    decode_session_reply,
};
use millrace_wire::v2::frame::{
    self, Envelope, FrameHeader, HEADER_BYTES, PAYLOAD_BYTES_MAX, Status,
};
use millrace_wire::v2::{Command, OkLine, Producer, RequestWriter, TypedError, cbv2, negotiation};

use super::cursors::{Cursor, Cursors};
use super::traits::{
    FETCH_BYTES_MAX, Fetcher, FrameBytes, KEY_BYTES, POLL_WAIT_MS, Protocol, Publisher, bad_reply,
    key, not_asked_for, patch,
};
use crate::cli::bench::args::{Acks, Plan};
use crate::cli::bench::error::BenchError;
use crate::cli::bench::socket::{Socket, resolve};

#[derive(Clone)]
pub(super) struct Wire {
    pub(super) plan: Arc<Plan>,
    pub(super) server: SocketAddr,
}

fn too_large(error: impl Display) -> BenchError {
    BenchError::Flags(format!("the request does not fit in a frame: {error}"))
}

pub(super) fn refused(error: TypedError) -> BenchError {
    match error.field("topic") {
        Some(topic) if error.code == "topic_not_found" => BenchError::NoTopic(topic.to_owned()),
        _ => BenchError::Refused(error.to_string()),
    }
}

fn header_of(bytes: &[u8]) -> Result<Option<FrameHeader>, BenchError> {
    bytes
        .first_chunk()
        .map(FrameHeader::decode)
        .transpose()
        .map_err(bad_reply)
}

/// The request id and the payload of a whole frame that reports success.
pub(super) fn open(frame: &[u8]) -> Result<(u64, Cow<'_, [u8]>), BenchError> {
    let header = header_of(frame)?.expect("the frame is whole");
    let encoded = &frame[HEADER_BYTES..];
    header.verify(encoded).map_err(bad_reply)?;
    let payload = match header.codec {
        Codec::None => Cow::Borrowed(encoded),
        _ => Cow::Owned(
            header
                .decompressor(encoded)
                .map_err(bad_reply)?
                .finish()
                .map_err(bad_reply)?,
        ),
    };
    match header.status {
        Status::Ok => Ok((header.request_id, payload)),
        _ => Err(TypedError::decode(&payload).map_or_else(bad_reply, refused)),
    }
}

impl Wire {
    fn codec(&self) -> Codec {
        self.plan.args.compression.codec()
    }

    /// A request for a connection that has no other in flight.
    pub(super) fn encode(
        &self,
        command: Command,
        payload: impl FnOnce(&mut Vec<u8>),
    ) -> Result<Vec<u8>, BenchError> {
        let (mut out, request_id) = (Vec::new(), u64::from(command != Command::NEGOTIATE));
        frame::write(
            &mut out,
            Envelope::request(command, request_id),
            self.codec(),
            payload,
        )
        .map_err(too_large)?;
        Ok(out)
    }

    pub(super) fn call(
        &self,
        stream: &mut Socket,
        command: Command,
        payload: impl FnOnce(&mut Vec<u8>),
    ) -> Result<Vec<u8>, BenchError> {
        let failed = || BenchError::io(format!("talk to {}", self.server));
        stream
            .write_all(&self.encode(command, payload)?)
            .map_err(failed())?;
        let mut reply = vec![0; HEADER_BYTES];
        stream.read_exact(&mut reply).map_err(failed())?;
        reply.resize(self.frame_bytes()(&reply)?.expect("the header is whole"), 0);
        stream
            .read_exact(&mut reply[HEADER_BYTES..])
            .map_err(failed())?;
        Ok(open(&reply)?.1.into_owned())
    }

    fn call_on_topic(&self, command: Command) -> Result<Vec<u8>, BenchError> {
        self.call(&mut self.connect(self.server)?, command, |out| {
            RequestWriter::new(out).field("topic", &self.plan.topic);
        })
    }
}

impl Protocol for Wire {
    fn offsets(&self) -> Result<Option<Vec<Range<u64>>>, BenchError> {
        let topic = match self.call_on_topic(Command::DESCRIBE_TOPIC) {
            Err(BenchError::NoTopic(_)) => return Ok(None),
            reply => TopicDescription::decode(&reply?).map_err(bad_reply)?,
        };
        if topic.partitions.is_empty() {
            return Err(bad_reply("the topic has no partitions"));
        }
        Ok(Some(
            topic
                .partitions
                .iter()
                .map(|partition| partition.earliest..partition.end)
                .collect(),
        ))
    }

    fn create_topic(&self) -> Result<(), BenchError> {
        let change = TopicChange {
            topic: self.plan.topic.clone(),
            partitions: Some(self.plan.args.partitions),
            settings: self.plan.args.set.iter().cloned().collect(),
        };
        self.call(
            &mut self.connect(self.server)?,
            Command::CREATE_TOPIC,
            |out| change.encode(out),
        )
        .map(drop)
    }

    fn delete_topic(&self) -> Result<(), BenchError> {
        self.call_on_topic(Command::DELETE).map(drop)
    }

    fn leaders(&self, partitions: usize) -> Result<Vec<SocketAddr>, BenchError> {
        let reply = self.call_on_topic(Command::LOCATE_TOPIC)?;
        let line = OkLine::decode(&reply).map_err(bad_reply)?;
        // A single node is reached where it was, whatever it calls itself.
        if self.plan.args.one_node || line.get("nodes").is_none() {
            return Ok(vec![self.server; partitions]);
        }
        let named = line.get("leaders").unwrap_or_default().split(',');
        let (mut leaders, mut resolved) = (Vec::new(), BTreeMap::new());
        for name in named.take(partitions) {
            leaders.push(match resolved.entry(name) {
                Entry::Occupied(known) => *known.get(),
                Entry::Vacant(new) => *new.insert(resolve(name)?),
            });
        }
        match leaders.len() == partitions {
            true => Ok(leaders),
            false => Err(bad_reply("it names too few leaders")),
        }
    }

    fn connect(&self, leader: SocketAddr) -> Result<Socket, BenchError> {
        let mut socket = Socket::dial(&self.plan, leader)?;
        let choice = self.call(&mut socket, Command::NEGOTIATE, |out| {
            negotiation::encode_offer(out, &[self.codec()])
        })?;
        let codec = negotiation::decode_choice(&choice).map_err(bad_reply)?;
        if codec != self.codec() {
            return Err(bad_reply(format!(
                "it chose compression {codec}, which was not offered"
            )));
        }
        if let Some(credentials) = &self.plan.access.credentials {
            self.call(&mut socket, Command::AUTH, |out| {
                RequestWriter::new(out)
                    .field("principal", &credentials.user)
                    .field("token", &credentials.token);
            })?;
        }
        if let Some(jwt) = &self.plan.access.jwt {
            let token = jwt
                .current()
                .map_err(|it| BenchError::Flags(it.to_string()))?;
            self.call(&mut socket, Command::AUTH, |out| {
                RequestWriter::new(out)
                    .field("mechanism", "OAUTHBEARER")
                    .field("token", &token);
            })?;
        }
        Ok(socket)
    }

    fn frame_bytes(&self) -> FrameBytes {
        |bytes| Ok(header_of(bytes)?.map(|header| HEADER_BYTES + header.encoded_len))
    }

    fn publisher(&self, producer: u32, values: &[&[u8]]) -> Result<Box<dyn Publisher>, BenchError> {
        let Plan {
            topic,
            run,
            acks,
            args,
            ..
        } = &*self.plan;
        let acks = match acks {
            Acks::None => "0",
            Acks::Leader => "1",
            Acks::All => "all",
        };
        let id = format!("b{run:08x}-{producer}");
        let producer = Producer {
            id: &id,
            epoch: 1,
            sequence: 1,
        };
        let mut plain = Vec::new();
        frame::begin(&mut plain);
        let mut writer = cbv2::Writer::publish(&mut plain, topic, 0, acks, args.idempotent);
        let mut record_bytes = 0;
        for &payload in values {
            let record = cbv2::Record {
                payload,
                producer,
                key: args.keys.map_or(&[][..], |_| &[0; KEY_BYTES]),
                ..Default::default()
            };
            record_bytes = writer.push_within(&record, usize::MAX);
        }
        let records_at = plain.len() - record_bytes * values.len();
        Ok(Box::new(Template {
            plain,
            compressed: Vec::new(),
            codec: self.codec(),
            keys: args.keys,
            topic_bytes: topic.len(),
            value_bytes: args.size as usize,
            records_at,
            record_bytes,
        }))
    }

    fn fetcher(&self) -> Result<Box<dyn Fetcher>, BenchError> {
        Ok(Box::new(self.clone()))
    }
}

/// A PUBLISH frame that is encoded once and then patched. All its records have one size.
struct Template {
    plain: Vec<u8>,
    compressed: Vec<u8>,
    codec: Codec,
    keys: Option<u64>,
    topic_bytes: usize,
    value_bytes: usize,
    records_at: usize,
    record_bytes: usize,
}

impl Publisher for Template {
    fn prepare(
        &mut self,
        request: u64,
        partition: u32,
        first_sequence: u64,
        stamp: &mut dyn FnMut(u32, &mut [u8]),
    ) -> Result<(), BenchError> {
        // A record: length 4, version 2, presence 8, topic, partition 4, offset 8, value,
        // producer id, sequence 8, epoch 8, key. A string has a length of 4 in front.
        let partition_at = 4 + 2 + 8 + 4 + self.topic_bytes;
        let value_at = partition_at + 4 + 8 + 4;
        let sequence_at = self.record_bytes - self.keys.map_or(0, |_| 4 + KEY_BYTES) - 16;
        let (head, records) = self.plain.split_at_mut(self.records_at);
        let mut sequence = first_sequence;
        for (position, record) in (0..).zip(records.chunks_exact_mut(self.record_bytes)) {
            if let Some(keys) = self.keys {
                patch(record, self.record_bytes - KEY_BYTES, key(keys, sequence));
            }
            sequence += 1;
            patch(record, partition_at, partition.to_be_bytes());
            patch(record, sequence_at, sequence.to_be_bytes());
            stamp(position, &mut record[value_at..value_at + self.value_bytes]);
        }
        // The batch: magic 4, version 2, flags 2, topic, partition 4, acks, first sequence 8,
        // last sequence 8, count 4.
        patch(
            head,
            HEADER_BYTES + 4 + 2 + 2 + 4 + self.topic_bytes,
            partition.to_be_bytes(),
        );
        patch(
            head,
            self.records_at - 20,
            (first_sequence + 1).to_be_bytes(),
        );
        patch(head, self.records_at - 12, sequence.to_be_bytes());

        let frame = if self.codec == Codec::None {
            &mut self.plain
        } else {
            self.compressed.clone_from(&self.plain);
            &mut self.compressed
        };
        frame::finish(
            frame,
            0,
            Envelope::request(Command::PUBLISH, request),
            self.codec,
        )
        .map_err(too_large)
    }

    fn frame(&self) -> &[u8] {
        if self.codec == Codec::None {
            &self.plain
        } else {
            &self.compressed
        }
    }

    fn acknowledged(&mut self, reply: &[u8]) -> Result<u64, BenchError> {
        Ok(open(reply)?.0)
    }
}

impl Fetcher for Wire {
    fn request(&mut self, cursors: &mut Cursors) -> Result<Vec<u8>, BenchError> {
        let topic = self.plan.topic.as_str();
        if let [Cursor { partition, offset }] = cursors.all() {
            return self.encode(Command::CONSUME, |out| {
                RequestWriter::new(out)
                    .field("topic", topic)
                    .field("partition", partition)
                    .field("offset", offset)
                    .field("member", "bench")
                    .field("wait_ms", POLL_WAIT_MS);
            });
        }
        let listing = cursors.next_listing();
        let position = |&Cursor { partition, offset }| FetchPosition {
            topic,
            partition,
            offset,
        };
        let fetch = FetchRecords {
            filter: Default::default(),
            wait_ms: POLL_WAIT_MS,
            bytes_max: FETCH_BYTES_MAX,
            partitions: listing.cursors.iter().map(position).collect(),
        };
        let forgotten = listing
            .forgotten
            .iter()
            .map(|&partition| (topic, partition))
            .collect();
        self.encode(Command::FETCH_RECORDS, |out| match listing.session {
            Some((id, epoch)) => SessionFetch {
                id,
                epoch,
                forgotten,
                fetch,
            }
            .encode(out),
            None => fetch.encode(out),
        })
    }

    fn records(
        &mut self,
        reply: &[u8],
        cursors: &mut Cursors,
        visit: &mut dyn FnMut(u32, &[u8]),
    ) -> Result<(), BenchError> {
        let (_, payload) = match open(reply) {
            Err(BenchError::Refused(why)) if why.starts_with("fetch_session_not_found") => {
                cursors.note_session(0);
                return Ok(());
            }
            // A broker of 0.1.0 has no sessions.
            Err(BenchError::Refused(why))
                if why.starts_with("invalid_fetch") && cursors.asks_for_sessions() =>
            {
                cursors.stop_asking_for_sessions();
                return Ok(());
            }
            opened => opened?,
        };
        if let &[Cursor { partition, .. }] = cursors.all() {
            let cursor = cursors.reported(partition).ok_or_else(not_asked_for)?;
            for record in cbv2::Batch::decode(&payload).map_err(bad_reply)?.records() {
                let record = record.map_err(bad_reply)?;
                visit(partition, record.payload);
                cursor.offset = cursor.offset.max(record.offset.saturating_add(1));
            }
            return Ok(());
        }
        let (id, partitions) = match cursors.asks_for_sessions() {
            true => decode_session_reply(&payload).map_err(bad_reply)?,
            false => (0, &payload[..]),
        };
        cursors.note_session(id);
        for fetched in decode_fetch_reply(partitions).map_err(bad_reply)? {
            let data = fetched.result.map_err(refused)?;
            let cursor = cursors
                .reported(fetched.partition)
                .ok_or_else(not_asked_for)?;
            // Only the first batch may begin before the offset that was asked for.
            let mut first_wanted = cursor.offset;
            for stored in batch::batches(data.batches) {
                let stored = stored.map_err(bad_reply)?;
                for record in stored.records(PAYLOAD_BYTES_MAX).map_err(bad_reply)?.iter() {
                    let record = record.map_err(bad_reply)?;
                    if record.offset >= first_wanted {
                        visit(fetched.partition, record.value.unwrap_or_default());
                    }
                }
                first_wanted = 0;
            }
            cursor.offset = data.range.next_offset;
        }
        Ok(())
    }
}
