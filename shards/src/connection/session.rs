//! The manager of a shard's client connections: how many there are, the budgets that they share,
//! and closing those that stall or idle.

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_lite::future::or;
use millrace_runtime::uring::{Activity, activity};
use millrace_runtime::{Budget, Permit, Signal};
use millrace_state::LaneId;
use millrace_state::access::User;
use rustc_hash::FxHashMap;

use super::Transport;
use super::input::Spares;
use crate::Shard;
use crate::kafka::FirstBatches;
use crate::limits::{HANDSHAKE_KEY, IDLE_KEY, REQUEST_KEY};
use crate::security::{Certificates, Logins, Worker, Workers};
use crate::stages::{Sampler, Timeline};
use crate::wire::Continuations;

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
/// Replies leave in groups about this large.
const UNSENT_MAX: usize = 64;
/// Requests in a row for one other shard, after which a connection first moves there.
const STREAK_FIRST: u32 = 16;

/// The client connections of one shard.
pub(crate) struct Connections {
    pub shard: Rc<Shard>,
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
    sessions: RefCell<FxHashMap<u64, Rc<Watch>>>,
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
    /// Read no more requests.
    pub stop: Signal,
    /// Answer waiting requests now.
    pub hangup: Signal,
    /// Close at once.
    pub abort: Signal,
    pub abort_reason: Cell<&'static str>,
    /// Look again at the rights that a waiting request rests on.
    pub access_changed: Signal,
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

/// Where a connection's requests have been going.
#[derive(Clone, Copy)]
pub(crate) struct Affinity {
    shard: usize,
    streak: u32,
    streak_needed: u32,
}

impl Default for Affinity {
    fn default() -> Self {
        Self {
            shard: 0,
            streak: 0,
            streak_needed: STREAK_FIRST,
        }
    }
}

/// What is known of a connection's client. It moves between shards with the connection.
#[derive(Clone)]
pub(crate) struct ClientInfo {
    pub peer: SocketAddr,
    pub transport: Transport,
    pub user: Option<Arc<User>>,
    pub affinity: Affinity,
    pub first_batches: FirstBatches,
}

/// One connection, as its adapter sees it. Dropping it frees its place.
pub(crate) struct Session {
    pub shard: Rc<Shard>,
    pub peer: SocketAddr,
    pub continuations: RefCell<Continuations>,
    pub first_batches: RefCell<FirstBatches>,
    pub sampler: Sampler,
    /// Writes whose replies are about to leave.
    unsent: RefCell<Vec<Timeline>>,
    pub(super) connections: Rc<Connections>,
    pub(super) watch: Rc<Watch>,
    pub(super) transport: Transport,
    /// The user, and the catalog's access version at which it was last looked up.
    pub(super) login: RefCell<Option<(Arc<User>, Option<u64>)>>,
    pub(super) throttled_until: Cell<Option<Duration>>,
    /// The client closed its end while a write quota kept its requests unread.
    pub(super) has_given_up: Cell<bool>,
    id: u64,
    affinity: Cell<Affinity>,
}

impl Session {
    /// Resolves when the client has gone or the broker is stopping: waiting requests end then.
    pub async fn hangup(&self) {
        self.watch.hangup.wait().await;
    }

    /// Runs `work` unless the connection is timed out or the broker stops first.
    pub async fn before_serving<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        self.watch.stranger_since.set(self.now());
        let ended = async {
            or(self.watch.stop.wait(), self.watch.abort.wait()).await;
            None
        };
        or(ended, async { Some(work.await) }).await
    }

    pub fn note_write(&self, write: Timeline) {
        if self.unsent.borrow().len() == UNSENT_MAX {
            self.note_sent();
        }
        self.unsent.borrow_mut().push(write);
    }

    /// Ends the timelines of the writes that have been answered.
    pub(super) fn note_sent(&self) {
        let unsent = self.unsent.take();
        if !unsent.is_empty() {
            let (now, slow) = (self.shard.host.now(), self.shard.options.slow_write);
            unsent
                .iter()
                .for_each(|write| self.shard.stages.record(write, now, slow, self.peer));
        }
    }

    pub fn is_hung_up(&self) -> bool {
        self.watch.hangup.is_raised()
    }

    /// Waits until a query may take `bytes` in its decoded form.
    pub async fn reserve_decoded(&self, bytes: usize) -> Permit {
        self.connections.decoded.reserve(bytes).await
    }

    /// Notes that a request reads or writes `lane`, so that the connection can move to its shard.
    pub fn touch(&self, lane: LaneId) {
        let (shard, mut affinity) = (self.shard.owner(lane), self.affinity.get());
        let kept = if shard == affinity.shard {
            affinity.streak
        } else {
            0
        };
        (affinity.shard, affinity.streak) = (shard, kept.saturating_add(1));
        self.affinity.set(affinity);
    }

