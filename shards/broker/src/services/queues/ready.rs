//! Which of a lane's queues are worth a look, for each group, so that an idle one costs nothing.
//! Only the leader keeps this, and it starts each term knowing nothing.
//!
//! - A queue is *active* until somebody finds that it has nothing ready, and puts it to rest.
//! - A resting queue becomes active with a new batch in its partition, with any entry that changes
//!   it, and when its next retry is due. Each of these wakes the group's watches.
//! - So every queue that has a message ready is active. The reverse does not hold.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::rc::Rc;
use std::time::Duration;

use millrace_model::queue::QueueCounts;
use millrace_model::{PartitionId, QueueGroupId};
use millrace_runtime::{Counter, pace};
use millrace_state::entry::Change;
use millrace_state::queues::{QueueId, ReadyEstimate};
use millrace_state::transactions::ParticipantStep;
use rustc_hash::FxHashMap;

use super::lane_queues::deliverable;
use super::routes::{QueueRoute, QueueRoutes, Source};
use super::runs::Runs;
use crate::lane::{Feature, Lane, LaneListener};

/// The queues that one step wakes for their retries, or checks against the catalog.
const STEP_QUEUES: usize = 512;
/// Beyond this many resting queues, only those that a worker has asked about are added. Each of
/// those has a larger row in the lane's state.
const UNASKED_MAX: usize = 131_072;

/// The counts of a queue that has no unsettled message.
#[derive(Clone, Copy, Default)]
struct Totals {
    acked: u64,
    dead: u64,
    skipped: u64,
    expired: u64,
}

impl Totals {
    fn combine(&mut self, other: Self, with: fn(u64, u64) -> u64) {
        self.acked = with(self.acked, other.acked);
        self.dead = with(self.dead, other.dead);
        self.skipped = with(self.skipped, other.skipped);
        self.expired = with(self.expired, other.expired);
    }
}

/// Why a queue has nothing ready.
#[derive(Clone, Copy)]
enum Rest {
    Drained(Totals),
    /// It has unsettled messages. None is ready before this time unless the queue changes.
    Until(i64),
    /// It stays active, and is listed only so that its next batch wakes the watches. It awaits its
    /// first POP or its partition, or room to hold messages back, which any queue may free.
    Pending,
}

struct Resting {
    /// Among the group's sources on this lane.
    position: u32,
    rest: Rest,
}

/// One group's queues on the lane, by their positions in `route`.
struct Group {
    route: Rc<QueueRoute>,
    active: Runs,
    /// Those that rest until a time.
    waiting: BTreeSet<(i64, u32)>,
    /// Summed over those that are drained.
    drained: Totals,
    /// Where the next POP starts, so that no partition is always served first.
    turn: u32,
    /// When a POP last looked, or else when this entry was made.
    asked_at: Duration,
}

impl Group {
    fn activate(&mut self, Resting { position, rest }: &Resting) {
        self.active.insert(*position);
        match *rest {
            Rest::Drained(totals) => self.drained.combine(totals, u64::wrapping_sub),
            Rest::Until(due_ms) => _ = self.waiting.remove(&(due_ms, *position)),
            Rest::Pending => {}
        }
    }

    fn put_to_rest(&mut self, Resting { position, rest }: &Resting) {
        match *rest {
            Rest::Drained(totals) => self.drained.combine(totals, u64::wrapping_add),
            Rest::Until(due_ms) => _ = self.waiting.insert((due_ms, *position)),
            Rest::Pending => return,
        }
        self.active.remove(*position);
    }
}

#[derive(Default)]
struct Index {
    groups: FxHashMap<QueueGroupId, (Epoch, Group)>,
    /// In the order of their partitions.
    resting: BTreeMap<QueueId, (Epoch, Resting)>,
    last_epoch: Epoch,
}

/// Tells apart the lives of a group's entry, which is made anew when the group's topics change. What
/// rested in an earlier one means nothing, and waits for [`ReadyQueues::prune`].
type Epoch = u64;

impl Index {
    fn group(&mut self, id: QueueGroupId, epoch: Epoch) -> Option<&mut Group> {
        let (current, group) = self.groups.get_mut(&id)?;
        (*current == epoch).then_some(group)
    }

    fn activate(&mut self, queue: QueueId) {
        if let Some((epoch, resting)) = self.resting.remove(&queue)
            && let Some(group) = self.group(queue.group, epoch)
        {
            group.activate(&resting);
        }
    }

    fn first_resting_in(&self, partition: PartitionId) -> Option<QueueId> {
        let group = QueueGroupId(0);
        let (queue, _) = self.resting.range(QueueId { partition, group }..).next()?;
        (queue.partition == partition).then_some(*queue)
    }
}

pub struct ReadyQueues {
    pub(super) lane: Rc<Lane>,
    index: RefCell<Index>,
    /// The queues that walks have stopped at.
    pub(super) visits: Counter,
    /// The catalog version at which the queues of deleted groups were last looked for, unless there
    /// may be new ones since.
    pub(super) swept_version: Cell<Option<u64>>,
}

