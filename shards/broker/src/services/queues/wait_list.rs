//! The POPs that wait on a shard. Those of one group share a wait list, which keeps one watch on
//! each of the group's lanes, so idle waiters cost the lanes nothing however many they are.
//!
//! A watch's answer wakes the longest waiting, as many as it has messages for. The lane is watched
//! again once it has answered them all. A watch reports what is ready now, not what has changed,
//! so no order of events loses a wake-up.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_lite::future::{or, pending, yield_now};
use millrace_model::QueueGroupId;
use millrace_runtime::{Signal, pace};
use millrace_state::queues::QueueGroup;
use millrace_state::reserve::{Addition, Room};
use millrace_state::{Error, LaneId};

use super::routes::{QueueRoute, QueueRoutes};
use super::watch::{CLUSTER_WATCH_MAX, Watch};
use crate::lane::FairShare;
use crate::routing::{Router, Routing};

/// Before asking a lane again after a transient error.
pub const RETRY_PAUSE: Duration = Duration::from_millis(20);
/// The most that are woken at once. A watch also counts messages that a filter may yet skip.
const WOKEN_MAX: usize = 64;

/// Whether the cause ends by itself, with an election or once the catalog has spread.
pub fn is_transient(error: &Error) -> bool {
    matches!(
        error,
        Error::NotLeader { .. } | Error::NotReady | Error::Timeout { .. }
    )
}

/// One shard's wait lists.
pub struct WaitLists {
    router: Rc<Router>,
    routes: Rc<QueueRoutes>,
    by_group: RefCell<BTreeMap<QueueGroupId, WaitList>>,
    waiters: Cell<usize>,
    shares: FairShare<QueueGroupId>,
}

struct WaitList {
    /// As the waiters last saw it.
    group: Arc<QueueGroup>,
    /// Includes those that are awake and may sleep again.
    waiters: usize,
    /// By order of arrival.
    asleep: BTreeMap<u64, Rc<Wakeup>>,
    watched: BTreeSet<LaneId>,
}

/// How a wait list wakes one waiter.
struct Wakeup {
    /// How many messages the waiter wants.
    count: u32,
    hint: Cell<Option<Hint>>,
    woken: Signal,
}

/// Names a lane that has messages. Drop it once that lane has answered.
pub struct Hint {
    pub lane: LaneId,
    outstanding: Rc<OutstandingHints>,
}

/// The hints from one answer to a watch that have yet to be dropped.
#[derive(Default)]
struct OutstandingHints {
    count: Cell<usize>,
    none_left: Signal,
}

impl Hint {
    fn new(lane: LaneId, outstanding: &Rc<OutstandingHints>) -> Self {
        outstanding.count.update(|count| count + 1);
        Self {
            lane,
            outstanding: outstanding.clone(),
        }
    }
}

impl Drop for Hint {
    fn drop(&mut self) {
        self.outstanding.count.update(|count| count - 1);
        if self.outstanding.count.get() == 0 {
            self.outstanding.none_left.raise();
        }
    }
}

/// One POP's place in a wait list. Dropping it leaves the list.
pub struct Waiter {
    lists: Rc<WaitLists>,
    group: QueueGroupId,
    arrival: u64,
    wakeup: Rc<Wakeup>,
}

impl Waiter {
    /// Resolves with a hint, or with none when the group has changed since `route`.
    pub async fn wait(&self, route: &QueueRoute) -> Option<Hint> {
        let current = self.lists.routes.get(self.group).ok();
        let current = current.filter(|current| Arc::ptr_eq(&current.group, &route.group))?;
        self.lists.update(self.group, |list| {
            list.asleep.insert(self.arrival, self.wakeup.clone());
            self.lists.start_watches(list, &current);
        });
        self.wakeup.woken.take().await;
        self.wakeup.hint.take()
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        self.lists.waiters.update(|waiters| waiters - 1);
        self.lists.update(self.group, |list| {
            list.waiters -= 1;
            list.asleep.remove(&self.arrival);
        });
    }
}

impl WaitList {
    /// Wakes enough waiters to take `ready` messages from `lane`.
    fn wake(&mut self, lane: LaneId, mut ready: u64, outstanding: &Rc<OutstandingHints>) {
        while ready > 0
            && outstanding.count.get() < WOKEN_MAX
            && let Some((_, wakeup)) = self.asleep.pop_first()
        {
            ready = ready.saturating_sub(wakeup.count.into());
            wakeup.hint.set(Some(Hint::new(lane, outstanding)));
            wakeup.woken.raise();
        }
    }
}

impl WaitLists {
    pub fn new(router: Rc<Router>, routes: Rc<QueueRoutes>) -> Rc<Self> {
        Rc::new(Self {
            router,
            routes,
            by_group: RefCell::default(),
            waiters: Cell::new(0),
            shares: FairShare::new("waiting POPs"),
        })
    }

