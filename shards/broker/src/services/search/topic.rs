//! Searching a topic for a key, one partition after another.

use millrace_model::find::{FindCursor, FindPosition};
use millrace_model::timer::HalfHandle;
use millrace_state::{Error, Placement, Topic};

use super::group_states::add_consumer_groups;
use super::partition::{SearchPartition, SearchPartitionAs};
use crate::routing::{Call, Router};
use crate::services::halves::{self, HalfAccess};
use crate::services::key_search::{FoundRecord, KeyQuery, KeySearch, SearchBudget};

/// The most bytes of records in one reply, beyond its first.
pub const FOUND_BYTES_MAX: usize = 1 << 20;
/// The most that one request reads, beyond one batch.
const EFFORT_BYTES_MAX: usize = 8 << 20;
/// Asking a partition counts as reading this much.
const PARTITION_EFFORT_BYTES: usize = 64 << 10;

/// A search from `cursor` to the end of `last_partition`.
pub struct TopicSearch<'a> {
    pub topic: &'a Topic,
    pub query: KeyQuery,
    pub cursor: FindCursor,
    pub last_partition: u32,
    pub matches_max: usize,
    pub halves: HalfAccess,
}

/// What one request found.
pub struct FoundRecords {
    pub records: Vec<FoundRecord>,
    /// Where to go on, unless the end was reached.
    pub cursor: Option<FindCursor>,
    /// Whether groups may be missing: there are too many, or a lane has no leader.
    pub omits_groups: bool,
}

impl TopicSearch<'_> {
    pub async fn run(self, router: &Router) -> Result<FoundRecords, Error> {
        let (mut cursor, mut records) = (self.cursor, Vec::new());
        let mut budget = SearchBudget {
            matches: self.matches_max,
            bytes: FOUND_BYTES_MAX,
            effort_bytes: EFFORT_BYTES_MAX,
        };
        while cursor.partition <= self.last_partition && !budget.is_spent() {
            let place = self.topic.partition(cursor.partition.into())?;
            let search = KeySearch {
                topic: self.topic.name.as_str().into(),
                partition: place.id,
                query: self.query.clone(),
                cursor,
                budget,
                found: Vec::new(),
            };
            let searched = search_partition(router, place, search, self.halves.clone()).await?;
            records.extend(searched.found);
            (cursor, budget) = (searched.cursor, searched.budget);
            budget.spend(PARTITION_EFFORT_BYTES);
        }
        Ok(FoundRecords {
            omits_groups: add_consumer_groups(router, self.topic, &mut records).await?,
            records,
            cursor: (cursor.partition <= self.last_partition).then_some(cursor),
        })
    }
}

async fn search_partition(
    router: &Router,
    place: Placement,
    search: KeySearch,
    access: HalfAccess,
) -> Result<KeySearch, Error> {
    let first_half = match search.cursor.position {
        FindPosition::Half(id) if access != HalfAccess::All => id,
        _ => return router.ask(place.lane, SearchPartition(search)).await,
    };
    if router.context.protocol.get() >= SearchPartitionAs::OP.protocol() {
        return router
            .ask(place.lane, SearchPartitionAs { search, access })
            .await;
    }
    // An older leader searches everybody's half messages. Neither a match nor the cursor may name another's.
    let open = halves::open_ids(router, place, first_half, &access).await?;
    let number = search.cursor.partition;
    let mut searched = router.ask(place.lane, SearchPartition(search)).await?;
    searched.found.retain(|found| {
        let pending = found.description.held.as_ref();
        let half = pending.and_then(|it| it.handle.parse::<HalfHandle>().ok());
        half.is_none_or(|half| open.contains(&half.id))
    });
    if let FindPosition::Half(id) = searched.cursor.position
        && searched.cursor.partition == number
    {
        let next = open.range(id..).next();
        searched.cursor.position =
            next.map_or(FindPosition::Timer(0, 0), |id| FindPosition::Half(*id));
    }
    Ok(searched)
}
