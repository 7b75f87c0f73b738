//! Runs a lane's Kafka group coordinator: gives it time, stores its generations, sends its answers.
//!
//! - The coordinator is volatile. It is built from the lane's records when first needed, and kept
//!   only while the lane runs.
//! - A waiting join or sync belongs to a member, so the limits on members bound them.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_lite::future::{or, yield_now};
use millrace_replication::{Answer, Responder};
use millrace_runtime::Signal;
use millrace_state::entry::Change;
use millrace_state::kafka_groups::{
    Action, Caller, Coordinator, Description, Join, Joined, Member, Phase, Records, Refusal, Sync,
    Synced,
};
use millrace_state::settings::Durability;
use millrace_state::{Error, GroupProtocol, Outcome};

use super::{GroupView, MemberView};
use crate::lane::{Lane, Ticket};
use crate::routing::Router;

/// How soon the timers of stored groups start on a lane that has begun to run.
const TICK: Duration = Duration::from_secs(1);

/// What the group says. The lane's own failures wrap this.
type Verdict<T> = Result<T, Refusal>;
type Waiter<T> = (Ticket, Responder<Verdict<T>>);
type Live = Coordinator<Waiter<Joined>, Waiter<Synced>>;

/// The volatile state of a lane's Kafka groups.
#[derive(Default)]
pub struct KafkaGroups {
    live: RefCell<Option<Live>>,
    timer_due: Cell<Duration>,
    timer_moved: Signal,
}

impl KafkaGroups {
    /// Drops rebalances in progress and their waiting requests. Call it whenever another node may
    /// have led the lane.
    pub fn reset(&self) {
        self.live.take();
    }
}

impl Router {
    /// Waits for the group's next generation, or until `hangup`.
    pub async fn join_kafka_group(
        self: &Rc<Self>,
        group: Arc<str>,
        join: Join,
        hangup: impl Future<Output = ()>,
    ) -> Result<Verdict<Joined>, Error> {
        self.wait_in_group(group, hangup, |live, now, records, group, waiter| {
            live.handle_join(now, records, group, join, waiter);
        })
        .await
    }

    /// Waits for the caller's assignment, or until `hangup`.
    pub async fn sync_kafka_group(
        self: &Rc<Self>,
        group: Arc<str>,
        sync: Sync,
        hangup: impl Future<Output = ()>,
    ) -> Result<Verdict<Synced>, Error> {
        self.wait_in_group(group, hangup, |live, now, _, group, waiter| {
            live.handle_sync(now, group, sync, waiter);
        })
        .await
    }

    /// Promises nothing about stored state, so it does not wait for the disk.
    pub fn kafka_heartbeat(
        self: &Rc<Self>,
        group: Arc<str>,
        caller: Caller,
    ) -> Answer<Verdict<()>> {
        let lane = self.catalog().coordinator(&group);
        self.on_lane(lane, move |lane, responder| {
            let beat = |live: &mut Live, now, _: &_| live.handle_heartbeat(now, &group, &caller);
            responder.send(lane.check_running().map(|()| lane.coordinate(beat)));
        })
    }

    /// Removes members, and gives a verdict on each.
    pub fn leave_kafka_group(
        self: &Rc<Self>,
        group: &str,
        callers: Vec<Caller>,
    ) -> Answer<Vec<Verdict<()>>> {
        self.on_group(group, move |lane, group| {
            Ok(lane.coordinate(|live, now, _| live.handle_leave(now, &group.into(), &callers)))
        })
    }

    async fn wait_in_group<T: Send + 'static>(
        self: &Rc<Self>,
        group: Arc<str>,
        hangup: impl Future<Output = ()>,
        hand_in: impl FnOnce(&mut Live, Duration, &Records, &Arc<str>, Waiter<T>) + Send + 'static,
    ) -> Result<Verdict<T>, Error> {
        let (ticket, name) = (self.ticket(), group.clone());
        let answer = self.on_lane(
            self.catalog().coordinator(&group),
            move |lane, responder| {
                let running = (lane.check_running()).and_then(|()| lane.make_group_room(&name));
                match running.and_then(|()| lane.check_protocol(&name, GroupProtocol::Kafka)) {
                    Ok(()) => lane.coordinate(|live, now, records| {
                        hand_in(live, now, records, &name, (ticket, responder));
                    }),
                    Err(error) => responder.send(Err(error)),
                }
            },
        );
        let mut wait = Wait {
            shard: self,
            group: Some(group),
            ticket,
        };
        let answered = async {
            let result = answer.await;
            wait.group = None;
            result
        };
        let gone = async {
            hangup.await;
            let outcome = Outcome::Unknown;
            Err(Error::ShuttingDown { outcome })
        };
        or(answered, gone).await
    }
}

/// Takes a join or sync back from its group, if dropped before the answer.
struct Wait<'a> {
    shard: &'a Rc<Router>,
    group: Option<Arc<str>>,
    ticket: Ticket,
}

