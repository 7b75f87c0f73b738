//! Moves messages whose last attempt has ended to their group's dead-letter topic, with no worker
//! present. One entry appends the dead letters and takes them out of their queue.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use futures_lite::future::or;
use millrace_model::Offset;
use millrace_model::batch::{BatchBuilder, Record};
use millrace_model::queue::dead_letter;
use millrace_model::steps::Steps;
use millrace_replication::inflate::steps;
use millrace_runtime::{Class, Signal, pace};
use millrace_state::entry::Records;
use millrace_state::producers::Producer;
use millrace_state::queues::{DeadLettering, Exhausted, GroupChange, QueueChange, QueueId};
use millrace_state::{Error, LaneId, PartitionId};

use super::batch_cache::BatchCache;
use super::lane_queues::{SLICE_PAUSE, propose_change};
use super::routes::{QueueRoute, QueueRoutes};
use crate::lane::{Feature, Lane};
use crate::routing::Router;
use crate::services::catalog::ChangeQueueGroup;
use crate::services::records::Reader;

/// The longest pause between passes. A pass finds the leases of an earlier leader, and retries what
/// failed.
const PASS_IDLE: Duration = Duration::from_millis(250);
/// While there is no queue group. A new catalog ends it.
const PASS_UNUSED: Duration = Duration::from_secs(24 * 3600);
const BUSY_PAUSE: Duration = Duration::from_millis(1);
const RESTORE_PAUSE: Duration = Duration::from_secs(5);
/// A lane gets this many in a pass, so that it cannot keep the shard's other lanes waiting.
const STEPS_PER_PASS: usize = 256;
const BATCH_BYTES: usize = 64 << 10;

/// One for each shard.
pub struct DeadLetterMover {
    router: Rc<Router>,
    routes: Rc<QueueRoutes>,
    cache: Rc<BatchCache>,
    /// When the next pass starts.
    due: Cell<Duration>,
    due_moved: Signal,
    is_restoring_topic: Cell<bool>,
}

/// Where some messages of one partition come from, as their dead letters will say.
struct Origin<'a> {
    route: &'a QueueRoute,
    number: u32,
    /// They are dead letters already, and keep the origin in their headers.
    is_redriven: bool,
}

impl DeadLetterMover {
    pub fn start(router: &Rc<Router>, routes: Rc<QueueRoutes>, cache: Rc<BatchCache>) -> Rc<Self> {
        let mover = Rc::new(Self {
            router: router.clone(),
            routes,
            cache,
            due: Cell::default(),
            due_moved: Signal::default(),
            is_restoring_topic: Cell::new(false),
        });
        router
            .host
            .spawn_in(Class::Background, Box::pin(mover.clone().run()));
        mover
    }

    /// Notes that a last attempt ends at this time of `lane`.
    pub fn wake_at(&self, lane: &Lane, at_ms: i64) {
        let left_ms = at_ms.saturating_sub(lane.clock.stamp_ms()).max(0);
        self.wake_by((lane.host.now()).saturating_add(Duration::from_millis(left_ms as u64)));
    }

    pub fn wake_by(&self, due: Duration) {
        if due < self.due.get() {
            self.due.set(due);
            self.due_moved.raise();
        }
    }

    async fn run(self: Rc<Self>) {
        loop {
            self.due.set(Duration::MAX);
            self.cache
                .expire(&self.router.options, self.router.host.now());
            for reader in self.router.features::<Reader>() {
                if let Some(next_ms) = self.move_due(&reader).await {
                    self.wake_at(reader.lane(), next_ms);
                }
            }
            let idle = match self.router.catalog().queue_groups().iter().next() {
                Some(_) => PASS_IDLE,
                None => PASS_UNUSED,
            };
            self.wake_by(self.router.host.now() + idle);
            while self.sleep_until_due().await {}
        }
    }

    /// Says whether the sleep was cut short by an earlier time to wake.
    async fn sleep_until_due(&self) -> bool {
        let host = &self.router.host;
        self.due_moved.lower();
        let rest = self.due.get().saturating_sub(host.now());
        let slept = async {
            host.sleep(rest.max(SLICE_PAUSE)).await;
            false
        };
        let moved = async {
            self.due_moved.take().await;
            true
        };
        or(slept, moved).await
    }

    /// Moves what is due on the reader's lane, and returns when more will be.
    async fn move_due(self: &Rc<Self>, reader: &Rc<Reader>) -> Option<i64> {
        let lane = reader.lane();
        let (mut from_ms, mut stuck) = (i64::MIN, BTreeSet::<QueueId>::new());
        let mut steps = 0;
        loop {
            lane.check_writable().ok()?;
            let is_free = |exhausted: &Exhausted| !stuck.contains(&exhausted.queue);
            let exhausted = lane
                .proposed_state()
                .queues()
                .exhausted(from_ms)
                .find(is_free)?;
            if exhausted.until_ms > lane.clock.stamp_ms() || steps == STEPS_PER_PASS {
                return Some(exhausted.until_ms);
            }
            from_ms = exhausted.until_ms;
            if lane.replica.has_backpressure() {
                lane.host.sleep(BUSY_PAUSE).await;
            } else if let Err(error) = self.move_or_load(reader, &exhausted).await {
                tracing::debug!(lane = lane.id.0, %error, "dead letters must wait");
                stuck.insert(exhausted.queue);
                continue;
            }
            steps += 1;
            pace().await;
        }
    }

