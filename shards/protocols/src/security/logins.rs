//! One shard's checks of logins: a cache of the tokens that were right, and a delay for failures.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use aws_lc_rs::hmac;
use millrace_broker::api::Api;
use millrace_runtime::{Counter, Metric, Mutex};
use millrace_state::access::{Credential, Hash, Secret, TOKEN_BYTES_MAX, USERS_MAX, User};
use millrace_state::{Error, Outcome};

use super::client_name::ClientName;
use super::oauth::OAuth;
use super::secret::{hash_token, random, verify};
use super::threads::Workers;
use super::worker::Worker;

/// Longer than hashing takes, so that the wait does not tell a wrong name from a wrong token.
const DELAY_FIRST: Duration = Duration::from_millis(100);
const DELAY_MAX: Duration = Duration::from_secs(2);
/// An address that has not failed for this long starts from the first delay again.
const FAILURES_EXPIRE_AFTER: Duration = Duration::from_secs(60);
const ADDRESSES_MAX: usize = 4096;

type UserAt = (IpAddr, Arc<str>);

pub struct Logins {
    /// `None` unless an issuer is configured.
    pub oauth: Option<OAuth>,
    pub client_name: ClientName,
    /// The longest that a login by token or JWT lasts.
    pub lifetime_max: Option<Duration>,
    pub by_certificate: Counter,
    pub renewed: Counter,
    pub expired: Counter,
    api: Rc<Api>,
    hasher: Worker<()>,
    /// One login at a time is hashed, so that many logins with one token are served by the cache.
    hashing: Mutex,
    /// Known to this shard alone.
    key: hmac::Key,
    /// For each credential's stored key, a quick keyed hash of the token that matched.
    verified: RefCell<HashMap<Vec<u8>, hmac::Tag>>,
    /// How often each address has failed, and when it last did.
    failures: RefCell<HashMap<IpAddr, (u32, Duration)>>,
    /// Until when an address may not try a user again. Without this, a client could
    /// take silence for a failure and guess on. Entries last as long as their delay.
    lockouts: RefCell<HashMap<UserAt, Duration>>,
    has_warned_of_clear_token: Cell<bool>,
    successes: Counter,
    failed_logins: Counter,
    token_hashes: Counter,
}

impl Logins {
    pub fn new(api: Rc<Api>, workers: &Workers) -> Self {
        let oauth = workers.oauth.clone();
        if let Some(oauth) = oauth.clone().filter(|_| api.shard_index() == 0) {
            let host = api.host().clone();
            api.host().spawn(Box::pin(async move {
                while let Some(pause) = oauth.refresh_if_due().await {
                    host.sleep(pause).await;
                }
            }));
        }
        Self {
            oauth,
            client_name: workers.client_name,
            lifetime_max: workers.lifetime_max,
            by_certificate: Counter::default(),
            renewed: Counter::default(),
            expired: Counter::default(),
            api,
            hasher: workers.hasher.clone(),
            hashing: Mutex::default(),
            key: hmac::Key::new(hmac::HMAC_SHA256, &random::<32>()),
            verified: RefCell::default(),
            failures: RefCell::default(),
            lockouts: RefCell::default(),
            has_warned_of_clear_token: Cell::new(false),
            successes: Counter::default(),
            failed_logins: Counter::default(),
            token_hashes: Counter::default(),
        }
    }

    #[rustfmt::skip]
    pub fn metrics(&self) -> [Metric; 6] {
        [
            Metric::counter("certificate_logins", "Connections that a client certificate gave a name", self.by_certificate.get()),
            Metric::counter("renewed_logins", "Kafka connections that logged in again, as their login neared its end", self.renewed.get()),
            Metric::counter("expired_logins", "Connections closed because their login had expired", self.expired.get()),
            Metric::counter("logins", "Logins that succeeded", self.successes.get()),
            Metric::counter("failed_logins", "Logins that failed", self.failed_logins.get()),
            Metric::counter("token_hashes", "Logins that the cache could not answer", self.token_hashes.get()),
        ]
    }

    pub fn count_success(&self) {
        self.successes.add(1);
    }

    /// Waits while `peer`'s address is locked out of `user` for a failed login.
    pub async fn wait_while_locked_out(&self, peer: SocketAddr, user: &User) {
        let (host, key) = (self.api.host(), (peer.ip(), user.name.clone()));
        let rest = || self.lockouts.borrow().get(&key)?.checked_sub(host.now());
        while let Some(rest) = rest().filter(|rest| !rest.is_zero()) {
            host.sleep(rest).await;
        }
    }

