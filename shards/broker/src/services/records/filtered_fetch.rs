//! Filtered reads: a fetch whose batches keep only the records that a filter passes.

use futures_lite::future::yield_now;
use millrace_model::Offset;
use millrace_model::batch::{Batch, BatchError, HEADER_BYTES, Record, Retained};
use millrace_model::compression::Codec;
use millrace_model::steps::Steps;
use millrace_replication::STORED_BYTES_MAX;
use millrace_replication::inflate::steps;
use millrace_runtime::{pace, pace_nth};
use millrace_state::Error;
use millrace_state::filter::Filter;

use super::fetch::Fetcher;
use super::gather::{FetchPlan, Fetched};
use super::page::Page;
use super::positions::Positions;

/// One request reads about this much in vain, and then reports how far it got.
const SCAN_BYTES_MAX: usize = 64 << 20;
/// A reply takes no further batch once it has this much.
const KEPT_BYTES_MAX: usize = 4 << 20;

impl Fetcher {
    /// As [`Fetcher::fetch`], but it reads on past the records that `filter` refuses. A page's next
    /// offset passes those, even if it has no batches.
    pub async fn fetch_matching<F: Future<Output = ()>>(
        &self,
        fetch: &FetchPlan,
        positions: &Positions,
        filter: &Filter,
        interrupted: impl Fn() -> F,
    ) -> Fetched {
        let (mut scanned_bytes, mut moved) = (0, None);
        loop {
            let (positions, mut next) = (moved.as_ref().unwrap_or(positions), Positions::default());
            let mut fetched = self.fetch(fetch, positions, &interrupted).await;
            let mut room = fetch.bytes_max.clamp(1, KEPT_BYTES_MAX);
            let (mut has_moved, mut has_news) = (false, false);
            for (at, (position, result)) in positions.iter().zip(&mut fetched.pages).enumerate() {
                let want = position.want;
                pace_nth(at).await;
                if let Ok(page) = result {
                    match self
                        .keep_matches(page, want.offset, filter, &mut room)
                        .await
                    {
                        Ok(bytes) => scanned_bytes += bytes,
                        Err(error) => *result = Err(error),
                    }
                }
                has_news |= !result.as_ref().is_ok_and(|page| page.batches.is_empty());
                if let Ok(page) = result {
                    has_moved |= page.next_offset != want.offset;
                    next.push(position.topic, position.at(page.next_offset))
                        .expect("its topic has this partition");
                }
            }
            if has_news || !has_moved || scanned_bytes >= SCAN_BYTES_MAX {
                return fetched;
            }
            drop(fetched);
            moved = Some(next);
            yield_now().await;
        }
    }

    /// Cuts `page` down to its matches from offset `from` on, and returns the bytes that it read.
    /// What is kept of a compressed batch is expanded, so the page ends once `room` is used up.
    async fn keep_matches(
        &self,
        page: &mut Page,
        from: Offset,
        filter: &Filter,
        room: &mut usize,
    ) -> Result<usize, Error> {
        let (mut scanned_bytes, mut reached) = (0, from);
        for mut stored in std::mem::take(&mut page.batches) {
            if *room == 0 || scanned_bytes >= SCAN_BYTES_MAX {
                page.next_offset = reached;
                break;
            }
            let batch = stored.batch();
            reached = Offset(batch.next_offset());
            let filtered = self.matches_in(&batch, from, filter).await;
            let (kept, bytes) = filtered.map_err(Error::damaged)?;
            scanned_bytes += bytes;
            pace().await;
            match kept {
                Retained::Nothing => continue,
                Retained::Some(batch) => stored.batch = batch.into(),
                Retained::All => {}
            }
            *room = room.saturating_sub(stored.batch.len());
            page.batches.push(stored);
        }
        Ok(scanned_bytes)
    }

    /// What `filter` leaves of a batch, and the batch's size when expanded.
    async fn matches_in(
        &self,
        batch: &Batch<'_>,
        from: Offset,
        filter: &Filter,
    ) -> Result<(Retained, usize), BatchError> {
        if batch.is_control() {
            return Ok((Retained::All, batch.bytes().len()));
        }
        let plain = self.inflater.inflate_batch(batch, STORED_BYTES_MAX).await?;
        let keep = async |record: &Record<'_>, steps: &mut Steps| {
            record.offset >= from.0 && filter.matches_in_steps(record.headers.clone(), steps).await
        };
        let kept = batch
            .retain_in(&plain, Codec::None, keep, &mut steps())
            .await?;
        Ok((kept, HEADER_BYTES + plain.len()))
    }
}
