use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use proptest::prelude::*;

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

#[test]
fn members_that_start_together_share_the_first_generation() {
    let (world, members) = World::stable(3);
    assert!(members.iter().all(|member| member.generation == 1));
    assert_eq!(members[0].members.len(), 3);
    let shares = world
        .syncs
        .values()
        .map(|it| it.clone().unwrap().assignment);
    assert!(shares.eq(members.iter().map(|member| share(&member.member, 1))));
}

#[test]
fn a_stream_of_newcomers_cannot_put_off_the_first_generation() {
    let mut world = World::new();
    let first = world.join_new();
    for _ in 0..20 {
        world.join_new();
        world.pass(50);
    }
    assert_eq!(world.joined(first).members.len(), 21);
}

#[test]
fn the_shared_protocol_with_most_votes_wins() {
    let mut world = World::new();
    let leader = world.join(joiner("", None, &["own", "range", "sticky"]));
    world.join(joiner("", None, &["sticky", "range"]));
    world.join(joiner("", None, &["other", "sticky", "range"]));
    let stranger = world.join(joiner("", None, &["own", "other"]));
    assert_eq!(world.joins[&stranger], Err(Refusal::InconsistentProtocol));
    world.pass(100);
    assert_eq!(&*world.joined(leader).protocol, "sticky");
}

#[test]
fn a_session_ends_exactly_at_its_timeout() {
    let (mut world, members) = World::stable(2);
    world.pass(SESSION_MS - 1);
    assert_eq!(world.beat(&members[1]), Ok(()));
    world.pass(1);
    assert_eq!(world.beat(&members[0]), Err(Refusal::UnknownMember));
    assert_eq!(world.beat(&members[1]), Err(Refusal::Rebalancing));
    let join = world.rejoin(&members[1]);
    assert_eq!(world.joined(join).leader, members[1].member);
}

#[test]
fn a_member_that_beats_but_never_rejoins_is_dropped_at_the_rebalance_timeout() {
    let (mut world, members) = World::stable(1);
    let newcomer = world.join_new();
    for _ in 0..REBALANCE_MS / 1000 {
        assert_eq!(world.beat(&members[0]), Err(Refusal::Rebalancing));
        assert!(world.waiting.contains(&newcomer));
        world.pass(1000);
    }
    assert_eq!(world.joined(newcomer).members.len(), 1);
}

#[test]
fn a_leader_that_beats_but_never_assigns_is_dropped_at_the_rebalance_timeout() {
    let mut world = World::new();
    let joins = [world.join_new(), world.join_new()];
    world.pass(100);
    let [leader, follower] = joins.map(|join| world.joined(join));
    let sync = world.sync(&follower);
    for _ in 0..REBALANCE_MS / 1000 {
        assert_eq!(world.beat(&leader), Ok(()));
        world.pass(1000);
    }
    assert_eq!(world.syncs[&sync], Err(Refusal::Rebalancing));
    assert_eq!(world.beat(&leader), Err(Refusal::UnknownMember));
}

#[test]
fn only_the_leader_or_new_metadata_makes_a_stable_group_rebalance() {
    let (mut world, members) = World::stable(2);
    let repeat = world.rejoin(&members[1]);
    assert_eq!(world.joined(repeat), members[1]);
    world.rejoin(&members[0]);
    assert_eq!(world.phase(), Phase::Joining);

    let (mut world, members) = World::stable(2);
    world.join(joiner(&members[1].member, None, &["sticky", "range"]));
    assert_eq!(world.phase(), Phase::Joining);
}

#[test]
fn an_absent_static_member_stays_in_the_generation_but_does_not_lead_it() {
    let mut world = World::new();
    let mut join = joiner("", Some("a"), &["range"]);
    join.member.session_timeout_ms = 10 * REBALANCE_MS;
    let join = world.join(join);
    world.pass(100);
    world.sync(&world.joined(join));
    let newcomer = world.join_new();
    world.pass(REBALANCE_MS);
    assert_eq!(world.joined(newcomer).members.len(), 2);
}

#[test]
fn a_restart_renews_every_session_and_keeps_the_generation() {
    let (mut world, members) = World::stable(2);
    world.pass(SESSION_MS - 1);
    world.restart();
    world.pass(SESSION_MS - 1);
    assert_eq!(world.beat(&members[0]), Ok(()));
    world.pass(1);
    assert_eq!(world.beat(&members[0]), Err(Refusal::Rebalancing));
}

