//! Who a connection's caller is, and what it may do. Every protocol asks here, and only here.
//!
//! An adapter calls [`Session::admit`] before it dispatches a request, and gets each topic through
//! [`Session::topic`] or [`Session::authorize`]. Whatever may wait runs in [`Session::read`].

use std::sync::Arc;
use std::time::Duration;

use futures_lite::future::or;
use millrace_runtime::Permit;
use millrace_state::access::{AccessError, User};
use millrace_state::settings::Durability;
use millrace_state::{Error, Operation, Topic};
use millrace_wire::v2::Permission;

use super::Session;
use crate::Caller;
use crate::quotas::{Payer, Quota};
use crate::security::Logins;

/// How a connection came in, as its listener established.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Transport {
    Plain,
    Tls,
    /// From the broker's own process.
    Embedded,
}

/// Writes are refused while their quota is spent for longer than this. Pauses alone would not hold
/// back a client that opens a new connection for each.
const DEBT_MAX: Duration = Duration::from_secs(10);
const REFUSAL_PAUSE: Duration = Duration::from_secs(1);

impl Session {
    /// Fails, after a moment, on a node whose users and policies may be as old as its last run.
    pub async fn wait_for_rights(&self) -> Result<(), Error> {
        match self.shard.knows_rights.get() {
            true => Ok(()),
            false => Box::pin(self.shard.current_catalog()).await.map(drop),
        }
    }

    /// The user as it is now. A login ends when its user is removed or gets a new token.
    pub fn user(&self) -> Option<Arc<User>> {
        let mut login = self.login.borrow_mut();
        let (known, checked_at) = login.as_mut()?;
        let version = self.shard.context.catalog.borrow().access_version();
        if checked_at.replace(version) != Some(version) {
            let users = self.shard.users();
            match users.find(&known.name) {
                Some(user) if user.generation == known.generation => *known = user.clone(),
                _ => *login = None,
            }
        }
        login.as_ref().map(|(user, _)| user.clone())
    }

    pub fn caller(&self) -> Caller {
        Caller {
            principal: self.user().map(|user| user.name.clone()),
            address: (self.transport != Transport::Embedded).then_some(self.peer),
        }
    }

    pub fn has_authentication(&self) -> bool {
        !self.shard.users().is_empty()
    }

    pub fn must_log_in(&self) -> bool {
        self.has_authentication() && self.user().is_none()
    }

    /// Whether the caller has `permission`. Everybody has while authentication is off.
    pub fn has(&self, permission: Permission) -> bool {
        match self.user() {
            Some(user) => user.permissions.meets(permission),
            None => !self.has_authentication(),
        }
    }

    /// Refuses a caller who lacks any of `needs`.
    pub fn admit(&self, needs: &[Permission]) -> Result<(), Error> {
        let Some(lacked) = needs.iter().find(|need| !self.has(**need)) else {
            return Ok(());
        };
        self.shard.counters.denials.add(1);
        let permission = lacked.name().into();
        Err(Error::Access(match self.user() {
            Some(_) => AccessError::Lacks { permission },
            None => AccessError::LoginRequired,
        }))
    }

    /// Whether the topic's policy lets the caller in. It holds with authentication off too.
    pub fn may(&self, topic: &Topic, operation: Operation) -> bool {
        let (user, catalog) = (self.user(), self.shard.context.catalog.borrow());
        let principal = user.as_ref().map(|user| &*user.name);
        catalog.authorize(topic, operation, principal).is_ok()
    }

    /// As [`Session::may`], for a request that is refused otherwise.
    pub fn authorize(&self, topic: &Topic, operation: Operation) -> Result<(), Error> {
        match self.may(topic, operation) {
            true => Ok(()),
            false => Err(self.deny(topic, operation)),
        }
    }

    /// The topic with this name, if its policy allows `operation`.
    pub fn topic(&self, name: &str, operation: Operation) -> Result<Arc<Topic>, Error> {
        let topic = self.shard.context.catalog.borrow().topic(name)?.clone();
        self.authorize(&topic, operation).map(|()| topic)
    }

    /// Whether the caller may see the topic's name, settings and routes.
    pub fn may_describe(&self, topic: &Topic) -> bool {
        self.has(Permission::Admin)
            || (self.has(Permission::TopicRead) && self.may(topic, Operation::Read))
            || (self.has(Permission::TopicWrite) && self.may(topic, Operation::Write))
    }

    /// As [`Session::may_describe`], for a request that is refused otherwise.
    pub fn authorize_description(&self, topic: &Topic) -> Result<(), Error> {
        match self.may_describe(topic) {
            true => Ok(()),
            false if self.has(Permission::TopicRead) => Err(self.deny(topic, Operation::Read)),
            false => Err(self.deny(topic, Operation::Write)),
        }
    }