    /// Moves the first of `exhausted`, or else reads them for the next call.
    async fn move_or_load(
        self: &Rc<Self>,
        reader: &Rc<Reader>,
        exhausted: &Exhausted,
    ) -> Result<(), Error> {
        let lane = reader.lane();
        let (partition, first) = (exhausted.queue.partition, exhausted.offsets.start);
        let (route, catalog) = (
            self.routes.get(exhausted.queue.group)?,
            self.router.catalog(),
        );
        let topic = lane.proposed_state().partitions().get(partition)?.topic;
        let places = catalog
            .topic_by_id(topic)
            .map_or(&[][..], |it| &it.partitions);
        let number = places.iter().position(|place| place.id == partition);
        let origin = Origin {
            route: &route,
            number: number.ok_or(Error::PartitionRetired)? as u32,
            is_redriven: topic != route.topic.id,
        };
        let Some(dead_letter_partition) =
            catalog.dead_letter_partition(&route.group, origin.number, lane.id)
        else {
            self.restore_topic(&route);
            return Err(Error::NotReady);
        };
        if self
            .move_cached(lane, exhausted, &origin, dead_letter_partition.id)
            .await?
        {
            return Ok(());
        }
        let count = (exhausted.offsets.end - first) as u32;
        self.cache.load(reader, partition, first, count).await
    }

    /// Says whether the first of `exhausted` was in the cache.
    async fn move_cached(
        &self,
        lane: &Lane,
        exhausted: &Exhausted,
        origin: &Origin<'_>,
        dead_letter_partition: PartitionId,
    ) -> Result<bool, Error> {
        let (queue, first, end) = (
            exhausted.queue,
            exhausted.offsets.start,
            exhausted.offsets.end,
        );
        let cached = self
            .cache
            .of(lane, queue.partition)
            .find(first)
            .map(|(batch, next)| (batch.cloned(), next));
        let Some((batch, next)) = cached else {
            return Ok(false);
        };
        let mut records = batch
            .iter()
            .flat_map(|batch| batch.records_from(first.0))
            .peekable();
        let found = records.peek().map_or(next, |record| Offset(record.offset));
        if found > first {
            propose_change(
                lane,
                QueueChange::drop_compacted(queue, first..found.min(end)),
            );
            return Ok(true);
        }
        let (mut letters, term, steps) = (BatchBuilder::new(), lane.replica.term(), &mut steps());
        for (offset, record) in Offset::each(first..end).zip(records) {
            if record.offset != offset.0 || letters.size() >= BATCH_BYTES {
                break;
            }
            origin
                .write(&mut letters, &record, exhausted.attempts, steps)
                .await;
        }
        let (count, body) = (letters.count(), letters.finish_in_steps(steps).await);
        // Meanwhile they may have been acknowledged, or their queue reset.
        lane.check_writable()?;
        let is_same = |now: Exhausted| now == *exhausted;
        let is_unchanged = lane
            .proposed_state()
            .queues()
            .exhausted(exhausted.until_ms)
            .take_while(|now| now.until_ms == exhausted.until_ms)
            .any(is_same);
        if lane.replica.term() != term || !is_unchanged {
            return Ok(true);
        }
        let base_offset = lane
            .proposed_state()
            .partitions()
            .get(dead_letter_partition)?
            .extent
            .end;
        let records = Records {
            partition: dead_letter_partition,
            base_offset,
            count,
            unpacked_bytes: None,
            producer: Producer::Anonymous,
            held: None,
            event: None,
            dead_letters: Some(DeadLettering {
                queue,
                first,
                count,
            }),
        };
        lane.propose_records(records, body);
        Ok(true)
    }

    /// Makes the dead-letter topic again after it was deleted, or grows it after its source grew.
    fn restore_topic(self: &Rc<Self>, route: &QueueRoute) {
        if self.is_restoring_topic.replace(true) {
            return;
        }
        let (own, topic, group) = (
            self.clone(),
            route.topic.name.clone(),
            route.group.name.clone(),
        );
        self.router.host.spawn(Box::pin(async move {
            let call = ChangeQueueGroup {
                topic: topic.clone(),
                group: group.clone(),
                change: GroupChange::RestoreDeadLetterTopic,
            };
            if let Err(error) = own.router.ask(LaneId::CATALOG, call).await {
                tracing::warn!(?group, topic, ?error, "dead letters have nowhere to go");
                own.router.host.sleep(RESTORE_PAUSE).await;
            }
            own.is_restoring_topic.set(false);
        }));
    }
}

impl Origin<'_> {
    async fn write(
        &self,
        letters: &mut BatchBuilder,
        record: &Record<'_>,
        attempts: u32,
        steps: &mut Steps,
    ) {
        let numbers = [attempts.into(), self.number.into(), record.offset];
        let [attempts, partition, offset] = numbers.map(|number: u64| number.to_string());
        let added = [
            (dead_letter::ATTEMPTS, &attempts),
            (dead_letter::TOPIC, &self.route.topic.name),
            (dead_letter::PARTITION, &partition),
            (dead_letter::OFFSET, &offset),
            (dead_letter::GROUP, &self.route.group.name),
        ];
        let added = added.map(|(name, value)| (name.as_bytes(), Some(value.as_bytes())));
        let added = &added[..if self.is_redriven { 1 } else { added.len() }];
        letters.push_amended(record, added, steps).await;
    }
}
