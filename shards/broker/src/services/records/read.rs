//! Reading a lane's replicated records, within an allowance of bytes.

use std::rc::Rc;

use bytes::Bytes;
use millrace_io::StreamRead;
use millrace_model::Offset;
use millrace_replication::Responder;
use millrace_replication::cluster::Op;
use millrace_runtime::{pace, pace_nth, run_or_spawn};
use millrace_state::Error;
use millrace_state::partitions::Extent;
use millrace_state::settings::Durability;
use millrace_state::transactions::Visibility;
use serde::{Deserialize, Serialize};

use super::page::{Allowance, Estimate, Page, Pages, Stored, Want};
use super::reader::Reader;
use crate::lane::Isolation;
use crate::routing::LaneCall;

/// The most batches of one partition in one reply.
const PAGE_BATCHES_MAX: usize = 4096;
/// A reply that has some records ends once this much more was read and did not fit.
const UNUSED_BYTES_MAX: usize = 8 << 20;

/// One read of pages, while it runs.
struct Reading<'a> {
    reader: &'a Reader,
    wants: &'a [Want],
    isolation: Isolation,
    allowance: Allowance,
    /// For the first wants.
    pages: Vec<Result<Page, Error>>,
    /// What was read and did not fit.
    unused_bytes: usize,
}

/// What must be known from before a partition's entries were read, to make a page of them.
#[derive(Clone, Copy)]
struct Before {
    /// Where the records that the reader may see ended.
    end: Offset,
    compaction_rewrites: u64,
}

impl Reader {
    /// Reads `wants` in order. Readers at the tail are answered within this call.
    pub fn read(
        self: &Rc<Self>,
        wants: Vec<Want>,
        allowance: Allowance,
        past_end_fails: bool,
        isolation: Isolation,
        responder: Responder<Pages>,
    ) {
        let reader = self.clone();
        run_or_spawn(&*self.lane.host, async move {
            let mut reading = Reading {
                reader: &reader,
                wants: &wants,
                isolation,
                allowance,
                pages: Vec::with_capacity(wants.len()),
                unused_bytes: 0,
            };
            while let Some(want) = wants.get(reading.pages.len()) {
                pace_nth(reading.pages.len()).await;
                reading.read_from(want).await;
            }
            let Reading {
                pages, allowance, ..
            } = reading;
            let is_past_end = |(want, page): (&Want, &Result<Page, Error>)| {
                page.as_ref()
                    .is_ok_and(|page| want.offset > page.extent.end)
            };
            // A reader rewinds on that error, so a deposed leader must never give it.
            let durability = match past_end_fails && wants.iter().zip(&pages).any(is_past_end) {
                true => Durability::Replicated,
                false => Durability::Accepted,
            };
            reader
                .lane
                .reply_when(durability, responder, Ok((pages, allowance)));
        });
    }

    fn extent_at(&self, want: &Want) -> Result<Extent, Error> {
        let extent = self.lane.state().partitions().get(want.place.id)?.extent;
        if want.offset < extent.start {
            return Err(extent.out_of_range(want.offset));
        }
        Ok(extent)
    }

    /// Whether a read may have to search on for the markers of transactions that are forgotten.
    fn may_search_for_markers(&self, want: &Want) -> bool {
        let horizon = self
            .lane
            .state()
            .participants()
            .aborts()
            .horizon(want.place.id);
        want.offset < horizon.offset
    }
}