    pub fn waiters(&self) -> usize {
        self.waiters.get()
    }

    /// Adds a POP that wants `count` messages, unless too many wait already.
    pub fn join(
        self: &Rc<Self>,
        group: &Arc<QueueGroup>,
        count: u32,
        user: Option<&str>,
    ) -> Result<Waiter, Error> {
        let (mut by_group, limits) = (self.by_group.borrow_mut(), &self.router.context.limits);
        let in_group = by_group.get(&group.id).map_or(0, |list| list.waiters);
        limits.check("max_waiters", in_group, group.settings.waiters_max as usize)?;
        let shard_max = self.router.options.queue_waiters_max as usize;
        limits.check("broker.max_queue_waiters", self.waiters(), shard_max)?;
        let addition = Addition {
            key: group.id,
            units: 1,
            room: Room::of(self.waiters(), shard_max),
        };
        let left = |id: &QueueGroupId| by_group.get(id).map_or(0, |list| list.waiters);
        (self
            .shares
            .admit_growth(&self.router.context, user, addition, left))
        .inspect_err(|error| limits.note_error(error))?;
        let list = by_group.entry(group.id).or_insert_with(|| WaitList {
            group: group.clone(),
            waiters: 0,
            asleep: BTreeMap::new(),
            watched: BTreeSet::new(),
        });
        list.waiters += 1;
        self.waiters.update(|waiters| waiters + 1);
        Ok(Waiter {
            lists: self.clone(),
            group: group.id,
            arrival: self.router.ticket().number,
            wakeup: Rc::new(Wakeup {
                count,
                hint: Cell::new(None),
                woken: Signal::default(),
            }),
        })
    }

    /// Watches the lanes that groups have gained, and wakes the waiters of groups that have changed.
    pub async fn follow_catalog(self: &Rc<Self>) {
        let (groups, mut woken) = (Vec::from_iter(self.by_group.borrow().keys().copied()), 0);
        for id in groups {
            let asleep = self.update(id, |list| match self.routes.get(id) {
                Ok(route) if Arc::ptr_eq(&route.group, &list.group) => {
                    self.start_watches(list, &route);
                    BTreeMap::new()
                }
                changed => {
                    list.group = changed.map_or(list.group.clone(), |route| route.group.clone());
                    std::mem::take(&mut list.asleep)
                }
            });
            for wakeup in asleep.into_iter().flat_map(BTreeMap::into_values) {
                wakeup.woken.raise();
                woken += 1;
                if woken % WOKEN_MAX == 0 {
                    yield_now().await;
                }
            }
            pace().await;
        }
    }

    /// Changes a group's list, and removes it once it has neither waiters nor watches.
    fn update<T>(&self, id: QueueGroupId, change: impl FnOnce(&mut WaitList) -> T) -> Option<T> {
        let mut by_group = self.by_group.borrow_mut();
        let list = by_group.get_mut(&id)?;
        let result = change(list);
        assert!(list.asleep.len() <= list.waiters, "only a waiter sleeps");
        if list.waiters == 0 && list.watched.is_empty() {
            by_group.remove(&id);
        }
        Some(result)
    }

    fn start_watches(self: &Rc<Self>, list: &mut WaitList, route: &QueueRoute) {
        for lane in route.lanes().filter(|lane| list.watched.insert(*lane)) {
            let watching = self.clone().watch_lane(list.group.id, lane);
            self.router.host.spawn(Box::pin(watching));
        }
    }

    /// Runs for as long as any of the group's waiters is asleep.
    async fn watch_lane(self: Rc<Self>, group: QueueGroupId, lane: LaneId) {
        while self.update(group, |list| !list.asleep.is_empty()) == Some(true) {
            let answer = self.router.send_once(lane, Watch(group), Routing::Forward);
            let ready = match self.unless_lost(answer).await {
                None => continue,
                Some(Ok(ready)) => ready,
                Some(Err(error)) if is_transient(&error) => {
                    self.router.host.sleep(RETRY_PAUSE).await;
                    continue;
                }
                // The waiters then ask the lane, and get the error from it.
                Some(Err(_)) => u64::MAX,
            };
            let outstanding = Rc::<OutstandingHints>::default();
            self.update(group, |list| list.wake(lane, ready, &outstanding));
            if outstanding.count.get() > 0 {
                self.unless_lost(outstanding.none_left.wait()).await;
            }
        }
        self.update(group, |list| list.watched.remove(&lane));
    }

    /// Gives up on `work` once a message that it needs has probably been lost between nodes, so
    /// that the waiters do not sleep until the request times out.
    async fn unless_lost<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let overdue = async {
            match self.router.context.is_clustered() {
                true => self.router.host.sleep(CLUSTER_WATCH_MAX * 3 / 2).await,
                false => pending().await,
            }
            None
        };
        or(async { Some(work.await) }, overdue).await
    }
}
