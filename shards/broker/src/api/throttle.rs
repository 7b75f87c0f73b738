//! Holds one caller to its quotas: which they are, what it is charged, and how long it must pause.
//!
//! - A caller's quotas are looked up again only when its user, its client id or the catalog's access
//!   version has changed.
//! - A request that runs up a debt is answered, and its connection then pauses. Debts belong to the
//!   quota, and past [`DEBT_MAX`] they hold back new connections too.

use std::cell::Ref;
use std::sync::Arc;
use std::time::Duration;

use futures_lite::future::{or, poll_once};
use millrace_runtime::pace_nth;
use millrace_state::quotas::{ANONYMOUS, NAME_BYTES_MAX, QuotaKey, Rate, byte_rate};
use millrace_state::settings::Durability;
use millrace_state::{Error, Operation, Topic};

use super::caller::Caller;
use super::meters::{Payer, Quota};
use super::scope::Scope;
use super::throttle_state::{Feedback, OwnQuotas, Pause};

/// Requests are refused while their quota is spent for longer than this. Pauses alone would not hold
/// back a client that opens a new connection for each.
pub(super) const DEBT_MAX: Duration = Duration::from_secs(10);

const REFUSAL_PAUSE: Duration = Duration::from_secs(1);
/// A read waits this long sooner than have its client ask again.
const BRIEF_WAIT: Duration = Duration::from_millis(100);

impl Caller {
    /// For a protocol whose requests have a client id or a throttle time. Call it for each request.
    pub fn begin_request(&self, client_id: &[u8], feedback: Feedback) {
        let throttle = &self.0.throttle;
        throttle.feedback.set(feedback);
        let client_id = &client_id[..client_id.len().min(NAME_BYTES_MAX + 1)];
        if **throttle.client_id.borrow() != *client_id {
            throttle.client_id.replace(client_id.into());
            throttle.version.set(None);
        }
    }

    /// Its reads from now on are charged, but wait for no quota. That is for a caller of
    /// [`Caller::for_request`] that makes a few while it holds memory which others need.
    pub fn read_on_credit(&self) {
        self.0.reads_on_credit.set(true);
    }

    /// How long the connection will pause once the request that is being served is answered.
    pub fn throttle(&self) -> Duration {
        let scope = &*self.0;
        scope.settle_time();
        let rest = |until: Duration| until.saturating_sub(scope.router.host.now());
        scope.throttle.until.get().map_or(Duration::ZERO, rest)
    }

    /// Refuses a caller that is far over its quota of time. A connection waits for that before each
    /// request, so this is only for a request that has itself just logged in.
    pub fn check_request_time(&self) -> Result<(), Error> {
        let free_at = self.0.time_free_at();
        match !free_at.is_zero() && free_at > self.host().now() + 2 * DEBT_MAX {
            true => Err(Error::OverQuota),
            false => Ok(()),
        }
    }
}

