//! The POPs that wait on a shard. Those of one group share a room, and a room keeps one watch on
//! each of the group's lanes, so idle waiters cost the lanes nothing however many they are.
//!
//! A hint wakes the longest waiting, as many as it has messages for. The lane is watched again once
//! they have all had their answer from it. A watch reports what is ready now, not what has changed,
//! so no order of events loses a wake-up.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_lite::future::{or, pending};
use millrace_runtime::{Budget, Permit, Signal};
use millrace_state::queues::{QueueGroup, QueueGroupId};
use millrace_state::{Error, LaneId};

use super::routes::QueueRoute;
use super::watch::CLUSTER_WATCH_MAX;
use super::{Watch, is_passing};
use crate::routing::{Router, Routing};

pub const RETRY_PAUSE: Duration = Duration::from_millis(20);
/// A hint counts messages that a filter may yet skip, so it never wakes everyone.
const WOKEN_MAX: usize = 256;

#[derive(Default)]
pub struct Rooms {
    by_group: BTreeMap<QueueGroupId, Room>,
    pub waiters: usize,
}

struct Room {
    /// As those who wait last saw it.
    group: Arc<QueueGroup>,
    /// With those that are woken and may come back.
    waiters: usize,
    /// By arrival.
    asleep: BTreeMap<u64, Rc<Bed>>,
    watched: BTreeSet<LaneId>,
}

struct Bed {
    count: u32,
    hint: Cell<Option<Hint>>,
    woken: Signal,
}

/// Names a lane that has something. Drop it once that has answered.
pub struct Hint {
    pub lane: LaneId,
    _pending: Permit,
}

/// A place in a room. Dropping it leaves.
pub struct Waiter {
    shard: Rc<Router>,
    group: QueueGroupId,
    arrival: u64,
    bed: Rc<Bed>,
}

impl Waiter {
    /// Resolves with a hint, or with none when the group has changed since `route`.
    pub async fn wait(&self, route: &QueueRoute) -> Option<Hint> {
        let current = self.shard.queue_route(self.group).ok();
        let current = current.filter(|current| Arc::ptr_eq(&current.group, &route.group))?;
        self.shard.with_room(self.group, |room| {
            room.asleep.insert(self.arrival, self.bed.clone());
            room.watch(&self.shard, &current);
        });
        self.bed.woken.take().await;
        self.bed.hint.take()
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        self.shard.queues.rooms.borrow_mut().waiters -= 1;
        self.shard.with_room(self.group, |room| {
            room.waiters -= 1;
            room.asleep.remove(&self.arrival);
        });
    }
}

impl Room {
    fn watch(&mut self, shard: &Rc<Router>, route: &QueueRoute) {
        for lane in route.lanes().filter(|lane| self.watched.insert(*lane)) {
            let watching = shard.clone().watch_lane(self.group.id, lane);
            shard.host.spawn(Box::pin(watching));
        }
    }

    fn wake(&mut self, lane: LaneId, mut ready: u64, woken: &Rc<Budget>) {
        while ready > 0
            && woken.used() < WOKEN_MAX
            && let Some((_, bed)) = self.asleep.pop_first()
        {
            ready = ready.saturating_sub(bed.count.into());
            let _pending = woken.charge(1);
            bed.hint.set(Some(Hint { lane, _pending }));
            bed.woken.raise();
        }
    }
}

impl Router {
    pub fn enter_room(
        self: &Rc<Self>,
        group: &Arc<QueueGroup>,
        count: u32,
    ) -> Result<Waiter, Error> {
        let rooms = &mut *self.queues.rooms.borrow_mut();
        let inside = rooms.by_group.get(&group.id).map_or(0, |room| room.waiters);
        for (limit, waiters, maximum) in [
            ("max_waiters", inside, group.settings.waiters_max),
            (
                "broker.max_queue_waiters",
                rooms.waiters,
                self.options.queue_waiters_max,
            ),
        ] {
            if waiters >= maximum as usize {
                self.context.limits.note(limit);
                let (limit, maximum) = (limit.into(), maximum.into());
                return Err(Error::LimitExceeded { limit, maximum });
            }
        }
        let room = rooms.by_group.entry(group.id).or_insert_with(|| Room {
            group: group.clone(),
            waiters: 0,
            asleep: BTreeMap::new(),
            watched: BTreeSet::new(),
        });
        room.waiters += 1;
        rooms.waiters += 1;
        Ok(Waiter {
            shard: self.clone(),
            group: group.id,
            arrival: self.ticket().number,
            bed: Rc::new(Bed {
                count,
                hint: Cell::new(None),
                woken: Signal::default(),
            }),
        })
    }

    /// Watches the lanes that groups have gained, and wakes the waiters of those that have changed.
    pub fn review_rooms(self: &Rc<Self>) {
        for (&id, room) in &mut self.queues.rooms.borrow_mut().by_group {
            match self.queue_route(id) {
                Ok(route) if Arc::ptr_eq(&route.group, &room.group) => room.watch(self, &route),
                changed => {
                    room.group = changed.map_or(room.group.clone(), |route| route.group.clone());
                    let asleep = std::mem::take(&mut room.asleep);
                    asleep.values().for_each(|bed| bed.woken.raise());
                }
            }
        }
    }

    /// The room goes once it has neither waiters nor watches.
    fn with_room<T>(&self, id: QueueGroupId, act: impl FnOnce(&mut Room) -> T) -> Option<T> {
        let rooms = &mut self.queues.rooms.borrow_mut().by_group;
        let room = rooms.get_mut(&id)?;
        let result = act(room);
        if room.waiters == 0 && room.watched.is_empty() {
            rooms.remove(&id);
        }
        Some(result)
    }

    async fn watch_lane(self: Rc<Self>, group: QueueGroupId, lane: LaneId) {
        let goes_on = |room: &mut Room| !room.asleep.is_empty() || !room.watched.remove(&lane);
        while self.with_room(group, goes_on) == Some(true) {
            let ready = match self
                .unless_lost(self.send_once(lane, Watch(group), Routing::Forward))
                .await
            {
                None => continue,
                Some(Ok(ready)) => ready,
                Some(Err(error)) if is_passing(&error) => {
                    self.host.sleep(RETRY_PAUSE).await;
                    continue;
                }
                // They get the error from the lane itself.
                Some(Err(_)) => u64::MAX,
            };
            let woken = Budget::new(0);
            self.with_room(group, |room| room.wake(lane, ready, &woken));
            self.unless_lost(woken.reserve(1)).await;
        }
    }

    /// Gives up on `work` once a message that it needs has probably been lost between nodes, so
    /// that a room does not sleep until the request times out.
    async fn unless_lost<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let overdue = async {
            match self.context.is_clustered() {
                true => self.host.sleep(CLUSTER_WATCH_MAX * 3 / 2).await,
                false => pending().await,
            }
            None
        };
        or(async { Some(work.await) }, overdue).await
    }
}
