//! Who may do what: users, ACLs, and the policies of topics.
//!
//! Nothing here hashes or checks a token. A [`Secret`] is only kept and copied.

mod acl_plan;
mod acls;
mod permissions;
mod rights;
#[cfg(test)]
mod rights_tests;
mod rule;
mod secret;
#[cfg(test)]
mod tests;
mod trie;
mod users;

pub use acl_plan::{ACLS_MAX, AclChange, check_acl};
pub use acls::Acls;
pub use permissions::{Permission, Permissions};
pub use rights::{Rights, Subject};
pub use rule::Rule;
pub use secret::{CREDENTIALS_PROTOCOL, Credential, Hash, ScramKeys, Secret, SigningSecret};
pub use users::{
    ExternalLogins, Quotas, TOKEN_BYTES_MAX, USERS_MAX, User, UserChange, UserEdit, UserEntry,
    Users, check_user_name, token_in,
};

pub use crate::error::AccessError;
