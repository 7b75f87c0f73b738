//! Starts and stops the threads that hash tokens and do TLS handshakes.

use std::io;
use std::time::{Duration, Instant};

use prometheus_client::registry::Registry;

use super::certificates::Certificates;
use super::worker::{Thread, Worker};

/// The running threads. They stop after the shards, which use them.
pub struct Security {
    hasher: Thread<()>,
    tls: Option<Thread<Certificates>>,
}

/// A shard's way to those threads.
#[derive(Clone)]
pub struct Workers {
    pub hasher: Worker<()>,
    /// `None` while TLS is off.
    pub tls: Option<Worker<Certificates>>,
}

impl Security {
    /// The threads keep off `shard_cores` if the process has any others.
    pub fn start(
        certificates: Option<Certificates>,
        shard_cores: &[usize],
        registry: &mut Registry,
    ) -> io::Result<Self> {
        let tls = certificates.map(|certificates| {
            certificates.register(registry);
            Thread::spawn("tls", certificates, shard_cores)
        });
        Ok(Self {
            hasher: Thread::spawn("logins", (), shard_cores)?,
            tls: tls.transpose()?,
        })
    }

    pub fn workers(&self) -> Workers {
        Workers {
            hasher: self.hasher.worker(),
            tls: self.tls.as_ref().map(Thread::worker),
        }
    }

    /// Ends the threads, and returns by `deadline`.
    pub fn stop(self, deadline: Instant) -> ComponentReport {
        let began = Instant::now();
        let left = [
            self.hasher.stop(deadline),
            self.tls.and_then(|tls| tls.stop(deadline)),
        ];
        ComponentReport {
            component: "security".into(),
            elapsed: began.elapsed(),
            unfinished: left.into_iter().flatten().collect(),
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
