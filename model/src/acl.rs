//! Access rules, as Kafka defines them: who may do what to which names, and from where.

use std::fmt;
use std::net::IpAddr;
use std::ops::{BitOr, BitOrAssign};
use std::str::FromStr;
use std::sync::Arc;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

/// As a user, a literal name or a host: every one.
pub const EVERY: &str = "*";
/// The name of the one resource of type [`ResourceType::Cluster`].
pub const CLUSTER_NAME: &str = "kafka-cluster";

/// What an ACL is about. The order is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ResourceType {
    Topic,
    Group,
    Cluster,
    TransactionalId,
}

impl ResourceType {
    pub const ALL: [Self; 4] = [
        Self::Topic,
        Self::Group,
        Self::Cluster,
        Self::TransactionalId,
    ];

    pub fn name(self) -> &'static str {
        ["topic", "group", "cluster", "transactional-id"][self as usize]
    }

    /// The operations that some request needs on it.
    pub fn operations(self) -> Operations {
        use AclOperation::*;
        Operations::of(match self {
            Self::Topic => &[
                Read,
                Write,
                Create,
                Delete,
                Alter,
                Describe,
                DescribeConfigs,
                AlterConfigs,
            ],
            Self::Group => &[Read, Delete, Describe, DescribeConfigs, AlterConfigs],
            Self::Cluster => &[
                Create,
                Delete,
                Alter,
                Describe,
                ClusterAction,
                DescribeConfigs,
                AlterConfigs,
                IdempotentWrite,
            ],
            Self::TransactionalId => &[Write, Describe],
        })
    }
}

impl fmt::Display for ResourceType {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

/// What an ACL allows or denies. The order is Kafka's, and is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum AclOperation {
    /// Every other.
    All,
    Read,
    Write,
    Create,
    Delete,
    Alter,
    Describe,
    /// For Kafka's brokers. No request here needs it.
    ClusterAction,
    DescribeConfigs,
    AlterConfigs,
    IdempotentWrite,
}

const OPERATIONS: [(AclOperation, &str); 11] = [
    (AclOperation::All, "all"),
    (AclOperation::Read, "read"),
    (AclOperation::Write, "write"),
    (AclOperation::Create, "create"),
    (AclOperation::Delete, "delete"),
    (AclOperation::Alter, "alter"),
    (AclOperation::Describe, "describe"),
    (AclOperation::ClusterAction, "cluster-action"),
    (AclOperation::DescribeConfigs, "describe-configs"),
    (AclOperation::AlterConfigs, "alter-configs"),
    (AclOperation::IdempotentWrite, "idempotent-write"),
];

impl AclOperation {
    pub fn all() -> impl Iterator<Item = Self> {
        OPERATIONS.into_iter().map(|(operation, _)| operation)
    }

    pub fn name(self) -> &'static str {
        OPERATIONS[self as usize].1
    }
}

impl fmt::Display for AclOperation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

impl FromStr for AclOperation {
    type Err = String;

    /// It takes Kafka's spellings too, such as `DescribeConfigs` and `DESCRIBE_CONFIGS`.
    fn from_str(text: &str) -> Result<Self, String> {
        let plain = |name: &str| name.trim().replace(['-', '_'], "").to_ascii_lowercase();
        let found = Self::all().find(|known| plain(known.name()) == plain(text));
        found.ok_or_else(|| {
            let names = OPERATIONS.map(|(_, name)| name).join(", ");
            format!("an operation is one of {names}")
        })
    }
}

/// A set of operations. [`AclOperation::All`] in one stands for every other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Operations(u16);

impl Operations {
    pub const NONE: Self = Self(0);
    pub const ALL: Self = Self((1 << OPERATIONS.len()) - 1);

    pub const fn of(mut operations: &[AclOperation]) -> Self {
        let mut bits = 0;
        while let [first, rest @ ..] = operations {
            (bits, operations) = (bits | Self::one(*first).0, rest);
        }
        Self(bits)
    }

    pub const fn one(operation: AclOperation) -> Self {
        match operation {
            AclOperation::All => Self::ALL,
            operation => Self(1 << operation as u16),
        }
    }

    pub fn has(self, operation: AclOperation) -> bool {
        Self::one(operation).without(self) == Self::NONE
    }

    pub fn has_any(self, others: Self) -> bool {
        self.0 & others.0 != 0
    }

