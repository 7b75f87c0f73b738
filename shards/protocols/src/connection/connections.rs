//! The client connections of one shard: their table, the limits on their number, and the sweep
//! that closes those that stall or idle.

use std::cell::{Cell, RefCell};
use std::cmp::Reverse;
use std::collections::HashMap;
use std::net::IpAddr;
use std::rc::Rc;
use std::time::Duration;

use millrace_broker::api::limits::{CONNECTIONS_KEY, MEMORY_KEY};
use millrace_broker::api::{Api, FairShare, Mailbox, Routing};
use millrace_runtime::uring::{Activity, Stall, activity};
use millrace_runtime::{Class, Metric, pace};
use millrace_state::reserve::Room;
use slab::Slab;

use super::buffers::Held;
use super::counters::{AdapterCounters, Counters};
use super::input::{FIRST_REQUEST_BYTES, SMALL_BYTES, SpareBuffers};
use super::place::PlaceKey;
use super::resources::{Budgets, Resources};
use super::session::{ClientInfo, Session};
use super::spill::SpillFile;
use super::timeouts::{Overdue, TimeLimits};
use crate::security::{Logins, Workers};

/// One sweep serves every connection's timeouts, so that requests set no timers.
const SWEEP: Duration = Duration::from_millis(500);
/// Each connection costs a sweep some cache misses. So while nobody waits for budget, a shard skips
/// one sweep for each so many connections, up to a few in a row.
const CONNECTIONS_PER_SKIP: usize = 1250;
const SKIPS_MAX: usize = 7;
/// How long a connection may hold budget without moving a byte while others wait for it.
pub(super) const STALL_CONTENDED: Duration = Duration::from_secs(3);
/// How long a client that does not read can hold up a shutdown.
const STALL_STOPPING: Duration = Duration::from_secs(2);

/// What an idle connection takes, as measured, and its first request.
const PLAIN_BYTES: usize = 4 * 1024 + 256 + FIRST_REQUEST_BYTES;
const TLS_BYTES: usize = 12 * 1024 + FIRST_REQUEST_BYTES;
/// The connections' memory is looked at again when their buffers have grown by this much.
const REVIEW_BYTES: usize = 1 << 20;

pub struct Connections {
    pub(super) resources: Rc<Resources>,
    pub(super) mailbox: Mailbox<Self>,
    /// Whether any listener demands TLS. Every connection is then reckoned to take its memory.
    pub(super) has_tls: Cell<bool>,
    /// Only shard 0's is used.
    pub(super) shares: FairShare<PlaceKey>,
    sessions: RefCell<Slab<Rc<Session>>>,
    /// The node's open connections from each address whose home this shard is.
    addresses: RefCell<HashMap<IpAddr, usize>>,
    skipped_sweeps: Cell<usize>,
    /// The executor's stalls as of the last sweep.
    stalls: Cell<u64>,
    is_stopping: Cell<bool>,
}

/// A connection's place in the table, which is freed when this is dropped.
pub(super) struct Registration {
    pub connections: Rc<Connections>,
    pub session: Rc<Session>,
    id: usize,
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.connections.sessions.borrow_mut().remove(self.id);
        self.connections.publish_count();
    }
}

impl Connections {
    pub fn start(
        api: Rc<Api>,
        workers: Workers,
        adapter_counters: Vec<Box<dyn AdapterCounters>>,
    ) -> Rc<Self> {
        let resources = Rc::new(Resources {
            api: api.clone(),
            budgets: Budgets::new(&api),
            buffers: Rc::default(),
            spill: SpillFile::new(&api),
            spares: SpareBuffers::default(),
            logins: Logins::new(api.clone(), &workers),
            counters: Counters {
                of_adapters: adapter_counters,
                ..Counters::default()
            },
            coarse_now: Cell::new(api.host().now()),
        });
        let connections = api.with_mailbox(|mailbox| Self {
            resources,
            mailbox,
            has_tls: Cell::new(false),
            shares: FairShare::new("connections"),
            sessions: RefCell::default(),
            addresses: RefCell::default(),
            skipped_sweeps: Cell::new(0),
            stalls: Cell::new(0),
            is_stopping: Cell::new(false),
        });
        let sweeper = connections.clone();
        api.host().spawn(Box::pin(async move {
            loop {
                sweeper.api().host().sleep(SWEEP).await;
                sweeper.sweep().await;
            }
        }));
        let own = connections.clone();
        // It must not wait behind the connections that are growing.
        api.host().spawn_in(
            Class::Raft,
            Box::pin(async move {
                loop {
                    own.resources.buffers.grown.take().await;
                    own.review_memory().await;
                }
            }),
        );
        connections
    }

