//! The messages that a pulling consumer has failed on. Each is copied to its group's `%RETRY%` topic,
//! as a timer, or in the end to its `%DLQ%` topic.
//!
//! To clients a retry topic always exists: until its first copy, it is one empty queue.

use std::net::SocketAddr;
use std::rc::Rc;

use millrace_broker::api::{
    Caller, Lock, LockAction, Mode, NewBatch, PublishCopy, Publishing, Read, TopicHandle, steps,
};
use millrace_model::PartitionId;
use millrace_model::batch::{BatchBuilder, Record};
use millrace_model::timer::When;
use millrace_runtime::Permit;
use millrace_state::Error;
use millrace_state::group_topics::GroupTopic;
use millrace_state::producers::Producer;
use millrace_wire::rocketmq::{FRAME_BYTES_MAX, code, offset_id, property};

use super::inflate::{Compression, inflate};
use super::message::{Message, Stamp};
use super::names::client_name;
use super::position::Position;
use super::read::{extent, read_one};
use super::refusal::Refusal;
use super::topics;

/// Begins the name of a retry topic, as clients have it.
pub const TOPIC_PREFIX: &str = "%RETRY%";
/// RocketMQ's default, for a client that names none.
pub const RECONSUME_TIMES_MAX: i32 = 16;
/// The delay level of a first retry: 10 s.
const FIRST_LEVEL: i32 = 3;
/// An orderly consumer is told by its locks on this many of its topic's queues.
const INSPECTED_QUEUES_MAX: usize = 1024;

/// The group whose retry topic clients call `topic`.
pub fn group_of(topic: &str) -> Option<&str> {
    topic
        .strip_prefix(TOPIC_PREFIX)
        .filter(|group| !group.is_empty())
}

/// As [`topics::find`], but a retry topic that has not been made yet is `None`.
pub fn find<M: Mode>(caller: &Caller, name: &str) -> Result<Option<TopicHandle<M>>, Refusal> {
    let is_unmade = |refusal: &Refusal| {
        matches!(refusal.error(), Some(Error::TopicNotFound { .. })) && group_of(name).is_some()
    };
    match topics::find(caller, name) {
        Err(refusal) if is_unmade(&refusal) => Ok(None),
        found => found.map(Some),
    }
}

/// A copy, and where it goes.
struct Copy {
    kind: GroupTopic,
    batch: NewBatch,
}

impl Copy {
    /// A dead letter unless it has a delay `level`.
    async fn of(
        caller: &Caller,
        message: &Message<'_>,
        level: Option<i32>,
        record_bytes_max: usize,
    ) -> Result<Self, Refusal> {
        let timer = level.map(|level| When::level(level.max(1) as u64).header());
        let stamp = Stamp {
            now_ms: caller.host().wall_ms(),
            timer: timer.as_ref().map(|(name, time)| (*name, time.as_str())),
            record_bytes_max,
        };
        let bytes = message.body.len() + message.properties.as_str().len() + 256;
        let mut batch = BatchBuilder::with_capacity(bytes);
        message.push_to(&mut batch, &stamp)?;
        let bytes = batch.finish_in_steps(&mut steps()).await;
        Ok(Self {
            kind: level.map_or(GroupTopic::DeadLetters, |_| GroupTopic::Retries),
            batch: NewBatch::new(bytes, 1, Producer::Anonymous),
        })
    }

    async fn publish(
        self,
        caller: &Caller,
        group: &str,
        source: &TopicHandle<Read>,
        permit: &Rc<Permit>,
    ) -> Result<Copying, Refusal> {
        let Self { kind, batch } = self;
        let copy = PublishCopy {
            group,
            kind,
            source,
            batch,
            permit,
        };
        let (partition, publishing) = caller.send(copy).await?;
        Ok(Copying {
            kind,
            partition,
            publishing,
        })
    }
}

/// A copy on its way to the first queue of its topic.
pub struct Copying {
    kind: GroupTopic,
    partition: PartitionId,
    publishing: Publishing,
}

impl Copying {
    /// Its position, and its offset unless it is a timer.
    pub async fn stored(self) -> Result<(Position, Option<u64>), Refusal> {
        let last = self.publishing.await?.last_offset.0;
        Ok(match self.kind {
            GroupTopic::Retries => (Position::held(self.partition, last), None),
            GroupTopic::DeadLetters => (Position::new(self.partition, last), Some(last)),
        })
    }
}

/// A consumer's word that it has failed on the message at `position`.
pub struct SendBack<'a> {
    pub group: &'a str,
    pub position: Position,
    /// 0 leaves the delay to the broker, and a negative one makes a dead letter.
    pub level: i32,
    pub reconsume_times_max: i32,
    /// For the message's id.
    pub store_host: SocketAddr,
}

