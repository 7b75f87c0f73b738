//! The calls of Kafka members. Commits are in `offsets`.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use millrace_replication::Responder;
use millrace_replication::cluster::Op;
use millrace_state::kafka_groups::{Caller, Join, Joined, Sync, Synced};
use millrace_state::offsets::check_group_name;
use millrace_state::{Error, GroupProtocol, LaneId};
use serde::{Deserialize, Serialize};

use super::feature::Groups;
use super::kafka::Verdict;
use super::steps::serve_after;
use crate::lane::Ticket;
use crate::routing::{Call, LaneCall, Router, Routing};

/// A rebalance lasts as long as its slowest member asked for, which the forwarding node does not know.
const FORWARDED_WAIT_MAX: Duration = Duration::from_secs(3600);
/// A member that was admitted gets this much however short memory is, so that its group settles.
const ORDINARY_ASSIGNMENT_BYTES: usize = 1024;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct KafkaJoin {
    group: Arc<str>,
    ticket: Ticket,
    join: Join,
    /// Only a call that is not forwarded has it, and Kafka's clients are redirected.
    #[serde(skip)]
    user: Option<Arc<str>>,
}

impl LaneCall for KafkaJoin {
    const OP: Op = Op(61);
    const IS_REPEATABLE: bool = false;
    type Feature = Groups;
    type Reply = Verdict<Joined>;

    fn wait(&self) -> Duration {
        FORWARDED_WAIT_MAX
    }

    fn serve(self, groups: &Rc<Groups>, responder: Responder<Self::Reply>) {
        if let Some(ended) = groups.deletions.end_of(&self.group) {
            return serve_after(ended, self, groups, responder);
        }
        let growth = || {
            groups
                .kafka
                .step(|live, _, _| live.join_growth(&self.group, &self.join))
        };
        match check_may_wait(groups, self.user.as_deref(), &self.group, growth) {
            Ok(()) => groups.kafka.step(|live, now, records| {
                live.handle_join(
                    now,
                    records,
                    &self.group,
                    self.join,
                    (self.ticket, responder),
                );
            }),
            Err(error) => responder.send(Err(error)),
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct KafkaSync {
    group: Arc<str>,
    ticket: Ticket,
    sync: Sync,
    /// As in [`KafkaJoin`].
    #[serde(skip)]
    user: Option<Arc<str>>,
}

impl LaneCall for KafkaSync {
    const OP: Op = Op(62);
    const IS_REPEATABLE: bool = false;
    type Feature = Groups;
    type Reply = Verdict<Synced>;

    fn wait(&self) -> Duration {
        FORWARDED_WAIT_MAX
    }

    fn serve(self, groups: &Rc<Groups>, responder: Responder<Self::Reply>) {
        let sizes = self.sync.assignments.iter().map(|(_, own)| own.len());
        let growth = || {
            sizes
                .map(|bytes| bytes.saturating_sub(ORDINARY_ASSIGNMENT_BYTES))
                .sum()
        };
        match check_may_wait(groups, self.user.as_deref(), &self.group, growth) {
            Ok(()) => groups.kafka.step(|live, now, _| {
                live.handle_sync(now, &self.group, self.sync, (self.ticket, responder));
            }),
            Err(error) => responder.send(Err(error)),
        }
    }
}

fn check_may_wait(
    groups: &Groups,
    user: Option<&str>,
    group: &str,
    growth: impl FnOnce() -> usize,
) -> Result<(), Error> {
    check_group_name(group)?;
    groups.lane.check_running()?;
    groups.limits.make_group_room(user, group)?;
    groups
        .limits
        .make_room_for_kafka_members(user, group, growth())?;
    groups.directory.check_protocol(group, GroupProtocol::Kafka)
}

/// Takes back a waiting join or sync.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct CancelWait {
    group: Arc<str>,
    ticket: Ticket,
}

impl LaneCall for CancelWait {
    const OP: Op = Op(63);
    type Feature = Groups;
    type Reply = ();

    fn serve(self, groups: &Rc<Groups>, responder: Responder<Self::Reply>) {
        let Self { group, ticket } = self;
        groups.kafka.step(|live, now, _| {
            live.handle_hangup(now, &group, |it| it.0 == ticket, |it| it.0 == ticket);
        });
        responder.send(Ok(()));
    }
}

/// Promises nothing about stored state, so it does not wait for the disk.
#[derive(Clone, Serialize, Deserialize)]
pub struct KafkaHeartbeat {
    pub group: Arc<str>,
    pub caller: Caller,
}

impl LaneCall for KafkaHeartbeat {
    const OP: Op = Op(64);
    type Feature = Groups;
    type Reply = Verdict<()>;

    fn serve(self, groups: &Rc<Groups>, responder: Responder<Self::Reply>) {
        let Self { group, caller } = self;
        let beat = || {
            groups
                .kafka
                .step(|live, now, _| live.handle_heartbeat(now, &group, &caller))
        };
        responder.send(groups.lane.check_running().map(|()| beat()));
    }
}

/// Removes members, and gives a verdict on each.
#[derive(Clone, Serialize, Deserialize)]
pub struct KafkaLeave {
    pub group: Arc<str>,
    pub callers: Vec<Caller>,
}

impl LaneCall for KafkaLeave {
    const OP: Op = Op(65);
    const IS_REPEATABLE: bool = false;
    type Feature = Groups;
    type Reply = Vec<Verdict<()>>;

    fn serve(self, groups: &Rc<Groups>, responder: Responder<Self::Reply>) {
        groups.lane.step(responder, || {
            let Self { group, callers } = self;
            Ok(groups
                .kafka
                .step(|live, now, _| live.handle_leave(now, &group, &callers)))
        });
    }
}

/// Waits for the group's next generation. Dropping the future takes the join back.
pub async fn join_kafka_group(
    router: &Router,
    group: Arc<str>,
    join: Join,
    user: Option<Arc<str>>,
    routing: Routing,
) -> Result<Verdict<Joined>, Error> {
    let call = |group, ticket| KafkaJoin {
        group,
        ticket,
        join,
        user,
    };
    wait_in_group(router, group, routing, call).await
}

/// Waits for the member's assignment. Dropping the future takes the sync back.
pub async fn sync_kafka_group(
    router: &Router,
    group: Arc<str>,
    sync: Sync,
    user: Option<Arc<str>>,
    routing: Routing,
) -> Result<Verdict<Synced>, Error> {
    let call = |group, ticket| KafkaSync {
        group,
        ticket,
        sync,
        user,
    };
    wait_in_group(router, group, routing, call).await
}

async fn wait_in_group<C: Call>(
    router: &Router,
    group: Arc<str>,
    routing: Routing,
    call: impl FnOnce(Arc<str>, Ticket) -> C,
) -> Result<C::Reply, Error> {
    let (lane, ticket) = (router.catalog().coordinator(&group), router.ticket());
    let call = call(group.clone(), ticket);
    let cancel = Some(CancelWait { group, ticket });
    let mut guard = CancelOnDrop {
        router,
        lane,
        routing,
        cancel,
    };
    // After a timeout between nodes the call may still be waiting, so an error cancels it too.
    let reply = router.send(lane, call, routing).await?;
    guard.cancel = None;
    Ok(reply)
}

struct CancelOnDrop<'a> {
    router: &'a Router,
    lane: LaneId,
    routing: Routing,
    cancel: Option<CancelWait>,
}

impl Drop for CancelOnDrop<'_> {
    fn drop(&mut self) {
        if let Some(cancel) = self.cancel.take() {
            self.router.send_once(self.lane, cancel, self.routing);
        }
    }
}
