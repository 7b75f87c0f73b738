//! ReceiveMessage: a POP of the group's queue, from any partition.

use std::time::Duration;

use millrace_broker::api::{Pop, Read, YOUNG_PARTITION_MS, steps};
use millrace_model::queue::QueueStart;
use millrace_model::topic::fnv1a_64;
use millrace_runtime::pace;
use millrace_state::filter::TEXT_BYTES_MAX;
use millrace_wire::rocketmq::grpc::{
    Code, FilterType, ReceiveMessageRequest, ReceiveMessageResponse, Resource, Status,
    SystemProperties, Time, write_delivery_head, write_framed,
};

use super::call::{Answer, Call, name};
use super::client_id::ClientId;
use super::messages::{describe, valid_time};
use super::renewals::{Leases, RENEWED_MAX};
use super::status::Failure;
use crate::rocketmq::filters;
use crate::rocketmq::queues::{self, Receive, Received};

/// What consumers are told to wait.
pub(super) const LONG_POLL: Duration = Duration::from_secs(20);
/// A wait ends this long before the call's deadline, so that no message is leased to a client that has
/// given up.
const DEADLINE_MARGIN: Duration = Duration::from_millis(500);
/// A push consumer's lease, between renewals. Its messages wait this long at most if it dies.
const RENEWED_MS: u32 = 30_000;
const RENEWED_MS_MIN: u32 = 1000;
/// About what a message gains as it is delivered.
const ADDED_BYTES: usize = 384;

pub(super) async fn receive(
    call: &Call,
    request: ReceiveMessageRequest,
) -> Result<Answer, Failure> {
    let (client, host) = (&call.client, call.caller.host());
    let (invisible_ms, wait) = (invisible_ms(&request)?, wait(call, &request)?);
    let mut count = match u32::try_from(request.batch_size) {
        Ok(count @ 1..) => count.min(*Pop::COUNT.end()),
        _ => return Err(Status::new(Code::BadRequest, "batch_size must be 1 or more").into()),
    };
    let attempt = Some(request.attempt_id.as_bytes()).filter(|id| !id.is_empty());
    let attempt = attempt.map(fnv1a_64);
    if request.auto_renew {
        attempt.inspect(|attempt| client.renewals.note_attempt(*attempt));
        count = count.min(client.renewals.room() as u32);
        if count == 0 {
            let text = format!("a push consumer may hold {RENEWED_MAX} messages from one node");
            return Err(Status::new(Code::TooManyRequests, text).into());
        }
    }
    let named = request.message_queue.and_then(|queue| queue.topic);
    let (topic, group) = (&call.topic::<Read>(&named)?, name(&request.group));
    let expression = request.filter_expression.unwrap_or_default();
    let kind = match FilterType::try_from(expression.kind) {
        Ok(FilterType::Unspecified | FilterType::Tag) => "TAG",
        Ok(FilterType::Sql) => "SQL92",
        Err(_) => "unknown",
    };
    let worker = call.headers.get(ClientId::HEADER);
    let _filter =
        (client.link).hold(filters::GROWTH * expression.expression.len().min(TEXT_BYTES_MAX));
    let receive = Receive {
        topic,
        group,
        filter: filters::parse(kind, &expression.expression)?,
        subscribed_ms: client.subscribed_ms(call.client_id(), group, &topic.name, &expression),
        start: QueueStart::Time(host.wall_ms() - YOUNG_PARTITION_MS),
        needs_order: false,
        count,
        invisible_ms,
        wait,
        worker: worker.and_then(|id| id.to_str().ok()).unwrap_or_default(),
    };
    let received = queues::receive(&call.caller, receive).await?;
    if received.is_empty() {
        return Ok(Answer {
            has_failed: false,
            ..Answer::of(Status::new(Code::MessageNotFound, "no message is ready"))
        });
    }
    let mut leases = Leases {
        receipts: Vec::with_capacity(received.len()),
        invisible_ms,
        owner: call.client_id(),
        since: host.now(),
        attempt,
    };
    let topic = named.unwrap_or_default();
    Ok(Answer {
        bytes: encode(&received, &topic, host.wall_ms(), &mut leases).await,
        permit: Some(received.permit),
        has_failed: false,
        leases: request.auto_renew.then_some(leases),
    })
}

fn invisible_ms(request: &ReceiveMessageRequest) -> Result<u32, Status> {
    let asked = request.invisible_duration.as_ref().map_or(0, Time::ms);
    match (u32::try_from(asked), request.auto_renew) {
        (Ok(ms @ 1..), true) => Ok(ms.clamp(RENEWED_MS_MIN, RENEWED_MS)),
        (_, true) => Ok(RENEWED_MS),
        (Ok(ms), false) if Pop::INVISIBLE_MS.contains(&ms) => Ok(ms),
        _ => Err(Status::new(
            Code::IllegalInvisibleTime,
            "the invisible duration is from 10 ms to 12 h",
        )),
    }
}

fn wait(call: &Call, request: &ReceiveMessageRequest) -> Result<Duration, Status> {
    let left = |deadline: Duration| {
        let left = deadline.saturating_sub(call.caller.host().now());
        left.saturating_sub(DEADLINE_MARGIN)
    };
    let asked = match request.long_polling_timeout.as_ref().map(Time::ms) {
        Some(..0) => {
            return Err(Status::new(
                Code::IllegalPollingTime,
                "the wait is negative",
            ));
        }
        Some(ms) => Duration::from_millis((ms as u64).min((*Pop::WAIT_MS.end()).into())),
        // Older SDKs tell it only by their deadline.
        None => call.deadline.map_or(Duration::ZERO, |_| LONG_POLL),
    };
    Ok(call.deadline.map_or(asked, |it| asked.min(left(it))))
}

/// The reply's messages. It adds each one's receipt to `leases`.
async fn encode(
    received: &Received,
    topic: &Resource,
    now_ms: i64,
    leases: &mut Leases,
) -> Vec<u8> {
    let added_bytes = received.len() * (ADDED_BYTES + topic.name.len());
    let (mut out, steps) = (
        Vec::with_capacity(received.permit.bytes() + added_bytes),
        &mut steps(),
    );
    let status = ReceiveMessageResponse {
        status: Some(Status::ok()),
        ..ReceiveMessageResponse::default()
    };
    write_framed(&status, &mut out);
    for delivery in received.deliveries() {
        let (receipt, offset) = (delivery.receipt, delivery.offset.0);
        let system = SystemProperties {
            message_id: format!("{:016X}{offset:016X}", receipt.lease.partition.0),
            store_timestamp: Some(valid_time(delivery.stored_ms)),
            receipt_handle: Some(receipt.to_string()),
            queue_id: delivery.partition as i32,
            queue_offset: Some(offset as i64),
            invisible_duration: Some(Time::from_ms(leases.invisible_ms.into())),
            delivery_attempt: Some(delivery.attempt as i32),
            ..SystemProperties::default()
        };
        let (message, topic) = (&delivery.message, Resource::from(&*topic.name));
        let described = describe(message, topic, system).await;
        write_delivery_head(&described, message.body.len(), &mut out);
        steps.extend(&mut out, message.body).await;
        leases.receipts.push(receipt);
        pace().await;
    }
    let time = ReceiveMessageResponse {
        delivery_timestamp: Some(Time::from_ms(now_ms)),
        ..ReceiveMessageResponse::default()
    };
    write_framed(&time, &mut out);
    out
}
