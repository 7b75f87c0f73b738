//! Reads that get one answer: CONSUME, BROWSE_MESSAGES and CHECK_EPOCH.

use std::sync::Arc;
use std::time::Duration;

use millrace_broker::api::{
    CheckEpoch, CheckEpochError, Conversion, Converted, Fetch, FetchConverted, FetchFrom,
    FetchOptions, Isolation, ListOffsets, Page, Read, Routing, StartPosition, TopicHandle, steps,
};
use millrace_model::Offset;
use millrace_model::compression::Codec;
use millrace_runtime::{Permit, pace};
use millrace_state::filter::Filter;
use millrace_state::groups::MemberHash;
use millrace_state::partitions::Extent;
use millrace_state::{Error, Placement};
use millrace_wire::splice::Splices;
use millrace_wire::v2::transcode::{Delivered, ReplyWriter, Window};
use millrace_wire::v2::{Command, Fields, TypedError, frame};
use serde_json::json;

use super::batches::{WrittenBy, window};
use super::call::{Call, Handled, no_coordinator};
use super::continuations::{self, Continuations, Reader};
use super::errors::Refusal;
use super::fields::{filter, positive};
use crate::connection::Reply;

const BATCH_MAX: u32 = 8192;
pub(super) const WAIT_MS_MAX: u64 = 30_000;
/// CONSUME and STREAM name no size, so this is the size of their replies.
const REPLY_BYTES: usize = 1 << 20;
const BROWSE_RECORDS_MAX: u32 = 1000;
const BROWSE_BYTES_MAX: usize = 4 << 20;

/// A position in one partition, read as CBV2 batches.
pub(super) struct Cursor {
    pub call: Call,
    pub topic: TopicHandle<Read>,
    place: Placement,
    pub partition: i32,
    pub window: Window,
    filter: Filter,
    isolation: Isolation,
    /// `None` if it only browses.
    group: Option<Arc<str>>,
}

/// One CBV2 batch, framed.
pub(super) struct Delivery {
    pub frame: Reply,
    pub delivered: Delivered,
    pub extent: Extent,
    pub permit: Permit,
}

/// A page as one CBV2 batch.
struct Encoded {
    frame: Reply,
    delivered: Delivered,
    extent: Extent,
    had_batches: bool,
    /// Where the next read starts.
    next_offset: u64,
}

impl Cursor {
    fn new(call: &Call, topic: &str, partition: i32, window: Window) -> Result<Self, Refusal> {
        let topic = call.topic(topic)?;
        let place = topic.partition(partition.into())?;
        Ok(Self {
            call: call.clone(),
            topic,
            place,
            partition,
            window,
            filter: Filter::default(),
            isolation: Isolation::Committed,
            group: None,
        })
    }

