//! The fields of a send, which a reply to another client's request has too.

use std::net::SocketAddr;
use std::str::FromStr;

use millrace_broker::api::{TopicHandle, Write};
use millrace_wire::rocketmq::{Command, Properties, sys_flag};

use super::call::{missing, number};
use crate::connection::Session;
use crate::rocketmq::message::Message;
use crate::rocketmq::names::{TEMPLATE_QUEUES, TEMPLATE_TOPIC};
use crate::rocketmq::refusal::Refusal;
use crate::rocketmq::send::Compression;
use crate::rocketmq::topics;

pub(super) const SEND: i32 = 10;
/// Its fields have letters for names.
pub(super) const SEND_SHORT: i32 = 310;
pub(super) const SEND_BATCH: i32 = 320;

/// A field of a send: its letter, and its name in request 10.
#[derive(Clone, Copy)]
pub(super) struct Field(pub &'static str, pub &'static str);

pub(super) const TOPIC: Field = Field("b", "topic");
const TEMPLATE: Field = Field("c", "defaultTopic");
const QUEUES: Field = Field("d", "defaultTopicQueueNums");
pub(super) const QUEUE: Field = Field("e", "queueId");
pub(super) const SYS_FLAG: Field = Field("f", "sysFlag");
const BORN_MS: Field = Field("g", "bornTimestamp");
const FLAG: Field = Field("h", "flag");
const PROPERTIES: Field = Field("i", "properties");
const RECONSUME_TIMES: Field = Field("j", "reconsumeTimes");
pub(super) const RECONSUME_TIMES_MAX: Field = Field("l", "maxReconsumeTimes");
pub(super) const IS_BATCH: Field = Field("m", "batch");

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

    pub fn compression(self) -> Result<Option<Compression>, Refusal> {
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
    pub async fn topic(self, session: &Session) -> Result<TopicHandle<Write>, Refusal> {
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

pub(super) fn properties(text: &str) -> Result<Properties, Refusal> {
    Properties::parse(text).ok_or_else(|| Refusal::bad_message("the properties are over 32 KiB"))
}
