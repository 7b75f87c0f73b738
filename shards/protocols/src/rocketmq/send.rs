//! Storing what producers send, in either protocol: plain messages, timers and half messages.

use std::rc::Rc;

use millrace_broker::api::limits::RECORD_KEY;
use millrace_broker::api::{
    Acks, BatchRules, Caller, NewBatch, PrepareHalf, Preparing, ProducerGroup, Publish, Publishing,
    RecallTimer, Records, Routing, TopicHandle, Write, steps,
};
use millrace_model::PartitionId;
use millrace_model::batch::{Batch, BatchBuilder};
use millrace_model::steps::STEP_BYTES;
use millrace_model::timer::When;
use millrace_runtime::Permit;
use millrace_state::producers::Producer;
use millrace_wire::rocketmq::{RecallHandle, code, property};

use super::delivery::Delivery;
pub use super::inflate::Compression;
use super::inflate::inflate;
use super::message::{Message, Stamp};
use super::names::{BROKER, client_name};
use super::position::Position;
use super::refusal::{Cause, Refusal};
use super::topics;

/// The reply to a batch lists an id for each.
pub const BATCH_MESSAGES_MAX: usize = 65_536;
const CHECK_INTERVAL_MS: u32 = 30_000;
/// A larger batch is stored as several, so that readers need not take it whole.
const BATCH_BYTES_MAX: usize = 1 << 20;
/// About what a message gains as a record, with its id in the reply.
const ADDED_BYTES: usize = 256;

/// Where messages are sent, and by whom.
pub struct Destination<'a> {
    pub caller: &'a Caller,
    pub topic: TopicHandle<Write>,
    /// A negative one leaves the choice to the broker.
    pub queue: i32,
    /// The request's memory, which is held until they are stored.
    pub permit: &'a Rc<Permit>,
}

/// Messages that are on their way. Plain ones and timers have their place in the caller's order
/// of writes, and are stored even if this is dropped.
pub struct Sending {
    /// The application's id of the message, or of a batch's first.
    pub unique_key: String,
    queue: u32,
    partition: PartitionId,
    count: u32,
    progress: Progress,
}

enum Progress {
    Plain(Publishing),
    /// With its topic, if it can be recalled.
    Timer(Publishing, When, Option<String>),
    Half(Preparing, u64, ProducerGroup),
}

/// Messages that are on a majority's disks.
#[derive(Debug)]
pub struct Sent {
    pub unique_key: String,
    pub queue: u32,
    /// The first one's offset, a half message's id, or 0 for a timer.
    pub queue_offset: u64,
    pub recall_handle: Option<String>,
    partition: PartitionId,
    count: u32,
    held_id: Option<u64>,
}

impl Sent {
    /// One for each message.
    pub fn positions(&self) -> impl Iterator<Item = Position> + Clone {
        (0..u64::from(self.count)).map(|at| match self.held_id {
            Some(id) => Position::held(self.partition, id),
            None => Position::new(self.partition, self.queue_offset + at),
        })
    }
}

impl Sending {
    /// The group of a half message, which is stored only once [`Sending::stored`] is polled.
    pub fn half_group(&self) -> Option<&ProducerGroup> {
        match &self.progress {
            Progress::Half(_, _, group) => Some(group),
            _ => None,
        }
    }

    /// Whether it holds memory that nothing counts, so that its connection must start nothing else.
    pub fn has_grown(&self) -> bool {
        matches!(&self.progress, Progress::Half(preparing, ..) if preparing.has_grown)
    }

    pub async fn stored(mut self) -> Result<Sent, Refusal> {
        let (mut held_id, mut recall_handle) = (None, None);
        let queue_offset = match &mut self.progress {
            Progress::Plain(publishing) => {
                publishing.await?.last_offset.0 + 1 - u64::from(self.count)
            }
            Progress::Timer(publishing, when, topic) => {
                let id = *held_id.insert(publishing.await?.last_offset.0);
                let handle = topic.take().map(|topic| RecallHandle {
                    topic,
                    broker: BROKER.into(),
                    due_ms: when.due_ms(id),
                    unique_key: self.unique_key.clone(),
                    partition: self.queue,
                    id,
                });
                recall_handle = handle.as_ref().map(RecallHandle::encode);
                0
            }
            Progress::Half(preparing, id, _) => {
                preparing.stored.as_mut().await?;
                *held_id.insert(*id)
            }
        };
        Ok(Sent {
            unique_key: self.unique_key,
            queue: self.queue,
            queue_offset,
            recall_handle,
            partition: self.partition,
            count: self.count,
            held_id,
        })
    }
}

