//! Who may do what: users and their permissions, and the policies of topics.
//!
//! Nothing here hashes or checks a token. A [`Secret`] is only kept and copied.

mod permissions;
mod policy;
#[cfg(test)]
mod tests;
mod users;

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

pub use permissions::Permissions;
pub use policy::Rule;
pub use users::{
    Amendment, Keys, Quotas, Secret, TOKEN_BYTES_MAX, USERS_MAX, User, UserChange, UserEntry,
    Users, check_user_name, token_in,
};

/// Why a caller was turned away, or a change to users refused.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum AccessError {
    #[error("this broker has users; give a name and its token")]
    LoginRequired,
    #[error("the user lacks the permission {permission}")]
    Lacks { permission: Cow<'static, str> },
    #[error("a user's name is 1 to 128 of A-Z a-z 0-9 . _ - @ + /, and is not `default`")]
    InvalidName,
    #[error("the user exists already")]
    UserExists,
    #[error("the user does not exist")]
    UserNotFound,
    #[error("a node's configuration file defines the user; change it there")]
    Configured,
    #[error("no user would have the permission admin; add one that has it first")]
    NoAdmin,
}