impl Reading<'_> {
    /// Adds the page of the next want. If that takes the disk, it adds those of later wants too.
    async fn read_from(&mut self, want: &Want) {
        let extent = match self.reader.extent_at(want) {
            Ok(extent) if self.has_records(want, &extent) && !self.allowance.is_spent() => extent,
            other => {
                return self
                    .pages
                    .push(other.map(|extent| empty_page(want, extent)));
            }
        };
        let Estimate {
            bytes_max, likely, ..
        } = want.estimate(&extent, self.allowance.wanted);
        if self.allowance.first_max.is_some_and(|bytes| likely > bytes) {
            // Its records are so large that one would be read only to be dropped.
            self.allowance.needed = Some(likely + likely / 64);
            return self.pages.push(Ok(empty_page(want, extent)));
        }
        let log = self.reader.lane.log();
        match log.read_tail(want.place.id.0, want.offset.0, bytes_max) {
            Some(entries) => self.add_page(want, self.before(&extent), Ok(entries)).await,
            // Boxed, or every read would carry room for it.
            None => Box::pin(self.read_together()).await,
        }
        // A tiny rest is worth no further read.
        let Allowance {
            wanted,
            first_max,
            taken,
            ..
        } = self.allowance;
        if (first_max.is_none() && wanted < taken / 8) || self.unused_bytes > UNUSED_BYTES_MAX {
            self.allowance.wanted = 0;
        }
        if self.pages.len() < self.wants.len() {
            pace().await;
        }
    }

    /// Reads the next wants in one pass over the log.
    async fn read_together(&mut self) {
        let (reader, left) = (self.reader, self.allowance.wanted);
        let wants = &self.wants[self.pages.len()..];
        let (mut extents, mut sizes, mut least_bytes) = (Vec::new(), Vec::new(), 0_usize);
        let compaction_rewrites = reader.lane.log().compaction_rewrites();
        for (at, want) in wants.iter().enumerate() {
            let extent = reader.extent_at(want);
            let readable = extent
                .as_ref()
                .ok()
                .filter(|extent| self.has_records(want, extent));
            let size = readable.map(|extent| want.estimate(extent, left));
            least_bytes = least_bytes.saturating_add(size.map_or(0, |size| size.record_bytes));
            // A search for markers costs too much to make for a small share.
            let is_alone = size.is_some() && reader.may_search_for_markers(want);
            if at > 0 && (least_bytes > left || is_alone) {
                break;
            }
            extents.push(extent);
            sizes.extend(size.map(|size| (want, size)));
            if is_alone {
                break;
            }
            pace_nth(at).await;
        }
        let likely = sizes
            .iter()
            .fold(0, |sum, (_, size)| size.likely.saturating_add(sum));
        let turn = reader.turn_for(likely.min(left.max(least_bytes))).await;
        let results = reader
            .lane
            .log()
            .read_many(&shares(&sizes, left), left)
            .await;
        drop(turn);
        let mut results = results.into_iter();
        for (want, extent) in wants.iter().zip(extents) {
            match extent {
                Ok(extent) if self.has_records(want, &extent) => {
                    let Some(entries) = results.next() else {
                        return;
                    };
                    let before = Before {
                        end: self.isolation.end(&extent),
                        compaction_rewrites,
                    };
                    self.add_page(want, before, entries.map_err(Error::damaged))
                        .await;
                    pace().await;
                }
                other => self
                    .pages
                    .push(other.map(|extent| empty_page(want, extent))),
            }
        }
    }

    fn has_records(&self, want: &Want, extent: &Extent) -> bool {
        want.offset < self.isolation.end(extent)
    }

    fn before(&self, extent: &Extent) -> Before {
        Before {
            end: self.isolation.end(extent),
            compaction_rewrites: self.reader.lane.log().compaction_rewrites(),
        }
    }

    async fn add_page(&mut self, want: &Want, before: Before, entries: Result<Vec<Bytes>, Error>) {
        let page = match entries.and_then(|entries| self.page_of(want, before, entries)) {
            Ok(page) if has_forgotten(&page) => Box::pin(self.resolve(want, before, page)).await,
            other => other,
        };
        let page = page.map(|page| self.fit(page, want));
        self.pages.push(page);
    }

    /// The batches among `entries` that come before the reader's end.
    fn page_of(&self, want: &Want, before: Before, mut entries: Vec<Bytes>) -> Result<Page, Error> {
        entries.truncate(PAGE_BATCHES_MAX);
        let mut page = Page {
            // Retention may have passed the offset during the read, which must not look like a gap.
            extent: self.reader.extent_at(want)?,
            next_offset: if entries.is_empty() {
                before.end
            } else {
                want.offset
            },
            batches: Vec::with_capacity(entries.len()),
        };
        let (end, state) = (self.isolation.end(&page.extent), self.reader.lane.state());
        for data in entries {
            let stored = Stored::new(data, Some(&state))?;
            page.next_offset = stored.next_offset.min(end);
            if stored.next_offset > end {
                break;
            }
            page.batches.push(stored);
        }
        Ok(page)
    }

    /// Finds out what became of the page's forgotten transactions, reading it again if need be.
    async fn resolve(
        &self,
        want: &Want,
        mut before: Before,
        mut page: Page,
    ) -> Result<Page, Error> {
        let (reader, id) = (self.reader, want.place.id);
        while has_forgotten(&page) {
            reader.resolve_visibility(id, &mut page.batches).await?;
            // Or a marker that retention took meanwhile would pass for a commit's.
            let extent = reader.extent_at(want)?;
            // So would one that compaction took.
            if reader.may_have_lost_markers(id, want.offset, before.compaction_rewrites) {
                before = self.before(&extent);
                let size = want.estimate(&extent, self.allowance.wanted);
                let entries = reader.load(id, want.offset, size.bytes_max).await?;
                page = self.page_of(want, before, entries)?;
            }
        }
        Ok(page)
    }

    /// Cuts a page down to what the reader may see, and has room for.
    fn fit(&mut self, mut page: Page, want: &Want) -> Page {
        if self.isolation == Isolation::Committed {
            page.batches
                .retain(|stored| stored.visibility == Visibility::Visible);
        }
        let (mut partition_left, mut next_offset) = (want.bytes_max, want.offset);
        for (at, stored) in page.batches.iter().enumerate() {
            let bytes = stored.served_bytes();
            if !self.allowance.take(bytes, partition_left) {
                self.unused_bytes += page
                    .batches
                    .drain(at..)
                    .map(|it| it.batch.len())
                    .sum::<usize>();
                return Page {
                    next_offset,
                    ..page
                };
            }
            partition_left = partition_left.saturating_sub(bytes);
            self.reader.lane.counters.read_bytes.add(bytes as u64);
            next_offset = stored.next_offset;
        }
        page
    }
}

