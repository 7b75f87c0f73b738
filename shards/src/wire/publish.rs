//! PUBLISH in both forms, PUBLISH_RECORDS and SCHEDULE_RECORDS.

use std::rc::Rc;
use std::sync::Arc;

use millrace_runtime::Permit;
use millrace_state::producers::Producer;
use millrace_state::settings::{Durability, Partitioner};
use millrace_state::topics::RESERVED_NAME;
use millrace_state::{Error, Operation, Placement, Topic};
use millrace_wire::batch::{Batch, BatchError, RecordRules, Validated};
use millrace_wire::compression::Codec;
use millrace_wire::v2::extension::{PublishRecords, encode_publish_reply};
use millrace_wire::v2::frame::FrameHeader;
use millrace_wire::v2::transcode::{self, SinglePublish, TranscodeError, Transcoded};
use millrace_wire::v2::{self, Acks, Command, PublishAck, Request, TypedError, cbv2};

use super::errors::Refusal;
use super::{Call, ready};
use crate::accept::Protocol;
use crate::connection::{Reply, Step};
use crate::lane::{Holding, NewBatch};

/// A larger PUBLISH is stored as several batches, so that readers need not take it whole.
const BATCH_BYTES_MAX: usize = 1 << 20;

/// Where a publish goes, once it is allowed to.
struct Target {
    topic: Arc<Topic>,
    acks: Acks,
    idempotent: bool,
}

/// A publish that is ready for its lane.
struct Publish {
    target: Target,
    place: Placement,
    batches: Vec<NewBatch>,
    /// `None` for PUBLISH_RECORDS, whose reply is binary.
    ack: Option<PublishAck<'static>>,
    /// Held in place of the request's, if there is one.
    permit: Option<Rc<Permit>>,
}

