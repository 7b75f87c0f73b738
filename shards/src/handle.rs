//! What other threads may ask of the running shards.

use std::io;
use std::net::TcpListener;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::time::{Duration, Instant};

use futures_lite::future::or;
use millrace_broker::Health;
use millrace_protocols::connection::{Admission, Scraper, listen};
use millrace_protocols::wire::WireAdapter;
use millrace_replication::peers::Credentials;
use millrace_state::cluster::Listener;

use crate::executor::{Core, Job};
use crate::scrape::{Latest, Reading};
use crate::topic_series::TopicSeries;

/// A way to ask the shards things from any other thread. Its calls block.
#[derive(Clone)]
pub struct Handle {
    pub(crate) inboxes: Arc<[async_channel::Sender<Job>]>,
    pub(crate) metrics: Latest,
    pub(crate) topics: Arc<Mutex<TopicSeries>>,
    /// The one that clients in this process count as having come in by.
    pub(crate) embedded: Arc<Listener>,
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
        let (listener, adapter) = (self.embedded.clone(), WireAdapter::default());
        let job: Job = Box::new(move |core| {
            Box::pin(async move {
                listen::accept_embedded(&core.connections, theirs.into(), listener, adapter)
            })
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

    /// Decides what a scraper on another host is given, without blocking. `None` if the shards have
    /// ended or are stuck. Dropping the future ends its login.
    pub fn admit_scraper(
        &self,
        scraper: Scraper,
    ) -> impl Future<Output = Option<Admission>> + use<> {
        let (sender, receiver) = async_channel::bounded(1);
        // Always the same shard, which then knows all of an address's failures.
        self.ask(0, |core| async move {
            let admit =
                async { _ = sender.try_send(core.connections.admit_scraper(scraper).await) };
            or(sender.closed(), admit).await;
        });
        async move { receiver.recv().await.ok() }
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

    /// Has the links between nodes use these from now on. Says whether every shard took them.
    pub fn set_credentials(&self, credentials: &Credentials) -> bool {
        let give = |shard| {
            let credentials = credentials.clone();
            self.ask(shard, move |core| async move {
                if let Some(peers) = &core.peers {
                    peers.set_credentials(credentials);
                }
            })
        };
        let given = Vec::from_iter((0..self.inboxes.len()).map(give));
        given.iter().all(|taken| taken.recv().is_ok())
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

    /// Fetches the shards' metrics for the next scrape. Shards count in plain memory of their own.
    pub fn refresh_metrics(&self, timeout: Duration, with_names: bool) {
        // Held to the end, or a scrape that is overtaken would set counters back.
        let mut topics = self.topics.lock().unwrap_or_else(PoisonError::into_inner);
        let deadline = Instant::now() + timeout;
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
        let read_topics = |core: Rc<Core>| async move { core.shard.read_topics().await };
        topics.update(self.gather(self.inboxes.len(), deadline, read_topics));
        (self.metrics).set(readings.into_iter().flatten(), topics.metrics(), with_names);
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
    pub(crate) fn ask<F: Future<Output: Send + 'static> + 'static>(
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
