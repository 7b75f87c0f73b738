//! The members of a Wire v2 group and of a Kafka group, who come, commit, leave and vanish.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use millrace_broker::api::{
    Claim, CommitOffsets, Committer, GetGroupStatus, Heartbeat, JoinGroup, JoinKafkaGroup,
    KafkaHeartbeat, LeaveGroup, LeaveKafkaGroup, MemberError, SyncGroup, SyncKafkaGroup,
};
use millrace_state::kafka_groups::{self, Join, Protocol, Refusal, Sync};
use millrace_state::{Error, GroupError, GroupProtocol, Placement};

use super::connection::{ADMIN, Broker, HungUp, send, served};
use crate::client::Client;

const TOPIC: &str = "shared";
const PARTITIONS: u8 = 6;
/// Of a Kafka member's session, and of a rebalance.
const KAFKA_TIMEOUT_MS: u32 = 1000;

/// What a member knows of itself. A new one has no id.
#[derive(Default)]
struct Member {
    id: String,
    generation: u64,
    partitions: Vec<u8>,
    is_assigned: bool,
}

pub struct Group {
    broker: Rc<Broker>,
    name: &'static str,
    protocol: GroupProtocol,
    partitions: Vec<Placement>,
    /// By generation and partition.
    owners: RefCell<BTreeMap<(u64, u8), String>>,
    /// The newest that any member has been told of.
    generation: Cell<u64>,
    last_offset: Cell<u64>,
    refused_offsets: RefCell<BTreeSet<u64>>,
    /// Members that left or vanished, and when each must be gone.
    departures: RefCell<Vec<(String, Duration)>>,
}

impl Member {
    fn claim(&self) -> Claim {
        Claim {
            topic: Some(TOPIC.into()),
            member: self.id.clone(),
            generation: self.is_assigned.then_some(self.generation),
        }
    }

    fn kafka(&self) -> kafka_groups::Caller {
        kafka_groups::Caller {
            member: self.id.as_str().into(),
            instance: None,
            generation: self.generation as i32,
        }
    }
}

impl Group {
    pub async fn create_both(broker: &Rc<Broker>) -> [Rc<Self>; 2] {
        let topic = broker.add_topic(TOPIC, PARTITIONS.into(), &[]).await;
        [
            ("wire", GroupProtocol::Wire),
            ("kafka", GroupProtocol::Kafka),
        ]
        .map(|(name, protocol)| {
            Rc::new(Self {
                broker: broker.clone(),
                name,
                protocol,
                partitions: topic.partitions.clone(),
                owners: RefCell::default(),
                generation: Cell::new(0),
                last_offset: Cell::new(0),
                refused_offsets: RefCell::default(),
                departures: RefCell::default(),
            })
        })
    }

    fn count(&self, wire: &'static str, kafka: &'static str) {
        let is_wire = self.protocol == GroupProtocol::Wire;
        self.broker
            .world
            .count(if is_wire { wire } else { kafka }, 1);
    }

    /// How long a silent member may stay.
    fn timeout(&self) -> Duration {
        Duration::from_secs(1)
            + match self.protocol {
                GroupProtocol::Wire => {
                    self.broker.nodes[0][0]
                        .api()
                        .options()
                        .group_session_timeout
                }
                _ => 2 * Duration::from_millis(KAFKA_TIMEOUT_MS.into()),
            }
    }

    pub async fn run_member(self: Rc<Self>) {
        let (broker, mut member) = (&self.broker, Member::default());
        let step = async |client: &Client| {
            let choice = broker.world.number(..60);
            match choice {
                _ if !member.is_assigned => self.join(client, &mut member).await?,
                0 => self.note_departure(&mut member, self.timeout()),
                1..4 => {
                    let leave = self.leave(client, &member);
                    let left = broker.attempt(client, "hang-ups: leaves", leave).await;
                    let delay = if left.is_ok() {
                        Duration::ZERO
                    } else {
                        self.timeout()
                    };
                    self.note_departure(&mut member, delay);
                    left?;
                }
                // A Kafka rebalance waits for every member, so only one that stalls falls behind.
                4..7 if self.protocol == GroupProtocol::Kafka => {
                    broker
                        .world
                        .sleep_ms(..2 * u64::from(KAFKA_TIMEOUT_MS))
                        .await;
                    let commit = self.commit(client, &member);
                    broker.attempt(client, "hang-ups: commits", commit).await?
                }
                4..30 => {
                    broker
                        .attempt(client, "hang-ups: commits", self.commit(client, &member))
                        .await?
                }
                _ => {
                    broker
                        .attempt(
                            client,
                            "hang-ups: heartbeats",
                            self.heartbeat(client, &mut member),
                        )
                        .await?
                }
            }
            if choice % 8 == 0 {
                self.check_departures().await;
            }
            Ok(())
        };
        broker.repeat(ADMIN, step).await;
    }

