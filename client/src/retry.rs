//! Deadlines, and pauses between attempts.

use std::time::{Duration, Instant};

use async_io::Timer;
use futures_lite::future;

use crate::{Config, Error};

/// `from + wait`, where a wait too long to represent means practically never.
pub(crate) fn after(from: Instant, wait: Duration) -> Instant {
    from + wait.min(Duration::from_secs(10 * 365 * 24 * 3600))
}

/// Gives `work` up once `limit` has passed.
pub(crate) async fn within<T>(
    limit: Duration,
    work: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    let expiry = async {
        Timer::after(limit).await;
        Err(Error::Timeout(limit))
    };
    future::or(work, expiry).await
}

/// Pauses that double, each shortened at random so that clients spread out.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Backoff {
    min: Duration,
    max: Duration,
    next: Duration,
}

impl Backoff {
    pub fn new(config: &Config) -> Self {
        let min = config.backoff_min.max(Duration::from_millis(1));
        Self {
            min,
            max: config.backoff_max.max(min),
            next: min,
        }
    }

    pub fn pause(&mut self) -> Duration {
        let pause = self.next.mul_f64(0.5 + fastrand::f64() / 2.0);
        self.next = self.next.saturating_mul(2).min(self.max);
        pause
    }

    pub fn reset(&mut self) {
        self.next = self.min;
    }
}

/// The attempts of one call, which end with the request timeout.
pub(crate) struct Retries {
    backoff: Backoff,
    deadline: Instant,
}

impl Retries {
    pub fn new(config: &Config) -> Self {
        Self {
            backoff: Backoff::new(config),
            deadline: after(Instant::now(), config.request_timeout),
        }
    }

    pub fn time_left(&self) -> Duration {
        self.deadline.saturating_duration_since(Instant::now())
    }

    /// Waits for the next attempt, or hands `error` back if there is to be none.
    pub async fn pause_after(&mut self, error: Error) -> Result<(), Error> {
        let pause = self.backoff.pause();
        if !error.is_retryable() || pause >= self.time_left() {
            return Err(error);
        }
        Timer::after(pause).await;
        Ok(())
    }
}