impl Scope {
    fn own_quotas(&self) -> Ref<'_, OwnQuotas> {
        let version = Some(self.router.context.catalog.borrow().access_version());
        if self.throttle.version.replace(version) != version {
            let own = self.look_up_quotas();
            let time = QuotaKey::RequestPercentage as usize;
            (self.throttle.is_timed).set(own.as_ref().is_some_and(|own| own[time].is_some()));
            self.throttle.own.replace(own);
        }
        self.throttle.own.borrow()
    }

    #[cold]
    fn look_up_quotas(&self) -> OwnQuotas {
        let user: Arc<str> = match self.principal().name {
            Some(name) => name,
            // Or any client could spend the quota that everybody's login needs.
            None if self.has_authentication() => return None,
            None => ANONYMOUS.into(),
        };
        let (catalog, client_id) = (self.router.catalog(), self.throttle.client_id.borrow());
        let client_id = String::from_utf8_lossy(&client_id);
        let mut found = (catalog.quotas()).resolve(&self.router.users(), &user, &client_id);
        let own = QuotaKey::ALL.map(|key| {
            let found = found[key as usize].take()?;
            let mut quota = Quota {
                payer: Payer::Client(found.payer.clone()),
                key,
                rate: found.rate,
            };
            if found.is_for_any_client_id && !self.shared.meters.has_room_for(&quota) {
                quota.payer = Payer::OtherClients(user.clone());
            }
            Some(quota)
        });
        own.iter().any(Option::is_some).then(|| Box::new(own))
    }

    pub(super) fn own_quota(&self, key: QuotaKey) -> Option<Quota> {
        self.own_quotas().as_ref()?[key as usize].clone()
    }

    fn quotas(&self, topic: &Topic, operation: Operation) -> [Option<Quota>; 2] {
        let key = byte_rate(operation);
        let of_topic = topic.settings.quotas.of(operation).map(|bytes| Quota {
            payer: Payer::Topic(topic.id),
            key,
            rate: Rate::new(bytes as f64),
        });
        [self.own_quota(key), of_topic]
    }

    /// Waits until the quotas of `topics` and the caller's allow a read. It fails if one still holds
    /// it back when `interrupted` resolves, or if the client can be told to pause instead.
    pub(super) async fn wait_to_read<'a, F: Future<Output = ()>>(
        &self,
        topics: impl Iterator<Item = &'a Topic>,
        interrupted: impl Fn() -> F,
    ) -> Result<(), Error> {
        let mut free_at = Duration::ZERO;
        for (at, topic) in topics.enumerate() {
            for quota in self.quotas(topic, Operation::Read).iter().flatten() {
                free_at = free_at.max(self.shared.meters.free_at(quota));
            }
            pace_nth(at).await;
        }
        if free_at.is_zero() || self.reads_on_credit.get() {
            return Ok(());
        }
        let wait = free_at.saturating_sub(self.router.host.now());
        if wait > BRIEF_WAIT && self.throttle.feedback.get() != Feedback::Refusal {
            self.throttle.extend(free_at, QuotaKey::ConsumerByteRate);
            return Err(Error::OverQuota);
        }
        if !wait.is_zero() {
            (self.shared.counters.throttles).count(QuotaKey::ConsumerByteRate);
            or(self.pause_until(free_at), interrupted()).await;
            if poll_once(interrupted()).await.is_some() {
                return Err(Error::OverQuota);
            }
        }
        Ok(())
    }

    /// Counts records that were read, for the metrics and against the quotas of their topic and of the caller.
    pub fn charge_read(&self, topic: &Topic, bytes: usize) {
        if bytes == 0 {
            return;
        }
        self.shared.traffic.count(topic.id, Operation::Read, bytes);
        for quota in self.quotas(topic, Operation::Read).into_iter().flatten() {
            let free_at = (self.shared.meters).charge(&self.router.context, quota, bytes as u64);
            if self.throttle.feedback.get() != Feedback::Refusal {
                self.throttle.extend(free_at, QuotaKey::ConsumerByteRate);
            }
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
        let (meters, quotas) = (&self.shared.meters, self.quotas(topic, Operation::Write));
        for quota in quotas.iter().flatten() {
            let now = self.router.host.now();
            if meters.free_at(quota) > now + DEBT_MAX {
                self.throttle.extend(now + REFUSAL_PAUSE, quota.key);
                return Err(Error::OverQuota);
            }
        }
        self.shared.traffic.count(topic.id, Operation::Write, bytes);
        for quota in quotas.into_iter().flatten() {
            let free_at = meters.charge(&self.router.context, quota, bytes as u64);
            self.throttle.extend(free_at, QuotaKey::ProducerByteRate);
        }
        Ok(())
    }

    /// The same for bytes that go to no topic.
    pub(super) fn charge_own_write(&self, bytes: usize) -> Result<(), Error> {
        let Some(quota) = self.own_quota(QuotaKey::ProducerByteRate) else {
            return Ok(());
        };
        let (meters, now) = (&self.shared.meters, self.router.host.now());
        if meters.free_at(&quota) > now + DEBT_MAX {
            self.throttle.extend(now + REFUSAL_PAUSE, quota.key);
            return Err(Error::OverQuota);
        }
        let free_at = meters.charge(&self.router.context, quota, bytes as u64);
        self.throttle.extend(free_at, QuotaKey::ProducerByteRate);
        Ok(())
    }

    /// Runs one poll of the caller's connection, and charges it for the time if it has such a quota.
    #[inline]
    pub(super) fn timed<T>(&self, poll: impl FnOnce() -> T) -> T {
        let throttle = &self.throttle;
        if throttle.is_timed.get() {
            throttle.running_since.set(Some(self.router.host.now()));
        }
        let output = poll();
        if throttle.running_since.get().is_some() {
            self.charge_time();
            throttle.running_since.set(None);
        }
        output
    }

    /// Charges for the running poll so far.
    fn charge_time(&self) {
        let since = &self.throttle.running_since;
        if let Some(began) = since.get()
            && let Some(quota) = self.own_quota(QuotaKey::RequestPercentage)
        {
            let now = self.router.host.now();
            since.set(Some(now));
            let nanoseconds = now.saturating_sub(began).as_nanos() as u64;
            (self.shared.meters).charge(&self.router.context, quota, nanoseconds);
        }
    }

    /// Until when the caller is over its quota of time, or zero.
    fn time_free_at(&self) -> Duration {
        let own = self.own_quotas();
        let quota =
            (own.as_ref()).and_then(|own| own[QuotaKey::RequestPercentage as usize].as_ref());
        quota.map_or(Duration::ZERO, |quota| self.shared.meters.free_at(quota))
    }

    /// Has the connection pause for the time that its requests have taken.
    fn settle_time(&self) {
        self.charge_time();
        (self.throttle).extend(self.time_free_at(), QuotaKey::RequestPercentage);
    }

    /// The pause that the connection has earned since the last call.
    pub(super) fn take_pause(&self) -> Option<Pause> {
        let throttle = &self.throttle;
        let unreported = match throttle.feedback.get() {
            Feedback::Refusal => self.time_free_at(),
            // Its replies say when to pause. But a new connection has had none.
            _ => self.time_free_at().saturating_sub(DEBT_MAX),
        };
        throttle.extend(unreported, QuotaKey::RequestPercentage);
        let (cause, until) = (throttle.cause.take()?, throttle.until.get()?);
        (until > self.router.host.now()).then(|| {
            self.shared.counters.throttles.count(cause);
            Pause { until, cause }
        })
    }

    /// Only a shutdown cuts it short: a client must gain nothing by closing its half.
    pub async fn pause_until(&self, until: Duration) {
        let rest = until.saturating_sub(self.router.host.now());
        or(self.router.host.sleep(rest), self.stop.wait()).await;
    }
}
