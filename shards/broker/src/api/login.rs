//! Who a caller is.

use std::sync::Arc;

use millrace_state::access::User;

use super::scope::Scope;
use crate::lane::Principal;

impl Scope {
    /// The user as it is now. A login ends when its user is removed or gets a new token.
    pub fn user(&self) -> Option<Arc<User>> {
        let mut login = self.login.borrow_mut();
        let (known, checked_at) = login.as_mut()?;
        let version = self.router.context.catalog.borrow().access_version();
        if checked_at.replace(version) != Some(version) {
            let users = self.router.users();
            match users.find(&known.name) {
                Some(user) if user.generation == known.generation => *known = user.clone(),
                _ => *login = None,
            }
        }
        login.as_ref().map(|(user, _)| user.clone())
    }

    pub fn principal(&self) -> Principal {
        Principal {
            name: self.user().map(|user| user.name.clone()),
            address: self.address,
        }
    }

    pub fn has_authentication(&self) -> bool {
        !self.router.users().is_empty()
    }

    pub fn must_log_in(&self) -> bool {
        self.has_authentication() && self.user().is_none()
    }
}
