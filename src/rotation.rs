//! A thread that reads the cluster's token and certificates again, and gives the shards any change.

use std::io;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use millrace_shards::Handle;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::registry::Registry;
use tracing::{error, info};

use crate::config::{CredentialContents, CredentialFiles, FileProblem};

/// A change counts once two reads in a row agree, so that half of one is seldom seen.
const PERIOD: Duration = Duration::from_millis(500);

/// Dropping it ends the thread.
pub(crate) struct Rotation {
    _running: mpsc::Sender<()>,
}

impl Rotation {
    /// The shards have the credentials that were made of `in_use`.
    pub fn start(
        files: CredentialFiles,
        in_use: CredentialContents,
        shards: Handle,
        registry: &mut Registry,
    ) -> io::Result<Self> {
        let mut watcher = Watcher {
            files,
            last_read: Ok(in_use.clone()),
            in_use,
            shards,
            logged: None,
            reloads: Counter::default(),
            failed_reloads: Counter::default(),
        };
        let help = "Times that the cluster's changed token or certificates were taken into use";
        registry.register("millrace_peer_reloads", help, watcher.reloads.clone());
        let help = "Times that the cluster's changed token or certificates were refused, and the old ones kept";
        let failed = watcher.failed_reloads.clone();
        registry.register("millrace_peer_failed_reloads", help, failed);

        let (running, stopped) = mpsc::channel();
        let thread = std::thread::Builder::new().name("rotation".into());
        thread.spawn(move || {
            while stopped.recv_timeout(PERIOD) == Err(RecvTimeoutError::Timeout) {
                watcher.check();
            }
        })?;
        Ok(Self { _running: running })
    }
}

struct Watcher {
    files: CredentialFiles,
    in_use: CredentialContents,
    last_read: Result<CredentialContents, FileProblem>,
    shards: Handle,
    /// Refused files are tried at every check, since a certificate may only be early.
    logged: Option<FileProblem>,
    reloads: Counter,
    failed_reloads: Counter,
}

impl Watcher {
    fn check(&mut self) {
        let read = self.files.read();
        if read != self.last_read {
            (self.last_read, self.logged) = (read, None);
        } else if let Err(refused) = read.and_then(|contents| self.apply(contents))
            && self.logged.is_none()
        {
            let FileProblem { key, problem } = self.logged.insert(refused);
            error!(key, problem, "keeping the cluster's old credentials");
            self.failed_reloads.inc();
        }
    }

    fn apply(&mut self, contents: CredentialContents) -> Result<(), FileProblem> {
        if contents == self.in_use {
            return Ok(());
        }
        let credentials = self.files.credentials(&contents)?;
        // If a shard is too busy to take them, the next check tries again.
        if self.shards.set_credentials(&credentials) {
            let tokens = credentials.token_count();
            info!(tokens, "the cluster's credentials were reloaded");
            self.in_use = contents;
            self.reloads.inc();
        }
        Ok(())
    }
}
