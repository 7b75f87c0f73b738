//! The HTTP server for probes and metrics.
//!
//! - One ordinary thread polls every socket and never waits on any one, so a slow client delays
//!   nobody. A second asks the shards, so a stuck shard does not delay `/live`.
//! - A connection carries one request. When all places are taken, the oldest one that is not
//!   waiting for the shards goes, or else the oldest of all.
//! - An answer is gathered after its request arrived; requests that wait together share one.
//! - A scraper on another host is first admitted by a shard, which neither thread waits for.

mod connection;
mod stream;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, mpsc};
use std::task::{Wake, Waker};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use millrace_shards::Certificates;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

pub(crate) use connection::{Admitting, Source};
use connection::{Connection, Question, Response, Service};
use stream::Stream;

const CONNECTIONS_MAX: usize = 64;
/// Far below `CONNECTIONS_MAX`, so that a connection is read before it can become the oldest.
const ACCEPTS_PER_TURN_MAX: usize = 4;
const ACCEPT_RETRY: Duration = Duration::from_millis(20);

/// Dropping it closes the listeners and every connection.
pub(crate) struct Server {
    wake: UnixStream,
    thread: Option<JoinHandle<()>>,
}

impl Server {
    pub fn start(
        health: Option<TcpListener>,
        metrics: Option<TcpListener>,
        metrics_certificates: Option<Certificates>,
        source: Arc<dyn Source>,
    ) -> io::Result<Self> {
        let mut listeners = Vec::new();
        listeners.extend(health.map(|listener| (listener, Service::Health)));
        listeners.extend(metrics.map(|listener| (listener, Service::Metrics)));
        for (listener, _) in &listeners {
            listener.set_nonblocking(true)?;
        }
        let (wake, woken) = UnixStream::pair()?;
        woken.set_nonblocking(true)?;
        wake.set_nonblocking(true)?;
        let (questions, asked) = mpsc::sync_channel::<Question>(1);
        let (answer, answers) = mpsc::sync_channel(1);
        let waker = Waker::from(Arc::new(WakeSocket(wake.try_clone()?)));
        let (answered, asked_source) = (waker.clone(), source.clone());
        // Ends by itself once the poller has gone; joining it could mean waiting for a shard.
        thread::Builder::new()
            .name("http-status".into())
            .spawn(move || {
                for question in asked {
                    let _ = answer.send(question.answer(&*asked_source));
                    answered.wake_by_ref();
                }
            })?;
        let poller = Poller {
            listeners,
            metrics_certificates,
            source,
            waker,
            connections: VecDeque::new(),
            woken,
            questions,
            answers,
            is_asking: false,
        };
        let thread = thread::Builder::new()
            .name("http".into())
            .spawn(|| poller.run())?;
        Ok(Self {
            wake,
            thread: Some(thread),
        })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.wake.shutdown(Shutdown::Write);
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

/// Gives the poller another turn. Shards use it too, so it never blocks.
struct WakeSocket(UnixStream);

impl Wake for WakeSocket {
    fn wake(self: Arc<Self>) {
        let _ = (&self.0).write(&[0]);
    }
}

struct Poller {
    listeners: Vec<(TcpListener, Service)>,
    metrics_certificates: Option<Certificates>,
    source: Arc<dyn Source>,
    waker: Waker,
    /// Oldest first.
    connections: VecDeque<Connection>,
    /// A byte announces an answer or an admission; the end of the stream stops the server.
    woken: UnixStream,
    questions: mpsc::SyncSender<Question>,
    answers: mpsc::Receiver<Response>,
    is_asking: bool,
}

impl Poller {
    fn run(mut self) {
        while !matches!(self.woken.read(&mut [0; 8]), Ok(0)) {
            if let Ok(response) = self.answers.try_recv() {
                self.is_asking = false;
                self.connections
                    .iter_mut()
                    .for_each(|c| c.answer_if_asked(&response));
            }
            self.accept();
            let now = Instant::now();
            self.connections
                .retain_mut(|c| now < c.deadline && c.advance(&*self.source, &self.waker));
            self.ask();
            self.wait();
        }
    }

    fn accept(&mut self) {
        for (listener, service) in &self.listeners {
            for _ in 0..ACCEPTS_PER_TURN_MAX {
                let accepted = listener.accept().and_then(|(socket, peer)| {
                    let tls = match service {
                        Service::Health => None,
                        Service::Metrics => self.metrics_certificates.as_mut(),
                    };
                    let stream = Stream::new(socket, tls.map(Certificates::current))?;
                    Ok(Connection::new(stream, peer, *service))
                });
                match accepted {
                    Ok(connection) => {
                        if self.connections.len() == CONNECTIONS_MAX {
                            let idle = self.connections.iter().position(|c| !c.awaits_answer());
                            self.connections.remove(idle.unwrap_or(0));
                        }
                        self.connections.push_back(connection);
                    }
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                    Err(_) => {
                        // Out of descriptors, most likely: the listener stays readable.
                        thread::sleep(ACCEPT_RETRY);
                        break;
                    }
                }
            }
        }
    }

    fn ask(&mut self) {
        if !self.is_asking
            && let Some(question) = self.connections.iter().find_map(Connection::question)
        {
            self.connections
                .iter_mut()
                .for_each(|c| c.mark_asked(question));
            self.is_asking = self.questions.try_send(question).is_ok();
        }
    }

    fn wait(&self) {
        let mut sockets = vec![PollFd::new(&self.woken, PollFlags::IN)];
        sockets.extend(
            self.listeners
                .iter()
                .map(|(l, _)| PollFd::new(l, PollFlags::IN)),
        );
        sockets.extend(self.connections.iter().filter_map(Connection::interest));
        let timeout = self.connections.front().and_then(|oldest| {
            Timespec::try_from(oldest.deadline.saturating_duration_since(Instant::now())).ok()
        });
        // An interrupted wait is only an early turn.
        let _ = poll(&mut sockets, timeout.as_ref());
    }
}
