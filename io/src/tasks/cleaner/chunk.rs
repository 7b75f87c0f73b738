//! Reads entries for the cleaner, leaving most of the disk's time to the writer.

use std::time::Duration;

use super::ledger::Ledger;
use crate::api::Entry;
use crate::copy::copy;
use crate::dir::BACKGROUND_IO_BYTES;
use crate::error::{JobError, ReadError};
use crate::in_order::InOrder;
use crate::index::item::Item;
use crate::read::entries::{self, Extent};
use crate::shared::Shared;

const READS_IN_FLIGHT_MAX: usize = 8;

const LARGE_BYTES: u32 = 1 << 20;
const CHUNK_ITEMS_MAX: usize = 4 << 10;

/// After I/O that began at `started`, pauses if the writer is busy. The further the cleaner has
/// fallen behind, the shorter the pause.
pub(super) async fn share_disk(shared: &Shared, started: Duration) {
    let factor = match shared.cleaner_lag_bytes.get() {
        0 => 3,
        lag_bytes => u32::from(lag_bytes < shared.limits.segment_bytes),
    };
    if factor > 0 && shared.is_active() && !shared.space.borrow().is_full {
        let rest = (shared.host.now() - started) * factor;
        shared.host.sleep(rest.min(Duration::from_millis(5))).await;
    }
}

/// Items that are read together, so that those which lie close share a read.
#[derive(Default)]
pub(super) struct Chunk {
    items: Vec<Item>,
    bytes: usize,
}

impl Chunk {
    /// Returns whether it is time to read.
    pub fn push(&mut self, shared: &Shared, item: &Item) -> bool {
        self.items.push(*item);
        self.bytes += item.data_bytes as usize + 256;
        self.items.len() >= CHUNK_ITEMS_MAX
            || self.bytes >= (shared.options.memory_bytes / 32).min(8 << 20)
    }

    /// Takes the items with their entries, in key order. A damaged segment is noted in `ledger`.
    pub async fn read(
        &mut self,
        shared: &Shared,
        ledger: &mut Ledger,
    ) -> Result<Vec<(Item, Entry)>, JobError> {
        let mut items = std::mem::take(self).items;
        items.sort_unstable_by_key(|item| item.position);
        let mut found = Vec::with_capacity(items.len());
        while found.len() < items.len() {
            let started = shared.host.now();
            let mut at_fault = 0;
            match read_some(shared, &items, &mut found, &mut at_fault).await {
                Ok(()) => shared.pace().await?,
                Err(error) => {
                    if let (ReadError::Damaged(_), Some(account)) =
                        (&error, ledger.accounts.get_mut(&at_fault))
                    {
                        account.damaged_at = Some(started);
                    }
                    return Err(error.into());
                }
            }
            share_disk(shared, started).await;
        }
        found.sort_unstable_by_key(|(item, _)| item.key());
        Ok(found)
    }
}

/// Reads the next few of `items` into `found`. `segment` is left at the one
/// that an error is about.
async fn read_some(
    shared: &Shared,
    items: &[Item],
    found: &mut Vec<(Item, Entry)>,
    segment: &mut u64,
) -> Result<(), ReadError> {
    let first = &items[found.len()..][..1];
    if first[0].data_bytes > LARGE_BYTES {
        *segment = first[0].position.segment;
        // It is read and verified in pieces.
        let mut take = |item: &Item, entry| found.push((*item, entry));
        return entries::fetch(shared, &shared.version(), first, &mut take).await;
    }
    let mut reads = InOrder::new();
    let (mut next, mut bytes) = (found.len(), 0);
    while items
        .get(next)
        .is_some_and(|item| item.data_bytes <= LARGE_BYTES)
        && reads.len() < READS_IN_FLIGHT_MAX
        && bytes < BACKGROUND_IO_BYTES * 3 / 4
    {
        *segment = items[next].position.segment;
        let holder = shared
            .version()
            .segment(*segment)
            .cloned()
            .expect("only the cleaner drops segments");
        let extent = Extent::covering(items, next, holder);
        let handle = shared.dir.reader(extent.segment.name()).await?;
        (next, bytes) = (extent.items.end, bytes + extent.len() as usize);
        let read = handle.file.read(extent.bytes.start, extent.len() as usize);
        reads.push((extent, handle), read);
    }
    while let Some(((extent, handle), result)) = reads.next().await {
        *segment = extent.segment.id;
        let read = handle.finish_read(extent.bytes.start, extent.len() as usize, result);
        let buffer = read.await?;
        for item in &items[extent.items.clone()] {
            let stored = extent.entry(&shared.dir, &buffer, item)?;
            found.push((*item, stored.with_data(copy(stored.data).await)));
        }
    }
    Ok(())
}
