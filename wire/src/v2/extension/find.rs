//! FIND_RECORDS: the records of a topic that have one key, and where each stands in each group.
//!
//! Its reply is two frames: a [`FindReply`] in JSON, then one record batch for each match.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// Where a search goes on from. Its text means nothing to clients.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FindCursor {
    /// The partition's number.
    pub partition: u32,
    /// Whether its held records have been searched. They come first, so that one which is released
    /// meanwhile is met twice rather than never.
    pub is_in_log: bool,
    /// The first offset that has not been searched, or before that the held matches so far.
    pub position: u64,
}

impl fmt::Display for FindCursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mark = if self.is_in_log { 'o' } else { 'h' };
        write!(f, "{}{mark}{}", self.partition, self.position)
    }
}

impl FromStr for FindCursor {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let (partition, position) = text.split_once(['h', 'o']).ok_or(())?;
        Ok(Self {
            partition: partition.parse().map_err(drop)?,
            is_in_log: text.contains('o'),
            position: position.parse().map_err(drop)?,
        })
    }
}

/// One page of a search.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FindReply {
    /// By partition. In each the held records come first, and then the others by offset.
    pub matches: Vec<FindMatch>,
    /// Set unless the search is over. A page may be empty and still have one.
    pub cursor: Option<String>,
    /// Whether a partition holds too many records back for all of them to be searched.
    pub omits_held: bool,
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
