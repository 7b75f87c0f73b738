//! A connection's place in its user's part of the node's connections.

use std::cmp::Ordering;
use std::sync::{Arc, Weak};

/// What a connection holds from its login until it closes, on whichever shard.
pub(super) struct Place {
    /// Whom it counts against.
    pub user: Option<Arc<str>>,
    pub _held: Option<Arc<()>>,
}

/// Tells whether a [`Place`] is still held.
#[derive(Clone)]
pub(super) struct PlaceKey(pub Weak<()>);

impl Ord for PlaceKey {
    fn cmp(&self, other: &Self) -> Ordering {
        self.0.as_ptr().cmp(&other.0.as_ptr())
    }
}

impl PartialOrd for PlaceKey {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for PlaceKey {
    fn eq(&self, other: &Self) -> bool {
        self.0.ptr_eq(&other.0)
    }
}

impl Eq for PlaceKey {}
