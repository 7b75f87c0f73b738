//! Who a caller is.

use std::sync::Arc;

use millrace_state::access::{User, Users};

use super::scope::Scope;
use crate::lane::Principal;

/// A name that has been proven. It is plain data, and moves between shards with its connection.
#[derive(Clone)]
pub struct Login {
    user: Arc<User>,
    is_by_token: bool,
    /// The catalog's access version at which `user` was last looked up.
    checked_at: Option<u64>,
}

impl Login {
    /// It ends when the user is removed or gets a new token.
    pub fn by_token(user: Arc<User>) -> Self {
        Self {
            user,
            is_by_token: true,
            checked_at: None,
        }
    }

    /// By a certificate or a JWT. It has the permissions and quotas of the user with that name, for
    /// as long as there is one.
    pub fn external(name: Arc<str>) -> Self {
        Self {
            is_by_token: false,
            ..Self::by_token(Arc::new(User::unlisted(name)))
        }
    }

    pub fn name(&self) -> &Arc<str> {
        &self.user.name
    }

    /// For another shard, which may know other users.
    pub(super) fn unchecked(self) -> Self {
        Self {
            checked_at: None,
            ..self
        }
    }

    /// `None` if the login has ended.
    fn look_up(&self, users: &Users) -> Option<Arc<User>> {
        let found = users.find(&self.user.name).cloned();
        match self.is_by_token {
            true => found.filter(|user| user.generation == self.user.generation),
            false => found.or_else(|| Some(Arc::new(User::unlisted(self.user.name.clone())))),
        }
    }
}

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
            && (self.login.borrow().as_ref()).is_some_and(|login| login.is_by_token)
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
