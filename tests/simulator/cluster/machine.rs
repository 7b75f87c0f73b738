//! One node of a simulated cluster: its disk, its configuration, and the life that it has now.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use millrace_broker::Shard;
use millrace_replication::cluster::{Network, ShardSetup};
use millrace_replication::{Responder, Usage};
use millrace_runtime::disk::Disk;
use millrace_runtime::sim::{Crash, Process, SimDisk};
use millrace_runtime::{Host, Task};
use millrace_shards::{ClusterOptions, Options};
use millrace_state::{Error, NodeId};

use super::network::{Event, Port, Wires};
use crate::node;
use crate::planted::LyingDisk;
use crate::world::World;

/// A process that SIGSTOP can hold.
#[derive(Clone)]
pub struct Pausable {
    pub process: Process,
    pub resumes: Rc<Cell<Duration>>,
}

impl Host for Pausable {
    fn now(&self) -> Duration {
        self.process.now()
    }

    fn wall_ms(&self) -> i64 {
        self.process.wall_ms()
    }

    fn random(&self) -> u64 {
        self.process.random()
    }

    fn sleep(&self, duration: Duration) -> Task<()> {
        self.process.sleep(duration)
    }

    fn spawn(&self, mut task: Task<()>) {
        let (host, mut pause) = (self.clone(), None);
        self.process.spawn(Box::pin(poll_fn(move |cx| {
            let left = host.resumes.get().saturating_sub(host.now());
            if !left.is_zero()
                && pause
                    .insert(host.sleep(left))
                    .as_mut()
                    .poll(cx)
                    .is_pending()
            {
                return Poll::Pending;
            }
            task.as_mut().poll(cx)
        })));
    }
}

pub struct Life {
    pub host: Pausable,
    /// Empty until they have all opened.
    pub shards: RefCell<Vec<Rc<Shard>>>,
    /// Why it did not start.
    pub refusal: RefCell<Option<String>>,
}

impl Life {
    /// Runs `work` as a task of this life. If that ends first, the outcome is unknown.
    pub async fn run<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T, Error>> + 'static,
    ) -> Result<T, Error> {
        let (responder, answer) = Responder::local();
        self.host
            .spawn(Box::pin(async move { responder.send(work.await) }));
        answer.await
    }
}

pub struct Machine {
    pub id: NodeId,
    pub disk: SimDisk,
    pub cluster: RefCell<Option<ClusterOptions>>,
    /// The replication factor that it is configured with.
    pub copies: Cell<u8>,
    /// Its `store.max_size` from the next start on.
    pub store_bytes_max: Cell<Option<u64>>,
    life: RefCell<Option<Rc<Life>>>,
    world: Rc<World>,
    wires: Rc<Wires>,
}

impl Machine {
    pub fn new(id: NodeId, disk: SimDisk, world: &Rc<World>, wires: &Rc<Wires>) -> Self {
        node::format(world, &disk);
        Self {
            id,
            disk,
            cluster: RefCell::default(),
            copies: Cell::new(3),
            store_bytes_max: Cell::new(None),
            life: RefCell::default(),
            world: world.clone(),
            wires: wires.clone(),
        }
    }

    /// Gives it a `[cluster]` section, as one of `founders` or as a node that joins them.
    pub fn configure(&self, founders: u32) {
        let peers = (1..=founders).map(|id| (NodeId(id), id.to_string()));
        let is_founder = self.id.0 <= founders;
        self.cluster.replace(Some(ClusterOptions {
            protocol_max: millrace_shards::PROTOCOL_MAX,
            node_id: self.id,
            advertise: self.id.to_string(),
            peers: peers.filter(|_| is_founder).collect(),
            join: (1..=5)
                .filter(|id| !is_founder && *id != self.id.0)
                .map(|id| id.to_string())
                .collect(),
            replication_factor: Some(self.copies.get()),
            catch_up_bytes: self.world.pick(&[0, 0, 64 << 10, 1 << 30]),
        }));
    }

    pub fn life(&self) -> Option<Rc<Life>> {
        self.life
            .borrow()
            .clone()
            .filter(|life| life.host.process.is_alive())
    }

    /// Empty unless it is running.
    pub fn shards(&self) -> Vec<Rc<Shard>> {
        self.life()
            .map(|life| life.shards.borrow().clone())
            .unwrap_or_default()
    }

