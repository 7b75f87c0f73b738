//! A POP on the shard that took it: it asks the group's lanes in turn, and then waits for a hint.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_lite::future::{or, poll_once};
use millrace_state::filter::Filter;
use millrace_state::queues::{Demand, GroupChange, QueueGroupId};
use millrace_state::{Error, LaneId, Operation};

use super::rooms::Hint;
use super::{Take, is_passing};
use crate::Shard;

/// A reply ends with the message that takes it past this.
const REPLY_BYTES: usize = 4 << 20;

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

impl Shard {
    /// Leases messages, and gives the parts of Wire v2's reply. There are none if the wait ends, or
    /// `interrupted` resolves, first. The first POP of a group makes it.
    pub async fn pop(
        self: &Rc<Self>,
        pop: &Pop,
        interrupted: impl Future<Output = ()>,
    ) -> Result<Vec<Vec<u8>>, Error> {
        let mut interrupted = std::pin::pin!(interrupted);
        let deadline = self.host.now() + pop.wait;
        let group = self.subscribe(pop).await?;
        let (mut waiter, mut hint) = (None, None::<Hint>);
        loop {
            let route = self.queue_route(group).map_err(|error| {
                let topic = self.catalog().topic(&pop.topic).map(drop);
                topic.err().unwrap_or(error)
            })?;
            route.topic.authorize(Operation::Read)?;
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
                _ if round.is_unfinished => continue,
                _ if is_over => return Ok(Vec::new()),
                _ => {}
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
        topic.authorize(Operation::Read)?;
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

    /// A lane that has no leader is passed over, since leases from the others are already running.
    async fn take_from(
        self: &Rc<Self>,
        lanes: Vec<LaneId>,
        group: QueueGroupId,
        pop: &Pop,
    ) -> Round {
        let mut round = Round::default();
        let mut demand = Demand {
            count: pop.count,
            bytes: REPLY_BYTES,
            invisible_ms: pop.invisible_ms,
            worker: pop.worker.clone(),
        };
        for lane in lanes {
            let call = Take {
                group,
                demand: demand.clone(),
            };
            let failure = match self.ask_once(lane, call).await {
                Ok(taken) => {
                    (demand.count, demand.bytes) = taken.left;
                    round.is_unfinished |= taken.is_unfinished;
                    round
                        .leased
                        .extend(Some(taken.leased).filter(|it| !it.is_empty()));
                    taken.failure
                }
                Err(error) => Some(error),
            };
            if failure.is_some() && round.failure.as_ref().is_none_or(is_passing) {
                round.failure = failure;
            }
            if demand.is_met() {
                break;
            }
        }
        round
    }
}
