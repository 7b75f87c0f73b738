//! Reads a lane's entries from memory or from disk, and bounds how many disk reads run at once.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::rc::Rc;

use bytes::Bytes;
use millrace_io::{MEDIUM_READ_BYTES, SHORT_READ_BYTES};
use millrace_model::{Offset, ProducerId};
use millrace_runtime::{Budget, Permit, pace};
use millrace_state::producers::Producer;
use millrace_state::transactions::{Decision, Visibility};
use millrace_state::{Error, PartitionId};

use super::page::Stored;
use crate::lane::{Feature, Lane};

/// Short reads have turns of their own, and so never wait behind a backlog's.
const SHORT_READS_MAX: usize = 8;
const LONG_READS_MAX: usize = 8;

pub struct Reader {
    pub(super) lane: Rc<Lane>,
    short_reads: Rc<Budget>,
    medium_reads: Rc<Budget>,
    long_reads: Rc<Budget>,
    /// The node's count of writes at the last long read.
    writes_seen: Cell<u64>,
}

impl Feature for Reader {
    fn lane(&self) -> &Lane {
        &self.lane
    }
}

impl Reader {
    pub(super) fn new(lane: Rc<Lane>) -> Self {
        Self {
            lane,
            short_reads: Budget::new(SHORT_READS_MAX),
            medium_reads: Budget::new(LONG_READS_MAX),
            long_reads: Budget::new(LONG_READS_MAX),
            writes_seen: Cell::new(0),
        }
    }

    pub async fn load(
        &self,
        partition: PartitionId,
        offset: Offset,
        bytes_max: usize,
    ) -> Result<Vec<Bytes>, Error> {
        match self.lane.log().read_tail(partition.0, offset.0, bytes_max) {
            Some(entries) => Ok(entries),
            None => self.load_from(partition.0, offset.0, bytes_max).await,
        }
    }

    /// Waits for a turn to read the disk. The log itself bounds the bytes that reads have under way.
    pub async fn disk_turn(&self) -> Permit {
        self.turn_for(usize::MAX).await
    }

    pub(super) async fn turn_for(&self, likely_bytes: usize) -> Permit {
        if likely_bytes <= SHORT_READ_BYTES {
            return self.short_reads.reserve(1).await;
        }
        let turns = if likely_bytes <= MEDIUM_READ_BYTES {
            &self.medium_reads
        } else {
            &self.long_reads
        };
        let turn = turns.reserve(1).await;
        // The node's lanes share its disk.
        let writes = self.lane.context.usage.writes();
        if self.writes_seen.replace(writes) != writes {
            self.lane.log().note_other_writes();
        }
        turn
    }

    /// Whether a reader of committed records may see an entry's batch.
    pub async fn is_committed(&self, partition: PartitionId, data: Bytes) -> Result<bool, Error> {
        let mut stored = [Stored::new(data, Some(&self.lane.state()))?];
        if stored[0].visibility != Visibility::Forgotten {
            return Ok(stored[0].visibility == Visibility::Visible);
        }
        self.resolve_visibility(partition, &mut stored).await?;
        // Compaction may have taken an abort's marker meanwhile, but only after its records.
        let last_offset = stored[0].next_offset.previous().0;
        let found = self.lane.log().places(partition.0, last_offset, 1).await;
        let is_left =
            (found.map_err(Error::damaged)?.pop()).is_some_and(|it| it.last_offset == last_offset);
        Ok(is_left && stored[0].visibility == Visibility::Visible)
    }

    /// As [`millrace_io::Log::read_each`], from memory if they are all there.
    pub async fn load_each(
        &self,
        stream: u64,
        offsets: &[u64],
        bytes_max: usize,
    ) -> Result<(Vec<Bytes>, usize), Error> {
        let (mut found, mut bytes, mut done) = (Vec::<Bytes>::new(), 0, 0);
        for &offset in offsets {
            let Some(mut cached) = self.lane.log().read_tail(stream, offset, 0) else {
                let _turn = self.turn_for(bytes_max.min(offsets.len() << 12)).await;
                let read = self.lane.log().read_each(stream, offsets, bytes_max).await;
                return read.map_err(Error::damaged);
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
    pub async fn load_from(
        &self,
        stream: u64,
        offset: u64,
        bytes_max: usize,
    ) -> Result<Vec<Bytes>, Error> {
        let _turn = self.turn_for(bytes_max).await;
        let read = self.lane.log().read(stream, offset, bytes_max).await;
        read.map_err(Error::damaged)
    }
}

/// How much is read at once in a search for markers.
const SEARCH_BYTES: usize = 256 << 10;

impl Reader {
    /// Whether compaction can have removed a marker from `offset` on, since the log had made this
    /// many rewrites.
    pub fn may_have_lost_markers(&self, id: PartitionId, offset: Offset, rewrites: u64) -> bool {
        let state = self.lane.state();
        self.lane.log().compaction_rewrites() != rewrites
            && (state.compactions().get(id)).is_some_and(|it| offset < it.tombstone_end)
    }

    /// Finds out from their markers what became of the `Forgotten` ones among consecutive batches.
    pub async fn resolve_visibility(
        &self,
        partition: PartitionId,
        batches: &mut [Stored],
    ) -> Result<(), Error> {
        let horizon = self.lane.state().participants().aborts().horizon(partition);
        // The batches of each producer that no marker has followed yet.
        let mut unsettled: BTreeMap<ProducerId, Vec<(usize, Offset)>> = BTreeMap::new();
        let mut aborted = Vec::new();
        let mut note = |unsettled: &mut BTreeMap<ProducerId, Vec<(usize, Offset)>>,
                        stored: &Stored| {
            if let Producer::Marker {
                id,
                decision,
                first_offset,
                ..
            } = stored.producer()
            {
                // Compaction may have removed the marker of an earlier commit.
                let ended = unsettled.remove(&id).into_iter().flatten();
                let own = ended.filter(|it| decision == Decision::Abort && it.1 >= first_offset);
                aborted.extend(own.map(|(at, _)| (at, first_offset)));
            }
        };
        for (at, stored) in batches.iter().enumerate() {
            match (stored.visibility, stored.producer().transaction()) {
                (Visibility::Forgotten, Some(producer)) => {
                    let offset = Offset(stored.batch().base_offset());
                    unsettled.entry(producer).or_default().push((at, offset));
                }
                _ => note(&mut unsettled, stored),
            }
        }
        let mut offset = batches.last().map_or(Offset::MAX, |last| last.next_offset);
        let mut searched_bytes = 0;
        while !unsettled.is_empty()
            && offset <= horizon.offset
            && searched_bytes < horizon.span_bytes
        {
            let entries = self.load(partition, offset, SEARCH_BYTES).await?;
            offset = Offset::MAX;
            pace().await;
            for data in entries {
                let stored = Stored::new(data, None)?;
                note(&mut unsettled, &stored);
                offset = stored.next_offset;
                searched_bytes += stored.batch.len() as u64;
            }
        }
        for (at, first_offset) in aborted {
            batches[at].visibility = Visibility::Aborted { first_offset };
        }
        for stored in batches
            .iter_mut()
            .filter(|it| it.visibility == Visibility::Forgotten)
        {
            stored.visibility = Visibility::Visible;
        }
        Ok(())
    }
}
