//! What one shard knows of the groups that pull from it.
//!
//! - A group has one report under way at a time, so its commits keep their order, and all that come
//!   meanwhile share the next. The commit that a pull carries waits for the periodic one.
//! - No pull waits for a report. It learns of a reset from the last one, or while it waits.
//! - When the table, or a user's share of it, is full, a commit goes to its coordinator alone, and pulls are not tracked.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::future::pending;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_lite::future::or;
use millrace_model::Offset;
use millrace_replication::Responder;
use millrace_runtime::{Broadcast, Signal, pace};
use millrace_state::reserve::{Addition, Room};
use millrace_state::{Error, PartitionId, Topic};

use crate::lane::FairShare;
use crate::routing::Router;
use crate::services::groups::{PullNews, PullPosition, PullPositions, ReportPulls};

const REPORT_PERIOD: Duration = Duration::from_secs(1);
/// A consumer that is too busy to pull still commits every five seconds.
const IDLE_MAX: Duration = Duration::from_secs(6);
/// After it is told of a reset, a consumer may take a rebalance to pull again.
const RESET_IDLE_MAX: Duration = Duration::from_secs(60);
const GROUPS_MAX: usize = 4096;
const ROWS_MAX: usize = 32_768;

/// A group's place in one partition, and who is asking.
pub struct GroupPartition<'a> {
    pub group: &'a str,
    pub topic: &'a Topic,
    pub partition: i64,
    pub user: Option<Arc<str>>,
}

impl GroupPartition<'_> {
    fn no_news(&self) -> Result<PullNews, Error> {
        Ok(PullNews {
            partition: self.topic.partition(self.partition)?.id,
            topic: self.topic.id,
            number: self.partition as u32,
            taken_reset: None,
            commit: None,
        })
    }
}

struct Row {
    /// For the next report.
    news: PullNews,
    reset: Option<Offset>,
    pulls: usize,
    used_at: Duration,
    /// Each waits for the next report. Their connections bound them.
    waiters: Vec<Waiter>,
}

struct Waiter {
    has_committed: bool,
    responder: Responder<Option<Offset>>,
}

struct Tracked {
    name: Arc<str>,
    /// Whom its commits count against: the last to have used it.
    user: RefCell<Option<Arc<str>>>,
    rows: RefCell<BTreeMap<PartitionId, Row>>,
    /// The rows that must not wait for the periodic report.
    urgent: RefCell<Vec<PartitionId>>,
    has_urgent: Signal,
    reset_found: Broadcast,
}

impl Tracked {
    fn hurry(&self, partition: PartitionId) {
        self.urgent.borrow_mut().push(partition);
        self.has_urgent.raise();
    }

    fn edit<T>(&self, partition: PartitionId, edit: impl FnOnce(&mut Row) -> T) -> T {
        let mut rows = self.rows.borrow_mut();
        edit(
            rows.get_mut(&partition)
                .expect("a row stays while it is in use"),
        )
    }
}

/// One for each shard.
pub struct PullTracker {
    router: Rc<Router>,
    groups: RefCell<BTreeMap<Arc<str>, Rc<Tracked>>>,
    row_count: Cell<usize>,
    group_share: FairShare<Arc<str>>,
    row_share: FairShare<(Arc<str>, PartitionId)>,
}

impl PullTracker {
    pub fn new(router: &Rc<Router>) -> Rc<Self> {
        Rc::new(Self {
            router: router.clone(),
            groups: RefCell::default(),
            row_count: Cell::new(0),
            group_share: FairShare::new("groups that pull"),
            row_share: FairShare::new("partitions that groups pull"),
        })
    }

    /// Notes a pull from `offset`, and the commit that it carries.
    pub fn begin_pull(
        self: &Rc<Self>,
        place: &GroupPartition<'_>,
        offset: Offset,
        commit: Option<Offset>,
    ) -> Result<Pulling, Error> {
        let news = place.no_news()?;
        let pulling = Pulling {
            router: self.router.clone(),
            partition: news.partition,
            group: self.track(place, news),
            offset,
        };
        if let Some(group) = &pulling.group {
            pulling.pending_reset(group);
            group.edit(pulling.partition, |row| {
                row.pulls += 1;
                row.news.commit = commit.or(row.news.commit);
            });
        }
        Ok(pulling)
    }

