//! A coordinator on a virtual clock, for the cases and the random histories beside this file.

mod cases;
mod histories;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::*;
use crate::LaneState;
use crate::entry::{Change, Entry};

const SESSION_MS: u32 = 10_000;
const REBALANCE_MS: u32 = 30_000;

/// A coordinator with its lane's state, a clock, and the answers to numbered requests.
struct World {
    now: Duration,
    state: LaneState,
    coordinator: Coordinator<u32, u32>,
    group: Arc<str>,
    requests: u32,
    waiting: BTreeSet<u32>,
    joins: BTreeMap<u32, Result<Joined, Refusal>>,
    syncs: BTreeMap<u32, Result<Synced, Refusal>>,
}

fn joiner(id: &str, instance: Option<&str>, protocols: &[&str]) -> Join {
    let protocol = |name: &&str| Protocol {
        name: (*name).into(),
        metadata: name.as_bytes().into(),
    };
    Join {
        member: Member {
            id: id.into(),
            instance: instance.map(Into::into),
            session_timeout_ms: SESSION_MS,
            rebalance_timeout_ms: REBALANCE_MS,
            protocols: protocols.iter().map(protocol).collect(),
            ..Member::default()
        },
        protocol_type: CONSUMER.into(),
        takes_id_first: false,
        can_skip_assignment: false,
        random: 0,
    }
}

fn caller(joined: &Joined) -> Caller {
    Caller {
        member: joined.member.clone(),
        instance: None,
        generation: joined.generation,
    }
}

/// What leaders here assign.
fn share(member: &str, generation: i32) -> Arc<[u8]> {
    format!("{member}@{generation}").as_bytes().into()
}

impl World {
    fn new() -> Self {
        Self {
            now: Duration::ZERO,
            state: LaneState::default(),
            coordinator: Coordinator::load(Duration::ZERO, &Records::default()),
            group: "group".into(),
            requests: 0,
            waiting: BTreeSet::new(),
            joins: BTreeMap::new(),
            syncs: BTreeMap::new(),
        }
    }

    /// A stable group of `count` dynamic members, the leader first.
    fn stable(count: usize) -> (Self, Vec<Joined>) {
        let mut world = Self::new();
        let joins: Vec<_> = (0..count).map(|_| world.join_new()).collect();
        world.pass(100);
        let members: Vec<_> = joins.iter().map(|&join| world.joined(join)).collect();
        members.iter().for_each(|member| _ = world.sync(member));
        assert_eq!(world.phase(), Phase::Stable);
        (world, members)
    }

    fn request(&mut self) -> u32 {
        self.requests += 1;
        self.waiting.insert(self.requests);
        self.requests
    }

    fn join(&mut self, mut join: Join) -> u32 {
        let request = self.request();
        join.random = request.into();
        let records = self.state.kafka_groups();
        (self.coordinator).handle_join(self.now, records, &self.group, join, request);
        self.drain();
        request
    }

    fn join_new(&mut self) -> u32 {
        self.join(joiner("", None, &["range"]))
    }

    fn rejoin(&mut self, member: &Joined) -> u32 {
        self.join(joiner(&member.member, None, &["range"]))
    }

    fn joined(&self, request: u32) -> Joined {
        self.joins[&request].clone().unwrap()
    }

    fn sync(&mut self, joined: &Joined) -> u32 {
        let assign = |member: &Member| (member.id.clone(), share(&member.id, joined.generation));
        self.sync_with(joined, joined.members.iter().map(assign).collect())
    }

    fn sync_with(&mut self, joined: &Joined, assignments: Vec<(Arc<str>, Arc<[u8]>)>) -> u32 {
        let sync = Sync {
            caller: caller(joined),
            assignments,
            ..Sync::default()
        };
        let request = self.request();
        (self.coordinator).handle_sync(self.now, &self.group, sync, request);
        self.drain();
        request
    }

    fn beat(&mut self, joined: &Joined) -> Result<(), Refusal> {
        (self.coordinator).handle_heartbeat(self.now, &self.group, &caller(joined))
    }

    fn leave(&mut self, joined: &Joined) {
        (self.coordinator).handle_leave(self.now, &self.group, &[caller(joined)]);
        self.drain();
    }

    fn hang_up(&mut self, request: u32) {
        let is_it = |waiter: &u32| *waiter == request;
        (self.coordinator).handle_hangup(self.now, &self.group, is_it, is_it);
        self.drain();
    }

    fn pass(&mut self, ms: u32) {
        let until = self.now + Duration::from_millis(ms.into());
        while let Some(due) = self.coordinator.poll_deadline().filter(|due| *due <= until) {
            self.now = self.now.max(due);
            self.coordinator.handle_timeout(self.now);
            self.drain();
        }
        self.now = until;
    }

    /// Goes through a checkpoint, too.
    fn restart(&mut self) {
        let mut restored = LaneState::default();
        for chunk in self.state.clone().into_chunks() {
            restored.restore(&chunk).unwrap();
        }
        assert_eq!(restored, self.state);
        self.coordinator = Coordinator::load(self.now, restored.kafka_groups());
        self.waiting.clear();
    }

    fn description(&self) -> Description {
        let described = (self.coordinator).describe(self.state.kafka_groups(), &self.group);
        described.unwrap_or_default()
    }

    fn phase(&self) -> Phase {
        self.description().phase
    }

    fn stored(&self) -> Arc<Record> {
        let stored = self.state.kafka_groups().get(&self.group);
        stored.cloned().unwrap_or_default()
    }

    /// Checks on the way that each request is answered once, and only with what is stored.
    fn drain(&mut self) {
        while let Some(action) = self.coordinator.poll_action() {
            let stored = self.stored();
            match action {
                Action::Store(group, record) => {
                    let keeps_number = record.generation == stored.generation && record.assigned;
                    assert!(keeps_number || record.generation == stored.generation + 1);
                    let offers = |member: &Member| member.metadata(&record.protocol).is_some();
                    assert!(record.members.iter().all(offers), "{record:?}");
                    let change = Change::KafkaGroup { group, record };
                    let time_ms = self.requests.into();
                    let bytes = Entry { time_ms, change }.encode(Vec::new());
                    self.state.apply(&Entry::decode(&bytes).unwrap().0, 0);
                }
                Action::Joined(request, result) => {
                    assert!(self.waiting.remove(&request));
                    if let Ok(joined) = &result {
                        assert_eq!(joined.generation, stored.generation);
                        assert!(stored.members.iter().any(|it| it.id == joined.member));
                        assert_eq!(joined.members.is_empty(), joined.leader != joined.member);
                    }
                    self.joins.insert(request, result);
                }
                Action::Synced(request, result) => {
                    assert!(self.waiting.remove(&request));
                    if let Ok(synced) = &result {
                        let holds = |member: &Member| member.assignment == synced.assignment;
                        assert!(stored.assigned && stored.members.iter().any(holds));
                    }
                    self.syncs.insert(request, result);
                }
            }
        }
    }
}