/// Resolves once the copy is stored.
pub async fn send_back(caller: &Caller, asked: SendBack<'_>) -> Result<(), Refusal> {
    let missing = || Refusal::new(code::ERROR, "there is no message at this position");
    let (source, partition) = asked.position.resolve::<Read>(caller)?;
    let partition = i64::from(partition);
    let end = extent(caller, &source.to_describe(), partition).await?.end;
    let offset = asked.position.offset_before(end).ok_or_else(missing)?;
    let topic = client_name(&source.name).ok_or_else(missing)?;
    let copy = async |record: &Record<'_>| {
        let mut message = Message::from_record(record);
        let (times, properties) = (message.reconsume_times.max(0), &mut message.properties);
        // Only the group's own retries are believed. A producer could name any topic there.
        if group_of(&topic) != Some(asked.group) || properties.get(property::RETRY_TOPIC).is_none()
        {
            properties.set(property::RETRY_TOPIC, &topic);
        }
        if properties.get(property::ORIGIN_MESSAGE_ID).is_none() {
            let id = offset_id(asked.store_host, asked.position.0).to_string();
            properties.set(property::ORIGIN_MESSAGE_ID, &id);
        }
        message.reconsume_times = times.saturating_add(1);
        let level = match asked.level {
            _ if times >= asked.reconsume_times_max => None,
            ..0 => None,
            0 => Some(times.saturating_add(FIRST_LEVEL)),
            level => Some(level),
        };
        Copy::of(caller, &message, level, FRAME_BYTES_MAX).await
    };
    let found = read_one(caller, (&source, partition, offset), copy).await?;
    let (copy, permit) = found.ok_or_else(missing)?;
    let copy = copy?;
    permit.resize(copy.batch.bytes.capacity());
    let permit = Rc::new(permit);
    let copying = copy.publish(caller, asked.group, &source, &permit).await?;
    copying.stored().await.map(drop)
}

/// A copy that a consumer sends to its retry topic itself. It does so when a send-back has failed,
/// and an orderly one when it gives up.
pub struct OwnCopy<'a> {
    pub group: &'a str,
    pub message: Message<'a>,
    pub compression: Option<Compression>,
    pub reconsume_times_max: i32,
    /// The request's memory.
    pub permit: &'a Rc<Permit>,
}

/// Starts to store it, as a retry or a dead letter.
pub async fn send_own_copy(caller: &Caller, own: OwnCopy<'_>) -> Result<Copying, Refusal> {
    let (caller, group, message) = (&caller.for_request(), own.group, own.message);
    let source = source_of(caller, group, &message)?;
    let is_dead = message.reconsume_times > own.reconsume_times_max
        || holds_locks(caller, group, &source).await?;
    drop(caller.take_memory());
    let given = message.properties.get(property::DELAY_LEVEL);
    let level = (!is_dead).then(|| given.and_then(|it| it.parse().ok()).unwrap_or(FIRST_LEVEL));

    let (mut plain, mut permit) = (None, own.permit.clone());
    let bytes_max = caller.copy_bytes_max(&source);
    if let Some(compression) = own.compression {
        let inflated = inflate(caller, (message.body, compression), bytes_max, own.permit).await?;
        (plain, permit) = (Some(inflated.0), inflated.1);
    }
    let body = plain.as_deref().unwrap_or(message.body);
    let copy = Copy::of(caller, &Message { body, ..message }, level, bytes_max).await?;
    drop(plain);
    copy.publish(caller, group, &source, &permit).await
}

/// The topic that a consumer says its copy is from.
fn source_of(
    caller: &Caller,
    group: &str,
    message: &Message<'_>,
) -> Result<TopicHandle<Read>, Refusal> {
    let name = message
        .properties
        .get(property::RETRY_TOPIC)
        .ok_or_else(|| {
            Refusal::bad_message("a message for a retry topic needs the property RETRY_TOPIC")
        })?;
    // A consumer in a namespace may have taken that off the topic's name.
    let inside = group
        .split_once('%')
        .map(|(space, _)| format!("{space}%{name}"));
    match inside.map(|inside| topics::find(caller, &inside)) {
        Some(Ok(topic)) => Ok(topic),
        _ => topics::find(caller, name),
    }
}

/// Whether the group reads `topic` in order. A retry would then overtake later messages.
async fn holds_locks(
    caller: &Caller,
    group: &str,
    topic: &TopicHandle<Read>,
) -> Result<bool, Refusal> {
    let numbers = 0..topic.partitions.len().min(INSPECTED_QUEUES_MAX) as i64;
    let inspect = Lock {
        group,
        partitions: numbers.map(|number| (topic, number)).collect(),
        action: LockAction::Inspect,
    };
    Ok(caller.send(inspect).await?.contains(&Ok(true)))
}
