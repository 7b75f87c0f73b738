//! Starts and stops the threads that hash tokens and do TLS handshakes.

use std::io;
use std::time::{Duration, Instant};

use super::certificates::Certificates;
use super::worker::{Thread, Worker};

/// The running threads. They stop after the shards, which use them.
pub struct Security {
    hasher: Thread<()>,
    /// One for each set of certificates, so that a flood at one listener does not hold up another's.
    tls: Vec<Thread<Certificates>>,
}

/// A shard's way to those threads.
#[derive(Clone)]
pub struct Workers {
    pub hasher: Worker<()>,
}

impl Security {
    /// The threads keep off `shard_cores` if the process has any others.
    pub fn start(certificates: Vec<Certificates>, shard_cores: &[usize]) -> io::Result<Self> {
        let tls = (certificates.into_iter()).map(|set| Thread::spawn("tls", set, shard_cores));
        Ok(Self {
            hasher: Thread::spawn("logins", (), shard_cores)?,
            tls: tls.collect::<io::Result<_>>()?,
        })
    }

    pub fn workers(&self) -> Workers {
        Workers {
            hasher: self.hasher.worker(),
        }
    }

    /// The way to the thread of the set that had this place at the start.
    pub fn tls_worker(&self, certificates: usize) -> Worker<Certificates> {
        self.tls[certificates].worker()
    }

    /// Ends the threads, and returns by `deadline`.
    pub fn stop(self, deadline: Instant) -> ComponentReport {
        let began = Instant::now();
        let mut unfinished = Vec::from_iter(self.hasher.stop(deadline));
        unfinished.extend(self.tls.into_iter().filter_map(|tls| tls.stop(deadline)));
        ComponentReport {
            component: "security".into(),
            elapsed: began.elapsed(),
            unfinished,
        }
    }
}

/// How one part of a shutdown went.
#[derive(Clone, Debug)]
pub struct ComponentReport {
    pub component: String,
    pub elapsed: Duration,
    /// Empty if it finished.
    pub unfinished: Vec<String>,
}
