//! The shards as real threads: one pinned glommio executor for each configured core.

use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;

use millrace_broker::StartError;
use millrace_protocols::connection::Adapter;
use millrace_protocols::kafka::KafkaAdapter;
use millrace_protocols::security::{ComponentReport, Security};
use millrace_protocols::wire::WireAdapter;
use millrace_replication::peers::Credentials;
use millrace_replication::{Options, Usage};
use millrace_runtime::channel::bounded;
use millrace_state::cluster::Address;
use prometheus_client::registry::Registry;

use crate::executor::{self, CoreSetup, Link, Thread};
use crate::handle::Handle;
use crate::scrape::Latest;
use crate::shutdown;
use crate::store::Store;

/// Batches of messages between two shards. A sender that finds it full waits.
const CHANNEL_MAX: usize = 64;

/// A bound listener, and the address that clients are told to dial.
#[derive(Debug)]
pub struct Endpoint {
    pub listener: TcpListener,
    pub host: String,
    pub port: u16,
}

impl Endpoint {
    fn address(&self) -> Address {
        Address {
            host: self.host.clone(),
            port: self.port,
        }
    }
}

/// The client listeners.
#[derive(Debug)]
pub struct Listeners {
    /// Only a single node can do without.
    pub wire: Option<Endpoint>,
    pub kafka: Option<Endpoint>,
}

impl Listeners {
    fn wire_address(&self) -> Address {
        let (host, port) = ("embedded".into(), 0);
        (self.wire.as_ref()).map_or(Address { host, port }, Endpoint::address)
    }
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
        options: Options,
        store: &Store,
        listeners: Listeners,
        credentials: Option<Credentials>,
        security: &Security,
        registry: &mut Registry,
    ) -> Result<Self, StartError> {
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
                advertised: Arc::new(listeners.wire_address()),
            },
            threads,
        };
        if let Err(error) = spawned.and_then(|()| node.bring_up(&setup, listeners)) {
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

    fn bring_up(&mut self, setup: &CoreSetup, listeners: Listeners) -> Result<(), StartError> {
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
        let wire = listeners.wire_address();
        let kafka = listeners.kafka.as_ref().map(Endpoint::address);
        let started = self
            .handle
            .ask(0, |core| async move { core.shard.start(wire, kafka).await });
        started.recv().map_err(|_| lost(0))??;
        if let Some(kafka) = listeners.kafka {
            self.listen(setup, kafka, |_| KafkaAdapter::default())?;
        }
        (listeners.wire).map_or(Ok(()), |wire| self.listen(setup, wire, WireAdapter::new))
    }

    fn listen<A: Adapter>(
        &self,
        setup: &CoreSetup,
        Endpoint {
            listener,
            host,
            port,
        }: Endpoint,
        adapter: fn(Arc<Address>) -> A,
    ) -> Result<(), StartError> {
        let advertised = Arc::new(Address { host, port });
        for shard in 0..self.threads.len() {
            // Every shard is woken for a connection, and those that come too late must not block.
            let duplicate = listener
                .set_nonblocking(true)
                .and_then(|()| listener.try_clone());
            let duplicate = OwnedFd::from(duplicate.map_err(|error| setup.failure(shard, error))?);
            let advertised = advertised.clone();
            let listening = self.handle.ask(shard, move |core| async move {
                core.listen(duplicate, move || adapter(advertised.clone()));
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
