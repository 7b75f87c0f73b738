//! What one caller may do, by Kafka's rules: a denial wins, then an allowance, and otherwise the
//! answer is no. A topic's own policy can only restrict that further.

use std::net::IpAddr;
use std::sync::Arc;

use millrace_model::acl::AclOperation::{
    All, Alter, AlterConfigs, Create, Delete, Describe, DescribeConfigs, Read, Write,
};
use millrace_model::acl::{CLUSTER_NAME, Operations, ResourceType};
use serde::{Deserialize, Serialize};

use super::acls::{Acls, Patterns};
use super::permissions::{Permission, Permissions};
use super::trie::{Grants, Node};
use crate::catalog::Catalog;
use crate::definition::Topic;
use crate::error::Operation;
use crate::group_topics::GroupTopic;
use crate::settings::AuthPolicy;

const IMPLY_DESCRIBE: Operations = Operations::of(&[Read, Write, Delete, Alter]);
/// Whoever may do one of these to a topic sees it, whatever its policy says.
const MANAGE: Operations = Operations::of(&[Delete, Alter, AlterConfigs]);
const ADMINISTER_TOPICS: Operations = Operations::of(&[
    Create,
    Delete,
    Alter,
    Describe,
    DescribeConfigs,
    AlterConfigs,
]);
const ADMINISTER_GROUPS: Operations = Operations::of(&[Delete, AlterConfigs]);

/// A caller who has logged in.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Subject {
    pub name: Arc<str>,
    pub permissions: Permissions,
    /// `None` inside the broker's own process.
    pub address: Option<IpAddr>,
}

/// The default is those of a caller who has yet to log in.
#[derive(Debug, Default)]
pub struct Rights {
    user: Option<Arc<str>>,
    patterns: Vec<Arc<Patterns>>,
    /// By type of resource, as are the next two: what the permissions allow.
    permitted: [Operations; 4],
    /// What follows from the rights on the cluster. It implies nothing more.
    inherited: [Operations; 4],
    somewhere: [Operations; 4],
}

impl Rights {
    /// Of a user, or with `None` of anybody while authentication is off.
    pub fn new(acls: &Acls, subject: Option<&Subject>) -> Self {
        let Some(subject) = subject else {
            return Self {
                permitted: [Operations::ALL; 4],
                somewhere: [Operations::ALL; 4],
                ..Self::default()
            };
        };
        let mut rights = Self {
            user: Some(subject.name.clone()),
            patterns: acls.of(&subject.name, subject.address),
            ..Self::default()
        };
        for (resource, operations) in subject.permissions.iter().map(Permission::allows) {
            rights.permitted[resource as usize] |= Operations::of(operations);
        }
        // No denial takes the cluster from a user with `admin`, so ACLs cannot lock everybody out.
        let on_cluster = match subject.permissions.meets(Permission::Admin) {
            true => Operations::ALL,
            false => rights.on(ResourceType::Cluster, CLUSTER_NAME),
        };
        let [topics, groups, ..] = &mut rights.inherited;
        if on_cluster.has(All) {
            (*topics, *groups) = (ADMINISTER_TOPICS, ADMINISTER_GROUPS);
        }
        for operation in [Create, Delete]
            .into_iter()
            .filter(|it| on_cluster.has(*it))
        {
            *topics |= Operations::one(operation);
        }
        rights.somewhere = ResourceType::ALL.map(|resource| match resource {
            ResourceType::Cluster => on_cluster,
            _ => rights.decide(resource, rights.grants(resource, Node::anywhere)),
        });
        rights
    }

    /// `None` is anonymous.
    pub fn user(&self) -> Option<&str> {
        self.user.as_deref()
    }

    fn grants(&self, resource: ResourceType, find: impl Fn(&Node) -> Grants) -> Grants {
        let permitted = Grants {
            allowed: self.permitted[resource as usize],
            denied: Operations::NONE,
        };
        let found = (self.patterns.iter()).map(|patterns| find(&patterns[resource as usize]));
        found.fold(permitted, |all, one| all | one)
    }

    fn decide(&self, resource: ResourceType, grants: Grants) -> Operations {
        let mut allowed = grants.allowed | self.inherited[resource as usize];
        if grants.allowed.has_any(IMPLY_DESCRIBE) {
            allowed |= Operations::one(Describe);
        }
        if grants.allowed.has(AlterConfigs) {
            allowed |= Operations::one(DescribeConfigs);
        }
        allowed.without(grants.denied)
    }

    /// On the topic, group or transactional id with this name, whether or not that exists.
    pub fn on(&self, resource: ResourceType, name: &str) -> Operations {
        self.decide(resource, self.grants_on(resource, name))
    }

    fn grants_on(&self, resource: ResourceType, name: &str) -> Grants {
        let mut grants = self.grants(resource, |node| node.on(name));
        let is_topic = resource == ResourceType::Topic;
        // A group's retries go with the group: its readers read them, and nobody else adds to them.
        if is_topic && let Some(group) = GroupTopic::Retries.group_of(name) {
            match self.on(ResourceType::Group, &group).has(Read) {
                true => grants.allowed |= Operations::one(Read),
                false => grants.denied |= Operations::one(Write),
            }
        }
        grants
    }

    /// On every name with this prefix.
    pub fn under(&self, resource: ResourceType, prefix: &str) -> Operations {
        self.decide(resource, self.grants(resource, |node| node.under(prefix)))
    }

    /// At least all that [`Rights::on`] gives for any name.
    pub fn on_some(&self, resource: ResourceType) -> Operations {
        self.somewhere[resource as usize]
    }

    pub fn on_cluster(&self) -> Operations {
        self.on_some(ResourceType::Cluster)
    }

    pub fn is_administrator(&self) -> bool {
        self.on_cluster().has(All)
    }

    /// Whether the caller may read or write a topic's records.
    pub fn may(&self, catalog: &Catalog, topic: &Topic, operation: Operation) -> bool {
        (self.on(ResourceType::Topic, &topic.name)).has(operation.into())
            && self.passes(catalog, topic, operation)
    }

    /// The part of [`Rights::may`] that needs more than the topic's name. A dead-letter topic holds
    /// its source's records, so it takes the same right to that source, even once that is deleted.
    pub fn passes(&self, catalog: &Catalog, topic: &Topic, operation: Operation) -> bool {
        catalog.source_chain(topic).all(|topic| {
            topic.settings.allows(operation, self.user())
                && (topic.sources())
                    .all(|source| self.on(ResourceType::Topic, source).has(operation.into()))
        })
    }

    /// Whether the caller may see a topic's name, routes and offsets.
    pub fn may_describe(&self, catalog: &Catalog, topic: &Topic) -> bool {
        self.on(ResourceType::Topic, &topic.name).has(Describe) && !self.is_hidden(catalog, topic)
    }

    /// Whether a topic's policy hides it, as it does from those whom it keeps from all that they
    /// could do with it.
    pub fn is_hidden(&self, catalog: &Catalog, topic: &Topic) -> bool {
        let is_open = |topic: &Topic| topic.settings.auth_policy == AuthPolicy::Open;
        if catalog.source_chain(topic).all(is_open) {
            return false;
        }
        let grants = self.grants_on(ResourceType::Topic, &topic.name);
        let is_let_in = |operation: Operation| {
            (grants.allowed).has_any(Operations::of(&[operation.into(), Describe]))
                && catalog.authorize(topic, operation, self.user()).is_ok()
        };
        !(self.decide(ResourceType::Topic, grants).has_any(MANAGE)
            || is_let_in(Operation::Read)
            || is_let_in(Operation::Write))
    }
}
