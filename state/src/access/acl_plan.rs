//! Which changes to ACLs are allowed, and the catalog's entries that make them.

use std::collections::BTreeSet;

use millrace_model::acl::{Acl, CLUSTER_NAME, EVERY, ResourceType};
use millrace_model::topic::is_valid_topic_name;
use serde::{Deserialize, Serialize};

use super::acls::{Acls, bytes_of};
use super::permissions::{Permission, Permissions};
use super::users::{UserChange, UserEdit, Users, check_user_name};
use crate::catalog::CatalogEntry;
use crate::error::{AccessError, Error};
use crate::limits::{GROUP_NAME_BYTES_MAX, ID_BYTES_MAX};

/// The most that a cluster stores.
pub const ACLS_MAX: usize = 100_000;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct AclChange {
    pub added: Vec<Acl>,
    pub removed: Vec<Acl>,
}

impl AclChange {
    /// The most ACLs in one, so that applying it is a short step.
    pub const ACLS_MAX: usize = 128;

    pub(crate) fn growth(&self) -> usize {
        let bytes = |acls: &[Acl]| acls.iter().map(bytes_of).sum::<usize>();
        bytes(&self.added).saturating_sub(bytes(&self.removed))
    }
}

/// Refuses an ACL that could apply to nothing. The reason repeats none of its text.
pub fn check_acl(acl: &Acl) -> Result<(), AccessError> {
    let (name, is_every) = (&*acl.name, &*acl.name == EVERY);
    let lacks_length = |bytes_max: usize| {
        let reason = || format!("the name of a {} has 1 to {bytes_max} bytes", acl.resource);
        (!(1..=bytes_max).contains(&name.len())).then(reason)
    };
    let reason = match acl.resource {
        _ if &*acl.user != EVERY && check_user_name(&acl.user).is_err() => {
            Some(format!("{}; or give * for all", AccessError::InvalidName))
        }
        _ if is_every && acl.prefix => Some("* is every name, and cannot be a prefix".into()),
        ResourceType::Cluster => (name != CLUSTER_NAME || acl.prefix)
            .then(|| format!("the cluster has the literal name {CLUSTER_NAME}")),
        ResourceType::Topic if is_every || is_valid_topic_name(name) => None,
        ResourceType::Topic if name.contains('*') => {
            Some("* counts only by itself; for names that begin alike, give a prefix".into())
        }
        ResourceType::Topic => Some(Error::InvalidTopicName.to_string()),
        ResourceType::Group => lacks_length(GROUP_NAME_BYTES_MAX),
        ResourceType::TransactionalId => lacks_length(ID_BYTES_MAX),
    };
    reason.map_or(Ok(()), |it| {
        Err(AccessError::InvalidAcl { reason: it.into() })
    })
}

impl Acls {
    /// The entries that make a change, in order: none if it is so already.
    ///
    /// Removing an ACL that a permission stands for takes that permission from its user, and stores
    /// the others that it stood for. Those come first, so a crash in between takes nothing away.
    pub fn plan(&self, users: &Users, change: AclChange) -> Result<Vec<CatalogEntry>, Error> {
        change.added.iter().try_for_each(check_acl)?;
        let (mut added, removed) = (
            BTreeSet::from_iter(change.added),
            BTreeSet::from_iter(change.removed),
        );
        let (mut users, mut amendments) = (users.clone(), Vec::new());
        for name in BTreeSet::from_iter(removed.iter().map(|acl| &acl.user)) {
            let held = users.find(name).map(|user| user.permissions);
            let is_lost = |it: &Permission| it.acls(name).any(|acl| removed.contains(&acl));
            let (lost, kept): (Vec<_>, Vec<_>) = held.unwrap_or_default().iter().partition(is_lost);
            if lost.is_empty() {
                continue;
            }
            let acls =
                |all: &[Permission]| BTreeSet::from_iter(all.iter().flat_map(|it| it.acls(name)));
            added.extend(&(&acls(&lost) - &acls(&kept)) - &removed);
            let kept = (kept.iter()).fold(Permissions::default(), |set, it| set.with(*it, true));
            let edits = vec![UserEdit::Permissions(kept)];
            let entry = users.plan(UserChange::Amend(name.clone(), edits))?;
            users.apply(entry.clone());
            amendments.push(CatalogEntry::User(entry));
        }
        let stored = AclChange {
            added: added.into_iter().filter(|it| !self.contains(it)).collect(),
            removed: removed.into_iter().filter(|it| self.contains(it)).collect(),
        };
        let growth = stored.added.len().saturating_sub(stored.removed.len());
        if growth > 0 && self.count() + growth > ACLS_MAX {
            return Err(Error::limit_exceeded("ACLs", ACLS_MAX));
        }
        let entry = (stored != AclChange::default()).then_some(CatalogEntry::Acls(stored));
        Ok(entry.into_iter().chain(amendments).collect())
    }
}