#[test]
fn an_id_that_is_given_out_is_good_for_one_group_and_one_session() {
    let mut world = World::new();
    let take_id = |world: &mut World| {
        let mut join = joiner("", None, &["range"]);
        join.takes_id_first = true;
        let request = world.join(join);
        match world.joins[&request].clone() {
            Err(Refusal::MemberIdRequired { id }) => id,
            other => panic!("{other:?}"),
        }
    };
    let is_refused = |world: &mut World, id: &str| {
        let request = world.join(joiner(id, None, &["range"]));
        world.joins.get(&request) == Some(&Err(Refusal::UnknownMember))
    };
    let late = take_id(&mut world);
    world.pass(SESSION_MS);
    assert!(is_refused(&mut world, &late));
    let ids: Vec<_> = (0..=PENDING_IDS_MAX).map(|_| take_id(&mut world)).collect();
    assert!(is_refused(&mut world, &ids[0]));
    assert!(!is_refused(&mut world, &ids[1]));
    world.group = "another".into();
    assert!(is_refused(&mut world, &ids[2]));
}

#[test]
fn bytes_are_limited_for_a_group_and_a_lane_and_come_back_when_members_go() {
    let mut world = World::new();
    let mut heavy = joiner("", None, &[]);
    heavy.member.protocols = Arc::new([Protocol {
        name: "range".into(),
        metadata: vec![0; GROUP_BYTES_MAX - 1024].into(),
    }]);
    let mut refusal = |group: &str| {
        world.group = group.into();
        let request = world.join(heavy.clone());
        world.joins.remove(&request).map(Result::unwrap_err)
    };
    let (group_full, lane_full) = (Some(Refusal::GroupFull), Some(Refusal::CoordinatorFull));
    let refusals = ["a", "a", "b", "c", "d", "e"].map(&mut refusal);
    assert_eq!(refusals, [None, group_full, None, None, None, lane_full]);
    world.group = "a".into();
    world.hang_up(1);
    world.group = "e".into();
    let request = world.join(heavy);
    assert!(world.waiting.contains(&request));
}

#[test]
fn assignments_past_the_limit_are_refused_and_the_group_starts_over() {
    let mut world = World::new();
    let join = world.join_new();
    world.pass(100);
    let leader = world.joined(join);
    let huge = vec![(leader.member.clone(), vec![0; GROUP_BYTES_MAX].into())];
    let sync = world.sync_with(&leader, huge);
    assert_eq!(world.syncs[&sync], Err(Refusal::GroupFull));
    assert_eq!(world.phase(), Phase::Joining);
}

#[test]
fn live_groups_are_refused_past_their_limit_and_empty_ones_make_way() {
    let mut world = World::new();
    let mut join = |number: usize| {
        world.group = number.to_string().into();
        world.join_new()
    };
    let joins: Vec<_> = (0..=GROUPS_MAX).map(&mut join).collect();
    assert_eq!(world.waiting.len(), GROUPS_MAX);
    assert_eq!(
        world.joins[&joins[GROUPS_MAX]],
        Err(Refusal::CoordinatorFull)
    );

    let mut records = Records::default();
    for number in 0..=EMPTY_GROUPS_MAX {
        records.store(&number.to_string().into(), &Arc::default(), number as i64);
    }
    assert_eq!(records.iter().count(), EMPTY_GROUPS_MAX);
    assert!(records.get("0").is_none());
}

#[derive(Clone, Debug)]
enum Move {
    /// Joins or syncs, whichever a sound client would do next.
    Advance,
    Join {
        forgets_id: bool,
        protocols: usize,
    },
    Sync,
    Leave,
    HangUp,
    Pass(u32),
    Restart,
}

#[derive(Default)]
struct Client {
    instance: Option<String>,
    id: Arc<str>,
    joined: Option<Joined>,
    synced: Option<Synced>,
    request: Option<u32>,
}

impl Client {
    fn act(&mut self, world: &mut World, step: &Move) {
        const PROTOCOLS: [&[&str]; 4] = [&["a", "b"], &["b", "a"], &["a"], &["b"]];
        self.collect(world);
        match (step, self.joined.clone()) {
            (Move::Advance, _) if self.request.is_some() => {}
            (Move::Advance, Some(joined)) if self.synced.is_some() => {
                if let Err(refusal) = world.beat(&joined) {
                    self.fall_back(&refusal);
                }
            }
            (Move::Advance | Move::Sync, Some(joined)) => self.request = Some(world.sync(&joined)),
            (Move::Advance, None) => self.join(world, PROTOCOLS[0]),
            (
                Move::Join {
                    forgets_id,
                    protocols,
                },
                _,
            ) => {
                if *forgets_id {
                    self.id = Arc::default();
                }
                self.join(world, PROTOCOLS[*protocols]);
            }
            (Move::Leave, Some(joined)) => world.leave(&joined),
            (Move::HangUp, _) => self.request.into_iter().for_each(|it| world.hang_up(it)),
            (Move::Pass(ms), _) => world.pass(*ms),
            (Move::Restart, _) => world.restart(),
            (Move::Sync | Move::Leave, None) => {}
        }
    }

