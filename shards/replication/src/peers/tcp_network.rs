//! [`TcpNetwork`]: one shard's links in both directions, and their metrics.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::rc::{Rc, Weak};

use bytes::Bytes;
use millrace_runtime::{Class, Host, Metric, Signal};
use millrace_state::NodeId;

use super::credentials::Credentials;
use super::endpoint::Endpoint;
use super::fault::Fault;
use super::incoming::Incoming;
use super::outgoing::{Link, Links};
use crate::node::{Channel, Context, Inbox, Network, Peer};

/// One shard's [`Network`], over TCP.
pub struct TcpNetwork {
    this: Weak<Self>,
    pub(super) endpoint: Endpoint,
    pub(super) links: Links,
    pub(super) incoming: Incoming,
    /// The tasks that hold a socket.
    tasks: Cell<usize>,
    pub(super) closed: Signal,
}

impl TcpNetwork {
    pub fn new(host: Rc<dyn Host>, node: NodeId, credentials: Credentials) -> Rc<Self> {
        Rc::new_cyclic(|this| Self {
            this: this.clone(),
            endpoint: Endpoint::new(host, node, credentials),
            links: Links::default(),
            incoming: Incoming::default(),
            tasks: Cell::new(0),
            closed: Signal::default(),
        })
    }

    /// Names the shard that gets this core's messages.
    pub fn attach(self: &Rc<Self>, context: &Rc<Context>, inbox: Weak<dyn Inbox>) {
        self.endpoint.attach(context, inbox);
        context.mesh.register(self);
    }

    /// Links that these would not allow end. The others go on, and lose no message.
    pub fn set_credentials(&self, credentials: Credentials) {
        self.endpoint.set_credentials(credentials);
    }

    /// The connected links that have messages still to write.
    pub fn unflushed(&self) -> usize {
        self.links.sending()
    }

    /// Ends the listener and every link. [`TcpNetwork::tasks`] tells when they have gone.
    pub fn close(&self) {
        self.closed.raise();
        self.links.end_all();
        self.incoming.end_all();
    }

    pub fn tasks(&self) -> usize {
        self.tasks.get()
    }

    pub fn samples(&self, shard: usize) -> Vec<Metric> {
        let (connected, queued) = (self.links.connected(), self.links.queued_bytes());
        let gauges = [
            ("peer_links_out", "Connections to other nodes", connected),
            (
                "peer_links_in",
                "Connections from other nodes",
                self.incoming.authenticated(),
            ),
            (
                "peer_links_unencrypted",
                "Connections in clear, from nodes that are not upgraded yet",
                self.incoming.unencrypted(),
            ),
            (
                "peer_handshakes",
                "Connections that have yet to authenticate",
                self.incoming.unauthenticated(),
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
        counts.extend(self.endpoint.faults.counts());
        let failures = counts.into_iter().map(|(reason, count)| {
            Metric::counter("peer_link_failures", help, count)
                .label("shard", shard)
                .label("reason", reason)
        });
        let help = "The cluster tokens that are accepted: 2 while one replaces the other";
        let tokens = self.endpoint.credentials().token_count() as u64;
        let tokens = (shard == 0).then(|| Metric::gauge("peer_tokens", help, tokens));
        gauges.into_iter().chain(failures).chain(tokens).collect()
    }

    pub(super) fn spawn(&self, class: Class, task: impl AsyncFnOnce(&Rc<Self>) + 'static) {
        let Some(peers) = self.this.upgrade().filter(|_| !self.closed.is_raised()) else {
            return;
        };
        self.tasks.set(self.tasks.get() + 1);
        self.endpoint.host.spawn_in(
            class,
            Box::pin(async move {
                task(&peers).await;
                peers.tasks.set(peers.tasks.get() - 1);
            }),
        );
    }
}

impl Network for TcpNetwork {
    fn send(&self, to: &Peer, channel: Channel, parts: Vec<Bytes>) {
        if self.closed.is_raised() {
            return;
        }
        self.links.push(to, channel, parts, || {
            let link = Rc::new(Link::new(to.clone(), channel, self.endpoint.host.random()));
            let own = link.clone();
            self.spawn(channel.traffic.class(), async move |peers| {
                own.run(&peers.endpoint, &peers.links).await
            });
            link
        });
    }
}
