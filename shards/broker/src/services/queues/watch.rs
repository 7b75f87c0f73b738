//! Calls that ask how many messages a group has ready on a lane, and lease none.
//!
//! A watch is one of the lane's long polls. The next retry, a queue of the group that becomes
//! active, a change to the catalog, and the loss of leadership all make it look again.

use std::rc::Rc;
use std::time::Duration;

use millrace_model::QueueGroupId;
use millrace_replication::Responder;
use millrace_replication::cluster::Op;
use millrace_runtime::{pace_nth, run_or_spawn};
use millrace_state::{Error, LaneId};
use serde::{Deserialize, Serialize};

use super::leader::{QueueLeader, serve_as_leader};
use super::ready::ReadyQueues;
use crate::lane::Isolation;
use crate::routing::{Call, Router};

/// A watch that nobody needs any more is gone by then.
const WATCH_MAX: Duration = Duration::from_secs(10);
/// Between nodes a watch or its answer can be lost, which shows only when the answer is overdue.
pub const CLUSTER_WATCH_MAX: Duration = Duration::from_secs(1);

/// A watch that has found this many queues with messages looks no further.
const READY_QUEUES_MAX: usize = 256;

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
            |leader, queues: Rc<ReadyQueues>, responder| {
                run_or_spawn(&*router.host, async move {
                    responder.send(watch(&leader, &queues, self.0).await);
                });
            },
        );
    }
}

async fn watch(
    leader: &QueueLeader,
    queues: &ReadyQueues,
    group: QueueGroupId,
) -> Result<u64, Error> {
    let lane = &queues.lane;
    let longest = match lane.context.is_clustered() {
        true => CLUSTER_WATCH_MAX,
        false => WATCH_MAX,
    };
    let end = lane.host.now() + longest.min(lane.options.request_timeout / 2);
    loop {
        lane.check_running()?;
        let route = leader.routes.get(group)?;
        route.group.is_ordered.ok_or(Error::NotReady)?;
        let ticket = leader.router.ticket();
        let watch = lane.polls.watch_queues(group, ticket);
        let mut walk = queues.walk(&route);
        let (mut ready, mut ready_queues, mut due_ms, mut examined) = (0, 0, None, 0);
        while ready_queues < READY_QUEUES_MAX
            && let Some(source) = walk.next()
        {
            let estimate = walk.examine(&source);
            ready += estimate.ready;
            ready_queues += usize::from(estimate.ready > 0);
            due_ms = due_ms.into_iter().chain(estimate.due_ms).min();
            examined += 1;
            pace_nth(examined).await;
        }
        let now = lane.host.now();
        walk.note_asked(now);
        if ready > 0 || now >= end {
            return Ok(ready);
        }
        // A catalog that came before the watch was noted did not end it.
        if watch.has_changed()
            || walk.is_outdated()
            || !Rc::ptr_eq(&route, &leader.routes.get(group)?)
        {
            continue;
        }
        let deadline = due_ms
            .into_iter()
            .chain(walk.next_due_ms())
            .min()
            .map_or(end, |due_ms| {
                let left_ms = due_ms.saturating_sub(lane.clock.stamp_ms()).max(0);
                end.min(now + Duration::from_millis(left_ms as u64))
            });
        let (responder, answer) = Responder::local();
        lane.wait(
            ticket,
            Vec::new(),
            deadline,
            Isolation::Committed,
            responder,
        );
        drop(route);
        drop(answer.await);
    }
}

/// Is answered at once, with about how many of the `wanted` messages are ready. If 0, none is.
#[derive(Clone, Serialize, Deserialize)]
pub struct CountReady {
    pub group: QueueGroupId,
    pub wanted: u32,
}

impl Call for CountReady {
    const OP: Op = Op(150);
    type Reply = u32;

    fn serve(self, router: &Rc<Router>, lane: LaneId, responder: Responder<u32>) {
        serve_as_leader(
            router,
            lane,
            responder,
            |leader, queues: Rc<ReadyQueues>, responder| {
                run_or_spawn(&*router.host, async move {
                    responder.send(self.count(&leader, &queues).await);
                });
            },
        );
    }
}

impl CountReady {
    async fn count(&self, leader: &QueueLeader, queues: &ReadyQueues) -> Result<u32, Error> {
        let (lane, route) = (&queues.lane, leader.routes.get(self.group)?);
        lane.check_running()?;
        let (mut walk, mut ready, mut examined) = (queues.walk(&route), 0, 0);
        walk.note_asked(lane.host.now());
        while let Some(source) = walk.next() {
            ready += walk.examine(&source).ready;
            // A queue counts what retention takes only from its first POP on, so that must come.
            let is_new =
                !source.is_dead_letters && !lane.proposed_state().queues().contains(source.queue);
            if is_new || ready >= self.wanted.into() {
                return Ok(self.wanted);
            }
            examined += 1;
            pace_nth(examined).await;
        }
        Ok(if walk.is_outdated() {
            self.wanted
        } else {
            ready as u32
        })
    }
}

/// Is answered with how long no POP of the group has reached the lane.
#[derive(Clone, Serialize, Deserialize)]
pub struct IdleTime(pub QueueGroupId);

impl Call for IdleTime {
    const OP: Op = Op(207);
    type Reply = Duration;

    fn serve(self, router: &Rc<Router>, lane: LaneId, responder: Responder<Duration>) {
        serve_as_leader(
            router,
            lane,
            responder,
            |leader, queues: Rc<ReadyQueues>, responder| {
                let route = leader.routes.get(self.0);
                responder.send(route.map(|route| queues.walk(&route).idle_time(router.host.now())));
            },
        );
    }
}
