//! Runs a lane's Kafka group coordinator: gives it time, stores its generations, sends its replies.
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
use millrace_replication::Responder;
use millrace_runtime::{Signal, pace, run_or_spawn};
use millrace_state::GroupProtocol;
use millrace_state::entry::Change;
use millrace_state::kafka_groups::{
    Action, Coordinator, Description, Joined, Member, Phase, Records, Refusal, Synced,
};
use millrace_state::settings::Durability;
use serde::{Deserialize, Serialize};

use super::view::{GroupView, MemberView};
use crate::lane::{Lane, Ticket};

/// How soon the timers of stored groups start on a lane that has begun to run.
const TICK: Duration = Duration::from_secs(1);

/// Each answer wakes a task, so the core is given back after this many.
const ANSWERS_MAX: usize = 32;

/// A group's answer to a member. The lane's own failures wrap this.
pub type Verdict<T> = Result<T, Refusal>;
type Waiter<T> = (Ticket, Responder<Verdict<T>>);
type Live = Coordinator<Waiter<Joined>, Waiter<Synced>>;

/// What Kafka's listing shows of a group.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct GroupSummary {
    pub phase: Phase,
    pub protocol_type: Arc<str>,
}

/// The volatile state of a lane's Kafka groups.
pub struct KafkaGroups {
    lane: Rc<Lane>,
    live: RefCell<Option<Live>>,
    timer_due: Cell<Duration>,
    timer_moved: Signal,
}

impl KafkaGroups {
    pub fn new(lane: Rc<Lane>) -> Self {
        Self {
            lane,
            live: RefCell::default(),
            timer_due: Cell::default(),
            timer_moved: Signal::default(),
        }
    }

    /// Drops rebalances in progress and their waiting requests. Call it whenever another node may
    /// have led the lane.
    pub fn reset(&self) {
        self.lane.memory.member_bytes.set(0);
        self.live.take();
    }

    /// Looks at the live groups and takes no step, so the lane's state may be borrowed meanwhile.
    pub(super) fn peek<T: Default>(&self, look: impl FnOnce(&Live) -> T) -> T {
        self.live.borrow().as_ref().map(look).unwrap_or_default()
    }

    pub fn has_members(&self, group: &str) -> bool {
        self.step(|live, _, _| live.has_members(group))
    }

    pub fn summaries(&self) -> Vec<(Arc<str>, GroupSummary)> {
        self.step(|live, _, records| {
            let summary = |(name, phase, protocol_type)| {
                let protocol_type = Arc::clone(protocol_type);
                (
                    Arc::clone(name),
                    GroupSummary {
                        phase,
                        protocol_type,
                    },
                )
            };
            live.list(records).map(summary).collect()
        })
    }

    /// How many groups have members, and nothing stored yet. It is exact only if `room` is too
    /// little for them otherwise.
    pub fn count_unstored(&self, room: usize) -> usize {
        self.step(|live, _, _| match live.unstored().len() {
            count if count < room => count,
            _ => live
                .unstored()
                .filter(|name| !self.lane.proposed_state().has_group(name))
                .count(),
        })
    }

    /// Whether the group is of consumers, and some member subscribes to `topic`.
    pub fn reads(&self, group: &str, topic: &str) -> bool {
        let description = self.description(group).filter(Description::is_of_consumers);
        let reads = |member: &Member| member.topics().is_some_and(|all| all.contains(&topic));
        description.is_some_and(|it| it.record.members.iter().any(reads))
    }

    /// Some group that [`Self::reads`] the topic.
    pub async fn reader_of(&self, topic: &str) -> Option<String> {
        let unstored = self.step(|live, _, _| Vec::from_iter(live.unstored().cloned()));
        let records = self.lane.proposed_state().kafka_groups().clone();
        for group in unstored.iter().chain(records.iter().map(|(name, _)| name)) {
            if self.reads(group, topic) {
                return Some(group.to_string());
            }
            pace().await;
        }
        None
    }

    /// With the members' metadata and assignments as they sent them.
    pub fn description(&self, group: &str) -> Option<Description> {
        self.step(|live, _, records| live.describe(records, group))
    }

