//! The one-block file beside each log that says whose replica it is, and which of two directories
//! holds it. Its bytes fit a sector, so overwriting it installs a snapshot in one atomic step.
//! The next sector repeats them, against a flipped bit.

use std::io;

use millrace_io::TornTail;
use millrace_runtime::disk::{Access, BLOCK_BYTES, Disk};
use millrace_state::{LaneId, NodeId, ReplicaId};
use serde::{Deserialize, Serialize};

use crate::layout::Layout;

const MAGIC: &[u8; 16] = b"millrace replica";
const FORMAT: u8 = 1;
const SECTOR_BYTES: usize = 512;
/// Of each list, which keeps a record within its sector.
pub const LIST_MAX: usize = 14;

/// One node's replica of one Raft group.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReplicaRecord {
    /// `None` once the replica has moved to another node.
    pub replica: Option<ReplicaId>,
    /// Whether the log is in the second directory.
    pub is_alternate: bool,
    /// The voters, until the log says otherwise.
    pub founders: Vec<ReplicaId>,
    /// After a forced recovery: the replicas that never count or speak again.
    pub banned: Vec<ReplicaId>,
    /// After a forced recovery, for the catalog: the stores to write off.
    pub lost_stores: Vec<ReplicaId>,
    /// After a forced recovery: above any term that clients may have seen.
    pub term_min: u64,
    /// After a forced recovery: the nodes that go on.
    pub survivors: Vec<NodeId>,
    /// After a forced recovery, until the survivors have compared their logs.
    pub is_fenced: bool,
    /// It lacks entries that it once acknowledged, so it must not vote.
    pub has_lost_entries: bool,
    /// What recovery cut from its log. It is last, so the padding of a record from 0.1.0 reads as
    /// `None`, and 0.1.0 takes it for padding.
    pub torn_flush: Option<TornFlush>,
}

impl ReplicaRecord {
    /// `None` if there is no such file, or a crash left it unwritten.
    pub async fn read(disk: &dyn Disk, layout: &Layout, group: LaneId) -> io::Result<Option<Self>> {
        let path = layout.record_path(group);
        let file = match disk.open(&path, Access::Write).await {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            opened => opened?,
        };
        // A killed process may have left a write in flight, or landed and not yet durable.
        match file.allocate(BLOCK_BYTES as u64).await {
            Err(error) if error.kind() != io::ErrorKind::StorageFull => return Err(error),
            _ => file.sync().await?,
        }
        disk.sync_dir(layout.root_and_name(group).0).await?;
        let block = file.read(0, BLOCK_BYTES).await?;
        if block.iter().all(|byte| *byte == 0) {
            return Ok(None);
        }
        let named = |(kind, problem)| io::Error::new(kind, format!("{} {problem}", path.display()));
        Self::decode(&block).map(Some).map_err(named)
    }

    pub async fn write(&self, disk: &dyn Disk, layout: &Layout, group: LaneId) -> io::Result<()> {
        let path = layout.record_path(group);
        let file = match disk.open(&path, Access::WriteDurably).await {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                disk.create(&path, Access::WriteDurably).await?
            }
            opened => opened?,
        };
        let mut block = postcard::to_extend(self, [&MAGIC[..], &[FORMAT]].concat())
            .map_err(io::Error::other)?;
        assert!(
            block.len() <= SECTOR_BYTES - 4,
            "a record's lists are bounded"
        );
        block.resize(SECTOR_BYTES - 4, 0);
        block.extend(crc32c::crc32c(&block).to_le_bytes());
        block.extend_from_within(..);
        block.resize(BLOCK_BYTES, 0);
        file.write(0, BLOCK_BYTES, &mut |buffer| buffer.copy_from_slice(&block))
            .await?;
        disk.sync_dir(layout.root_and_name(group).0).await
    }

    fn decode(block: &[u8]) -> Result<Self, (io::ErrorKind, String)> {
        fn verified(sector: &[u8]) -> Option<(&u8, &[u8])> {
            let (covered, checksum) = sector.split_last_chunk()?;
            let is_sound = crc32c::crc32c(covered) == u32::from_le_bytes(*checksum);
            covered
                .strip_prefix(MAGIC)
                .filter(|_| is_sound)?
                .split_first()
        }
        let damaged = || (io::ErrorKind::InvalidData, "is damaged".to_owned());
        let mut sectors = block.chunks_exact(SECTOR_BYTES).take(2);
        match sectors.find_map(verified).ok_or_else(damaged)? {
            (&FORMAT, fields) => postcard::from_bytes(fields).map_err(|_| damaged()),
            (format, _) => Err((
                io::ErrorKind::Unsupported,
                format!("has format {format}, from a newer Millrace"),
            )),
        }
    }
}

/// The most that the flushes which were cut from a log can have promised. It is in the replica's
/// record before they are erased, and means nothing once the log has passed it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TornFlush {
    pub(crate) term: u64,
    pub(crate) vote: u64,
    /// A term and an index.
    pub(crate) log_end: (u64, u64),
}

impl TornFlush {
    /// The `log_end` of a flush of which not even the term can be read.
    pub(crate) const UNKNOWN: (u64, u64) = (u64::MAX, u64::MAX);

    pub(crate) fn with(self, cut: TornTail) -> Self {
        // A vote, once cast, stays for its term.
        let (term, vote) = (self.term, self.vote).max((cut.term, cut.vote));
        let end = if cut.is_legible {
            cut.log_end
        } else {
            Self::UNKNOWN
        };
        Self {
            term,
            vote,
            log_end: self.log_end.max(end),
        }
    }
}