    /// Reads the next records, waiting for some until `deadline`, and moves past them.
    pub async fn next(&mut self, deadline: Option<Duration>) -> Result<Delivery, Error> {
        let caller = self.call.session.caller.clone();
        loop {
            let Window {
                from_offset: from,
                bytes_max,
                records_max,
                ..
            } = self.window;
            let options = FetchOptions {
                bytes_max,
                bytes_min: 0,
                deadline,
                past_end_fails: false,
                isolation: self.isolation,
                filter: self.filter.clone(),
                group: self.group.clone(),
            };
            let mut fetch = Fetch::new(&caller, options);
            fetch.add(
                &self.topic,
                FetchFrom {
                    partition: self.partition.into(),
                    offset: Offset(from),
                    bytes_max,
                    records_max: Some(records_max),
                },
            )?;
            let (fetch, convert) = (&fetch, async |page, conversion: &Conversion<'_>| {
                self.encode(page, conversion).await
            });
            let (encoded, permit) = caller.send(FetchConverted { fetch, convert }).await?;
            let Encoded {
                frame,
                delivered,
                extent,
                had_batches,
                next_offset,
            } = encoded;
            self.window.from_offset = next_offset;
            // Clients resume from the last record they got, so a gap must be passed here.
            let has_scanned_enough = !self.filter.is_all() && !had_batches;
            if delivered.count > 0 || next_offset == from || has_scanned_enough {
                return Ok(Delivery {
                    frame,
                    delivered,
                    extent,
                    permit,
                });
            }
            drop(permit);
            pace().await;
        }
    }

    async fn encode(
        &self,
        page: Page,
        conversion: &Conversion<'_>,
    ) -> Result<Converted<Encoded>, Error> {
        let stored_bytes: usize = page.batches.iter().map(|stored| stored.batch.len()).sum();
        let last = page
            .batches
            .last()
            .map(|stored| stored.batch().next_offset());
        let mut out =
            Vec::with_capacity((512 + 2 * stored_bytes).min(self.window.bytes_max + 4096));
        frame::begin(&mut out);
        let mut writer = ReplyWriter::new(&mut out, &self.topic.name, self.partition, self.window)
            .within(conversion.bytes_max);
        let steps = &mut steps();
        for stored in page.batches {
            let (batch, written_by) = (stored.batch(), WrittenBy::of(&stored));
            let (producer, transaction) = (written_by.producer(), written_by.transaction());
            let mut inflated = None;
            if batch.codec() != Codec::None && writer.reads(&batch, transaction) {
                inflated = conversion.inflate(&batch, writer.bytes()).await?;
                match &inflated {
                    Some(plain) => steps.count(plain.len()).await,
                    None if writer.count() > 0 => break,
                    None => return Ok(Converted::Needs(conversion.bytes_max)),
                }
            }
            let plain = inflated.as_deref().unwrap_or(batch.body());
            let pushed = writer
                .push_in_steps(&batch, plain, producer, transaction, steps)
                .await;
            if !pushed.map_err(Error::damaged)? {
                break;
            }
            steps.count(0).await;
        }
        if let Some(bytes) = writer.needed() {
            return Ok(Converted::Needs(bytes));
        }
        let delivered = writer.finish();
        let end = self.window.end_offset.unwrap_or(u64::MAX);
        let frame = self.call.finish_spliced(out, Splices::default()).await;
        let value = Encoded {
            frame: frame.unwrap_or_else(|error| self.call.refuse(error)),
            delivered,
            extent: page.extent,
            had_batches: last.is_some(),
            next_offset: match last.is_none_or(|last| last <= delivered.next_offset) {
                true => page.next_offset.0.min(end).max(self.window.from_offset),
                false => delivered.next_offset,
            },
        };
        Ok(Converted::Done {
            value,
            bytes: delivered.bytes,
        })
    }

    /// Where the partition begins and ends. With [`Routing::Redirect`], it fails unless this node leads.
    pub async fn extent(&self, routing: Routing) -> Result<Extent, Error> {
        let (topic, partition) = (&self.topic.to_describe(), i64::from(self.partition));
        let found = self.call.send(ListOffsets {
            topic,
            partitions: partition..partition + 1,
            routing,
        });
        Ok(found.await?[0])
    }
}

/// The fields that CONSUME and STREAM share.
pub(super) struct Subscription {
    cursor: Cursor,
    pub group: String,
    member: Option<MemberHash>,
    member_filter_hash: u64,
    offset: Option<u64>,
    from_latest: bool,
}

