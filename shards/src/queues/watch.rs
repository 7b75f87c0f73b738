//! A shard's standing question to a lane: has this group anything ready?
//!
//! A watch is one of the lane's long polls. New records, the next retry, a change to the group's
//! queues or to the catalog, and the loss of leadership all make it look again.

use std::rc::Rc;
use std::time::Duration;

use millrace_runtime::run_or_spawn;
use millrace_state::queues::QueueGroupId;
use millrace_state::{Error, LaneId};
use serde::{Deserialize, Serialize};

use crate::cluster::{Call, Op};
use crate::deferred::Ticket;
use crate::{Isolation, Lane, Responder, Shard};

/// A watch that nobody needs any more is gone by then.
const WATCH_MAX: Duration = Duration::from_secs(10);
/// Between nodes a watch or its answer can be lost, which shows only when the answer is overdue.
pub(super) const CLUSTER_WATCH_MAX: Duration = Duration::from_secs(1);

/// Is answered with about how many messages are ready, or with 0 after a while.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Watch(pub QueueGroupId);

impl Call for Watch {
    const OP: Op = Op::WatchQueues;
    type Reply = u64;

    fn serve(self, shard: &Rc<Shard>, lane: LaneId, responder: Responder<u64>) {
        shard.with_lane(lane, responder, |lane, responder| {
            let (own, lane) = (shard.clone(), lane.clone());
            run_or_spawn(&*shard.host, async move {
                responder.send(watch(&own, &lane, self.0).await);
            });
        });
    }
}

async fn watch(shard: &Shard, lane: &Lane, group: QueueGroupId) -> Result<u64, Error> {
    let longest = match shard.context.is_clustered() {
        true => CLUSTER_WATCH_MAX,
        false => WATCH_MAX,
    };
    let end = shard.host.now() + longest.min(shard.options.request_timeout / 2);
    loop {
        lane.check_running()?;
        let route = shard.queue_route(group)?;
        route.group.is_ordered.ok_or(Error::NotReady)?;
        let (now, now_ms) = (shard.host.now(), lane.stamp_ms());
        let (mut ready, mut deadline, mut wanted) = (0, end, Vec::new());
        for source in route.sources(lane) {
            let Some(offsets) = lane.deliverable(source.queue.partition) else {
                continue;
            };
            wanted.push((source.queue.partition, offsets.end));
            let outlook = lane
                .proposed_state()
                .queues()
                .outlook(source.queue, offsets, now_ms);
            ready += outlook.ready;
            if let Some(due_ms) = outlook.due_ms {
                deadline = deadline.min(now + Duration::from_millis(due_ms.abs_diff(now_ms)));
            }
        }
        if ready > 0 || now >= end {
            return Ok(ready);
        }
        let (ticket, (responder, answer)) = (shard.ticket(), Responder::local());
        lane.queue_watches.0.borrow_mut().insert((group, ticket));
        lane.wait(ticket, wanted, deadline, Isolation::Committed, responder);
        drop(answer.await);
        lane.queue_watches.0.borrow_mut().remove(&(group, ticket));
    }
}

impl Lane {
    /// Has the watches of `group` look again.
    pub(crate) fn wake_queue_watches(&self, group: QueueGroupId) {
        let watches = self.queue_watches.0.borrow();
        let from_group = watches.range((group, Ticket::default())..);
        for &(_, ticket) in from_group.take_while(|watch| watch.0 == group) {
            self.cancel(ticket);
        }
    }

    /// For a transaction that is about to end. Its acks free keys, and its abort lets leases end.
    pub(crate) fn wake_acked_queues(&self, producer: i64) {
        for queue in self
            .proposed_state()
            .queues()
            .acked_in_transaction(producer)
        {
            self.wake_queue_watches(queue.group);
        }
    }

    pub(crate) fn wake_all_queue_watches(&self) {
        for &(_, ticket) in self.queue_watches.0.borrow().iter() {
            self.cancel(ticket);
        }
    }
}
