//! What a request runs with: who its caller is, and what that caller may do.
//!
//! - A topic is had only through a handle, which authorizes before it looks up.
//! - A read that may wait runs in [`Scope::read`], and a write is charged by [`Scope::charge_write`].

use std::cell::{Cell, RefCell};
use std::net::{Ipv4Addr, SocketAddr};
use std::ops::Deref;
use std::pin::{Pin, pin};
use std::rc::Rc;

use futures_lite::future::or;
use millrace_replication::Reservation;
use millrace_runtime::{Broadcast, Counter, pace_nth};
use millrace_state::filter::Filter;
use millrace_state::{Error, LaneId, Operation, Topic};

use super::access::{Access, Names};
use super::audit::Audit;
use super::login::Login;
use super::meters::Meters;
use super::reply_share::ReplyShare;
use super::rights_cache::RightsCache;
use super::stages::{Stages, WriteTimer};
use super::throttle_state::{Throttle, ThrottleCounters};
use super::traffic::Traffic;
use crate::routing::{Router, Routing};
use crate::services::Services;
use crate::services::records::Session;

/// What the request layer counts on one shard.
#[derive(Default)]
pub struct ApiCounters {
    pub denials: Counter,
    pub throttles: ThrottleCounters,
    pub backup_bytes: Counter,
}

/// What the callers of one shard share.
pub struct Shared {
    pub services: Services,
    pub meters: Rc<Meters>,
    pub traffic: Traffic,
    pub stages: Stages,
    pub counters: ApiCounters,
    pub audit: Audit,
    /// Tells the reads that wait that a right may have been taken away.
    pub access_changed: Broadcast,
}

/// One caller, for as long as it is connected to this shard.
pub struct Connected {
    pub router: Rc<Router>,
    /// For reads and for the requests of groups and transactions.
    pub routing: Routing,
    pub(super) shared: Rc<Shared>,
    /// `None` inside the broker's own process.
    pub(super) address: Option<SocketAddr>,
    /// `None` is anonymous.
    pub(super) login: RefCell<Option<Login>>,
    pub(super) rights: RightsCache,
    /// Waiting requests are answered at once from now on.
    pub(super) hangup: Broadcast,
    /// The broker is stopping.
    pub(super) stop: Broadcast,
    pub(super) throttle: Throttle,
    pub(super) timer: WriteTimer,
    pub(super) reply_share: ReplyShare,
    /// The shard that owns the lane of the last request, and how many in a row went there.
    pub(super) streak: Cell<(usize, u32)>,
    /// The key of the connection's fetch session, between its requests.
    pub(super) fetch_session: Cell<Option<u64>>,
}

impl Drop for Connected {
    fn drop(&mut self) {
        self.take_fetch_session();
    }
}

impl Connected {
    /// Dropping it ends it.
    pub(super) fn take_fetch_session(&self) -> Option<Box<Session>> {
        let sessions = &self.shared.services.fetcher.sessions;
        sessions.take(self.fetch_session.take()?)
    }
}

/// A caller, with the memory of one query at a time. Queries that run together each have one.
pub struct Scope {
    connected: Rc<Connected>,
    /// Of the query that is running.
    pub(super) memory: Reservation,
    /// The part of `memory` that is for the greatest cost of that query's requests.
    pub(super) cost: Cell<usize>,
    /// Whether its reads go ahead while a quota is in debt.
    pub(super) reads_on_credit: Cell<bool>,
}

impl Deref for Scope {
    type Target = Connected;

    fn deref(&self) -> &Connected {
        &self.connected
    }
}

impl Scope {
    pub(super) fn new(shared: Rc<Shared>, address: Option<SocketAddr>, routing: Routing) -> Self {
        Self::of(Rc::new(Connected {
            router: shared.services.router.clone(),
            routing,
            shared,
            address,
            login: RefCell::default(),
            rights: RightsCache::default(),
            hangup: Broadcast::default(),
            stop: Broadcast::default(),
            throttle: Throttle::default(),
            timer: WriteTimer::default(),
            reply_share: ReplyShare::default(),
            streak: Cell::default(),
            fetch_session: Cell::new(None),
        }))
    }

    fn of(connected: Rc<Connected>) -> Self {
        Self {
            memory: connected.router.context.work_memory.reservation(),
            cost: Cell::new(0),
            reads_on_credit: Cell::new(false),
            connected,
        }
    }

    /// The same caller, for a query that runs beside this one's.
    pub(super) fn beside(&self) -> Self {
        Self::of(self.connected.clone())
    }

    pub fn services(&self) -> &Services {
        &self.shared.services
    }

    /// The most bytes of records that the next reply should carry. Its first batch comes anyway.
    pub fn reply_bytes_max(&self, wanted: usize) -> usize {
        let is_contended =
            self.services().fetcher.replies.is_contended() && !self.reply_share.is_steady();
        wanted.min(self.reply_share.bytes(is_contended))
    }

