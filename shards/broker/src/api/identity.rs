//! Who a caller is now.

use std::sync::Arc;

use millrace_state::access::User;

use super::login::Proof;
use super::scope::Scope;
use crate::lane::Principal;

impl Scope {
    /// The user as it is now, unless its [`Login`] has ended.
    pub fn user(&self) -> Option<Arc<User>> {
        let mut login = self.login.borrow_mut();
        let known = login.as_mut()?;
        let version = self.router.context.catalog.borrow().access_version();
        if known.checked_at.replace(version) != Some(version) {
            match known.look_up(&self.router.users()) {
                Some(user) => known.user = user,
                None => *login = None,
            }
        }
        login.as_ref().map(|login| login.user.clone())
    }

    /// Whether the caller has shown the current token of the user `name`.
    pub fn has_token_of(&self, name: &str) -> bool {
        self.user().is_some_and(|user| *user.name == *name)
            && (self.login.borrow().as_ref()).is_some_and(|login| login.proof == Proof::Token)
    }

    pub fn principal(&self) -> Principal {
        Principal {
            name: self.user().map(|user| user.name.clone()),
            address: self.address,
        }
    }

    pub fn has_authentication(&self) -> bool {
        self.router.users().has_authentication()
    }

    pub fn must_log_in(&self) -> bool {
        self.has_authentication() && self.user().is_none()
    }
}
