//! Whole clusters: real nodes on simulated disks, joined by a network that fails.
//!
//! No acknowledged write is lost, no reader sees a record that later vanishes or changes, a refused
//! write never appears, the replicas agree, and the cluster recovers once the faults stop.

mod bank;
mod catalog;
mod clients;
pub mod clocks;
mod faults;
pub mod healthy;
pub mod held;
mod limits;
mod machine;
mod network;
mod queues;
mod stable_offsets;
mod streams;
pub mod tables;
mod tails;

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use millrace_broker::api::Routing;
use millrace_broker::{LaneView, Shard};
use millrace_model::Offset;
use millrace_model::batch::Batch;
use millrace_runtime::Host;
use millrace_runtime::sim::{Crash, Process, Sim, SimDisk};
use millrace_state::cluster::NodeState;
use millrace_state::entry::Entry;
use millrace_state::topics::TopicChange;
use millrace_state::{Error, LaneId, NodeId, Placement, Topic};

use crate::client::{Client, Message};
use crate::planted::Planted;
use crate::tally::Tally;
use crate::world::World;
use clients::{History, define};
use machine::Machine;
use network::Wires;
use streams::Streams;

/// Far longer than an election, a catch-up and a change of members take together.
const RECOVERY_MAX: Duration = Duration::from_secs(40);

pub struct Cluster {
    world: Rc<World>,
    process: Process,
    wires: Rc<Wires>,
    machines: Vec<Machine>,
    /// The first so many machines have been started.
    member_count: Cell<usize>,
    /// The node that an operator has tried to remove.
    removed: Cell<Option<NodeId>>,
    topics: RefCell<Vec<Arc<Topic>>>,
    history: RefCell<History>,
    /// The nodes whose disks were made to stick, and until when that is put up with.
    stuck: RefCell<Vec<(NodeId, Duration)>>,
    has_io_errors: Cell<bool>,
    has_flipped: Cell<bool>,
    /// A node was wiped since the cluster last settled.
    is_weakened: Cell<bool>,
}

pub fn run(seed: u64, planted: Option<Planted>) -> Tally {
    run_with(seed, planted, async |cluster, clients| {
        cluster.live(clients, seed % 3 == 2).await
    })
}

pub fn run_limits(seed: u64, planted: Option<Planted>) -> Tally {
    run_with(seed, planted, async |cluster, clients| {
        cluster.live_with_limits(clients, seed).await
    })
}

pub fn run_queues(seed: u64, planted: Option<Planted>) -> Tally {
    run_with(seed, planted, Cluster::live_with_queues)
}

/// `live` gets a cluster that has not started, and a process for its clients.
fn run_with(
    seed: u64,
    planted: Option<Planted>,
    live: impl AsyncFnOnce(Rc<Cluster>, Process),
) -> Tally {
    let sim = Sim::new(seed);
    let world = Rc::new(World::new(&sim, planted));
    let wires = Wires::new(&world, sim.process());
    let machine = |id| Machine::new(NodeId(id), SimDisk::new(&sim), &world, &wires);
    let cluster = Rc::new(Cluster {
        machines: (1..=5).map(machine).collect(),
        world: world.clone(),
        process: sim.process(),
        wires,
        member_count: Cell::new(0),
        removed: Cell::new(None),
        topics: RefCell::default(),
        history: RefCell::default(),
        stuck: RefCell::default(),
        has_io_errors: Cell::new(false),
        has_flipped: Cell::new(false),
        is_weakened: Cell::new(false),
    });
    sim.block_on(live(cluster.clone(), sim.process()));
    for machine in &cluster.machines {
        machine.crash(Crash::Kill);
        world.tally.borrow_mut().add_disk(machine.disk.counters());
    }
    world.count("cluster: virtual seconds", sim.now().as_secs());
    world.tally.take()
}

pub fn run_bank(seed: u64, planted: Option<Planted>) -> Tally {
    run_with(seed, planted, Cluster::live_as_bank)
}

