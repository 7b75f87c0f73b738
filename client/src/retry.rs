//! Deadlines, and pauses between attempts.

use std::time::{Duration, Instant};

use async_io::Timer;
use futures_lite::future;

use crate::config::Config;
use crate::error::Error;
use crate::nodes::Route;

/// The longest pause early in an outage, so that a new leader is noticed promptly.
const PAUSE_EARLY_MAX: Duration = Duration::from_millis(80);
/// Redirects that are followed with no pause. Nodes that name each other need time to agree.
pub(crate) const REDIRECTS_MAX: u32 = 2;
const TIMEOUT_STEPS: u32 = 4;

/// `from + wait`, where a wait too long to represent means practically never.
pub(crate) fn after(from: Instant, wait: Duration) -> Instant {
    from + wait.min(Duration::from_secs(10 * 365 * 24 * 3600))
}

/// Gives `work` up once `limit` has passed. The time is counted in steps, so that a long stretch in
/// which nobody polled `work` does not use it all.
pub(crate) async fn within<T>(
    limit: Duration,
    work: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    let expiry = async {
        for _ in 0..TIMEOUT_STEPS {
            Timer::after(limit / TIMEOUT_STEPS).await;
        }
        Err(Error::Timeout(limit))
    };
    future::or(work, expiry).await
}

/// Pauses that double, up to a quarter of the time already spent, each shortened at random so that
/// clients spread out.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Backoff {
    min: Duration,
    max: Duration,
    next: Duration,
    spent: Duration,
}

impl Backoff {
    pub fn new(config: &Config) -> Self {
        let min = config.backoff_min.max(Duration::from_millis(1));
        Self {
            min,
            max: config.backoff_max.max(min),
            next: min,
            spent: Duration::ZERO,
        }
    }

    pub fn pause(&mut self) -> Duration {
        let pause = self.next.mul_f64(0.5 + fastrand::f64() / 2.0);
        self.spent = self.spent.saturating_add(pause);
        let ceiling = (self.spent / 4)
            .max(PAUSE_EARLY_MAX)
            .clamp(self.min, self.max);
        self.next = self.next.saturating_mul(2).min(ceiling);
        pause
    }

    pub fn reset(&mut self) {
        (self.next, self.spent) = (self.min, Duration::ZERO);
    }
}

/// The attempts of one call, which end with the request timeout.
pub(crate) struct Retries {
    backoff: Backoff,
    deadline: Instant,
    redirects: u32,
}

impl Retries {
    pub fn new(config: &Config) -> Self {
        Self {
            backoff: Backoff::new(config),
            deadline: after(Instant::now(), config.request_timeout),
            redirects: 0,
        }
    }

    pub fn time_left(&self) -> Duration {
        self.deadline.saturating_duration_since(Instant::now())
    }

    /// Whether the next attempt may go at once to the node that `error` has `named`.
    pub fn can_redirect(&self, error: &Error, named: &Route) -> bool {
        error.is_retryable() && named.is_some() && self.redirects < REDIRECTS_MAX
    }

    /// As [`Retries::pause_after`], but follows a redirect with no pause.
    pub async fn before_retry(&mut self, error: Error, named: &Route) -> Result<(), Error> {
        if self.can_redirect(&error, named) {
            self.redirects += 1;
            return Ok(());
        }
        self.redirects = 0;
        self.pause_after(error).await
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

/// Whole milliseconds, rounded up. The broker refuses what is out of its range.
pub(crate) fn millis(duration: Duration) -> u128 {
    duration.as_nanos().div_ceil(1_000_000)
}
