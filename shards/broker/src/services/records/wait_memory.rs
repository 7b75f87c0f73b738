//! [`Share::Waits`]: what a shard's fetches hold from their arrival to their answer.
//!
//! A narrow fetch never waits for it: the limit on connections bounds those. A wide one does, and
//! while the share is full the oldest wide ones are answered early to make room. Fetch sessions
//! may take half of it.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::future::pending;
use std::rc::{Rc, Weak};

use futures_lite::future::or;
use millrace_replication::Share;
use millrace_replication::cluster::Context;
use millrace_runtime::{Budget, Permit, Signal, pace_nth};
use rustc_hash::FxHashSet;

use super::positions::Positions;
use crate::lane::{BLOCK_BYTES, block_of};

/// A fetch of more partitions is wide.
pub const NARROW_PARTITIONS_MAX: usize = 16;
/// What a waiting request takes beside its partitions: its future, and its place on a lane.
const REQUEST_BYTES: usize = 2 << 10;
/// How many are told to leave before the need for room is judged again.
const LEAVING_MAX: usize = 4;
/// How many of the latest lists of positions a new one is compared with.
const COMPARED_MAX: usize = 16;

pub struct WaitMemory {
    wide: Rc<Budget>,
    narrow: Rc<Budget>,
    pub(super) sessions: Rc<Budget>,
    /// The wide fetches that have not been told to leave, by order of arrival.
    staying: RefCell<BTreeMap<u64, Rc<Signal>>>,
    leaving: Cell<usize>,
    arrivals: Cell<u64>,
    latest: RefCell<VecDeque<Weak<SharedPositions>>>,
}

/// Fetches that name the same positions keep one copy.
struct SharedPositions {
    positions: Positions,
    permit: Permit,
}

/// A wide fetch's positions, and the memory for its wait.
pub struct WideFetch {
    shared: Rc<SharedPositions>,
    _permit: Permit,
    /// Dropped last, once the memory is free.
    arrival: Arrival,
}

struct Arrival {
    memory: Rc<WaitMemory>,
    number: u64,
    must_leave: Rc<Signal>,
}

impl WaitMemory {
    pub(super) fn new(context: &Context) -> Rc<Self> {
        let bytes_max = context.options.share_bytes(Share::Waits);
        Rc::new(Self {
            wide: context.memory.budget(bytes_max),
            narrow: Budget::new(bytes_max),
            sessions: Budget::new(bytes_max),
            staying: RefCell::default(),
            leaving: Cell::new(0),
            arrivals: Cell::new(0),
            latest: RefCell::default(),
        })
    }

    pub fn used(&self) -> usize {
        self.wide.used() + self.narrow.used()
    }

    pub(super) fn has_room_for_sessions(&self, bytes: usize) -> bool {
        self.sessions.used() + bytes <= self.wide.limit() / 2
    }

    /// Counts a narrow fetch or a POP while it waits.
    pub fn count_narrow(&self) -> Permit {
        let permit = self.narrow.charge(REQUEST_BYTES);
        self.make_room();
        permit
    }

    /// Waits for the memory of a wide fetch. `other_bytes` gives what it holds beside its
    /// positions, from their size.
    pub async fn admit(
        self: &Rc<Self>,
        mut positions: Positions,
        other_bytes: impl FnOnce(usize) -> usize,
    ) -> WideFetch {
        let (mut blocks, mut lanes) = (FxHashSet::default(), FxHashSet::default());
        for (at, position) in positions.iter().enumerate() {
            let place = position.want.place;
            if blocks.insert((place.lane, block_of(place.id))) {
                lanes.insert(place.lane);
            }
            pace_nth(at).await;
        }
        let own_bytes = REQUEST_BYTES / 4 * (3 + lanes.len()) + BLOCK_BYTES * blocks.len();
        drop((blocks, lanes));
        let positions_bytes = positions.shrink();
        let own_bytes = own_bytes + other_bytes(positions_bytes);

        let crowd_out = async {
            self.make_room();
            pending().await
        };
        let permit = or(self.wide.reserve(own_bytes + positions_bytes), crowd_out).await;
        let shared = self.share(positions, positions_bytes);
        permit.resize(own_bytes);

        let arrival = Arrival {
            memory: self.clone(),
            number: self.arrivals.replace(self.arrivals.get() + 1),
            must_leave: Rc::default(),
        };
        (self.staying.borrow_mut()).insert(arrival.number, arrival.must_leave.clone());
        // It may be all that those behind it wait for.
        self.make_room();
        WideFetch {
            shared,
            _permit: permit,
            arrival,
        }
    }

    fn share(&self, positions: Positions, bytes: usize) -> Rc<SharedPositions> {
        let mut latest = self.latest.borrow_mut();
        let is_same = |known: &Rc<SharedPositions>| {
            known.permit.bytes() == bytes && known.positions.is_same_as(&positions)
        };
        if let Some(known) = latest.iter().filter_map(Weak::upgrade).find(is_same) {
            return known;
        }
        let permit = self.wide.charge(bytes);
        let shared = Rc::new(SharedPositions { positions, permit });
        latest.retain(|known| known.strong_count() > 0);
        latest.truncate(COMPARED_MAX - 1);
        latest.push_front(Rc::downgrade(&shared));
        shared
    }

    pub(super) fn make_room(&self) {
        // Narrow fetches and sessions always leave the wide ones a quarter.
        let narrow = (self.narrow.used() + self.sessions.used()).min(self.wide.limit() / 4 * 3);
        let mut staying = self.staying.borrow_mut();
        while !staying.is_empty()
            && self.leaving.get() < LEAVING_MAX
            && (self.wide.is_contended() || self.wide.used() + narrow > self.wide.limit())
            && let Some((_, must_leave)) = staying.pop_first()
        {
            self.leaving.update(|count| count + 1);
            must_leave.raise();
        }
    }
}

impl WideFetch {
    pub fn positions(&self) -> &Positions {
        &self.shared.positions
    }

    /// Resolves once it must be answered, to make room.
    pub async fn must_leave(&self) {
        self.arrival.must_leave.wait().await;
    }
}

impl Drop for Arrival {
    fn drop(&mut self) {
        let memory = &self.memory;
        if memory.staying.borrow_mut().remove(&self.number).is_none() {
            memory.leaving.update(|count| count - 1);
        }
        memory.make_room();
    }
}
