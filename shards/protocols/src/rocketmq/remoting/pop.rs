//! POP, ack, and the change of a message's invisible time.
//!
//! A receipt is RocketMQ's eight words and no more, since clients build it anew after a change:
//! `OFFSET POP_MS INVISIBLE_MS CODE 0 BROKER QUEUE OFFSET`. Its code, queue and offset are a
//! [`ShortReceipt`]. A change keeps the lease's version, so the old words and the new both work.

use std::time::Duration;

use millrace_broker::api::{Pop, Read, SettleAction, ShortReceipt, TopicHandle, steps};
use millrace_model::Offset;
use millrace_model::queue::QueueStart;
use millrace_state::Error;
use millrace_wire::rocketmq::{Command, code, property};

use super::call::Call;
use super::members;
use super::pulled::BODY_BYTES_MAX;
use super::retry_limit::{self, Verdict};
use crate::rocketmq::message::Queue;
use crate::rocketmq::names::BROKER;
use crate::rocketmq::position::store_host;
use crate::rocketmq::queues::{self, Receive, Received};
use crate::rocketmq::refusal::Refusal;

/// The `initMode` that starts a new group at the earliest message.
const FROM_EARLIEST: i32 = 0;

/// 200050. Whichever queue it names, it is served from all of the topic's.
pub(super) async fn pop(call: &Call) -> Result<Command, Refusal> {
    let (topic, group) = (call.topic::<Read>("topic")?, call.text("consumerGroup")?);
    let text = |name| call.optional_text(name).unwrap_or_default();
    let filter = match text("exp") {
        "" => Default::default(),
        _ => call.filter("expType", "exp")?,
    };
    let subscription = members::subscription(call, group, text("topic"));
    let subscription = subscription.filter(|it| it.filter.as_ref().is_ok_and(|it| *it == filter));
    let worker = members::own_id(call, group);
    let wait_ms = call.optional_number::<i64>("pollTime")?.unwrap_or(0);
    let invisible_ms = call.number("invisibleTime")?;
    let request = Receive {
        topic: &topic,
        group,
        filter,
        subscribed_ms: subscription.map_or(0, |it| it.version),
        start: match call.optional_number("initMode")?.unwrap_or(FROM_EARLIEST) {
            FROM_EARLIEST => QueueStart::Earliest,
            _ => QueueStart::Latest,
        },
        needs_order: call.optional_number("order")?.unwrap_or(false),
        count: call.number("maxMsgNums")?,
        invisible_ms,
        wait: Duration::from_millis(wait_ms.clamp(0, (*Pop::WAIT_MS.end()).into()) as u64),
        worker: &worker.unwrap_or_else(|| call.session.peer.to_string().into()),
    };
    let (result, body) = match queues::receive(&call.caller, request).await {
        Ok(received) if received.is_empty() => (code::POP_NONE, Vec::new()),
        Ok(received) => {
            let body = write_messages(call, &topic, &received, invisible_ms).await?;
            received.permit.resize(body.capacity());
            call.hold(received.permit);
            // Java's client throws at a success that has no body, and pauses.
            match body.is_empty() {
                true => (code::POP_NONE, body),
                false => (code::SUCCESS, body),
            }
        }
        Err(Error::LimitExceeded { limit, .. }) if limit.contains("wait") => {
            (code::POP_TOO_MANY_WAITERS, Vec::new())
        }
        Err(error) => return Err(error.into()),
    };
    let reply = lease_reply(call, result, invisible_ms, 0).with("restNum", 0);
    // With this field there, the client keeps the receipts that the messages have.
    Ok(reply.with("startOffsetInfo", "0 0 0").with_body(body))
}

fn lease_reply(call: &Call, result: i32, invisible_ms: u32, receipt_code: u32) -> Command {
    Command::reply(result)
        .with("popTime", call.caller.host().wall_ms())
        .with("invisibleTime", invisible_ms)
        .with("reviveQid", receipt_code as i32)
}

