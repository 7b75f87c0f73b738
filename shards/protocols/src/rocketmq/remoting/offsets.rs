//! A group's commits, and the offsets of a queue.

use std::time::Duration;

use millrace_broker::api::{
    Describe, FindOffsets, FoundOffset, GroupQueue, Isolation, Mode, OffsetQuery, PartitionHandle,
    Read, SettleOffset, TopicHandle, YOUNG_PARTITION_MS,
};
use millrace_model::Offset;
use millrace_state::Error;
use millrace_wire::rocketmq::{Command, code};

use super::call::Call;
use super::state::State;
use crate::rocketmq::read::extent;
use crate::rocketmq::refusal::Refusal;
use crate::rocketmq::retry;

/// An old Java client takes any refusal for "no commit", and may skip to the end. So a read
/// of a commit keeps trying until that client has given up on it.
const PATIENCE: Duration = Duration::from_secs(6);
const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// Refuses any queue but the first of a retry topic that has not been made.
pub(super) fn unmade_queue(partition: i64) -> Result<(), Error> {
    match partition {
        0 => Ok(()),
        _ => Err(Error::PartitionNotFound { partition }),
    }
}

/// The request's queue. `None` is that of a retry topic that has not been made.
fn queue<M: Mode>(call: &Call) -> Result<Option<(TopicHandle<M>, i64)>, Refusal> {
    let partition = call.number("queueId")?;
    match retry::find(&call.caller, call.text("topic")?)? {
        Some(topic) => Ok(Some((topic, partition))),
        None => Ok(unmade_queue(partition).map(|()| None)?),
    }
}

fn found(offset: Offset) -> Command {
    Command::success().with("offset", offset)
}

/// The first committed record at or after `time_ms`.
async fn first_since(
    call: &Call,
    topic: &TopicHandle<Describe>,
    partition: i64,
    time_ms: i64,
) -> Result<Option<FoundOffset>, Error> {
    let query = OffsetQuery::AtTime(time_ms.max(0));
    let find = FindOffsets {
        queries: vec![(PartitionHandle::new(topic, partition)?, query)],
        isolation: Isolation::Committed,
    };
    call.caller.send(find).await?.remove(0)
}

async fn settle(
    call: &Call,
    (topic, partition): (&TopicHandle<Read>, i64),
    commit: Option<Offset>,
) -> Result<Option<Offset>, Refusal> {
    let queue = GroupQueue {
        group: call.text("consumerGroup")?,
        topic,
        partition,
    };
    let is_stale = call.session.state::<State>().origins.is_stale(queue)?;
    let is_query = commit.is_none();
    let commit = commit.filter(|_| !is_stale);
    let settled = call.caller.send(SettleOffset { queue, commit }).await?;
    if is_query {
        call.session.state::<State>().origins.renew(queue)?;
    }
    Ok(settled)
}

pub(super) async fn commit(call: &Call) -> Result<Command, Refusal> {
    let offset = u64::try_from(call.number::<i64>("commitOffset")?)
        .map_err(|_| Refusal::bad_parameter("commitOffset is negative"))?;
    if let Some((topic, partition)) = queue(call)? {
        settle(call, (&topic, partition), Some(Offset(offset))).await?;
    }
    Ok(Command::success())
}

pub(super) async fn committed(call: &Call) -> Result<Command, Refusal> {
    let host = call.caller.host();
    let deadline = host.now() + PATIENCE;
    loop {
        match start_of_group(call).await {
            Ok(Some(offset)) => return Ok(found(offset)),
            Ok(None) => {
                let remark = "the group has no commit in this queue";
                return Ok(Command::reply(code::NOT_FOUND).with_remark(remark));
            }
            Err(refusal)
                if refusal.code == code::UNAVAILABLE
                    && host.now() < deadline
                    && !call.caller.is_hung_up() =>
            {
                host.sleep(RETRY_PAUSE).await;
            }
            Err(refusal) => return Err(refusal),
        }
    }
}

/// `None` leaves it to the client's `consumeFromWhere`.
async fn start_of_group(call: &Call) -> Result<Option<Offset>, Refusal> {
    let assumes_zero = call.optional_number("setZeroIfNotFound")?.unwrap_or(true);
    let Some((topic, partition)) = queue(call)? else {
        return Ok(assumes_zero.then_some(Offset::ZERO));
    };
    let committed = settle(call, (&topic, partition), None).await?;
    if committed.is_some() || !assumes_zero {
        return Ok(committed);
    }
    let topic = topic.to_describe();
    let start = extent(&call.caller, &topic, partition).await?.start;
    if retry::group_of(call.text("topic")?) == Some(call.text("consumerGroup")?) {
        return Ok(Some(start));
    }
    if start > Offset::ZERO {
        return Ok(None);
    }
    let first = first_since(call, &topic, partition, 0).await?;
    let young_ms = call.caller.host().wall_ms() - YOUNG_PARTITION_MS;
    let is_young = first
        .and_then(|it| it.timestamp_ms)
        .is_none_or(|it| it > young_ms);
    Ok(is_young.then_some(start))
}

pub(super) async fn earliest(call: &Call) -> Result<Command, Refusal> {
    Ok(found(match queue(call)? {
        Some((topic, partition)) => extent(&call.caller, &topic, partition).await?.start,
        None => Offset::ZERO,
    }))
}

pub(super) async fn end(call: &Call) -> Result<Command, Refusal> {
    Ok(found(match queue(call)? {
        Some((topic, partition)) => extent(&call.caller, &topic, partition).await?.stable_end(),
        None => Offset::ZERO,
    }))
}

/// The first message at or after a time, or with the boundary `upper` the last at or before it.
pub(super) async fn at_time(call: &Call) -> Result<Command, Refusal> {
    let boundary = call.optional_text("boundaryType").unwrap_or_default();
    let is_upper = boundary.eq_ignore_ascii_case("upper");
    let time_ms = call
        .number::<i64>("timestamp")?
        .saturating_add(is_upper.into());
    let Some((topic, partition)) = queue(call)? else {
        return Ok(found(Offset::ZERO));
    };
    // The end is read first, so that a message which comes meanwhile is not passed over.
    let extent = extent(&call.caller, &topic, partition).await?;
    let first = first_since(call, &topic, partition, time_ms).await?;
    let offset = first.map_or(extent.stable_end(), |first| first.offset).0;
    let offset = Offset(offset.saturating_sub(is_upper.into()));
    Ok(found(offset.max(extent.start)))
}

pub(super) async fn earliest_time(call: &Call) -> Result<Command, Refusal> {
    let first = match queue(call)? {
        Some((topic, partition)) => first_since(call, &topic, partition, 0).await?,
        None => None,
    };
    let time_ms = first.and_then(|first| first.timestamp_ms);
    Ok(Command::success().with("timestamp", time_ms.unwrap_or(-1)))
}
