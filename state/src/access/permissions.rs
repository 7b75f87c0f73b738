//! A user's permissions, each of which is shorthand for ACLs on every name.

use millrace_model::acl::{Acl, AclOperation, CLUSTER_NAME, EVERY, ResourceType};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Permission {
    Admin,
    TopicRead,
    TopicWrite,
    Group,
    Transaction,
}

impl Permission {
    /// The name used in configuration and in errors.
    pub fn name(self) -> &'static str {
        match self {
            Self::Admin => "admin",
            Self::TopicRead => "topic.read",
            Self::TopicWrite => "topic.write",
            Self::Group => "group",
            Self::Transaction => "transaction",
        }
    }

    /// What it allows, on every resource of a type.
    pub(super) fn allows(self) -> (ResourceType, &'static [AclOperation]) {
        use AclOperation::{All, DescribeConfigs, Read, Write};
        match self {
            Self::Admin => (ResourceType::Cluster, &[All]),
            Self::TopicRead => (ResourceType::Topic, &[Read, DescribeConfigs]),
            Self::TopicWrite => (ResourceType::Topic, &[Write, DescribeConfigs]),
            Self::Group => (ResourceType::Group, &[Read]),
            Self::Transaction => (ResourceType::TransactionalId, &[Write]),
        }
    }

    /// The ACLs that it stands for.
    pub fn acls(self, user: &str) -> impl Iterator<Item = Acl> {
        let (resource, operations) = self.allows();
        let name = match resource {
            ResourceType::Cluster => CLUSTER_NAME,
            _ => EVERY,
        };
        (operations.iter()).map(move |operation| Acl::allow(user, *operation, resource, name))
    }

    /// The one that includes an operation, as Wire v2's refusals name it.
    pub fn including(resource: ResourceType, operation: AclOperation) -> Self {
        use AclOperation::{Describe, DescribeConfigs, IdempotentWrite, Read, Write};
        match (resource, operation) {
            (ResourceType::Topic, Read | Describe | DescribeConfigs) => Self::TopicRead,
            (ResourceType::Topic, Write) | (_, IdempotentWrite) => Self::TopicWrite,
            (ResourceType::Group, Read | Describe) => Self::Group,
            (ResourceType::TransactionalId, _) => Self::Transaction,
            _ => Self::Admin,
        }
    }
}

/// Each one's position is its stored bit, so new ones go at the end.
const GRANTABLE: [Permission; 5] = [
    Permission::Admin,
    Permission::TopicRead,
    Permission::TopicWrite,
    Permission::Group,
    Permission::Transaction,
];

/// A set of permissions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Permissions(u32);

fn bit(permission: Permission) -> u32 {
    let position = GRANTABLE.iter().position(|known| *known == permission);
    position.map_or(0, |position| 1 << position)
}

impl Permissions {
    /// Parses permission names. `*` means all.
    pub fn parse<'a>(names: impl IntoIterator<Item = &'a str>) -> Result<Self, String> {
        let mut set = Self::default();
        for name in names.into_iter().map(str::trim) {
            let is_meant = |known: &Permission| name == "*" || name == known.name();
            let meant = GRANTABLE.into_iter().filter(is_meant);
            match meant.fold(0, |bits, permission| bits | bit(permission)) {
                0 => {
                    let known = GRANTABLE.map(Permission::name).join(", ");
                    return Err(format!("a permission is one of {known}, or *"));
                }
                bits => set.0 |= bits,
            }
        }
        Ok(set)
    }

    pub fn meets(self, need: Permission) -> bool {
        self.0 & bit(need) != 0
    }

    /// The set with or without `permission`.
    pub fn with(self, permission: Permission, is_granted: bool) -> Self {
        match is_granted {
            true => Self(self.0 | bit(permission)),
            false => Self(self.0 & !bit(permission)),
        }
    }

    pub fn iter(self) -> impl Iterator<Item = Permission> {
        GRANTABLE.into_iter().filter(move |it| self.meets(*it))
    }
}
