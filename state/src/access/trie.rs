//! The ACLs of one user and host on one type of resource, by name.
//!
//! It is a radix tree, so a lookup's cost follows the length of the name and not the number of
//! ACLs. Copies share their nodes.

use std::ops::{BitOr, BitOrAssign};
use std::sync::Arc;

use millrace_model::acl::Operations;

/// What some ACLs say. `allowed` leaves out what its operations imply.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Grants {
    pub allowed: Operations,
    pub denied: Operations,
}

impl BitOr for Grants {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self {
            allowed: self.allowed | other.allowed,
            denied: self.denied | other.denied,
        }
    }
}

impl BitOrAssign for Grants {
    fn bitor_assign(&mut self, other: Self) {
        *self = *self | other;
    }
}

/// A node stands for the labels on the way to it. The root's label is empty.
#[derive(Clone, Debug, Default)]
pub(super) struct Node {
    label: Box<[u8]>,
    /// For exactly that name.
    literal: Grants,
    /// For every name that begins so.
    prefixed: Grants,
    /// Of this node and all below it.
    within: Grants,
    /// With the first bytes of their labels, in that order.
    children: Vec<(u8, Arc<Node>)>,
}

impl Node {
    fn position(&self, byte: u8) -> Result<usize, usize> {
        (self.children).binary_search_by_key(&byte, |(first, _)| *first)
    }

    /// Goes down along `name`. Gives the grants of its prefixes, the last node passed, and the rest
    /// of the name.
    fn descend<'a>(&self, mut name: &'a [u8]) -> (Grants, &Self, &'a [u8]) {
        let (mut node, mut found) = (self, self.prefixed);
        while let Some(child) = node.child_toward(name)
            && let Some(rest) = name.strip_prefix(&*child.label)
        {
            (node, name) = (child, rest);
            found |= child.prefixed;
        }
        (found, node, name)
    }

    fn child_toward(&self, name: &[u8]) -> Option<&Self> {
        Some(&self.children[self.position(*name.first()?).ok()?].1)
    }

    /// All that applies to this name.
    pub fn on(&self, name: &str) -> Grants {
        match self.descend(name.as_bytes()) {
            (found, node, []) => found | node.literal,
            (found, ..) => found,
        }
    }

    /// What is allowed on every name with this prefix, and what is denied on any.
    pub fn under(&self, prefix: &str) -> Grants {
        let (mut found, node, rest) = self.descend(prefix.as_bytes());
        let below = match rest {
            [] => Some(node),
            _ => (node.child_toward(rest)).filter(|child| child.label.starts_with(rest)),
        };
        found.denied |= below.map_or(Operations::NONE, |node| node.within.denied);
        found
    }

    /// What is allowed on any name, and what is denied on every one.
    pub fn anywhere(&self) -> Grants {
        Grants {
            allowed: self.within.allowed,
            denied: self.prefixed.denied,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.within == Grants::default()
    }

    /// Replaces the grants for a name below this node, or for a prefix.
    pub fn set(&mut self, name: &[u8], is_prefix: bool, grants: Grants) {
        match name.first() {
            None if is_prefix => self.prefixed = grants,
            None => self.literal = grants,
            Some(&first) => {
                let at = self.position(first).unwrap_or_else(|at| {
                    let leaf = Self {
                        label: name.into(),
                        ..Self::default()
                    };
                    self.children.insert(at, (first, Arc::new(leaf)));
                    at
                });
                let child = Arc::make_mut(&mut self.children[at].1);
                let shared =
                    (name.iter().zip(&child.label)).take_while(|(one, other)| one == other);
                child.split(shared.count());
                child.set(&name[child.label.len()..], is_prefix, grants);
                match child.is_empty() {
                    true => drop(self.children.remove(at)),
                    false => child.merge(),
                }
            }
        }
        let below = self.children.iter().map(|(_, child)| child.within);
        self.within = below.fold(self.literal | self.prefixed, Grants::bitor);
    }

    /// Cuts the label to `length`, and moves the rest to a new child.
    fn split(&mut self, length: usize) {
        if let (head, tail @ [first, ..]) = self.label.split_at(length) {
            let (label, tail, first) = (head.into(), tail.into(), *first);
            let lower = Self {
                label: tail,
                ..std::mem::take(self)
            };
            self.label = label;
            self.children = vec![(first, Arc::new(lower))];
        }
    }

    /// Joins a node that says nothing itself with its only child.
    fn merge(&mut self) {
        if let [(_, child)] = &self.children[..]
            && self.literal | self.prefixed == Grants::default()
        {
            *self = Self {
                label: [&*self.label, &child.label].concat().into(),
                ..Self::clone(child)
            };
        }
    }
}