/// `request` is the payload decoded, if it is CRQ2. A publish that was not `admitted` comes here only
/// to learn whether it wants a reply.
pub(super) async fn serve(
    call: Call,
    (payload, request): (&[u8], Option<&Request<'_>>),
    admitted: Result<(), Refusal>,
    permit: &Rc<Permit>,
    rotation: &mut Option<u32>,
) -> Step {
    let (silent, publish) = if let Some(request) = request {
        let silent = request.bytes("acks") == Some(b"0");
        (
            silent,
            admitted.and_then(|()| of_one_record(&call, request, rotation)),
        )
    } else if call.command == Command::PUBLISH {
        (
            asks_no_ack(payload),
            admitted.and_then(|()| of_batch(&call, payload)),
        )
    } else {
        let request = PublishRecords::decode(payload);
        let silent = request.is_ok_and(|request| request.acks == Acks::None);
        match admitted.and_then(|()| request.map_err(|error| undecodable(error.into()))) {
            Ok(request) => (silent, of_records(&call, &request, permit).await),
            Err(refusal) => (silent, Err(refusal)),
        }
    };
    let refuse = move |call: &Call, refusal| {
        let reply = call.refuse(refusal);
        if silent { Reply::default() } else { reply }
    };
    let mut publish = match publish {
        Ok(publish) => publish,
        Err(refusal) => return Step::Write(ready(refuse(&call, refusal))),
    };

    let Target { topic, acks, .. } = publish.target;
    for batch in &mut publish.batches {
        call.session.shard.stamp(batch, &topic);
        call.session.shard.pack(batch, &topic).await;
    }
    let durability = match acks {
        Acks::None => Durability::Accepted,
        Acks::Leader => topic.settings.durability,
        Acks::All => Durability::Replicated,
    };
    let answer = call
        .session
        .append((&topic, publish.place), publish.batches, durability, true);
    let permit = publish.permit.as_ref().unwrap_or(permit);
    let (answer, ack) = (answer.holding(permit), publish.ack);
    Step::Write(Box::pin(async move {
        match (answer.await, ack) {
            (Ok(_), _) if silent => Reply::default(),
            (Ok(written), None) => call.ok(|out| encode_publish_reply(out, written.last_offset)),
            (Ok(written), Some(mut ack)) => {
                ack.last_offset = written.last_offset;
                call.ok(|out| ack.encode(out))
            }
            (Err(error), ack) => {
                let stale = matches!(error, Error::StaleProducerEpoch { .. });
                let mut refusal = Refusal::from_lane(&call.session.shard, &topic.name, error);
                if let Some(ack) = ack.filter(|_| stale) {
                    let typed = refusal.typed(call.command);
                    refusal = typed.with("producer", ack.producer_id).into();
                }
                refuse(&call, refusal)
            }
        }
    }))
}

/// Whether the start of a frame that is too large to read shows `acks=0`.
pub(super) fn expects_no_reply(header: &FrameHeader, start: &[u8]) -> bool {
    match header.command {
        _ if header.codec != Codec::None => false,
        Command::PUBLISH => cbv2::has_magic(start) && asks_no_ack(start),
        Command::PUBLISH_RECORDS | Command::SCHEDULE_RECORDS => {
            PublishRecords::decode(start).is_ok_and(|request| request.acks == Acks::None)
        }
        _ => false,
    }
}

/// Reads a CBV2 batch's `acks` even if the rest of it is malformed or absent.
fn asks_no_ack(batch: &[u8]) -> bool {
    let acks = || {
        let (topic_bytes, rest) = batch.get(8..)?.split_first_chunk()?;
        rest.get(u32::from_be_bytes(*topic_bytes) as usize + 4..)
    };
    acks().is_some_and(|acks| acks.starts_with(b"\0\0\0\x010"))
}

fn of_batch(call: &Call, payload: &[u8]) -> Result<Publish, Refusal> {
    let batch = cbv2::Batch::decode(payload).map_err(|error| undecodable(error.into()))?;
    let acks = Acks::parse(batch.acks).ok_or_else(|| TypedError::new("invalid_acks"))?;
    let target = Target::new(call, batch.topic, acks, batch.idempotent)?;
    let place = target.topic.partition(batch.partition.into())?;
    let stored =
        transcode::store_batch(&batch, &limits(call, &target.topic)).map_err(undecodable)?;
    let rules = call.session.shard.time_rules(&target.topic);
    check_rules(&stored, &rules).map_err(TypedError::from)?;
    Ok(target.publish(place, stored))
}

fn check_rules(stored: &Transcoded<'_>, rules: &RecordRules) -> Result<(), BatchError> {
    if *rules == RecordRules::default() {
        return Ok(());
    }
    stored.batches.iter().try_for_each(|stored| {
        let found = Validated {
            max_timestamp: stored.max_timestamp,
            has_keyless_record: stored.has_keyless_record,
        };
        let batch = Batch::parse(&stored.bytes)?;
        batch.check_rules(batch.body(), &found, rules)
    })
}

fn of_one_record(
    call: &Call,
    request: &Request<'_>,
    rotation: &mut Option<u32>,
) -> Result<Publish, Refusal> {
    let single = SinglePublish::decode(request)?;
    let target = Target::new(call, single.topic, single.acks, single.idempotent)?;
    let (key, partitions) = (single.record.key, target.topic.partitions.len() as u32);
    let partition = single.partition.unwrap_or_else(|| {
        if !key.is_empty() && target.topic.settings.partitioner == Partitioner::HashKey {
            return v2::partition_for_key(key, partitions);
        }
        // Each connection starts at a random place, since some send one record and leave.
        let turn = rotation.get_or_insert_with(|| call.session.shard.host.random() as u32 >> 1);
        *turn = turn.wrapping_add(1);
        *turn % partitions
    });
    let place = target.topic.partition(partition.into())?;
    let stored = transcode::store_record(&single.record, &limits(call, &target.topic))
        .map_err(undecodable)?;
    Ok(target.publish(place, stored))
}

async fn of_records(
    call: &Call,
    request: &PublishRecords<'_>,
    permit: &Rc<Permit>,
) -> Result<Publish, Refusal> {
    let target = Target::new(call, request.topic, request.acks, request.idempotent)?;
    let place = target.topic.partition(request.partition.into())?;
    let batch = Batch::parse_exact(request.batch).map_err(TypedError::from)?;
    if batch.is_transactional() || batch.producer_id() >= 0 {
        return Err(undecodable(TranscodeError::TransactionFields));
    }
    let (shard, topic) = (&call.session.shard, &*target.topic);
    let accepted = shard.accept_batch(&batch, topic, Protocol::Wire, permit);
    let accepted = accepted.await.map_err(TypedError::from)?;
    let mut batch = accepted.batch;
    batch.producer = target.producer(request.producer);
    let holding = match call.command {
        Command::SCHEDULE_RECORDS => Some(Holding::All),
        _ => (target.topic.settings.delayed_delivery).then_some(Holding::Marked),
    };
    if let Some(holding) = holding {
        shard.find_timers(&mut batch, topic, holding).await?;
    }
    Ok(Publish {
        target,
        place,
        batches: vec![batch],
        ack: None,
        permit: Some(accepted.permit),
    })
}

fn undecodable(error: TranscodeError) -> Refusal {
    TypedError::from(error).into()
}

pub(super) fn limits(call: &Call, topic: &Topic) -> transcode::Options {
    let shard = &call.session.shard;
    transcode::Options {
        now_ms: shard.host.wall_ms(),
        record_bytes_max: shard.options.wire_sizes(&topic.settings).record_bytes_max,
        batch_bytes_max: BATCH_BYTES_MAX,
    }
}

/// The topic, if clients may publish to it.
pub(super) fn writable(call: &Call, name: &str) -> Result<Arc<Topic>, Error> {
    if name == RESERVED_NAME {
        return Err(Error::ReservedTopic { topic: name.into() });
    }
    call.session.topic(name, Operation::Write)
}

impl Target {
    fn new(call: &Call, name: &str, acks: Acks, idempotent: bool) -> Result<Self, Refusal> {
        let topic = writable(call, name)?;
        let idempotent = idempotent || topic.settings.idempotent;
        if idempotent && acks != Acks::All {
            let reason = "an idempotent publish needs acks=all";
            return Err(TypedError::new("invalid_acks").with_reason(reason).into());
        }
        Ok(Self {
            topic,
            acks,
            idempotent,
        })
    }

    fn producer(&self, producer: v2::Producer<'_>) -> Producer<Box<str>> {
        if producer == v2::Producer::default() {
            return Producer::Anonymous;
        }
        Producer::Named {
            name: producer.id.into(),
            epoch: producer.epoch,
            sequence: producer.sequence,
            idempotent: self.idempotent,
        }
    }

    fn publish(self, place: Placement, stored: Transcoded<'_>) -> Publish {
        let batches = stored.batches.into_iter();
        Publish {
            batches: batches
                .map(|batch| NewBatch::new(batch.bytes, batch.count, self.producer(batch.producer)))
                .collect(),
            ack: Some(stored.ack.into_owned()),
            permit: None,
            target: self,
            place,
        }
    }
}
