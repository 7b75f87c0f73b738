//! AGGREGATE_REPLAY_PROOF and AGGREGATE_EVENT_RANGE_READ: whether a stream can be replayed whole.

use millrace_broker::api::{
    EventStreamHandle, ProveReplay, Read, ReadReplayRange, ReplayError, ReplayGap, ReplayHandle,
    ReplayProof, steps,
};
use millrace_state::Error;
use millrace_wire::splice::Splices;
use millrace_wire::v2::{Fields, OkWriter, TypedError, cbv2, frame};
use serde_json::{Value, json};

use super::json::{ESCAPED_BYTES_MAX, put_string};
use super::read::EVENTS_MAX;
use crate::wire::batches::{sizer, write_batch};
use crate::wire::call::{Call, Handled};
use crate::wire::errors::Refusal;
use crate::wire::fields::{event_stream, positive, required_version, within};

const COMPLETE: &str = "complete";
const RANGE_DEFAULT: usize = 1000;

/// The stream that a request names, in a topic with `aggregate_replay`.
struct Aggregate {
    stream: EventStreamHandle<Read>,
    replay: ReplayHandle,
    key: String,
}

impl Aggregate {
    fn decode(call: &Call, fields: Fields<'_, '_>) -> Result<Self, Refusal> {
        let stream = event_stream(call, fields, "match_id")?;
        let Some(replay) = ReplayHandle::new(&stream) else {
            let error = TypedError::new("aggregate_replay_not_enabled");
            return Err(error.with("topic", stream.topic_name()).into());
        };
        let named: Option<i64> = fields.optional("partition")?;
        if named.is_some_and(|named| named >= 0 && named != i64::from(stream.partition())) {
            let error = fields.invalid("partition");
            return Err(error.with("expected", stream.partition()).into());
        }
        let key = fields.required_text("match_id")?.to_owned();
        Ok(Self {
            stream,
            replay,
            key,
        })
    }

    fn proof_json(&self, proof: &ReplayProof, status: &str) -> Value {
        json!({
            "topic": self.stream.topic_name(),
            "partition": self.stream.partition(),
            "match_id": self.key,
            "earliest_retained_sequence": proof.first.version,
            "latest_retained_sequence": proof.last.version,
            "first_offset": proof.first.offset,
            "last_offset": proof.last.offset,
            "event_count": proof.count,
            "first_event_id": proof.first_id.as_deref().unwrap_or_default(),
            "last_event_id": proof.last_id.as_deref().unwrap_or_default(),
            "sequence_complete": proof.is_unbroken,
            "retention_complete_from_sequence_one": proof.is_from_one,
            "proof_hwm": proof.end_offset,
            "status": status,
        })
    }

    fn refusal(&self, error: ReplayError) -> Refusal {
        match error {
            ReplayError::Gap { gap, proof } => {
                let status = match gap {
                    ReplayGap::NoEvents => "proof_unavailable",
                    ReplayGap::Retention => "retention_gap",
                    ReplayGap::Sequence => "sequence_gap",
                };
                let error = TypedError::new(format!("aggregate_proof_{status}"));
                error.with("proof", self.proof_json(&proof, status)).into()
            }
            ReplayError::RangeIncomplete {
                next_version,
                proof,
            } => {
                let error = TypedError::new("aggregate_range_incomplete");
                let error = error.with("proof", self.proof_json(&proof, COMPLETE));
                error.with("next_sequence", next_version).into()
            }
            ReplayError::Other(error) => error.into(),
        }
    }
}

pub fn proof(call: &Call, fields: Fields<'_, '_>) -> Handled {
    let aggregate = Aggregate::decode(call, fields)?;
    let expected_last = positive(fields, "expected_last_sequence")?;
    call.query(async move |call| {
        let prove = ProveReplay {
            stream: &aggregate.replay,
            expected_last,
        };
        let proof = call.send(prove).await;
        let proof = proof.map_err(|error| aggregate.refusal(error))?;
        Ok(call.line(|line| _ = line.field("proof", aggregate.proof_json(&proof, COMPLETE))))
    })
}

pub fn range(call: &Call, fields: Fields<'_, '_>) -> Handled {
    let aggregate = Aggregate::decode(call, fields)?;
    let from = required_version(fields, "from_sequence")?;
    let to = required_version(fields, "to_sequence")?;
    let events_max = within(fields, "max_records", 1..=EVENTS_MAX)?.unwrap_or(RANGE_DEFAULT);
    if to < from {
        return Err(fields.invalid("to_sequence").into());
    }
    call.query(async move |call| {
        let read = ReadReplayRange {
            stream: &aggregate.replay,
            versions: from..=to,
            events_max,
            size_of: sizer(&call, &aggregate.stream),
        };
        let range = call.send(read).await;
        let range = range.map_err(|error| aggregate.refusal(error))?;
        let (mut batch, steps) = (Vec::new(), &mut steps());
        let mut out = Vec::with_capacity(1024 + ESCAPED_BYTES_MAX * range.events.event_bytes);
        frame::begin(&mut out);
        OkWriter::new(&mut out).field("range", r#"{"events":["#);
        for (at, stored) in range.events.batches.into_iter().enumerate() {
            batch.clear();
            write_batch(&call, &mut batch, &aggregate.stream, [stored]).await?;
            for record in cbv2::Batch::decode(&batch)
                .map_err(Error::damaged)?
                .records()
            {
                let record = record.map_err(Error::damaged)?;
                let head = format!(
                    r#"{}{{"event_sequence":{},"offset":{}"#,
                    if at > 0 { "," } else { "" },
                    record.aggregate_version,
                    record.offset
                );
                steps.extend(&mut out, head.as_bytes()).await;
                for (name, text) in [
                    ("match_id", aggregate.key.as_bytes()),
                    ("event_id", record.event_id),
                    ("event_type", record.event_type),
                    ("payload", record.payload),
                ] {
                    steps
                        .extend(&mut out, format!(r#","{name}":"#).as_bytes())
                        .await;
                    put_string(&mut out, text, steps).await;
                }
                out.push(b'}');
            }
        }
        let proof = aggregate.proof_json(&range.proof, COMPLETE);
        steps
            .extend(&mut out, format!(r#"],"proof":{proof}}}"#).as_bytes())
            .await;
        Ok(call
            .finish_spliced(out, Splices::default())
            .await?
            .holding(range.events.permit))
    })
}
