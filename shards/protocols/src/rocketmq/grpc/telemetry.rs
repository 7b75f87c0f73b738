//! A client's Telemetry stream, on which it gets its settings and the checks of its half messages. Also its
//! heartbeat and its farewell.

use std::future::pending;
use std::time::Duration;

use bytes::Bytes;
use futures_lite::future::or;
use millrace_broker::api::{
    Caller, PollChecks, ProducerGroup, UndecidedHalf, WaitForChecks, Write,
};
use millrace_model::batch::Batch;
use millrace_model::timer::When;
use millrace_runtime::pace;
use millrace_wire::rocketmq::grpc::{
    ClientType, Code, CustomizedBackoff, ExponentialBackoff, HeartbeatRequest, Language, Metric,
    NotifyClientTerminationRequest, Publishing, RecoverOrphanedTransactionCommand, Request,
    RetryPolicy, Settings, Status, Subscription, SystemProperties, TelemetryCommand, Time,
    write_framed,
};
use millrace_wire::rocketmq::{FRAME_BYTES_MAX, code};

use super::call::{Answer, Call, name};
use super::client::{Client, Telemetry};
use super::client_id::ClientId;
use super::messages::{describe, valid_time};
use super::receives::LONG_POLL;
use super::status::Failure;
use super::stream;
use crate::connection::http2::{Cut, Incoming, Outgoing};
use crate::rocketmq::message::Message;
use crate::rocketmq::names::{client_name, stored_name};
use crate::rocketmq::queues::{self, GroupSettings};
use crate::rocketmq::refusal::Refusal;

/// What a producer is told, unless one of its topics takes more.
const BODY_BYTES: usize = 4 << 20;
const SEND_ATTEMPTS: i32 = 3;
const RECEIVE_BATCH: i32 = 32;
/// A failed message waits for RocketMQ's delay levels in turn, from 1 s to 2 h.
const RETRY_LEVELS: u64 = 18;
const FAILURE_PAUSE: Duration = Duration::from_secs(1);

/// Its call has shown that the client lives, which is all that it is for.
pub(super) async fn heartbeat(_: &Call, _: HeartbeatRequest) -> Result<Answer, Failure> {
    Answer::ok()
}

/// The leases are left to run out, since some SDKs still finish the messages that they have.
pub(super) async fn terminate(
    call: &Call,
    _: NotifyClientTerminationRequest,
) -> Result<Answer, Failure> {
    call.client.forget(call.client_id());
    Answer::ok()
}

enum Event {
    Command,
    Checks(ProducerGroup),
    End,
}

/// Runs until either side ends the stream. The SDKs open another after a second.
pub(super) async fn serve(
    client: &Client,
    id: ClientId,
    caller: &Caller,
    mut incoming: Incoming,
    outgoing: &mut Outgoing,
) -> Result<Answer, Failure> {
    let own = client.open_telemetry(id);
    stream::begin(outgoing)?;
    let stopped = async {
        client.link.stopping().await;
        Ok(Answer::default())
    };
    let served = async {
        loop {
            let command = async {
                let has_more = incoming.has_more().await?;
                Ok(if has_more { Event::Command } else { Event::End })
            };
            let checks = async { Ok(Event::Checks(due_checks(&own, caller).await)) };
            let cut = async { Err::<_, Cut>(outgoing.cut().await) };
            match or(cut, or(command, checks)).await? {
                Event::Command => answer_command(&own, caller, &mut incoming, outgoing).await?,
                Event::Checks(group) => {
                    let sent = incoming.meanwhile(send_checks(caller, group, outgoing));
                    sent.await??;
                }
                Event::End => return Ok(Answer::default()),
            }
            pace().await;
        }
    };
    or(stopped, served).await
}

async fn answer_command(
    own: &Telemetry<'_>,
    caller: &Caller,
    incoming: &mut Incoming,
    outgoing: &mut Outgoing,
) -> Result<(), Failure> {
    let client = own.client;
    let _busy = client.link.busy();
    let turn = async {
        outgoing.room().await?;
        client.link.turn().await.end().await
    };
    incoming.meanwhile(turn).await??;
    let (bytes, permit) = stream::read(incoming, TelemetryCommand::BYTES_MAX, false).await?;
    // Its other commands answer requests that the broker never makes.
    let Some(asked) = TelemetryCommand::read(bytes)?.settings else {
        return Ok(());
    };
    let settings = incoming.meanwhile(settings(own, caller, asked));
    let command = TelemetryCommand {
        // Python's client ignores settings that have none.
        status: Some(Status::ok()),
        settings: Some(settings.await??),
        ..TelemetryCommand::default()
    };
    drop(permit);
    let mut bytes = Vec::new();
    write_framed(&command, &mut bytes);
    Ok(incoming.meanwhile(outgoing.send(bytes, None)).await??)
}

async fn settings(
    own: &Telemetry<'_>,
    caller: &Caller,
    asked: Settings,
) -> Result<Settings, Failure> {
    let mut settings = Settings {
        client_type: asked.client_type,
        metric: Some(Metric { on: false }),
        ..Settings::default()
    };
    let is_known = |kind| ClientType::try_from(kind).is_ok();
    match (asked.publishing, asked.subscription) {
        _ if !asked.client_type.is_none_or(is_known) => {
            let text = "only producers, simple consumers and push consumers are supported";
            return Err(Status::new(Code::UnrecognizedClientType, text).into());
        }
        (Some(publishing), None) => {
            let attempts = asked.backoff_policy.map(|policy| policy.max_attempts);
            let attempts = attempts.filter(|it| *it > 0).unwrap_or(SEND_ATTEMPTS);
            settings.backoff_policy = Some(doubling(attempts, 10, 1000));
            settings.publishing = Some(start_publishing(own, caller, publishing).await);
        }
        (None, Some(Subscription { group, .. })) => {
            let language = asked.user_agent.map(|agent| agent.language());
            let of_group = group_settings(caller, name(&group)).await?;
            settings.backoff_policy = Some(retries(of_group, language));
            settings.subscription = Some(Subscription {
                group,
                fifo: Some(of_group.is_fifo),
                receive_batch_size: Some(RECEIVE_BATCH),
                long_polling_timeout: Some(LONG_POLL.into()),
            });
        }
        _ => {
            let text = "settings have either publishing or a subscription";
            return Err(Status::new(Code::BadRequest, text).into());
        }
    }
    Ok(settings)
}

