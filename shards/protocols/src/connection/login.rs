//! A connection's ways to log in, and the expiry of its login.
//!
//! - A certificate names the caller from the start. Any later login replaces that name, and one that
//!   fails or ends leaves the caller anonymous.
//! - A signature proves one request. The first that is right logs the connection in, and from then on
//!   every request must be signed by that user. A wrong one changes nothing.
//! - Once a login has expired, its adapter takes no request but another login. A connection that has
//!   requests under way at that moment answers them at once, and closes.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use millrace_broker::api::Login;
use millrace_runtime::{Permit, Task};
use millrace_state::access::User;

use super::input::{REQUEST_OVERHEAD_BYTES, SMALL_BYTES};
use super::session::{Session, Transport};
use crate::security::oauth::JwtError;
use crate::security::{Logins, Nameless, SignatureError, Verdict};

impl Session {
    /// The user with this name, for a mechanism that needs its secret before the proof.
    pub fn find_user(&self, name: &str) -> Option<Arc<User>> {
        self.resources.api.users().find(name).cloned()
    }

    /// Whether a failed login means that the credentials are wrong, and not that this node is behind.
    pub fn has_current_users(&self) -> bool {
        self.control.knows_rights()
    }

    pub fn must_log_in(&self) -> bool {
        self.control.must_log_in()
    }

    pub fn logins(&self) -> &Logins {
        &self.resources.logins
    }

    /// Without a usable name the client stays anonymous, since it may yet show a token.
    pub(super) fn log_in_by_certificate(&self, certificate: &[u8]) {
        match self.logins().client_name.of(certificate) {
            Ok(name) => {
                self.control.set_login(Some(Login::external(name)));
                self.login.is_by_certificate.set(true);
                self.logins().by_certificate.add(1);
            }
            Err(cause) => self.login.nameless.set(Some(cause)),
        }
    }

    /// Why the client's certificate is no login, for a request that is refused for want of one.
    pub fn why_nameless(&self) -> Option<Nameless> {
        self.login.nameless.get().filter(|_| self.must_log_in())
    }

    /// Logs in with a token, or leaves the caller anonymous.
    pub async fn log_in(&self, name: &[u8], token: &[u8], permit: &Permit) -> Option<Arc<User>> {
        let (began, held_bytes) = (self.begin_login(), lend(permit));
        let claimed = self.find_user(str::from_utf8(name).unwrap_or_default());
        let is_proven = match &claimed {
            Some(user) => self.logins().check(self.peer, user, token).await,
            None => false,
        };
        let user = self.finish_login(claimed, is_proven, began).await;
        permit.resize(held_bytes);
        user
    }

    /// Ends a login by token that `began` then, by whatever mechanism. A failure returns after its delay.
    pub async fn finish_login(
        &self,
        claimed: Option<Arc<User>>,
        is_proven: bool,
        began: Duration,
    ) -> Option<Arc<User>> {
        let login = claimed.clone().filter(|_| is_proven).map(Login::by_token);
        self.set_login(login, None);
        // The token may have changed during the check, which this finds.
        let user = self.control.user();
        match &user {
            Some(_) => self.logins().count_success(),
            None => {
                (self.control).note_failed_login(claimed.as_ref().map(|user| &*user.name));
                (self
                    .logins()
                    .fail(self.peer, claimed.as_deref(), None, began))
                .await
            }
        }
        user
    }

    /// Logs in with a JWT, or leaves the caller anonymous. A failure returns after its delay.
    pub async fn log_in_by_jwt(
        &self,
        token: &[u8],
        acting_as: Option<&str>,
        permit: &Permit,
    ) -> Result<Arc<str>, JwtError> {
        let (began, held_bytes) = (self.begin_login(), lend(permit));
        let verdict = match &self.logins().oauth {
            Some(oauth) => oauth.verify(token).await,
            None => Err(JwtError::NotConfigured),
        };
        let verdict = verdict.and_then(|bearer| match acting_as {
            Some(name) if *name != *bearer.name => Err(JwtError::OtherUser),
            _ => Ok(bearer),
        });
        match &verdict {
            Ok(bearer) => {
                self.set_login(
                    Some(Login::external(bearer.name.clone())),
                    Some(bearer.lifetime),
                );
                self.logins().count_success();
            }
            Err(cause) => self.fail_login(&cause.to_string(), began).await,
        }
        permit.resize(held_bytes);
        verdict.map(|bearer| bearer.name)
    }

    /// Whether a request that has no signature may be served: with authentication off, or by the
    /// client's certificate.
    pub fn admit_unsigned(&self) -> Result<(), SignatureError> {
        if self.must_log_in() || self.login.is_by_signature.get() {
            self.control.note_denial();
            return Err(SignatureError::Missing);
        }
        Ok(())
    }

    /// Whether a signed request may be served, as the user who signed it. A failure returns after its delay.
    pub async fn log_in_by_signature(&self, verdict: Verdict) -> Result<(), SignatureError> {
        let proven = verdict.claimed.as_ref().filter(|_| verdict.is_proven);
        match proven.zip(self.signer()) {
            Some((user, signer))
                if user.name == signer.name && user.secret.signing == signer.secret.signing =>
            {
                Ok(())
            }
            // Boxed, or every request would carry room for it.
            _ => Box::pin(self.change_signer(verdict)).await,
        }
    }

