//! The list of a lane's files, in memory and on disk.
//!
//! - There are two copies, overwritten one after the other, so a crash tears at most one, a
//!   flipped bit loses nothing, and a commit needs no free space unless overwrites do.
//! - A file is synced, and its name too, before it is listed. It is removed or reused only after
//!   both copies have dropped it and no reader holds a [`Version`] that has it.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use millrace_runtime::Task;
use millrace_runtime::disk::Access;
use serde::{Deserialize, Serialize};

use crate::api::HardState;
use crate::compaction::Progress;
use crate::dir::{Dir, Handle, Name};
use crate::error::{DamageKind, JobError, OpenError, ReadError};
use crate::format::{
    BLOCK, FILE_BYTES_MAX, FILE_HEADER_BYTES, Link, NUMBER_MAX, Position, frame_header,
    is_block_boundary, padded, take_frame,
};
use crate::index::keys::run::KeyRun;
use crate::index::run::{Fence, Run};

/// Who wrote a segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Origin {
    Log,
    /// The cleaner, from entries that should expire at about the same time.
    Cleaner {
        class: u8,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Segment {
    pub id: u64,
    /// The number in its file's name, which stays when the file is recycled.
    pub file: u64,
    pub nonce: u64,
    pub origin: Origin,
    /// The file's size. It grows only to take a flush that is larger.
    pub bytes: Cell<u64>,
    /// The index of the first applied entry in one of the log's own segments, or zero.
    pub first_applied: Cell<u64>,
    /// The file's blocks are known to have been written up to here, so overwriting them is quick.
    #[serde(skip)]
    pub initialized_bytes: Cell<u64>,
}

impl Segment {
    /// A segment in a new file.
    pub fn new(id: u64, nonce: u64, origin: Origin, bytes: u64) -> Self {
        let (bytes, first_applied, initialized_bytes) =
            (Cell::new(bytes), Cell::new(0), Cell::new(0));
        Self {
            id,
            file: id,
            nonce,
            origin,
            bytes,
            first_applied,
            initialized_bytes,
        }
    }

    pub fn note_applied(&self, index: u64) {
        if self.first_applied.get() == 0 {
            self.first_applied.set(index);
        }
    }

    pub fn name(&self) -> Name {
        Name::Segment(self.file)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Checkpoint {
    /// Zero for the empty state of a new lane, which has no file.
    pub id: u64,
    pub bytes: u64,
    pub index: u64,
    pub term: u64,
    /// No entry after `index` lies before this point.
    pub replay: Link,
    /// The log was durable up to here, with this hard state.
    pub durable: Position,
    pub hard_state: HardState,
}

/// The manifest as it is stored.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub next_id: u64,
    pub indexed_index: u64,
    pub unbroken_from: u64,
    pub segments: Vec<Rc<Segment>>,
    /// The id and size of each run.
    pub runs: Vec<(u64, u64)>,
    pub key_runs: Vec<(u64, u64)>,
    pub checkpoints: Vec<Checkpoint>,
    /// Release 0.1.0's progress, which may have passed aborted records. It is never trusted.
    old_progress: BTreeMap<u64, (u64, u64, Option<i64>)>,
    /// It follows the other fields, where 0.1.0 neither reads nor keeps it.
    #[serde(skip)]
    pub progress: Rc<BTreeMap<u64, Progress>>,
}

/// One committed state of the manifest. Holding it keeps its segments and runs readable.
#[derive(Clone, Default)]
pub(crate) struct Version {
    /// The runs cover the entries up to this one.
    pub indexed_index: u64,
    /// None of the log's own segments with this id or a higher one has been dropped.
    pub unbroken_from: u64,
    /// Sorted by id.
    pub segments: Vec<Rc<Segment>>,
    pub runs: Vec<Rc<Run>>,
    pub key_runs: Vec<Rc<KeyRun>>,
    /// One or two, the older first.
    pub checkpoints: Vec<Checkpoint>,
    pub progress: Rc<BTreeMap<u64, Progress>>,
}

impl Version {
    pub fn segment(&self, id: u64) -> Option<&Rc<Segment>> {
        self.segment_from(id).filter(|segment| segment.id == id)
    }

    /// The first segment whose id is at least `id`.
    pub fn segment_from(&self, id: u64) -> Option<&Rc<Segment>> {
        self.segments
            .get(self.segments.partition_point(|segment| segment.id < id))
    }

    /// Whether any segment is left that a block's items could lie in.
    pub fn may_hold(&self, fence: &Fence) -> bool {
        self.segment_from(fence.segment_min)
            .is_some_and(|segment| segment.id <= fence.segment_max)
    }

    pub fn add_segment(&mut self, segment: Rc<Segment>) {
        let at = self.segments.partition_point(|other| other.id < segment.id);
        let is_listed = self.segment(segment.id).is_some();
        assert!(!is_listed, "segment {} is listed twice", segment.id);
        self.segments.insert(at, segment);
    }

    pub fn drop_segments(&mut self, ids: &BTreeSet<u64>) {
        for segment in self
            .segments
            .extract_if(.., |segment| ids.contains(&segment.id))
        {
            if segment.origin == Origin::Log {
                assert!(
                    segment.id < self.checkpoints[0].replay.position.segment,
                    "recovery from the older checkpoint needs segment {}",
                    segment.id
                );
                self.unbroken_from = self.unbroken_from.max(segment.id + 1);
            }
        }
    }

    pub fn older(&self) -> &Checkpoint {
        &self.checkpoints[0]
    }

    pub fn newer(&self) -> &Checkpoint {
        &self.checkpoints[self.checkpoints.len() - 1]
    }

    pub fn bytes(&self) -> u64 {
        let segments = self.segments.iter().map(|segment| segment.bytes.get());
        let runs = self.runs.iter().map(|run| run.bytes);
        segments
            .chain(runs)
            .chain(self.key_runs.iter().map(|run| run.bytes))
            .chain(
                self.checkpoints
                    .iter()
                    .map(|each| each.bytes.next_multiple_of(BLOCK)),
            )
            .sum()
    }

    pub fn to_manifest(&self, next_id: u64) -> Manifest {
        Manifest {
            next_id,
            indexed_index: self.indexed_index,
            unbroken_from: self.unbroken_from,
            segments: self.segments.clone(),
            runs: self.runs.iter().map(|run| (run.id, run.bytes)).collect(),
            key_runs: self
                .key_runs
                .iter()
                .map(|run| (run.id, run.bytes))
                .collect(),
            checkpoints: self.checkpoints.clone(),
            old_progress: BTreeMap::new(),
            progress: self.progress.clone(),
        }
    }
}

impl Manifest {
    fn decode(payload: &[u8]) -> Option<Self> {
        let (mut manifest, rest) = postcard::take_from_bytes::<Self>(payload).ok()?;
        if !rest.is_empty() {
            manifest.progress = postcard::from_bytes(rest).ok()?;
        }
        Some(manifest)
    }

    /// Checks the invariants that the log relies on, which a valid checksum does not prove.
    fn is_sound(&self) -> bool {
        let is_sound_checkpoint = |each: &Checkpoint| {
            let replay = each.replay.position.offset;
            each.id < self.next_id
                && each.bytes < FILE_BYTES_MAX
                && each.index < NUMBER_MAX
                && replay >= BLOCK
                && is_block_boundary(replay)
        };
        let segments = (self.segments.iter()).map(|it| (it.id.max(it.file), it.bytes.get()));
        let mut files = segments.chain(self.runs.iter().chain(&self.key_runs).copied());
        self.next_id.max(self.indexed_index) < NUMBER_MAX
            && files.all(|(id, bytes)| id < self.next_id && is_block_boundary(bytes))
            && self.segments.is_sorted_by(|a, b| a.id < b.id)
            && !self.checkpoints.is_empty()
            && self.checkpoints.iter().all(is_sound_checkpoint)
            && (self.checkpoints).is_sorted_by_key(|each| each.replay.position.segment)
    }

    /// Every file that it lists.
    pub fn names(&self) -> Vec<Name> {
        let segments = self.segments.iter().map(|segment| segment.name());
        let runs = self.runs.iter().map(|(id, _)| Name::Run(*id));
        let runs = runs.chain(self.key_runs.iter().map(|(id, _)| Name::Keys(*id)));
        let stored = self.checkpoints.iter().filter(|each| each.id != 0);
        let checkpoints = stored.map(|each| Name::Checkpoint(each.id));
        let mut names: Vec<_> = segments.chain(runs).chain(checkpoints).collect();
        names.sort_unstable();
        names
    }

    /// Reads one copy, and its sequence number.
    pub async fn read(dir: &Dir, copy: u64) -> Result<(u64, Self), OpenError> {
        let name = Name::Manifest(copy);
        let handle = dir.open(name, Access::Read).await?;
        let bytes = handle.read_range(0, handle.size().await?).await?;
        let sequence = dir.check_header(name, None, &bytes)?.id;
        let manifest = take_frame(sequence, &mut &bytes[FILE_HEADER_BYTES..])
            .and_then(Self::decode)
            .filter(Self::is_sound)
            .ok_or_else(|| dir.damage(name, FILE_HEADER_BYTES as u64, DamageKind::Contents))?;
        Ok((sequence, manifest))
    }

    /// Reads the newest valid copy. Returns its sequence number too, and the other copy's number
    /// if that one differs.
    pub async fn read_newest(dir: &Dir) -> Result<(u64, Self, Option<u64>), OpenError> {
        match (Self::read(dir, 0).await, Self::read(dir, 1).await) {
            (Ok((first, manifest)), Ok((second, _))) if first >= second => {
                Ok((first, manifest, (first > second).then_some(1)))
            }
            (Ok(_) | Err(OpenError::Damaged(_)), Ok((second, manifest))) => {
                Ok((second, manifest, Some(0)))
            }
            (Ok((first, manifest)), Err(OpenError::Damaged(_))) => Ok((first, manifest, Some(1))),
            (Ok(_) | Err(OpenError::Damaged(_)), Err(error)) | (Err(error), _) => Err(error),
        }
    }
}

/// The two copies, open for writing.
pub(crate) struct ManifestFiles {
    copies: Vec<Handle>,
    sequence: Cell<u64>,
    allocated_bytes: Cell<u64>,
}

impl ManifestFiles {
    pub async fn create(dir: &Dir, manifest: &Manifest) -> Result<Self, JobError> {
        let mut copies = Vec::new();
        for copy in 0..2 {
            copies.push(
                dir.create(Name::Manifest(copy), Access::WriteDurably)
                    .await?,
            );
        }
        let files = Self {
            copies,
            sequence: Cell::new(0),
            allocated_bytes: Cell::new(0),
        };
        files.write(dir, manifest).await?;
        dir.sync().await?;
        Ok(files)
    }

    /// Loads the manifest and makes both copies durably equal. Says whether they differed.
    pub async fn open(dir: &Dir) -> Result<(Self, Manifest, bool), OpenError> {
        for copy in 0..2 {
            match dir.open(Name::Manifest(copy), Access::Write).await {
                Ok(handle) => drop(sync_existing(&handle, 0).await?),
                Err(ReadError::Damaged(_)) => {}
                Err(error) => return Err(error.into()),
            }
        }
        let (sequence, manifest, behind) = Manifest::read_newest(dir).await?;
        let mut copies = Vec::new();
        let mut allocated_bytes = u64::MAX;
        for copy in 0..2 {
            let name = Name::Manifest(copy);
            let handle = match dir.open(name, Access::WriteDurably).await {
                Err(ReadError::Damaged(_)) => dir.create(name, Access::WriteDurably).await?,
                opened => opened?,
            };
            if behind == Some(copy) {
                handle.write(0, &encode(dir, sequence, &manifest)).await?;
            }
            allocated_bytes = allocated_bytes.min(handle.size().await?);
            copies.push(handle);
        }
        dir.sync().await?;
        let (sequence, allocated_bytes) = (Cell::new(sequence), Cell::new(allocated_bytes));
        Ok((
            Self {
                copies,
                sequence,
                allocated_bytes,
            },
            manifest,
            behind.is_some(),
        ))
    }

    pub fn bytes(&self) -> u64 {
        2 * self.allocated_bytes.get()
    }

    /// After [`JobError::Sync`] either the old or the new manifest may be the one on disk.
    pub async fn write(&self, dir: &Dir, manifest: &Manifest) -> Result<(), JobError> {
        self.write_or_wait(dir, manifest, || None).await
    }

    /// As [`Self::write`]. A copy that finds no space is written whole again after each pause that
    /// `wait` gives. It may be torn meanwhile, so the other must not be touched.
    pub async fn write_or_wait(
        &self,
        dir: &Dir,
        manifest: &Manifest,
        wait: impl Fn() -> Option<Task<()>>,
    ) -> Result<(), JobError> {
        self.sequence.set(self.sequence.get() + 1);
        let bytes = encode(dir, self.sequence.get(), manifest);
        if padded(bytes.len()) as u64 > self.allocated_bytes.get() {
            let wanted_bytes = padded(bytes.len() * 2) as u64;
            for copy in &self.copies {
                copy.allocate(wanted_bytes).await?;
            }
            self.allocated_bytes.set(wanted_bytes);
        }
        for copy in &self.copies {
            while let Err(error) = copy.write(0, &bytes).await {
                let pause = error.is_full().then(&wait).flatten();
                pause.ok_or(JobError::Sync(error))?.await;
            }
        }
        Ok(())
    }
}

fn encode(dir: &Dir, sequence: u64, manifest: &Manifest) -> Vec<u8> {
    let payload =
        postcard::to_stdvec(&(manifest, &manifest.progress)).expect("a manifest is plain data");
    let mut bytes = dir.header(Name::Manifest(0), sequence, 0);
    bytes.extend_from_slice(&frame_header(sequence, &payload));
    bytes.extend_from_slice(&payload);
    bytes
}

/// Waits for any writes that a killed process left in flight, makes what can be read durable, and
/// returns the file's size, which is at least `bytes_min`.
pub(crate) async fn sync_existing(handle: &Handle, bytes_min: u64) -> Result<u64, JobError> {
    let bytes = padded(handle.size().await?.max(bytes_min).max(1) as usize) as u64;
    match handle.allocate(bytes).await {
        Err(error) if !error.is_full() => return Err(error.into()),
        _ => handle.sync().await?,
    }
    Ok(handle.size().await?)
}
