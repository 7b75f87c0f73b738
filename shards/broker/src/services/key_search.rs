//! The state of a search of one partition for a key. `halves`, `timers` and `search` each move it on
//! through their own records, in that order.

use std::sync::Arc;

use bytes::Bytes;
use millrace_model::Offset;
use millrace_model::batch::{self, BatchBuilder, Record};
use millrace_model::find::{FindCursor, FindMatch, HeldMatch};
use millrace_replication::inflate::steps;
use millrace_state::PartitionId;
use serde::{Deserialize, Serialize};

/// What reading a timer's or half message's entry costs however small it is, since they lie scattered.
pub const ENTRY_EFFORT_BYTES: usize = 1024;

/// Which records to find.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct KeyQuery {
    pub key: Vec<u8>,
    /// The first and last timestamp.
    pub from_ms: i64,
    pub to_ms: i64,
}

impl KeyQuery {
    pub fn covers(&self, timestamp_ms: i64) -> bool {
        (self.from_ms..=self.to_ms).contains(&timestamp_ms)
    }

    pub fn matches(&self, record: &Record<'_>) -> bool {
        record.key == Some(&self.key) && self.covers(record.timestamp)
    }
}

/// What is left of one request's limits.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct SearchBudget {
    pub matches: usize,
    /// Of matches.
    pub bytes: usize,
    /// Of reading, whether or not it finds anything.
    pub effort_bytes: usize,
}

impl SearchBudget {
    /// Whether it takes no further match.
    pub fn is_full(&self) -> bool {
        self.matches == 0 || self.bytes == 0
    }

    pub fn is_spent(&self) -> bool {
        self.is_full() || self.effort_bytes == 0
    }

    pub fn spend(&mut self, effort_bytes: usize) {
        self.effort_bytes = self.effort_bytes.saturating_sub(effort_bytes);
    }
}

/// One record that has the key.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FoundRecord {
    pub description: FindMatch,
    /// 0 for a timer or a half message.
    pub offset: Offset,
    /// A batch of this record alone.
    pub batch: Bytes,
}

/// A search that moves on from `cursor` until the partition ends or the budget is spent.
#[derive(Clone, Serialize, Deserialize)]
pub struct KeySearch {
    pub topic: Arc<str>,
    pub partition: PartitionId,
    pub query: KeyQuery,
    pub cursor: FindCursor,
    pub budget: SearchBudget,
    pub found: Vec<FoundRecord>,
}

impl KeySearch {
    /// Adds a match. `pending` describes one that has no offset yet.
    pub async fn add(&mut self, record: &Record<'_>, pending: Option<HeldMatch>) {
        let mut builder = BatchBuilder::with_capacity(record.encoded_bytes() + 64);
        builder.push_record(record, &mut steps()).await;
        let mut batch = builder.finish();
        let offset = if pending.is_some() { 0 } else { record.offset };
        batch::set_base_offset(&mut batch, offset);
        self.budget.matches = self.budget.matches.saturating_sub(1);
        self.budget.bytes = self.budget.bytes.saturating_sub(batch.len());
        let description = FindMatch {
            partition: self.cursor.partition,
            groups: Vec::new(),
            held: pending,
        };
        self.found.push(FoundRecord {
            description,
            offset: Offset(offset),
            batch: batch.into(),
        });
    }
}
