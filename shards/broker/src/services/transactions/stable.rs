//! TRANSITIONAL: readers of a group's offsets, which belong to groups.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use millrace_replication::Answer;
use millrace_state::transactions::TxnError;
use millrace_state::{Error, PartitionId, TopicId};

use crate::routing::Router;

pub const STABLE_PATIENCE: Duration = Duration::from_secs(3);
pub const STABLE_POLL: Duration = Duration::from_millis(5);

impl Router {
    /// The partitions for which any open transaction holds an offset of `group`.
    pub fn unstable_partitions(self: &Rc<Self>, group: &str) -> Answer<Vec<(TopicId, u32)>> {
        self.on_group(group, |lane, group| {
            let proposed = lane.proposed_state();
            let pending = proposed.participants().pending_offsets(group, true);
            let commits = pending.flat_map(|(_, commits)| commits.values());
            Ok(commits
                .map(|commit| (commit.topic, commit.number))
                .collect())
        })
    }

    /// Waits for the transactions that can now commit an offset of `group` whatever becomes of
    /// their member: for one partition, or for any.
    pub async fn wait_for_stable_offsets(
        self: &Rc<Self>,
        group: &str,
        partition: Option<PartitionId>,
    ) -> Result<(), Error> {
        let (deadline, lane) = (
            self.host.now() + STABLE_PATIENCE,
            self.catalog().coordinator(group),
        );
        let mut awaited: Option<BTreeSet<(i64, u64)>> = None;
        loop {
            let group = group.to_owned();
            let pending = self.on_lane(lane, move |lane, responder| {
                let proposed = lane.proposed_state();
                let pending = (proposed.participants().pending_offsets(&group, false))
                    .filter(|(_, it)| partition.is_none_or(|id| it.contains_key(&id)));
                responder.send(Ok(BTreeSet::from_iter(pending.map(|(key, _)| key))));
            });
            let pending = pending.await?;
            let awaited = awaited.get_or_insert_with(|| pending.clone());
            if awaited.is_disjoint(&pending) {
                return Ok(());
            }
            if self.host.now() >= deadline {
                return Err(TxnError::UnstableOffsets.into());
            }
            self.host.sleep(STABLE_POLL).await;
        }
    }
}
