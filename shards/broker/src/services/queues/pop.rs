//! A POP on the shard that took it: it asks the group's lanes, and then waits for a hint.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_lite::future::{or, poll_once};
use millrace_model::QueueGroupId;
use millrace_model::queue::QueueStart;
use millrace_runtime::{Budget, Permit, join_all};
use millrace_state::Error;
use millrace_state::filter::Filter;
use millrace_state::queues::{
    Demand, GroupChange, QUEUE_VERBS_PROTOCOL, QueueError, RocketMqSubscription, Subscription,
};

use super::lease::{Lease, total_bytes};
use super::round::Round;
use super::routes::QueueRoutes;
use super::start::find_starts;
use super::wait_list::{Hint, RETRY_PAUSE, WaitLists, is_transient};
use super::watch::IdleTime;
use crate::routing::Router;
use crate::services::catalog::{ChangeQueueGroup, QueueUser};
use crate::services::records::WaitMemory;

/// A reply ends with the message that takes it past this.
const REPLY_BYTES: usize = 4 << 20;

/// What a POP asks of a topic.
#[derive(Clone, Debug)]
pub struct PopOptions {
    pub group: String,
    pub filter: Filter,
    pub is_ordered: bool,
    /// The most messages to lease.
    pub count: u32,
    /// How long the leases last.
    pub invisible_ms: u32,
    /// How long to wait while nothing is ready.
    pub wait: Duration,
    /// Shown as the holder of the leases.
    pub worker: Arc<str>,
    /// Counts only in the group's first POP.
    pub start: QueueStart,
    pub rocketmq: Option<RocketMqSubscription>,
}

impl PopOptions {
    fn subscription(&self) -> Subscription {
        Subscription {
            filter: self.filter.clone(),
            is_ordered: self.is_ordered,
            rocketmq: self.rocketmq,
        }
    }
}

/// The messages that a POP got.
pub struct Popped {
    pub leases: Vec<Lease>,
    /// Covers the leases. Resize it to the reply that they become.
    pub permit: Permit,
}

/// One for each shard.
pub struct Popper {
    pub(super) router: Rc<Router>,
    pub(super) routes: Rc<QueueRoutes>,
    pub(super) wait_lists: Rc<WaitLists>,
    pub(super) replies: Rc<Budget>,
    pub(super) waits: Rc<WaitMemory>,
}

impl Popper {
    /// Leases messages. There are none if the wait ends, or `interrupted` resolves, first.
    ///
    /// The first POP of a group makes it, with its dead-letter topic.
    pub async fn pop(
        &self,
        topic: &str,
        pop: &PopOptions,
        user: Option<QueueUser>,
        interrupted: impl Future<Output = ()>,
    ) -> Result<Popped, Error> {
        let deadline = self.router.host.now() + pop.wait;
        let group = self.subscribe(topic, pop, user.as_ref()).await?;
        let user = user.as_ref().map(|user| &*user.name);
        let leases = self
            .take_or_wait(topic, group, pop, user, deadline, interrupted)
            .await?;
        let permit = self.replies.charge(total_bytes(&leases));
        Ok(Popped { leases, permit })
    }

