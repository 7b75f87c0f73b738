//! Produce. It is read in place, so that a batch is copied only once.

use std::rc::Rc;

use kafka_protocol::messages::produce_response::{
    BatchIndexAndErrorMessage, PartitionProduceResponse, TopicProduceResponse,
};
use kafka_protocol::messages::{ProduceResponse, TopicName};
use millrace_broker::api::{
    Acks, BatchRules, Publish, PublishError, Records, Routing, Write, steps,
};
use millrace_model::ProducerId;
use millrace_model::batch::{Batch, BatchError, Violation};
use millrace_model::compression::Codec;
use millrace_runtime::Permit;
use millrace_state::producers::Producer;
use millrace_wire::kafka::{Api, FrameError, Header, Reader, Request, key};

use super::call::{Call, encode};
use super::errors::{Code, Refusal};
use super::first_batches::FirstBatches;
use super::produce_response::{Part, Pending, Response, refused};
use super::text::text;
use crate::connection::{PendingReply, Reply};

/// Older versions carry message sets, which we do not store.
const VERSION_MIN: i16 = 3;
const ZSTD_VERSION_MIN: i16 = 7;
/// A reply that waits takes memory for each topic and partition, so a connection may have fewer of
/// those that name more than this.
const ELEMENTS_LIGHT: usize = 16;
/// The bad records that one reply names. Clients fail the others as part of a bad batch.
const RECORD_ERRORS_MAX: usize = 4096;

/// The fields that precede the topics.
struct Preamble<'a> {
    transactional_id: Option<&'a [u8]>,
    acks: i16,
}

impl<'a> Preamble<'a> {
    fn read(reader: &mut Reader<'a>, version: i16) -> Result<Self, FrameError> {
        let transactional_id = match version {
            3.. => reader.string()?,
            _ => None,
        };
        let (acks, _timeout_ms) = (reader.i16()?, reader.i32()?);
        Ok(Self {
            transactional_id,
            acks,
        })
    }

    fn check(&self, call: &Call) -> Result<Acks, Refusal> {
        if call.version < VERSION_MIN {
            call.note_refused_version();
            return Err(Code::UnsupportedVersion.into());
        }
        match self.acks {
            -1..=1 if self.transactional_id.is_some() => Ok(Acks::All),
            -1 => Ok(Acks::All),
            0 => Ok(Acks::None),
            1 => Ok(Acks::Leader),
            _ => Err(Code::InvalidRequiredAcks.into()),
        }
    }
}

/// Why a batch was not accepted, with the records that are to blame, if only some are.
struct Rejected(Refusal, Vec<Violation>);

impl From<Refusal> for Rejected {
    fn from(refusal: Refusal) -> Self {
        Self(refusal, Vec::new())
    }
}

impl From<PublishError> for Rejected {
    fn from(error: PublishError) -> Self {
        match error {
            PublishError::Batch(error) => error.into(),
            PublishError::NeedsIdempotence => Refusal::new(
                Code::InvalidRecord,
                format!("{error}; set enable.idempotence=true"),
            )
            .into(),
            PublishError::NeedsAcksAll => {
                Refusal::new(Code::InvalidRequiredAcks, error.to_string()).into()
            }
            PublishError::Other(error) => Refusal::from(error).into(),
        }
    }
}

impl From<BatchError> for Rejected {
    fn from(error: BatchError) -> Self {
        match &error {
            BatchError::Violations(violations) => Self(error.clone().into(), violations.clone()),
            _ => Self(error.into(), Vec::new()),
        }
    }
}

