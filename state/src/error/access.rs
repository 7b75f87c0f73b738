//! Errors of logins, permissions and changes to users.

use std::fmt;
use std::sync::Arc;

use millrace_model::acl::{AclOperation, ResourceType};
use serde::{Deserialize, Serialize};

/// What a caller wants to do with a topic's records.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Operation {
    Read,
    Write,
}

impl From<Operation> for AclOperation {
    fn from(operation: Operation) -> Self {
        match operation {
            Operation::Read => Self::Read,
            Operation::Write => Self::Write,
        }
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Read => "read",
            Self::Write => "write",
        })
    }
}

/// Why a caller, or a change to users, was refused.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum AccessError {
    #[error("this broker has users; give a name and its token")]
    LoginRequired,
    /// Without a name, it holds for every resource of the type.
    #[error("the user may not {operation} {}", describe(*resource, name.as_deref()))]
    NotAllowed {
        resource: ResourceType,
        operation: AclOperation,
        name: Option<Arc<str>>,
    },
    #[error("a user's name is 1 to 128 of A-Z a-z 0-9 . _ - @ + / : |, and is not `default`")]
    InvalidName,
    #[error("the user exists already")]
    UserExists,
    #[error("the user does not exist")]
    UserNotFound,
    #[error("a node's configuration file defines the user; change it there")]
    Configured,
    #[error("no user who can log in would have the permission admin; add one that has it first")]
    NoAdmin,
    #[error("the user has no credential for that mechanism")]
    CredentialNotFound,
    #[error("this broker has no users, and so no ACLs; add an administrator first")]
    NoUsers,
    #[error("invalid ACL: {reason}")]
    InvalidAcl { reason: Arc<str> },
    #[error("another user's producer holds the transactional id")]
    OthersTransaction,
}

fn describe(resource: ResourceType, name: Option<&str>) -> String {
    match name {
        _ if resource == ResourceType::Cluster => "the cluster".into(),
        Some(name) => format!("the {resource} {name:?}"),
        None => format!("any {resource}"),
    }
}