impl Drop for Wait<'_> {
    fn drop(&mut self) {
        let (Some(group), ticket) = (self.group.take(), self.ticket) else {
            return;
        };
        let lane = self.shard.catalog().coordinator(&group);
        self.shard.on_lane(lane, move |lane, responder| {
            lane.coordinate(|live, now, _| {
                live.handle_hangup(now, &group, |it| it.0 == ticket, |it| it.0 == ticket);
            });
            responder.send(Ok(()));
        });
    }
}

impl Lane {
    /// Whether the caller may commit offsets for the group. A member's session is renewed.
    pub fn check_kafka_commit(&self, group: &str, caller: &Caller) -> Verdict<()> {
        self.coordinate(|live, now, _| live.handle_commit(now, group, caller))
    }

    pub fn kafka_has_members(&self, group: &str) -> bool {
        self.coordinate(|live, _, _| live.has_members(group))
    }

    /// The name, phase and protocol type of each Kafka group.
    pub fn kafka_listing(&self) -> Vec<(Arc<str>, Phase, Arc<str>)> {
        self.coordinate(|live, _, records| {
            let own = |(name, phase, kind)| (Arc::clone(name), phase, Arc::clone(kind));
            live.list(records).map(own).collect()
        })
    }

    pub fn kafka_groups_at_most(&self) -> usize {
        self.coordinate(|live, _, records| live.count() + records.count())
    }

    pub fn kafka_group_names(&self) -> Vec<String> {
        let listing = self.kafka_listing().into_iter();
        listing.map(|(name, ..)| name.to_string()).collect()
    }

    /// With the members' metadata and assignments as they sent them.
    pub fn kafka_description(&self, group: &str) -> Option<Description> {
        self.coordinate(|live, _, records| live.describe(records, group))
    }

    /// Topics and partitions that cannot be made out are left out.
    pub fn kafka_group(&self, group: &str) -> Option<GroupView> {
        let description = self.kafka_description(group)?;
        let (members, consumes) = (&description.record.members, description.is_of_consumers());
        let topics = members.iter().filter(|_| consumes).flat_map(Member::topics);
        let topics: BTreeSet<&str> = topics.flatten().collect();
        // Each is far larger here than in an assignment, which may list any numbers.
        let mut partitions_left = self.options.partitions_max as usize;
        let view = |member: &Member| {
            let mut assignment = Vec::new();
            for (topic, numbers) in member.partitions().filter(|_| consumes).unwrap_or_default() {
                let numbers = numbers.into_iter().flat_map(u32::try_from);
                let numbers = numbers.take(partitions_left - assignment.len());
                assignment.extend(numbers.map(|number| (topic.to_owned(), number)));
            }
            partitions_left -= assignment.len();
            MemberView {
                id: member.id.to_string(),
                assignment,
            }
        };
        Some(GroupView {
            protocol: GroupProtocol::Kafka,
            generation: description.record.generation.into(),
            rebalancing: matches!(description.phase, Phase::Joining | Phase::Assigning),
            topics: topics.into_iter().map(str::to_owned).collect(),
            members: members.iter().map(view).collect(),
            filter: None,
        })
    }

    /// Ends the sessions and rebalances whose time is up, one group at a turn.
    pub async fn time_kafka_groups(self: Rc<Self>) {
        let groups = &self.kafka_groups;
        loop {
            let mut next = None;
            if self.check_running().is_ok() {
                next = self.coordinate(|live, now, _| {
                    live.handle_timeout(now);
                    live.poll_deadline()
                });
            } else {
                groups.reset();
            }
            let now = self.host.now();
            let due = next.unwrap_or(Duration::MAX).min(now + TICK);
            groups.timer_due.set(due);
            match due > now {
                true => or(groups.timer_moved.take(), self.host.sleep(due - now)).await,
                false => yield_now().await,
            }
        }
    }

    /// One step of the coordinator, with all that follows from it.
    fn coordinate<T>(&self, step: impl FnOnce(&mut Live, Duration, &Records) -> T) -> T {
        let (groups, now) = (&self.kafka_groups, self.host.now());
        let load = || Live::load(now, self.proposed_state().kafka_groups());
        let mut live = groups.live.take().unwrap_or_else(load);
        let result = step(&mut live, now, self.proposed_state().kafka_groups());
        if self.check_running().is_err() {
            return result;
        }
        while let Some(action) = live.poll_action() {
            match action {
                Action::Store(group, record) => {
                    let (generation, members) = (record.generation, record.members.len());
                    if record.assigned || members == 0 {
                        tracing::info!(?group, generation, members, "a Kafka group has settled");
                    }
                    self.propose(Change::KafkaGroup { group, record }, Vec::new());
                }
                Action::Joined((_, responder), verdict) => {
                    self.reply_when(Durability::Replicated, responder, Ok(verdict));
                }
                Action::Synced((_, responder), verdict) => {
                    self.reply_when(Durability::Replicated, responder, Ok(verdict));
                }
            }
        }
        if (live.poll_deadline()).is_some_and(|due| due < groups.timer_due.get()) {
            groups.timer_moved.raise();
        }
        groups.live.replace(Some(live));
        result
    }
}