impl Subscription {
    pub fn parse(call: &Call, fields: Fields<'_, '_>) -> Result<Self, Refusal> {
        let (code, required): (_, &[&str]) = match call.command {
            Command::STREAM => ("invalid_stream_syntax", &["topic", "partition", "group"]),
            _ => (
                "invalid_consume_syntax",
                &["topic", "partition", "offset", "member"],
            ),
        };
        if let Some(name) = required
            .iter()
            .find(|name| fields.required_bytes(name).is_err())
        {
            let reason = format!("{name} is required");
            return Err(TypedError::new(code).with_reason(reason).into());
        }
        let one_of = |name, choices: [&str; 2]| match fields.text(name)? {
            None | Some("") => Ok(false),
            Some(value) if choices.contains(&value) => Ok(value == choices[1]),
            Some(_) => Err(fields.invalid(name)),
        };
        let isolation = match one_of("isolation", ["read_committed", "read_uncommitted"])? {
            true => Isolation::Uncommitted,
            false => Isolation::Committed,
        };
        let from_latest = one_of("autoOffsetReset", ["earliest", "latest"])?;
        let records_max = at_most(fields, "batch", BATCH_MAX.into(), "fetch_batch_too_large")?;
        let window = window(
            0,
            records_max.map_or(BATCH_MAX, |count| count as u32),
            REPLY_BYTES,
        );
        let (topic, offset) = (fields.required_text("topic")?, fields.optional("offset")?);
        let group = match fields.text("group")? {
            None | Some("" | "-") => format!("default-group@{topic}"),
            Some(group) if group.len() > 1024 => return Err(fields.invalid("group").into()),
            Some(group) => group.to_owned(),
        };
        let cursor = Cursor {
            isolation,
            group: Some(group.as_str().into()),
            filter: filter(fields)?.unwrap_or_default(),
            ..Cursor::new(call, topic, fields.required("partition")?, window)?
        };
        let member = fields.text("member")?.map(MemberHash::of);
        Ok(Self {
            member_filter_hash: continuations::member_filter_hash(member, &cursor.filter),
            member,
            cursor,
            group,
            offset,
            from_latest,
        })
    }

    fn reader(&self) -> Reader {
        Reader::new(&self.group, self.cursor.place.id)
    }

    /// The group's commit, if it has one and that can matter.
    async fn committed(&self) -> Result<Option<u64>, Refusal> {
        let session = &self.cursor.call.session;
        let continues = |offset| {
            session.state::<Continuations>().continues(
                self.reader(),
                offset,
                self.member_filter_hash,
            )
        };
        if self.offset.is_some_and(continues) {
            return Ok(None);
        }
        // A reader that is on the wrong node need not wait for its group's.
        self.cursor.extent(Routing::Redirect).await?;
        let filter = &self.cursor.filter;
        let position = StartPosition {
            topic: &self.cursor.topic,
            partition: self.cursor.partition.into(),
            group: &self.group,
            member: self.member,
            filter,
        };
        // Without the group's answer, a read could skip records: by starting at the end, or by using
        // a filter that is not the group's.
        let may_skip = (self.offset.is_none() && self.from_latest)
            || (!filter.is_all() && self.member.is_some());
        match session.caller.send(position).await {
            Ok(committed) => Ok(committed.map(u64::from)),
            Err(error @ (Error::Transaction(_) | Error::Queue(_) | Error::Access(_))) => {
                Err(error.into())
            }
            Err(error) if may_skip => Err(match error {
                Error::NotLeader { .. } => no_coordinator().into(),
                error => error.into(),
            }),
            // The group's lane is not served. At worst the client reads some records again.
            Err(_) => Ok(None),
        }
    }

    /// A cursor at the start position: the request's offset or the group's commit, if that is later.
    pub async fn start(self) -> Result<Cursor, Refusal> {
        let committed = self.committed().await?;
        let mut cursor = self.cursor;
        cursor.window.from_offset = match self.offset.max(committed) {
            Some(offset) => offset,
            None if self.from_latest => {
                cursor
                    .isolation
                    .end(&cursor.extent(Routing::Forward).await?)
                    .0
            }
            None => 0,
        };
        Ok(cursor)
    }
}

/// A field that must be in `1..=maximum` if it is there.
fn at_most(
    fields: Fields<'_, '_>,
    name: &str,
    maximum: u64,
    too_large: &str,
) -> Result<Option<u64>, TypedError> {
    match positive(fields, name)? {
        Some(requested) if requested > maximum => Err(TypedError::new(too_large)
            .with("requested", requested)
            .with("maximum", maximum)),
        value => Ok(value),
    }
}

fn deadline(call: &Call, wait_ms: Option<u64>) -> Option<Duration> {
    wait_ms.map(|wait_ms| call.session.caller.host().now() + Duration::from_millis(wait_ms))
}