impl Cluster {
    async fn live(self: Rc<Self>, clients: Process, has_streams: bool) {
        let world = &self.world;
        self.form().await;
        clients.spawn(Box::pin(self.clone().run_plain_producer()));
        clients.spawn(Box::pin(self.clone().run_idempotent_producer()));
        clients.spawn(Box::pin(self.clone().run_reader()));
        clients.spawn(Box::pin(self.clone().run_committer()));
        clients.spawn(Box::pin(self.clone().run_administrator()));
        clients.spawn(Box::pin(self.clone().watch_leases()));
        let mut streams = None;
        if has_streams {
            let streams = streams.insert(Streams::create(&self).await);
            (0..3).for_each(|_| clients.spawn(Box::pin(streams.clone().run_client())));
        }
        match world.number(..8) {
            0..2 => self.damage_a_last_flush().await,
            2 => self.restart_a_bare_majority().await,
            3 => self.cut_power_during_writes().await,
            _ => {}
        }
        self.wires.fault_rarity.set(world.pick(&[0, 300, 50, 15]));
        for _ in 0..world.number(3..9) {
            world.sleep_ms(0..world.pick(&[50, 700, 1500])).await;
            self.strike().await;
        }
        world.sleep_ms(0..700).await;
        self.wires.fault_rarity.set(0);
        self.heal();
        self.settle().await;
        clients.kill();
        self.verify().await;
        if let Some(streams) = streams {
            streams.verify().await;
        }
        if !self.has_flipped.get() && world.one_in(8) {
            self.recover_by_force().await;
        }
    }

    /// Founds three or five nodes, or grows a single node with data into three.
    async fn form(&self) {
        let (founders, members) =
            self.world
                .pick(&[(3, 3), (3, 3), (3, 3), (3, 4), (5, 5), (1, 3)]);
        self.machines
            .iter()
            .for_each(|machine| machine.disk.set_latency(faults::DISK_LATENCY));
        if founders == 1 {
            self.world.count("cluster: grown from a single node", 1);
            self.member_count.set(1);
            self.machines[0].boot();
            self.create_topics().await;
            let place = self.topics.borrow()[0].partitions[0];
            ensure!(
                self.publish_once(place, true).await,
                "a single node refused a publish"
            );
            self.machines[0].stop().await;
        }
        let copies = self.world.pick(&[3, founders.max(3) as u8]);
        for machine in &self.machines {
            machine.copies.set(copies);
            machine.configure(founders);
        }
        self.member_count.set(members);
        self.heal();
        self.settle().await;
        self.create_topics().await;
    }

    async fn create_topics(&self) {
        self.topics.take();
        // Only a publish with `Acks::Leader` is answered at this durability.
        let persisted = ("durability", "persisted");
        for (name, change) in [
            ("kept", define(2, &[persisted])),
            (
                "brief",
                define(2, &[persisted, ("retention_bytes", "4096")]),
            ),
        ] {
            let topic = self.define_topic(name, change).await;
            self.topics.borrow_mut().push(topic);
        }
    }

    async fn change_topic(&self, name: &str, change: TopicChange) -> Result<Arc<Topic>, Error> {
        let name = name.to_owned();
        self.as_any_client(async move |client| client.change_topic(&name, change).await)
            .await
    }

    /// Tries until the change is acknowledged.
    async fn define_topic(&self, name: &str, change: TopicChange) -> Arc<Topic> {
        let attempt = async || {
            self.change_topic(name, change.clone())
                .await
                .map_err(|error| error.to_string())
        };
        self.eventually("defining a topic", attempt).await
    }

    /// Publishes through any node, and gives the offset of the batch's last record.
    async fn publish(&self, place: Placement, message: Message) -> Result<u64, Error> {
        self.as_client(Routing::Forward, async move |client| {
            client.publish(place, message).await
        })
        .await
    }

