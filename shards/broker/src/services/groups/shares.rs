//! Keeps one user from taking all of a lane's room for groups, members or commits.

use std::rc::Rc;

use millrace_state::footprint::Kind;
use millrace_state::reserve::{Addition, Room};
use millrace_state::{Error, groups, kafka_groups, offsets};

use super::kafka::KafkaGroups;
use crate::lane::{FairShare, Lane};

/// Each is by the names of groups. The checks are for use within a step, and count no refusal.
pub(super) struct GroupShares {
    lane: Rc<Lane>,
    kafka: Rc<KafkaGroups>,
    names: FairShare<Box<str>>,
    commit_bytes: FairShare<Box<str>>,
    wire_bytes: FairShare<Box<str>>,
    kafka_names: FairShare<Box<str>>,
    kafka_bytes: FairShare<Box<str>>,
}

impl GroupShares {
    pub fn new(lane: Rc<Lane>, kafka: Rc<KafkaGroups>) -> Self {
        Self {
            lane,
            kafka,
            names: FairShare::new("groups"),
            commit_bytes: FairShare::new("bytes of committed offsets"),
            wire_bytes: FairShare::new("bytes of groups"),
            kafka_names: FairShare::new("groups with members"),
            kafka_bytes: FairShare::new("bytes of groups' members"),
        }
    }

    /// Of a table that has `used` bytes, under its own limit and the shard's memory.
    fn room(&self, kind: Kind, used: usize, maximum: usize) -> Room {
        let free = (maximum.saturating_sub(used)).min(self.lane.room(kind).max(0) as usize);
        Room { used, free }
    }

    /// For a new group, beside `count` others.
    pub fn admit_name(&self, user: Option<&str>, group: &str, count: usize) -> Result<(), Error> {
        let is_there = |name: &str| {
            let proposed = self.lane.proposed_state();
            let is_stored = proposed.has_group(name)
                || (proposed.participants().pending_offsets(name, true).next()).is_some();
            drop(proposed);
            is_stored || self.kafka.peek(|live| live.has_members(name))
        };
        let addition = adding(group, 1, Room::of(count, self.lane.options.groups_max));
        (self.names).admit(&self.lane.context, user, addition, |name| is_there(name))
    }

    pub fn admit_commits(
        &self,
        user: Option<&str>,
        group: &str,
        bytes: usize,
    ) -> Result<(), Error> {
        if user.is_none() || bytes == 0 {
            return Ok(());
        }
        let proposed = self.lane.proposed_state();
        let is_there = |name: &str| {
            proposed.offsets().has_group(name)
                || (proposed.participants().pending_offsets(name, true).next()).is_some()
        };
        let room = self.room(
            Kind::Commits,
            proposed.offsets().bytes(),
            offsets::TABLE_BYTES_MAX,
        );
        let addition = adding(group, bytes, room);
        (self.commit_bytes).admit(&self.lane.context, user, addition, |name| is_there(name))
    }

    pub fn admit_wire(&self, user: Option<&str>, group: &str, bytes: usize) -> Result<(), Error> {
        let proposed = self.lane.proposed_state();
        let table = proposed.groups();
        let left = |name: &str| table.bytes_of(name);
        let room = self.room(Kind::Groups, table.table_bytes(), groups::TABLE_BYTES_MAX);
        let addition = adding(group, bytes, room);
        (self.wire_bytes).admit_growth(&self.lane.context, user, addition, |name| left(name))
    }

    /// For a join or an assignment.
    pub fn admit_kafka(&self, user: Option<&str>, group: &str, bytes: usize) -> Result<(), Error> {
        let (context, kafka) = (&self.lane.context, &self.kafka);
        let (count, used) = kafka.peek(|live| (live.count(), live.member_bytes()));
        let has_members = |name: &str| kafka.peek(|live| live.has_members(name));
        let room = Room::of(count, kafka_groups::GROUPS_MAX);
        let addition = adding(group, usize::from(!has_members(group)), room);
        (self.kafka_names).admit(context, user, addition, |name| has_members(name))?;
        let room = self.room(Kind::Groups, used, kafka_groups::LANE_BYTES_MAX);
        let left = |name: &str| kafka.peek(|live| live.bytes_of(name));
        (self.kafka_bytes)
            .admit_growth(context, user, adding(group, bytes, room), |name| left(name))
    }
}

fn adding(group: &str, units: usize, room: Room) -> Addition<Box<str>> {
    let key = group.into();
    Addition { key, units, room }
}
