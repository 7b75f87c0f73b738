//! What a lane counts, for its metrics.

use std::cell::Cell;

use millrace_runtime::Counter;

#[derive(Default)]
pub struct LaneCounters {
    pub appended_records: Counter,
    pub appended_bytes: Counter,
    pub duplicate_batches: Counter,
    pub parked_appends: Counter,
    pub refused_appends: Counter,
    pub read_bytes: Counter,
    pub trims: Counter,
    pub compactions_unfinished: Cell<u64>,
    pub key_searches: Counter,
    pub key_scanned_bytes: Counter,
    pub refused_producers: Counter,
    pub refused_transactional_ids: Counter,
}
