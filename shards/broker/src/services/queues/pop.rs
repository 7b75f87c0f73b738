//! A POP on the shard that took it: it asks the group's lanes in turn, and then waits for a hint.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_lite::future::{or, pending, poll_once};
use millrace_state::filter::Filter;
use millrace_state::queues::{Demand, GroupChange, QueueGroupId};
use millrace_state::{Error, LaneId};

use super::rooms::{Hint, RETRY_PAUSE};
use super::{Take, is_passing};
use crate::routing::{Router, Routing};

/// A reply ends with the message that takes it past this.
const REPLY_BYTES: usize = 4 << 20;
/// How long a POP that has some messages goes on to other lanes, at most.
const GATHER_MAX: Duration = Duration::from_secs(5);
/// How much longer it waits for one of those. What that lane then grants costs an attempt.
const SILENCE_MAX: Duration = Duration::from_secs(1);

/// A request for messages.
#[derive(Clone, Debug)]
pub struct Pop {
    pub topic: String,
    pub group: String,
    pub filter: Filter,
    pub is_ordered: bool,
    pub count: u32,
    pub invisible_ms: u32,
    /// How long to wait while nothing is ready.
    pub wait: Duration,
    /// Shown as the holder of the leases.
    pub worker: Arc<str>,
}

/// What came of asking some lanes.
#[derive(Default)]
struct Round {
    leased: Vec<Vec<u8>>,
    /// A lane has more to look through.
    is_unfinished: bool,
    /// A lasting one, if there was any.
    failure: Option<Error>,
}

impl Router {
    /// Leases messages, and gives the parts of Wire v2's reply. There are none if the wait ends, or
    /// `interrupted` resolves, first. The first POP of a group makes it.
    pub async fn pop(
        self: &Rc<Self>,
        pop: &Pop,
        interrupted: impl Future<Output = ()>,
    ) -> Result<Vec<Vec<u8>>, Error> {
        let mut interrupted = std::pin::pin!(interrupted);
        let deadline = self.host.now() + pop.wait;
        // A filter may have a backlog to pass over. The next POP goes on from where this one stops.
        let search_end = deadline + self.options.request_timeout / 2;
        let group = self.subscribe(pop).await?;
        let (mut waiter, mut hint) = (None, None::<Hint>);
        loop {
            let route = self.queue_route(group).map_err(|error| {
                let topic = self.catalog().topic(&pop.topic).map(drop);
                topic.err().unwrap_or(error)
            })?;
            route.group.admits(&pop.filter, pop.is_ordered)?;
            let lanes = match &hint {
                Some(hint) => vec![hint.lane],
                None => route.lanes_in_turn().collect(),
            };
            let round = self.take_from(lanes, group, pop).await;
            drop(hint.take());
            let is_over = self.host.now() >= deadline;
            match round.failure {
                _ if !round.leased.is_empty() => return Ok(round.leased),
                Some(error) if is_over || !is_passing(&error) => return Err(error),
                _ if poll_once(interrupted.as_mut()).await.is_some() => return Ok(Vec::new()),
                _ if round.is_unfinished && self.host.now() < search_end => continue,
                _ if is_over => return Ok(Vec::new()),
                // The lane may hint again at once, and fail again.
                Some(_) => self.host.sleep(RETRY_PAUSE).await,
                None => {}
            }
            let waiter = match &waiter {
                Some(waiter) => waiter,
                None => &*waiter.insert(self.enter_room(&route.group, pop.count)?),
            };
            let rest = deadline.saturating_sub(self.host.now());
            let ended = async {
                or(interrupted.as_mut(), self.host.sleep(rest)).await;
                None
            };
            match or(ended, async { Some(waiter.wait(&route).await) }).await {
                Some(woken) => hint = woken,
                None => return Ok(Vec::new()),
            }
        }
    }

    async fn subscribe(self: &Rc<Self>, pop: &Pop) -> Result<QueueGroupId, Error> {
        let catalog = self.catalog();
        let topic = catalog.topic(&pop.topic)?;
        if let Some(group) = catalog.queue_groups().find(topic.id, &pop.group)
            && group.admits(&pop.filter, pop.is_ordered)?
        {
            return Ok(group.id);
        }
        let change = GroupChange::Subscribe {
            filter: pop.filter.clone(),
            is_ordered: pop.is_ordered,
        };
        self.change_queue_group(&pop.topic, &pop.group, change)
            .await
    }

    /// Once a lane has granted leases they are running, so the others get only a part of that
    /// time, and one that has no leader is passed over.
    async fn take_from(
        self: &Rc<Self>,
        lanes: Vec<LaneId>,
        group: QueueGroupId,
        pop: &Pop,
    ) -> Round {
        let (mut round, mut leased_at) = (Round::default(), None);
        let patience = (Duration::from_millis(pop.invisible_ms.into()) / 4).min(GATHER_MAX);
        let mut demand = Demand {
            count: pop.count,
            bytes: REPLY_BYTES,
            invisible_ms: pop.invisible_ms,
            worker: pop.worker.clone(),
        };
        for lane in lanes {
            let spent = leased_at.map(|at| self.host.now() - at);
            let time_left = spent.map_or(Duration::MAX, |spent| patience.saturating_sub(spent));
            if demand.is_met() || time_left.is_zero() {
                break;
            }
            let call = Take {
                group,
                demand: demand.clone(),
                time_left,
            };
            let silent = async {
                match leased_at.is_some() && self.context.is_clustered() {
                    true => self.host.sleep(time_left + SILENCE_MAX).await,
                    false => pending().await,
                }
                Err(Error::not_leader(lane))
            };
            let failure = match or(self.send_once(lane, call, Routing::Forward), silent).await {
                Ok(taken) => {
                    (demand.count, demand.bytes) = taken.left;
                    round.is_unfinished |= taken.is_unfinished;
                    if !taken.leased.is_empty() {
                        round.leased.push(taken.leased);
                        leased_at.get_or_insert(self.host.now());
                    }
                    taken
                        .failure
                        .inspect(|it| self.context.limits.note_error(it))
                }
                Err(error) => Some(error),
            };
            if failure.is_some() && round.failure.as_ref().is_none_or(is_passing) {
                round.failure = failure;
            }
        }
        round
    }
}
