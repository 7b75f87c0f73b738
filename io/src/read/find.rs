//! Searches of one stream by time or size. They read only the index, and the fences rule out most
//! of its blocks.

use std::cmp::Reverse;
use std::ops::RangeInclusive;
use std::rc::Rc;

use millrace_runtime::pace;

use crate::api::{Find, Found, Key, StreamPosition};
use crate::error::ReadError;
use crate::index::item::Item;
use crate::index::run::{Fence, Run, blocks_of};
use crate::manifest::Version;
use crate::shared::Shared;

struct Search<'a> {
    shared: &'a Shared,
    version: &'a Version,
    from: Key,
}

fn matches(query: Find, place: &StreamPosition) -> bool {
    match query {
        Find::Retained {
            append_ms_min,
            stream_bytes_min,
        } => place.append_ms >= append_ms_min && place.stream_bytes > stream_bytes_min,
        Find::Timestamp(timestamp) => place.timestamp_max >= timestamp,
        Find::TimestampMax => true,
    }
}

impl Search<'_> {
    /// The stream's keys from the start up to `last_offset`.
    fn keys(&self, last_offset: u64) -> RangeInclusive<Key> {
        self.from..=(self.from.0, last_offset)
    }

    /// The blocks of one page that can hold `keys`, unless its summary is not `wanted`.
    async fn blocks(
        &self,
        run: &Run,
        page: usize,
        keys: &RangeInclusive<Key>,
        wanted: &dyn Fn(&Fence) -> bool,
    ) -> Result<impl DoubleEndedIterator<Item = (usize, Fence)> + use<>, ReadError> {
        let fences = match run
            .fences
            .summary(page)
            .is_some_and(|it| wanted(it) && self.version.may_hold(it))
        {
            true => self.shared.index_reader().page(run, page).await?,
            false => Rc::default(),
        };
        let first = run.fences.first_block(page);
        Ok(blocks_of(&fences, keys).map(move |at| (first + at, fences[at])))
    }

    async fn places(
        &self,
        run: &Run,
        block: usize,
        fence: &Fence,
    ) -> Result<Vec<StreamPosition>, ReadError> {
        pace().await;
        if !self.version.may_hold(fence) {
            return Ok(Vec::new());
        }
        let is_wanted = |item: &&Item| {
            item.place.stream == self.from.0
                && item.key() >= self.from
                && self.version.segment(item.position.segment).is_some()
        };
        let items = self.shared.index_reader().block(run, block, fence).await?;
        Ok(items
            .iter()
            .filter(is_wanted)
            .map(|item| item.place)
            .collect())
    }

    async fn first(
        &self,
        query: Find,
        mut best: Option<StreamPosition>,
    ) -> Result<Option<StreamPosition>, ReadError> {
        let may_match = |fence: &Fence| match query {
            Find::Timestamp(timestamp) => fence.timestamp_max >= timestamp,
            _ => fence.last.stream != self.from.0 || matches(query, &fence.last),
        };
        'runs: for run in &self.version.runs {
            let bound = best.map_or(u64::MAX, |best| best.last_offset);
            let keys = self.keys(bound);
            for page in run.pages_of(&keys) {
                let blocks = self.blocks(run, page, &keys, &may_match).await?;
                for (block, fence) in blocks.filter(|(_, fence)| may_match(fence)) {
                    let places = self.places(run, block, &fence).await?;
                    if let Some(found) = places.into_iter().find(|place| matches(query, place)) {
                        best = Some(found)
                            .filter(|found| found.last_offset <= bound)
                            .or(best);
                        continue 'runs;
                    }
                }
            }
        }
        Ok(best)
    }

    async fn latest(
        &self,
        mut best: Option<StreamPosition>,
    ) -> Result<Option<StreamPosition>, ReadError> {
        // Backwards, since timestamps mostly rise and an early answer rules out the most.
        let may_beat = |fence: &Fence, best: Option<StreamPosition>| {
            best.is_none_or(|best| (fence.timestamp_max, Reverse(fence.first)) > rank(&best))
        };
        let keys = self.keys(u64::MAX);
        for run in self.version.runs.iter().rev() {
            for page in run.pages_of(&keys).rev() {
                let blocks = self
                    .blocks(run, page, &keys, &move |it| may_beat(it, best))
                    .await?;
                for (block, fence) in blocks.rev() {
                    if may_beat(&fence, best) {
                        best = self
                            .places(run, block, &fence)
                            .await?
                            .into_iter()
                            .chain(best)
                            .max_by_key(rank);
                    }
                }
            }
        }
        Ok(best)
    }

    async fn last_before(
        &self,
        end: u64,
        mut best: Option<StreamPosition>,
    ) -> Result<Option<StreamPosition>, ReadError> {
        let may_beat = |fence: &Fence, best: Option<StreamPosition>| {
            best.is_none_or(|best| fence.last_key() > (best.stream, best.last_offset))
        };
        let keys = self.keys(end);
        for run in self.version.runs.iter().rev() {
            for page in run.pages_of(&keys).rev() {
                let blocks = self
                    .blocks(run, page, &keys, &move |it| may_beat(it, best))
                    .await?;
                for (block, fence) in blocks.rev() {
                    if !may_beat(&fence, best) {
                        break;
                    }
                    let places = self.places(run, block, &fence).await?.into_iter();
                    best = places
                        .filter(|place| place.last_offset < end)
                        .chain(best)
                        .max_by_key(|place| place.last_offset);
                }
            }
        }
        Ok(best)
    }
}

fn rank(place: &StreamPosition) -> (i64, Reverse<Key>) {
    (
        place.timestamp_max,
        Reverse((place.stream, place.last_offset)),
    )
}

pub(crate) async fn find(shared: &Shared, from: Key, query: Find) -> Result<Found, ReadError> {
    let version = shared.version();
    let search = Search {
        shared,
        version: &version,
        from,
    };
    // Taken with the version, before a checkpoint can move these items into a newer run.
    let recent = {
        let recent = shared.recent.borrow();
        let items = recent.items_from(from);
        let at = match query {
            Find::Retained { .. } => {
                Some(items.partition_point(|item| !matches(query, &item.place)))
            }
            Find::Timestamp(_) => items.iter().position(|item| matches(query, &item.place)),
            Find::TimestampMax => (0..items.len()).max_by_key(|at| rank(&items[*at].place)),
        };
        let (passed, rest) = items.split_at(at.unwrap_or(items.len()));
        Found {
            before: passed.last().map(|item| item.place),
            at: rest.first().map(|item| item.place),
        }
    };
    let at = match query {
        Find::TimestampMax => search.latest(recent.at).await?,
        _ => search.first(query, recent.at).await?,
    };
    let end = at.map_or(u64::MAX, |at| at.last_offset);
    let before = search
        .last_before(end, recent.before.filter(|place| place.last_offset < end))
        .await?;
    Ok(Found { before, at })
}
