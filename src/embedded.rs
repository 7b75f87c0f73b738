//! A broker that is used from its own process.
//!
//! Its clients are ordinary ones, over a socket pair in place of TCP. So they pass the same
//! authentication, authorization and admission as any other, and need no listener.

use std::io;
use std::os::unix::net::UnixStream;

use millrace_client::{Config as ClientConfig, Error, blocking};

use crate::broker::{Broker, StartError};
use crate::config::Config;
use crate::report::ShutdownReport;

/// What [`Broker::temporary_with`] starts from.
const TEMPORARY: &str = r#"
broker = { listen = "127.0.0.1:0", kafka_listen = "127.0.0.1:0", memory = "256MiB" }
store.segment_size = "8MiB"
observability = { health_listen = "off", metrics_listen = "off" }
"#;

impl Broker {
    /// A throwaway broker for tests: one shard, free ports on loopback, and files in a temporary
    /// directory that goes when the broker does.
    pub fn temporary() -> Result<Self, StartError> {
        Self::temporary_with("")
    }

    /// As [`Broker::temporary`], with these settings in TOML on top.
    pub fn temporary_with(settings: &str) -> Result<Self, StartError> {
        let prepare = || {
            let directory = tempfile::Builder::new().prefix("millrace-").tempdir()?;
            let mut config: Config = TEMPORARY.parse()?;
            config.metadata_dir = directory.path().join("metadata");
            config.data_dir = directory.path().join("log");
            // The core that this thread is on is allowed, and spreads parallel tests.
            config.cores = Some(vec![rustix::thread::sched_getcpu()]);
            Ok((config.amended(settings)?, directory))
        };
        let (config, directory) = prepare().map_err(|cause| StartError {
            cause,
            cleanup: ShutdownReport::default(),
        })?;
        let mut broker = Self::start(&config)?;
        broker.directory = Some(directory);
        Ok(broker)
    }

    /// Settings that lead a client to this broker. Add credentials if it has users, and hand them
    /// to [`client::Client::connect`](crate::client::Client::connect) on any thread or runtime.
    ///
    /// Once the broker has stopped, such a client's calls fail at once.
    pub fn client_config(&self) -> ClientConfig {
        let shards = self.shards.clone();
        ClientConfig::in_process(move || {
            let shards = shards.clone();
            Box::pin(async move { shards.connect().await })
        })
    }

    /// A connection for a program that speaks Wire v2 itself, handshake included.
    pub fn connect(&self) -> io::Result<UnixStream> {
        futures_lite::future::block_on(self.shards.connect())
    }

    /// A blocking client without credentials. [`blocking::Client::as_async`] has the async one.
    pub fn client(&self) -> Result<blocking::Client, Error> {
        blocking::Client::connect(self.client_config())
    }
}
