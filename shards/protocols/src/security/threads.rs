//! Starts and stops the threads that hash tokens, check JWTs and do TLS handshakes.

use std::io;
use std::time::{Duration, Instant};

use prometheus_client::registry::Registry;

use super::certificates::Certificates;
use super::client_name::ClientName;
use super::oauth::{OAuth, OAuthSettings, OAuthThreads};
use super::worker::{Thread, Worker};

/// How clients log in, beyond the users' own tokens.
#[derive(Debug, Default)]
pub struct LoginSettings {
    pub client_name: ClientName,
    pub oauth: Option<OAuthSettings>,
    /// The longest that a login by token or JWT lasts.
    pub lifetime_max: Option<Duration>,
}

/// The running threads. They stop after the shards, which use them.
pub struct Security {
    hasher: Thread<()>,
    /// One for each set of certificates, so that a flood at one listener does not hold up another's.
    tls: Vec<Thread<Certificates>>,
    oauth: Option<OAuthThreads>,
    client_name: ClientName,
    lifetime_max: Option<Duration>,
}

/// A shard's way to those threads.
#[derive(Clone)]
pub struct Workers {
    pub hasher: Worker<()>,
    pub oauth: Option<OAuth>,
    pub client_name: ClientName,
    pub lifetime_max: Option<Duration>,
}

impl Security {
    /// The threads keep off `shard_cores` if the process has any others.
    pub fn start(
        certificates: Vec<Certificates>,
        logins: LoginSettings,
        shard_cores: &[usize],
        registry: &mut Registry,
    ) -> io::Result<Self> {
        let tls = (certificates.into_iter()).map(|set| Thread::spawn("tls", set, shard_cores));
        let oauth = (logins.oauth).map(|it| OAuthThreads::spawn(it, shard_cores, registry));
        Ok(Self {
            hasher: Thread::spawn("logins", (), shard_cores)?,
            tls: tls.collect::<io::Result<_>>()?,
            oauth: oauth.transpose()?,
            client_name: logins.client_name,
            lifetime_max: logins.lifetime_max,
        })
    }

    pub fn workers(&self) -> Workers {
        Workers {
            hasher: self.hasher.worker(),
            oauth: self.oauth.as_ref().map(OAuthThreads::workers),
            client_name: self.client_name,
            lifetime_max: self.lifetime_max,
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
        unfinished.extend(self.oauth.and_then(|oauth| oauth.stop(deadline)));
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
