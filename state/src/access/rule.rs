//! A topic's access policy, as single rules.

use serde::{Deserialize, Serialize};

use crate::error::Operation;

/// One statement of a policy. Only a node of 0.1.0 sends one, while its cluster is upgraded.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Rule {
    /// A principal on an access list.
    Allow(Operation, String),
    /// `deny_read` or `deny_write`.
    DenyAll(Operation),
}
