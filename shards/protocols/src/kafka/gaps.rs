//! What a Kafka consumer is sent for offsets that hold no record: those that compaction has emptied,
//! and those of delayed records.
//!
//! A consumer that gets a reply and does not move asks again at once, for ever. KafkaJS moves only
//! past records, and kafka-go misreads a batch that has none. So no such batch is ever sent, and a
//! reply that would have no record has a marker, which consumers pass over.

use bytes::Bytes;
use millrace_broker::api::{Inflater, Page, STORED_BYTES_MAX};
use millrace_model::Offset;
use millrace_model::batch::{self, Batch, GapRecord};
use millrace_runtime::pace_nth;
use millrace_state::Error;

/// KafkaJS asks in this version. kafka-go, which shows markers as records, asks in older ones.
const HIDES_MARKERS_VERSION_MIN: i16 = 11;

/// Leaves a page with no batches unless they have a record from `offset` on.
pub(super) async fn drop_passed_batches(
    inflater: &Inflater,
    page: &mut Page,
    offset: Offset,
) -> Result<(), Error> {
    page.batches.retain(|stored| stored.batch().count() > 0);
    // Any later batch lies wholly beyond the offset.
    if let [only] = &page.batches[..]
        && ends_before(inflater, &only.batch(), offset).await?
    {
        page.batches.clear();
    }
    Ok(())
}

async fn ends_before(
    inflater: &Inflater,
    batch: &Batch<'_>,
    Offset(offset): Offset,
) -> Result<bool, Error> {
    if batch.base_offset() + u64::from(batch.count()) > offset {
        return Ok(false);
    }
    let plain = inflater
        .inflate_batch(batch, STORED_BYTES_MAX)
        .await
        .map_err(Error::damaged)?;
    for (at, record) in batch.records_in(&plain).enumerate() {
        if record.map_err(Error::damaged)?.offset >= offset {
            return Ok(false);
        }
        pace_nth(at).await;
    }
    Ok(true)
}

/// The marker for a page that goes past `offset` with no batches, in a Fetch of this version.
pub(super) fn marker(
    page: &Page,
    offset: Offset,
    version: i16,
    leader_epoch: impl FnOnce() -> i32,
) -> Option<Bytes> {
    (page.batches.is_empty() && page.next_offset > offset).then(|| {
        let record = match version {
            HIDES_MARKERS_VERSION_MIN.. => GapRecord::Last,
            _ => GapRecord::Before,
        };
        let mut marker = batch::gap(offset.0..page.next_offset.0, record);
        // Batches of older epochs may follow, and librdkafka commits no position whose epoch fell.
        if page.next_offset == page.extent.end {
            batch::set_leader_epoch(&mut marker, leader_epoch());
        }
        marker.into()
    })
}
