//! A connection to one shard. It sends the requests that a protocol's adapter would.

use std::future::ready;
use std::rc::Rc;
use std::sync::Arc;

use millrace_broker::Shard;
use millrace_broker::api::{
    Acks, BatchRules, Caller, CallerControl, ChangeTopic, ChangeTopicError, ChangeTopics,
    CommitOffsets, Committer, Describe, Fetch, FetchFrom, FetchOffsets, FetchOptions,
    FetchedOffset, Isolation, MemberError, Mode, NewOffset, NewOffsets, Page, PendingOffsets,
    PrepareError, PrepareHalf, ProducerGroup, Publish, PublishError, Read, Records, Routing,
    TopicHandle, Write, Written,
};
use millrace_model::Offset;
use millrace_model::batch::Batch;
use millrace_runtime::{Budget, Permit, Task};
use millrace_state::filter::Filter;
use millrace_state::offsets::Committed;
use millrace_state::producers::Producer;
use millrace_state::topics::TopicChange;
use millrace_state::{Error, Placement, Topic, kafka_groups};

/// A partition as requests name it. One that is kept outlives its topic.
#[derive(Clone)]
pub struct Target<M> {
    pub topic: TopicHandle<M>,
    pub partition: i64,
}

/// A batch as its producer made it.
#[derive(Clone)]
pub struct Message {
    pub bytes: Vec<u8>,
    pub producer: Producer<Box<str>>,
    /// Whether every record is a timer.
    pub is_scheduled: bool,
    /// Of a Kafka producer, which needs it only on a broker with users.
    pub transactional_id: Option<&'static str>,
}

impl Message {
    pub fn new(bytes: Vec<u8>, producer: Producer<Box<str>>) -> Self {
        Self {
            bytes,
            producer,
            is_scheduled: false,
            transactional_id: None,
        }
    }

    /// The broker takes such a batch only with [`Acks::All`].
    pub fn is_idempotent(&self) -> bool {
        matches!(
            self.producer,
            Producer::Named {
                idempotent: true,
                ..
            }
        )
    }
}

/// A half message as its producer made it.
#[derive(Clone)]
pub struct Half {
    pub id: u64,
    pub group: &'static str,
    pub first_check_ms: u32,
    pub check_interval_ms: u32,
    pub bytes: Vec<u8>,
}

/// A read of committed records that does not wait.
pub fn fetch_options(bytes_max: usize) -> FetchOptions {
    FetchOptions {
        group: None,
        bytes_max,
        bytes_min: 1,
        deadline: None,
        past_end_fails: false,
        isolation: Isolation::Committed,
        filter: Filter::parse(None, None).unwrap(),
    }
}

/// A Kafka client that is no member of its group.
pub fn non_member() -> kafka_groups::Caller {
    kafka_groups::Caller {
        generation: -1,
        ..Default::default()
    }
}

pub fn new_offset(partition: i64, offset: u64) -> NewOffset<'static> {
    NewOffset {
        partition,
        offset: Some(Offset(offset)),
        leader_epoch: -1,
        metadata: "",
    }
}

/// The simulator's clients break none of a topic's rules.
pub fn publish_error(error: PublishError) -> Error {
    match error {
        PublishError::Other(error) => error,
        error => violation!("a valid batch was refused: {error}"),
    }
}

pub struct Client {
    pub caller: Caller,
    pub control: CallerControl,
    /// Stands for the memory of the connection's requests.
    pub permit: Rc<Permit>,
    shard: Rc<Shard>,
    routing: Routing,
}

impl Client {
    pub fn connect(shard: Rc<Shard>, routing: Routing) -> Self {
        let (caller, control) = shard.api().connect(None, routing);
        let permit = Rc::new(Budget::new(1).charge(0));
        Self {
            caller,
            control,
            permit,
            shard,
            routing,
        }
    }

    /// The models know a partition by its id, so this looks up its topic's name and its number.
    pub fn target<M: Mode>(&self, place: Placement) -> Result<Target<M>, Error> {
        let catalog = self.shard.catalog();
        let found = catalog.topics().find_map(|topic| {
            let number = topic.partitions.iter().position(|it| *it == place)?;
            Some((topic.name.as_str(), number as i64))
        });
        let (name, partition) = found.ok_or(Error::NotReady)?;
        let topic = self.caller.topic(name)?;
        Ok(Target { topic, partition })
    }

    /// Gives the topic as it is after the change, or as it was before a deletion.
    pub async fn change_topic(&self, name: &str, change: TopicChange) -> Result<Arc<Topic>, Error> {
        match self.caller.send(ChangeTopic::new(name, change)).await {
            Ok(changed) => Ok(Arc::new(Topic::clone(&changed.topic))),
            Err(ChangeTopicError::Other(error)) => Err(error),
            Err(error) => violation!("an unconditional change was refused: {error}"),
        }
    }

