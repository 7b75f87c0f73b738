//! Sends, single or in a batch, and the recall of a timer.

use std::fmt;
use std::rc::Rc;

use millrace_runtime::Permit;
use millrace_wire::rocketmq::{Command, batch_items, offset_id};

use super::call::{Call, ReplyTo};
use super::halves;
use super::replies;
use super::retries;
use super::send_header::{
    IS_BATCH, QUEUE, RECONSUME_TIMES_MAX, SEND, SEND_BATCH, SendHeader, TOPIC, properties,
};
use crate::connection::{PendingReply, Session};
use crate::rocketmq::message::Message;
use crate::rocketmq::position::store_host;
use crate::rocketmq::refusal::Refusal;
use crate::rocketmq::retry::{self, OwnCopy};
use crate::rocketmq::send::{self, Destination, Sent};

/// The messages in the body of `batch`.
fn unpack<'a>(batch: &Message<'a>) -> impl Iterator<Item = Result<Message<'a>, Refusal>> {
    batch_items(batch.body).map(|item| {
        let item = item.ok_or_else(|| Refusal::bad_message("the batch is malformed"))?;
        let text = str::from_utf8(item.properties)
            .map_err(|_| Refusal::bad_message("a message's properties are not UTF-8"))?;
        Ok(Message {
            body: item.body,
            properties: properties(text)?,
            flag: item.flag,
            ..*batch
        })
    })
}

pub(super) async fn serve(
    to: &ReplyTo,
    request: &Command,
    body: &[u8],
    permit: &Rc<Permit>,
) -> Result<PendingReply, Refusal> {
    let (session, has_letters) = (&to.session, request.code != SEND);
    let header = SendHeader {
        request,
        has_letters,
    };
    let (message, compression) = (header.message(session, body)?, header.compression()?);
    let is_batch = request.code == SEND_BATCH || header.text(IS_BATCH) == Some("true");
    if let Some(group) = header.text(TOPIC).and_then(retry::group_of) {
        if is_batch {
            return Err(Refusal::bad_message("a retry topic takes no batch"));
        }
        let times_max = header.number(RECONSUME_TIMES_MAX)?;
        let own = OwnCopy {
            group,
            message,
            compression,
            reconsume_times_max: times_max.unwrap_or(retry::RECONSUME_TIMES_MAX),
            permit,
        };
        return Box::pin(retries::send(to, own)).await;
    }
    let destination = Destination {
        caller: &session.caller,
        queue: header.number(QUEUE)?.unwrap_or(-1),
        topic: header.topic(session).await?,
        permit,
    };
    replies::note_request(
        session,
        &destination.topic,
        &message.properties,
        request.language,
    )
    .await?;
    let sending = match (is_batch, compression) {
        (false, _) => send::send(destination, message, compression).await?,
        (true, None) => {
            Box::pin(send::send_batch(destination, unpack(&message), body.len())).await?
        }
        (true, Some(_)) => return Err(Refusal::bad_message("a batch cannot be compressed")),
    };
    let pending = match sending.half_group() {
        None => PendingReply::Write,
        Some(group) => {
            // Its first heartbeat to this node may be half a minute away.
            halves::note_producer_group(session, group);
            match sending.has_grown() {
                true => PendingReply::Barrier,
                false => PendingReply::Unordered,
            }
        }
    };
    let to = to.clone();
    Ok(pending(Box::pin(async move {
        let sent = sending.stored().await;
        to.reply(sent.map(|sent| reply(&to.session, &sent)))
    })))
}

fn reply(session: &Session, sent: &Sent) -> Command {
    let host = store_host(session);
    let ids = fmt::from_fn(|formatter| {
        sent.positions().enumerate().try_for_each(|(at, position)| {
            let comma = if at > 0 { "," } else { "" };
            write!(formatter, "{comma}{}", offset_id(host, position.0))
        })
    });
    let reply = (Command::success().with("msgId", ids))
        .with("queueId", sent.queue)
        .with("queueOffset", sent.queue_offset)
        .with("transactionId", &sent.unique_key)
        .with("TRACE_ON", false);
    match &sent.recall_handle {
        Some(handle) => reply.with("recallHandle", handle),
        None => reply,
    }
}

pub(super) async fn recall(call: &Call) -> Result<Command, Refusal> {
    let (topic, handle) = (call.text("topic")?, call.text("recallHandle")?);
    let id = send::recall(&call.caller, topic, handle).await?;
    Ok(Command::success().with("msgId", id))
}
