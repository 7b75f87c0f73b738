//! Holds one caller to its quotas: what it is charged, and how long it must pause.

use std::cell::Cell;
use std::time::Duration;

use futures_lite::future::{or, poll_once};
use millrace_runtime::pace_nth;
use millrace_state::settings::Durability;
use millrace_state::{Error, Operation, Topic};

use super::quotas::{Payer, Quota};
use super::scope::Scope;

/// Writes are refused while their quota is spent for longer than this. Pauses alone would not hold
/// back a client that opens a new connection for each.
const DEBT_MAX: Duration = Duration::from_secs(10);

const REFUSAL_PAUSE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Throttle {
    until: Cell<Option<Duration>>,
    /// The client closed its end while a write quota kept its requests unread.
    pub has_given_up: Cell<bool>,
}

impl Throttle {
    fn extend(&self, until: Duration) {
        self.until.set(self.until.get().max(Some(until)));
    }
}

impl Scope {
    fn quotas(&self, topic: &Topic, operation: Operation) -> impl Iterator<Item = Quota> + use<> {
        let quota = |payer, bytes_per_second| Quota {
            payer,
            operation,
            bytes_per_second,
        };
        let of_user = self.user().and_then(|user| {
            let rate = user.quotas.of(operation)?;
            Some(quota(Payer::User(user.name.clone()), rate))
        });
        let of_topic =
            (topic.settings.quotas.of(operation)).map(|it| quota(Payer::Topic(topic.id), it));
        of_user.into_iter().chain(of_topic)
    }

    /// Waits until the quotas of `topics` and the caller's allow a read. It fails if one still holds
    /// it back when `interrupted` resolves.
    pub(super) async fn wait_to_read<'a, F: Future<Output = ()>>(
        &self,
        topics: impl Iterator<Item = &'a Topic>,
        interrupted: impl Fn() -> F,
    ) -> Result<(), Error> {
        let mut free_at = Duration::ZERO;
        for (at, topic) in topics.enumerate() {
            for quota in self.quotas(topic, Operation::Read) {
                free_at = free_at.max(self.shared.meters.free_at(&quota));
            }
            pace_nth(at).await;
        }
        if !free_at.is_zero() && free_at > self.router.host.now() {
            self.shared.counters.read_throttles.add(1);
            or(self.pause_until(free_at), interrupted()).await;
            if poll_once(interrupted()).await.is_some() {
                return Err(Error::OverQuota);
            }
        }
        Ok(())
    }

    /// Counts records that were read against the quotas of their topic and of the caller.
    pub fn charge_read(&self, topic: &Topic, bytes: usize) {
        for quota in self.quotas(topic, Operation::Read).filter(|_| bytes > 0) {
            (self.shared.meters).charge(&self.router.context, quota, bytes);
        }
    }

    /// The same for records that are about to be written, unless a quota is deep in debt.
    pub fn charge_write(
        &self,
        topic: &Topic,
        bytes: usize,
        durability: Durability,
    ) -> Result<(), Error> {
        // A client that stopped waiting for the answer sends the records again elsewhere.
        if self.throttle.has_given_up.get() && durability != Durability::Accepted {
            return Err(Error::OverQuota);
        }
        let meters = &self.shared.meters;
        for quota in self.quotas(topic, Operation::Write) {
            let now = self.router.host.now();
            if meters.free_at(&quota) > now + DEBT_MAX {
                self.throttle.extend(now + REFUSAL_PAUSE);
                return Err(Error::OverQuota);
            }
        }
        for quota in self.quotas(topic, Operation::Write) {
            (self.throttle).extend(meters.charge(&self.router.context, quota, bytes));
        }
        Ok(())
    }

    /// How long the connection will pause for the request that is being served.
    pub fn throttle(&self) -> Duration {
        let rest = |until: Duration| until.saturating_sub(self.router.host.now());
        self.throttle.until.get().map_or(Duration::ZERO, rest)
    }

    /// Until when the connection must pause for what it has written since the last call.
    pub fn take_throttle(&self) -> Option<Duration> {
        let until = (self.throttle.until.take()).filter(|until| *until > self.router.host.now())?;
        self.shared.counters.write_throttles.add(1);
        Some(until)
    }

    /// Only a shutdown cuts it short: a client must gain nothing by closing its half.
    pub async fn pause_until(&self, until: Duration) {
        let rest = until.saturating_sub(self.router.host.now());
        or(self.router.host.sleep(rest), self.stop.wait()).await;
    }
}