pub(super) async fn serve(
    call: Call,
    request: Request<'_>,
    permit: &Rc<Permit>,
) -> Result<PendingReply, FrameError> {
    let mut reader = Reader::new(request.body, call.api.is_flexible(call.version));
    let preamble = Preamble::read(&mut reader, call.version)?;
    let allowed = preamble.check(&call);

    let topic_count = reader.array()?;
    let mut response =
        Response::begin(call.clone(), preamble.acks, topic_count, request.elements).await;
    let mut errors_left = RECORD_ERRORS_MAX;
    for _ in 0..topic_count {
        let name = reader.text()?;
        let topic = (allowed.clone()).and_then(|acks| Ok((call.topic::<Write>(name)?, acks)));
        let partition_count = reader.array()?;
        response.push_topic(name, partition_count).await;
        for _ in 0..partition_count {
            let (number, records) = (reader.i32()?, reader.bytes()?.unwrap_or_default());
            reader.skip_tags()?;
            let first_batch =
                (call.session.state::<FirstBatches>())
                    .note_arrival(name, number, records, || call.session.caller.host().now());
            let sent = async {
                let (topic, acks) = topic.clone()?;
                topic.partition(number.into()).map_err(Refusal::from)?;
                let batch = Batch::parse_exact(records)?;
                if batch.codec() == Codec::Zstd && call.version < ZSTD_VERSION_MIN {
                    return Err(Refusal::from(Code::UnsupportedCompressionType).into());
                }
                let producer = match producer(&batch, &preamble) {
                    Ok(producer) => producer,
                    // Damage must not be taken for a violation of the rules.
                    Err(refusal) => {
                        batch.validate_header(&mut steps()).await?;
                        return Err(refusal.into());
                    }
                };
                let follows_first = first_batch.is_some_and(|it| it.follows_first);
                let records = Records::Sent {
                    batch,
                    producer,
                    follows_first,
                    is_scheduled: false,
                    rules: BatchRules::Kafka,
                };
                let publish = Publish {
                    topic,
                    partition: number.into(),
                    records,
                    transactional_id: (preamble.transactional_id)
                        .and_then(|id| str::from_utf8(id).ok()),
                    acks,
                    routing: Routing::Redirect,
                    permit,
                };
                Ok((batch.count(), call.send(publish).await?))
            };
            let part = match sent.await {
                Ok((count, publishing)) => Part::Pending(Pending {
                    number,
                    count,
                    first_batch,
                    publishing,
                }),
                Err(Rejected(refusal, violations)) => {
                    let mut partition = refused(number, call.failed(refusal));
                    let named = violations.iter().take(errors_left);
                    partition.record_errors = named.map(record_error).collect();
                    errors_left -= partition.record_errors.len();
                    Part::Refused(Box::new(partition))
                }
            };
            response.push(part).await;
        }
        reader.skip_tags()?;
        response.push(Part::TopicEnd).await;
    }
    let reply = response.end(call.throttle_ms(), permit);
    Ok(match request.elements {
        ..=ELEMENTS_LIGHT => PendingReply::Write(reply),
        _ => PendingReply::Query(reply),
    })
}

fn record_error(violation: &Violation) -> BatchIndexAndErrorMessage {
    BatchIndexAndErrorMessage::default()
        .with_batch_index(violation.index as i32)
        .with_batch_index_error_message(Some(text(violation.to_string())))
}

fn producer(batch: &Batch<'_>, preamble: &Preamble<'_>) -> Result<Producer<Box<str>>, Refusal> {
    let invalid = |reason: &'static str| Err(Refusal::new(Code::InvalidRecord, reason));
    let (id, epoch) = (batch.producer_id(), batch.producer_epoch());
    match u32::try_from(batch.base_sequence()) {
        Ok(sequence)
            if batch.is_transactional()
                && preamble.transactional_id.is_some()
                && id >= 0
                && epoch >= 0 =>
        {
            Ok(Producer::Transactional {
                id: ProducerId(id),
                epoch,
                sequence,
            })
        }
        _ if batch.is_transactional() => {
            invalid("transactions need a transactional id, a producer id, an epoch and a sequence")
        }

        _ if id < 0 => Ok(Producer::Anonymous),
        Ok(sequence) if epoch >= 0 => Ok(Producer::Numbered {
            id: ProducerId(id),
            epoch,
            sequence,
        }),
        _ => invalid("a batch with a producer id needs an epoch and a sequence"),
    }
}

fn topic_response(name: &str, partitions: Vec<PartitionProduceResponse>) -> TopicProduceResponse {
    TopicProduceResponse::default()
        .with_name(TopicName(text(name)))
        .with_partition_responses(partitions)
}

/// The answer to a frame that is too large to read, if its `start` shows it to be one batch whose
/// producer expects an answer.
pub(super) fn refuse_unread(start: &[u8]) -> Option<Reply> {
    let header = Header::decode(start.first_chunk()?);
    let version = header.version;
    let (_, api) =
        Api::find(header.key).filter(|(_, api)| api.key == key::PRODUCE && api.has(version))?;
    let (_, mut reader) = Request::open(api, version, start).ok()?;
    let preamble = Preamble::read(&mut reader, version).ok()?;
    let (topics, name) = (reader.array().ok()?, reader.text().ok()?);
    let (partitions, number) = (reader.array().ok()?, reader.i32().ok()?);
    if preamble.acks == 0 || topics != 1 || partitions != 1 {
        return None;
    }
    let partition = refused(number, Code::MessageTooLarge.into());
    let topics = vec![topic_response(name, vec![partition])];
    let response = ProduceResponse::default().with_responses(topics);
    encode(api, version, header.correlation_id, &response, |_| ()).ok()
}
