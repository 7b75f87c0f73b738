//! Writing records. Every protocol's writes pass [`validate`], and all but half messages are a [`Publish`].

use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use millrace_model::acl::{AclOperation, EVERY, ResourceType};
use millrace_model::batch::{self, Batch, BatchError};
use millrace_replication::Answer;
use millrace_replication::inflate::steps;
use millrace_runtime::{Permit, Task};
use millrace_state::access::AccessError;
use millrace_state::producers::Producer;
use millrace_state::settings::Durability;
use millrace_state::streams::StreamError;
use millrace_state::transactions::{Participant, Transactor, has_owner};
use millrace_state::{Error, LaneId, Topic};

use super::access::{Access, Names, Need};
use super::caller::Caller;
use super::handles::{TopicHandle, Write};
use super::request::Request;
use super::scope::Scope;
use super::stages::{Arrival, Timeline};
use super::transactions::CheckTransaction;
use crate::lane::{Append, Holding, LaneTimes, NewBatch, Written};
use crate::routing::{Router, Routing};
use crate::services::events::check_published;
use crate::services::records::BatchRules;
use crate::services::timers::find_timers;
use crate::services::transactions::kafka_epoch;

/// When a write is answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Acks {
    /// Once its lane has taken it.
    None,
    /// At the topic's `durability`.
    Leader,
    /// Once it is replicated.
    All,
}

/// The records of one write.
pub enum Records<'a> {
    /// A batch as its client built it, not yet checked.
    Sent {
        batch: Batch<'a>,
        producer: Producer<Box<str>>,
        /// Whether the producer's first batch for the partition is not yet known to be stored.
        follows_first: bool,
        /// Whether every record is a timer. Otherwise those are whose headers say so, on a topic
        /// with `delayed_delivery`.
        is_scheduled: bool,
        rules: BatchRules,
    },
    /// Uncompressed batches that the adapter built, of records within [`Caller::record_bytes_max`].
    Built(Vec<NewBatch>),
}

/// Appends records to one partition: all of them, in order, or none.
///
/// It is answered as soon as the records have their place in the caller's order of writes, with a
/// [`Publishing`] for the rest. A producer that is [`Producer::NamedTransactional`] first adds the
/// partition to its transaction, so its records get their place only once that is polled.
pub struct Publish<'a> {
    pub topic: TopicHandle<Write>,
    pub partition: i64,
    pub records: Records<'a>,
    /// Of a [`Producer::Transactional`], whose batches do not name it.
    pub transactional_id: Option<&'a str>,
    pub acks: Acks,
    /// In place of the connection's.
    pub routing: Routing,
    /// The request's memory, which is held until the records are stored.
    pub permit: &'a Rc<Permit>,
}