pub(super) fn consume(call: &Call, fields: Fields<'_, '_>) -> Handled {
    let subscription = Subscription::parse(call, fields)?;
    let deadline = deadline(
        call,
        at_most(fields, "wait_ms", WAIT_MS_MAX, "fetch_wait_too_large")?,
    );
    call.query(move |call| async move {
        let (reader, member_filter_hash) = (subscription.reader(), subscription.member_filter_hash);
        let mut cursor = subscription.start().await?;
        let start = cursor.window.from_offset;
        let continuations = || call.session.state::<Continuations>();
        cursor.window.from_offset = continuations().skip(reader, &cursor.filter, start);
        let delivery = cursor.next(deadline).await?;
        let end = match delivery.delivered.count {
            0 => start,
            _ => delivery.delivered.next_offset,
        };
        continuations().ended_at(reader, end, member_filter_hash);
        let skipped = end..cursor.window.from_offset;
        continuations().note_skipped(reader, cursor.filter, skipped);
        Ok(delivery.frame.holding(delivery.permit))
    })
}

pub(super) fn browse(call: &Call, fields: Fields<'_, '_>) -> Handled {
    let topic = fields.required_text("topic")?;
    let partition = fields.required("partition")?;
    let from = fields.required("from_offset")?;
    let limit = |name, maximum: u64| at_most(fields, name, maximum, &format!("invalid_{name}"));
    let records_max = limit("max_records", BROWSE_RECORDS_MAX.into())?.unwrap_or(100) as u32;
    let bytes_max =
        limit("max_bytes", BROWSE_BYTES_MAX as u64)?.map_or(REPLY_BYTES, |bytes| bytes as usize);
    let end_offset = fields.optional("to_offset")?;
    if end_offset.is_some_and(|end| end < from) {
        return Err(fields.invalid("to_offset").into());
    }
    let window = Window {
        end_offset,
        ..window(from, records_max, bytes_max)
    };
    let mut cursor = Cursor::new(call, topic, partition, window)?;
    call.query(move |call| async move {
        let delivery = cursor.next(None).await?;
        let Delivery {
            extent, delivered, ..
        } = delivery;
        if from > extent.end.0 {
            return Err(extent.out_of_range(Offset(from)).into());
        }
        if let Some(offset) = delivered
            .first_offset
            .filter(|_| delivered.bytes > bytes_max)
        {
            let error = TypedError::new("record_too_large").with("offset", offset);
            return Err(error
                .with("size", delivered.bytes)
                .with("max_bytes", bytes_max)
                .into());
        }
        let next_offset = cursor.window.from_offset;
        let reply = call.json(&json!({
            "status": "OK",
            "topic": cursor.topic.name,
            "partition": partition,
            "next_offset": next_offset,
            "earliest_offset": extent.start,
            "readable_end_offset": extent.stable_end(),
            "has_more": next_offset < extent.stable_end().0.min(end_offset.unwrap_or(u64::MAX)),
        }));
        Ok(reply.followed_by(delivery.frame).holding(delivery.permit))
    })
}

/// CHECK_EPOCH: whether the offsets that a reader has passed were cut off and used again.
/// The reader's last batch had `epoch`, and ended before `offset`.
pub(super) fn check_epoch(call: &Call, fields: Fields<'_, '_>) -> Handled {
    let topic = call.topic::<Read>(fields.required_text("topic")?)?;
    let partition = fields.required("partition")?;
    topic.partition(partition)?;
    let (epoch, offset) = (fields.required("epoch")?, fields.required("offset")?);
    call.query(async move |call| {
        let request = CheckEpoch {
            topic: &topic,
            partition,
            epoch,
            offset,
        };
        match call.send(request).await {
            Ok(end) => Ok(call.line(|line| _ = line.field("end", end))),
            Err(CheckEpochError::Cut { cut_at, extent }) => {
                let error = call.typed(extent.out_of_range(offset));
                Err(error.with("cut_at", cut_at).into())
            }
            Err(CheckEpochError::Other(error)) => Err(error.into()),
        }
    })
}
