//! Finding messages by position, or by a key.

use millrace_broker::api::{DescribeCluster, Read, TopicHandle, steps};
use millrace_model::Offset;
use millrace_model::batch::Record;
use millrace_runtime::{Permit, pace};
use millrace_state::Error;
use millrace_wire::rocketmq::{Command, FRAME_BYTES_MAX, code};

use super::call::Call;
use super::routes::brokers;
use crate::rocketmq::message::{Message, Queue};
use crate::rocketmq::names::client_name;
use crate::rocketmq::position::{Position, store_host};
use crate::rocketmq::read::{extent, read_one};
use crate::rocketmq::refusal::Refusal;
use crate::rocketmq::search::{Field, Query, search};

/// RocketMQ's.
const HITS_MAX: usize = 64;
/// Of a reply's messages, beyond the first.
const FOUND_BYTES_MAX: usize = 4 << 20;
/// What a message has beyond its record, and a frame beyond its messages.
const SPARE_BYTES: usize = 1024;

/// The stored message at `offset`, if there is one.
async fn read(
    call: &Call,
    topic: &TopicHandle<Read>,
    queue: u32,
    offset: Offset,
) -> Result<Option<(Vec<u8>, Permit)>, Refusal> {
    let Some(name) = client_name(&topic.name) else {
        return Ok(None);
    };
    let place = Queue {
        topic: &name,
        id: queue,
        partition: topic.partition(queue.into())?.id,
        store_host: store_host(&call.session),
    };
    let write = async |record: &Record<'_>| {
        let message = Message::from_record(record);
        let stored = message.stored(place, offset.0, record.timestamp);
        let mut bytes = Vec::with_capacity(stored.bytes());
        stored.write_head(&mut bytes);
        steps().extend(&mut bytes, message.body).await;
        stored.write_tail(&mut bytes);
        bytes
    };
    match read_one(&call.caller, (topic, queue.into(), offset), write).await? {
        Some((bytes, _)) if bytes.len() + SPARE_BYTES > FRAME_BYTES_MAX => Err(Refusal::too_large(
            "the message is too large for a RocketMQ client",
        )),
        found => Ok(found),
    }
}

/// Anyone can make a position up, so it is authorized for the topic that it lies in.
pub(super) async fn by_position(call: &Call) -> Result<Command, Refusal> {
    let missing = || Refusal::new(code::ERROR, "there is no message at this position");
    let position = Position(call.number("offset")?);
    let (topic, queue) = match position.resolve::<Read>(&call.caller) {
        Err(Error::TopicNotFound { .. }) => return Err(missing()),
        found => found?,
    };
    if position.is_held() {
        let remark =
            "a delayed or half message can be found only by its unique key, once delivered";
        return Err(Refusal::new(code::ERROR, remark));
    }
    let end = extent(&call.caller, &topic.to_describe(), queue.into())
        .await?
        .end;
    let offset = position.offset_before(end).ok_or_else(missing)?;
    let (body, permit) = (read(call, &topic, queue, offset).await?).ok_or_else(missing)?;
    permit.resize(body.capacity());
    call.hold(permit);
    Ok(Command::success().with_body(body))
}

/// Clients ask every broker of a route and keep duplicates. So a node searches the queues that it
/// leads, and the route's first also those whose leader is not in the route.
async fn own_queues(call: &Call, topic: &TopicHandle<Read>) -> Result<Vec<u32>, Refusal> {
    let (routes, listener) = (
        call.caller.send(DescribeCluster).await?,
        &call.session.listener,
    );
    let (brokers, mut own) = (brokers(&routes, &call.session), Vec::new());
    for (queue, place) in (0..).zip(topic.partitions.iter()) {
        let leader = routes.leader_id(place.lane);
        let leader = leader.and_then(|node| routes.address(node, listener));
        let searcher = brokers.iter().find(|it| Some(it.address) == leader);
        if *searcher.unwrap_or(&brokers[0]).address == listener.address {
            own.push(queue);
        }
        pace().await;
    }
    Ok(own)
}

pub(super) async fn by_key(call: &Call) -> Result<Command, Refusal> {
    let topic = call.topic::<Read>("topic")?;
    let field = match call.optional_text("indexType").unwrap_or_default() {
        _ if call.optional_text("_UNIQUE_KEY_QUERY") == Some("true") => Field::UniqueKey,
        "" | "K" => Field::Key,
        "U" => Field::UniqueKey,
        "T" => Field::Tag,
        _ => return Err(Refusal::bad_parameter("indexType is K, U or T")),
    };
    if call
        .optional_text("lastKey")
        .is_some_and(|it| !it.is_empty())
    {
        return Err(Refusal::bad_parameter(
            "lastKey is not supported; give an earlier end time",
        ));
    }
    let query = Query {
        field,
        value: call.text("key")?,
        from_ms: call.optional_number("beginTimestamp")?.unwrap_or(0),
        to_ms: call.optional_number("endTimestamp")?.unwrap_or(i64::MAX),
        hits_max: (call.optional_number("maxNum")?.unwrap_or(HITS_MAX)).clamp(1, HITS_MAX),
    };
    let queues = own_queues(call, &topic).await?;
    let mut found = search(&call.caller, &topic, &queues, &query).await?;
    let mut bytes = 0;
    found.hits.retain(|hit| {
        let fits = bytes == 0 || bytes + hit.record_bytes <= FOUND_BYTES_MAX;
        bytes += if fits {
            hit.record_bytes + SPARE_BYTES
        } else {
            0
        };
        fits
    });
    call.caller.read_on_credit();
    call.caller.reserve(bytes).await;
    let mut body = Vec::with_capacity(bytes);
    for hit in found.hits {
        if let Some((message, _permit)) = read(call, &topic, hit.queue, hit.offset).await? {
            steps().extend(&mut body, &message).await;
        }
    }
    let reply = match (body.is_empty(), found.is_cut_short) {
        (true, false) => Command::reply(code::NOT_FOUND).with_remark("no message has this key"),
        (true, true) => Command::reply(code::NOT_FOUND)
            .with_remark("no recent message has this key; give a time range to search older ones"),
        (false, _) => Command::success().with_body(body),
    };
    let now_ms = call.caller.host().wall_ms();
    Ok((reply.with("indexLastUpdateTimestamp", now_ms)).with("indexLastUpdatePhyoffset", 0))
}
