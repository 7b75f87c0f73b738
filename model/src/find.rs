//! A search for the records of a topic that have one key: its cursor and its matches.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// Where a search goes on from. Its text means nothing to clients.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FindCursor {
    /// The partition's number.
    pub partition: u32,
    /// The first of its records that has not been searched.
    pub position: FindPosition,
}

/// A position among a partition's records. Held records come first, so one that is released during
/// a search may be found twice but is never missed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FindPosition {
    /// A half message's id.
    Half(u64),
    /// A timer's due time and id.
    Timer(i64, u64),
    /// An offset.
    Log(u64),
}

impl Default for FindPosition {
    fn default() -> Self {
        Self::Half(0)
    }
}

impl fmt::Display for FindCursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let partition = self.partition;
        match self.position {
            FindPosition::Half(id) => write!(f, "{partition}h{id}"),
            FindPosition::Timer(due_ms, id) => write!(f, "{partition}t{due_ms}.{id}"),
            FindPosition::Log(offset) => write!(f, "{partition}o{offset}"),
        }
    }
}

impl FromStr for FindCursor {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let (partition, rest) = text.split_once(['h', 't', 'o']).ok_or(())?;
        let position = match text.as_bytes()[partition.len()] {
            b'h' => FindPosition::Half(rest.parse().map_err(drop)?),
            b'o' => FindPosition::Log(rest.parse().map_err(drop)?),
            _ => {
                let (due_ms, id) = rest.split_once('.').ok_or(())?;
                FindPosition::Timer(due_ms.parse().map_err(drop)?, id.parse().map_err(drop)?)
            }
        };
        Ok(Self {
            partition: partition.parse().map_err(drop)?,
            position,
        })
    }
}

/// What is known of a match beside its record.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FindMatch {
    /// The partition's number.
    pub partition: u32,
    /// By name.
    pub groups: Vec<Standing>,
    /// Set if it has no offset yet, and so is in no group.
    pub held: Option<HeldMatch>,
}

/// A timer or a half message that has the key.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HeldMatch {
    /// `scheduled`, `half` or `parked`.
    pub state: String,
    /// When a timer fires.
    pub due_ms: Option<i64>,
    /// To recall or settle it by.
    pub handle: String,
}

/// Where a record stands in one group.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Standing {
    /// The group's name.
    pub group: String,
    /// For a consumer group `ready` or `consumed`. A queue group has more.
    pub state: String,
    /// In a queue group, how often it has been handed out, if that is known.
    pub attempt: Option<u32>,
    /// Who has its lease.
    pub worker: Option<String>,
    /// When that lease, or its back-off, ends.
    pub until_ms: Option<i64>,
}
