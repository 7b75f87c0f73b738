//! One shard's checks of tokens: a cache of those that were right, and a delay for wrong ones.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use aws_lc_rs::hmac;
use millrace_broker::api::Api;
use millrace_runtime::{Counter, Metric, Mutex};
use millrace_state::access::{Secret, TOKEN_BYTES_MAX, USERS_MAX, User};
use millrace_state::{Error, Outcome};

use super::secret::{hash_token, random, verify};
use super::worker::Worker;

/// Longer than hashing takes, so that the wait does not tell a wrong name from a wrong token.
const DELAY_FIRST: Duration = Duration::from_millis(100);
const DELAY_MAX: Duration = Duration::from_secs(2);
/// An address that has not failed for this long starts from the first delay again.
const FAILURES_EXPIRE_AFTER: Duration = Duration::from_secs(60);
const ADDRESSES_MAX: usize = 4096;

pub struct Logins {
    api: Rc<Api>,
    hasher: Worker<()>,
    /// One login at a time is hashed, so that many logins with one token are served by the cache.
    hashing: Mutex,
    /// Known to this shard alone.
    key: hmac::Key,
    /// For each salt, a quick keyed hash of the token that matched.
    verified: RefCell<HashMap<[u8; 16], hmac::Tag>>,
    /// How often each address has failed, and when it last did.
    failures: RefCell<HashMap<IpAddr, (u32, Duration)>>,
    /// Until when an address may not try a user, by its salt, again. Without this, a client could
    /// take silence for a failure and guess on. Entries last as long as their delay.
    lockouts: RefCell<HashMap<(IpAddr, [u8; 16]), Duration>>,
    has_warned_of_clear_token: Cell<bool>,
    successes: Counter,
    failed_logins: Counter,
    token_hashes: Counter,
}

impl Logins {
    pub fn new(api: Rc<Api>, hasher: Worker<()>) -> Self {
        Self {
            api,
            hasher,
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
    pub fn metrics(&self) -> [Metric; 3] {
        [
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
        let (host, key) = (self.api.host(), (peer.ip(), user.secret.salt));
        let rest = || self.lockouts.borrow().get(&key)?.checked_sub(host.now());
        while let Some(rest) = rest().filter(|rest| !rest.is_zero()) {
            host.sleep(rest).await;
        }
    }

    /// Whether `token` is the user's.
    pub async fn check(&self, peer: SocketAddr, user: &Arc<User>, token: &[u8]) -> bool {
        self.wait_while_locked_out(peer, user).await;
        if token.len() > TOKEN_BYTES_MAX {
            return false;
        }
        if let Some(verdict) = self.check_cached(user, token) {
            return verdict;
        }
        let hashing = self.hashing.lock().await;
        if let Some(verdict) = self.check_cached(user, token) {
            drop(hashing);
            self.wait_while_locked_out(peer, user).await;
            return verdict;
        }
        self.token_hashes.add(1);
        let (claimed, given) = (user.clone(), token.to_vec());
        let verdict = self.hasher.run(move |()| verify(&claimed.secret, &given));
        let is_right = verdict.await == Some(true);
        if is_right {
            let mut verified = self.verified.borrow_mut();
            if verified.len() >= 2 * USERS_MAX {
                verified.clear();
            }
            verified.insert(user.secret.salt, hmac::sign(&self.key, token));
        }
        drop(hashing);
        self.wait_while_locked_out(peer, user).await;
        is_right
    }

    /// Only one token matches a secret, so the cache knows the wrong ones too.
    fn check_cached(&self, user: &User, token: &[u8]) -> Option<bool> {
        let verified = *self.verified.borrow().get(&user.secret.salt)?;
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
        let key = users
            .any()
            .map_or(&[][..], |user| &user.secret.sha512.server);
        let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), name.as_bytes());
        std::array::from_fn(|at| tag.as_ref()[at])
    }

    /// Counts and logs a login that `began` then and failed, and waits out its delay. A name that
    /// nobody has is not logged, since it may be a token in the wrong field.
    pub async fn fail(&self, peer: SocketAddr, claimed: Option<&User>, began: Duration) {
        let (host, user) = (self.api.host(), claimed.map(|user| &*user.name));
        self.failed_logins.add(1);
        let failures = self.count_failure(peer.ip(), host.now());
        if failures <= 8 || failures.is_power_of_two() {
            tracing::warn!(%peer, user, failures, "a login failed");
        }
        let delay = (DELAY_FIRST * (1 << (failures - 1).min(8))).min(DELAY_MAX);
        if let Some(user) = claimed {
            (self.lockouts.borrow_mut()).insert((peer.ip(), user.secret.salt), host.now() + delay);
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