    /// Refuses a filter that some node could not parse, for a request that stores or forwards it.
    pub(super) fn check_filter(&self, filter: Option<&Filter>) -> Result<(), Error> {
        match filter.map(Filter::protocol) {
            Some(needed @ 2..) => self.router.catalog().cluster().check_protocol(needed),
            _ => Ok(()),
        }
    }

    pub(super) fn keep_fetch_session(&self, session: Box<Session>) {
        let key = self.services().fetcher.sessions.keep(session);
        let old = self.fetch_session.replace(Some(key));
        assert!(old.is_none(), "a connection runs one fetch at a time");
    }

    /// Resolves when the client has gone or the broker is stopping.
    pub async fn hangup(&self) {
        self.hangup.wait().await;
    }

    pub fn is_hung_up(&self) -> bool {
        self.hangup.is_raised()
    }

    /// Waits until the running query holds `bytes` for one of its requests. They run one at a time, so
    /// the greatest cost covers them all.
    pub(super) async fn reserve_cost(&self, bytes: usize) {
        let covered = self.cost.replace(self.cost.get().max(bytes));
        self.memory.grow(bytes.saturating_sub(covered)).await;
    }

    /// Gives back the part of that which a request has turned out not to need.
    pub(super) fn lower_cost(&self, bytes: usize) {
        let covered = self.cost.replace(self.cost.get().min(bytes));
        self.memory.shrink(covered.saturating_sub(bytes));
    }

    /// Notes that a request reads or writes `lane`, so that the connection can move to its shard.
    pub fn touch(&self, lane: LaneId) {
        let (owner, (last, count)) = (self.router.owner(lane), self.streak.get());
        self.streak.set((
            owner,
            if owner == last {
                count.saturating_add(1)
            } else {
                1
            },
        ));
    }

    /// Ends the timelines of the writes that have been answered.
    pub(super) fn note_sent(&self) {
        self.timer.take_unsent(|write| {
            let (now, slow) = (self.router.host.now(), self.router.options.slow_write);
            let peer = self.address.unwrap_or((Ipv4Addr::UNSPECIFIED, 0).into());
            self.shared.stages.record(&write, now, slow, peer);
        });
    }

    /// [`Scope::admit`], once the node knows who may do what.
    pub(super) async fn check(&self, access: Access, names: Names<'_>) -> Result<(), Error> {
        if !access.is_served_while_fenced {
            self.wait_for_rights().await?;
        }
        self.admit(access, names)
    }

    /// Fails, after a moment, on a node whose users and policies may be as old as its last run.
    pub async fn wait_for_rights(&self) -> Result<(), Error> {
        match self.router.knows_rights.get() {
            true => Ok(()),
            false => Box::pin(self.router.wait_for_rights()).await,
        }
    }

    /// Runs `work`, and fails with nothing of its result as soon as the caller loses its `access`.
    pub(super) async fn while_allowed<T>(
        &self,
        (access, names): (Access, Names<'_>),
        work: impl Future<Output = T>,
    ) -> Result<T, Error> {
        let revoked = async {
            loop {
                let changed = self.shared.access_changed.wait_for_next();
                self.admit(access, names)?;
                changed.await;
            }
        };
        let result = or(revoked, async { Ok::<_, Error>(work.await) }).await?;
        self.admit(access, names).map(|()| result)
    }

    /// Runs a read of `topics` once their quotas and the caller's allow. It fails, and gives
    /// nothing of its result, as soon as the caller loses its `access` or one of the topics.
    pub async fn read<'a, T>(
        &self,
        (access, names): (Access, Names<'_>),
        topics: impl Iterator<Item = &'a Topic> + Clone,
        work: impl Future<Output = T>,
    ) -> Result<T, Error> {
        self.read_unless((access, names), topics, || self.hangup(), pin!(work))
            .await
    }

    /// As [`Scope::read`]. It also fails if a quota holds it back when `interrupted` resolves.
    pub async fn read_unless<'a, T, F: Future<Output = ()>>(
        &self,
        (access, names): (Access, Names<'_>),
        topics: impl Iterator<Item = &'a Topic> + Clone,
        interrupted: impl Fn() -> F,
        work: Pin<&mut impl Future<Output = T>>,
    ) -> Result<T, Error> {
        let checked_version = Cell::new(None);
        let check = async || {
            self.router.check_rights_known()?;
            self.admit(access, names)?;
            let catalog = self.router.catalog();
            if checked_version.get() != Some(catalog.access_version()) {
                for (at, old) in topics.clone().enumerate() {
                    self.authorize(
                        catalog.topic(&old.name).map_or(old, |new| new),
                        Operation::Read,
                    )?;
                    pace_nth(at).await;
                }
                checked_version.set(Some(catalog.access_version()));
            }
            Ok::<_, Error>(())
        };
        let revoked = async {
            loop {
                let changed = self.shared.access_changed.wait_for_next();
                check().await?;
                changed.await;
            }
        };
        let paced = async {
            self.wait_to_read(topics.clone(), &interrupted).await?;
            let result = work.await;
            check().await.map(|()| result)
        };
        or(revoked, paced).await
    }
}