    /// Stores `commit` and any earlier one from this shard, and gives the group's commit after that.
    pub async fn settle(
        self: &Rc<Self>,
        place: GroupPartition<'_>,
        commit: Option<Offset>,
    ) -> Result<Option<Offset>, Error> {
        let (news, has_committed) = (place.no_news()?, commit.is_some());
        let Some(group) = self.track(&place, news.clone()) else {
            let news = vec![PullNews { commit, ..news }];
            let reply = self.send(place.group.into(), place.user, news).await;
            return outcome(&reply, 0, has_committed);
        };
        let (responder, answer) = Responder::local();
        group.edit(news.partition, |row| {
            row.news.commit = commit.or(row.news.commit);
            row.waiters.push(Waiter {
                has_committed,
                responder,
            });
        });
        group.hurry(news.partition);
        answer.await
    }

    /// The group, with a row for this partition, unless there is no room.
    fn track(self: &Rc<Self>, place: &GroupPartition<'_>, news: PullNews) -> Option<Rc<Tracked>> {
        let known = self.groups.borrow().get(place.group).cloned();
        let has_row = |group: &Rc<Tracked>| group.rows.borrow().contains_key(&news.partition);
        if !known.as_ref().is_some_and(has_row) && !self.admit(place, news.partition) {
            return None;
        }
        let group = known.unwrap_or_else(|| self.add(place.group));
        let (mut rows, now) = (group.rows.borrow_mut(), self.router.host.now());
        match rows.get_mut(&news.partition) {
            Some(row) => row.used_at = now,
            None => {
                self.row_count.update(|count| count + 1);
                let row = Row {
                    news,
                    reset: None,
                    pulls: 0,
                    used_at: now,
                    waiters: Vec::new(),
                };
                rows.insert(row.news.partition, row);
            }
        }
        drop(rows);
        group.user.replace(place.user.clone());
        Some(group)
    }

    /// Whether there is room for a new row, and for its group, within its user's share.
    fn admit(&self, place: &GroupPartition<'_>, partition: PartitionId) -> bool {
        let (context, user) = (&self.router.context, place.user.as_deref());
        let (groups, name) = (self.groups.borrow(), Arc::<str>::from(place.group));
        let group = Addition {
            units: usize::from(!groups.contains_key(&name)),
            key: name.clone(),
            room: Room::of(groups.len(), GROUPS_MAX),
        };
        let row = Addition {
            units: 1,
            key: (name, partition),
            room: Room::of(self.row_count.get(), ROWS_MAX),
        };
        let has_group = |name: &Arc<str>| groups.contains_key(name);
        let has_row = |(name, partition): &(Arc<str>, PartitionId)| {
            (groups.get(name)).is_some_and(|it| it.rows.borrow().contains_key(partition))
        };
        group.room.free >= group.units
            && row.room.free >= row.units
            && (self.group_share.admit(context, user, group, has_group)).is_ok()
            && self.row_share.admit(context, user, row, has_row).is_ok()
    }

    fn add(self: &Rc<Self>, name: &str) -> Rc<Tracked> {
        let group = Rc::new(Tracked {
            name: name.into(),
            user: RefCell::default(),
            rows: RefCell::default(),
            urgent: RefCell::default(),
            has_urgent: Signal::default(),
            reset_found: Broadcast::default(),
        });
        (self.groups.borrow_mut()).insert(group.name.clone(), group.clone());
        let task = self.clone().report_while_used(group.clone());
        self.router.host.spawn(Box::pin(task));
        group
    }

    async fn report_while_used(self: Rc<Self>, group: Rc<Tracked>) {
        let host = &self.router.host;
        let mut due = host.now() + REPORT_PERIOD;
        loop {
            let rest = due.saturating_sub(host.now());
            or(group.has_urgent.take(), host.sleep(rest)).await;
            let (mut partitions, is_due) = (group.urgent.take(), host.now() >= due);
            if is_due {
                partitions = group.rows.borrow().keys().copied().collect();
            }
            partitions.sort_unstable();
            partitions.dedup();
            for some in partitions.chunks(ReportPulls::NEWS_MAX) {
                self.report(&group, some).await;
                pace().await;
            }
            if is_due {
                due = host.now() + REPORT_PERIOD;
                self.drop_idle_rows(&group);
                if group.rows.borrow().is_empty() {
                    self.groups.borrow_mut().remove(&group.name);
                    return;
                }
            }
        }
    }

