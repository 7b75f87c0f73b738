//! The reply to LIST_USERS.

use serde::{Deserialize, Serialize};

/// A user, without its secret.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct UserDescription {
    /// The principal that access lists name.
    pub name: String,
    /// Of `admin`, `topic.read`, `topic.write`, `group` and `transaction`.
    pub permissions: Vec<String>,
    /// Whether a node's configuration file defines it, so that no command can change it.
    pub configured: bool,
    /// Bytes a second that it may write through each node.
    pub write_quota: Option<u64>,
    /// Bytes a second that it may read through each node.
    pub read_quota: Option<u64>,
    /// Without one, it logs in only by certificate or JWT.
    #[serde(default = "always")]
    pub has_token: bool,
    /// Whether RocketMQ's clients can sign their requests as this user.
    #[serde(default)]
    pub has_signing_secret: bool,
}

/// Older brokers' users all have a token.
fn always() -> bool {
    true
}

/// Every user, in the order of their names.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct UserList {
    /// Empty while authentication is off.
    pub users: Vec<UserDescription>,
}