impl Destination<'_> {
    fn choose_queue(&self) -> u32 {
        let any = || self.caller.host().random() % self.topic.partitions.len() as u64;
        u32::try_from(self.queue).unwrap_or_else(|_| any() as u32)
    }

    fn stamp(&self) -> Stamp<'static> {
        Stamp {
            now_ms: self.caller.host().wall_ms(),
            timer: None,
            record_bytes_max: self.caller.record_bytes_max(&self.topic),
        }
    }

    /// Gives the message an id if it has none, and returns its id.
    fn identify(&self, message: &mut Message<'_>) -> String {
        if let Some(given) = message.properties.get(property::UNIQUE_KEY) {
            return given.into();
        }
        let host = self.caller.host();
        let made = format!("{:016X}{:016X}", host.random(), host.random());
        message.properties.set(property::UNIQUE_KEY, &made);
        made
    }

    fn count_limit(&self, refusal: &Refusal) {
        if matches!(refusal.cause, Cause::TooLarge) {
            self.caller.note_limit(RECORD_KEY);
        }
    }

    async fn publish(
        self,
        queue: u32,
        records: Records<'_>,
        permit: &Rc<Permit>,
    ) -> Result<Publishing, Refusal> {
        let publish = Publish {
            topic: self.topic,
            partition: queue.into(),
            records,
            transactional_id: None,
            // A client cannot be told that an ack means less.
            acks: Acks::All,
            routing: Routing::Forward,
            permit,
        };
        Ok(self.caller.send(publish).await?)
    }
}

fn new_batch(bytes: Vec<u8>, count: u32) -> NewBatch {
    NewBatch::new(bytes, count, Producer::Anonymous)
}

/// Starts to store one message. Its properties say whether it is a timer or a half message.
pub async fn send(
    to: Destination<'_>,
    mut message: Message<'_>,
    compression: Option<Compression>,
) -> Result<Sending, Refusal> {
    let (caller, queue, stamp) = (to.caller, to.choose_queue(), to.stamp());
    let partition = to.topic.partition(queue.into())?.id;
    let delivery = Delivery::of(&message.properties, stamp.now_ms)?;
    let unique_key = to.identify(&mut message);
    let timer = match delivery {
        Delivery::Timer { when, .. } => Some(when.header()),
        _ => None,
    };
    let timer = timer.as_ref().map(|(name, time)| (*name, time.as_str()));

    let (mut plain, mut permit) = (None, to.permit.clone());
    if let Some(compression) = compression {
        let body = (message.body, compression);
        let inflated = Box::pin(inflate(caller, body, stamp.record_bytes_max, to.permit)).await?;
        (plain, permit) = (Some(inflated.0), inflated.1);
    }
    let body = plain.as_deref().unwrap_or(message.body);
    let (message, steps) = (Message { body, ..message }, &mut steps());
    let bytes = body.len() + message.properties.as_str().len() + ADDED_BYTES;
    let mut batch = match bytes {
        ..=STEP_BYTES => BatchBuilder::with_capacity(bytes),
        _ => BatchBuilder::warmed(bytes, steps).await,
    };
    (message.push_to(&mut batch, &Stamp { timer, ..stamp }))
        .inspect_err(|it| to.count_limit(it))?;
    drop(message);
    drop(plain);
    let bytes = batch.finish_in_steps(steps).await;

    let progress = match delivery {
        Delivery::Now => {
            let records = Records::Built(vec![new_batch(bytes, 1)]);
            Progress::Plain(to.publish(queue, records, &permit).await?)
        }
        Delivery::Timer { when, is_level } => {
            let topic = client_name(&to.topic.name).filter(|_| !is_level);
            let topic = topic.map(String::from);
            let records = Records::Sent {
                batch: Batch::parse_exact(&bytes).map_err(Refusal::bad_message)?,
                producer: Producer::Anonymous,
                follows_first: false,
                is_scheduled: true,
                rules: BatchRules::RocketMq,
            };
            let publishing = Box::pin(to.publish(queue, records, &permit)).await?;
            Progress::Timer(publishing, when, topic)
        }
        Delivery::Half {
            group,
            first_check_ms,
        } => {
            // Clients read it as a signed number.
            let id = caller.host().random() >> 1;
            let prepare = PrepareHalf {
                topic: to.topic,
                partition: queue.into(),
                batch: Batch::parse_exact(&bytes).map_err(Refusal::bad_message)?,
                rules: BatchRules::RocketMq,
                permit: &permit,
                id,
                group: group.clone(),
                first_check_ms,
                check_interval_ms: CHECK_INTERVAL_MS,
            };
            Progress::Half(Box::pin(caller.send(prepare)).await?, id, group)
        }
    };
    Ok(Sending {
        unique_key,
        queue,
        partition,
        count: 1,
        progress,
    })
}