    fn deny(&self, topic: &Topic, operation: Operation) -> Error {
        self.shard.counters.denials.add(1);
        let topic = topic.name.clone();
        Error::Denied { topic, operation }
    }

    /// Runs a read of `topics` once their quotas and the caller's allow. It fails, and gives
    /// nothing of its result, as soon as the caller loses one of `needs` or of the topics.
    pub async fn read<T>(
        &self,
        needs: &[Permission],
        topics: &[Arc<Topic>],
        work: impl Future<Output = T>,
    ) -> Result<T, Error> {
        let check = || {
            self.admit(needs)?;
            let catalog = self.shard.catalog();
            topics.iter().try_for_each(|old| {
                self.authorize(catalog.topic(&old.name).unwrap_or(old), Operation::Read)
            })
        };
        let revoked = async {
            loop {
                check()?;
                self.watch.access_changed.take().await;
            }
        };
        let paced = async {
            let quotas = topics
                .iter()
                .flat_map(|it| self.quotas(it, Operation::Read));
            let free_at = quotas.map(|quota| self.shard.meters.free_at(&quota)).max();
            if let Some(free_at) = free_at.filter(|at| *at > self.shard.host.now()) {
                self.shard.counters.read_throttles.add(1);
                or(self.pause_until(free_at), self.hangup()).await;
                if self.is_hung_up() {
                    return Err(Error::OverQuota);
                }
            }
            let result = work.await;
            check().map(|()| result)
        };
        or(revoked, paced).await
    }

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

    /// Counts records that were read against the quotas of their topic and of the caller.
    pub fn charge_read(&self, topic: &Topic, bytes: usize) {
        for quota in self.quotas(topic, Operation::Read).filter(|_| bytes > 0) {
            self.shard.charge(quota, bytes);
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
        if self.has_given_up.get() && durability != Durability::Accepted {
            return Err(Error::OverQuota);
        }
        let throttle =
            |until| (self.throttled_until).set(self.throttled_until.get().max(Some(until)));
        for quota in self.quotas(topic, Operation::Write) {
            let now = self.shard.host.now();
            if self.shard.meters.free_at(&quota) > now + DEBT_MAX {
                throttle(now + REFUSAL_PAUSE);
                return Err(Error::OverQuota);
            }
        }
        for quota in self.quotas(topic, Operation::Write) {
            throttle(self.shard.charge(quota, bytes));
        }
        Ok(())
    }

    /// How long the connection will pause for the request that is being served.
    pub fn throttle(&self) -> Duration {
        let rest = |until: Duration| until.saturating_sub(self.shard.host.now());
        self.throttled_until.get().map_or(Duration::ZERO, rest)
    }

    /// Until when the connection must pause for what it has written since the last call.
    pub(super) fn take_throttle(&self) -> Option<Duration> {
        let until = (self.throttled_until.take()).filter(|until| *until > self.shard.host.now())?;
        self.shard.counters.write_throttles.add(1);
        Some(until)
    }

    /// Only a shutdown cuts it short: a client must gain nothing by closing its half.
    pub(super) async fn pause_until(&self, until: Duration) {
        let rest = until.saturating_sub(self.shard.host.now());
        or(self.shard.host.sleep(rest), self.watch.stop.wait()).await;
    }

    pub fn logins(&self) -> &Logins {
        &self.connections.logins
    }

    /// Logs in with a token, or leaves the caller anonymous. The request's `permit` is lent back
    /// meanwhile, so that a crowd of failing logins holds no budget.
    pub async fn log_in(&self, name: &[u8], token: &[u8], permit: &Permit) -> Option<Arc<User>> {
        if self.transport == Transport::Plain {
            self.logins().note_clear_token(self.peer);
        }
        let (began, held_bytes) = (self.shard.host.now(), permit.bytes());
        let name = str::from_utf8(name).unwrap_or_default();
        let claimed = self.shard.users().find(name).cloned();
        if held_bytes <= super::SMALL_COST_MAX {
            permit.resize(0);
        }
        let is_proven = match &claimed {
            Some(user) => self.logins().check(self.peer, user, token).await,
            None => false,
        };
        let user = self.settle_login(claimed, is_proven, began).await;
        permit.resize(held_bytes);
        user
    }

    /// Ends a login that `began` then, by whatever mechanism. A failure returns after its delay.
    pub async fn settle_login(
        &self,
        claimed: Option<Arc<User>>,
        is_proven: bool,
        began: Duration,
    ) -> Option<Arc<User>> {
        // The token may have changed during the check, which `user` then finds.
        self.login
            .replace(claimed.clone().filter(|_| is_proven).map(|it| (it, None)));
        let user = self.user();
        match &user {
            Some(_) => _ = self.shard.counters.logins.add(1),
            None => {
                self.logins()
                    .fail(self.peer, claimed.as_deref(), began)
                    .await
            }
        }
        user
    }
}
