//! Request and reply. A request is an ordinary message that names its sender. Its reply is not
//! stored: it is passed on to the connection that sent the request.

use std::time::Duration;

use millrace_broker::api::{
    AwaitReply, RequestKey, SendReply, TopicHandle, Undelivered, Write, steps,
};
use millrace_wire::rocketmq::{Command, FRAME_BYTES_MAX, Properties, code};

use super::call::Call;
use super::members::connected;
use super::send_header::{Field, SYS_FLAG, SendHeader};
use crate::connection::Session;
use crate::rocketmq::names::{REPLY_TOPIC, TEMPLATE_TOPIC};
use crate::rocketmq::position::store_host;
use crate::rocketmq::refusal::Refusal;

const REPLY: i32 = 324;
const REPLY_SHORT: i32 = 325;
const PUSH_REPLY: i32 = 326;

const PRODUCER_GROUP: Field = Field("a", "producerGroup");

const CLIENT_ID: &str = "REPLY_TO_CLIENT";
const CORRELATION_ID: &str = "CORRELATION_ID";
const TIME_TO_LIVE: &str = "TTL";
const PUSHED_MS: &str = "PUSH_REPLY_TIME";
/// For a request that does not say how long its sender waits.
const TIMEOUT: Duration = Duration::from_secs(30);

/// Whether it answers another client's request.
pub(super) fn is_reply(request: &Command) -> bool {
    matches!(request.code, REPLY | REPLY_SHORT)
}

fn key(properties: &Properties) -> Option<RequestKey> {
    let get = |name| properties.get(name).filter(|it| !it.is_empty());
    let (client_id, correlation_id) = (get(CLIENT_ID)?, get(CORRELATION_ID)?);
    Some(RequestKey {
        client_id: client_id.into(),
        correlation_id: correlation_id.into(),
    })
}

/// Call it before a message is stored. If that is a request, its reply will come to `session`.
pub(super) async fn note_request(
    session: &Session,
    topic: &TopicHandle<Write>,
    properties: &Properties,
    language: &str,
) -> Result<(), Refusal> {
    let Some(key) = properties
        .as_str()
        .contains(CLIENT_ID)
        .then(|| key(properties))
        .flatten()
    else {
        return Ok(());
    };
    let timeout = match properties
        .get(TIME_TO_LIVE)
        .and_then(|it| it.parse::<u64>().ok())
    {
        // Go's client gives whole seconds, rounded down.
        Some(seconds) if language == "GO" => Duration::from_secs(seconds.saturating_add(1)),
        Some(milliseconds) => Duration::from_millis(milliseconds),
        None => TIMEOUT,
    };
    let request = AwaitReply {
        connection: &connected(session),
        topic,
        key,
        timeout,
    };
    // Boxed, or every send would carry room for it.
    Ok(Box::pin(session.caller.send(request)).await?)
}

pub(super) async fn reply(call: &Call) -> Result<Command, Refusal> {
    let header = SendHeader {
        request: &call.request,
        has_letters: call.request.code == REPLY_SHORT,
    };
    let mut message = header.message(&call.session, &call.request.body)?;
    let key = key(&message.properties).ok_or_else(|| {
        Refusal::bad_message(format_args!(
            "a reply needs the properties {CLIENT_ID} and {CORRELATION_ID}"
        ))
    })?;
    let now_ms = call.caller.host().wall_ms();
    message.properties.set(PUSHED_MS, &now_ms.to_string());
    let push = Command::oneway(PUSH_REPLY)
        .with(
            "producerGroup",
            header.text(PRODUCER_GROUP).unwrap_or_default(),
        )
        .with("topic", REPLY_TOPIC)
        .with("defaultTopic", TEMPLATE_TOPIC)
        .with("defaultTopicQueueNums", 1)
        .with("queueId", 0)
        .with("sysFlag", header.number::<i32>(SYS_FLAG)?.unwrap_or(0))
        .with("bornTimestamp", message.born_ms)
        .with("flag", message.flag)
        .with("properties", message.properties.as_str())
        .with("reconsumeTimes", message.reconsume_times)
        .with("bornHost", message.born_host)
        .with("storeHost", store_host(&call.session))
        .with("storeTimestamp", now_ms);
    let mut frame = push.with_body(call.request.body.clone()).encode_header(0);
    if frame.len() + message.body.len() > FRAME_BYTES_MAX {
        return Err(Refusal::too_large("the reply is over 16 MiB"));
    }
    steps().extend(&mut frame, message.body).await;
    let send = SendReply {
        reply_topic: REPLY_TOPIC,
        key,
        frame: frame.into(),
    };
    match call.caller.send(send).await? {
        Ok(()) => Ok((Command::success().with("msgId", 0))
            .with("queueId", 0)
            .with("queueOffset", 0)
            .with("TRACE_ON", false)),
        Err(Undelivered::Busy) => Err(Refusal::new(
            code::BUSY,
            "the client that sent the request is not reading its replies",
        )),
        Err(Undelivered::NotConnected) => Err(Refusal::new(
            code::ERROR,
            "the client that sent the request is not connected",
        )),
    }
}