    pub fn without(self, others: Self) -> Self {
        Self(self.0 & !others.0)
    }

    pub fn iter(self) -> impl Iterator<Item = AclOperation> {
        AclOperation::all().filter(move |operation| self.has(*operation))
    }
}

impl BitOr for Operations {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitOrAssign for Operations {
    fn bitor_assign(&mut self, other: Self) {
        self.0 |= other.0;
    }
}

/// A denial wins over any allowance. The order is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Effect {
    Allow,
    Deny,
}

impl fmt::Display for Effect {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(["allow", "deny"][*self as usize])
    }
}

/// Where a client connects from: `*`, an address, or a range such as `10.1.0.0/16`. It is stored
/// as that text.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(try_from = "String", into = "String")]
pub struct Hosts(Option<IpNet>);

impl Hosts {
    pub const EVERY: Self = Self(None);

    /// The range of this many leading bits that holds `address`, if it has so many.
    pub fn around(address: IpAddr, bits: u8) -> Option<Self> {
        let range = IpNet::new(address.to_canonical(), bits).ok()?;
        Some(Self(Some(range.trunc())))
    }

    /// How many leading bits of an address it fixes. `None` for `*`.
    pub fn bits(self) -> Option<u8> {
        self.0.map(|range| range.prefix_len())
    }
}

impl FromStr for Hosts {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let single = |address: IpAddr| IpNet::from(address.to_canonical());
        match text.parse::<IpNet>().or_else(|_| text.parse().map(single)) {
            _ if text == EVERY => Ok(Self::EVERY),
            Ok(range) if range.addr() != range.addr().to_canonical() => {
                Err("write a range of IPv4 addresses as IPv4, such as 10.1.0.0/16")
            }
            Ok(range) => Ok(Self(Some(range.trunc()))),
            Err(_) => Err("a host is *, an IP address, or a range such as 10.1.0.0/16"),
        }
    }
}

impl fmt::Display for Hosts {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            None => formatter.write_str(EVERY),
            Some(one) if one.prefix_len() == one.max_prefix_len() => one.addr().fmt(formatter),
            Some(range) => range.fmt(formatter),
        }
    }
}

impl TryFrom<String> for Hosts {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<Hosts> for String {
    fn from(hosts: Hosts) -> Self {
        hosts.to_string()
    }
}

/// One rule. ACLs sort by their resources, and the order of the fields is stored.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Acl {
    pub resource: ResourceType,
    /// Unless it is a prefix, `*` is every name.
    pub name: Arc<str>,
    /// Whether it covers every name that begins with `name`.
    pub prefix: bool,
    /// `*` is every user.
    pub user: Arc<str>,
    pub host: Hosts,
    pub operation: AclOperation,
    pub effect: Effect,
}

impl Acl {
    /// Allows `user` an operation on the resource with this name, from any host.
    pub fn allow(user: &str, operation: AclOperation, resource: ResourceType, name: &str) -> Self {
        Self {
            resource,
            name: name.into(),
            prefix: false,
            user: user.into(),
            host: Hosts::EVERY,
            operation,
            effect: Effect::Allow,
        }
    }

    /// As [`Acl::allow`], but denies it.
    pub fn deny(user: &str, operation: AclOperation, resource: ResourceType, name: &str) -> Self {
        Self {
            effect: Effect::Deny,
            ..Self::allow(user, operation, resource, name)
        }
    }

    /// The same rule, for every name that begins with its name.
    pub fn prefixed(self) -> Self {
        Self {
            prefix: true,
            ..self
        }
    }

    /// The same rule, for clients that connect from `host`.
    pub fn from_host(self, host: Hosts) -> Self {
        Self { host, ..self }
    }

    /// Whether it applies to the resource of its type with this name.
    pub fn covers(&self, name: &str) -> bool {
        match self.prefix {
            true => name.starts_with(&*self.name),
            false => *self.name == *name || &*self.name == EVERY,
        }
    }
}

impl fmt::Display for Acl {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            resource,
            name,
            user,
            host,
            operation,
            effect,
            ..
        } = self;
        let pattern = if self.prefix { " prefix" } else { "" };
        write!(
            formatter,
            "{effect} {operation} on {resource}{pattern} {name:?} to {user} from {host}"
        )
    }
}
