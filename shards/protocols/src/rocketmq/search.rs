//! Searching a topic's messages for a key, an id or a tag.
//!
//! The key index, where a topic has one, knows only a message's first key. So a search also reads
//! its queues, backwards and abreast, until it has enough or has used up its effort.

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::Duration;

use millrace_broker::api::{
    Caller, Conversion, Converted, Fetch, FetchConverted, FetchFrom, FetchOptions, FindOffsets,
    FindRecords, Isolation, KeyQuery, OffsetQuery, Page, PartitionHandle, Read, TopicHandle, steps,
};
use millrace_model::Offset;
use millrace_model::batch::{Batch, Record};
use millrace_model::find::{FindCursor, FindPosition};
use millrace_state::Error;
use millrace_wire::rocketmq::property;

use super::message::Message;

/// Clients wait for 18 seconds.
const TIME_MAX: Duration = Duration::from_secs(10);
const READ_BYTES_MAX: usize = 1 << 30;
/// Once the index has found the key, only recent messages are read for it.
const READ_BYTES_AFTER_INDEX: usize = 64 << 20;
const PAGE_BYTES: usize = 1 << 20;
/// The records that one queue is read back by in a turn. It doubles with each turn.
const WINDOW_FIRST: u64 = 256;
const WINDOW_MAX: u64 = 16 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Field {
    /// Any of a message's keys.
    Key,
    UniqueKey,
    Tag,
}

pub struct Query<'a> {
    pub field: Field,
    pub value: &'a str,
    /// The first and last store time.
    pub from_ms: i64,
    pub to_ms: i64,
    pub hits_max: usize,
}

impl Query<'_> {
    fn matches(&self, record: &Record<'_>) -> bool {
        if !(self.from_ms..=self.to_ms).contains(&record.timestamp) {
            return false;
        }
        let properties = Message::from_record(record).properties;
        match self.field {
            Field::Key => (properties.get(property::KEYS))
                .is_some_and(|keys| keys.split(' ').any(|key| key == self.value)),
            Field::UniqueKey => properties.get(property::UNIQUE_KEY) == Some(self.value),
            Field::Tag => properties.get(property::TAG) == Some(self.value),
        }
    }
}

/// Where a match is. A newer one sorts later.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Hit {
    stored_ms: i64,
    pub queue: u32,
    pub offset: Offset,
    pub record_bytes: usize,
}

pub struct Found {
    /// The newest first.
    pub hits: Vec<Hit>,
    /// Whether it ran out of effort, and so left old messages unread.
    pub is_cut_short: bool,
}

/// The newest matches so far.
struct Hits {
    kept: BTreeSet<Hit>,
    count_max: usize,
}

impl Hits {
    fn new(count_max: usize) -> Self {
        let kept = BTreeSet::new();
        Self { kept, count_max }
    }

    fn add(&mut self, hit: Hit) {
        self.kept.insert(hit);
        if self.kept.len() > self.count_max {
            self.kept.pop_first();
        }
    }

    fn note(&mut self, query: &Query<'_>, queue: u32, record: &Record<'_>) {
        if query.matches(record) {
            self.add(Hit {
                stored_ms: record.timestamp,
                queue,
                offset: Offset(record.offset),
                record_bytes: record.encoded_bytes(),
            });
        }
    }
}

/// A part of a queue that has yet to be read.
struct Stretch {
    queue: u32,
    offsets: Range<u64>,
    hits: usize,
}

struct Search<'a> {
    caller: &'a Caller,
    topic: &'a TopicHandle<Read>,
    query: &'a Query<'a>,
    hits: Hits,
    deadline: Duration,
    bytes_left: usize,
}

/// Only committed messages are found, and no timer or half message that is still held.
pub async fn search(
    caller: &Caller,
    topic: &TopicHandle<Read>,
    queues: &[u32],
    query: &Query<'_>,
) -> Result<Found, Error> {
    let mut search = Search {
        caller,
        topic,
        query,
        hits: Hits::new(query.hits_max),
        deadline: caller.host().now() + TIME_MAX,
        bytes_left: READ_BYTES_MAX,
    };
    let (mut likely, mut later) = (Vec::new(), Vec::new());
    for &queue in queues {
        if search.is_spent() {
            break;
        }
        let [start, middle, end] = search.bounds(queue).await?;
        if query.field == Field::Key && topic.settings.index_keys {
            search.look_up(queue, start).await?;
            // The next read may wait for a quota.
            drop(caller.take_memory());
        }
        let stretch = |offsets| Stretch {
            queue,
            offsets,
            hits: 0,
        };
        likely.push(stretch(start..middle));
        // A timer keeps the time at which it was sent, so it can lie behind later messages.
        later.push(stretch(middle..end));
    }
    if !search.hits.kept.is_empty() {
        search.bytes_left = READ_BYTES_AFTER_INDEX;
    }
    search.read_back(likely).await?;
    search.read_back(later).await?;
    Ok(Found {
        is_cut_short: search.is_spent(),
        hits: search.hits.kept.into_iter().rev().collect(),
    })
}