/// Why records were refused before they reached their lane. Nothing was stored.
#[derive(Debug, thiserror::Error)]
pub enum PublishError {
    /// Mend the batch. It is malformed, too large, or against its topic's rules.
    #[error(transparent)]
    Batch(#[from] BatchError),
    /// Send the records with a producer id and sequence numbers.
    #[error("this topic takes only idempotent producers")]
    NeedsIdempotence,
    /// Send the records again with [`Acks::All`].
    #[error("an idempotent publish needs acks=all")]
    NeedsAcksAll,
    #[error(transparent)]
    Other(#[from] Error),
}

impl Caller {
    /// The most that one record's key, value and headers may have in `topic`.
    pub fn record_bytes_max(&self, topic: &TopicHandle<Write>) -> usize {
        self.0
            .router
            .options
            .wire_sizes(&topic.settings)
            .record_bytes_max
    }
}

/// Batches that their topic takes.
pub(super) struct Validated {
    pub batches: Vec<NewBatch>,
    /// The time that the broker gave the records, if it did.
    pub append_ms: Option<i64>,
    /// The request's, unless the batch has outgrown that.
    pub permit: Rc<Permit>,
}

/// Holds records to their topic's rules, and gives them its codec and its time.
pub(super) async fn validate(
    scope: &Scope,
    topic: &TopicHandle<Write>,
    records: Records<'_>,
    permit: &Rc<Permit>,
) -> Result<Validated, PublishError> {
    let (services, settings) = (scope.services(), &topic.settings);
    let (mut batches, permit) = match records {
        Records::Built(batches) => {
            services.validator.check_built(&batches, topic).await?;
            (batches, permit.clone())
        }
        Records::Sent {
            batch,
            producer,
            follows_first,
            is_scheduled,
            rules,
        } => {
            let accepted = services
                .validator
                .accept_batch(&batch, topic, rules, permit)
                .await?;
            let mut batch = NewBatch {
                producer,
                follows_first,
                ..accepted.batch
            };
            let holding = match is_scheduled {
                true => Some(Holding::All),
                false => settings.delayed_delivery.then_some(Holding::Marked),
            };
            if let Some(holding) = holding {
                Box::pin(find_timers(
                    &scope.router.context,
                    &mut batch,
                    topic,
                    holding,
                ))
                .await?;
            }
            (vec![batch], accepted.permit)
        }
    };
    if settings.event_sourcing {
        Box::pin(check_published(
            &scope.router.context.inflater,
            topic,
            &batches,
        ))
        .await?;
    }
    let (mut append_ms, mut steps) = (None, steps());
    for batch in &mut batches {
        steps.count(batch.bytes.len()).await;
        append_ms = services.validator.stamp(batch, topic);
    }
    Ok(Validated {
        batches,
        append_ms,
        permit,
    })
}

/// A transaction's records need the right to its id, and must come from the user who began it.
fn authorize_producer(
    scope: &Scope,
    producer: &Producer<Box<str>>,
    transactional_id: Option<&str>,
) -> Result<(), Error> {
    let admitted = |id| {
        let names = Names::transactional_id(id);
        scope.admit(CheckTransaction::ACCESS, names).map(|()| id)
    };
    let (producer, id) = match producer {
        Producer::NamedTransactional { name, id, .. } => (*id, admitted(name)?),
        Producer::Transactional { id, .. } => {
            (*id, admitted(transactional_id.unwrap_or_default())?)
        }
        // With a higher epoch, it would fence the transactional producer that has this id.
        Producer::Numbered { id, .. } if has_owner(*id) => (*id, ""),
        _ => return Ok(()),
    };
    scope.authorize_producer_id(producer, id)
}

/// Applies what the kind of producer needs, and says how durable the write must be.
fn check_producer(
    topic: &Topic,
    batch: &mut NewBatch,
    acks: Acks,
) -> Result<Durability, PublishError> {
    // An event's version already makes a retry safe.
    let is_required = topic.settings.idempotent && batch.event.is_none();
    match &mut batch.producer {
        Producer::Anonymous if is_required => return Err(PublishError::NeedsIdempotence),
        Producer::Named {
            name, idempotent, ..
        } => {
            if is_required && name.is_empty() {
                return Err(PublishError::NeedsIdempotence);
            }
            *idempotent |= is_required;
            if *idempotent && acks != Acks::All {
                return Err(PublishError::NeedsAcksAll);
            }
        }
        Producer::NamedTransactional { id, epoch, .. } => {
            batch::set_transactional(&mut batch.bytes, id.0, kafka_epoch(*epoch))
        }
        Producer::Marker { .. } => unreachable!("no adapter makes a marker"),
        _ => {}
    }
    if batch.producer.transaction().is_some() {
        // A commit must not outlive any of its records.
        return Ok(Durability::Replicated);
    }
    Ok(match acks {
        Acks::None => Durability::Accepted,
        Acks::Leader => topic.settings.durability,
        Acks::All => Durability::Replicated,
    })
}

impl Request for Publish<'_> {
    const ACCESS: Access = Access::needs(&[Need::some_topic(AclOperation::Write)]);
    type Reply = Publishing;
    type Error = PublishError;

    async fn run(self, scope: &Rc<Scope>) -> Result<Publishing, PublishError> {
        let Self {
            topic,
            partition,
            routing,
            ..
        } = self;
        let place = topic.partition(partition)?;
        let Validated {
            mut batches,
            append_ms,
            permit,
        } = validate(scope, &topic, self.records, self.permit).await?;
        assert!(
            !batches.is_empty(),
            "an adapter refuses a write that has no records"
        );
        let mut durability = Durability::Replicated;
        for batch in &mut batches {
            authorize_producer(scope, &batch.producer, self.transactional_id)?;
            durability = check_producer(&topic, batch, self.acks)?;
        }
        let has_grown = !Rc::ptr_eq(&permit, self.permit);
        let times = scope
            .timer
            .sampler
            .latest()
            .map(|arrived| (arrived, scope.router.host.now()));
        let joining = match &batches[0].producer {
            Producer::NamedTransactional {
                name, id, epoch, ..
            } => Some(Transactor {
                id: Arc::from(&**name),
                producer: *id,
                epoch: *epoch,
            }),
            _ => None,
        };
        let append = Append {
            is_event_sourced: topic.settings.event_sourcing,
            copies_min: copies_min(&scope.router, &topic),
            caller: scope.principal(),
            queued_at: times.map(|(_, admitted)| admitted),
            partition: place.id,
            batches,
            durability,
        };
        let progress = match joining {
            None => Progress::Appending(
                hand_over(scope, &topic, place.lane, append, routing)
                    .await?
                    .holding(&permit),
            ),
            Some(who) => {
                // The memory for grown batches is shared, and must not wait for the caller's earlier replies.
                let (scope, topic, permit) = (scope.clone(), topic.clone(), self.permit.clone());
                Progress::Joining(Box::pin(async move {
                    scope
                        .services()
                        .transactions
                        .join_transaction(&who, Participant::partition(&topic, partition)?)
                        .await?;
                    hand_over(&scope, &topic, place.lane, append, routing)
                        .await?
                        .holding(&permit)
                        .await
                }))
            }
        };
        Ok(Publishing {
            append_ms,
            has_grown,
            progress,
            scope: scope.clone(),
            topic,
            lane: place.lane,
            times,
        })
    }
}

/// Compresses the append for the disk, charges it to its quotas, and queues it for its lane.
async fn hand_over(
    scope: &Scope,
    topic: &Topic,
    lane: LaneId,
    mut append: Append,
    routing: Routing,
) -> Result<Answer<Written>, Error> {
    let mut steps = steps();
    for batch in &mut append.batches {
        steps.count(batch.bytes.len()).await;
        scope.services().validator.pack(batch, topic).await;
    }
    scope.charge_write(topic, append.bytes(), append.durability)?;
    scope.touch(lane);
    Ok(scope.router.append(lane, append, routing))
}

/// The copies that a replicated write to `topic` waits for, if that is more than a majority.
pub fn copies_min(router: &Router, topic: &Topic) -> u16 {
    match topic.settings.min_in_sync_replicas {
        1 => 1,
        _ => router.catalog().copies_min(topic),
    }
}

enum Progress {
    Joining(Task<Result<Written, Error>>),
    Appending(Answer<Written>),
}

/// A write that is under way. Dropping it does not stop one that has its place.
pub struct Publishing {
    /// The time that the broker gave the records, if it did.
    pub append_ms: Option<i64>,
    /// Whether the batch outgrew the request's memory. If it is stored only once it is polled, nothing
    /// counts the difference, so its connection must start no other request meanwhile.
    pub has_grown: bool,
    progress: Progress,
    scope: Rc<Scope>,
    topic: TopicHandle<Write>,
    lane: LaneId,
    /// When it arrived and was admitted, if it is timed.
    times: Option<(Arrival, Duration)>,
}

impl Publishing {
    fn explain(&self, mut error: Error) -> Error {
        let (scope, resource) = (&self.scope, ResourceType::TransactionalId);
        match &mut error {
            Error::Stream(StreamError::Reserved { transactional_id })
                if !scope.may_on(resource, transactional_id, AclOperation::Describe) =>
            {
                *transactional_id = EVERY.into();
            }
            Error::Access(AccessError::OthersTransaction) => {
                scope.note_denial(resource, AclOperation::Write, None);
            }
            _ => {}
        }
        self.topic.explain(scope, error)
    }
}

impl Future for Publishing {
    type Output = Result<Written, Error>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let written = ready!(match &mut self.progress {
            Progress::Joining(task) => task.as_mut().poll(cx),
            Progress::Appending(answer) => Pin::new(answer).poll(cx),
        });
        let written = written.map_err(|error| self.explain(error))?;
        if let Some((arrived, admitted)) = self.times {
            // All the time that it took on another node counts as replication.
            let elsewhere = || LaneTimes {
                queued_at: admitted,
                issued: admitted,
                durable: admitted,
                settled: self.scope.router.host.now(),
            };
            let on_lane = written.times.unwrap_or_else(elsewhere);
            if self.scope.timer.note_write(Timeline {
                lane: self.lane,
                arrived,
                admitted,
                on_lane,
            }) {
                self.scope.note_sent();
            }
        }
        Poll::Ready(Ok(written))
    }
}
