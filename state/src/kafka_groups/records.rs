//! What a lane stores of its Kafka groups. Metadata and assignments are opaque bytes.

use std::ops::Bound;
use std::sync::Arc;

use imbl::{OrdMap, OrdSet};
use serde::{Deserialize, Serialize};

use super::limits::EMPTY_GROUPS_MAX;
use super::phase::Phase;
use crate::codec;

/// The memory counted for a member, and for each of its protocols, beside their text.
const OVERHEAD_BYTES: usize = 128;
/// What a leader's tables take for a group that has members, and for each of those.
pub(super) const LIVE_GROUP_BYTES: usize = 2048;
pub(super) const LIVE_MEMBER_BYTES: usize = 384;

/// One way of assigning work that a member offers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Protocol {
    pub name: Arc<str>,
    #[serde(with = "codec::bytes")]
    pub metadata: Arc<[u8]>,
}

/// One member of a generation.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub id: Arc<str>,
    /// Set for a static member, whose place outlives its process.
    pub instance: Option<Arc<str>>,
    pub client_id: Arc<str>,
    pub host: Arc<str>,
    pub session_timeout_ms: u32,
    pub rebalance_timeout_ms: u32,
    /// In order of preference.
    pub protocols: Arc<[Protocol]>,
    #[serde(with = "codec::bytes")]
    pub assignment: Arc<[u8]>,
}

impl Member {
    /// What it sent with this protocol, if it offers it.
    pub fn metadata(&self, protocol: &str) -> Option<&Arc<[u8]>> {
        let offered = self.protocols.iter().find(|it| *it.name == *protocol);
        offered.map(|protocol| &protocol.metadata)
    }

    /// Each once, though it may offer one twice.
    pub(super) fn protocol_names(&self) -> impl Iterator<Item = &Arc<str>> {
        let names = self.protocols.iter().map(|it| &it.name).enumerate();
        names
            .filter(|(at, name)| self.protocols[..*at].iter().all(|it| it.name != **name))
            .map(|(_, name)| name)
    }

    /// What it counts for against the limits.
    pub fn bytes(&self) -> usize {
        let protocol = |it: &Protocol| OVERHEAD_BYTES + it.name.len() + it.metadata.len();
        let instance = self.instance.as_deref().unwrap_or_default();
        let names = self.id.len() + instance.len() + self.client_id.len() + self.host.len();
        let protocols: usize = self.protocols.iter().map(protocol).sum();
        OVERHEAD_BYTES + names + protocols + self.assignment.len()
    }
}

/// A group's latest generation.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    pub generation: i32,
    pub protocol_type: Arc<str>,
    pub protocol: Arc<str>,
    pub leader: Arc<str>,
    /// Whether the leader has sent the assignments.
    pub assigned: bool,
    pub members: Vec<Member>,
}

impl Record {
    /// About the memory that it takes under this name, with its live group on a leader.
    fn bytes(&self, name: &str) -> usize {
        let texts = name.len() + self.protocol_type.len() + self.protocol.len() + self.leader.len();
        let live = if self.members.is_empty() {
            0
        } else {
            LIVE_GROUP_BYTES
        };
        let members = self
            .members
            .iter()
            .map(|member| LIVE_MEMBER_BYTES + member.bytes());
        3 * OVERHEAD_BYTES + texts + live + members.sum::<usize>()
    }

    /// Where its group resumes.
    pub(super) fn phase(&self) -> Phase {
        match self.assigned {
            _ if self.members.is_empty() => Phase::Empty,
            true => Phase::Stable,
            false => Phase::Assigning,
        }
    }
}

pub(crate) type Row = (Arc<str>, (i64, Arc<Record>));

/// Every Kafka group of a lane. The coordinator bounds those that have members.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Records {
    /// Each with the time at which it was stored.
    by_name: OrdMap<Arc<str>, (i64, Arc<Record>)>,
    empty_since: OrdSet<(i64, Arc<str>)>,
    bytes: usize,
}

impl Records {
    /// About the memory that it takes.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn count(&self) -> usize {
        self.by_name.len()
    }

    pub fn get(&self, group: &str) -> Option<&Arc<Record>> {
        self.by_name.get(group).map(|(_, record)| record)
    }

    /// In the order of their names.
    pub fn iter(&self) -> impl Iterator<Item = (&Arc<str>, &Arc<Record>)> {
        (self.by_name.iter()).map(|(group, (_, record))| (group, record))
    }

    /// The first group whose name comes after `name`.
    pub fn after(&self, name: Option<&str>) -> Option<(&Arc<str>, &Arc<Record>)> {
        let start = name.map_or(Bound::Unbounded, Bound::Excluded);
        let (group, (_, record)) = self
            .by_name
            .range::<_, str>((start, Bound::Unbounded))
            .next()?;
        Some((group, record))
    }

    pub(crate) fn stored_ms(&self, group: &str) -> Option<i64> {
        self.by_name.get(group).map(|(stored_ms, _)| *stored_ms)
    }

    /// Replaces a group's record. Past the limit, that of the group that has been empty longest
    /// goes, and its time and name are returned.
    pub(crate) fn store(
        &mut self,
        group: &Arc<str>,
        record: &Arc<Record>,
        time_ms: i64,
    ) -> Option<(i64, Arc<str>)> {
        self.remove(group);
        self.bytes += record.bytes(group);
        self.by_name
            .insert(group.clone(), (time_ms, record.clone()));
        if record.members.is_empty() {
            self.empty_since.insert((time_ms, group.clone()));
        }
        assert!(self.empty_since.len() <= self.by_name.len());
        let is_over = self.empty_since.len() > EMPTY_GROUPS_MAX;
        let oldest = is_over.then(|| self.empty_since.remove_min())??;
        self.remove(&oldest.1);
        Some(oldest)
    }

    pub(crate) fn remove(&mut self, group: &str) {
        if let Some((group, (stored_ms, record))) = self.by_name.remove_with_key(group) {
            self.bytes -= record.bytes(&group);
            self.empty_since.remove(&(stored_ms, group));
        }
    }

    pub(crate) fn into_rows(self) -> impl Iterator<Item = Row> {
        self.by_name.into_iter()
    }

    pub(crate) fn restore(&mut self, (group, (stored_ms, record)): Row) {
        self.store(&group, &record, stored_ms);
    }
}
