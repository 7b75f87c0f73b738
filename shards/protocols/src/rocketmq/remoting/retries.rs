//! Send-backs, and sends to a retry topic.

use millrace_wire::rocketmq::{Command, offset_id};

use super::call::{Call, ReplyTo};
use crate::connection::PendingReply;
use crate::rocketmq::position::{Position, store_host};
use crate::rocketmq::refusal::Refusal;
use crate::rocketmq::retry::{self, OwnCopy, RECONSUME_TIMES_MAX, SendBack};

const SEND_BACK: i32 = 36;

/// Go's client, up to 2.1.2, takes any reply to a send-back for a success, and commits past the
/// message. With no reply it times out, and keeps the message.
pub(super) fn would_miss_refusal(request: &Command) -> bool {
    request.code == SEND_BACK && request.language == "GO"
}

pub(super) async fn send_back(call: &Call) -> Result<Command, Refusal> {
    let times_max = call.optional_number("maxReconsumeTimes")?;
    let asked = SendBack {
        group: call.text("group")?,
        position: Position(call.number("offset")?),
        level: call.optional_number("delayLevel")?.unwrap_or(0),
        reconsume_times_max: times_max.unwrap_or(RECONSUME_TIMES_MAX),
        store_host: store_host(&call.session),
    };
    retry::send_back(&call.caller, asked).await?;
    Ok(Command::success())
}

pub(super) async fn send(to: &ReplyTo, own: OwnCopy<'_>) -> Result<PendingReply, Refusal> {
    let (copying, to) = (
        retry::send_own_copy(&to.session.caller, own).await?,
        to.clone(),
    );
    Ok(PendingReply::Write(Box::pin(async move {
        to.reply(copying.stored().await.map(|(position, offset)| {
            (Command::success().with("msgId", offset_id(store_host(&to.session), position.0)))
                .with("queueId", 0)
                .with("queueOffset", offset.unwrap_or(0))
                .with("TRACE_ON", false)
        }))
    })))
}
