//! The manager of a shard's client connections: how many there are, the budgets that they share,
//! and closing those that stall or idle.

use std::any::Any;
use std::cell::{Cell, OnceCell, RefCell, RefMut};
use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Duration;

use futures_lite::future::or;
use millrace_broker::api::limits::{HANDSHAKE_KEY, IDLE_KEY, REQUEST_KEY};
use millrace_broker::api::{Api, Caller, CallerControl, Mailbox, Routing, Scope};
use millrace_broker::routing::Router;
use millrace_runtime::uring::{Activity, activity};
use millrace_runtime::{Budget, Metric, Permit, Signal};
use millrace_state::access::User;
use rustc_hash::FxHashMap;

use super::Transport;
use super::counters::Counters;
use super::input::Spares;
use crate::security::{Certificates, Logins, Worker, Workers};

/// One sweep serves every connection's timeouts, so that requests set no timers.
const SWEEP: Duration = Duration::from_millis(500);
/// Each connection costs a sweep some cache misses. So while nobody waits for budget, a shard skips
/// one sweep for each so many connections, up to a few in a row.
const CONNECTIONS_PER_SKIP: usize = 1250;
const SKIPS_MAX: usize = 7;
/// How long a connection may hold budget without moving a byte while others wait for it.
const STALL_CONTENDED: Duration = Duration::from_secs(3);
/// How long a client that does not read can hold up a shutdown.
const STALL_STOPPING: Duration = Duration::from_secs(2);
const ARRIVED_BYTES: usize = 2 << 20;
const LISTING_BYTES: usize = 4 << 20;
const DECODED_BYTES: usize = 16 << 20;
/// Requests in a row for one other shard, after which a connection first moves there.
const STREAK_FIRST: u32 = 16;

/// The client connections of one shard.
pub struct Connections {
    pub(super) api: Rc<Api>,
    pub(super) counters: Rc<Counters>,
    pub(super) mailbox: OnceCell<Mailbox<Self>>,
    /// The node's open connections from each address whose home this shard is.
    pub(super) addresses: RefCell<HashMap<IpAddr, usize>>,
    next_id: Cell<u64>,
    /// Frames that are large, or expand. Each reserves its whole size before its body is read.
    pub(super) requests: Rc<Budget>,
    /// Frames of an ordinary size, when `requests` has no room. Giants that stall cannot take it.
    pub(super) ordinary: Rc<Budget>,
    /// Small frames that have fully arrived. Partial frames cannot take from it.
    pub(super) arrived: Rc<Budget>,
    /// Large replies that carry no records, while they are sent.
    pub(super) listings: Rc<Budget>,
    /// Large queries in their decoded form, while they run.
    decoded: Rc<Budget>,
    pub(super) spares: Spares,
    pub(super) logins: Logins,
    /// `None` while TLS is off.
    pub tls: Option<Worker<Certificates>>,
    sessions: RefCell<FxHashMap<u64, Weak<Session>>>,
    /// The time of the last sweep.
    now: Cell<Duration>,
    skipped_sweeps: Cell<usize>,
    /// As of the last sweep.
    stalls: Cell<u64>,
    stopping: Cell<bool>,
}

/// What the sweep sees of a connection.
#[derive(Default)]
pub(super) struct Watch {
    /// Close at once.
    pub abort: Signal,
    pub abort_reason: Cell<&'static str>,

    /// Since when the client has owed a handshake or a login.
    pub stranger_since: Cell<Option<Duration>>,
    /// When the last request or reply was done with, unless one is under way.
    pub idle_since: Cell<Option<Duration>>,
    /// When the frame that is arriving began.
    pub frame_since: Cell<Option<Duration>>,
    /// When bytes last came of a frame that holds budget.
    pub body_since: Cell<Option<Duration>>,
    /// When bytes last left of a reply that is blocked.
    pub write_since: Cell<Option<Duration>>,
}

/// What is known of a connection's client. It moves between shards with the connection.
pub(super) struct ClientInfo {
    peer: SocketAddr,
    transport: Transport,
    user: Option<Arc<User>>,
    streak_needed: u32,
    state: Option<Box<dyn Any + Send>>,
}