    async fn take_or_wait(
        &self,
        topic: &str,
        group: QueueGroupId,
        pop: &PopOptions,
        user: Option<&str>,
        deadline: Duration,
        interrupted: impl Future<Output = ()>,
    ) -> Result<Vec<Lease>, Error> {
        let mut interrupted = std::pin::pin!(interrupted);
        // A filter may have a backlog to pass over. The next POP goes on from where this one stops.
        let search_end = deadline + self.router.options.request_timeout / 2;
        let (mut waiter, mut hint) = (None, None::<Hint>);
        loop {
            let route = self.routes.get(group).map_err(|error| {
                // A group is deleted with its topic.
                self.router.catalog().topic(topic).err().unwrap_or(error)
            })?;
            let takes_order = pop.rocketmq.is_some() && route.group.is_ordered == Some(true);
            (route.group).admits(&pop.filter, pop.is_ordered || takes_order)?;
            let demand = Demand {
                count: pop.count,
                bytes: REPLY_BYTES,
                invisible_ms: pop.invisible_ms,
                worker: pop.worker.clone(),
            };
            let round = Round::new(&self.router, &route, demand);
            let round = round.run(hint.as_ref().map(|hint| hint.lane)).await;
            drop(hint.take());
            let is_over = self.router.host.now() >= deadline;
            match round.failure {
                _ if !round.leases.is_empty() => return Ok(round.leases),
                Some(error) if is_over || !is_transient(&error) => return Err(error),
                _ if poll_once(interrupted.as_mut()).await.is_some() => return Ok(Vec::new()),
                _ if round.is_unfinished && self.router.host.now() < search_end => continue,
                _ if is_over => return Ok(Vec::new()),
                // The lane may hint again at once, and fail again.
                Some(_) => self.router.host.sleep(RETRY_PAUSE).await,
                None => {}
            }
            let waiter = match &waiter {
                Some(waiter) => waiter,
                None => &*waiter.insert(self.wait_lists.join(&route.group, pop.count, user)?),
            };
            let _counted = self.waits.count_narrow();
            let rest = deadline.saturating_sub(self.router.host.now());
            let ended = async {
                or(interrupted.as_mut(), self.router.host.sleep(rest)).await;
                None
            };
            match or(ended, async { Some(waiter.wait(&route).await) }).await {
                Some(woken) => hint = woken,
                None => return Ok(Vec::new()),
            }
        }
    }

    /// Whether no POP has reached the group's lanes for a while. One that waits goes on reaching them,
    /// at least twice in each request timeout.
    async fn is_abandoned(&self, group: QueueGroupId) -> Result<bool, Error> {
        let (router, route) = (&self.router, self.routes.get(group)?);
        router
            .catalog()
            .cluster()
            .check_protocol(QUEUE_VERBS_PROTOCOL)?;
        let asked = route.lanes().map(|lane| router.ask(lane, IdleTime(group)));
        let times: Vec<Duration> = join_all(asked)
            .await
            .into_iter()
            .collect::<Result<_, _>>()?;
        Ok(times
            .iter()
            .all(|idle| *idle >= 2 * router.options.request_timeout))
    }

    async fn subscribe(
        &self,
        topic: &str,
        pop: &PopOptions,
        user: Option<&QueueUser>,
    ) -> Result<QueueGroupId, Error> {
        let catalog = self.router.catalog();
        let (topic, groups) = (catalog.topic(topic)?, catalog.queue_groups());
        let (group, subscription) = (groups.find(topic.id, &pop.group), pop.subscription());
        let mut is_abandoned = false;
        if let Some(group) = group.filter(|group| !groups.is_newer(group, &subscription)) {
            match group.admits(&pop.filter, groups.order_for(group, &subscription)) {
                Ok(true) => return Ok(group.id),
                Ok(false) => {}
                Err(Error::Queue(QueueError::FilterConflict { .. }))
                    if pop.rocketmq.is_some() && Box::pin(self.is_abandoned(group.id)).await? =>
                {
                    is_abandoned = true;
                }
                Err(error) => return Err(error),
            }
        }
        let start = match group.and_then(|group| group.is_ordered) {
            Some(_) => QueueStart::Earliest,
            None => pop.start,
        };
        let change = if start == QueueStart::Earliest && pop.rocketmq.is_none() {
            GroupChange::Subscribe {
                filter: subscription.filter,
                is_ordered: subscription.is_ordered,
            }
        } else {
            catalog.cluster().check_protocol(QUEUE_VERBS_PROTOCOL)?;
            // Boxed, or every POP would carry room for it.
            let starts = find_starts(&self.router, topic, start, pop.rocketmq.is_some());
            let starts = Box::pin(starts).await?;
            GroupChange::Join {
                subscription,
                starts,
                is_abandoned,
            }
        };
        let call = ChangeQueueGroup {
            topic: topic.name.clone(),
            group: pop.group.clone(),
            change,
        };
        call.send(&self.router, user.cloned()).await
    }
}
