//! The shards as real threads: one pinned glommio executor for each configured core.

use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;

use millrace_broker::StartError;
use millrace_protocols::security::{ComponentReport, Security};
use millrace_replication::peers::Credentials;
use millrace_replication::{Options, Usage};
use millrace_runtime::channel::bounded;
use millrace_state::cluster::{Address, ClientProtocol, Listener};
use prometheus_client::registry::Registry;

use crate::executor::{self, CoreSetup, Link, Thread};
use crate::handle::Handle;
use crate::scrape::Latest;
use crate::shutdown;
use crate::store::Store;
use crate::topic_series::TopicSeries;

/// Batches of messages between two shards. A sender that finds it full waits.
const CHANNEL_MAX: usize = 64;

/// A bound client listener.
#[derive(Debug)]
pub struct Endpoint {
    pub socket: TcpListener,
    pub listener: Listener,
    /// If it takes TLS, the place of its set among those that [`Security`] was started with.
    pub certificates: Option<usize>,
}

/// What the protocol's listener in `[broker]` advertises, unless it is off.
fn broker_address(endpoints: &[Endpoint], protocol: ClientProtocol) -> Option<Address> {
    let mut listeners = endpoints.iter().map(|endpoint| &endpoint.listener);
    let found = listeners.find(|it| it.protocol == protocol && !it.is_extra());
    found.map(|listener| listener.address.clone())
}

/// Only a single node can do without that listener.
fn wire_address(endpoints: &[Endpoint]) -> Address {
    let (host, port) = ("embedded".into(), 0);
    broker_address(endpoints, ClientProtocol::Wire).unwrap_or(Address { host, port })
}

/// The running shards.
pub struct Node {
    handle: Handle,
    threads: Vec<Thread>,
}

impl Node {
    /// Recovers every lane, then accepts clients. It blocks; on an error its threads have ended.
    /// There are `credentials` exactly when there is `options.cluster`.
    pub fn start(
        mut options: Options,
        store: &Store,
        endpoints: Vec<Endpoint>,
        credentials: Option<Credentials>,
        security: &Security,
        registry: &mut Registry,
    ) -> Result<Self, StartError> {
        let listeners = endpoints.iter().map(|endpoint| endpoint.listener.clone());
        options.listeners = listeners.filter(Listener::is_in_catalog).collect();
        let embedded = Listener::of_broker(ClientProtocol::Wire, wire_address(&endpoints));
        let setup = CoreSetup {
            usage: Usage::new(&options),
            options: Arc::new(options),
            layout: store.layout().clone(),
            epoch: Instant::now(),
            credentials,
            workers: security.workers(),
        };
        setup.usage.measure(&setup.layout, crate::store::dir_bytes);
        let mut threads = Vec::new();
        let spawned = (0..setup.options.cores.len()).try_for_each(|index| {
            threads.push(executor::spawn(index, &setup)?);
            Ok(())
        });
        let mut node = Self {
            handle: Handle {
                inboxes: threads.iter().map(|thread| thread.inbox.clone()).collect(),
                metrics: Latest::default(),
                topics: Arc::new(TopicSeries::new(setup.options.topic_series_max).into()),
                embedded: Arc::new(embedded),
            },
            threads,
        };
        if let Err(error) = spawned.and_then(|()| node.bring_up(&setup, endpoints, security)) {
            node.join();
            return Err(error);
        }
        registry.register_collector(Box::new(node.handle.metrics.clone()));
        Ok(node)
    }

    pub fn handle(&self) -> Handle {
        self.handle.clone()
    }

    /// Stops admission, answers and drains what is under way, then flushes and checkpoints.
    /// It returns by `deadline`. [`Handle::stop_replication`] comes first.
    pub fn shutdown(mut self, deadline: Instant) -> Vec<ComponentReport> {
        let reports = shutdown::run(&self.handle, deadline);
        if Instant::now() < deadline {
            self.join();
        }
        reports
    }

    fn bring_up(
        &mut self,
        setup: &CoreSetup,
        endpoints: Vec<Endpoint>,
        security: &Security,
    ) -> Result<(), StartError> {
        for index in 0..self.threads.len() {
            match self.threads[index].opened.recv() {
                Ok(opened) => opened?,
                Err(_) => {
                    let ended = self.threads.remove(index).handle.join().err();
                    let reason = ended.map_or("its thread ended".into(), |error| error.to_string());
                    return Err(setup.failure(index, reason));
                }
            }
        }
        let lost = |shard| setup.failure(shard, "its thread ended");
        let connect = |(shard, links)| {
            self.handle
                .ask(shard, |core| async move { core.connect(links) })
        };
        let connected: Vec<_> = links(self.threads.len())
            .into_iter()
            .enumerate()
            .map(connect)
            .collect();
        for (shard, connected) in connected.iter().enumerate() {
            connected.recv().map_err(|_| lost(shard))?;
        }
        let wire = wire_address(&endpoints);
        let kafka = broker_address(&endpoints, ClientProtocol::Kafka);
        let started = self
            .handle
            .ask(0, |core| async move { core.shard.start(wire, kafka).await });
        started.recv().map_err(|_| lost(0))??;
        (endpoints.into_iter()).try_for_each(|endpoint| self.listen(setup, endpoint, security))
    }

    fn listen(
        &self,
        setup: &CoreSetup,
        endpoint: Endpoint,
        security: &Security,
    ) -> Result<(), StartError> {
        let socket = endpoint.socket;
        for shard in 0..self.threads.len() {
            // Every shard is woken for a connection, and those that come too late must not block.
            let duplicate = socket
                .set_nonblocking(true)
                .and_then(|()| socket.try_clone());
            let duplicate = OwnedFd::from(duplicate.map_err(|error| setup.failure(shard, error))?);
            let listener = endpoint.listener.clone();
            let tls = endpoint.certificates.map(|set| security.tls_worker(set));
            let listening = self.handle.ask(shard, move |core| async move {
                core.listen(duplicate, listener, tls);
            });
            listening
                .recv()
                .map_err(|error| setup.failure(shard, error))?;
        }
        Ok(())
    }

    fn join(&mut self) {
        self.threads
            .iter()
            .for_each(|thread| _ = thread.inbox.close());
        // A panic on a shard has already ended the process through its hook.
        self.threads
            .drain(..)
            .for_each(|thread| drop(thread.handle.join()));
    }
}

/// For each shard, its links to all the others.
fn links(shards: usize) -> Vec<Vec<Link>> {
    let mut links: Vec<Vec<Link>> = (0..shards).map(|_| Vec::new()).collect();
    for high in 0..shards {
        for low in 0..high {
            let (up, down) = (bounded(CHANNEL_MAX), bounded(CHANNEL_MAX));
            for (own, peer, sender, receiver) in
                [(low, high, up.0, down.1), (high, low, down.0, up.1)]
            {
                links[own].push(Link {
                    peer,
                    sender,
                    receiver,
                });
            }
        }
    }
    links
}
