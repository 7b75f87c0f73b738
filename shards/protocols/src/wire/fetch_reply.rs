//! The parts of a reply to FETCH_RECORDS, with or without a session.

use millrace_broker::api::{Bounds, Page};
use millrace_model::Offset;
use millrace_runtime::{pace, pace_nth};
use millrace_state::Error;
use millrace_wire::splice::Splices;
use millrace_wire::v2::extension::{FetchReplyWriter, LogRange};
use millrace_wire::v2::frame;

use super::call::Call;

/// A partition's fields in a reply, beside its topic's name.
pub(super) const FIELDS_BYTES: usize = 40;
/// The same with an error, and that error until it is written.
pub(super) const ERROR_BYTES: usize = 512;

/// A frame up to its partitions, with room for `bytes` of them.
pub(super) fn begin(session_id: Option<u32>, bytes: usize) -> Vec<u8> {
    let mut out = Vec::with_capacity(frame::HEADER_BYTES + 8 + bytes);
    frame::begin(&mut out);
    out.extend(session_id.iter().flat_map(|id| id.to_be_bytes()));
    out
}

/// About what a page adds to a reply's buffer, beside its partition's fields.
pub(super) fn page_bytes(page: &Result<Page, Error>) -> usize {
    match page {
        Ok(page) => page
            .batches
            .iter()
            .map(|it| Splices::copied_bytes(&it.batch))
            .sum(),
        Err(_) => ERROR_BYTES / 2,
    }
}

pub(super) fn range(bounds: &Bounds, next_offset: Offset) -> LogRange {
    LogRange {
        earliest_offset: bounds.start.0,
        end_offset: bounds.stable_end.0,
        next_offset: next_offset.0,
    }
}

pub(super) async fn put_page(
    call: &Call,
    writer: &mut FetchReplyWriter<'_>,
    splices: &mut Splices,
    (topic, partition): (&str, u32),
    page: Result<Page, Error>,
) {
    let page = match page {
        Ok(page) => page,
        Err(error) => return writer.error(topic, partition, &call.typed(error)),
    };
    writer.data(
        topic,
        partition,
        range(&Bounds::of(&page.extent), page.next_offset),
        |_| {},
    );
    for (at, stored) in page.batches.into_iter().enumerate() {
        writer.add_batch(&stored.batch, splices);
        match Splices::copied_bytes(&stored.batch) {
            ..1024 => pace_nth(at).await,
            _ => pace().await,
        }
    }
}
