//! AGGREGATE_REPLAY_PROOF and AGGREGATE_EVENT_RANGE_READ: whether a stream can be replayed whole.

use millrace_broker::api::damaged;
use millrace_broker::services::events::{Proof, Selection};
use millrace_state::Operation;
use millrace_wire::v2::{Fields, TypedError};
use serde_json::{Value, json};

use super::read::{BYTES_DEFAULT, EVENTS_MAX, gather, within};
use super::{Call, Refusal, Target, required_version, version_field};
use crate::connection::Step;

const COMPLETE: &str = "complete";
const RANGE_DEFAULT: usize = 1000;

/// The stream of a topic with `aggregate_replay`, and its key.
fn aggregate(call: &Call, fields: Fields<'_, '_>) -> Result<(Target, String), Refusal> {
    let target = Target::new(call, fields, "match_id", Operation::Read)?;
    if !target.topic.settings.aggregate_replay {
        let error = TypedError::new("aggregate_replay_not_enabled");
        return Err(error.with("topic", &target.topic.name).into());
    }
    let named: Option<i64> = fields.optional("partition")?;
    if named.is_some_and(|named| named >= 0 && named != i64::from(target.stream.number)) {
        let error = fields.invalid("partition");
        return Err(error.with("expected", target.stream.number).into());
    }
    Ok((target, fields.required_text("match_id")?.to_owned()))
}

fn versions(from_version: u64, to_version: u64, events_max: usize) -> Selection {
    Selection {
        from_version,
        to_version,
        events_max,
        bytes_max: BYTES_DEFAULT,
        uses_snapshot: false,
    }
}

/// `None` if that event cannot be read.
async fn event_id(target: &Target, place: Option<(u64, u64)>) -> Result<Option<String>, Refusal> {
    let Some((version, _)) = place else {
        return Ok(None);
    };
    let gathered = gather(target, versions(version, version, 1)).await?;
    let record = gathered.batch()?.records().flatten().next();
    Ok(record.map(|record| String::from_utf8_lossy(record.event_id).into_owned()))
}

async fn prove(target: &Target, key: &str, expected_last: Option<u64>) -> Result<Value, Refusal> {
    let proof = target.shard().prove_stream(target.stream).await;
    let proof: Proof = proof.map_err(|error| target.refusal(error))?;
    let (first_id, last_id) = (
        event_id(target, proof.first).await?,
        event_id(target, proof.last).await?,
    );
    let ((earliest, first_offset), (latest, last_offset)) = (
        proof.first.unwrap_or_default(),
        proof.last.unwrap_or_default(),
    );
    let is_from_one = earliest == 1 && first_id.is_some();
    let is_unbroken = last_id.is_some()
        && proof.count == latest + 1 - earliest
        && latest == proof.head
        && expected_last.is_none_or(|expected| expected == latest);
    let status = match (is_from_one, is_unbroken) {
        _ if proof.head == 0 => "proof_unavailable",
        (false, _) => "retention_gap",
        (true, false) => "sequence_gap",
        (true, true) => COMPLETE,
    };
    Ok(json!({
        "topic": target.topic.name,
        "partition": target.stream.number,
        "match_id": key,
        "earliest_retained_sequence": earliest,
        "latest_retained_sequence": latest,
        "first_offset": first_offset,
        "last_offset": last_offset,
        "event_count": proof.count,
        "first_event_id": first_id.unwrap_or_default(),
        "last_event_id": last_id.unwrap_or_default(),
        "sequence_complete": is_unbroken,
        "retention_complete_from_sequence_one": is_from_one,
        "proof_hwm": proof.extent.end,
        "status": status,
    }))
}

/// The proof, if it says that the stream is whole.
fn demand(proof: Value) -> Result<Value, TypedError> {
    match proof["status"].as_str().unwrap_or_default() {
        COMPLETE => Ok(proof),
        status => Err(TypedError::new(format!("aggregate_proof_{status}")).with("proof", &proof)),
    }
}

pub(super) fn proof(call: &Call, fields: Fields<'_, '_>) -> Result<Step, Refusal> {
    let (target, key) = aggregate(call, fields)?;
    let expected_last = version_field(fields, "expected_last_sequence")?;
    Ok(Step::Query(call.run(|call| async move {
        let proof = demand(prove(&target, &key, expected_last).await?)?;
        Ok(call.line(|line| _ = line.field("proof", proof)))
    })))
}

pub(super) fn range(call: &Call, fields: Fields<'_, '_>) -> Result<Step, Refusal> {
    let (target, key) = aggregate(call, fields)?;
    let (from, to) = (
        required_version(fields, "from_sequence")?,
        required_version(fields, "to_sequence")?,
    );
    let events_max = within(fields, "max_records", 1..=EVENTS_MAX)?.unwrap_or(RANGE_DEFAULT);
    if to < from {
        return Err(fields.invalid("to_sequence").into());
    }
    Ok(Step::Query(call.run(|call| async move {
        let proof = demand(prove(&target, &key, None).await?)?;
        let gathered = gather(&target, versions(from, to, events_max)).await?;
        if !gathered.is_complete || gathered.next_version <= to {
            let error = TypedError::new("aggregate_range_incomplete").with("proof", &proof);
            return Err(error.with("next_sequence", gathered.next_version).into());
        }
        let mut events = Vec::new();
        for record in gathered.batch()?.records() {
            let (record, text) = (record.map_err(damaged)?, String::from_utf8_lossy);
            events.push(json!({
                "offset": record.offset,
                "match_id": key,
                "event_sequence": record.aggregate_version,
                "event_id": text(record.event_id),
                "event_type": text(record.event_type),
                "payload": text(record.payload),
            }));
        }
        let range = json!({ "proof": proof, "events": events });
        Ok(gathered.covering(call.line(|line| _ = line.field("range", range))))
    })))
}
