//! READ_STREAM and READ_STREAM_HISTORY, and the gathering of events for any reply.

use std::ops::RangeInclusive;

use millrace_broker::api::{STORED_BYTES_MAX, damaged};
use millrace_broker::services::events::{Selection, StoredSnapshot};
use millrace_broker::services::records::Fetcher;
use millrace_runtime::Permit;
use millrace_state::Operation;
use millrace_wire::v2::frame::{self, PAYLOAD_BYTES_MAX, Status};
use millrace_wire::v2::transcode::{ReplyWriter, Window};
use millrace_wire::v2::{Fields, TypedError, cbv2};
use serde_json::{Value, json};

use super::{Call, Refusal, Target, required_version, snapshot_json, version_field};
use crate::connection::{Reply, Step};
use crate::wire::origin::Origin;

pub(super) const EVENTS_MAX: usize = 4096;
const EVENTS_DEFAULT: usize = 256;
const BYTES_MAX: usize = 32 << 20;
pub(super) const BYTES_DEFAULT: usize = 8 << 20;
/// Reserved at first, since most streams are short. A longer one is read again.
const SMALL_BYTES: usize = 256 << 10;
/// Each reading reserves this many times the last, so none holds other readers up for nothing.
const GROWTH: usize = 4;
/// More than a batch's header takes.
const BATCH_HEADER_BYTES: usize = 1024;

/// The events of one reply.
pub(super) struct Gathered {
    pub head: u64,
    pub snapshot: Option<StoredSnapshot>,
    /// A CBV2 batch, behind the room for its frame's header.
    frame: Vec<u8>,
    count: u32,
    pub next_version: u64,
    pub has_more: bool,
    /// Whether no version before `next_version` was passed over.
    pub is_complete: bool,
    permit: Permit,
}

impl Gathered {
    pub fn batch(&self) -> Result<cbv2::Batch<'_>, Refusal> {
        Ok(cbv2::Batch::decode(&self.frame[frame::HEADER_BYTES..]).map_err(damaged)?)
    }

    fn bytes(&self) -> usize {
        let snapshot = self.snapshot.as_ref();
        self.frame.len() + snapshot.map_or(0, |found| found.payload.len())
    }

    /// Has `reply` hold this one's share of the budget.
    pub fn covering(self, reply: Reply) -> Reply {
        Reply {
            permit: Some(self.permit),
            ..reply
        }
    }

    fn reply(mut self, call: &Call, mut envelope: Value) -> Reply {
        envelope["count"] = self.count.into();
        envelope["head_version"] = self.head.into();
        envelope["has_more"] = self.has_more.into();
        envelope["completeness"] = if self.is_complete {
            "complete"
        } else {
            "partial"
        }
        .into();
        let mut reply = call.json(&envelope);
        call.finish(&mut self.frame, 0, Status::Ok);
        self.frame.splice(..0, reply.bytes);
        reply.bytes = std::mem::take(&mut self.frame);
        self.covering(reply)
    }
}

/// Reads `selection`, whose `bytes_max` counts records as they are sent.
pub(super) async fn gather(target: &Target, selection: Selection) -> Result<Gathered, Refusal> {
    let gathered = target.read(gather_in_budget(target, selection)).await?;
    (target.call.session).charge_read(&target.topic, gathered.bytes());
    Ok(gathered)
}

async fn gather_in_budget(target: &Target, selection: Selection) -> Result<Gathered, Refusal> {
    let replies = &target.shard().service::<Fetcher>().replies;
    let bytes_max = selection.bytes_max.min(replies.limit());
    let mut reserved = SMALL_BYTES;
    loop {
        let step = Selection {
            bytes_max: bytes_max.min(reserved),
            ..selection
        };
        let gathered = gather_within(target, step, replies.reserve(reserved).await).await?;
        let is_whole = !gathered.has_more || gathered.count as usize >= selection.events_max;
        let wanted = if is_whole { 0 } else { bytes_max };
        match next_reservation(reserved, gathered.bytes(), wanted) {
            Some(more) => reserved = more,
            None => return Ok(gathered),
        }
    }
}

/// What to read again with, if `reserved` held the events back from `wanted` bytes or did not cover
/// the result. A snapshot and the first event are `taken` whatever their size.
fn next_reservation(reserved: usize, taken: usize, wanted: usize) -> Option<usize> {
    let is_enough = wanted <= reserved && taken <= reserved + BATCH_HEADER_BYTES;
    (!is_enough).then(|| wanted.min(GROWTH * reserved).max(taken))
}