    fn drop_idle_rows(&self, group: &Tracked) {
        let (mut rows, now) = (group.rows.borrow_mut(), self.router.host.now());
        let before = rows.len();
        rows.retain(|_, row| {
            let is_active = row.pulls > 0 || now < row.used_at + IDLE_MAX;
            let has_reset = row.reset.or(row.news.taken_reset).is_some();
            is_active
                || !row.waiters.is_empty()
                || (has_reset && now < row.used_at + RESET_IDLE_MAX)
        });
        (self.row_count).update(|count| count - (before - rows.len()));
        (group.urgent.borrow_mut()).retain(|partition| rows.contains_key(partition));
    }

    async fn report(&self, group: &Tracked, partitions: &[PartitionId]) {
        let take = |row: &mut Row| {
            let news = row.news.clone();
            (row.news.commit, row.news.taken_reset) = (None, None);
            (news, std::mem::take(&mut row.waiters))
        };
        let (news, waiters): (Vec<_>, Vec<_>) =
            partitions.iter().map(|id| group.edit(*id, take)).unzip();
        let user = group.user.borrow().clone();
        let reply = self.send(group.name.clone(), user, news.clone()).await;
        let mut has_reset = false;
        for (at, (sent, waiters)) in news.into_iter().zip(waiters).enumerate() {
            group.edit(sent.partition, |row| match &reply {
                Ok(reply) => {
                    let reset = position(reply, at)
                        .filter(|it| it.is_reset)
                        .map(|it| it.offset);
                    // A consumer may have started from it since the report left.
                    row.reset = reset.filter(|offset| row.news.taken_reset != Some(*offset));
                    has_reset |= row.reset.is_some();
                }
                // The next report carries it again, unless it has been overtaken.
                Err(_) if row.news.taken_reset.is_none() => {
                    row.news.taken_reset = sent.taken_reset;
                    row.news.commit = row.news.commit.or(sent.commit);
                }
                Err(_) => {}
            });
            for waiter in waiters {
                (waiter.responder).send(outcome(&reply, at, waiter.has_committed));
            }
        }
        if has_reset {
            group.reset_found.raise();
        }
    }

    async fn send(
        &self,
        group: Arc<str>,
        user: Option<Arc<str>>,
        news: Vec<PullNews>,
    ) -> Result<PullPositions, Error> {
        let lane = self.router.catalog().coordinator(&group);
        self.router
            .ask(lane, ReportPulls { group, user, news })
            .await
    }
}

fn position(reply: &PullPositions, at: usize) -> Option<PullPosition> {
    reply.positions.get(at).copied().flatten()
}

fn outcome(
    reply: &Result<PullPositions, Error>,
    at: usize,
    has_committed: bool,
) -> Result<Option<Offset>, Error> {
    let reply = reply.as_ref().map_err(Error::clone)?;
    if has_committed {
        reply.stored.clone()?;
    }
    Ok(position(reply, at).map(|position| position.offset))
}

/// A pull that is under way.
pub struct Pulling {
    router: Rc<Router>,
    /// `None` if it is not tracked.
    group: Option<Rc<Tracked>>,
    partition: PartitionId,
    offset: Offset,
}

impl Pulling {
    /// Resolves if the group has been reset to another offset than the pull's, with that.
    pub async fn reset(&self) -> Offset {
        let Some(group) = &self.group else {
            return pending().await;
        };
        loop {
            let found = group.reset_found.wait_for_next();
            if let Some(offset) = self.pending_reset(group) {
                return offset;
            }
            found.await;
        }
    }

    /// A pull from the offset of a reset ends that reset.
    fn pending_reset(&self, group: &Tracked) -> Option<Offset> {
        group.edit(self.partition, |row| {
            if row.reset == Some(self.offset) {
                (row.news.taken_reset, row.news.commit) = (row.reset.take(), None);
                group.hurry(self.partition);
            }
            row.reset
        })
    }
}

impl Drop for Pulling {
    fn drop(&mut self) {
        if let Some(group) = &self.group {
            group.edit(self.partition, |row| {
                row.pulls -= 1;
                row.used_at = self.router.host.now();
            });
        }
    }
}