/// One pass over a group's active queues. It ends early if the group's topics or the term change.
pub struct Walk<'a> {
    ready: &'a ReadyQueues,
    route: &'a QueueRoute,
    epoch: Epoch,
    start: u32,
    next: u32,
    has_wrapped: bool,
}

impl Feature for ReadyQueues {
    fn lane(&self) -> &Lane {
        &self.lane
    }
}

impl ReadyQueues {
    pub fn new(lane: Rc<Lane>) -> Self {
        Self {
            lane,
            index: RefCell::default(),
            visits: Counter::default(),
            swept_version: Cell::new(None),
        }
    }

    /// `route` must be the group's current one.
    pub fn walk<'a>(&'a self, route: &'a Rc<QueueRoute>) -> Walk<'a> {
        let (lane, id, index) = (&*self.lane, route.group.id, &mut *self.index.borrow_mut());
        if !index
            .groups
            .get(&id)
            .is_some_and(|(_, group)| group.route.has_same_sources(route))
        {
            let count = route.source_count(lane.id) as u32;
            let group = Group {
                route: route.clone(),
                active: Runs::below(count),
                waiting: BTreeSet::new(),
                drained: Totals::default(),
                turn: lane.host.random() as u32 % count.max(1),
                asked_at: lane.host.now(),
            };
            index.last_epoch += 1;
            index.groups.insert(id, (index.last_epoch, group));
        }
        for _ in 0..STEP_QUEUES {
            match index.groups[&id].1.waiting.first() {
                Some(&(due_ms, position)) if due_ms <= lane.clock.stamp_ms() => {
                    index.activate(route.source(lane.id, position).queue);
                    lane.polls.wake_queue_watches(id);
                }
                _ => break,
            }
        }
        let (epoch, group) = &index.groups[&id];
        Walk {
            ready: self,
            route,
            epoch: *epoch,
            start: group.turn,
            next: group.turn,
            has_wrapped: false,
        }
    }

    /// Whether a queue that no worker has asked about may be put to rest.
    pub fn has_room(&self) -> bool {
        self.index.borrow().resting.len() < UNASKED_MAX
    }

    /// Forgets the groups that are gone or have other topics now, and their queues.
    pub async fn prune(&self, routes: &QueueRoutes) {
        let mut ids = Vec::from_iter(self.index.borrow().groups.keys().copied());
        ids.sort_unstable();
        for id in ids {
            pace().await;
            let (route, groups) = (routes.get(id), &mut self.index.borrow_mut().groups);
            match (route, groups.get_mut(&id)) {
                (Ok(route), Some((_, group))) if group.route.has_same_sources(&route) => {
                    group.route = route
                }
                _ => drop(groups.remove(&id)),
            }
        }
        let mut from = Some(QueueId::default());
        while let Some(first) = from {
            pace().await;
            let Index {
                groups, resting, ..
            } = &mut *self.index.borrow_mut();
            from = resting
                .range(first..)
                .nth(STEP_QUEUES)
                .map(|(queue, _)| *queue);
            let step = (
                Bound::Included(first),
                from.map_or(Bound::Unbounded, Bound::Excluded),
            );
            let is_outdated = |queue: &QueueId, (epoch, _): &mut (Epoch, Resting)| {
                groups
                    .get(&queue.group)
                    .is_none_or(|(current, _)| current != epoch)
            };
            resting.extract_if(step, is_outdated).for_each(drop);
        }
    }

    fn note_change(&self, queue: QueueId) {
        let index = &mut *self.index.borrow_mut();
        if !index.groups.contains_key(&queue.group) {
            // A POP that began before its group was deleted may be making the queue again.
            self.swept_version.set(None);
        }
        index.activate(queue);
        self.lane.polls.wake_queue_watches(queue.group);
    }

    fn note_partition(&self, partition: PartitionId) {
        let index = &mut *self.index.borrow_mut();
        while let Some(queue) = index.first_resting_in(partition) {
            index.activate(queue);
            self.lane.polls.wake_queue_watches(queue.group);
        }
    }
}

impl LaneListener for ReadyQueues {
    fn term_changed(&self) {
        let index = &mut *self.index.borrow_mut();
        index.groups.clear();
        index.resting.clear();
        self.swept_version.set(None);
    }

    fn proposing(&self, change: &Change<'_>) {
        match change {
            Change::Records(records) => {
                if let Some(dead_letters) = records.dead_letters {
                    self.note_change(dead_letters.queue);
                }
            }
            Change::Queue(change) => self.note_change(change.queue()),
            Change::ResetQueue { queue, .. } => self.note_change(*queue),
            // Its acks free keys, and its abort lets leases end.
            Change::Participant {
                producer,
                step: ParticipantStep::Close { .. },
            } => {
                let proposed = self.lane.proposed_state();
                let queues = proposed.queues().acked_in_transaction(*producer);
                queues.for_each(|queue| self.note_change(queue));
            }
            // It may delete the message that holds a key back, and so free room for any queue.
            Change::Trim(trims) => {
                trims
                    .iter()
                    .for_each(|trim| self.note_partition(trim.partition));
                self.lane.polls.wake_all_queue_watches();
            }
            _ => {}
        }
    }

