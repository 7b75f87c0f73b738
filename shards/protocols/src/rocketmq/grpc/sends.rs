//! Sends, the end of a transaction, and the recall of a timer.

use millrace_broker::api::{SettleHalf, Write};
use millrace_model::timer::HalfHandle;
use millrace_model::topic::partition_for_key;
use millrace_runtime::pace;
use millrace_wire::rocketmq::grpc::{
    Code, EndTransactionRequest, RecallMessageRequest, RecallMessageResponse, SendMessageRequest,
    SendMessageResponse, SendResultEntry, Status, TransactionResolution, decode_message,
};

use super::call::{Answer, Call, topic_name};
use super::messages::Arrived;
use super::status::{Failure, of_refusal, overall};
use crate::rocketmq::refusal::Refusal;
use crate::rocketmq::send::{self, Destination};
use crate::rocketmq::topics;

/// What a message takes once it is decoded, with its result, however few bytes it came in.
const MESSAGE_BYTES: usize = 768;

pub(super) async fn send(call: &Call, request: SendMessageRequest) -> Result<Answer, Failure> {
    let bytes = request.messages.iter().map(|it| it.len()).sum();
    let others = request.messages.len().saturating_sub(1);
    (call.permit).resize(call.permit.bytes() + others * MESSAGE_BYTES);
    let mut messages = Vec::with_capacity(request.messages.len());
    for message in request.messages {
        messages.push(Arrived::new(decode_message(message)?)?);
        pace().await;
    }
    let is_like = |first: &Arrived, it: &Arrived| {
        let is_whole = it.is_plain && it.compression.is_none() && !it.id.is_empty();
        is_whole && it.topic == first.topic && it.group == first.group
    };
    let entries = match &messages[..] {
        [] => return Err(Status::new(Code::BadRequest, "there are no messages").into()),
        [first, _, ..] if messages.iter().all(|it| is_like(first, it)) => {
            // Boxed, or every send would carry room for it.
            Box::pin(send_together(call, messages, bytes)).await?
        }
        _ => {
            let mut entries = Vec::with_capacity(messages.len());
            for message in messages {
                let id = message.id.clone();
                let refused = |refusal| SendResultEntry {
                    status: Some(of_refusal(refusal)),
                    message_id: id,
                    ..SendResultEntry::default()
                };
                entries.push(send_one(call, message).await.unwrap_or_else(refused));
                pace().await;
            }
            entries
        }
    };
    let reply = SendMessageResponse {
        status: Some(overall(entries.iter().flat_map(|entry| &entry.status))),
        entries,
    };
    Ok(Answer::new(&reply, &reply.status))
}

/// The client's choice of a queue is ignored: the SDKs hash a group in different ways, and some never say.
fn destination<'a>(call: &'a Call, message: &Arrived) -> Result<Destination<'a>, Refusal> {
    let topic = topics::find::<Write>(&call.caller, &message.topic)?;
    let of_group =
        |group: &String| partition_for_key(group.as_bytes(), topic.partitions.len() as u32) as i32;
    Ok(Destination {
        caller: &call.caller,
        queue: message.group.as_ref().map_or(-1, of_group),
        topic,
        permit: &call.permit,
    })
}

async fn send_one(call: &Call, mut message: Arrived) -> Result<SendResultEntry, Refusal> {
    let (to, compression) = (destination(call, &message)?, message.compression);
    let (topic, peer) = (to.topic.name.as_str().into(), call.client.session().peer);
    let sending = send::send(to, message.take(peer), compression).await?;
    drop(message);
    let half_group = sending.half_group();
    let is_half = (half_group
        .inspect(|group| call.client.take_checks_of(call.client_id(), group, true)))
    .is_some();
    let sent = sending.stored().await?;
    let mut entry = SendResultEntry {
        status: Some(Status::ok()),
        message_id: sent.unique_key,
        recall_handle: sent.recall_handle.unwrap_or_default(),
        ..SendResultEntry::default()
    };
    if is_half {
        let handle = HalfHandle {
            topic,
            partition: sent.queue,
            id: sent.queue_offset,
        };
        entry.transaction_id = handle.to_string();
    } else {
        entry.offset = sent.queue_offset as i64;
    }
    Ok(entry)
}

/// Stores all of them or none.
async fn send_together(
    call: &Call,
    mut messages: Vec<Arrived>,
    bytes: usize,
) -> Result<Vec<SendResultEntry>, Refusal> {
    let (to, peer) = (destination(call, &messages[0])?, call.client.session().peer);
    let taken = messages.iter_mut().map(|message| Ok(message.take(peer)));
    let sending = send::send_batch(to, taken, bytes).await?;
    let ids = Vec::from_iter(messages.into_iter().map(|message| message.id));
    let first = sending.stored().await?.queue_offset as i64;
    let entry = |(message_id, offset)| SendResultEntry {
        status: Some(Status::ok()),
        message_id,
        offset,
        ..SendResultEntry::default()
    };
    Ok(ids.into_iter().zip(first..).map(entry).collect())
}

pub(super) async fn end_transaction(
    call: &Call,
    request: EndTransactionRequest,
) -> Result<Answer, Failure> {
    let topic = call.topic::<Write>(&request.topic)?;
    let handle = request.transaction_id.parse::<HalfHandle>().ok();
    let Some(handle) = handle.filter(|handle| *handle.topic == *topic.name) else {
        let text = "this is not the id of a transaction in that topic";
        return Err(Status::new(Code::InvalidTransactionId, text).into());
    };
    let commits = match request.resolution() {
        TransactionResolution::Commit => true,
        TransactionResolution::Rollback => false,
        // The producer does not know yet, and will be asked.
        TransactionResolution::Unspecified => return Answer::ok(),
    };
    let settle = SettleHalf {
        topic,
        partition: handle.partition.into(),
        id: handle.id,
        commits,
    };
    call.caller.send(settle).await?;
    Answer::ok()
}

pub(super) async fn recall(call: &Call, request: RecallMessageRequest) -> Result<Answer, Failure> {
    let topic = topic_name(&request.topic)?;
    let reply = RecallMessageResponse {
        status: Some(Status::ok()),
        message_id: send::recall(&call.caller, topic, &request.recall_handle).await?,
    };
    Ok(Answer::new(&reply, &reply.status))
}
