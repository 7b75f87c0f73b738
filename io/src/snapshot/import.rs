//! Builds a lane's directory from a snapshot. The manifest is written last, so an import that does
//! not finish leaves nothing that opens.

use std::path::PathBuf;
use std::rc::Rc;

use millrace_runtime::Host;
use millrace_runtime::disk::Disk;

use super::part::Part;
use crate::api::{ENTRY_BYTES_MAX, Entry, HardState, LogOptions};
use crate::builder::Builder;
use crate::checkpoint;
use crate::copy::copy;
use crate::dir::{Appender, Dir};
use crate::error::{IoError, JobError};
use crate::format::{NUMBER_MAX, take_frame};
use crate::limits::Limits;
use crate::liveness::Liveness;
use crate::manifest::{Checkpoint, ManifestFiles, Version};
use crate::open_segment::first_segment;

const CHECKPOINT_ID: u64 = 1;
/// About what the index takes for an entry.
const ITEM_BYTES: u64 = 16;

/// Why an import must be begun again.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ImportError {
    /// [`IoError::is_full`] covers the limit of `may_grow` too.
    #[error(transparent)]
    Io(#[from] IoError),
    #[error("piece {piece} of the snapshot is damaged, out of order or of a newer format")]
    Malformed { piece: u64 },
    #[error("the snapshot stops after {pieces} pieces, before its end")]
    Unfinished { pieces: u64 },
}

impl From<JobError> for ImportError {
    fn from(error: JobError) -> Self {
        match error {
            JobError::Io(error) | JobError::Sync(error) => Self::Io(error),
            JobError::Damaged(_) | JobError::Halted => {
                unreachable!("an import only writes new files")
            }
        }
    }
}

struct Started {
    checkpoint: Checkpoint,
    liveness: Liveness,
    state: Appender,
}

/// A lane that is being received.
pub struct Import {
    host: Rc<dyn Host>,
    dir: Dir,
    options: LogOptions,
    builder: Builder,
    /// Absent before the first piece, and after any error.
    started: Option<Started>,
    pieces: u64,
    bytes: u64,
    has_ended: bool,
}

impl Import {
    /// Starts on `dir`, in place of any log files that are there.
    pub async fn begin(
        host: Rc<dyn Host>,
        disk: Rc<dyn Disk>,
        dir: PathBuf,
        options: LogOptions,
    ) -> Result<Self, ImportError> {
        let dir = Dir::with_options(disk, dir, &options);
        dir.make().await?;
        dir.wipe().await?;
        let builder = Builder::new(host.clone(), Limits::new(&options), CHECKPOINT_ID + 1);
        Ok(Self {
            host,
            dir,
            options,
            builder,
            started: None,
            pieces: 0,
            bytes: 0,
            has_ended: false,
        })
    }

    /// Takes the next piece of an [`Export`](super::Export). Nothing is durable yet.
    pub async fn put(&mut self, mut piece: &[u8]) -> Result<(), ImportError> {
        let number = self.pieces;
        let malformed = || ImportError::Malformed { piece: number };
        let mut started = self.started.take();
        self.pieces += 1;
        self.bytes += piece.len() as u64;
        if !(self.options.may_grow)(self.bytes) {
            return Err(self.dir.over_limit().into());
        }
        let mut rest = take_frame(number, &mut piece)
            .filter(|_| piece.is_empty())
            .ok_or_else(malformed)?;
        while !rest.is_empty() {
            let part;
            (part, rest) = postcard::take_from_bytes(rest)
                .ok()
                .filter(|_| !self.has_ended)
                .ok_or_else(malformed)?;
            let mut payload = |bytes: u32| rest.split_off(..bytes as usize).ok_or_else(malformed);
            match (part, &mut started) {
                (
                    Part::Start {
                        index,
                        term,
                        liveness,
                    },
                    None,
                ) if number == 0
                    && index < NUMBER_MAX
                    && liveness.ranges.is_sorted_by(|a, b| a.1 < b.0)
                    && liveness.streams.is_sorted_by(|a, b| a.stream < b.stream) =>
                {
                    let state = checkpoint::begin(&self.dir, CHECKPOINT_ID, &liveness).await?;
                    let checkpoint = Checkpoint {
                        id: CHECKPOINT_ID,
                        index,
                        term,
                        ..Checkpoint::default()
                    };
                    started = Some(Started {
                        checkpoint,
                        liveness,
                        state,
                    });
                }
                (Part::Chunk { bytes }, Some(started)) => {
                    started
                        .state
                        .put_frame(CHECKPOINT_ID, payload(bytes)?)
                        .await?
                }
                (
                    Part::Entry {
                        place,
                        index,
                        term,
                        kind,
                        bytes,
                    },
                    Some(started),
                ) if bytes as usize <= ENTRY_BYTES_MAX
                    && place.stream.max(place.last_offset) < NUMBER_MAX =>
                {
                    self.bytes += ITEM_BYTES;
                    let entry = Entry {
                        index,
                        term,
                        kind,
                        data: copy(payload(bytes)?).await,
                    };
                    self.builder
                        .add(&self.dir, &started.liveness, place, entry)
                        .await?;
                }
                (Part::Rows(rows), Some(_)) => self.builder.add_rows(&self.dir, rows).await?,
                (Part::End, Some(_)) => self.has_ended = true,
                _ => return Err(malformed()),
            }
        }
        self.started = started;
        Ok(())
    }

    /// Makes the lane durable. It then opens with the snapshot applied and committed, and with the
    /// term and vote of `hard_state`.
    pub async fn finish(mut self, hard_state: HardState) -> Result<(), ImportError> {
        let Some(Started {
            mut checkpoint,
            state,
            ..
        }) = self.started.filter(|_| self.has_ended)
        else {
            return Err(ImportError::Unfinished {
                pieces: self.pieces,
            });
        };
        let (first, head) =
            first_segment(&*self.host, &self.dir, &self.options, self.builder.new_id()).await?;
        checkpoint.bytes = state.finish().await?;
        (checkpoint.replay, checkpoint.durable) = (head, head.position);
        checkpoint.hard_state = HardState {
            commit: checkpoint.index,
            ..hard_state
        };
        let mut version = Version {
            indexed_index: checkpoint.index,
            segments: vec![first.segment],
            checkpoints: vec![checkpoint],
            ..Version::default()
        };
        let next_id = self.builder.finish(&self.dir, &mut version).await?;
        ManifestFiles::create(&self.dir, &version.to_manifest(next_id)).await?;
        Ok(())
    }
}