impl Search<'_> {
    fn is_spent(&self) -> bool {
        self.bytes_left == 0 || self.caller.host().now() >= self.deadline
    }

    /// The first offset that is late enough, the first that is too late, and the end.
    async fn bounds(&self, queue: u32) -> Result<[u64; 3], Error> {
        let partition = PartitionHandle::new(&self.topic.to_describe(), queue.into())?;
        let queries = [
            OffsetQuery::AtTime(self.query.from_ms),
            OffsetQuery::AtTime(self.query.to_ms.saturating_add(1)),
            OffsetQuery::Latest,
        ];
        let find = FindOffsets {
            queries: queries.map(|query| (partition, query)).into(),
            isolation: Isolation::Committed,
        };
        let mut offsets = [None; 3];
        for (offset, found) in offsets.iter_mut().zip(self.caller.send(find).await?) {
            *offset = found?.map(|it| it.offset.0);
        }
        let end = offsets[2].unwrap_or(0);
        let [start, middle, _] = offsets.map(|it| it.unwrap_or(end).min(end));
        Ok([start, middle.max(start), end])
    }

    async fn look_up(&mut self, queue: u32, start: u64) -> Result<(), Error> {
        let mut next = Some(FindCursor {
            partition: queue,
            position: FindPosition::Log(start),
        });
        while let Some(cursor) = next.filter(|_| !self.is_spent()) {
            let find = FindRecords {
                topic: self.topic.clone(),
                query: KeyQuery {
                    key: self.query.value.into(),
                    from_ms: self.query.from_ms,
                    to_ms: self.query.to_ms,
                },
                cursor,
                last_partition: queue,
                matches_max: FindRecords::MATCHES_MAX,
            };
            let (result, mut steps) = (self.caller.send(find).await?, steps());
            for found in &result.found.records {
                let batch = Batch::parse(&found.batch).map_err(Error::damaged)?;
                for record in batch.records_in(batch.body()) {
                    (self.hits).note(self.query, queue, &record.map_err(Error::damaged)?);
                }
                steps.count(found.batch.len()).await;
            }
            next = result.found.cursor;
        }
        Ok(())
    }

    async fn read_back(&mut self, mut stretches: Vec<Stretch>) -> Result<(), Error> {
        let mut window = WINDOW_FIRST;
        loop {
            stretches.retain(|it| !it.offsets.is_empty() && it.hits < self.query.hits_max);
            // Only a send that was tried again has the same id, and it lies near.
            let has_id = self.query.field == Field::UniqueKey && !self.hits.kept.is_empty();
            if stretches.is_empty() || has_id {
                return Ok(());
            }
            for stretch in &mut stretches {
                let Range { start, end } = stretch.offsets;
                stretch.offsets.end = end.saturating_sub(window).max(start);
                let mut unread = stretch.offsets.end..end;
                while !unread.is_empty() {
                    if self.is_spent() {
                        return Ok(());
                    }
                    stretch.hits += self.read_page(stretch.queue, &mut unread).await?;
                }
            }
            window = WINDOW_MAX.min(2 * window);
        }
    }

    /// Moves the start of `unread` on, and counts the matches. The read quotas are charged later, for
    /// the messages that are sent.
    async fn read_page(&mut self, queue: u32, unread: &mut Range<u64>) -> Result<usize, Error> {
        let options = FetchOptions::committed(PAGE_BYTES);
        let from = FetchFrom {
            partition: queue.into(),
            offset: Offset(unread.start),
            bytes_max: PAGE_BYTES,
            records_max: Some((unread.end - unread.start) as u32),
        };
        let mut fetch = Fetch::new(self.caller, options);
        fetch.add(self.topic, from)?;
        let (query, wanted) = (self.query, unread.clone());
        let convert = async |page: Page, conversion: &Conversion<'_>| {
            let (mut hits, mut steps) = (Hits::new(query.hits_max), steps());
            let (mut reached, mut read_bytes) = (page.next_offset.0, 0);
            for stored in page.batches.iter().filter(|it| !it.batch().is_control()) {
                let batch = stored.batch();
                let Some(plain) = conversion.inflate(&batch, 0).await? else {
                    return Ok(Converted::Needs(conversion.bytes_max));
                };
                for record in batch.records_in(&plain) {
                    let record = record.map_err(Error::damaged)?;
                    if wanted.contains(&record.offset) {
                        hits.note(query, queue, &record);
                    }
                    steps.count(1024 + record.encoded_bytes()).await;
                }
                read_bytes += plain.len();
                if stored.next_offset.0 >= wanted.end || read_bytes >= 4 * PAGE_BYTES {
                    reached = stored.next_offset.0;
                    break;
                }
            }
            let value = (hits, reached, read_bytes);
            Ok(Converted::Done { value, bytes: 0 })
        };
        let fetch = &fetch;
        let (hits, reached, read_bytes) =
            match self.caller.send(FetchConverted { fetch, convert }).await {
                Ok((value, _)) => value,
                // Retention has just taken some of it.
                Err(Error::OffsetOutOfRange { .. }) => (Hits::new(0), unread.end, 0),
                Err(error) => return Err(error),
            };
        unread.start = if reached > unread.start {
            reached
        } else {
            unread.end
        };
        self.bytes_left = self.bytes_left.saturating_sub(read_bytes);
        hits.kept.iter().for_each(|hit| self.hits.add(*hit));
        Ok(hits.kept.len())
    }
}