    fn join(&mut self, world: &mut World, protocols: &[&str]) {
        let mut join = joiner(&self.id, self.instance.as_deref(), protocols);
        join.takes_id_first = world.requests.is_multiple_of(2);
        join.can_skip_assignment = world.requests.is_multiple_of(3);
        (self.joined, self.synced) = (None, None);
        self.request = Some(world.join(join));
    }

    fn collect(&mut self, world: &mut World) {
        let Some(request) = self.request.take_if(|it| !world.waiting.contains(it)) else {
            return;
        };
        match (world.joins.remove(&request), world.syncs.remove(&request)) {
            (Some(Ok(joined)), _) => (self.id, self.joined) = (joined.member.clone(), Some(joined)),
            (_, Some(Ok(synced))) => self.synced = Some(synced),
            (Some(Err(refusal)), _) | (_, Some(Err(refusal))) => self.fall_back(&refusal),
            (None, None) => self.fall_back(&Refusal::Rebalancing),
        }
    }

    fn fall_back(&mut self, refusal: &Refusal) {
        (self.joined, self.synced) = (None, None);
        match refusal {
            Refusal::MemberIdRequired { id } => self.id = id.clone(),
            Refusal::UnknownMember | Refusal::FencedInstance => self.id = Arc::default(),
            _ => {}
        }
    }
}

fn moves() -> impl Strategy<Value = Vec<(usize, Move)>> {
    let join = |(forgets_id, protocols)| Move::Join {
        forgets_id,
        protocols,
    };
    let step = prop_oneof![
        24 => Just(Move::Advance),
        3 => (any::<bool>(), 0..4usize).prop_map(join),
        1 => Just(Move::Sync),
        1 => Just(Move::Leave),
        1 => Just(Move::HangUp),
        4 => (0..300u32).prop_map(Move::Pass),
        1 => (0..2 * REBALANCE_MS).prop_map(Move::Pass),
        1 => Just(Move::Restart),
    ];
    prop::collection::vec((0..4usize, step), 0..150)
}

fn play(moves: &[(usize, Move)]) -> (World, Vec<Client>) {
    let mut world = World::new();
    let client = |number| Client {
        instance: (number < 2).then(|| format!("static{number}")),
        ..Client::default()
    };
    let mut clients: Vec<_> = (0..4).map(client).collect();
    for (client, step) in moves {
        clients[*client].act(&mut world, step);
        let members = world.description().record.members;
        let instances: Vec<_> = members.iter().flat_map(|it| &it.instance).collect();
        assert_eq!(BTreeSet::from_iter(&instances).len(), instances.len());
    }
    (world, clients)
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: prop::test_runner::RngSeed::Fixed(4),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn after_any_history_sound_clients_settle_in_one_generation(moves in moves()) {
        let (mut world, mut clients) = play(&moves);
        for _ in 0..100 {
            clients.iter_mut().for_each(|client| client.act(&mut world, &Move::Advance));
            world.pass(1000);
        }
        let stored = world.stored();
        prop_assert_eq!(world.phase(), Phase::Stable);
        prop_assert_eq!(stored.members.len(), clients.len());
        let mut shares = BTreeSet::new();
        for client in &clients {
            prop_assert_eq!(client.joined.as_ref().unwrap().generation, stored.generation);
            let share = &client.synced.as_ref().unwrap().assignment;
            let generation = format!("@{}", stored.generation);
            prop_assert!(share.ends_with(generation.as_bytes()) && shares.insert(share));
        }
    }

    #[test]
    fn after_any_history_silence_answers_every_request_and_empties_the_group(moves in moves()) {
        let (mut world, _) = play(&moves);
        world.pass(3 * REBALANCE_MS);
        prop_assert!(world.waiting.is_empty());
        prop_assert_eq!(world.coordinator.poll_deadline(), None);
        prop_assert!(world.stored().members.is_empty());
    }

    #[test]
    fn any_bytes_can_be_read_as_a_subscription_or_assignment(
        bytes in prop::collection::vec(prop_oneof![4 => 0..3u8, 1 => any::<u8>()], 0..40),
    ) {
        let protocol = Protocol { name: "range".into(), metadata: bytes[..].into() };
        let (protocols, assignment) = ([protocol].into(), bytes[..].into());
        let member = Member { protocols, assignment, ..Member::default() };
        prop_assert!(member.topics().unwrap_or_default().len() <= bytes.len() / 2);
        prop_assert!(member.partitions().unwrap_or_default().len() <= bytes.len() / 6);
    }
}
