//! Finding a topic's records by key: through the key index where a partition has one, and by
//! reading it elsewhere. One request does a bounded amount of either, and says where to go on.

mod held;
mod partition;
mod standing;

use std::rc::Rc;

use millrace_model::find::{FindCursor, FindMatch};
use millrace_state::{Error, Topic};
use serde::{Deserialize, Serialize};

use crate::routing::{Handler, Router};

pub use self::partition::SearchPartition;
pub use self::standing::GroupCommits;

/// The most bytes of records in one page, beyond its first.
pub const PAGE_BYTES_MAX: usize = 1 << 20;
/// The most that one request reads, beyond one batch.
const EFFORT_BYTES_MAX: usize = 8 << 20;
/// Asking a partition counts as reading this much.
const PARTITION_EFFORT_BYTES: usize = 64 << 10;

/// Which records to find.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Query {
    pub key: Vec<u8>,
    /// The first and last timestamp.
    pub from_ms: i64,
    pub to_ms: i64,
}

/// What a page still has room for.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Room {
    matches: usize,
    bytes: usize,
    effort_bytes: usize,
}

impl Room {
    /// Whether it takes no further match.
    pub fn is_full(&self) -> bool {
        self.matches == 0 || self.bytes == 0
    }

    pub fn is_spent(&self) -> bool {
        self.is_full() || self.effort_bytes == 0
    }

    pub fn spend(&mut self, effort_bytes: usize) {
        self.effort_bytes = self.effort_bytes.saturating_sub(effort_bytes);
    }

    /// Counts a match of this size.
    pub fn take(&mut self, bytes: usize) {
        self.matches = self.matches.saturating_sub(1);
        self.bytes = self.bytes.saturating_sub(bytes);
    }
}

/// One record that has the key.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hit {
    pub description: FindMatch,
    pub offset: u64,
    /// A batch of this record alone.
    pub batch: Vec<u8>,
}

/// One page of a search.
pub struct Page {
    pub hits: Vec<Hit>,
    /// Where to go on, unless the end was reached.
    pub cursor: Option<FindCursor>,
    pub omits_groups: bool,
}

impl Router {
    /// Searches from `cursor` to the end of partition `last`, for at most `matches_max` hits.
    pub async fn find_by_key(
        self: &Rc<Self>,
        topic: &Topic,
        query: Query,
        (mut cursor, last): (FindCursor, u32),
        matches_max: usize,
    ) -> Result<Page, Error> {
        let mut room = Room {
            matches: matches_max,
            bytes: PAGE_BYTES_MAX,
            effort_bytes: EFFORT_BYTES_MAX,
        };
        let mut hits = Vec::new();
        while cursor.partition <= last && !room.is_spent() {
            let place = topic.partition(cursor.partition.into())?;
            let call = SearchPartition {
                topic: topic.name.as_str().into(),
                partition: place.id,
                query: query.clone(),
                cursor,
                room,
                hits: Vec::new(),
            };
            let searched = self.ask(place.lane, call).await?;
            hits.extend(searched.hits);
            (cursor, room) = (searched.cursor, searched.room);
            room.spend(PARTITION_EFFORT_BYTES);
        }
        Ok(Page {
            omits_groups: self.add_consumer_groups(topic, &mut hits).await?,
            hits,
            cursor: (cursor.partition <= last).then_some(cursor),
        })
    }
}

pub fn calls() -> Vec<Handler> {
    vec![
        Handler::of::<SearchPartition>(),
        Handler::of::<GroupCommits>(),
    ]
}