    /// Metadata and assignments that cannot be parsed are left out.
    pub fn view(&self, group: &str) -> Option<GroupView> {
        let description = self.description(group)?;
        let (members, consumes) = (&description.record.members, description.is_of_consumers());
        let topics = members.iter().filter(|_| consumes).flat_map(Member::topics);
        let topics: BTreeSet<&str> = topics.flatten().collect();
        // An assignment may list any numbers, and each takes far more memory here.
        let mut partitions_left = self.lane.options.partitions_max as usize;
        let view = |member: &Member| {
            let mut assignment = Vec::new();
            for (topic, numbers) in member.partitions().filter(|_| consumes).unwrap_or_default() {
                let numbers = numbers.into_iter().flat_map(u32::try_from);
                let numbers = numbers.take(partitions_left - assignment.len());
                let topic = Arc::<str>::from(topic);
                assignment.extend(numbers.map(|number| (topic.clone(), number)));
            }
            partitions_left -= assignment.len();
            MemberView {
                id: member.id.to_string(),
                assignment,
                heartbeat_ms: None,
            }
        };
        Some(GroupView {
            protocol: GroupProtocol::Kafka,
            generation: description.record.generation.into(),
            phase: description.phase,
            topics: topics.into_iter().map(str::to_owned).collect(),
            members: members.iter().map(view).collect(),
            filter: None,
            rebalanced_ms: None,
        })
    }

    /// Ends the sessions and rebalances whose time is up, one group at a time.
    pub async fn run_timers(&self) {
        loop {
            let mut next = None;
            if self.lane.check_running().is_ok() {
                next = self.step(|live, now, _| {
                    live.handle_timeout(now);
                    live.poll_deadline()
                });
            } else {
                self.reset();
            }
            let now = self.lane.host.now();
            let due = next.unwrap_or(Duration::MAX).min(now + TICK);
            self.timer_due.set(due);
            match due > now {
                true => or(self.timer_moved.take(), self.lane.host.sleep(due - now)).await,
                false => pace().await,
            }
        }
    }

    /// Runs one step of the coordinator, then stores its generations and sends its replies.
    pub fn step<T>(&self, step: impl FnOnce(&mut Live, Duration, &Records) -> T) -> T {
        let now = self.lane.host.now();
        let load = || Live::load(now, self.lane.proposed_state().kafka_groups());
        let mut live = self.live.take().unwrap_or_else(load);
        let result = step(&mut live, now, self.lane.proposed_state().kafka_groups());
        if self.lane.check_running().is_err() {
            return result;
        }
        let mut answers = Vec::new();
        while let Some(action) = live.poll_action() {
            match action {
                Action::Store(group, record) => {
                    let (generation, members) = (record.generation, record.members.len());
                    // The entry may have megabytes, which growing would copy again.
                    let buffer = Vec::with_capacity(record.members.iter().map(Member::bytes).sum());
                    if record.assigned || members == 0 {
                        tracing::info!(?group, generation, members, "a Kafka group has settled");
                    }
                    self.lane
                        .propose(Change::KafkaGroup { group, record }, buffer);
                }
                answer => answers.push(answer),
            }
        }
        if !answers.is_empty() {
            self.answer_once_replicated(answers);
        }
        if (live.poll_deadline()).is_some_and(|due| due < self.timer_due.get()) {
            self.timer_moved.raise();
        }
        self.lane.memory.member_bytes.set(live.bytes());
        self.live.replace(Some(live));
        result
    }

    fn answer_once_replicated(&self, answers: Vec<Action<Waiter<Joined>, Waiter<Synced>>>) {
        let (responder, replicated) = Responder::local();
        self.lane
            .reply_when(Durability::Replicated, responder, Ok(()));
        run_or_spawn(&*self.lane.host, async move {
            let replicated = replicated.await;
            for (count, answer) in (1..).zip(answers) {
                match answer {
                    Action::Joined((_, responder), verdict) => {
                        responder.send(replicated.clone().map(|()| verdict))
                    }
                    Action::Synced((_, responder), verdict) => {
                        responder.send(replicated.clone().map(|()| verdict))
                    }
                    Action::Store(..) => {}
                }
                if count % ANSWERS_MAX == 0 {
                    yield_now().await;
                }
            }
        });
    }
}
