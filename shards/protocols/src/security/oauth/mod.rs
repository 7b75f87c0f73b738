//! Logins by JWT.
//!
//! One thread checks signatures and another reads the issuer's keys, so that a slow issuer holds up
//! only the logins that need a new key. A set that cannot be read leaves the old one in use.

mod jwt;
mod source;

use std::io;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

pub use self::jwt::{Bearer, JwtError, KeySet, Rules};
pub use self::source::{Authorities, KeySource};
use super::worker::{Thread, Worker};

/// The least time between two reads for unknown keys, and the wait after a read that failed.
const READ_PAUSE: Duration = Duration::from_secs(10);
/// No frame before a login is longer.
const JWT_BYTES_MAX: usize = 8 << 10;

/// Whose JWTs are taken.
#[derive(Debug)]
pub struct OAuthSettings {
    pub rules: Rules,
    pub source: KeySource,
    pub refresh_period: Duration,
}

/// The keys in use. Only the two threads touch them.
#[derive(Clone, Default)]
struct CurrentKeys(Arc<Mutex<Arc<KeySet>>>);

impl CurrentKeys {
    fn get(&self) -> Arc<KeySet> {
        self.0
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .clone()
    }

    fn set(&self, keys: KeySet) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = Arc::new(keys);
    }
}

struct Verifier {
    rules: Rules,
    keys: CurrentKeys,
}

struct Refresher {
    source: KeySource,
    period: Duration,
    keys: CurrentKeys,
    due_at: Instant,
    /// When a JWT with an unknown key may next cause a read.
    unknown_key_at: Instant,
    key_count: Gauge,
    refreshes: Counter,
    failed_refreshes: Counter,
}

impl Refresher {
    fn refresh(&mut self) {
        let pause = match self.source.read() {
            Ok(keys) => {
                self.key_count.set(keys.count() as i64);
                self.keys.set(keys);
                self.refreshes.inc();
                self.period
            }
            Err(problem) => {
                self.failed_refreshes.inc();
                let keys = self.keys.get().count();
                tracing::error!(keys, "keeping the old keys: the JWKS {problem}");
                self.period.min(READ_PAUSE)
            }
        };
        self.due_at = Instant::now() + pause;
    }

    /// Returns how soon to ask again. A read for an unknown key may fail meanwhile.
    fn refresh_if_due(&mut self) -> Duration {
        if Instant::now() >= self.due_at {
            self.refresh();
        }
        (self.due_at.saturating_duration_since(Instant::now())).min(READ_PAUSE)
    }

    fn refresh_for_unknown_key(&mut self) {
        if Instant::now() >= self.unknown_key_at {
            self.refresh();
            self.unknown_key_at = Instant::now() + READ_PAUSE;
        }
    }
}

pub(super) struct OAuthThreads {
    verifier: Thread<Verifier>,
    refresher: Thread<Refresher>,
}

impl OAuthThreads {
    pub fn spawn(
        settings: OAuthSettings,
        shard_cores: &[usize],
        registry: &mut Registry,
    ) -> io::Result<Self> {
        let verifier = Verifier {
            rules: settings.rules,
            keys: CurrentKeys::default(),
        };
        let refresher = Refresher {
            source: settings.source,
            period: settings.refresh_period,
            keys: verifier.keys.clone(),
            due_at: Instant::now(),
            unknown_key_at: Instant::now(),
            key_count: Gauge::default(),
            refreshes: Counter::default(),
            failed_refreshes: Counter::default(),
        };
        let help = "The OAuth issuer's keys that are in use";
        registry.register("millrace_jwks_keys", help, refresher.key_count.clone());
        let help = "Times that the OAuth issuer's keys were read";
        registry.register("millrace_jwks_refreshes", help, refresher.refreshes.clone());
        let help =
            "Times that the OAuth issuer's keys could not be read, and the old ones were kept";
        registry.register(
            "millrace_jwks_failed_refreshes",
            help,
            refresher.failed_refreshes.clone(),
        );
        Ok(Self {
            verifier: Thread::spawn("jwt", verifier, shard_cores)?,
            refresher: Thread::spawn("jwks", refresher, shard_cores)?,
        })
    }

    pub fn workers(&self) -> OAuth {
        OAuth {
            verifier: self.verifier.worker(),
            refresher: self.refresher.worker(),
        }
    }

    /// Says what is unfinished, if anything.
    pub fn stop(self, deadline: Instant) -> Option<String> {
        // A fetch changes nothing that lasts, so a slow issuer need not hold up a shutdown.
        self.refresher.stop(Instant::now());
        self.verifier.stop(deadline)
    }
}

/// A shard's way to those threads.
#[derive(Clone)]
pub struct OAuth {
    verifier: Worker<Verifier>,
    refresher: Worker<Refresher>,
}

impl OAuth {
    pub async fn verify(&self, token: &[u8]) -> Result<Bearer, JwtError> {
        if token.len() > JWT_BYTES_MAX {
            return Err(JwtError::Malformed);
        }
        match self.verify_with_current_keys(token).await {
            Err(JwtError::UnknownKey | JwtError::NoKeys) => {
                self.refresher.run(Refresher::refresh_for_unknown_key).await;
                self.verify_with_current_keys(token).await
            }
            verdict => verdict,
        }
    }

    async fn verify_with_current_keys(&self, token: &[u8]) -> Result<Bearer, JwtError> {
        let token = token.to_vec();
        let verdict = (self.verifier).run(move |it| it.keys.get().verify(&it.rules, &token));
        verdict.await.unwrap_or(Err(JwtError::NoKeys))
    }

    /// Returns how soon to call it again, or `None` once the threads have stopped.
    pub(super) async fn refresh_if_due(&self) -> Option<Duration> {
        self.refresher.run(Refresher::refresh_if_due).await
    }
}
