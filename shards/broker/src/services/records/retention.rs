//! The leader's housekeeping: it trims partitions by time and size. Trims are entries, so replicas
//! agree; the log's cleaner frees the bytes afterwards.

use std::rc::Rc;
use std::time::Duration;

use millrace_io::Find;
use millrace_model::Offset;
use millrace_replication::Responder;
use millrace_state::entry::Change;
use millrace_state::partitions::{Partition, Trim};
use millrace_state::{Error, PartitionId};
use rustc_hash::FxHashMap;

use super::compaction::may_have_gaps;
use super::producers::forget_producers;
use crate::lane::Lane;

const PASS_IDLE: Duration = Duration::from_secs(1);
/// A lane that is filling fast is trimmed more often, so that its segments are recycled in time.
const PASS_BUSY: Duration = Duration::from_millis(100);
const BUSY_BYTES: u64 = 1 << 20;
const PARTITIONS_PER_SLICE: usize = 1024;
const LOOKUPS_PER_SLICE: usize = 8;
const SLICE_PAUSE: Duration = Duration::from_micros(20);

struct Housekeeper {
    lane: Rc<Lane>,
    /// The append time of each partition's oldest batch, where known, to save a look-up each pass.
    oldest_ms: FxHashMap<PartitionId, i64>,
}

pub async fn run(lane: Rc<Lane>) {
    let mut housekeeper = Housekeeper {
        oldest_ms: FxHashMap::default(),
        lane: lane.clone(),
    };
    let mut appended_bytes = 0;
    loop {
        let before = std::mem::replace(&mut appended_bytes, lane.counters.appended_bytes.get());
        let busy = appended_bytes - before >= BUSY_BYTES;
        let pause = if busy { PASS_BUSY } else { PASS_IDLE };
        lane.host.sleep(pause).await;
        if let Err(error) = housekeeper.pass().await {
            tracing::debug!(lane = lane.id.0, %error, "a retention pass ended early");
        }
    }
}

impl Housekeeper {
    async fn pass(&mut self) -> Result<(), Error> {
        let lane = self.lane.clone();
        let now_ms = lane.clock.stamp_ms();
        lane.check_running()?;
        let partitions = lane.state().partitions().clone();
        let mut oldest_ms = FxHashMap::default();
        let mut trims = Vec::new();
        let mut lookups = 0;
        for (visited, (id, partition)) in (1..).zip(partitions.iter()) {
            let mut oldest = self.oldest_ms.get(&id).copied();
            // Compaction's own task counts what is stored of such a partition.
            let bytes_max = (partition.rules.retention_bytes)
                .filter(|_| !may_have_gaps(&lane.state(), id, partition));
            if let Some(query) = self.query(partition, bytes_max, oldest) {
                lookups += 1;
                // The log reports damage itself, and one bad partition must not keep the rest.
                if let Ok(found) = lane.log().find(id.0, partition.extent.start.0, query).await {
                    oldest = found.at.map(|place| place.append_ms).or(Some(now_ms));
                    trims.extend(found.before.map(|place| Trim {
                        partition: id,
                        start: Offset(place.last_offset).next(),
                        start_bytes: place.stream_bytes,
                    }));
                }
            }
            oldest_ms.extend(oldest.map(|oldest| (id, oldest)));
            if visited % PARTITIONS_PER_SLICE == 0 || lookups == LOOKUPS_PER_SLICE {
                lookups = 0;
                lane.host.sleep(SLICE_PAUSE).await;
            }
        }
        // A topic whose retention was raised during the pass keeps its records.
        trims.retain(|trim| {
            let rules = |partition: &Partition| partition.rules;
            let current = lane
                .proposed_state()
                .partitions()
                .get(trim.partition)
                .map(rules);
            current == partitions.get(trim.partition).map(rules)
        });
        if !trims.is_empty() {
            let count = trims.len() as u64;
            self.commit(Change::Trim(trims)).await?;
            lane.counters.trims.add(count);
        }
        self.oldest_ms = oldest_ms;
        forget_producers(&lane).await
    }

    /// The look-up for the first batch to keep, unless none can be due.
    fn query(
        &self,
        Partition { rules, extent, .. }: &Partition,
        bytes_max: Option<u64>,
        oldest_ms: Option<i64>,
    ) -> Option<Find> {
        let inherited = self.lane.options.retention_default;
        let retention_ms = rules.retention.effective_ms(inherited);
        let cutoff_ms = retention_ms.map(|retention_ms| self.lane.clock.cutoff_ms(retention_ms));
        let too_old =
            cutoff_ms.is_some_and(|cutoff| oldest_ms.is_none_or(|oldest| oldest < cutoff));
        let bytes_max = bytes_max.unwrap_or(u64::MAX);
        let due = extent.start < extent.end && (too_old || extent.bytes() > bytes_max);
        due.then(|| Find::Retained {
            append_ms_min: cutoff_ms.unwrap_or(i64::MIN),
            stream_bytes_min: extent.end_bytes.saturating_sub(bytes_max),
        })
    }

    async fn commit(&self, change: Change<'_>) -> Result<(), Error> {
        let (responder, answer) = Responder::local();
        self.lane.commit(change, responder);
        answer.await
    }
}
