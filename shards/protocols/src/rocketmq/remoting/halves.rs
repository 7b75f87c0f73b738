//! Deciding half messages, and asking producers about those that they have left undecided.

use std::rc::Rc;
use std::time::Duration;

use async_channel::Receiver;
use futures_lite::future::or;
use millrace_broker::api::{
    Caller, PollChecks, ProducerGroup, SettleHalf, UndecidedHalf, WaitForChecks, Write,
};
use millrace_model::batch::Batch;
use millrace_runtime::pace;
use millrace_wire::rocketmq::{Command, StoredMessage, offset_id, property, sys_flag};

use super::call::Call;
use super::state::State;
use crate::connection::{PushError, Pusher, Session};
use crate::rocketmq::message::{Message, Queue};
use crate::rocketmq::names::{BROKER, client_name};
use crate::rocketmq::position::{Position, store_host};
use crate::rocketmq::refusal::Refusal;

const CHECK: i32 = 39;
/// For one connection. A group that sends a half message takes the place of the oldest.
const PRODUCER_GROUPS_MAX: usize = 128;
/// A group here and in the shard's table of those that wait, apart from its name.
const GROUP_BYTES: usize = 192;
const PUSH_PAUSE: Duration = Duration::from_millis(20);
const PUSH_TRIES: u32 = 50;
const FAILURE_PAUSE: Duration = Duration::from_secs(1);

pub(super) async fn end(call: &Call) -> Result<Command, Refusal> {
    let position = Position(call.number("commitLogOffset")?);
    let (topic, partition) = position.resolve::<Write>(&call.caller)?;
    let commits = match call.number("commitOrRollback")? {
        sys_flag::COMMIT => true,
        sys_flag::ROLLBACK => false,
        // The producer does not know yet, and will be asked.
        0 => return Ok(Command::success()),
        _ => return Err(Refusal::bad_parameter("commitOrRollback is 0, 8 or 12")),
    };
    let settle = SettleHalf {
        topic,
        partition: partition.into(),
        id: call.number("tranStateTableOffset")?,
        commits,
    };
    call.caller.send(settle).await?;
    Ok(Command::success())
}

/// Has the connection get the checks of the groups that its heartbeat names.
pub(super) fn note_producer_groups<'a>(call: &Call, names: impl IntoIterator<Item = &'a str>) {
    let names = names.into_iter().take(PRODUCER_GROUPS_MAX);
    for group in names.filter_map(ProducerGroup::new) {
        if call.session.state::<State>().producer_groups.len() < PRODUCER_GROUPS_MAX {
            note_producer_group(&call.session, &group);
        }
    }
}

pub(super) fn note_producer_group(session: &Rc<Session>, group: &ProducerGroup) {
    let state = &mut *session.state::<State>();
    if state.producer_groups.contains(group) {
        return;
    }
    if state.producer_groups.len() == PRODUCER_GROUPS_MAX {
        state.producer_groups.remove(0);
    }
    state.producer_groups.push(group.clone());
    let changed = state.producer_groups_changed.get_or_insert_with(|| {
        let (sender, changes) = async_channel::bounded(1);
        let task = send_checks(session.clone(), session.pusher(), changes);
        session.caller.host().spawn(Box::pin(task));
        sender
    });
    _ = changed.try_send(());
}

pub(super) fn forget_producer_group(call: &Call, name: &str) {
    let (state, left) = (
        &mut *call.session.state::<State>(),
        ProducerGroup::new(name),
    );
    (state.producer_groups).retain(|group| Some(group) != left.as_ref());
    if let Some(changed) = &state.producer_groups_changed {
        _ = changed.try_send(());
    }
}

/// Runs until the connection closes.
async fn send_checks(session: Rc<Session>, pusher: Pusher, changes: Receiver<()>) {
    let caller = session.caller.for_request();
    while !caller.is_hung_up() {
        let groups = &session.state::<State>().producer_groups.clone();
        let bytes = groups.iter().map(|it| GROUP_BYTES + 2 * it.name().len());
        let _held = session.hold(bytes.sum());
        let changed = async {
            _ = changes.recv().await;
            Ok(None)
        };
        match or(caller.send(WaitForChecks { groups }), changed).await {
            // Boxed, or every producer's connection would carry room for it.
            Ok(Some(group)) => Box::pin(send_due(&session, &caller, &pusher, group)).await,
            Ok(None) => {}
            Err(_) => caller.host().sleep(FAILURE_PAUSE).await,
        }
    }
}

/// A check that cannot be sent is made again after its interval.
async fn send_due(session: &Session, caller: &Caller, pusher: &Pusher, group: ProducerGroup) {
    let poll = || PollChecks {
        group: group.clone(),
        deadline: Duration::ZERO,
    };
    while let Ok(checks) = caller.send(poll()).await
        && !checks.due.is_empty()
    {
        let mut tries = 0;
        for (half, batch) in &checks.due {
            let Some(check) = check(session, &group, half, batch).await else {
                continue;
            };
            while pusher.push(check.encode()) == Err(PushError::Full) {
                tries += 1;
                if tries == PUSH_TRIES {
                    return;
                }
                caller.host().sleep(PUSH_PAUSE).await;
            }
            pace().await;
        }
    }
}

/// `None` if its topic has gone, or has a name that the client cannot be told.
async fn check(
    session: &Session,
    group: &ProducerGroup,
    half: &UndecidedHalf,
    batch: &[u8],
) -> Option<Command> {
    let (handle, host) = (&half.handle, store_host(session));
    let topic = session.caller.topic::<Write>(&*handle.topic).ok()?;
    let name = client_name(&topic.name)?;
    let queue = Queue {
        topic: &name,
        id: handle.partition,
        partition: topic.partition(handle.partition.into()).ok()?.id,
        store_host: host,
    };
    let batch = Batch::parse_exact(batch).ok()?;
    let inflater = session.caller.inflater();
    let bytes_max = millrace_wire::rocketmq::FRAME_BYTES_MAX;
    let plain = inflater.inflate_batch(&batch, bytes_max).await.ok()?;
    let record = batch.records_in(&plain).next()?.ok()?;
    let mut message = Message::from_record(&record);
    let properties = &mut message.properties;
    properties.set(property::PRODUCER_GROUP, group.name());
    properties.set(property::CHECKS, &half.checks.to_string());

    let position = Position::held(queue.partition, handle.id).0;
    let stored = StoredMessage {
        position,
        ..message.stored(queue, handle.id, record.timestamp)
    };
    let mut body = Vec::new();
    stored.write(&mut body);
    let offset_id = offset_id(host, position).to_string();
    let id = (message.properties.get(property::UNIQUE_KEY)).unwrap_or(&offset_id);
    let check = (Command::oneway(CHECK).with("topic", &name))
        .with("bname", BROKER)
        .with("commitLogOffset", position)
        .with("tranStateTableOffset", handle.id)
        .with("msgId", id)
        .with("transactionId", id)
        .with("offsetMsgId", &offset_id);
    Some(check.with_body(body))
}
