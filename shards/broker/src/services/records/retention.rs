//! The leader's housekeeping: it trims partitions by time and size. Trims are entries, so replicas
//! agree; the log's cleaner frees the bytes afterwards.

use std::rc::Rc;
use std::time::Duration;

use millrace_io::Find;
use millrace_model::Offset;
use millrace_replication::Responder;
use millrace_runtime::pace;
use millrace_state::entry::Change;
use millrace_state::partitions::{Partition, Rules, Trim};
use millrace_state::{Error, PartitionId};

use super::compaction::may_have_gaps;
use super::producers::forget_producers;
use super::trim::approach;
use crate::lane::Lane;

const PASS_IDLE: Duration = Duration::from_secs(1);
/// A lane that is filling fast is trimmed more often, so that its segments are recycled in time.
const PASS_BUSY: Duration = Duration::from_millis(100);
const BUSY_BYTES: u64 = 1 << 20;
/// The partitions that are looked over in one step, and trimmed by one entry.
const STEP_PARTITIONS: usize = 128;

struct Housekeeper {
    lane: Rc<Lane>,
    /// The append time of each partition's oldest batch, where known, to save a look-up each pass.
    /// In the order of their ids.
    oldest_ms: Vec<(PartitionId, i64)>,
}

pub async fn run(lane: Rc<Lane>) {
    let mut housekeeper = Housekeeper {
        oldest_ms: Vec::new(),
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
        let (now_ms, term) = (lane.clock.stamp_ms(), lane.replica.term());
        let mut known = self.oldest_ms.iter().peekable();
        let mut oldest_ms = Vec::with_capacity(self.oldest_ms.len());
        let (mut step, mut first) = (Vec::new(), PartitionId(0));
        loop {
            lane.pace_in(term).await?;
            step.clear();
            step.extend(
                (lane
                    .state()
                    .partitions()
                    .starting_at(first)
                    .take(STEP_PARTITIONS))
                .map(|(id, partition)| (id, *partition)),
            );
            let Some((last, _)) = step.last() else { break };
            first = PartitionId(last.0.saturating_add(1));
            let mut trims = Vec::new();
            for (id, partition) in &step {
                while known.next_if(|it| it.0 < *id).is_some() {}
                let mut oldest = known.next_if(|it| it.0 == *id).map(|it| it.1);
                // Compaction's own task counts what is stored of such a partition.
                let bytes_max = (partition.rules.retention_bytes)
                    .filter(|_| !may_have_gaps(&lane.state(), *id, partition));
                if let Some(query) = self.query(partition, bytes_max, oldest) {
                    // The log reports damage itself, and one bad partition must not keep the rest.
                    if let Ok(found) = lane.log().find(id.0, partition.extent.start.0, query).await
                    {
                        oldest = found.at.map(|place| place.append_ms).or(Some(now_ms));
                        let trim = found.before.map(|place| Trim {
                            partition: *id,
                            start: Offset(place.last_offset).next(),
                            start_bytes: place.stream_bytes,
                        });
                        trims.extend(trim.map(|trim| (trim, partition.rules)));
                    }
                    pace().await;
                }
                oldest_ms.extend(oldest.map(|oldest| (*id, oldest)));
            }
            self.trim(trims).await?;
            if step.len() < STEP_PARTITIONS {
                break;
            }
        }
        self.oldest_ms = oldest_ms;
        // An entry drops only so many of the aborts whose records are gone.
        while has_deleted_aborts(&lane) {
            self.commit(Change::Trim(Vec::new())).await?;
        }
        forget_producers(&lane).await
    }

    /// Each trim comes with the rules that called for it.
    async fn trim(&self, mut trims: Vec<(Trim, Rules)>) -> Result<(), Error> {
        if trims.is_empty() {
            return Ok(());
        }
        let lane = &*self.lane;
        // A topic whose retention was raised meanwhile keeps its records.
        let is_wanted = |(trim, rules): &(Trim, Rules)| {
            (lane.proposed_state().partitions().get(trim.partition))
                .is_ok_and(|it| it.rules == *rules)
        };
        let has_queues =
            |(trim, _): &mut (Trim, Rules)| lane.state().queues().has_any_in(trim.partition);
        // Dropping a queue's leases takes time, so such a partition has an entry of its own.
        for one in Vec::from_iter(trims.extract_if(.., has_queues)) {
            approach(lane, one.0, || is_wanted(&one)).await?;
            if is_wanted(&one) {
                lane.propose(Change::Trim(vec![one.0]), Vec::new());
                lane.counters.trims.add(1);
            }
        }
        let trims = Vec::from_iter(trims.into_iter().filter(is_wanted).map(|(trim, _)| trim));
        let count = trims.len() as u64;
        // Even an empty one wakes the queues, and waits for those before it.
        self.commit(Change::Trim(trims)).await?;
        lane.counters.trims.add(count);
        Ok(())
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

fn has_deleted_aborts(lane: &Lane) -> bool {
    let state = lane.state();
    state
        .participants()
        .aborts()
        .has_deleted(state.partitions())
}
