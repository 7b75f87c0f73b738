//! Pulls: a read-committed fetch of one queue, which may wait.

use std::ops::Range;
use std::time::Duration;

use futures_lite::future::or;
use millrace_broker::api::{
    BeginPull, Conversion, Fetch, FetchConverted, FetchFrom, FetchOptions, GroupQueue, Isolation,
    Page, Read, TopicHandle,
};
use millrace_model::Offset;
use millrace_state::Error;
use millrace_state::filter::Filter;
use millrace_wire::rocketmq::{Command, code};

use super::call::Call;
use super::members;
use super::offsets::unmade_queue;
use super::pulled::{BODY_BYTES_MAX, Pulled, Wanted};
use super::state::State;
use crate::connection::Session;
use crate::rocketmq::message::Queue;
use crate::rocketmq::position::store_host;
use crate::rocketmq::read::extent;
use crate::rocketmq::refusal::Refusal;
use crate::rocketmq::retry;

/// The bits of a pull's `sysFlag`.
const COMMITS: i32 = 1;
const WAITS: i32 = 2;
const HAS_FILTER: i32 = 4;

const BYTES_DEFAULT: usize = 256 << 10;
const BYTES_MAX: usize = 4 << 20;
const WAIT_MAX: Duration = Duration::from_secs(60);
/// A connection has room for 4,096 requests. Pulls beyond this many wait only briefly, so that its
/// other pulls, its commits and its heartbeats get their turn.
const LONG_PULLS_MAX: usize = 3584;
const BRIEF_WAIT: Duration = Duration::from_millis(100);
/// A pull can overtake the heartbeat with its subscription. If refused, it pauses for 3 s.
const SUBSCRIPTION_WAIT: Duration = Duration::from_secs(1);
const SUBSCRIPTION_POLL: Duration = Duration::from_millis(20);
/// How often a pull looks whether its retry topic has been made. No retry is due sooner.
const TOPIC_POLL: Duration = Duration::from_secs(1);

/// A pull's place among those of its connection that wait long.
struct LongPull<'a>(&'a Session);

impl<'a> LongPull<'a> {
    fn admit(session: &'a Session) -> Option<Self> {
        let count = &mut session.state::<State>().long_pulls;
        (*count < LONG_PULLS_MAX).then(|| {
            *count += 1;
            Self(session)
        })
    }
}

impl Drop for LongPull<'_> {
    fn drop(&mut self) {
        self.0.state::<State>().long_pulls -= 1;
    }
}

fn reply(code: i32, next: Offset, readable: Range<Offset>) -> Command {
    (Command::reply(code).with("nextBeginOffset", next))
        .with("minOffset", readable.start)
        .with("maxOffset", readable.end)
        .with("suggestWhichBrokerId", 0)
}

pub(super) async fn pull(call: &Call) -> Result<Command, Refusal> {
    let (caller, flags) = (&call.caller, call.number::<i32>("sysFlag")?);
    let (group, name) = (call.text("consumerGroup")?, call.text("topic")?);
    let (partition, from) = (call.number("queueId")?, call.number::<i64>("queueOffset")?);
    let wait_ms = call.optional_number::<i64>("suspendTimeoutMillis")?;
    let wait_ms = wait_ms.filter(|_| flags & WAITS != 0).unwrap_or(0);
    let place = LongPull::admit(&call.session);
    let wait_max = place.as_ref().map_or(BRIEF_WAIT, |_| WAIT_MAX);
    let deadline = caller.host().now() + Duration::from_millis(wait_ms.max(0) as u64).min(wait_max);

    let topic = loop {
        if let Some(topic) = retry::find::<Read>(caller, name)? {
            break topic;
        }
        unmade_queue(partition)?;
        let (rest, none) = (deadline.saturating_sub(caller.host().now()), Offset::ZERO);
        match from {
            0 if !rest.is_zero() && !caller.is_hung_up() => {
                caller.host().sleep(rest.min(TOPIC_POLL)).await;
            }
            0 => return Ok(reply(code::PULL_NONE_YET, none, none..none)),
            _ => return Ok(reply(code::PULL_OUT_OF_RANGE, none, none..none)),
        }
    };
    let commit = call.optional_number::<i64>("commitOffset")?;
    let commit = commit.filter(|_| flags & COMMITS != 0);
    let Ok(from) = u64::try_from(from).map(Offset) else {
        return move_to(call, &topic, partition, None).await;
    };
    let queue = GroupQueue {
        group,
        topic: &topic,
        partition,
    };
    let is_stale = call.session.state::<State>().origins.is_stale(queue)?;
    let commit = commit.filter(|_| !is_stale);
    let begin = BeginPull {
        queue,
        offset: from,
        commit: commit.and_then(|it| u64::try_from(it).ok()).map(Offset),
    };
    let pulling = caller.send(begin).await?;
    if is_stale && from > Offset::ZERO {
        let moved = move_to(call, &topic, partition, None).await?;
        call.session.state::<State>().origins.renew(queue)?;
        return Ok(moved);
    }
    call.session.state::<State>().origins.renew(queue)?;

    let bytes_max = call
        .optional_number::<i64>("maxMsgBytes")?
        .filter(|it| *it > 0);
    let wanted = Wanted {
        queue: Queue {
            topic: name,
            id: partition as u32,
            partition: topic.partition(partition)?.id,
            store_host: store_host(&call.session),
        },
        from,
        count_max: call.number::<i32>("maxMsgNums")?.max(1) as u32,
        bytes_max: bytes_max.map_or(BYTES_DEFAULT, |it| (it as usize).min(BYTES_MAX)),
    };
    let options = FetchOptions {
        bytes_max: wanted.bytes_max,
        bytes_min: 0,
        deadline: Some(deadline),
        past_end_fails: true,
        isolation: Isolation::Committed,
        filter: filter(call, flags).await?,
        group: Some(group.into()),
    };
    let reset = async { Err(pulling.reset().await) };
    match or(reset, async {
        Ok(read(call, &topic, wanted, options).await)
    })
    .await
    {
        Ok(read) => read,
        Err(offset) => Box::pin(move_to(call, &topic, partition, Some(offset))).await,
    }
}

