//! One core's share of the broker: its lanes, its budgets, and its routes to the other cores.
//! Lane `n` belongs to shard `n % shards`.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use millrace_io::LogOptions;
use millrace_io::disk::Disk;
use millrace_io::host::Host;
use millrace_state::{Catalog, Error, LaneId, TopicId};

use crate::Options;
use crate::budget::Budget;
use crate::controller::Controller;
use crate::deferred::Ticket;
use crate::lane::Lane;
use crate::mesh::{Answer, Mesh, Outbox, Responder};
use crate::metrics::ShardCounters;
use crate::replica::{ReplicaError, Site};
use crate::store::Layout;

/// The catalog's log is small, and does not follow the lanes' settings.
const CATALOG_SEGMENT_BYTES: u64 = 1 << 20;
const CATALOG_MEMORY_BYTES: usize = 2 << 20;
/// The lane number in the headers of the catalog's files.
pub const CATALOG_LANE: u32 = u32::MAX;

/// Why the shards did not start.
#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("lane {lane} cannot be opened: {error}")]
    Lane { lane: LaneId, error: ReplicaError },
    #[error("the catalog cannot be opened: {0}")]
    Catalog(ReplicaError),
    #[error("the store cannot be brought into service: {0}")]
    Service(#[from] Error),
    #[error("shard {shard} on core {core} did not start: {reason}")]
    Executor {
        shard: usize,
        core: usize,
        reason: String,
    },
}

/// The numbers behind the two limits that span shards. Each has one writer; others only read it.
#[derive(Debug)]
pub struct Tallies {
    connections: Vec<AtomicU64>,
    lane_bytes: Vec<AtomicU64>,
}

impl Tallies {
    /// For a broker with these options on this store.
    pub fn new(options: &Options, layout: &Layout) -> Arc<Self> {
        let zeros = |count: usize| (0..count).map(|_| AtomicU64::new(0)).collect();
        Arc::new(Self {
            connections: zeros(options.cores.len()),
            lane_bytes: zeros(options.lanes(layout.identity.lanes) as usize),
        })
    }

    pub(crate) fn set_connections(&self, shard: usize, count: usize) {
        self.connections[shard].store(count as u64, Relaxed);
    }

    pub(crate) fn connections(&self) -> usize {
        self.connections
            .iter()
            .map(|count| count.load(Relaxed) as usize)
            .sum()
    }

    fn may_grow(&self, lane: LaneId, bytes: u64, store_bytes_max: Option<u64>) -> bool {
        let own = &self.lane_bytes[lane.0 as usize];
        let before = own.swap(bytes, Relaxed);
        let total = || {
            self.lane_bytes
                .iter()
                .map(|lane| lane.load(Relaxed))
                .sum::<u64>()
        };
        let allowed = store_bytes_max.is_none_or(|bytes_max| total() <= bytes_max);
        if !allowed {
            own.store(before, Relaxed);
        }
        allowed
    }
}

/// All that a shard takes from the world.
pub struct Setup {
    pub index: usize,
    pub host: Rc<dyn Host>,
    pub disk: Rc<dyn Disk>,
    pub options: Arc<Options>,
    pub layout: Layout,
    pub tallies: Arc<Tallies>,
}

/// The part of a broker that one core owns.
///
/// To run one: [`Shard::open`] each, carry every [`Shard::outbox`] to its shard, and call
/// [`Shard::start`] on shard 0.
pub struct Shard {
    pub(crate) index: usize,
    pub(crate) host: Rc<dyn Host>,
    pub(crate) options: Arc<Options>,
    pub(crate) tallies: Arc<Tallies>,
    pub(crate) store_id: u128,
    pub(crate) mesh: Mesh,
    pub(crate) counters: ShardCounters,
    /// Records on their way to readers.
    pub(crate) replies: Rc<Budget>,
    pub(crate) inflating: Rc<Budget>,
    lanes: Vec<Rc<Lane>>,
    controller: Option<Controller>,
    catalog: RefCell<Arc<Catalog>>,
    tickets: Cell<u64>,
}

