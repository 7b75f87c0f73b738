//! The stored ACLs, with an index by user, host and name.

use std::net::IpAddr;
use std::sync::Arc;

use imbl::{HashMap, OrdMap, OrdSet};
use millrace_model::acl::{Acl, AclOperation, EVERY, Effect, Hosts, Operations};

use super::trie::{Grants, Node};

/// One user's ACLs from one range of hosts, by type of resource.
pub(super) type Patterns = [Node; 4];

/// About what one takes beside its texts, with its share of the index.
const ACL_BYTES: usize = 512;

#[derive(Clone, Debug, Default)]
pub struct Acls {
    all: OrdSet<Acl>,
    index: HashMap<(Arc<str>, Hosts), Arc<Patterns>>,
    /// For each [`Hosts::bits`] in use, how many ACLs have it.
    host_bits: OrdMap<u8, usize>,
    bytes: usize,
}

/// The rest follows from `all`.
impl PartialEq for Acls {
    fn eq(&self, other: &Self) -> bool {
        self.all == other.all
    }
}

pub(super) fn bytes_of(acl: &Acl) -> usize {
    ACL_BYTES + 2 * acl.name.len() + acl.user.len()
}

impl Acls {
    /// In order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &Acl> {
        self.all.iter()
    }

    pub fn count(&self) -> usize {
        self.all.len()
    }

    pub fn contains(&self, acl: &Acl) -> bool {
        self.all.contains(acl)
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(crate) fn into_all(self) -> impl Iterator<Item = Acl> {
        self.all.into_iter()
    }

    pub(crate) fn add(&mut self, acl: Acl) {
        if self.all.insert(acl.clone()).is_none() {
            self.bytes += bytes_of(&acl);
            if let Some(bits) = acl.host.bits() {
                *self.host_bits.entry(bits).or_default() += 1;
            }
            self.index_again(&acl);
        }
    }

    pub(crate) fn remove(&mut self, acl: &Acl) {
        if self.all.remove(acl).is_some() {
            self.bytes -= bytes_of(acl);
            if let Some(bits) = acl.host.bits()
                && let Some(count @ 2..) = self.host_bits.remove(&bits)
            {
                self.host_bits.insert(bits, count - 1);
            }
            self.index_again(acl);
        }
    }

    /// Sums up the ACLs that differ from `changed` only in their operation and effect.
    fn index_again(&mut self, changed: &Acl) {
        let with = |operation, effect| Acl {
            operation,
            effect,
            ..changed.clone()
        };
        let first = with(AclOperation::All, Effect::Allow);
        let is_alike = |acl: &&Acl| **acl == with(acl.operation, acl.effect);
        let mut grants = Grants::default();
        for acl in self.all.range(first..).take_while(is_alike) {
            match acl.effect {
                Effect::Allow => grants.allowed |= Operations::one(acl.operation),
                Effect::Deny => grants.denied |= Operations::one(acl.operation),
            }
        }
        let (name, is_prefix) = match (&*changed.name, changed.prefix) {
            (EVERY, false) => ("", true),
            pattern => pattern,
        };
        let key = (changed.user.clone(), changed.host);
        let patterns = Arc::make_mut(self.index.entry(key.clone()).or_default());
        patterns[changed.resource as usize].set(name.as_bytes(), is_prefix, grants);
        if patterns.iter().all(Node::is_empty) {
            self.index.remove(&key);
        }
    }

    /// Those that apply to a user at `address`. With `None`, only those for every host do.
    pub(super) fn of(&self, user: &Arc<str>, address: Option<IpAddr>) -> Vec<Arc<Patterns>> {
        let ranges = (self.host_bits.keys()).filter_map(|bits| Hosts::around(address?, *bits));
        let every = Arc::<str>::from(EVERY);
        (ranges.chain([Hosts::EVERY]))
            .flat_map(|hosts| [(user.clone(), hosts), (every.clone(), hosts)])
            .filter_map(|key| self.index.get(&key).cloned())
            .collect()
    }
}
