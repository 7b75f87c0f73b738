//! FIND_RECORDS. Its reply is two frames: a [`FindReply`] in JSON, then one record batch for each
//! match.

use millrace_model::find::FindMatch;
use serde::{Deserialize, Serialize};

/// One page of a search.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FindReply {
    /// By partition. In each the held records come first, and then the others by offset.
    pub matches: Vec<FindMatch>,
    /// Set unless the search is over. A page may be empty and still have one.
    pub cursor: Option<String>,
    /// Some groups may not be listed: a match has over 100, or a lane has no leader.
    #[serde(default)]
    pub omits_groups: bool,
}
