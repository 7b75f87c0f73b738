//! The coordinator's side of consumers that pull with no membership here, as RocketMQ's do.
//!
//! Each shard that serves such a group reports every second, and at once when a client waits. The
//! reply tells it of resets. A reset stands, and commits in its partition are ignored, until a
//! consumer pulls from its offset.

use std::rc::Rc;
use std::sync::Arc;

use millrace_model::Offset;
use millrace_replication::Responder;
use millrace_replication::cluster::Op;
use millrace_state::offsets::{Commit, check_group_name};
use millrace_state::{Error, PartitionId, TopicId};
use serde::{Deserialize, Serialize};

use super::feature::Groups;
use super::offsets::store;
use crate::routing::LaneCall;

/// An unchanged commit is stored again after this long, so that its group does not pass for idle.
const REFRESH_MS: u64 = 24 * 3_600_000;

/// What one shard has heard of a group in one partition.
#[derive(Clone, Serialize, Deserialize)]
pub struct PullNews {
    pub partition: PartitionId,
    pub topic: TopicId,
    pub number: u32,
    /// The offset of a reset that a consumer has pulled from.
    pub taken_reset: Option<Offset>,
    /// Later than `taken_reset`.
    pub commit: Option<Offset>,
}

impl PullNews {
    fn commit_at(&self, offset: Offset) -> Commit {
        Commit {
            partition: self.partition,
            topic: self.topic,
            number: self.number,
            offset,
            leader_epoch: -1,
            metadata: Box::default(),
        }
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct PullPosition {
    pub offset: Offset,
    pub is_reset: bool,
}

#[derive(Serialize, Deserialize)]
pub struct PullPositions {
    /// Whether the commits were taken.
    pub stored: Result<(), Error>,
    /// For each partition of the report, after it.
    pub positions: Vec<Option<PullPosition>>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ReportPulls {
    pub group: Arc<str>,
    /// Whom the commits, and a new group, count against.
    pub user: Option<Arc<str>>,
    pub news: Vec<PullNews>,
}

impl ReportPulls {
    pub const NEWS_MAX: usize = super::steps::PIECE_COMMITS;

    fn store(&self, groups: &Groups) -> Result<(), Error> {
        let (lane, group) = (&groups.lane, &*self.group);
        groups.directory.check_empty(group)?;
        let (mut taken, mut commits) = (Vec::new(), Vec::new());
        let (proposed, old_ms) = (lane.proposed_state(), lane.clock.cutoff_ms(REFRESH_MS));
        for news in &self.news {
            let old = proposed.offsets().get(group, news.partition);
            if let Some(reset) = old.filter(|old| old.is_reset()) {
                if news.taken_reset != Some(reset.offset) {
                    continue;
                }
                taken.push(news.commit_at(reset.offset));
            }
            let is_new = |offset: &Offset| {
                old.is_none_or(|old| old.offset != *offset || old.time_ms < old_ms)
                    && !proposed.offsets().is_retired(news.partition)
            };
            commits.extend(news.commit.filter(is_new).map(|it| news.commit_at(it)));
        }
        drop(proposed);
        // These take no room, and must not fail with commits that do.
        store(groups, self.user.as_deref(), group, taken)?;
        store(groups, self.user.as_deref(), group, commits)
    }
}

impl LaneCall for ReportPulls {
    const OP: Op = Op(190);
    type Feature = Groups;
    type Reply = PullPositions;

    fn serve(self, groups: &Rc<Groups>, responder: Responder<PullPositions>) {
        groups.lane.step(responder, || {
            let (lane, group) = (&groups.lane, &self.group);
            check_group_name(group)?;
            let stored = self.store(groups);
            let is_ours = groups.directory.live_protocol(group).is_none();
            let proposed = lane.proposed_state();
            let position = |news: PullNews| {
                let commit = proposed.offsets().get(group, news.partition)?;
                Some(PullPosition {
                    offset: commit.offset,
                    is_reset: commit.is_reset() && is_ours,
                })
            };
            let positions = self.news.into_iter().map(position).collect();
            Ok(PullPositions { stored, positions })
        });
    }
}
