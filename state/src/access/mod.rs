//! Who may do what: users and their permissions, and the policies of topics.
//!
//! Nothing here hashes or checks a token. A [`Secret`] is only kept and copied.

mod permissions;
mod rule;
mod secret;
#[cfg(test)]
mod tests;
mod users;

pub use permissions::Permissions;
pub use rule::Rule;
pub use secret::{CREDENTIALS_PROTOCOL, Credential, Hash, ScramKeys, Secret};
pub use users::{
    ExternalLogins, Quotas, TOKEN_BYTES_MAX, USERS_MAX, User, UserChange, UserEdit, UserEntry,
    Users, check_user_name, token_in,
};

pub use crate::error::AccessError;
