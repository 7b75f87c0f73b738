//! Sends, single or in a batch, and the recall of a timer.

use std::fmt;
use std::net::SocketAddr;
use std::rc::Rc;
use std::str::FromStr;

use millrace_broker::api::{TopicHandle, Write};
use millrace_runtime::Permit;
use millrace_wire::rocketmq::{Command, Properties, batch_items, offset_id, sys_flag};

use super::call::{Call, ReplyTo, missing, number};
use super::halves;
use super::replies;
use super::requests::{SEND, SEND_BATCH};
use super::retries;
use super::routes::{TEMPLATE_QUEUES, TEMPLATE_TOPIC};
use crate::connection::{PendingReply, Session};
use crate::rocketmq::message::Message;
use crate::rocketmq::position::store_host;
use crate::rocketmq::refusal::Refusal;
use crate::rocketmq::retry::{self, OwnCopy};
use crate::rocketmq::send::{self, Compression, Destination, Sent};
use crate::rocketmq::topics;

/// A field of a send: its letter, and its name in request 10.
#[derive(Clone, Copy)]
pub(super) struct Field(pub &'static str, pub &'static str);

pub(super) const TOPIC: Field = Field("b", "topic");
const TEMPLATE: Field = Field("c", "defaultTopic");
const QUEUES: Field = Field("d", "defaultTopicQueueNums");
const QUEUE: Field = Field("e", "queueId");
pub(super) const SYS_FLAG: Field = Field("f", "sysFlag");
const BORN_MS: Field = Field("g", "bornTimestamp");
const FLAG: Field = Field("h", "flag");
const PROPERTIES: Field = Field("i", "properties");
const RECONSUME_TIMES: Field = Field("j", "reconsumeTimes");
const RECONSUME_TIMES_MAX: Field = Field("l", "maxReconsumeTimes");
const IS_BATCH: Field = Field("m", "batch");

/// The header of a send, with either kind of names.
#[derive(Clone, Copy)]
pub(super) struct SendHeader<'a> {
    pub request: &'a Command,
    pub has_letters: bool,
}

impl<'a> SendHeader<'a> {
    fn name(self, Field(letter, long): Field) -> &'static str {
        if self.has_letters { letter } else { long }
    }

    pub fn text(self, field: Field) -> Option<&'a str> {
        self.request.fields.get(self.name(field))
    }

    pub fn number<T: FromStr>(self, field: Field) -> Result<Option<T>, Refusal> {
        number(self.request, self.name(field))
    }

    fn compression(self) -> Result<Option<Compression>, Refusal> {
        let flags = self.number(SYS_FLAG)?.unwrap_or(0);
        Ok(Some(match sys_flag::codec(flags) {
            _ if flags & sys_flag::COMPRESSED == 0 => return Ok(None),
            0 | 3 => Compression::Zlib,
            1 => Compression::Lz4,
            2 => Compression::Zstd,
            _ => return Err(Refusal::bad_message("the body's codec is unknown")),
        }))
    }

    pub fn message<'b>(self, session: &Session, body: &'b [u8]) -> Result<Message<'b>, Refusal> {
        let peer = session.peer;
        Ok(Message {
            body,
            properties: properties(self.text(PROPERTIES).unwrap_or_default())?,
            born_ms: self.number(BORN_MS)?.unwrap_or(0),
            born_host: SocketAddr::new(peer.ip().to_canonical(), peer.port()),
            flag: self.number(FLAG)?.unwrap_or(0),
            reconsume_times: self.number(RECONSUME_TIMES)?.unwrap_or(0),
        })
    }

    /// A producer that found no route names the template, from which its topic is made.
    async fn topic(self, session: &Session) -> Result<TopicHandle<Write>, Refusal> {
        let name = self.text(TOPIC).ok_or_else(|| missing(TOPIC.1))?;
        if name == TEMPLATE_TOPIC {
            return Err(Refusal::bad_parameter(
                "the template topic takes no messages",
            ));
        }
        if self.text(TEMPLATE) != Some(TEMPLATE_TOPIC) {
            return topics::find(&session.caller, name);
        }
        let queues = self.number::<u32>(QUEUES)?;
        let queues = queues.map(|queues| queues.clamp(1, TEMPLATE_QUEUES));
        topics::find_or_create(&session.caller, name, queues).await
    }
}

fn properties(text: &str) -> Result<Properties, Refusal> {
    Properties::parse(text).ok_or_else(|| Refusal::bad_message("the properties are over 32 KiB"))
}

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
