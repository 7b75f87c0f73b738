//! One shard's links to other nodes: [`Network`] over TCP.
//!
//! ```text
//! outgoing      one connection for each peer and channel, with its queue
//! incoming      accepts, moves a socket to its channel's shard, and delivers what it carries
//! handshake     versions and authentication
//! credentials   the token and the certificates
//! pipe          frames on a connection that has passed the handshake
//! socket        TCP options, and host names
//! fault         why a link failed
//! ```
//!
//! Messages go one way on a connection, from the node that dialled it. Nothing is sent twice: a
//! link that fails drops what it holds, and tells the shard.

mod credentials;
mod fault;
#[doc(hidden)]
pub mod fuzzing;
mod handshake;
mod incoming;
mod outgoing;
mod pipe;
mod socket;

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::rc::{Rc, Weak};
use std::time::Duration;

use bytes::Bytes;
use futures_lite::future::or;
use millrace_runtime::{Host, Metric, Signal};
use millrace_state::NodeId;
use rustc_hash::FxHashMap;

use self::fault::{Fault, Faults};
use self::incoming::Arrivals;
use self::outgoing::Link;
use crate::cluster::{Channel, Context, Inbox, Network, Peer};

pub use credentials::{Credentials, CredentialsError, TlsFiles};

pub struct Peers {
    this: Weak<Self>,
    host: Rc<dyn Host>,
    node: NodeId,
    credentials: Credentials,
    shard: OnceCell<(Weak<Context>, Weak<dyn Inbox>)>,
    /// At most one for each channel of this shard and address that it used in the last minutes.
    links: RefCell<FxHashMap<(Peer, Channel), Rc<Link>>>,
    arrivals: Arrivals,
    faults: Faults,
    /// The tasks that hold a socket.
    tasks: Cell<usize>,
    closed: Signal,
}

impl Peers {
    pub fn new(host: Rc<dyn Host>, node: NodeId, credentials: Credentials) -> Rc<Self> {
        Rc::new_cyclic(|this| Self {
            this: this.clone(),
            host,
            node,
            credentials,
            shard: OnceCell::new(),
            links: RefCell::default(),
            arrivals: Arrivals::default(),
            faults: Faults::default(),
            tasks: Cell::new(0),
            closed: Signal::default(),
        })
    }

    /// Names the shard that gets this core's messages.
    pub fn attach(self: &Rc<Self>, context: &Rc<Context>, inbox: Weak<dyn Inbox>) {
        self.shard.get_or_init(|| (Rc::downgrade(context), inbox));
        context.mesh.register(self);
    }

    /// Accepts other nodes until [`Peers::close`].
    pub fn listen(self: &Rc<Self>, listener: OwnedFd) {
        self.spawn(async move |peers| or(peers.closed.wait(), peers.accept(listener)).await);
    }

    /// The connected links that have messages still to write.
    pub fn unflushed(&self) -> usize {
        let links = self.links.borrow();
        links.values().filter(|link| link.is_sending()).count()
    }

    /// Ends the listener and every link. [`Peers::tasks`] tells when they have gone.
    pub fn close(&self) {
        self.closed.raise();
        self.links.take().values().for_each(|link| link.end());
        self.arrivals.end_all();
    }

    pub fn tasks(&self) -> usize {
        self.tasks.get()
    }

    pub fn samples(&self, shard: usize) -> Vec<Metric> {
        let links = self.links.borrow();
        let connected = links.values().filter(|link| link.is_connected()).count();
        let queued = links.values().map(|link| link.queued_bytes()).sum();
        let gauges = [
            ("peer_links_out", "Connections to other nodes", connected),
            (
                "peer_links_in",
                "Connections from other nodes",
                self.arrivals.admitted(),
            ),
            (
                "peer_handshakes",
                "Connections that have yet to authenticate",
                self.arrivals.strangers(),
            ),
            (
                "peer_queued_bytes",
                "Bytes waiting to go to other nodes",
                queued,
            ),
        ];
        let gauges = gauges.map(|(name, help, value)| {
            Metric::gauge(name, help, value as u64).label("shard", shard)
        });
        let help = "Links with other nodes that failed or were refused";
        let mut counts = BTreeMap::from(Fault::REASONS.map(|reason| (reason, 0)));
        counts.extend(self.faults.counts());
        let failures = counts.into_iter().map(|(reason, count)| {
            Metric::counter("peer_link_failures", help, count)
                .label("shard", shard)
                .label("reason", reason)
        });
        gauges.into_iter().chain(failures).collect()
    }

    fn context(&self) -> Option<Rc<Context>> {
        self.shard.get()?.0.upgrade()
    }

    fn inbox(&self) -> Option<Rc<dyn Inbox>> {
        self.shard.get()?.1.upgrade()
    }

    fn spawn(&self, task: impl AsyncFnOnce(&Rc<Self>) + 'static) {
        let Some(peers) = self.this.upgrade().filter(|_| !self.closed.is_raised()) else {
            return;
        };
        self.tasks.set(self.tasks.get() + 1);
        self.host.spawn(Box::pin(async move {
            task(&peers).await;
            peers.tasks.set(peers.tasks.get() - 1);
        }));
    }

    async fn within<T>(
        &self,
        (limit, step): (Duration, &'static str),
        work: impl Future<Output = Result<T, Fault>>,
    ) -> Result<T, Fault> {
        let late = async {
            self.host.sleep(limit).await;
            Err(Fault::Late { step, limit })
        };
        or(work, late).await
    }

    fn tell_lost(&self, node: Option<NodeId>, channel: Channel) {
        if let (Some(inbox), Some(node)) = (self.inbox(), node) {
            inbox.link_lost(node, channel);
        }
    }

    fn is_connected(&self, node: Option<NodeId>, channel: Channel) -> bool {
        let links = self.links.borrow();
        (links.iter())
            .any(|((peer, own), link)| (peer.node, *own) == (node, channel) && link.is_connected())
    }
}

impl Network for Peers {
    fn send(&self, to: &Peer, channel: Channel, parts: Vec<Bytes>) {
        if self.closed.is_raised() {
            return;
        }
        let mut links = self.links.borrow_mut();
        let link = links.entry((to.clone(), channel)).or_insert_with(|| {
            let link = Rc::new(Link::new(to.clone(), channel, self.host.random()));
            let own = link.clone();
            self.spawn(async move |peers| own.run(peers).await);
            link
        });
        link.push(parts);
    }
}
