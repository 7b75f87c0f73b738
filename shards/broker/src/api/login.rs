//! The name that a caller has proven.

use std::sync::Arc;

use millrace_state::access::{User, Users};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Proof {
    Token,
    Signature,
    /// A certificate or a JWT.
    External,
}

/// A name that has been proven. It is plain data, and moves between shards with its connection.
#[derive(Clone)]
pub struct Login {
    pub(super) user: Arc<User>,
    pub(super) proof: Proof,
    /// The catalog's access version at which `user` was last looked up.
    pub(super) checked_at: Option<u64>,
}

impl Login {
    /// It ends when the user is removed or gets a new token.
    pub fn by_token(user: Arc<User>) -> Self {
        Self {
            user,
            proof: Proof::Token,
            checked_at: None,
        }
    }

    /// It ends when the user is removed, or its signing secret is replaced or removed.
    pub fn by_signature(user: Arc<User>) -> Self {
        Self {
            proof: Proof::Signature,
            ..Self::by_token(user)
        }
    }

    /// By a certificate or a JWT. It has the permissions and quotas of the user with that name, for
    /// as long as there is one.
    pub fn external(name: Arc<str>) -> Self {
        Self {
            proof: Proof::External,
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
    pub(super) fn look_up(&self, users: &Users) -> Option<Arc<User>> {
        let found = users.find(&self.user.name).cloned();
        match self.proof {
            Proof::Signature => {
                found.filter(|user| user.secret.signing == self.user.secret.signing)
            }
            Proof::Token => found.filter(|user| user.generation == self.user.generation),
            Proof::External => {
                found.or_else(|| Some(Arc::new(User::unlisted(self.user.name.clone()))))
            }
        }
    }
}