    pub fn count(&self) -> usize {
        self.sessions.borrow().len()
    }

    pub fn metrics(&self) -> Vec<Metric> {
        let (shard, resources) = (self.api().shard_index(), &self.resources);
        let counters = &resources.counters;
        let own = counters.metrics(self.count(), resources.budgets.admitted_bytes());
        let (spill, held) = (&resources.spill, resources.buffers.bytes.get() as u64);
        #[rustfmt::skip]
        let memory = [
            Metric::gauge("connection_buffer_bytes", "Unread requests and small unsent replies that connections hold", held),
            Metric::gauge("spilled_reply_bytes", "Replies that wait on disk for slow readers", spill.used_bytes() as u64),
            Metric::counter("spill_written_bytes", "Bytes of replies that went to disk for slow readers", spill.written_bytes.get()),
        ];
        let own = own
            .into_iter()
            .chain(memory)
            .chain(resources.logins.metrics());
        own.map(|metric| metric.label("shard", shard))
            .chain(counters.of_adapters.iter().flat_map(|it| it.samples(shard)))
            .collect()
    }

    /// Admits no more requests. Each connection answers those it has, waiting ones at once.
    pub fn stop(&self) {
        self.is_stopping.set(true);
        for (_, session) in &*self.sessions.borrow() {
            session.control.stop().raise();
        }
    }

    pub(super) fn api(&self) -> &Api {
        &self.resources.api
    }

