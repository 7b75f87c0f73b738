//! Logging a connection in.

use std::sync::Arc;
use std::time::Duration;

use millrace_runtime::Permit;
use millrace_state::access::User;

use super::Session;
use crate::security::Logins;

/// How a connection came in, as its listener established.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    Plain,
    Tls,
    /// From the broker's own process.
    Embedded,
}

impl Session {
    /// The user with this name, for a mechanism that needs its secret before the proof.
    pub fn find_user(&self, name: &str) -> Option<Arc<User>> {
        self.connections.api.users().find(name).cloned()
    }

    /// Whether a failed login means that the credentials are wrong, and not that this node is behind.
    pub fn knows_users(&self) -> bool {
        self.control.knows_rights()
    }

    pub fn must_log_in(&self) -> bool {
        self.control.must_log_in()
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
        let (began, held_bytes) = (self.connections.api.host().now(), permit.bytes());
        let name = str::from_utf8(name).unwrap_or_default();
        let claimed = self.find_user(name);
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
        self.control.set_user(claimed.clone().filter(|_| is_proven));
        let user = self.control.user();
        match &user {
            Some(_) => _ = self.counters().logins.add(1),
            None => {
                self.logins()
                    .fail(self.peer, claimed.as_deref(), began)
                    .await
            }
        }
        user
    }
}