    fn now(&self) -> Duration {
        self.process.now()
    }

    fn members(&self) -> &[Machine] {
        &self.machines[..self.member_count.get()]
    }

    fn any_machine(&self) -> &Machine {
        &self.members()[self.world.number(..self.member_count.get() as u64) as usize]
    }

    /// Runs `work` on a shard of any node, as a client that dialled it would.
    async fn on_any_node<T: Send + 'static, F: Future<Output = Result<T, Error>> + 'static>(
        &self,
        work: impl FnOnce(Rc<Shard>) -> F,
    ) -> Result<T, Error> {
        let machine = self.any_machine();
        match (machine.life(), machine.shards()) {
            (Some(life), shards) if !shards.is_empty() => {
                life.run(work(self.world.pick(&shards))).await
            }
            _ => Err(Error::NotReady),
        }
    }

    /// Runs `work` as a client of any node.
    async fn as_client<T: Send + 'static>(
        &self,
        routing: Routing,
        work: impl AsyncFnOnce(Client) -> Result<T, Error> + 'static,
    ) -> Result<T, Error> {
        self.on_any_node(|shard| async move { work(Client::connect(shard, routing)).await })
            .await
    }

    /// As [`Cluster::as_client`], with a routing that the seed chooses.
    async fn as_any_client<T: Send + 'static>(
        &self,
        work: impl AsyncFnOnce(Client) -> Result<T, Error> + 'static,
    ) -> Result<T, Error> {
        self.as_client(self.world.routing(), work).await
    }

    async fn eventually<T>(&self, what: &str, attempt: impl AsyncFn() -> Result<T, String>) -> T {
        let deadline = self.now() + RECOVERY_MAX;
        loop {
            match attempt().await {
                Ok(value) => return value,
                Err(reason) => ensure!(self.now() < deadline, "{what} never succeeded: {reason}"),
            }
            self.reset_stuck_disks();
            self.world.sleep_ms(20..60).await;
        }
    }

    /// Waits until every node is ready and writable, and every group is where the catalog wants it.
    async fn settle(&self) {
        self.eventually("recovering", async || self.unsettled().map_or(Ok(()), Err))
            .await;
        self.is_weakened.set(false);
    }

    /// The running nodes that are members, with the first shard of each.
    fn serving(&self) -> Vec<(&Machine, Rc<Shard>)> {
        let firsts = self
            .members()
            .iter()
            .filter_map(|machine| Some((machine, machine.shards().first()?.clone())));
        let firsts: Vec<_> = firsts.collect();
        let newest = firsts
            .iter()
            .map(|(_, shard)| shard.catalog())
            .max_by_key(|catalog| catalog.version());
        let is_removed = |id| {
            newest
                .as_ref()
                .is_some_and(|catalog| catalog.cluster().removed.contains(&id))
        };
        firsts
            .into_iter()
            .filter(|(machine, _)| !is_removed(machine.id))
            .collect()
    }

    fn unsettled(&self) -> Option<String> {
        let members = self.members();
        if let Some(machine) = members.iter().find(|machine| machine.shards().is_empty()) {
            let refusal = machine
                .life()
                .and_then(|life| life.refusal.borrow().clone());
            return Some(format!(
                "node {} refused to start, or is slow to: {refusal:?}",
                machine.id
            ));
        }
        self.serving().into_iter().find_map(|(machine, shard)| {
            let (health, view, catalog) = (shard.health(), shard.cluster_status(), shard.catalog());
            let cluster = catalog.cluster();
            let is_placed = |group: LaneId| {
                let (epoch, copies) = cluster
                    .plan(group)
                    .map_or((0, cluster.nodes.len()), |plan| {
                        (plan.epoch, plan.nodes.len())
                    });
                let is_led = cluster
                    .plan(group)
                    .is_none_or(|plan| view.leader(group) == Some(plan.nodes[0]));
                view.leading(group).is_some_and(|leading| {
                    is_led
                        && leading.settled_epoch == Some(epoch)
                        && leading.in_sync.len() == copies
                })
            };
            let misplaced = catalog
                .lanes()
                .chain([LaneId::CATALOG])
                .find(|group| !is_placed(*group));
            let misplaced = misplaced.map(|group| {
                format!(
                    "{} is led by {:?} as {:?}, for {:?}",
                    group.describe(),
                    view.leader(group),
                    view.leading(group),
                    cluster.plan(group)
                )
            });
            let leaving = cluster
                .members(|standing| standing == NodeState::Leaving)
                .next();
            let reason = (health
                .not_ready
                .into_iter()
                .chain(health.not_writable)
                .chain(misplaced))
            .chain(leaving.map(|node| format!("node {node} is still leaving")))
            .chain(
                catalog
                    .has_intent()
                    .then(|| "a topic change is unfinished".into()),
            )
            .next();
            reason.map(|reason| format!("node {}: {reason}", machine.id))
        })
    }

    fn places(&self) -> Vec<Placement> {
        self.topics
            .borrow()
            .iter()
            .flat_map(|topic| topic.partitions.clone())
            .collect()
    }

    async fn publish_everywhere(&self) {
        for place in self.places() {
            let publish = async || {
                self.publish_once(place, true)
                    .await
                    .then_some(())
                    .ok_or(format!("{place:?}"))
            };
            self.eventually("publishing", publish).await;
        }
    }

    async fn verify(&self) {
        self.publish_everywhere().await;
        self.check_commits().await;
        self.eventually("agreeing", async || self.compare_replicas().await)
            .await;
    }

    async fn compare_replicas(&self) -> Result<(), String> {
        self.unsettled().map_or(Ok(()), Err)?;
        let serving = self.serving();
        let catalog = serving[0].1.catalog();
        for (machine, shard) in &serving {
            (shard.catalog().version() == catalog.version())
                .then_some(())
                .ok_or("a catalog lags")?;
            ensure!(
                shard.catalog() == catalog,
                "the catalog of node {} disagrees",
                machine.id
            );
        }
        for (name, exists) in &self.history.borrow().topics {
            ensure!(
                catalog.topic(name).is_ok() == *exists,
                "a change of topic {name} is lost or was refused"
            );
        }
        let shards = serving.iter().flat_map(|(machine, _)| machine.shards());
        let lanes: Vec<LaneView> = shards.flat_map(|shard| shard.lanes()).collect();
        for lane in lanes
            .iter()
            .filter(|lane| catalog.cluster().plan(lane.id).is_some())
        {
            let places = catalog.topics().flat_map(|topic| &topic.partitions);
            let mut planned = places.filter(|at| at.lane == lane.id);
            let state = lane.state();
            if !planned.all(|at| state.partitions().get(at.id).is_ok()) {
                return Err(format!("lane {} lacks a partition", lane.id));
            }
        }
        for id in catalog.lanes() {
            let replicas: Vec<_> = lanes.iter().filter(|lane| lane.id == id).collect();
            let is_level = replicas
                .iter()
                .all(|lane| lane.applied() == replicas[0].applied());
            if replicas.len() != catalog.cluster().copies() || !is_level {
                return Err(format!(
                    "lane {id} has {} replicas; level: {is_level}",
                    replicas.len()
                ));
            }
            ensure!(
                replicas
                    .iter()
                    .all(|lane| *lane.state() == *replicas[0].state()),
                "the replicas of lane {id} disagree"
            );
        }
        // A write that was still on its way may land during the reads.
        let end = |place: Placement| (place, self.history.borrow().end(place.id.0));
        for (place, end) in Vec::from_iter(self.places().into_iter().map(end)) {
            for lane in lanes.iter().filter(|lane| lane.id == place.lane) {
                self.check_records(lane, place, end).await?;
            }
        }
        Ok(())
    }

    /// Reads a partition whole from one replica's own disk.
    async fn check_records(
        &self,
        lane: &LaneView,
        place: Placement,
        end: u64,
    ) -> Result<(), String> {
        let (id, held) = (place.id.0, || {
            *lane.state().partitions().get(place.id).unwrap()
        });
        let extent = held().extent;
        ensure!(
            extent.end >= Offset(end),
            "records are lost: {place:?} ends at {}, below {end}",
            extent.end
        );
        ensure!(
            extent.start == Offset::ZERO || held().rules.retention_bytes.is_some(),
            "records are lost to a trim"
        );
        let mut offset = extent.start;
        while offset < extent.end {
            let entries = lane
                .log()
                .read(id, offset.0, 1 << 20)
                .await
                .map_err(|error| {
                    ensure!(self.has_flipped.get(), "a replica is unreadable: {error}");
                    error.to_string()
                })?;
            (held().extent.start <= offset)
                .then_some(())
                .ok_or("retention passed the read")?;
            ensure!(
                !entries.is_empty(),
                "records are lost: {place:?} has none from {offset}"
            );
            for data in &entries {
                let batch = Batch::parse(Entry::decode(data).unwrap().1).unwrap();
                ensure!(
                    batch.base_offset() <= offset.0,
                    "records are lost: {place:?} skips {offset}"
                );
                self.world
                    .count("client: records verified", batch.count().into());
                offset = Offset(self.history.borrow_mut().see_batch(id, &batch));
            }
        }
        Ok(())
    }

    /// Loses all but a minority for good, and goes on from that. The survivors were in sync, so
    /// only the lanes that none of them had may lose anything.
    async fn recover_by_force(&self) {
        // A copy that has moved away, and whose files are still there, would be a stale survivor.
        if !self.stuck.take().is_empty() {
            return;
        }
        self.world.sleep_ms(200..201).await;
        self.world.count("cluster: forced recoveries", 1);
        let mut survivors: Vec<NodeId> = self
            .serving()
            .iter()
            .map(|(machine, _)| machine.id)
            .collect();
        let kept = self.world.number(1..=(survivors.len() as u64 - 1) / 2) as usize;
        while survivors.len() > kept {
            survivors.remove(self.world.number(..survivors.len() as u64) as usize);
        }
        self.members()
            .iter()
            .for_each(|machine| machine.crash(Crash::PowerLoss));
        let machines = || {
            self.members()
                .iter()
                .filter(|machine| survivors.contains(&machine.id))
        };
        for machine in machines() {
            let setup = machine.setups(&machine.process()).remove(0);
            millrace_replication::cluster::recover(&setup, &survivors, true)
                .await
                .unwrap();
            machine.crash(Crash::PowerLoss);
            machine.boot();
        }
        let recovered = async || {
            let shard = machines()
                .find_map(|machine| machine.shards().first().cloned())
                .ok_or("not up")?;
            let (catalog, health) = (shard.catalog(), shard.health());
            let is_whole = catalog.cluster().nodes.len() == kept
                && !catalog.has_intent()
                && catalog.plan_replacement().is_none();
            (is_whole && health.not_writable.is_empty())
                .then_some(catalog)
                .ok_or(format!("{health:?}"))
        };
        let catalog = self.eventually("a forced recovery", recovered).await;
        let current = |topic: &Arc<Topic>| catalog.topic(&topic.name).unwrap().clone();
        let topics = self.topics.borrow().iter().map(current).collect();
        self.topics.replace(topics);
        self.publish_everywhere().await;

        // The others come back empty, and the cluster is whole again.
        for machine in self
            .members()
            .iter()
            .filter(|machine| !survivors.contains(&machine.id))
        {
            machine.wipe();
            machine.configure(0);
            machine.boot();
        }
        self.eventually("agreeing", async || self.compare_replicas().await)
            .await;
    }
}