    /// The key of the limit that leaves the node no room for another connection, if one does.
    pub(super) fn reached_limit(&self) -> Option<&'static str> {
        let api = self.api();
        if api.usage().connections() >= api.options().connections_max {
            return Some(CONNECTIONS_KEY);
        }
        // The rest is for their buffers.
        (self.idle_bytes() > api.connection_bytes_max() / 8 * 7).then_some(MEMORY_KEY)
    }

    /// Under those limits, as it was before one of the open connections came.
    pub(super) fn room_for_one(&self) -> Room {
        let (api, options) = (self.api(), self.api().options());
        let fitting = api.connection_bytes_max() / 8 * 7 * options.cores.len() / self.bytes_each();
        let others = api.usage().connections().saturating_sub(1);
        Room::of(others, fitting.min(options.connections_max))
    }

    fn bytes_each(&self) -> usize {
        match self.has_tls.get() {
            true => TLS_BYTES,
            false => PLAIN_BYTES,
        }
    }

    /// Counts the TLS of a client that chose it among its buffers, unless all are reckoned to have it.
    pub(super) fn hold_for_tls(&self, session: &Session, has_tls: bool) -> Option<Held> {
        has_tls.then(|| session.hold(TLS_BYTES - self.bytes_each()))
    }

    /// This shard's part of what the node's connections take while idle, wherever they are.
    fn idle_bytes(&self) -> usize {
        self.api().usage().connections() * self.bytes_each() / self.api().options().cores.len()
    }

    /// What the connections may hold beyond [`Connections::idle_bytes`].
    fn buffer_bytes_max(&self) -> usize {
        // A follower's state can grow into what was lent.
        let all = self.api().connection_bytes_max();
        all.saturating_sub(self.idle_bytes()).max(all / 8)
    }

    /// Has the budgets make room for the connections. If that is not enough, those that hold the most
    /// are closed.
    async fn review_memory(&self) {
        let (api, buffers) = (self.api(), &self.resources.buffers);
        let room = self.buffer_bytes_max();
        api.lend_to_connections(self.idle_bytes() + buffers.bytes.get());
        buffers
            .review_at
            .set(room.min(buffers.bytes.get() + REVIEW_BYTES));
        if buffers.bytes.get() <= room {
            return;
        }
        let mut holders = Vec::new();
        self.visit(|session| holders.push((session.buffers.bytes(), session.clone())))
            .await;
        // Among those that hold about as much, one whose client is at work goes last.
        holders.sort_unstable_by_key(|(bytes, session)| {
            let stalled_since = session.timeouts.stalled_since();
            (bytes.div_ceil(2 * SMALL_BYTES), stalled_since.map(Reverse))
        });
        let mut bytes = buffers.bytes.get();
        while bytes > room.saturating_sub(REVIEW_BYTES)
            && let Some((held @ 1.., session)) = holders.pop()
        {
            bytes = bytes.saturating_sub(held);
            if !session.timeouts.expired.is_raised()
                && api.limits().note(MEMORY_KEY).is_power_of_two()
            {
                tracing::warn!(peer = %session.peer, held, "closing a connection whose unsent replies and unread requests do not fit in {MEMORY_KEY}");
            }
            session.timeouts.expired.raise();
            pace().await;
        }
        api.host().sleep(Duration::from_millis(1)).await;
    }

    /// Calls `visit` with each connection that is open throughout.
    async fn visit(&self, mut visit: impl FnMut(&Rc<Session>)) {
        let end = self.sessions.borrow().capacity();
        for first in (0..end).step_by(64) {
            for id in first..first + 64 {
                self.sessions
                    .borrow()
                    .get(id)
                    .into_iter()
                    .for_each(&mut visit);
            }
            pace().await;
        }
    }

    pub(super) fn register(self: &Rc<Self>, client: ClientInfo, routing: Routing) -> Registration {
        let session = Rc::new(Session::new(self.resources.clone(), client, routing));
        if self.is_stopping.get() {
            session.control.stop().raise();
        }
        let id = self.sessions.borrow_mut().insert(session.clone());
        if self.count().is_multiple_of(REVIEW_BYTES / TLS_BYTES) {
            self.resources.buffers.grown.raise();
        }
        self.publish_count();
        Registration {
            connections: self.clone(),
            session,
            id,
        }
    }

    /// Changes the node's count of connections from `address`. False if it may not rise.
    pub(super) async fn count_address(&self, address: IpAddr, change: isize) -> bool {
        let (address, options) = (address.to_canonical(), self.api().options());
        let maximum = options.address_connections_max;
        if maximum >= options.connections_max {
            return true;
        }
        let counted = self
            .mailbox
            .call(self.mailbox.home_of(&address), move |home| {
                let mut addresses = home.addresses.borrow_mut();
                let count = (addresses.get(&address).unwrap_or(&0)).saturating_add_signed(change);
                match count {
                    0 => drop(addresses.remove(&address)),
                    _ if count <= maximum => drop(addresses.insert(address, count)),
                    _ => {}
                }
                count <= maximum
            });
        counted.await.unwrap_or(false)
    }

    fn publish_count(&self) {
        let api = self.api();
        api.usage().set_connections(api.shard_index(), self.count());
    }

    fn report_stalls(&self) {
        let Activity {
            stalls, last_stall, ..
        } = activity();
        if let Some(Stall { wall, cpu, task }) =
            last_stall.filter(|_| self.stalls.replace(stalls) != stalls)
        {
            tracing::warn!(time = ?wall, ?cpu, %task, stalls, "the shard stalled: a task kept its core, or the host took it");
        }
    }

    async fn sweep(&self) {
        let (api, resources) = (self.api(), &self.resources);
        let budgets = &resources.budgets;
        let (now, options) = (api.host().now(), api.options());
        resources.coarse_now.set(now);
        resources.logins.expire(now);
        self.report_stalls();
        resources.spill.close_if_empty();
        resources.buffers.grown.raise();

        let stall_limit = |is_contended: bool| match is_contended {
            _ if self.is_stopping.get() => STALL_STOPPING,
            true => STALL_CONTENDED.min(options.request_timeout),
            false => options.request_timeout,
        };
        let limits = TimeLimits {
            handshake: options.handshake_timeout,
            idle: options.idle_timeout,
            frame: options.request_timeout,
            body: stall_limit(budgets.are_frames_contended()),
            write: stall_limit(budgets.replies.is_contended()),
            write_in_the_way: stall_limit(true),
        };
        let is_contended = api.reply_budget().is_contended()
            || limits.body.min(limits.write) < options.request_timeout;
        let may_skip = !self.is_stopping.get() && !is_contended;
        let skipped = self.skipped_sweeps.take();
        if may_skip && skipped < (self.count() / CONNECTIONS_PER_SKIP).min(SKIPS_MAX) {
            return self.skipped_sweeps.set(skipped + 1);
        }
        // A wait may have begun up to one sweep later than its coarse time says.
        let now = now.saturating_sub(SWEEP);
        // The other half is for small requests and replies.
        let mut room = (self.buffer_bytes_max() / 2).saturating_sub(resources.buffers.bytes.get());
        self.visit(|session| {
            let queued_since = session.queued_frames.make_way(now, &mut room);
            session.timeouts.queued_since.set(queued_since);
            if let Some(Overdue { key, cause }) = session.timeouts.overdue(now, &limits) {
                resources.counters.connections_timed_out.add(1);
                api.limits().note(key);
                tracing::debug!(peer = %session.peer, cause, "closing a connection");
                session.timeouts.expired.raise();
            }
        })
        .await;
    }
}