    /// Makes one change to each of many topics, in one request.
    pub async fn change_topics(
        &self,
        names: &[String],
        change: TopicChange,
    ) -> Result<Vec<Result<(), Error>>, Error> {
        let changes = names
            .iter()
            .map(|name| (name.as_str(), change.clone()))
            .collect();
        let results = self
            .caller
            .send(ChangeTopics {
                changes,
                is_dry_run: false,
            })
            .await?;
        Ok(results.into_iter().map(|it| it.map(drop)).collect())
    }

    /// Returns once the batch has its place in this client's order of writes.
    pub async fn start_publish(
        &self,
        target: Target<Write>,
        message: Message,
        acks: Acks,
    ) -> Task<Result<Written, Error>> {
        let rules = match message.producer {
            Producer::Transactional { .. } => BatchRules::Kafka,
            _ => BatchRules::Wire,
        };
        let publish = Publish {
            transactional_id: message.transactional_id,
            topic: target.topic,
            partition: target.partition,
            records: Records::Sent {
                batch: Batch::parse(&message.bytes).unwrap(),
                producer: message.producer,
                follows_first: false,
                is_scheduled: message.is_scheduled,
                rules,
            },
            acks,
            routing: self.routing,
            permit: &self.permit,
        };
        match self.caller.send(publish).await {
            Ok(publishing) => Box::pin(publishing),
            Err(error) => Box::pin(ready(Err(publish_error(error)))),
        }
    }

    /// Gives the offset of the batch's last record, once it is replicated.
    pub async fn publish(&self, place: Placement, message: Message) -> Result<u64, Error> {
        let written = self
            .start_publish(self.target(place)?, message, Acks::All)
            .await;
        Ok(written.await?.last_offset.0)
    }

    pub async fn prepare(&self, place: Placement, half: Half) -> Result<(), Error> {
        let Target { topic, partition } = self.target(place)?;
        let prepare = PrepareHalf {
            rules: BatchRules::Wire,
            topic,
            partition,
            batch: Batch::parse(&half.bytes).unwrap(),
            permit: &self.permit,
            id: half.id,
            group: ProducerGroup::new(half.group).unwrap(),
            first_check_ms: half.first_check_ms,
            check_interval_ms: half.check_interval_ms,
        };
        match self.caller.send(prepare).await {
            Ok(preparing) => preparing.stored.await,
            Err(PrepareError::Publish(error)) => Err(publish_error(error)),
            Err(error) => violation!("a valid half message was refused: {error}"),
        }
    }

    /// Gives a result for each partition and offset, in their order.
    pub async fn fetch_many(
        &self,
        positions: &[(Target<Read>, u64)],
        options: FetchOptions,
    ) -> Result<Vec<Result<Page, Error>>, Error> {
        let bytes_max = options.bytes_max;
        let mut fetch = Fetch::new(&self.caller, options);
        for (target, offset) in positions {
            let from = FetchFrom {
                partition: target.partition,
                offset: Offset(*offset),
                bytes_max,
                records_max: None,
            };
            fetch.add(&target.topic, from)?;
        }
        Ok(self.caller.send(&fetch).await?.pages)
    }

    pub async fn fetch(
        &self,
        place: Placement,
        offset: u64,
        options: FetchOptions,
    ) -> Result<Page, Error> {
        let positions = [(self.target(place)?, offset)];
        self.fetch_many(&positions, options).await?.remove(0)
    }

    /// One offset, to commit or to add to a transaction.
    pub fn offsets(&self, place: Placement, offset: u64) -> Result<NewOffsets, Error> {
        let (target, mut offsets) = (self.target(place)?, NewOffsets::default());
        offsets.add(&target.topic, new_offset(target.partition, offset))?;
        Ok(offsets)
    }

    /// Commits as a [`non_member`].
    pub async fn commit(&self, group: &str, offsets: NewOffsets) -> Result<(), Error> {
        let committer = Committer::Kafka(non_member());
        let committed = self.caller.send(CommitOffsets {
            group,
            committer,
            offsets,
        });
        committed.await.map_err(|error| match error {
            MemberError::Other(error) => error,
            error => violation!("a group with no members refused a commit: {error}"),
        })
    }

    /// The group's commit in one partition, or all its commits.
    pub async fn committed(
        &self,
        group: &str,
        place: Option<Placement>,
    ) -> Result<Vec<Committed>, Error> {
        let target = place
            .map(|place| self.target::<Describe>(place))
            .transpose()?;
        let fetch = FetchOffsets {
            group,
            partitions: target.as_ref().map(|it| vec![(&it.topic, it.partition)]),
            pending: PendingOffsets::Ignore,
        };
        let fetched = self.caller.send(fetch).await?;
        if fetched.may_be_incomplete {
            return Err(Error::NotReady);
        }
        let offsets = fetched
            .offsets
            .into_values()
            .flatten()
            .map(|(_, offset)| offset);
        let committed = offsets.map(|offset| match offset {
            FetchedOffset::Committed(committed) => committed,
            FetchedOffset::Unstable => violation!("a pending offset was reported unasked"),
        });
        Ok(committed.collect())
    }
}
