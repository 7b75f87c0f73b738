//! Whose a half message is.
//!
//! Its owner is the user who prepared it, and is stored behind the name of its producer group. So each
//! user has groups of its own, and gets only their checks. One that was prepared while authentication
//! was off has no owner, and is open to every caller.

use std::collections::VecDeque;
use std::sync::Arc;

use millrace_state::held::HeldId;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

const GROUP_BYTES_MAX: usize = 255;
/// In a stored group, parts its name from its owner's.
const OWNER_MARK: char = '\0';
/// As many as the decisions that a lane remembers.
const SETTLED_OWNERS_MAX: usize = 32_768;

/// The name of a group of producers, which are asked to decide each other's half messages.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProducerGroup(Arc<str>);

impl ProducerGroup {
    /// `None` if the name has over 255 bytes, or a NUL.
    pub fn new(name: &str) -> Option<Self> {
        (name.len() <= GROUP_BYTES_MAX && !name.contains(OWNER_MARK)).then(|| Self(name.into()))
    }

    pub fn name(&self) -> &str {
        &self.0
    }

    /// The stored form of `owner`'s group of this name.
    pub(crate) fn stored(&self, owner: Option<&str>) -> Arc<str> {
        match owner {
            Some(owner) => format!("{}{OWNER_MARK}{owner}", self.0).into(),
            None => self.0.clone(),
        }
    }
}

pub(super) fn name_of(stored_group: &str) -> &str {
    stored_group
        .split_once(OWNER_MARK)
        .map_or(stored_group, |(name, _)| name)
}

pub(super) fn owner_of(stored_group: &str) -> Option<&str> {
    stored_group.split_once(OWNER_MARK).map(|(_, owner)| owner)
}

/// Which half messages a request may reach. To it, the others do not exist.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum HalfAccess {
    All,
    /// This user's, and those with no owner.
    User(Arc<str>),
}

impl HalfAccess {
    /// The half messages that a new one in this group may be a repeat of.
    pub(super) fn of_group(stored_group: &str) -> Self {
        owner_of(stored_group).map_or(Self::All, |owner| Self::User(owner.into()))
    }

    pub(super) fn allows(&self, owner: Option<&str>) -> bool {
        match self {
            Self::All => true,
            Self::User(user) => owner.is_none_or(|owner| owner == &**user),
        }
    }
}

/// The owners of the half messages that this leader settled last. The replicated state keeps only the
/// decisions, so one from an earlier term counts as having no owner.
#[derive(Default)]
pub(super) struct SettledOwners {
    owners: FxHashMap<HeldId, Option<Box<str>>>,
    oldest_first: VecDeque<HeldId>,
}

impl SettledOwners {
    pub fn get(&self, id: HeldId) -> Option<&str> {
        self.owners.get(&id)?.as_deref()
    }

    pub fn note(&mut self, id: HeldId, owner: Option<&str>) {
        if let Some(known) = self.owners.get_mut(&id) {
            *known = owner.map(Box::from);
        } else if let Some(owner) = owner {
            if self.owners.len() == SETTLED_OWNERS_MAX
                && let Some(oldest) = self.oldest_first.pop_front()
            {
                self.owners.remove(&oldest);
            }
            self.owners.insert(id, Some(owner.into()));
            self.oldest_first.push_back(id);
        }
        assert_eq!(
            self.owners.len(),
            self.oldest_first.len(),
            "each owner has one place in the order"
        );
    }
}