    /// The shard to move to, and the affinity to arrive with. Each move makes the next harder.
    pub(super) fn destination(&self) -> Option<(usize, Affinity)> {
        let affinity = self.affinity.get();
        let moves = affinity.shard != self.shard.index && affinity.streak >= affinity.streak_needed;
        let next = Affinity {
            streak: 0,
            streak_needed: affinity.streak_needed.saturating_mul(4),
            ..affinity
        };
        moves.then_some((affinity.shard, next))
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
    pub fn start(shard: Rc<Shard>, workers: Workers) -> Rc<Self> {
        let connections = Rc::new(Self {
            requests: Budget::new(shard.options.request_bytes()),
            ordinary: Budget::new(shard.options.ordinary_request_bytes()),
            arrived: Budget::new(ARRIVED_BYTES),
            listings: Budget::new(LISTING_BYTES),
            decoded: Budget::new(DECODED_BYTES),
            spares: Spares::default(),
            logins: Logins::new(shard.clone(), workers.hasher),
            tls: workers.tls,
            sessions: RefCell::default(),
            now: Cell::new(shard.host.now()),
            skipped_sweeps: Cell::new(0),
            stalls: Cell::new(0),
            stopping: Cell::new(false),
            shard,
        });
        let sweeper = connections.clone();
        connections.shard.host.spawn(Box::pin(async move {
            loop {
                sweeper.shard.host.sleep(SWEEP).await;
                sweeper.sweep();
            }
        }));
        let herald = connections.clone();
        connections.shard.host.spawn(Box::pin(async move {
            loop {
                herald.shard.access_changed.take().await;
                (herald.sessions.borrow().values()).for_each(|watch| watch.access_changed.raise());
            }
        }));
        connections
    }

    pub fn count(&self) -> usize {
        self.sessions.borrow().len()
    }

    /// Request bytes that are admitted and not yet done with.
    pub fn admitted_bytes(&self) -> usize {
        self.requests.used() + self.ordinary.used() + self.arrived.used()
    }

    /// Whether the broker may take one more connection.
    pub fn has_room(&self) -> bool {
        self.shard.usage.connections() < self.shard.options.connections_max
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.get()
    }

    pub fn register(self: &Rc<Self>, client: ClientInfo) -> Rc<Session> {
        let id = self.shard.ticket().number;
        let watch = Rc::new(Watch::default());
        watch.idle_since.set(Some(self.now.get()));
        if self.is_stopping() {
            watch.stop.raise();
        }
        self.sessions.borrow_mut().insert(id, watch.clone());
        self.tally();
        Rc::new(Session {
            shard: self.shard.clone(),
            peer: client.peer,
            transport: client.transport,
            login: RefCell::new(client.user.map(|user| (user, None))),
            throttled_until: Cell::new(None),
            has_given_up: Cell::new(false),
            sampler: Sampler::default(),
            unsent: RefCell::default(),
            continuations: RefCell::default(),
            first_batches: RefCell::new(client.first_batches),
            connections: self.clone(),
            watch,
            id,
            affinity: Cell::new(client.affinity),
        })
    }

    /// Admits no more requests. Each connection answers those it has, waiting ones at once.
    pub fn stop(&self) {
        self.stopping.set(true);
        for watch in self.sessions.borrow().values() {
            watch.stop.raise();
        }
    }

    fn tally(&self) {
        self.shard
            .usage
            .set_connections(self.shard.index, self.count());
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
        let (now, options) = (self.shard.host.now(), &self.shard.options);
        self.now.set(now);
        self.logins.forgive(now);
        self.report_stalls();
        self.shard.meters.drop_idle(now);
        let patience = |contended: bool| match contended {
            _ if self.is_stopping() => STALL_STOPPING,
            true => STALL_CONTENDED.min(options.request_timeout),
            false => options.request_timeout,
        };
        let body = patience(self.requests.is_contended() || self.ordinary.is_contended());
        let write = patience(self.shard.replies.is_contended() || self.listings.is_contended());
        let is_calm = !self.is_stopping() && body.min(write) == options.request_timeout;
        let skipped = self.skipped_sweeps.take();
        if is_calm && skipped < (self.count() / CONNECTIONS_PER_SKIP).min(SKIPS_MAX) {
            return self.skipped_sweeps.set(skipped + 1);
        }
        for watch in self.sessions.borrow().values() {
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
                    self.shard.counters.connections_timed_out.add(1);
                    self.shard.context.limits.note(key);
                    watch.abort_reason.set(reason);
                    watch.abort.raise();
                    break;
                }
            }
        }
    }
}
