//! What outlives the node's crashes: its disk, the clients' knowledge, and the faults so far.

use std::cell::{Cell, RefCell, RefMut};
use std::collections::BTreeMap;
use std::ops::RangeBounds;
use std::time::Duration;

use fastrand::Rng;
use millrace_broker::api::{Read, Routing, Write};
use millrace_runtime::Host;
use millrace_runtime::sim::{Process, Sim, SimDisk};
use millrace_state::{Error, PartitionId};

use crate::client::Target;
use crate::committer::Groups;
use crate::partition::Partition;
use crate::planted::Planted;
use crate::tally::Tally;
use crate::topics::Topics;

pub const SHUTDOWN: &str = "the shutdown";

#[derive(Clone)]
pub struct Targets {
    pub read: Target<Read>,
    pub write: Target<Write>,
}

pub struct World {
    pub disk: SimDisk,
    pub planted: Option<Planted>,
    pub topics: RefCell<Topics>,
    pub groups: RefCell<Groups>,
    /// The last handles that a single node gave for each partition. With them, clients reach deleted ones.
    pub targets: RefCell<BTreeMap<PartitionId, Targets>>,
    pub tally: RefCell<Tally>,
    /// The disk has a capacity now.
    pub is_cramped: Cell<bool>,
    /// Space was limited at some time since the node started.
    pub was_cramped: Cell<bool>,
    /// The disk filled up when some lane had yet to take its reserve, or had given it up.
    pub lacks_reserves: Cell<bool>,
    /// A file was damaged on purpose.
    pub is_damaged: Cell<bool>,
    /// The most that any start has been given.
    pub cores_max: Cell<u32>,
    /// The least that any start has been given, which some reserve may have been sized for.
    pub segment_bytes_min: Cell<u64>,
    io_errors_at_start: Cell<u64>,
    /// The sum of the wall clock's jumps, whichever way they went.
    clock: Process,
    rng: RefCell<Rng>,
}

impl World {
    pub fn new(sim: &Sim, planted: Option<Planted>) -> Self {
        Self {
            disk: SimDisk::new(sim),
            planted,
            topics: RefCell::default(),
            groups: RefCell::default(),
            targets: RefCell::default(),
            tally: RefCell::new(Tally::for_one_seed()),
            is_cramped: Cell::new(false),
            was_cramped: Cell::new(false),
            lacks_reserves: Cell::new(false),
            is_damaged: Cell::new(false),
            cores_max: Cell::new(0),
            segment_bytes_min: Cell::new(u64::MAX),
            io_errors_at_start: Cell::new(0),
            clock: sim.process(),
            rng: RefCell::new(sim.rng()),
        }
    }

    pub fn number(&self, range: impl RangeBounds<u64>) -> u64 {
        self.rng.borrow_mut().u64(range)
    }

    pub fn one_in(&self, chances: u64) -> bool {
        self.number(..chances) == 0
    }

    pub fn pick<T: Clone>(&self, choices: &[T]) -> T {
        choices[self.number(..choices.len() as u64) as usize].clone()
    }

    /// Whether a client follows redirects, or has the node that it reached pass its request on.
    pub fn routing(&self) -> Routing {
        self.pick(&[Routing::Redirect, Routing::Forward])
    }

    pub fn count(&self, event: &'static str, count: u64) {
        self.tally.borrow_mut().add(event, count);
    }

    pub fn partition(&self, id: PartitionId) -> RefMut<'_, Partition> {
        RefMut::map(self.topics.borrow_mut(), |topics| topics.partition(id))
    }

    pub fn targets(&self, id: PartitionId) -> Targets {
        self.targets.borrow()[&id].clone()
    }

    /// The true time, which no jump of a wall clock moves.
    pub fn now(&self) -> Duration {
        self.clock.now()
    }

    pub async fn sleep_ms(&self, range: impl RangeBounds<u64>) {
        self.clock
            .sleep(Duration::from_millis(self.number(range)))
            .await;
    }

    /// A client's pause: mostly none to speak of, and now and then long enough for retention.
    pub async fn pause(&self) {
        let longest_us = match self.number(..100) {
            0..60 => 100,
            60..88 => 2_000,
            88..97 => 30_000,
            _ => 2_500_000,
        };
        self.clock
            .sleep(Duration::from_micros(self.number(..longest_us)))
            .await;
    }

    pub fn forget_faults_of_the_last_life(&self) {
        self.io_errors_at_start.set(self.disk.counters().io_errors);
        self.was_cramped.set(self.is_cramped.get());
    }

    pub fn met_io_error(&self) -> bool {
        self.disk.counters().io_errors > self.io_errors_at_start.get()
    }

    /// A request may fail only because of a fault that was injected.
    pub fn excuse(&self, request: &str, error: &Error) {
        let (broken, cramped) = (
            self.met_io_error() || self.is_damaged.get(),
            self.was_cramped.get(),
        );
        let (event, excused) = match error {
            Error::StorageFull => ("refused: storage full", cramped),
            // On a full copy-on-write disk, a stop cannot overwrite the store's identity.
            Error::StorageFailed { .. } if request == SHUTDOWN && self.disk.is_copy_on_write() => {
                ("refused: storage failed", cramped || self.met_io_error())
            }
            Error::StorageFailed { .. } => ("refused: storage failed", self.met_io_error()),
            Error::StorageDamaged { .. } => ("refused: data unreadable", broken),
            Error::Timeout { .. } => ("refused: timed out", broken || cramped),
            _ => ("", false),
        };
        tracing::debug!(request, %error, "failed");
        ensure!(
            excused,
            "{request} failed with no fault to explain it: {error}"
        );
        self.count(event, 1);
    }
}
