//! A shard's fetch sessions between their requests, and the memory of all of them.
//!
//! A running request owns its session, so only those that are kept here can be evicted.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use millrace_runtime::{Budget, Counter, Metric};

use super::super::wait_memory::WaitMemory;
use super::session::Session;
use super::table::Table;
use crate::routing::Router;

/// A session that was used more lately is not evicted. Otherwise too many readers would each pay
/// for a new one in every fetch.
const EVICTABLE_AFTER: Duration = Duration::from_secs(2);

pub struct Sessions {
    router: Rc<Router>,
    memory: Rc<WaitMemory>,
    /// Each with when it was put here. The keys rise with time.
    kept: RefCell<BTreeMap<u64, (Duration, Box<Session>)>>,
    last_key: Cell<u64>,
    /// Only counts them.
    count: Rc<Budget>,
    evictions: Counter,
    declines: Counter,
    pub fetches: Counter,
    pub partitions_read: Counter,
}

impl Sessions {
    pub fn new(router: &Rc<Router>, memory: Rc<WaitMemory>) -> Self {
        Self {
            router: router.clone(),
            memory,
            kept: RefCell::default(),
            last_key: Cell::new(0),
            count: Budget::new(0),
            evictions: Counter::default(),
            declines: Counter::default(),
            fetches: Counter::default(),
            partitions_read: Counter::default(),
        }
    }

    /// `None` if there is no room for it.
    pub fn open(&self, table: Table) -> Option<Box<Session>> {
        let permit = self.memory.sessions.charge(0);
        let session = Session::new(&self.router, table, permit, self.count.charge(1));
        self.cover(&session).then(|| Box::new(session))
    }

    /// Charges for what the session's table has grown to, or says that there is no room for it.
    #[inline]
    pub fn cover(&self, session: &Session) -> bool {
        session.table.bytes() <= session.permit.bytes() || self.grow(session)
    }

    fn grow(&self, session: &Session) -> bool {
        let bytes = session.table.bytes();
        while !self
            .memory
            .has_room_for_sessions(bytes - session.permit.bytes())
        {
            let now = self.router.host.now();
            let mut kept = self.kept.borrow_mut();
            let oldest = kept
                .first_entry()
                .filter(|it| it.get().0 + EVICTABLE_AFTER <= now);
            let Some(_evicted) = oldest.map(|entry| entry.remove()) else {
                self.declines.add(1);
                return false;
            };
            self.evictions.add(1);
        }
        session.permit.resize(bytes);
        self.memory.make_room();
        true
    }

    /// Returns the key by which to take it again.
    pub fn keep(&self, session: Box<Session>) -> u64 {
        self.last_key.update(|key| key + 1);
        let kept = (self.router.host.now(), session);
        self.kept.borrow_mut().insert(self.last_key.get(), kept);
        self.last_key.get()
    }

    /// `None` if it was evicted.
    pub fn take(&self, key: u64) -> Option<Box<Session>> {
        self.kept
            .borrow_mut()
            .remove(&key)
            .map(|(_, session)| session)
    }

    #[rustfmt::skip]
    pub fn metrics(&self) -> [Metric; 6] {
        [
            Metric::gauge("fetch_sessions", "Fetch sessions that are open", self.count.used() as u64),
            Metric::gauge("fetch_session_bytes", "Bytes counted for fetch sessions", self.memory.sessions.used() as u64),
            Metric::counter("fetch_sessions_evicted", "Idle fetch sessions that were ended to make room", self.evictions.get()),
            Metric::counter("fetch_sessions_declined", "Times that a fetch session had no room to open or to grow", self.declines.get()),
            Metric::counter("session_fetches", "Fetches that a session served", self.fetches.get()),
            Metric::counter("session_partitions_read", "Partitions that those fetches had to read", self.partitions_read.get()),
        ]
    }
}
