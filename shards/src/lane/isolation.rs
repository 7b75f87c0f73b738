//! What a reader sees of transactions.

use std::collections::BTreeMap;

use millrace_state::partitions::Extent;
use millrace_state::producers::Producer;
use millrace_state::transactions::{Decision, Visibility};
use millrace_state::{Error, PartitionId};

use super::{Lane, Stored};

/// How much is read at once in a search for markers.
const SEARCH_BYTES: usize = 256 << 10;

/// How far a read goes, and which batches it leaves out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Isolation {
    /// Up to the oldest open transaction, without markers and aborted batches.
    Committed,
    /// As far, with every batch and its fate. Kafka's consumers drop the aborted ones themselves.
    Stable,
    /// Everything that is replicated.
    Uncommitted,
}

impl Isolation {
    /// The first offset that cannot be read.
    pub fn end(self, extent: &Extent) -> u64 {
        match self {
            Self::Uncommitted => extent.end,
            _ => extent.stable_end(),
        }
    }
}

impl Lane {
    /// Whether compaction can have removed a marker from `offset` on, since the log had made this
    /// many rewrites.
    pub(super) fn may_have_lost_markers(
        &self,
        id: PartitionId,
        offset: u64,
        rewrites: u64,
    ) -> bool {
        let state = self.state();
        self.log().compaction_rewrites() != rewrites
            && (state.compactions().get(id)).is_some_and(|it| offset < it.tombstone_end)
    }

    /// Finds out from their markers what became of the `Forgotten` ones among consecutive batches.
    pub(super) async fn resolve_visibility(
        &self,
        partition: PartitionId,
        batches: &mut [Stored],
    ) -> Result<(), Error> {
        let horizon = self.state().participants().aborts().horizon(partition);
        // The batches of each producer that no marker has followed yet.
        let mut unsettled: BTreeMap<i64, Vec<(usize, u64)>> = BTreeMap::new();
        let mut aborted = Vec::new();
        let mut note = |unsettled: &mut BTreeMap<i64, Vec<(usize, u64)>>, stored: &Stored| {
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
                    let offset = stored.batch().base_offset();
                    unsettled.entry(producer).or_default().push((at, offset));
                }
                _ => note(&mut unsettled, stored),
            }
        }
        let mut offset = batches.last().map_or(u64::MAX, |last| last.next_offset);
        let mut searched_bytes = 0;
        while !unsettled.is_empty()
            && offset <= horizon.offset
            && searched_bytes < horizon.span_bytes
        {
            let entries = self.load(partition, offset, SEARCH_BYTES).await?;
            offset = u64::MAX;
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
