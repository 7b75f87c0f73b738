//! Reading a lane's replicated records, within an allowance of bytes.

use std::rc::Rc;

use millrace_replication::Responder;
use millrace_replication::cluster::Op;
use millrace_runtime::{join_all, pace, run_or_spawn};
use millrace_state::Error;
use millrace_state::partitions::Extent;
use millrace_state::settings::Durability;
use millrace_state::transactions::Visibility;
use serde::{Deserialize, Serialize};

use super::page::{Allowance, Estimate, Page, Pages, Stored, Want};
use super::reader::Reader;
use crate::lane::Isolation;
use crate::routing::LaneCall;

/// Partitions of one request that are read from disk at once.
const WAVE_MAX: usize = 16;
/// The most batches of one partition in one reply.
const PAGE_BATCHES_MAX: usize = 4096;
/// A reply that has some records ends once this much more was read and did not fit.
const UNUSED_BYTES_MAX: usize = 8 << 20;

impl Reader {
    /// Reads `wants` in order. Readers at the tail are answered within this call.
    pub fn read(
        self: &Rc<Self>,
        wants: Vec<Want>,
        mut allowance: Allowance,
        past_end_fails: bool,
        isolation: Isolation,
        responder: Responder<Pages>,
    ) {
        let reader = self.clone();
        run_or_spawn(&*self.lane.host, async move {
            let (mut pages, mut unused_bytes) = (Vec::with_capacity(wants.len()), 0);
            while pages.len() < wants.len() {
                unused_bytes += reader
                    .read_wave(&wants, &mut pages, &mut allowance, isolation)
                    .await;
                if unused_bytes > UNUSED_BYTES_MAX {
                    allowance.wanted = 0;
                }
            }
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

    /// Reads as many of the next wants at once as are likely to fit. Returns the bytes that did not.
    async fn read_wave(
        &self,
        wants: &[Want],
        pages: &mut Vec<Result<Page, Error>>,
        allowance: &mut Allowance,
        isolation: Isolation,
    ) -> usize {
        let mut wave = Vec::new();
        let mut planned = 0;
        for want in &wants[pages.len()..] {
            let extent = self.extent_at(want);
            if let Ok(extent) = extent
                && want.offset < isolation.end(&extent)
                && !allowance.is_spent()
            {
                let left = allowance.wanted.saturating_sub(planned);
                let Estimate { bytes_max, likely } = want.estimate(&extent, left);
                if !wave.is_empty() && (wave.len() == WAVE_MAX || likely >= left) {
                    break;
                }
                if allowance.first_max.is_some_and(|bytes| likely > bytes) {
                    // Its records are so large that one would be read only to be dropped.
                    allowance.needed = Some(likely + likely / 64);
                } else {
                    planned += likely;
                    wave.push((pages.len(), bytes_max, likely));
                }
            }
            pages.push(extent.map(|extent| Page {
                extent,
                batches: Vec::new(),
                next_offset: want.offset,
            }));
        }
        let loads = wave.iter().map(|&(at, bytes_max, likely)| {
            self.load_page(&wants[at], Estimate { bytes_max, likely }, isolation)
        });
        let mut unused_bytes = 0;
        for (&(at, ..), loaded) in wave.iter().zip(join_all(loads).await) {
            pages[at] = loaded.map(|page| self.fit(page, &wants[at], allowance, &mut unused_bytes));
        }
        // Anything but a tiny rest is worth no further trip to the disk.
        if allowance.first_max.is_none() && allowance.wanted < allowance.taken / 8 {
            allowance.wanted = 0;
        }
        unused_bytes
    }

    fn extent_at(&self, want: &Want) -> Result<Extent, Error> {
        let extent = self.lane.state().partitions().get(want.place.id)?.extent;
        if want.offset < extent.start {
            return Err(extent.out_of_range(want.offset));
        }
        Ok(extent)
    }

    /// The batches that a reader may see among the next `size.bytes_max`.
    async fn load_page(
        &self,
        want: &Want,
        size: Estimate,
        isolation: Isolation,
    ) -> Result<Page, Error> {
        pace().await;
        let rewrites = self.lane.log().compaction_rewrites();
        let end = isolation.end(&self.extent_at(want)?);
        let mut entries = self.load_about(want.place.id, want.offset, size).await?;
        entries.truncate(PAGE_BATCHES_MAX);
        let mut page = Page {
            // Retention may have passed the offset during the read, which must not look like a gap.
            extent: self.extent_at(want)?,
            next_offset: if entries.is_empty() { end } else { want.offset },
            batches: Vec::with_capacity(entries.len()),
        };
        let end = isolation.end(&page.extent);
        for data in entries {
            let stored = Stored::new(data, Some(&self.lane.state()))?;
            page.next_offset = stored.next_offset.min(end);
            if stored.next_offset > end {
                break;
            }
            page.batches.push(stored);
        }
        if (page.batches.iter()).any(|stored| stored.visibility == Visibility::Forgotten) {
            self.resolve_visibility(want.place.id, &mut page.batches)
                .await?;
            // Or a marker that retention took meanwhile would pass for a commit's.
            self.extent_at(want)?;
            // So would one that compaction took.
            if self.may_have_lost_markers(want.place.id, want.offset, rewrites) {
                return Box::pin(self.load_page(want, size, isolation)).await;
            }
        }
        if isolation == Isolation::Committed {
            page.batches
                .retain(|stored| stored.visibility == Visibility::Visible);
        }
        Ok(page)
    }

    /// Cuts a page down to what the reader has room for.
    fn fit(
        &self,
        mut page: Page,
        want: &Want,
        allowance: &mut Allowance,
        unused_bytes: &mut usize,
    ) -> Page {
        let (mut partition_left, mut next_offset) = (want.bytes_max, want.offset);
        for (at, stored) in page.batches.iter().enumerate() {
            let bytes = stored.served_bytes();
            if !allowance.take(bytes, partition_left) {
                *unused_bytes += page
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
            self.lane.counters.read_bytes.add(bytes as u64);
            next_offset = stored.next_offset;
        }
        page
    }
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
