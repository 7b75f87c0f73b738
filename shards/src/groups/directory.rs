//! The one namespace of groups. A name belongs to the protocol whose members use it, and to none
//! while it has no members.

use std::collections::BTreeSet;
use std::rc::Rc;

use millrace_state::entry::Change;
use millrace_state::{Error, GroupError, GroupProtocol};

use crate::{Answer, Lane, Shard};

/// A group's membership, in terms that fit every protocol.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GroupView {
    pub protocol: GroupProtocol,
    pub generation: i64,
    /// Whether members wait for their assignments.
    pub rebalancing: bool,
    /// The topics that it subscribes to, as far as the broker can tell.
    pub topics: Vec<String>,
    pub members: Vec<MemberView>,
}

/// One member of a [`GroupView`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MemberView {
    pub id: String,
    /// Topics and partition numbers.
    pub assignment: Vec<(String, u32)>,
}

impl Shard {
    /// The names of all groups that have members, settings or commits.
    pub async fn list_groups(self: &Rc<Self>) -> Result<BTreeSet<String>, Error> {
        let mut names = BTreeSet::new();
        for answer in self.on_every_lane(|lane| Ok(lane.group_names())).await {
            names.extend(answer?);
        }
        Ok(names)
    }

    /// Deletes a group that has no members, with its commits.
    pub fn delete_group(self: &Rc<Self>, group: &str) -> Answer<()> {
        self.on_group(group, |lane, group| {
            lane.check_idle(group)?;
            if lane.group_view(group).is_none() && !lane.ahead().offsets().has_group(group) {
                return Err(GroupError::NotFound.into());
            }
            lane.propose(Change::DeleteGroup { group }, Vec::new());
            Ok(())
        })
    }
}

impl Lane {
    /// The protocol whose members use this name now.
    pub fn group_holder(&self, group: &str) -> Option<GroupProtocol> {
        let held = self
            .group_view(group)
            .filter(|view| !view.members.is_empty());
        held.map(|view| view.protocol)
    }

    /// Refuses if the group has members.
    pub fn check_idle(&self, group: &str) -> Result<(), Error> {
        match self.group_holder(group) {
            Some(protocol) => Err(GroupError::InUse { protocol }.into()),
            None => Ok(()),
        }
    }

    /// Refuses if the group has members of a protocol other than `own`.
    pub fn check_protocol(&self, group: &str, own: GroupProtocol) -> Result<(), Error> {
        match self.group_holder(group) {
            Some(protocol) if protocol != own => Err(GroupError::InUse { protocol }.into()),
            _ => Ok(()),
        }
    }

    /// The group's membership, unless it is known only by its commits, or not at all.
    pub fn group_view(&self, group: &str) -> Option<GroupView> {
        self.kafka_group(group)
    }

    /// The groups of every protocol that this lane coordinates.
    pub fn group_names(&self) -> BTreeSet<String> {
        let mut names = BTreeSet::from_iter(self.kafka_group_names());
        names.extend(self.ahead().offsets().groups().map(str::to_owned));
        names
    }
}