/// Starts to store plain messages, all of them or none. `bytes` is the size that they came in.
pub async fn send_batch<'a>(
    to: Destination<'_>,
    messages: impl Iterator<Item = Result<Message<'a>, Refusal>>,
    bytes: usize,
) -> Result<Sending, Refusal> {
    let (queue, stamp, steps) = (to.choose_queue(), to.stamp(), &mut steps());
    let partition = to.topic.partition(queue.into())?.id;
    let (mut batches, mut count, mut unique_key) = (Vec::new(), 0, None);
    let mut open = BatchBuilder::with_capacity((2 * bytes).min(BATCH_BYTES_MAX));
    let memory = to.caller.reservation();
    for message in messages {
        let mut message = message?;
        count += 1;
        if count as usize > BATCH_MESSAGES_MAX {
            let remark = format!("a batch has at most {BATCH_MESSAGES_MAX} messages");
            return Err(Refusal::bad_message(remark));
        }
        let Delivery::Now = Delivery::of(&message.properties, stamp.now_ms)? else {
            let remark = "a batch cannot hold a delayed or a half message";
            return Err(Refusal::bad_message(remark));
        };
        let size = message.body.len() + message.properties.as_str().len();
        if open.count() > 0 && open.size() + size + ADDED_BYTES > BATCH_BYTES_MAX {
            let (count, full) = (open.count(), std::mem::take(&mut open));
            batches.push(new_batch(full.finish_in_steps(steps).await, count));
        }
        memory.grow(ADDED_BYTES).await;
        unique_key.get_or_insert(to.identify(&mut message));
        (message.push_to(&mut open, &stamp)).inspect_err(|it| to.count_limit(it))?;
        steps
            .count(size + 4 * message.properties.as_str().len())
            .await;
    }
    let unique_key = unique_key.ok_or_else(|| Refusal::bad_message("the batch is empty"))?;
    let last_count = open.count();
    batches.push(new_batch(open.finish_in_steps(steps).await, last_count));
    if memory.is_large() {
        memory.grow(bytes).await;
    }
    let permit = memory.take().map_or_else(|| to.permit.clone(), Rc::new);
    let publishing = to.publish(queue, Records::Built(batches), &permit).await?;
    Ok(Sending {
        unique_key,
        queue,
        partition,
        count,
        progress: Progress::Plain(publishing),
    })
}

/// Withdraws the timer that `handle` names, and gives its message's id.
pub async fn recall(caller: &Caller, topic: &str, handle: &str) -> Result<String, Refusal> {
    let illegal = |remark| Refusal::new(code::ILLEGAL_OPERATION, remark);
    let found = topics::find(caller, topic)?;
    let handle = RecallHandle::decode(handle).filter(|handle| handle.topic == topic);
    let handle =
        handle.ok_or_else(|| illegal("this is not the handle of a timer in that topic"))?;
    let recall = RecallTimer {
        topic: found,
        partition: handle.partition.into(),
        due_ms: handle.due_ms,
        id: handle.id,
    };
    match caller.send(recall).await? {
        true => Ok(handle.unique_key),
        false => Err(illegal("the message has been delivered")),
    }
}
