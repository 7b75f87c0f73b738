//! Random histories of clients that join, stall, hang up and restart, while the broker restarts too.

use proptest::prelude::*;

use super::*;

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