    fn signer(&self) -> Option<Arc<User>> {
        (self.control.user()).filter(|_| self.login.is_by_signature.get())
    }

    async fn change_signer(&self, verdict: Verdict) -> Result<(), SignatureError> {
        let (began, claimed) = (self.caller.host().now(), verdict.claimed);
        if let Some(user) = &claimed {
            self.logins().wait_while_locked_out(self.peer, user).await;
        }
        // The secret may have changed meanwhile.
        let is_current = |user: &Arc<User>| {
            (self.find_user(&user.name))
                .is_some_and(|now| now.secret.signing == user.secret.signing)
        };
        let Some(user) = claimed
            .clone()
            .filter(|user| verdict.is_proven && is_current(user))
        else {
            let name = claimed.as_ref().map(|user| &*user.name);
            let cause = match &claimed {
                None => "no user has the name in its access key",
                Some(user) if user.secret.signing.is_none() => "the user has no signing secret",
                Some(_) => "its signature is wrong",
            };
            self.control.note_failed_login(name);
            (self
                .logins()
                .fail(self.peer, claimed.as_deref(), Some(cause), began))
            .await;
            return Err(SignatureError::Wrong(
                "the access key or the signature is wrong",
            ));
        };
        match self.signer() {
            // The requests that are under way would go on with the new user's rights.
            Some(signer) if signer.name != user.name => Err(SignatureError::Wrong(
                "another user has logged in on this connection; each needs its own",
            )),
            Some(_) => Ok(()),
            None => {
                self.set_login(Some(Login::by_signature(user)), None);
                // Each request proves it anew.
                self.login.set_expiry(None);
                self.login.is_by_signature.set(true);
                self.logins().count_success();
                Ok(())
            }
        }
    }

    /// Leaves the caller anonymous, and waits out the delay of a login that `began` then.
    pub async fn fail_login(&self, cause: &str, began: Duration) {
        self.set_login(None, None);
        self.control.note_failed_login(None);
        (self.logins().fail(self.peer, None, Some(cause), began)).await;
    }

    /// The time that the login has left, if it expires.
    pub fn login_time_left(&self) -> Option<Duration> {
        let expires_at = self.login.expires_at.get()?;
        Some(expires_at.saturating_sub(self.caller.host().now()))
    }

    /// Whether a request must be refused, and the connection closed. It counts that.
    pub fn refuses_for_expiry(&self) -> bool {
        let has_expired = self.login_time_left() == Some(Duration::ZERO);
        if has_expired {
            self.logins().expired.add(1);
            tracing::debug!(peer = %self.peer, cause = "its login expired", "closing a connection");
        }
        has_expired
    }

    /// Resolves if the login expires while the connection `is_busy`. An idle one stays open, since
    /// Kafka's clients log in again only when they have something to send.
    pub(super) fn expiry_while(&self, is_busy: impl Fn() -> bool) -> impl Future<Output = ()> {
        let (mut timer, changed) = (None::<Task<()>>, &self.login.expiry_changed);
        poll_fn(move |cx| {
            changed.watch(cx);
            if changed.is_raised() {
                changed.lower();
                timer = (self.login_time_left()).map(|left| self.caller.host().sleep(left));
            }
            let is_due = timer.take_if(|timer| timer.as_mut().poll(cx).is_ready());
            match is_due.is_some() && is_busy() && self.refuses_for_expiry() {
                true => Poll::Ready(()),
                false => Poll::Pending,
            }
        })
    }

    fn begin_login(&self) -> Duration {
        if self.transport.get() == Transport::Plain {
            self.logins().note_clear_token(self.peer);
        }
        self.caller.host().now()
    }

    fn set_login(&self, login: Option<Login>, lifetime: Option<Duration>) {
        let lifetime = lifetime.into_iter().chain(self.logins().lifetime_max).min();
        let lifetime = lifetime.filter(|_| login.is_some());
        (self.login).set_expiry(lifetime.map(|it| self.caller.host().now() + it));
        self.login.nameless.set(None);
        self.login.is_by_certificate.set(false);
        let name = login.as_ref().map(Login::name);
        (self.place.borrow_mut()).take_if(|place| place.user.as_ref() != name);
        self.control.set_login(login);
    }

    /// Leaves a client anonymous that only its certificate has named, and says whether it was one.
    pub(super) fn end_login_by_certificate(&self) -> bool {
        let was = self.login.is_by_certificate.get();
        if was {
            self.set_login(None, None);
        }
        was
    }
}

/// Gives a small request's permit back while its login is checked, so that many failing logins hold
/// no budget. Returns what it held.
fn lend(permit: &Permit) -> usize {
    let held_bytes = permit.bytes();
    if held_bytes <= SMALL_BYTES + REQUEST_OVERHEAD_BYTES {
        permit.resize(0);
    }
    held_bytes
}
