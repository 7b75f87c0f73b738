//! A call that waits until a group has messages ready on a lane.
//!
//! A watch is one of the lane's long polls. New records, the next retry, a change to the group's
//! queues or to the catalog, and the loss of leadership all make it look again.

use std::rc::Rc;
use std::time::Duration;

use millrace_model::QueueGroupId;
use millrace_replication::Responder;
use millrace_replication::cluster::Op;
use millrace_runtime::{pace_nth, run_or_spawn};
use millrace_state::{Error, LaneId};
use serde::{Deserialize, Serialize};

use super::lane_queues::deliverable;
use super::leader::{QueueLeader, serve_as_leader};
use crate::lane::{Isolation, Lane};
use crate::routing::{Call, Router};

/// A watch that nobody needs any more is gone by then.
const WATCH_MAX: Duration = Duration::from_secs(10);
/// Between nodes a watch or its answer can be lost, which shows only when the answer is overdue.
pub const CLUSTER_WATCH_MAX: Duration = Duration::from_secs(1);

/// For each partition, while the lane is looked through.
const WANTED_BYTES: usize = 32;

/// Is answered with about how many messages are ready, or with 0 after a while.
#[derive(Clone, Serialize, Deserialize)]
pub struct Watch(pub QueueGroupId);

impl Call for Watch {
    const OP: Op = Op(13);
    type Reply = u64;

    fn serve(self, router: &Rc<Router>, lane: LaneId, responder: Responder<u64>) {
        serve_as_leader(
            router,
            lane,
            responder,
            |leader, lane: Rc<Lane>, responder| {
                run_or_spawn(&*router.host, async move {
                    responder.send(watch(&leader, &lane, self.0).await);
                });
            },
        );
    }
}

async fn watch(leader: &QueueLeader, lane: &Rc<Lane>, group: QueueGroupId) -> Result<u64, Error> {
    let longest = match lane.context.is_clustered() {
        true => CLUSTER_WATCH_MAX,
        false => WATCH_MAX,
    };
    let end = lane.host.now() + longest.min(lane.options.request_timeout / 2);
    loop {
        lane.check_running()?;
        let route = leader.routes.get(group)?;
        route.group.is_ordered.ok_or(Error::NotReady)?;
        let memory = lane.context.work_memory.reservation();
        memory
            .grow(WANTED_BYTES * route.source_count(lane.id))
            .await;
        let ticket = leader.router.ticket();
        let watch = lane.polls.watch_queues(group, ticket);
        lane.check_running()?;
        let (now, now_ms) = (lane.host.now(), lane.clock.stamp_ms());
        let (mut ready, mut deadline, mut wanted) = (0, end, Vec::new());
        for (at, source) in route.sources(lane).enumerate() {
            pace_nth(at).await;
            let Some(offsets) = deliverable(lane, source.queue.partition) else {
                continue;
            };
            wanted.push((source.queue.partition, offsets.end));
            let estimate =
                lane.proposed_state()
                    .queues()
                    .estimate_ready(source.queue, offsets, now_ms);
            ready += estimate.ready;
            if let Some(due_ms) = estimate.due_ms {
                deadline = deadline.min(now + Duration::from_millis(due_ms.abs_diff(now_ms)));
            }
        }
        if ready > 0 || now >= end {
            return Ok(ready);
        }
        // A catalog that came before the watch was noted did not end it.
        if watch.has_changed() || !Rc::ptr_eq(&route, &leader.routes.get(group)?) {
            continue;
        }
        let (responder, answer) = Responder::local();
        lane.wait(ticket, wanted, deadline, Isolation::Committed, responder);
        drop((memory, route));
        drop(answer.await);
    }
}
