//! The leader's task that reviews each compacted partition, and commits its decisions.

use std::rc::Rc;
use std::time::Duration;

use millrace_model::Offset;
use millrace_replication::Responder;
use millrace_state::compaction::Compacted;
use millrace_state::entry::Change;
use millrace_state::partitions::{Partition, Trim};
use millrace_state::{Error, LaneState, PartitionId};

use super::replicas;
use super::review::{Review, SLICE_PAUSE};
use super::size::Sizes;
use super::window::{self, AppendTimes};
use crate::lane::Lane;

const PASS_PAUSE: Duration = Duration::from_secs(1);

const PARTITIONS_PER_SLICE: usize = 256;

struct Compactor {
    lane: Rc<Lane>,
    term: u64,
    sizes: Sizes,
    times: AppendTimes,
}

/// Whether a partition's size can differ from the bytes that were appended to it.
pub fn may_have_gaps(state: &LaneState, id: PartitionId, partition: &Partition) -> bool {
    let has_gaps = |compacted: &Compacted| partition.extent.start < compacted.gaps_end().offset;
    partition.rules.tombstone_ms.is_some() || state.compactions().get(id).is_some_and(has_gaps)
}

pub async fn run(lane: Rc<Lane>) {
    let mut compactor = Compactor::new(&lane);
    loop {
        lane.host.sleep(PASS_PAUSE).await;
        if compactor.term != lane.replica.term() {
            compactor = Compactor::new(&lane);
        }
        if let Err(error) = compactor.review_all().await {
            lane.counters.compactions_unfinished.set(0);
            tracing::debug!(lane = lane.id.0, %error, "a review of compaction ended early");
        }
    }
}

impl Compactor {
    fn new(lane: &Rc<Lane>) -> Self {
        Self {
            lane: lane.clone(),
            term: lane.replica.term(),
            sizes: Sizes::default(),
            times: AppendTimes::default(),
        }
    }

    async fn review_all(&mut self) -> Result<(), Error> {
        let lane = self.lane.clone();
        lane.check_running()?;
        let state = lane.state().clone();
        let mut ids = Vec::new();
        for (visited, (id, partition)) in (1..).zip(state.partitions().iter()) {
            ids.extend(may_have_gaps(&state, id, partition).then_some(id));
            if visited % (4 * PARTITIONS_PER_SLICE) == 0 {
                lane.host.sleep(SLICE_PAUSE).await;
            }
        }
        drop(state);
        self.sizes.keep(&ids);
        self.times.begin_pass();
        let mut unfinished = 0;
        for ids in ids.chunks(PARTITIONS_PER_SLICE) {
            let reviews =
                Vec::from_iter(ids.iter().filter_map(|id| self.begin(&lane.state(), *id)));
            let everywhere = replicas::clean_everywhere(&lane, &reviews).await;
            let mut decisions = Vec::new();
            for (mut review, everywhere) in reviews.into_iter().zip(everywhere) {
                unfinished += u64::from(everywhere < review.compacted().end.offset);
                // The log reports damage itself, and one bad partition must not keep the rest.
                if let Ok(compacted) = self.decide(&mut review, everywhere).await {
                    decisions.push((review, compacted));
                }
            }
            self.commit(decisions).await?;
            lane.host.sleep(SLICE_PAUSE).await;
        }
        lane.counters.compactions_unfinished.set(unfinished);
        Ok(())
    }

    /// `None` if the partition is gone, or this node has yet to learn its topic's settings.
    fn begin(&self, state: &LaneState, id: PartitionId) -> Option<Review> {
        let (partition, catalog) = (
            *state.partitions().get(id).ok()?,
            self.lane.context.catalog(),
        );
        let settings = &catalog.topic_by_id(partition.topic)?.settings;
        let is_current = catalog.sequence() >= state.partition_change_sequence();
        (is_current && settings.rules() == partition.rules).then(|| Review {
            id,
            partition,
            policy: partition.rules.tombstone_ms.map(|_| settings.compaction),
            decided: state.compactions().get(id).cloned(),
        })
    }

    /// Every replica has compacted the partition below `everywhere`.
    async fn decide(
        &mut self,
        review: &mut Review,
        everywhere: Offset,
    ) -> Result<Compacted, Error> {
        let (lane, mut compacted) = (&*self.lane, review.compacted());
        if let Some(tombstone_ms) = review.partition.rules.tombstone_ms {
            compacted.finish(everywhere, lane.clock.stamp_ms(), tombstone_ms);
            compacted.expire(lane.clock.cutoff_ms(tombstone_ms));
        }
        let is_idle = replicas::clean_offset(lane, review.id) >= compacted.end.offset;
        // Damage can stop a pass for good, until retention has deleted it.
        if is_idle || lane.replica.is_damaged() {
            self.sizes.review(lane, review, is_idle).await?;
        }
        if is_idle {
            let next = window::next_end(lane, review, &mut self.times).await?;
            compacted.end = next.unwrap_or(compacted.end);
        }
        Ok(compacted)
    }

    async fn commit(&self, decisions: Vec<(Review, Compacted)>) -> Result<(), Error> {
        let lane = &self.lane;
        if lane.replica.term() != self.term {
            return Err(Error::not_leader(lane.id));
        }
        lane.check_running()?;
        let (mut trims, mut changes) = (Vec::new(), Vec::new());
        for (review, compacted) in decisions {
            // A topic whose settings changed meanwhile keeps its records.
            let current = self.begin(&lane.proposed_state(), review.id);
            let Some(current) = current.filter(|it| it.settings() == review.settings()) else {
                continue;
            };
            let (extent, was) = (review.extent(), current.extent());
            if extent.start > was.start || extent.start_bytes > was.start_bytes {
                lane.counters.trims.add((extent.start > was.start).into());
                trims.push(Trim {
                    partition: review.id,
                    start: extent.start,
                    start_bytes: extent.start_bytes,
                });
            }
            if current.decided == review.decided && review.decided.as_ref() != Some(&compacted) {
                changes.push((review.id, compacted));
            }
        }
        let trim = (!trims.is_empty()).then_some(Change::Trim(trims));
        let compact = (!changes.is_empty()).then_some(Change::Compact(changes));
        // Compaction waits until every node can follow these decisions.
        let protocol = lane.context.catalog().cluster().protocol();
        let mut last = None;
        for change in (trim.into_iter().chain(compact)).filter(|it| it.protocol() <= protocol) {
            let (responder, answer) = Responder::local();
            lane.commit(change, responder);
            last = Some(answer);
        }
        match last {
            Some(answer) => answer.await,
            None => Ok(()),
        }
    }
}
