//! Reads one stream's entries in the order of their offsets, at the cleaner's pace.

use std::ops::Range;

use super::chunk::Chunk;
use super::ledger::Ledger;
use crate::api::Entry;
use crate::error::JobError;
use crate::index::item::Item;
use crate::read::entries;
use crate::shared::Shared;

const ITEMS_PER_STEP: usize = 1024;

/// The entries of a stream that end within a range of offsets.
pub(super) struct Walk<'a> {
    shared: &'a Shared,
    stream: u64,
    offsets: Range<u64>,
}

impl<'a> Walk<'a> {
    pub fn new(shared: &'a Shared, stream: u64, offsets: Range<u64>) -> Self {
        Self {
            shared,
            stream,
            offsets,
        }
    }

    /// The next few, from the index alone.
    pub async fn items(&mut self) -> Result<Option<Vec<Item>>, JobError> {
        if self.offsets.is_empty() {
            return Ok(None);
        }
        let from = (self.stream, self.offsets.start);
        let mut items = entries::items(self.shared, from, ITEMS_PER_STEP).await?;
        items.retain(|item| item.place.last_offset < self.offsets.end);
        self.shared.pace().await?;
        let Some(last) = items.last() else {
            return Ok(None);
        };
        self.offsets.start = last.place.last_offset + 1;
        Ok(Some(items))
    }

    /// The next few, with their data.
    pub async fn entries(
        &mut self,
        ledger: &mut Ledger,
    ) -> Result<Option<Vec<(Item, Entry)>>, JobError> {
        let mut chunk = Chunk::default();
        let mut is_empty = true;
        while let Some(items) = self.items().await? {
            is_empty = false;
            if let Some(last) = items.iter().find(|item| chunk.push(self.shared, item)) {
                self.offsets.start = last.place.last_offset + 1;
                break;
            }
        }
        if is_empty {
            return Ok(None);
        }
        chunk.read(self.shared, ledger).await.map(Some)
    }
}