async fn gather_within(
    target: &Target,
    mut selection: Selection,
    permit: Permit,
) -> Result<Gathered, Refusal> {
    let read = async |selection| {
        let page = target.shard().read_stream(target.stream, selection).await;
        page.map_err(|error| target.refusal(error))
    };
    let mut page = read(selection).await?;
    let (head, snapshot) = (page.head, page.snapshot.take());
    let after_snapshot = snapshot
        .as_ref()
        .map(|found| found.version.saturating_add(1));
    let first = after_snapshot.unwrap_or(selection.from_version);
    (selection.to_version, selection.uses_snapshot) = (selection.to_version.min(head), false);
    let window = Window {
        from_offset: 0,
        end_offset: None,
        records_max: selection.events_max as u32,
        bytes_max: selection.bytes_max,
        decompressed_bytes_max: STORED_BYTES_MAX,
    };
    let mut out = Vec::with_capacity(4096);
    frame::begin(&mut out);
    let mut writer = ReplyWriter::new(
        &mut out,
        &target.topic.name,
        target.stream.number as i32,
        window,
    );
    'pages: loop {
        for event in page.events() {
            let ((version, stored), before) = (event?, writer.count());
            writer
                .push(&stored.batch(), Origin::of(&stored).producer())
                .map_err(damaged)?;
            if writer.count() == before {
                selection.from_version = version;
                break 'pages;
            }
            selection.events_max -= 1;
        }
        selection.from_version = page.next_version;
        if selection.events_max == 0 || selection.from_version > selection.to_version {
            break;
        }
        page = read(selection).await?;
    }
    let (count, next_version) = (writer.finish().count, selection.from_version);
    Ok(Gathered {
        head,
        snapshot,
        frame: out,
        count,
        next_version,
        has_more: next_version <= selection.to_version,
        is_complete: next_version.saturating_sub(first) == u64::from(count),
        permit,
    })
}

/// A field that must be in `allowed` if it is there.
pub(super) fn within(
    fields: Fields<'_, '_>,
    name: &str,
    allowed: RangeInclusive<usize>,
) -> Result<Option<usize>, TypedError> {
    match fields.optional(name)? {
        Some(value) if !allowed.contains(&value) => {
            let error = fields.invalid(name).with("minimum", allowed.start());
            Err(error.with("maximum", allowed.end()))
        }
        value => Ok(value),
    }
}

fn envelope(target: &Target, fields: Fields<'_, '_>) -> Result<Value, TypedError> {
    Ok(json!({
        "status": "OK",
        "topic": target.topic.name,
        "key": String::from_utf8_lossy(fields.required_bytes("key")?),
        "partition": target.stream.number,
    }))
}

pub(super) fn stream(call: &Call, fields: Fields<'_, '_>) -> Result<Step, Refusal> {
    let target = Target::new(call, fields, "key", Operation::Read)?;
    let events_max = within(fields, "max_events", 1..=EVENTS_MAX)?;
    let bytes_max = within(fields, "max_bytes", 1024..=BYTES_MAX)?;
    let is_paged = events_max.or(bytes_max).is_some();
    let (events_default, bytes_default) = match is_paged {
        true => (EVENTS_DEFAULT, BYTES_DEFAULT),
        false => (
            cbv2::RECORDS_MAX as usize,
            PAYLOAD_BYTES_MAX - BATCH_HEADER_BYTES,
        ),
    };
    let selection = Selection {
        from_version: version_field(fields, "from_version")?.unwrap_or(1),
        to_version: u64::MAX,
        events_max: events_max.unwrap_or(events_default),
        bytes_max: bytes_max.unwrap_or(bytes_default),
        uses_snapshot: true,
    };
    let mut envelope = envelope(&target, fields)?;
    Ok(Step::Query(call.run(|call| async move {
        let gathered = gather(&target, selection).await?;
        if gathered.has_more && !is_paged {
            let reason = "the stream does not fit one reply; give max_events or max_bytes";
            return Err(TypedError::new("stream_requires_pagination")
                .with_reason(reason)
                .into());
        } else if gathered.has_more {
            envelope["next_version"] = gathered.next_version.into();
        }
        if let Some(snapshot) = &gathered.snapshot {
            envelope["snapshot"] = snapshot_json(snapshot);
        }
        Ok(gathered.reply(&call, envelope))
    })))
}

pub(super) fn history(call: &Call, fields: Fields<'_, '_>) -> Result<Step, Refusal> {
    let target = Target::new(call, fields, "key", Operation::Read)?;
    let selection = Selection {
        from_version: required_version(fields, "from_version")?,
        to_version: version_field(fields, "to_version")?.unwrap_or(u64::MAX),
        events_max: within(fields, "max_records", 1..=EVENTS_MAX)?.unwrap_or(EVENTS_DEFAULT),
        bytes_max: within(fields, "max_bytes", 1..=BYTES_MAX)?.unwrap_or(BYTES_DEFAULT),
        uses_snapshot: false,
    };
    if selection.to_version < selection.from_version {
        return Err(fields.invalid("to_version").into());
    }
    let mut envelope = envelope(&target, fields)?;
    Ok(Step::Query(call.run(|call| async move {
        let gathered = gather(&target, selection).await?;
        envelope["next_version"] = gathered.next_version.into();
        Ok(gathered.reply(&call, envelope))
    })))
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    #[test]
    fn a_reservation_grows_in_steps_and_covers_what_was_read() {
        let cut_short = |reserved: &usize| next_reservation(*reserved, *reserved, 10 * MIB);
        let steps = Vec::from_iter(std::iter::successors(Some(SMALL_BYTES), cut_short));
        assert_eq!(steps, [SMALL_BYTES, MIB, 4 * MIB, 10 * MIB]);
        for wanted in [0, 1024, 10 * MIB] {
            assert_eq!(
                next_reservation(SMALL_BYTES, 3 * MIB, wanted),
                Some(3 * MIB)
            );
        }
        assert_eq!(next_reservation(3 * MIB, 3 * MIB, 0), None);
    }
}