/// A message that no frame has room for is left out. Its lease runs out, as if a worker had died.
async fn write_messages(
    call: &Call,
    topic: &TopicHandle<Read>,
    received: &Received,
    invisible_ms: u32,
) -> Result<Vec<u8>, Refusal> {
    let (name, group) = (call.text("topic")?, call.text("consumerGroup")?);
    let limit = match received.has_retries() {
        // Boxed, or every waiting POP would carry room for it.
        true => Box::pin(retry_limit::ask(call, group)).await,
        false => Default::default(),
    };
    let receipts = call.caller.short_receipts(topic, group)?;
    let (store_host, now_ms) = (store_host(&call.session), call.caller.host().wall_ms());
    let mut body = Vec::with_capacity(received.permit.bytes() + 256 * received.len());
    let (mut spent, mut too_large, mut steps) = (Vec::new(), None, steps());
    for mut delivery in received.deliveries() {
        let message = &mut delivery.message;
        match limit.judge(
            message.reconsume_times,
            now_ms.saturating_sub(message.born_ms),
        ) {
            Verdict::Deliver { reconsume_times } => message.reconsume_times = reconsume_times,
            Verdict::Dead => {
                spent.push(delivery.receipt);
                continue;
            }
        }
        let short = receipts.shorten(&delivery.receipt, delivery.partition)?;
        let (offset, code, queue) = (short.offset, short.code as i32, short.queue);
        let pop_ms = delivery.until_ms - i64::from(invisible_ms);
        let words = format!("{offset} {pop_ms} {invisible_ms} {code} 0 {BROKER} {queue} {offset}");
        message.properties.push(property::RECEIPT, &words);
        let queue = Queue {
            topic: name,
            id: delivery.partition,
            partition: delivery.receipt.lease.partition,
            store_host,
        };
        let stored = message.stored(queue, offset.0, delivery.stored_ms);
        if body.len() + stored.bytes() > BODY_BYTES_MAX {
            too_large = Some((delivery.partition, offset));
            continue;
        }
        stored.write_head(&mut body);
        steps.extend(&mut body, stored.body).await;
        stored.write_tail(&mut body);
        steps.count(stored.properties.as_str().len()).await;
    }
    if !spent.is_empty() {
        // If this fails they come again, and are judged again.
        drop(queues::settle(&call.caller, spent, queues::GIVE_UP).await);
    }
    match too_large.filter(|_| body.is_empty()) {
        Some((partition, offset)) => Err(Refusal::too_large(format_args!(
            "the message at offset {offset} of queue {partition} is too large for a frame"
        ))),
        None => Ok(body),
    }
}

/// Does `action` to the message that the request names, and gives its receipt's code.
async fn settle(call: &Call, action: SettleAction) -> Result<u32, Refusal> {
    let (topic, group) = (call.topic::<Read>("topic")?, call.text("consumerGroup")?);
    let short = read_receipt(call.text("extraInfo")?, call.number("offset")?)
        .ok_or_else(|| Refusal::bad_parameter("the field extraInfo is not a receipt"))?;
    let settled = async {
        let receipt = call.caller.short_receipts(&topic, group)?.expand(short)?;
        queues::settle_one(&call.caller, receipt, action).await
    };
    match settled.await {
        Ok(_) => Ok(short.code),
        Err(error @ Error::Queue(_)) => Err(Refusal::new(code::NO_MESSAGE, error)),
        Err(error) => Err(error.into()),
    }
}

fn read_receipt(words: &str, offset: u64) -> Option<ShortReceipt> {
    let mut words = words.split(' ');
    Some(ShortReceipt {
        code: words.nth(3)?.parse::<i32>().ok()? as u32,
        queue: words.nth(2)?.parse().ok()?,
        offset: Offset(offset),
    })
}

/// 200051. The acks that arrive together share a flush.
pub(super) async fn ack(call: &Call) -> Result<Command, Refusal> {
    settle(call, SettleAction::Ack).await?;
    Ok(Command::success())
}

/// 200053. A push consumer sends it for a message that has failed.
pub(super) async fn change_invisible(call: &Call) -> Result<Command, Refusal> {
    let invisible_ms: u32 = call.number("invisibleTime")?;
    let invisible_ms = invisible_ms.max(*Pop::INVISIBLE_MS.start());
    let receipt_code = settle(call, SettleAction::Prolong { invisible_ms }).await?;
    Ok(lease_reply(call, code::SUCCESS, invisible_ms, receipt_code))
}