/// A client that gets no settings only times out. So one that may not use its group gets the defaults,
/// and learns the cause when it receives.
async fn group_settings(caller: &Caller, group: &str) -> Result<GroupSettings, Refusal> {
    match (queues::group_settings(caller, group).await).map_err(Refusal::from) {
        Err(refusal) if matches!(refusal.code, code::NO_PERMISSION | code::BAD_PARAMETER) => {
            Ok(GroupSettings::default())
        }
        found => found,
    }
}

async fn start_publishing(own: &Telemetry<'_>, caller: &Caller, asked: Publishing) -> Publishing {
    let mut body_bytes = BODY_BYTES;
    for name in (asked.topics.iter()).filter_map(|topic| stored_name(&topic.name).ok()) {
        if let Ok(topic) = caller.topic::<Write>(&*name) {
            body_bytes = body_bytes.max(caller.record_bytes_max(&topic));
        }
        ProducerGroup::new(&name).inspect(|group| own.client.take_checks_of(own.id, group, false));
        pace().await;
    }
    Publishing {
        topics: Vec::new(),
        max_body_size: body_bytes.try_into().unwrap_or(i32::MAX),
        validate_message_type: false,
    }
}

fn doubling(max_attempts: i32, first_ms: i64, last_ms: i64) -> RetryPolicy {
    RetryPolicy {
        max_attempts,
        exponential_backoff: Some(ExponentialBackoff {
            initial: Some(Time::from_ms(first_ms)),
            max: Some(Time::from_ms(last_ms)),
            multiplier: 2.0,
        }),
        customized_backoff: None,
    }
}

/// Node.js reads only an exponential back-off, and Python only a list.
fn retries(group: GroupSettings, language: Option<Language>) -> RetryPolicy {
    let max_attempts = (group.retries_max.saturating_add(1).try_into()).unwrap_or(i32::MAX);
    let level_ms = |level| When::level(level).delay_ms(0).unwrap_or_default() as i64;
    if language == Some(Language::NodeJs) {
        return doubling(max_attempts, level_ms(1), level_ms(RETRY_LEVELS));
    }
    let next = (1..=RETRY_LEVELS)
        .map(level_ms)
        .map(Time::from_ms)
        .collect();
    RetryPolicy {
        max_attempts,
        exponential_backoff: None,
        customized_backoff: Some(CustomizedBackoff { next }),
    }
}

/// A group that has checks for this stream.
async fn due_checks(own: &Telemetry<'_>, caller: &Caller) -> ProducerGroup {
    loop {
        let (changed, groups) = (own.client.checks_changed.wait_for_next(), &own.checked());
        let due = async {
            if groups.is_empty() {
                return pending().await;
            }
            let due = caller.send(WaitForChecks { groups }).await.ok().flatten();
            if due.is_none() {
                caller.host().sleep(FAILURE_PAUSE).await;
            }
            due
        };
        let changed = async {
            changed.await;
            None
        };
        if let Some(group) = or(changed, due).await {
            return group;
        }
    }
}

/// A check that cannot be sent is made again after its interval.
async fn send_checks(
    caller: &Caller,
    group: ProducerGroup,
    outgoing: &mut Outgoing,
) -> Result<(), Cut> {
    loop {
        // A check is counted as it is taken, so none is taken for a client that does not read.
        outgoing.room().await?;
        let poll = PollChecks {
            group: group.clone(),
            deadline: Duration::ZERO,
        };
        let Some(checks) = (caller.send(poll).await.ok()).filter(|it| !it.due.is_empty()) else {
            return Ok(());
        };
        let mut bytes = Vec::new();
        for (half, batch) in checks.due {
            if let Some(check) = check(caller, &half, &batch).await {
                write_framed(&check, &mut bytes);
            }
            pace().await;
        }
        outgoing.send(bytes, Some(checks.permit)).await?;
    }
}

/// `None` if its topic has a name that the client cannot be told.
async fn check(caller: &Caller, half: &UndecidedHalf, batch: &[u8]) -> Option<TelemetryCommand> {
    let (topic, batch) = (
        client_name(&half.handle.topic)?,
        Batch::parse_exact(batch).ok()?,
    );
    let plain = caller.inflater().inflate_batch(&batch, FRAME_BYTES_MAX);
    let plain = plain.await.ok()?;
    let record = batch.records_in(&plain).next()?.ok()?;
    let message = Message::from_record(&record);
    let system = SystemProperties {
        message_id: format!("{:032X}", half.handle.id),
        store_timestamp: Some(valid_time(record.timestamp)),
        queue_id: half.handle.partition as i32,
        ..SystemProperties::default()
    };
    let mut described = describe(&message, (&*topic).into(), system).await;
    described.body = Bytes::copy_from_slice(message.body);
    Some(TelemetryCommand {
        recover_orphaned_transaction_command: Some(RecoverOrphanedTransactionCommand {
            message: Some(described),
            transaction_id: half.handle.to_string(),
        }),
        ..TelemetryCommand::default()
    })
}