impl Shard {
    /// Recovers this shard's lanes, and on shard 0 the catalog.
    pub async fn open(setup: Setup) -> Result<Rc<Self>, StartError> {
        let Setup {
            options, layout, ..
        } = &setup;
        let (shards, existing) = (options.cores.len(), layout.identity.lanes);
        let ids = (setup.index as u32..options.lanes(existing)).step_by(shards);
        let memory_bytes = options.lane_bytes(ids.len());
        let site = |dir, exists, options| Site {
            host: setup.host.clone(),
            disk: setup.disk.clone(),
            dir,
            options,
            exists,
        };
        let log_options = |lane: u32, may_grow: Rc<dyn Fn(u64) -> bool>| LogOptions {
            store_id: layout.identity.store_id,
            lane,
            segment_bytes: options.segment_bytes,
            flushes_in_flight: options.flushes_in_flight,
            flush_bytes_max: options.flush_bytes_max,
            memory_bytes,
            zero_ahead: true,
            may_grow,
        };

        let mut controller = None;
        if setup.index == 0 {
            let log = LogOptions {
                segment_bytes: CATALOG_SEGMENT_BYTES.min(options.segment_bytes),
                memory_bytes: CATALOG_MEMORY_BYTES,
                zero_ahead: false,
                ..log_options(CATALOG_LANE, Rc::new(|_| true))
            };
            let site = site(layout.catalog_dir(), existing > 0, log);
            let opened = Controller::open(site, layout.clone()).await;
            controller = Some(opened.map_err(StartError::Catalog)?);
        }
        let mut lanes = Vec::new();
        for lane in ids.map(LaneId) {
            let (tallies, bytes_max) = (setup.tallies.clone(), options.store_bytes_max);
            let may_grow = Rc::new(move |bytes| tallies.may_grow(lane, bytes, bytes_max));
            let site = site(
                layout.lane_dir(lane),
                lane.0 < existing,
                log_options(lane.0, may_grow),
            );
            let opened = Lane::open(lane, site, options.clone()).await;
            lanes.push(opened.map_err(|error| StartError::Lane { lane, error })?);
            let core = options.cores[setup.index];
            tracing::info!(lane = lane.0, shard = setup.index, core, "lane is open");
        }

        let shard = Rc::new(Self {
            index: setup.index,
            store_id: layout.identity.store_id,
            mesh: Mesh::new(shards),
            counters: ShardCounters::default(),
            replies: Budget::new(options.reply_bytes()),
            inflating: Budget::new(1),
            lanes,
            controller,
            catalog: RefCell::default(),
            tickets: Cell::new(0),
            host: setup.host,
            options: setup.options,
            tallies: setup.tallies,
        });
        shard.watch_groups();
        if shard.options.store_bytes_max.is_some() {
            shard.host.spawn(Box::pin(shard.clone().tally_disk_use()));
        }
        Ok(shard)
    }

    /// On shard 0, once all are open: finishes what a crash interrupted and publishes the catalog.
    pub async fn start(self: &Rc<Self>) -> Result<(), StartError> {
        Ok(self.controller().start(self).await?)
    }

    /// On shard 0, after every lane has closed.
    pub async fn close_catalog(&self) -> Result<(), Error> {
        self.controller().close().await
    }

    /// The messages for shard `to`.
    pub fn outbox(&self, to: usize) -> Rc<Outbox> {
        self.mesh.outbox(to).clone()
    }

    pub fn lanes(&self) -> &[Rc<Lane>] {
        &self.lanes
    }

    /// The topics as last published. It does not change while the caller holds it.
    pub fn catalog(&self) -> Arc<Catalog> {
        self.catalog.borrow().clone()
    }

    /// Runs `serve` on the shard that owns `lane`: within this call if that is this one.
    /// Calls from one shard to one lane keep their order.
    pub fn on_lane<T: Send + 'static>(
        self: &Rc<Self>,
        lane: LaneId,
        serve: impl FnOnce(&Rc<Lane>, Responder<T>) + Send + 'static,
    ) -> Answer<T> {
        self.on_shard(self.owner(lane), move |shard, responder| {
            if let Some(lane) = shard.lanes.get(lane.0 as usize / shard.options.cores.len()) {
                serve(lane, responder);
            }
        })
    }

    pub(crate) fn on_shard<T: Send + 'static>(
        self: &Rc<Self>,
        index: usize,
        serve: impl FnOnce(&Rc<Self>, Responder<T>) + Send + 'static,
    ) -> Answer<T> {
        if index != self.index {
            return self.mesh.call((self.index, index), serve);
        }
        let (responder, answer) = Responder::local();
        serve(self, responder);
        answer
    }

    pub(crate) fn owner(&self, lane: LaneId) -> usize {
        lane.0 as usize % self.options.cores.len()
    }

    /// On all shards together.
    pub(crate) fn lane_count(&self) -> u32 {
        self.tallies.lane_bytes.len() as u32
    }

    pub(crate) fn controller(&self) -> &Controller {
        self.controller.as_ref().expect("this is shard 0")
    }

    pub(crate) fn set_catalog(&self, catalog: Arc<Catalog>) {
        self.catalog.replace(catalog);
    }

    /// Names a topic's life to clients: never zero, and unlike any of another store.
    pub(crate) fn topic_uuid(&self, topic: TopicId) -> u128 {
        self.store_id << 64 | u128::from(topic.0)
    }

    pub(crate) fn ticket(&self) -> Ticket {
        Ticket {
            shard: self.index,
            number: self.tickets.replace(self.tickets.get() + 1),
        }
    }

    /// Lets the other lanes use the space that these have freed.
    async fn tally_disk_use(self: Rc<Self>) {
        while self.lanes.iter().any(|lane| lane.check_running().is_ok()) {
            for lane in &self.lanes {
                let bytes = lane.log().stats().disk_bytes;
                self.tallies.lane_bytes[lane.id.0 as usize].store(bytes, Relaxed);
            }
            self.host.sleep(std::time::Duration::from_secs(1)).await;
        }
    }
}
