//! The shards as real threads: one pinned glommio executor for each configured core.

use std::io;
use std::net::TcpListener;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use glommio::channels::shared_channel::new_bounded;
use millrace_protocols::connection::{Adapter, listen};
use millrace_protocols::kafka::KafkaAdapter;
use millrace_protocols::security::ComponentReport;
use millrace_protocols::wire::WireAdapter;
use millrace_replication::Usage;
use millrace_replication::peers::Credentials;
use millrace_state::cluster::Address;
use prometheus_client::registry::Registry;

use crate::executor::{self, Core, CoreSetup, Job, Link, Thread};
use crate::scrape::{Latest, Reading};
use crate::{Health, Options, Security, StartError, Store, shutdown};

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

/// A way to ask the shards things from any other thread. Its calls block.
#[derive(Clone)]
pub struct Handle {
    pub(crate) inboxes: Arc<[async_channel::Sender<Job>]>,
    metrics: Latest,
    /// What Wire v2 clients are told to dial.
    advertised: Arc<Address>,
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
        let plan = CoreSetup {
            usage: Usage::new(&options),
            options: Arc::new(options),
            layout: store.layout().clone(),
            epoch: Instant::now(),
            credentials,
            workers: security.workers(),
        };
        plan.usage.measure(&plan.layout, crate::store::dir_bytes);
        let mut threads = Vec::new();
        let spawned = (0..plan.options.cores.len()).try_for_each(|index| {
            threads.push(executor::spawn(index, &plan)?);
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
        if let Err(error) = spawned.and_then(|()| node.bring_up(&plan, listeners)) {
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

    fn bring_up(&mut self, plan: &CoreSetup, listeners: Listeners) -> Result<(), StartError> {
        for index in 0..self.threads.len() {
            match self.threads[index].opened.recv() {
                Ok(opened) => opened?,
                Err(_) => {
                    let ended = self.threads.remove(index).handle.join().err();
                    let reason = ended.map_or("its thread ended".into(), |error| error.to_string());
                    return Err(plan.failure(index, reason));
                }
            }
        }
        let lost = |shard| plan.failure(shard, "its thread ended");
        let connect = |(shard, links)| {
            self.handle
                .ask(shard, |core| async move { core.connect(links).await })
        };
        let connected: Vec<_> = links(self.threads.len())
            .into_iter()
            .enumerate()
            .map(connect)
            .collect();
        for (shard, connected) in connected.iter().enumerate() {
            connected.recv().map_err(|_| lost(shard))?;
        }
        let (wire, kafka) = (
            listeners.wire_address(),
            listeners.kafka.as_ref().map(Endpoint::address),
        );
        let started = self
            .handle
            .ask(0, |core| async move { core.shard.start(wire, kafka).await });
        started.recv().map_err(|_| lost(0))??;
        if let Some(kafka) = listeners.kafka {
            self.listen(plan, kafka, |_| KafkaAdapter::default())?;
        }
        (listeners.wire).map_or(Ok(()), |wire| self.listen(plan, wire, WireAdapter::new))
    }

    fn listen<A: Adapter>(
        &self,
        plan: &CoreSetup,
        Endpoint {
            listener,
            host,
            port,
        }: Endpoint,
        adapter: fn(Arc<Address>) -> A,
    ) -> Result<(), StartError> {
        let advertised = Arc::new(Address { host, port });
        for shard in 0..self.threads.len() {
            // glommio tries a plain accept first, which must never block.
            let duplicate = listener
                .set_nonblocking(true)
                .and_then(|()| listener.try_clone());
            let duplicate = OwnedFd::from(duplicate.map_err(|error| plan.failure(shard, error))?);
            let advertised = advertised.clone();
            let listening = self.handle.ask(shard, move |core| async move {
                core.listen(duplicate, move || adapter(advertised.clone()));
            });
            listening
                .recv()
                .map_err(|error| plan.failure(shard, error))?;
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
            let (up, down) = (new_bounded(CHANNEL_MAX), new_bounded(CHANNEL_MAX));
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

impl Handle {
    /// A Wire v2 connection from this process, which is authorized and admitted like any other.
    /// Unlike the other calls, it never blocks the thread. It fails with `NotConnected` once the
    /// shards have ended.
    pub async fn connect(&self) -> io::Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair()?;
        theirs.set_nonblocking(true)?;
        // The descriptor spreads connections over the shards. Each moves to its traffic's shard later.
        let shard = theirs.as_raw_fd() as usize / 2 % self.inboxes.len();
        let adapter = WireAdapter::new(self.advertised.clone());
        let job: Job = Box::new(move |core| {
            Box::pin(
                async move { listen::accept_embedded(&core.connections, theirs.into(), adapter) },
            )
        });
        let sent = self.inboxes[shard].send(job).await;
        sent.map(|()| ours)
            .map_err(|_| io::ErrorKind::NotConnected.into())
    }

    /// Whether any user exists, in the configuration or in the catalog.
    pub fn has_users(&self) -> bool {
        let asked = self.ask(
            0,
            |core| async move { !core.shard.api().users().is_empty() },
        );
        asked.recv().unwrap_or(false)
    }

    /// Takes connections from the other nodes on `listener`, until the shards shut down.
    pub fn start_replication(&self, listener: TcpListener) -> io::Result<()> {
        listener.set_nonblocking(true)?;
        for shard in 0..self.inboxes.len() {
            let duplicate = OwnedFd::from(listener.try_clone()?);
            let listening = self.ask(shard, move |core| async move {
                if let Some(peers) = &core.peers {
                    peers.listen(duplicate);
                }
            });
            listening.recv().map_err(io::Error::other)?;
        }
        Ok(())
    }

    /// Hands over all that this node leads, while its listeners are still open to redirect
    /// clients. It leaves at least half of the time until `deadline` to the rest of the shutdown.
    pub fn stop_replication(&self, deadline: Instant) -> ComponentReport {
        shutdown::hand_over(self, deadline)
    }

    /// Asks every shard. One that does not answer within `timeout` is a reason too.
    pub fn health(&self, timeout: Duration) -> Health {
        let answers = self.gather_all(timeout, |core| {
            (core.shard.index() == 0).then(|| core.shard.health())
        });
        let mut health = Health::default();
        for (shard, answer) in answers.into_iter().enumerate() {
            let Some(answer) = answer else {
                let silent = format!("shard {shard} does not answer");
                health.not_ready.push(silent.clone());
                health.not_writable.push(silent);
                continue;
            };
            health = answer.unwrap_or(health);
        }
        health
    }

    /// Fetches the shards' figures for the next scrape. Shards count in plain memory of their own.
    pub fn refresh_metrics(&self, timeout: Duration) {
        let readings = self.gather_all(timeout, |core| {
            let mut samples = core.shard.metrics();
            samples.extend(core.connections.metrics());
            samples.extend(
                core.peers
                    .iter()
                    .flat_map(|peers| peers.samples(core.shard.index())),
            );
            let (shard, stages) = (core.shard.index(), core.shard.stage_histograms());
            Reading {
                shard,
                samples,
                stages,
            }
        });
        self.metrics.set(readings.into_iter().flatten());
    }

    fn gather_all<T: Send + 'static>(
        &self,
        timeout: Duration,
        look: fn(&Core) -> T,
    ) -> Vec<Option<T>> {
        let deadline = Instant::now() + timeout;
        self.gather(self.inboxes.len(), deadline, move |core| async move {
            look(&core)
        })
    }

    /// Runs `work` on each of the first `shards` at once. `None` is one that missed the deadline.
    pub(crate) fn gather<F: Future<Output: Send + 'static> + 'static>(
        &self,
        shards: usize,
        deadline: Instant,
        work: impl FnOnce(Rc<Core>) -> F + Clone + Send + 'static,
    ) -> Vec<Option<F::Output>> {
        let asked: Vec<_> = (0..shards)
            .map(|shard| self.ask(shard, work.clone()))
            .collect();
        let collect = |answer: mpsc::Receiver<F::Output>| {
            let rest = deadline.saturating_duration_since(Instant::now());
            answer.recv_timeout(rest).ok()
        };
        asked.into_iter().map(collect).collect()
    }

    /// The receiver disconnects if the shard has ended or its inbox is full.
    fn ask<F: Future<Output: Send + 'static> + 'static>(
        &self,
        shard: usize,
        work: impl FnOnce(Rc<Core>) -> F + Send + 'static,
    ) -> mpsc::Receiver<F::Output> {
        let (sender, receiver) = mpsc::sync_channel(1);
        drop(self.inboxes[shard].try_send(Box::new(move |core| {
            Box::pin(async move { drop(sender.send(work(core).await)) })
        })));
        receiver
    }
}
