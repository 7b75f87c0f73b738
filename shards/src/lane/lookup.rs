//! Reading single entries that the key index has named.

use std::rc::Rc;

use bytes::Bytes;
use millrace_runtime::{Permit, run_or_spawn};
use millrace_state::partitions::Extent;
use millrace_state::settings::Durability;
use millrace_state::transactions::Visibility;
use millrace_state::{Error, LaneId, PartitionId};

use super::{Lane, Stored, damaged};
use crate::Shard;
use crate::mesh::Responder;

/// How many turns one read of the disk takes, as of a version of the catalog.
#[derive(Clone, Copy, Default)]
pub(super) struct ReadWeight {
    catalog_version: Option<u64>,
    turns: usize,
}

impl Shard {
    /// Answers with what `work` makes of a lane, once all that the lane had proposed by then is
    /// replicated, and it has proved to lead.
    pub(crate) fn answer_confirmed<T: Send + 'static>(
        &self,
        lane: LaneId,
        responder: Responder<T>,
        work: impl AsyncFnOnce(&Lane) -> Result<T, Error> + 'static,
    ) {
        self.with_lane(lane, responder, |lane, responder| {
            let lane: Rc<Lane> = lane.clone();
            run_or_spawn(&*self.host, async move {
                let result = work(&lane).await;
                lane.reply_when(Durability::Replicated, responder, result);
            });
        });
    }
}

impl Lane {
    /// Waits for a turn to read the disk. A read can bring one entry more than it allowed for, so
    /// fewer run at once while some topic takes larger records than the default.
    pub(super) async fn disk_turn(&self) -> Permit {
        self.disk_reads.reserve(self.read_turns()).await
    }

    fn read_turns(&self) -> usize {
        let (catalog, mut weight) = (self.context.catalog(), self.read_weight.get());
        if weight.catalog_version != Some(catalog.version()) {
            let sizes = catalog
                .topics()
                .map(|it| self.options.kafka_sizes(&it.settings));
            let largest = sizes.map(|it| it.batch_bytes_max).max().unwrap_or(0);
            weight.turns = largest.div_ceil(self.options.record_frame_bytes()).max(1);
            weight.catalog_version = Some(catalog.version());
            self.read_weight.set(weight);
        }
        weight.turns
    }

    pub(crate) fn extent(&self, partition: PartitionId) -> Result<Extent, Error> {
        Ok(self.state().partitions().get(partition)?.extent)
    }

    /// Whether a reader of committed records may see an entry's batch.
    pub(crate) async fn is_committed(
        &self,
        partition: PartitionId,
        data: Bytes,
    ) -> Result<bool, Error> {
        let mut stored = [Stored::new(data, Some(&self.state()))?];
        if stored[0].visibility != Visibility::Forgotten {
            return Ok(stored[0].visibility == Visibility::Visible);
        }
        self.resolve_visibility(partition, &mut stored).await?;
        // Compaction may have taken an abort's marker meanwhile, but only after its records.
        let last_offset = stored[0].next_offset - 1;
        let found = self.log().places(partition.0, last_offset, 1).await;
        let is_left =
            (found.map_err(damaged)?.pop()).is_some_and(|it| it.last_offset == last_offset);
        Ok(is_left && stored[0].visibility == Visibility::Visible)
    }

    /// As [`millrace_io::Log::read_each`], from memory if they are all there.
    pub(crate) async fn load_each(
        &self,
        stream: u64,
        offsets: &[u64],
        bytes_max: usize,
    ) -> Result<(Vec<Bytes>, usize), Error> {
        let (mut found, mut bytes, mut done) = (Vec::<Bytes>::new(), 0, 0);
        for &offset in offsets {
            let Some(mut cached) = self.log().read_tail(stream, offset, 0) else {
                let _turn = self.disk_turn().await;
                let read = self.log().read_each(stream, offsets, bytes_max).await;
                return read.map_err(damaged);
            };
            let is_new = |data: &Bytes| {
                found
                    .last()
                    .is_none_or(|last| last.as_ptr() != data.as_ptr())
            };
            if let Some(data) = cached.pop().filter(is_new) {
                bytes += data.len();
                if bytes > bytes_max && !found.is_empty() {
                    break;
                }
                found.push(data);
            }
            done += 1;
        }
        Ok((found, done))
    }

    /// A stream's entries from an offset on, within `bytes_max` but for the first.
    pub(crate) async fn load_from(
        &self,
        stream: u64,
        offset: u64,
        bytes_max: usize,
    ) -> Result<Vec<Bytes>, Error> {
        let _turn = self.disk_turn().await;
        let read = self.log().read(stream, offset, bytes_max).await;
        read.map_err(damaged)
    }
}