impl ClientInfo {
    pub fn new(peer: SocketAddr, transport: Transport) -> Self {
        Self {
            peer,
            transport,
            user: None,
            streak_needed: STREAK_FIRST,
            state: None,
        }
    }
}

/// One connection, as its adapter sees it. Dropping it frees its place.
pub struct Session {
    pub caller: Caller,
    pub peer: SocketAddr,
    // TRANSITIONAL
    pub shard: Rc<Router>,
    pub(super) control: CallerControl,
    pub(super) connections: Rc<Connections>,
    pub(super) watch: Rc<Watch>,
    pub(super) transport: Transport,
    state: RefCell<Option<Box<dyn Any + Send>>>,
    streak_needed: u32,
    id: u64,
}

// TRANSITIONAL
impl std::ops::Deref for Session {
    type Target = Scope;
    fn deref(&self) -> &Scope {
        self.caller.scope()
    }
}

impl Session {
    /// Runs `work` unless the connection is timed out or the broker stops first.
    pub async fn before_serving<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        self.watch.stranger_since.set(self.now());
        let ended = async {
            or(self.control.stop().wait(), self.watch.abort.wait()).await;
            None
        };
        or(ended, async { Some(work.await) }).await
    }

    /// Waits until a query may take `bytes` in its decoded form.
    pub async fn reserve_decoded(&self, bytes: usize) -> Permit {
        self.connections.decoded.reserve(bytes).await
    }

    /// The shard that has had this connection's last requests, if it should move there.
    pub(super) fn destination(&self) -> Option<usize> {
        self.control.better_shard(self.streak_needed)
    }

    /// What the connection takes to another shard. Each move makes the next harder.
    pub(super) fn take_client(&self) -> ClientInfo {
        ClientInfo {
            peer: self.peer,
            transport: self.transport,
            user: self.control.user(),
            streak_needed: self.streak_needed.saturating_mul(4),
            state: self.state.take(),
        }
    }

    pub fn counters(&self) -> &Counters {
        &self.connections.counters
    }

    /// What the adapter keeps for this connection, where its replies can reach it. It has one type.
    pub fn state<T: Default + Send + 'static>(&self) -> RefMut<'_, T> {
        RefMut::map(self.state.borrow_mut(), |state| {
            let state = state.get_or_insert_with(|| Box::new(T::default()));
            state
                .downcast_mut()
                .expect("an adapter has one type of state")
        })
    }

    pub(super) fn now(&self) -> Option<Duration> {
        Some(self.connections.now.get())
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.connections.sessions.borrow_mut().remove(&self.id);
        self.connections.tally();
    }
}

impl Connections {
    pub fn start(api: Rc<Api>, workers: Workers) -> Rc<Self> {
        let counters = Rc::new(Counters::default());
        let connections = Rc::new(Self {
            requests: Budget::new(api.options().request_bytes()),
            ordinary: Budget::new(api.options().ordinary_request_bytes()),
            arrived: Budget::new(ARRIVED_BYTES),
            listings: Budget::new(LISTING_BYTES),
            decoded: Budget::new(DECODED_BYTES),
            spares: Spares::default(),
            logins: Logins::new(api.clone(), counters.clone(), workers.hasher),
            tls: workers.tls,
            sessions: RefCell::default(),
            now: Cell::new(api.host().now()),
            skipped_sweeps: Cell::new(0),
            stalls: Cell::new(0),
            stopping: Cell::new(false),
            mailbox: OnceCell::new(),
            addresses: RefCell::default(),
            next_id: Cell::new(0),
            counters,
            api,
        });
        connections
            .mailbox
            .get_or_init(|| connections.api.mailbox(&connections));
        let sweeper = connections.clone();
        connections.api.host().spawn(Box::pin(async move {
            loop {
                sweeper.api.host().sleep(SWEEP).await;
                sweeper.sweep();
            }
        }));

        connections
    }

    pub fn count(&self) -> usize {
        self.sessions.borrow().len()
    }

    /// Request bytes that are admitted and not yet done with.
    fn admitted_bytes(&self) -> usize {
        self.requests.used() + self.ordinary.used() + self.arrived.used()
    }