    /// What each shard of a new life is given.
    pub fn setups(&self, host: &Pausable) -> Vec<ShardSetup> {
        let mut options = Options {
            cores: (0..self.world.pick(&[1, 1, 1, 1, 2])).collect(),
            cluster: self.cluster.borrow().clone(),
            store_bytes_max: self.store_bytes_max.get(),
            ..node::small_options(&self.world)
        };
        if options.store_bytes_max.is_some() {
            // So that a small limit leaves room for records, beside each lane's reserve.
            (options.segment_bytes, options.flush_bytes_max) = (16 << 10, 8 << 10);
        }
        let options = Arc::new(options);
        let layout = node::layout(&self.disk)
            .unwrap_or_else(|error| violation!("node {}: {error}", self.id));
        let disk: Rc<dyn Disk> = match self.world.planted {
            Some(planted) => Rc::new(LyingDisk(self.disk.disk(), planted)),
            None => self.disk.disk(),
        };
        let port: Rc<dyn Network> = Rc::new(Port {
            wires: self.wires.clone(),
            node: self.id,
            process: host.process.clone(),
        });
        let usage = Usage::new(&options);
        usage.measure(&layout, |dir| self.disk.bytes_under(dir));
        let setup = |index| ShardSetup {
            index,
            host: Rc::new(host.clone()),
            disk: disk.clone(),
            network: options.cluster.as_ref().map(|_| port.clone()),
            options: options.clone(),
            layout: layout.clone(),
            usage: usage.clone(),
        };
        (0..options.cores.len()).map(setup).collect()
    }

    pub fn process(&self) -> Pausable {
        Pausable {
            process: self.disk.boot(),
            resumes: Rc::default(),
        }
    }

    /// Starts it, unless it is running.
    pub fn boot(&self) {
        if self.life().is_some() {
            return;
        }
        tracing::debug!(node = self.id.0, "BOOT");
        self.wires.unplug(self.id, false);
        let life = Rc::new(Life {
            host: self.process(),
            shards: RefCell::default(),
            refusal: RefCell::default(),
        });
        self.life.replace(Some(life.clone()));
        let (setups, wires, id) = (self.setups(&life.host), self.wires.clone(), self.id);
        life.host.clone().spawn(Box::pin(async move {
            if let Err(error) = serve(&life, setups, &wires, id).await {
                life.refusal.replace(Some(error.to_string()));
            }
        }));
    }

    pub fn crash(&self, crash: Crash) {
        tracing::debug!(node = self.id.0, ?crash, "CRASH");
        for shard in self.shards() {
            let metrics = shard.metrics();
            let installed = metrics.iter().find(|it| it.name == "snapshots_installed");
            self.world
                .count("cluster: snapshots installed", installed.unwrap().value);
            for lane in shard.lanes() {
                self.world.tally.borrow_mut().add_log(lane.log().stats());
            }
        }
        self.wires.unplug(self.id, crash == Crash::Kill);
        self.life.take();
        self.disk.crash(crash);
    }

    /// A clean stop: hand over, flush, close.
    pub async fn stop(&self) {
        let (Some(life), shards) = (self.life(), self.shards()) else {
            return;
        };
        let host = life.host.clone();
        let stopping = life.run(async move {
            shards.iter().for_each(|shard| shard.begin_stopping());
            while shards.iter().any(|shard| shard.handovers_left() > 0) {
                host.sleep(Duration::from_millis(5)).await;
            }
            for shard in &shards {
                shard.close_lanes().await;
            }
            match shards.first() {
                Some(first) => first.close_catalog().await,
                None => Ok(()),
            }
        });
        futures_lite::future::or(
            async { drop(stopping.await) },
            self.world.sleep_ms(3000..3001),
        )
        .await;
        self.crash(Crash::Kill);
    }

    /// Empties its store, as a new disk would.
    pub fn wipe(&self) {
        self.crash(Crash::PowerLoss);
        self.disk
            .files()
            .iter()
            .for_each(|file| self.disk.remove_file(file));
        node::format(&self.world, &self.disk);
    }
}

async fn serve(
    life: &Life,
    setups: Vec<ShardSetup>,
    wires: &Wires,
    id: NodeId,
) -> Result<(), millrace_shards::StartError> {
    let mut shards = Vec::new();
    for setup in setups {
        shards.push(Shard::open(setup).await?);
    }
    node::connect(&shards, Rc::new(life.host.clone()));
    shards[0].start(Default::default(), None).await?;
    life.shards.replace(shards.clone());
    let (inbox, events) = async_channel::unbounded();
    wires.inboxes.borrow_mut().insert(id, inbox);
    while let Ok(event) = events.recv().await {
        match event {
            Event::Message(channel, message) => shards[channel.shard(shards.len())]
                .inbox()
                .receive(channel, message),
            Event::LinkLost(node, channel) => shards[channel.shard(shards.len())]
                .inbox()
                .link_lost(node, channel),
            Event::LinkClosed(node, channel) => shards[channel.shard(shards.len())]
                .inbox()
                .link_closed(node, channel),
        }
    }
    Ok(())
}