fn empty_page(want: &Want, extent: Extent) -> Page {
    Page {
        extent,
        batches: Vec::new(),
        next_offset: want.offset,
    }
}

fn has_forgotten(page: &Page) -> bool {
    page.batches
        .iter()
        .any(|stored| stored.visibility == Visibility::Forgotten)
}

/// Divides `bytes` among partitions, with half as much again for the log to choose from. Going by
/// their backlogs keeps busy partitions abreast of quiet ones. Going by what each can take fills the reply.
fn shares(sizes: &[(&Want, Estimate)], bytes: usize) -> Vec<StreamRead> {
    let total = |of: fn(&Estimate) -> usize| {
        sizes
            .iter()
            .map(|(_, size)| of(size) as f64)
            .sum::<f64>()
            .max(1.0)
    };
    let (backlog, likely) = (total(|size| size.backlog_bytes), total(|size| size.likely));
    let read = |(want, size): &(&Want, Estimate)| {
        let part = f64::max(
            size.backlog_bytes as f64 / backlog,
            size.likely as f64 / likely,
        );
        StreamRead {
            stream: want.place.id.0,
            from_offset: want.offset.0,
            bytes_max: size.bytes_max,
            share_bytes: (1.5 * part * bytes as f64) as usize,
        }
    };
    sizes.iter().map(read).collect()
}

/// Reads pages within an allowance.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct ReadPages {
    pub wants: Vec<Want>,
    pub allowance: Allowance,
    pub past_end_fails: bool,
    pub isolation: Isolation,
}

impl LaneCall for ReadPages {
    const OP: Op = Op(40);
    type Feature = Reader;
    type Reply = Pages;

    fn serve(self, reader: &Rc<Reader>, responder: Responder<Pages>) {
        reader.read(
            self.wants,
            self.allowance,
            self.past_end_fails,
            self.isolation,
            responder,
        );
    }
}
