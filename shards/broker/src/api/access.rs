//! What a request needs of its caller.

use millrace_model::acl::{AclOperation, Operations, ResourceType};

/// An operation that the caller must be allowed.
#[derive(Clone, Copy, Debug)]
pub(super) struct Need {
    pub resource: ResourceType,
    /// The one that a refusal names.
    pub operation: AclOperation,
    /// Any of these will do in its place.
    pub others: Operations,
    /// Whether it is needed on the resource in the request's [`Names`], and not just on some.
    pub is_named: bool,
}

impl Need {
    const fn new(resource: ResourceType, operation: AclOperation, is_named: bool) -> Self {
        Self {
            resource,
            operation,
            others: Operations::NONE,
            is_named,
        }
    }

    pub const fn cluster(operation: AclOperation) -> Self {
        Self::new(ResourceType::Cluster, operation, false)
    }

    pub const fn group(operation: AclOperation) -> Self {
        Self::new(ResourceType::Group, operation, true)
    }

    pub const fn transactional_id(operation: AclOperation) -> Self {
        Self::new(ResourceType::TransactionalId, operation, true)
    }

    /// Each topic is then checked as its handle is made, or by the request itself.
    pub const fn some_topic(operation: AclOperation) -> Self {
        Self::new(ResourceType::Topic, operation, false)
    }

    /// For a request that finds its groups as it runs, and checks each.
    pub const fn some_group(operation: AclOperation) -> Self {
        Self::new(ResourceType::Group, operation, false)
    }

    /// As [`Need::some_group`].
    pub const fn some_transactional_id(operation: AclOperation) -> Self {
        Self::new(ResourceType::TransactionalId, operation, false)
    }

    pub const fn or(self, others: &[AclOperation]) -> Self {
        Self {
            others: Operations::of(others),
            ..self
        }
    }

    pub fn is_met_by(self, allowed: Operations) -> bool {
        allowed.has(self.operation) || allowed.has_any(self.others)
    }
}

/// The resources that a request names.
#[derive(Clone, Copy, Debug, Default)]
pub struct Names<'a> {
    pub topic: Option<&'a str>,
    pub group: Option<&'a str>,
    pub transactional_id: Option<&'a str>,
}

impl<'a> Names<'a> {
    pub(super) fn group(name: &'a str) -> Self {
        Self {
            group: Some(name),
            ..Self::default()
        }
    }

    pub(super) fn transactional_id(id: &'a str) -> Self {
        Self {
            transactional_id: Some(id),
            ..Self::default()
        }
    }

    pub(super) fn and_group(self, name: &'a str) -> Self {
        Self {
            group: Some(name),
            ..self
        }
    }

    pub(super) fn of(self, resource: ResourceType) -> Option<&'a str> {
        match resource {
            ResourceType::Topic => self.topic,
            ResourceType::Group => self.group,
            ResourceType::TransactionalId => self.transactional_id,
            ResourceType::Cluster => None,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Access {
    pub(super) needs: &'static [Need],
    pub is_served_while_fenced: bool,
}

impl Access {
    /// Any user will do.
    pub(super) const LOGIN: Self = Self::needs(&[]);

    /// A login, and all of these. Everybody has them while authentication is off.
    pub(super) const fn needs(needs: &'static [Need]) -> Self {
        Self {
            needs,
            is_served_while_fenced: false,
        }
    }

    /// Other requests are refused until the node has had the current users and policies. This is
    /// for those by which a node that is cut off says so.
    pub(super) const fn even_while_fenced(self) -> Self {
        Self {
            is_served_while_fenced: true,
            ..self
        }
    }
}