    /// Whether `token` matches either of the user's credentials.
    pub async fn check(&self, peer: SocketAddr, user: &User, token: &[u8]) -> bool {
        self.wait_while_locked_out(peer, user).await;
        if token.len() > TOKEN_BYTES_MAX {
            return false;
        }
        let is_known = |(_, it): (Hash, &Credential)| self.check_cached(it, token) == Some(true);
        let mut is_right = user.secret.tokens().any(is_known);
        for (hash, credential) in user.secret.tokens() {
            is_right = is_right || self.check_credential(hash, credential, token).await;
        }
        self.wait_while_locked_out(peer, user).await;
        is_right
    }

    async fn check_credential(&self, hash: Hash, credential: &Credential, token: &[u8]) -> bool {
        if let Some(verdict) = self.check_cached(credential, token) {
            return verdict;
        }
        let _hashing = self.hashing.lock().await;
        if let Some(verdict) = self.check_cached(credential, token) {
            return verdict;
        }
        self.token_hashes.add(1);
        let (claimed, given) = (credential.clone(), token.to_vec());
        let verdict = self.hasher.run(move |()| verify(hash, &claimed, &given));
        let is_right = verdict.await == Some(true);
        if is_right {
            let mut verified = self.verified.borrow_mut();
            if verified.len() >= 2 * USERS_MAX {
                verified.clear();
            }
            verified.insert(credential.keys.stored.clone(), hmac::sign(&self.key, token));
        }
        is_right
    }

    /// Only one token matches a credential, so the cache knows the wrong ones too.
    fn check_cached(&self, credential: &Credential, token: &[u8]) -> Option<bool> {
        let verified = *self.verified.borrow().get(&credential.keys.stored)?;
        Some(hmac::verify(&self.key, token, verified.as_ref()).is_ok())
    }

    pub async fn hash(&self, token: Vec<u8>) -> Result<Secret, Error> {
        let outcome = Outcome::NotAccepted;
        let secret = self.hasher.run(move |()| hash_token(&token)).await;
        secret.ok_or(Error::ShuttingDown { outcome })
    }

    /// The salt to show for a name that nobody has: the same on every shard, and not to be guessed.
    pub fn decoy_salt(&self, name: &str) -> [u8; 16] {
        let users = self.api.users();
        let key = users.any_credential().map_or(&[][..], |it| &it.keys.server);
        let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), name.as_bytes());
        std::array::from_fn(|at| tag.as_ref()[at])
    }

    /// Counts and logs a login that `began` then and failed, and waits out its delay. A name that
    /// nobody has is not logged, since it may be a token in the wrong field.
    pub async fn fail(
        &self,
        peer: SocketAddr,
        claimed: Option<&User>,
        cause: Option<&str>,
        began: Duration,
    ) {
        let (host, user) = (self.api.host(), claimed.map(|user| &*user.name));
        self.failed_logins.add(1);
        let failures = self.count_failure(peer.ip(), host.now());
        if failures <= 8 || failures.is_power_of_two() {
            tracing::warn!(%peer, user, cause, failures, "a login failed");
        }
        let delay = (DELAY_FIRST * (1 << (failures - 1).min(8))).min(DELAY_MAX);
        if let Some(user) = claimed {
            (self.lockouts.borrow_mut()).insert((peer.ip(), user.name.clone()), host.now() + delay);
        }
        host.sleep((began + delay).saturating_sub(host.now())).await;
    }

    fn count_failure(&self, address: IpAddr, now: Duration) -> u32 {
        let mut failures = self.failures.borrow_mut();
        if failures.len() >= ADDRESSES_MAX && !failures.contains_key(&address) {
            // With so many failing at once, every new address gets the longest delay.
            return u32::MAX;
        }
        let (count, at) = failures.entry(address).or_default();
        (*count, *at) = (count.saturating_add(1), now);
        *count
    }

    /// Forgets the lockouts that have ended, and the addresses that have not failed lately.
    pub fn expire(&self, now: Duration) {
        self.lockouts.borrow_mut().retain(|_, until| now < *until);
        (self.failures.borrow_mut()).retain(|_, (_, at)| now < *at + FAILURES_EXPIRE_AFTER);
    }

    /// Notes that a token came without TLS.
    pub fn note_clear_token(&self, peer: SocketAddr) {
        if !peer.ip().to_canonical().is_loopback() && !self.has_warned_of_clear_token.replace(true)
        {
            tracing::warn!(%peer, "a token crossed the network in clear; turn TLS on for its listener");
        }
    }
}