    async fn join(&self, client: &Client, member: &mut Member) -> Result<(), HungUp> {
        if self.protocol == GroupProtocol::Kafka {
            return self.join_kafka(client, member).await;
        }
        let (group, is_new, mut claim) = (self.name, member.id.is_empty(), member.claim());
        if is_new {
            // The broker adds only four digits, so it could give a new member an old one's id.
            claim.member = self.broker.world.number(..).to_string();
        }
        let claim = &claim;
        let join = async {
            match is_new {
                true => {
                    send(
                        client,
                        JoinGroup {
                            group,
                            claim,
                            filter: None,
                        },
                    )
                    .await
                }
                false => send(client, SyncGroup { group, claim }).await,
            }
        };
        let joined = self
            .broker
            .attempt(client, "hang-ups: Wire joins", join)
            .await?;
        (member.id, member.generation) = (joined.member, joined.generation);
        self.assign(
            member,
            joined
                .assignment
                .iter()
                .map(|(_, number)| *number as u8)
                .collect(),
        );
        Ok(())
    }

    async fn join_kafka(&self, client: &Client, member: &mut Member) -> Result<(), HungUp> {
        let (broker, group) = (&self.broker, Arc::<str>::from(self.name));
        let join = Join {
            member: kafka_groups::Member {
                id: member.id.as_str().into(),
                session_timeout_ms: KAFKA_TIMEOUT_MS,
                rebalance_timeout_ms: KAFKA_TIMEOUT_MS,
                protocols: [Protocol {
                    name: "turns".into(),
                    metadata: [].into(),
                }]
                .into(),
                ..Default::default()
            },
            protocol_type: "simulated".into(),
            takes_id_first: broker.world.one_in(2),
            can_skip_assignment: false,
            random: broker.world.number(..).into(),
        };
        let join = client.caller.send(JoinKafkaGroup {
            group: group.clone(),
            join,
        });
        let joined = broker
            .attempt(client, "hang-ups: Kafka joins", join)
            .await?;
        let Some(joined) = follow(member, joined) else {
            return Ok(());
        };
        (member.id, member.generation) = (joined.member.to_string(), joined.generation as u64);
        self.generation
            .update(|newest| newest.max(member.generation));
        // Each generation has other shares, so that one from an older generation collides.
        let share = |(index, of): (usize, &kafka_groups::Member)| {
            let owner = |number: &u8| {
                (usize::from(*number) + joined.generation as usize) % joined.members.len()
            };
            (
                of.id.clone(),
                (0..PARTITIONS).filter(|it| owner(it) == index).collect(),
            )
        };
        let sync = Sync {
            caller: member.kafka(),
            assignments: joined.members.iter().enumerate().map(share).collect(),
            ..Sync::default()
        };
        broker.world.sleep_ms(..20).await;
        let sync = client.caller.send(SyncKafkaGroup { group, sync });
        let synced = broker
            .attempt(client, "hang-ups: Kafka syncs", sync)
            .await?;
        if let Some(synced) = follow(member, synced) {
            self.assign(member, synced.assignment.to_vec());
        }
        Ok(())
    }

    fn assign(&self, member: &mut Member, partitions: Vec<u8>) {
        let (id, generation) = (&member.id, member.generation);
        for number in &partitions {
            let other = self
                .owners
                .borrow_mut()
                .insert((generation, *number), id.clone());
            ensure!(
                other.as_ref().is_none_or(|other| other == id),
                "{id} and {other:?} both own partition {number} in generation {generation}"
            );
        }
        self.generation.update(|newest| newest.max(generation));
        (member.partitions, member.is_assigned) = (partitions, true);
        self.count("groups: Wire assignments", "groups: Kafka assignments");
    }

    async fn heartbeat(&self, client: &Client, member: &mut Member) {
        let (group, caller) = (self.name, &client.caller);
        if self.protocol == GroupProtocol::Kafka {
            let beat = caller
                .send(KafkaHeartbeat {
                    group,
                    member: member.kafka(),
                })
                .await;
            return follow(member, beat).unwrap_or_default();
        }
        match caller
            .send(Heartbeat {
                group,
                claim: &member.claim(),
            })
            .await
        {
            Err(Error::Group(GroupError::GenerationMismatch { .. })) => member.is_assigned = false,
            result => _ = served("a heartbeat", result),
        }
    }