/// Tells the consumer to go on from `offset`, or else from the queue's start.
async fn move_to(
    call: &Call,
    topic: &TopicHandle<Read>,
    partition: i64,
    offset: Option<Offset>,
) -> Result<Command, Refusal> {
    let extent = extent(&call.caller, &topic.to_describe(), partition).await?;
    let (next, readable) = (
        offset.unwrap_or(extent.start),
        extent.start..extent.stable_end(),
    );
    Ok(reply(code::PULL_OUT_OF_RANGE, next, readable))
}

/// The pull's own, or else that of its connection's heartbeat.
async fn filter(call: &Call, flags: i32) -> Result<Filter, Refusal> {
    if flags & HAS_FILTER != 0 {
        return call.filter("expressionType", "subscription");
    }
    let (group, topic) = (call.text("consumerGroup")?, call.text("topic")?);
    let version = call.optional_number("subVersion")?.unwrap_or(i64::MIN);
    let host = call.caller.host();
    let deadline = host.now() + SUBSCRIPTION_WAIT;
    loop {
        let (code, remark) = match members::subscription(call, group, topic) {
            Some(known) if known.version >= version => return known.filter,
            Some(_) => (
                code::OLD_SUBSCRIPTION,
                "the last heartbeat has an older subscription",
            ),
            None => (
                code::NO_SUBSCRIPTION,
                "no heartbeat on this connection subscribes to it",
            ),
        };
        if host.now() >= deadline || call.caller.is_hung_up() {
            return Err(Refusal::new(code, remark));
        }
        host.sleep(SUBSCRIPTION_POLL).await;
    }
}

async fn read(
    call: &Call,
    topic: &TopicHandle<Read>,
    wanted: Wanted<'_>,
    options: FetchOptions,
) -> Result<Command, Refusal> {
    let from = FetchFrom {
        partition: wanted.queue.id.into(),
        offset: wanted.from,
        bytes_max: wanted.bytes_max,
        records_max: options.filter.is_all().then_some(wanted.count_max),
    };
    let mut fetch = Fetch::new(&call.caller, options);
    fetch.add(topic, from)?;
    let convert = async |page: Page, room: &Conversion<'_>| wanted.convert(page, room).await;
    let fetch = &fetch;
    let (pulled, permit) = match call.caller.send(FetchConverted { fetch, convert }).await {
        Err(Error::OffsetOutOfRange {
            requested,
            earliest,
            latest,
        }) => {
            // Past the end of a queue that starts at 0, the topic was probably emptied or made anew.
            let is_all_new = requested < earliest || earliest == Offset::ZERO;
            let next = if is_all_new { earliest } else { latest };
            return Ok(reply(code::PULL_OUT_OF_RANGE, next, earliest..latest));
        }
        read => read?,
    };
    let Pulled {
        body,
        next,
        extent,
        oversized_bytes,
    } = pulled;
    if let Some(bytes) = oversized_bytes {
        let remark = format!(
            "the message at offset {next} has {bytes} bytes, and RocketMQ's clients take at most \
             {BODY_BYTES_MAX}; read it over another protocol, and reset the group past it"
        );
        return Err(Refusal::new(code::ERROR, remark));
    }
    let code = match body.is_empty() {
        false => code::SUCCESS,
        true if next > wanted.from => code::PULL_NONE_MATCHED,
        true => code::PULL_NONE_YET,
    };
    call.hold(permit);
    Ok(reply(code, next, extent.start..extent.stable_end()).with_body(body))
}
