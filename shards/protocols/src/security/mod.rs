//! What a node needs before any listener opens: its certificates, and threads for slow work.
//!
//! Hashing a token takes milliseconds and a TLS handshake a good part of one, so neither runs on a
//! shard. Each has a thread, so that a flood of one does not hold up the other.

pub mod certificates;
mod logins;
mod report;
mod scram;
mod secret;
mod tls;
mod worker;

use std::io;
use std::time::Instant;

use prometheus_client::registry::Registry;

use worker::Thread;

pub use certificates::{Certificates, TlsError, TlsSettings};
pub use logins::Logins;
pub use report::ComponentReport;
pub use scram::Scram;
pub use secret::{Hash, fingerprint, hash_token};
pub use tls::Tls;
pub use tls::accept;
pub use worker::Worker;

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