    async fn commit(&self, client: &Client, member: &Member) {
        if member.partitions.is_empty() {
            return;
        }
        let place = self.partitions[usize::from(self.broker.world.pick(&member.partitions))];
        self.last_offset.update(|last| last + 1);
        let (group, offset, claim) = (self.name, self.last_offset.get(), member.claim());
        let is_fenced = member.generation < self.generation.get();
        let committer = match self.protocol {
            GroupProtocol::Wire => Committer::Wire(&claim),
            _ => Committer::Kafka(member.kafka()),
        };
        let offsets = served("a look-up", client.offsets(place, offset));
        let least = match client
            .caller
            .send(CommitOffsets {
                group,
                committer,
                offsets,
            })
            .await
        {
            Err(
                MemberError::Refused(
                    Refusal::IllegalGeneration | Refusal::UnknownMember | Refusal::Rebalancing,
                )
                | MemberError::Other(Error::Group(GroupError::GenerationMismatch { .. })),
            ) => {
                self.refused_offsets.borrow_mut().insert(offset);
                if is_fenced {
                    self.count(
                        "groups: Wire commits fenced",
                        "groups: Kafka commits fenced",
                    );
                }
                None
            }
            result => {
                served("a member's commit", result);
                ensure!(
                    !is_fenced,
                    "{} committed in the old generation {}",
                    member.id,
                    member.generation
                );
                self.count("groups: Wire commits", "groups: Kafka commits");
                Some(offset)
            }
        };
        let stored = served(
            "a read of commits",
            self.broker
                .connect(ADMIN)
                .committed(group, Some(place))
                .await,
        );
        let stored = stored.first().map(|it| it.commit.offset.0);
        ensure!(
            stored >= least,
            "{group} committed {offset}, and has {stored:?}"
        );
        ensure!(
            stored.is_none_or(|it| !self.refused_offsets.borrow().contains(&it)),
            "{group} has the refused commit {stored:?}"
        );
    }

    async fn leave(&self, client: &Client, member: &Member) {
        let group = self.name;
        match self.protocol {
            GroupProtocol::Wire => {
                let claim = &Claim {
                    generation: None,
                    ..member.claim()
                };
                send(client, LeaveGroup { group, claim }).await;
            }
            _ => {
                _ = send(
                    client,
                    LeaveKafkaGroup {
                        group,
                        members: vec![member.kafka()],
                    },
                )
                .await
            }
        }
        self.count("groups: Wire leaves", "groups: Kafka leaves");
    }

    fn note_departure(&self, member: &mut Member, delay: Duration) {
        let due = self.broker.world.now() + delay;
        self.departures
            .borrow_mut()
            .push((std::mem::take(member).id, due));
    }

    /// Gives the number of members.
    async fn check_departures(&self) -> usize {
        let (now, group) = (self.broker.world.now(), self.name);
        let client = self.broker.connect(ADMIN);
        let view = match client.caller.send(GetGroupStatus { group }).await {
            Err(Error::Group(GroupError::NotFound)) => None,
            status => served("a group's status", status).view,
        };
        let members = view.map(|view| view.members).unwrap_or_default();
        for (id, _) in self
            .departures
            .borrow_mut()
            .extract_if(.., |(_, due)| *due < now)
        {
            ensure!(
                members.iter().all(|it| it.id != id),
                "{id} has gone, and is still in {group}"
            );
            self.count(
                "groups: Wire departures verified",
                "groups: Kafka departures verified",
            );
        }
        members.len()
    }

    /// Every member has vanished, also those that hung up before they learnt their ids.
    pub async fn check_empties(&self) {
        let world = &self.broker.world;
        let deadline = world.now() + self.timeout();
        while self.check_departures().await > 0 {
            ensure!(
                world.now() < deadline,
                "the members of {} outlast their timeout",
                self.name
            );
            world.sleep_ms(300..301).await;
        }
    }
}

/// Does what a refusal tells a Kafka member to do.
fn follow<T>(member: &mut Member, result: Result<T, MemberError>) -> Option<T> {
    match result {
        Err(MemberError::Refused(Refusal::MemberIdRequired { id })) => member.id = id.to_string(),
        Err(MemberError::Refused(Refusal::UnknownMember)) => member.id.clear(),
        Err(MemberError::Refused(Refusal::Rebalancing | Refusal::IllegalGeneration)) => {}
        result => return Some(served("a Kafka member's request", result)),
    }
    member.is_assigned = false;
    None
}