    /// Whether the broker may take one more connection.
    pub fn has_room(&self) -> bool {
        self.api.usage().connections() < self.api.options().connections_max
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.get()
    }

    pub(super) fn register(self: &Rc<Self>, client: ClientInfo) -> Rc<Session> {
        let ClientInfo {
            peer,
            transport,
            user,
            streak_needed,
            state,
        } = client;
        let (caller, control) = self.api.connect(
            (transport != Transport::Embedded).then_some(peer),
            Routing::Redirect,
        );
        control.set_user(user);
        if self.is_stopping() {
            control.stop().raise();
        }
        let (id, watch) = (
            self.next_id.replace(self.next_id.get() + 1),
            Rc::new(Watch::default()),
        );
        watch.idle_since.set(Some(self.now.get()));
        let session = Rc::new(Session {
            shard: caller.scope().router.clone(),
            caller,
            peer,
            control,
            connections: self.clone(),
            watch,
            transport,
            state: RefCell::new(state),
            streak_needed,
            id,
        });
        self.sessions
            .borrow_mut()
            .insert(id, Rc::downgrade(&session));
        self.tally();
        session
    }

    pub fn metrics(&self) -> Vec<Metric> {
        let shard = self.api.shard_index();
        let own = self
            .counters
            .metrics(self.count(), self.admitted_bytes())
            .into_iter();
        own.map(|metric| metric.label("shard", shard))
            .chain(self.counters.kafka.samples(shard))
            .collect()
    }

    /// Admits no more requests. Each connection answers those it has, waiting ones at once.
    pub fn stop(&self) {
        self.stopping.set(true);
        for session in self.sessions.borrow().values().filter_map(Weak::upgrade) {
            session.control.stop().raise();
        }
    }

    fn tally(&self) {
        self.api
            .usage()
            .set_connections(self.api.shard_index(), self.count());
    }

    fn report_stalls(&self) {
        let Activity {
            stalls, last_stall, ..
        } = activity();
        if let Some((time, task)) = last_stall.filter(|_| self.stalls.replace(stalls) != stalls) {
            tracing::warn!(?time, %task, stalls, "the shard stalled: a task kept its core, or the host took it");
        }
    }

    fn sweep(&self) {
        let (now, options) = (self.api.host().now(), self.api.options());
        self.now.set(now);
        self.logins.forgive(now);
        self.report_stalls();

        let patience = |contended: bool| match contended {
            _ if self.is_stopping() => STALL_STOPPING,
            true => STALL_CONTENDED.min(options.request_timeout),
            false => options.request_timeout,
        };
        let body = patience(self.requests.is_contended() || self.ordinary.is_contended());
        let write = patience(self.api.is_reply_memory_contended() || self.listings.is_contended());
        let is_calm = !self.is_stopping() && body.min(write) == options.request_timeout;
        let skipped = self.skipped_sweeps.take();
        if is_calm && skipped < (self.count() / CONNECTIONS_PER_SKIP).min(SKIPS_MAX) {
            return self.skipped_sweeps.set(skipped + 1);
        }
        for session in self.sessions.borrow().values().filter_map(Weak::upgrade) {
            let watch = &session.watch;
            #[rustfmt::skip]
            let limits = [
                (&watch.stranger_since, options.handshake_timeout, HANDSHAKE_KEY, "it did not shake hands and log in"),
                (&watch.idle_since, options.idle_timeout, IDLE_KEY, "it was idle"),
                (&watch.frame_since, options.request_timeout, REQUEST_KEY, "a frame came too slowly"),
                (&watch.body_since, body, REQUEST_KEY, "a frame stalled"),
                (&watch.write_since, write, REQUEST_KEY, "it did not read its replies"),
            ];
            for (since, limit, key, reason) in limits {
                if since.get().is_some_and(|since| now - since > limit + SWEEP) {
                    self.counters.connections_timed_out.add(1);
                    self.api.limits().note(key);
                    watch.abort_reason.set(reason);
                    watch.abort.raise();
                    break;
                }
            }
        }
    }
}