    fn batch_applied(&self, partition: PartitionId) {
        self.note_partition(partition);
    }
}

impl<'a> Iterator for Walk<'a> {
    type Item = Source<'a>;

    fn next(&mut self) -> Option<Source<'a>> {
        let mut index = self.ready.index.borrow_mut();
        let active = &index.group(self.route.group.id, self.epoch)?.active;
        let mut found = active.first_from(self.next);
        if found.is_none() && !self.has_wrapped {
            (found, self.has_wrapped) = (active.first_from(0), true);
        }
        let position = found.filter(|position| !self.has_wrapped || *position < self.start)?;
        self.next = position + 1;
        self.ready.visits.add(1);
        Some(self.route.source(self.ready.lane.id, position))
    }
}

impl Walk<'_> {
    fn with_group<T>(&self, act: impl FnOnce(&mut Group) -> T) -> Option<T> {
        let mut index = self.ready.index.borrow_mut();
        index.group(self.route.group.id, self.epoch).map(act)
    }

    /// Whether it has ended early.
    pub fn is_outdated(&self) -> bool {
        self.with_group(|_| ()).is_none()
    }

    /// Notes that it is for a POP.
    pub fn note_asked(&self, now: Duration) {
        self.with_group(|group| group.asked_at = now);
    }

    /// How long it is since the last walk for a POP, as far as this leader knows.
    pub fn idle_time(&self, now: Duration) -> Duration {
        (self.with_group(|group| now.saturating_sub(group.asked_at))).unwrap_or_default()
    }

    /// Has the group's next walk start after `source`.
    pub fn pass_turn(&self, source: &Source<'_>) {
        self.with_group(|group| group.turn = source.position + 1);
    }

    /// When the first retry of a resting queue is due.
    pub fn next_due_ms(&self) -> Option<i64> {
        let (due_ms, _) = self.with_group(|group| group.waiting.first().copied())??;
        (due_ms < i64::MAX).then_some(due_ms)
    }

    /// The counts of the drained queues, and the positions of all the others.
    pub fn split_drained(&self) -> Option<(QueueCounts, impl Iterator<Item = u32> + use<>)> {
        self.with_group(|group| {
            let Totals {
                acked,
                dead,
                skipped,
                expired,
            } = group.drained;
            let counts = QueueCounts {
                acked,
                dead,
                skipped,
                expired,
                ..QueueCounts::default()
            };
            let waiting = Vec::from_iter(group.waiting.iter().map(|(_, position)| *position));
            (counts, group.active.clone().into_numbers().chain(waiting))
        })
    }

    /// Says what a queue has ready, and puts it to rest if that is nothing.
    pub fn examine(&self, source: &Source<'_>) -> ReadyEstimate {
        let (estimate, rest) = examine(&self.ready.lane, source);
        let index = &mut *self.ready.index.borrow_mut();
        if estimate.ready == 0 && index.group(source.queue.group, self.epoch).is_some() {
            // Another walk may have put it to rest since this one reached it.
            index.activate(source.queue);
            let resting = Resting {
                position: source.position,
                rest,
            };
            let group = index.group(source.queue.group, self.epoch);
            group.expect("it was just there").put_to_rest(&resting);
            index.resting.insert(source.queue, (self.epoch, resting));
        }
        estimate
    }
}

/// What a queue has ready, and how it would rest if that is nothing.
fn examine(lane: &Lane, source: &Source<'_>) -> (ReadyEstimate, Rest) {
    let nothing = ReadyEstimate {
        ready: 0,
        due_ms: None,
    };
    if !source.is_read_on(lane) {
        return (nothing, Rest::Drained(Totals::default()));
    }
    let Some(offsets) = deliverable(lane, source.queue.partition) else {
        return (nothing, Rest::Pending);
    };
    let (state, queue, now_ms) = (lane.proposed_state(), source.queue, lane.clock.stamp_ms());
    let estimate = state
        .queues()
        .estimate_ready(queue, offsets.clone(), now_ms);
    if estimate.ready > 0 || !state.queues().contains(queue) {
        return (estimate, Rest::Pending);
    }
    let mut counts = state.queues().counts(queue, offsets, now_ms);
    let QueueCounts {
        ready: unread,
        acked,
        dead,
        skipped,
        expired,
        ..
    } = counts.next().unwrap_or_default();
    let rest = match counts.next() {
        _ if unread > 0 => Rest::Pending,
        Some(_) => Rest::Until(estimate.due_ms.unwrap_or(i64::MAX)),
        None => Rest::Drained(Totals {
            acked,
            dead,
            skipped,
            expired,
        }),
    };
    (estimate, rest)
}
