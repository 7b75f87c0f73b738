//! Moves messages whose last attempt has ended to their group's dead-letter topic, with no worker
//! present. One entry appends the dead letters and takes them out of their queue.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use futures_lite::future::or;
use millrace_model::batch::{BatchBuilder, Record};
use millrace_model::queue::dead_letter;
use millrace_runtime::Signal;
use millrace_state::entry::Records;
use millrace_state::producers::Producer;
use millrace_state::queues::{
    BatchSource as _, DeadLettering, Exhausted, GroupChange, QueueChange, QueueId,
};
use millrace_state::{Error, PartitionId};

use super::SLICE_PAUSE;
use super::routes::QueueRoute;
use crate::lane::Lane;
use crate::routing::Router;

/// How soon it notices the leases of an earlier leader, and tries again what failed.
const PASS_IDLE: Duration = Duration::from_millis(250);
const BUSY_PAUSE: Duration = Duration::from_millis(1);
const MEND_PAUSE: Duration = Duration::from_secs(5);
const STEPS_PER_SLICE: usize = 16;
/// A lane gets this many in a pass, so that it cannot keep the shard's other lanes waiting.
const STEPS_PER_PASS: usize = 256;
const BATCH_BYTES: usize = 64 << 10;

#[derive(Default)]
pub struct Reaper {
    due: Cell<Duration>,
    moved: Signal,
    is_mending: Cell<bool>,
}

impl Reaper {
    /// Notes that a last attempt ends at this time of `lane`.
    pub fn expect(&self, lane: &Lane, at_ms: i64) {
        let left_ms = at_ms.saturating_sub(lane.clock.stamp_ms()).max(0);
        self.wake_by((lane.host.now()).saturating_add(Duration::from_millis(left_ms as u64)));
    }

    pub fn wake_by(&self, due: Duration) {
        if due < self.due.get() {
            self.due.set(due);
            self.moved.raise();
        }
    }
}

/// Where some messages of one partition come from, as their dead letters will say.
struct Origin<'a> {
    route: &'a QueueRoute,
    number: u32,
    /// They are dead letters already, and have said so once.
    is_redriven: bool,
}

impl Router {
    pub async fn reap(self: Rc<Self>) {
        let reaper = &self.queues.reaper;
        loop {
            reaper.due.set(Duration::MAX);
            for lane in self.lanes() {
                let next_ms = self.reap_lane(&lane).await;
                next_ms
                    .into_iter()
                    .for_each(|at_ms| reaper.expect(&lane, at_ms));
            }
            let idle = match self.catalog().queue_groups().iter().next() {
                Some(_) => PASS_IDLE,
                None => Duration::from_millis(i32::MAX as u64),
            };
            reaper.wake_by(self.host.now() + idle);
            while self.sleep_until_reaping().await {}
        }
    }

    /// Says whether the sleep was cut short by an earlier time to wake.
    async fn sleep_until_reaping(&self) -> bool {
        let reaper = &self.queues.reaper;
        reaper.moved.lower();
        let rest = reaper.due.get().saturating_sub(self.host.now());
        let slept = async {
            self.host.sleep(rest.max(SLICE_PAUSE)).await;
            false
        };
        let moved = async {
            reaper.moved.take().await;
            true
        };
        or(slept, moved).await
    }

    /// Buries what is due on `lane`, and returns when more will be.
    async fn reap_lane(self: &Rc<Self>, lane: &Rc<Lane>) -> Option<i64> {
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
            if lane.replica.is_busy() {
                self.host.sleep(BUSY_PAUSE).await;
            } else if let Err(error) = self.dead_letter(lane, &exhausted).await {
                tracing::debug!(lane = lane.id.0, %error, "dead letters must wait");
                stuck.insert(exhausted.queue);
                continue;
            }
            steps += 1;
            if steps % STEPS_PER_SLICE == 0 {
                self.host.sleep(SLICE_PAUSE).await;
            }
        }
    }

    /// Moves the first of `exhausted`, or else reads them for the next call.
    async fn dead_letter(
        self: &Rc<Self>,
        lane: &Rc<Lane>,
        exhausted: &Exhausted,
    ) -> Result<(), Error> {
        let (partition, first) = (exhausted.queue.partition, exhausted.offsets.start);
        let (route, catalog) = (self.queue_route(exhausted.queue.group)?, self.catalog());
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
            self.mend_dead_letter_topic(&route);
            return Err(Error::NotReady);
        };
        if self.move_shelved(lane, exhausted, &origin, dead_letter_partition.id)? {
            lane.polls.wake_queue_watches(exhausted.queue.group);
            return Ok(());
        }
        let count = (exhausted.offsets.end - first) as u32;
        self.shelve(lane, (partition, first), count).await
    }

    /// Says whether the first of `exhausted` was on the shelf.
    fn move_shelved(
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
        let base_offset = lane
            .proposed_state()
            .partitions()
            .get(dead_letter_partition)?
            .extent
            .end;
        let shelf = self.queues.shelves.of(lane, queue.partition);
        let Some((records, next)) = shelf.at(first) else {
            return Ok(false);
        };
        let mut records = records.peekable();
        let found = records.peek().map_or(next, |record| record.offset);
        if found > first {
            lane.change_queue(QueueChange::lose(queue, first..found.min(end)));
            return Ok(true);
        }
        let mut letters = BatchBuilder::new();
        for (offset, record) in (first..end).zip(records) {
            if record.offset != offset || letters.size() >= BATCH_BYTES {
                break;
            }
            origin.write(&mut letters, &record, exhausted.attempts);
        }
        let (count, body) = (letters.count(), letters.finish());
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

    /// Someone has deleted the dead-letter topic, or has grown the group's topic.
    fn mend_dead_letter_topic(self: &Rc<Self>, route: &Rc<QueueRoute>) {
        if self.queues.reaper.is_mending.replace(true) {
            return;
        }
        let (shard, route) = (self.clone(), route.clone());
        self.host.spawn(Box::pin(async move {
            let (topic, group) = (&route.topic.name, &route.group.name);
            let mended =
                shard.change_queue_group(topic, group, GroupChange::RestoreDeadLetterTopic);
            if let Err(error) = mended.await {
                tracing::warn!(?group, topic, ?error, "dead letters have nowhere to go");
                shard.host.sleep(MEND_PAUSE).await;
            }
            shard.queues.reaper.is_mending.set(false);
        }));
    }
}

impl Origin<'_> {
    fn write(&self, letters: &mut BatchBuilder, record: &Record<'_>, attempts: u32) {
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
        let kept = record.headers.clone();
        let kept = kept.filter(|(name, _)| added.iter().all(|(new, _)| new != name));
        let headers = kept.chain(added.iter().copied());
        letters.push_with(record.timestamp, record.key, record.value, headers);
    }
}
