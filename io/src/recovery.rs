//! Makes a new log, or rebuilds one from its files: load a checkpoint, replay the checksum chain
//! from there, and let [`crate::tail`] decide where it ends.
//!
//! Nothing is removed or cut until the whole lane has been found sound, and each step that writes
//! can be repeated after a crash.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;

use millrace_runtime::disk::{Access, BLOCK_BYTES};
use millrace_runtime::{Host, pace};

use crate::api::{Entry, HardState, LogOptions, Recovered, RecoveryCase, TornTail};
use crate::dir::{Dir, Name};
use crate::error::{DamageKind, IoError, OpenError};
use crate::format::{BLOCK, FlushHeader, Link, NUMBER_MAX, Position};
use crate::index::block_cache::BlockCache;
use crate::index::item::Item;
use crate::index::keys::pending::Pending;
use crate::index::keys::run::KeyRun;
use crate::index::recent::Recent;
use crate::index::run::Run;
use crate::index::spans::Spans;
use crate::limits::Limits;
use crate::liveness::Liveness;
use crate::manifest::{Checkpoint, Manifest, ManifestFiles, Origin, Version, sync_existing};
use crate::open_segment::{OpenSegment, first_segment};
use crate::owner::Owner;
use crate::read::traffic::ReadTraffic;
use crate::scan::Scanner;
use crate::shared::{Phase, Shared};
use crate::signals::Signals;
use crate::space::{RESERVE, Space};
use crate::unapplied::Unapplied;
use crate::writer::{Resume, Writer};
use crate::{checkpoint, tail};

/// What the caller gives to create or open a log.
pub(crate) struct OpenArgs {
    pub host: Rc<dyn Host>,
    pub dir: Dir,
    pub options: LogOptions,
    pub owner: Rc<dyn Owner>,
}

/// The state that `create` or `open` produces.
struct Parts {
    files: ManifestFiles,
    version: Version,
    next_id: u64,
    liveness: Vec<(u64, Rc<Liveness>)>,
    resume: Resume,
    recent: Recent,
    key_rows: Pending,
    reserve_bytes: u64,
}

impl OpenArgs {
    fn assemble(self, parts: Parts) -> Shared {
        let limits = Limits::new(&self.options);
        let signals = Rc::new(Signals::default());
        let writer = Writer::new(parts.resume, self.host.clone(), limits, signals.clone());
        Shared {
            read_traffic: ReadTraffic::new(self.options.memory_bytes),
            writer: RefCell::new(writer),
            host: self.host,
            dir: self.dir,
            options: self.options,
            limits,
            owner: self.owner,
            recent: RefCell::new(parts.recent),
            blocks: RefCell::new(BlockCache::new(
                limits.block_cache_bytes - limits.span_bytes,
            )),
            spans: RefCell::new(Spans::new(limits.span_bytes)),
            fences: RefCell::new(BlockCache::new(limits.fence_cache_bytes)),
            key_fences: RefCell::new(BlockCache::new(limits.fence_cache_bytes)),
            key_rows: RefCell::new(parts.key_rows),
            first_row_ahead: Cell::new(None),
            key_blocks: RefCell::new(BlockCache::new(limits.block_cache_bytes)),
            space: RefCell::new(Space::with_reserve(parts.reserve_bytes)),
            version: RefCell::new(Rc::new(parts.version)),
            liveness: RefCell::new(parts.liveness),
            manifest: parts.files,
            committing: Default::default(),
            next_id: Cell::new(parts.next_id),
            phase: Cell::new(Phase::Running),
            failure: Default::default(),
            tasks_running: Default::default(),
            signals,
            stats: Default::default(),
            is_cleaner_behind: Default::default(),
            cleaner_lag_bytes: Cell::new(0),
            suffix: Default::default(),
        }
    }

    pub async fn create(self) -> Result<(Shared, Recovered), OpenError> {
        let (dir, limits) = (&self.dir, Limits::new(&self.options));
        dir.make().await?;
        dir.wipe().await?;
        let (first, head) = first_segment(&*self.host, dir, &self.options, 1).await?;
        let version = Version {
            segments: vec![first.segment.clone()],
            checkpoints: vec![Checkpoint {
                replay: head,
                durable: head.position,
                ..Checkpoint::default()
            }],
            ..Version::default()
        };
        let parts = Parts {
            files: ManifestFiles::create(dir, &version.to_manifest(2)).await?,
            version,
            next_id: 2,
            liveness: Vec::new(),
            resume: Resume {
                segments: VecDeque::from([first]),
                head,
                hard_state: HardState::default(),
                last_index: 0,
                unapplied: Unapplied::default(),
                needs_proof: false,
            },
            recent: Recent::new(limits.tail_bytes),
            key_rows: Pending::default(),
            reserve_bytes: 0,
        };
        Ok((self.assemble(parts), Recovered::default()))
    }

    pub async fn open(
        self,
        note: impl AsyncFnOnce(TornTail) -> Result<(), IoError>,
    ) -> Result<(Shared, Recovered), OpenError> {
        let dir = &self.dir;
        let present = dir.list().await?;
        let (files, mut manifest, mended_manifest) = ManifestFiles::open(dir).await?;
        let is_missing = |name: &Name| {
            !matches!(name, Name::Checkpoint(_)) && present.binary_search(name).is_err()
        };
        if let Some(name) = manifest.names().into_iter().find(is_missing) {
            return Err(dir.damage(name, 0, DamageKind::Missing).into());
        }
        let mut runs = Vec::new();
        for (id, bytes) in &manifest.runs {
            runs.push(Rc::new(Run::load(dir, *id, *bytes).await?));
        }
        let mut key_runs = Vec::new();
        for (id, bytes) in &manifest.key_runs {
            key_runs.push(Rc::new(KeyRun::load(dir, *id, *bytes).await?));
        }

        let listed_checkpoints = manifest.checkpoints.len();
        let newest = manifest.checkpoints[listed_checkpoints - 1];
        let liveness = self.restore(&mut manifest).await?;
        let start = manifest.checkpoints[manifest.checkpoints.len() - 1];
        let replayed = self.open_segments(&manifest, start.replay.position).await?;
        let mut replay = Replay::new(&self, &start, manifest.indexed_index);
        let at = replay.follow(&replayed).await?;
        let (segments, end) = (&replayed[at..], replay.end);

        let tail = tail::search(segments, end.position, newest.durable).await?;
        if let Some(damage) = tail.damage(dir, segments, end) {
            return Err(damage.into());
        }
        // Only now is it known that no later flush voids the entries that these cover.
        replay.apply_through(
            newest.hard_state.commit.max(manifest.indexed_index),
            &replayed,
        )?;
        let needs_proof = replay.needs_proof_to > newest.durable.max(replay.vouched_to);
        let case = match tail.is_in_order(end) {
            None if needs_proof => RecoveryCase::Unproven,
            None => RecoveryCase::Proven,
            Some(true) => RecoveryCase::TornEntries,
            Some(false) => RecoveryCase::TornOutOfOrder,
        };
        let last_index =
            (replay.waiting.back()).map_or(replay.located.applied_index, |it| it.index);
        let mut next_id = manifest.next_id;
        if case >= RecoveryCase::TornEntries {
            note(tail.bound(segments, end, last_index).await?).await?;
            let after_torn = present
                .iter()
                .map(|name| if let Name::Torn(id) = name { id + 1 } else { 0 });
            next_id = after_torn.fold(next_id, u64::max);
            tail.cut(dir, segments, next_id).await?;
        }
        if manifest.checkpoints.len() != listed_checkpoints {
            files.write(dir, &manifest).await?;
        }
        let (leftovers_removed, reserve_bytes) = self.remove_leftovers(&manifest, &present).await?;

        let recovered = Recovered {
            hard_state: replay.hard_state,
            applied_index: replay.located.applied_index,
            applied_term: replay.located.applied_term,
            unapplied: replay.waiting.into(),
            case,
            used_older_checkpoint: start.id != newest.id,
            mended_manifest,
            replayed_entries: replay.applied_entries,
            leftovers_removed,
        };
        let resume = Resume {
            segments: segments.iter().cloned().collect(),
            head: end,
            hard_state: recovered.hard_state,
            last_index,
            unapplied: replay.located,
            needs_proof,
        };
        for segment in &manifest.segments {
            let is_filled = segment.origin != Origin::Log || segment.id < end.position.segment;
            segment
                .initialized_bytes
                .set(if is_filled { segment.bytes.get() } else { 0 });
        }
        let Manifest {
            indexed_index,
            unbroken_from,
            segments,
            checkpoints,
            progress,
            ..
        } = manifest;
        let version = Version {
            indexed_index,
            unbroken_from,
            segments,
            runs,
            key_runs,
            checkpoints,
            progress,
        };
        let parts = Parts {
            files,
            version,
            next_id,
            liveness,
            resume,
            recent: replay.recent,
            key_rows: replay.key_rows,
            reserve_bytes,
        };
        Ok((self.assemble(parts), recovered))
    }

    /// Gives the owner the newest sound checkpoint, and drops a damaged one from `manifest`.
    async fn restore(
        &self,
        manifest: &mut Manifest,
    ) -> Result<Vec<(u64, Rc<Liveness>)>, OpenError> {
        let mut liveness = Vec::new();
        for at in (0..manifest.checkpoints.len()).rev() {
            let Checkpoint { id, index, .. } = manifest.checkpoints[at];
            match checkpoint::load(&self.dir, &manifest.checkpoints[at]).await {
                Ok(contents) => {
                    for chunk in contents.chunks.into_iter().filter(|_| liveness.is_empty()) {
                        let file = self.dir.path_of(Name::Checkpoint(id));
                        self.owner
                            .restore(&chunk)
                            .map_err(|cause| OpenError::Owner { file, index, cause })?;
                        pace().await;
                    }
                    liveness.push((id, Rc::new(contents.liveness)));
                }
                Err(OpenError::Damaged(damage)) if manifest.checkpoints.len() > 1 => {
                    tracing::warn!(%damage, "carrying on with the other checkpoint");
                    manifest.checkpoints.remove(at);
                }
                Err(error) => return Err(error),
            }
        }
        Ok(liveness)
    }

    /// Opens the log's own segments from `start` on, and makes what they hold durable.
    async fn open_segments(
        &self,
        manifest: &Manifest,
        start: Position,
    ) -> Result<Vec<OpenSegment>, OpenError> {
        let mut segments = Vec::new();
        for segment in &manifest.segments {
            if segment.origin == Origin::Log && segment.id >= start.segment {
                let handle = self.dir.open(segment.name(), Access::WriteDurably).await?;
                let first_block = handle.read(0, BLOCK_BYTES).await?;
                self.dir
                    .check_header(segment.name(), Some(segment.id), &first_block)?;
                segment
                    .bytes
                    .set(sync_existing(&handle, segment.bytes.get()).await? / BLOCK * BLOCK);
                segments.push(OpenSegment {
                    segment: segment.clone(),
                    handle,
                });
            }
        }
        if segments
            .first()
            .is_none_or(|first| first.segment.id != start.segment)
        {
            return Err(self
                .dir
                .damage(Name::Manifest(0), 0, DamageKind::Contents)
                .into());
        }
        Ok(segments)
    }

    /// Removes the files that nothing lists. Returns how many, and the size of the reserve.
    async fn remove_leftovers(
        &self,
        manifest: &Manifest,
        present: &[Name],
    ) -> Result<(u64, u64), OpenError> {
        let (listed, mut removed, mut reserve_bytes) = (manifest.names(), 0, 0);
        for &name in present {
            if name == RESERVE {
                reserve_bytes = self.dir.open(name, Access::Write).await?.size().await?;
            } else if !matches!(name, Name::Manifest(_) | Name::Torn(_))
                && listed.binary_search(&name).is_err()
            {
                self.dir.remove(name).await?;
                removed += 1;
            }
        }
        Ok((removed, reserve_bytes))
    }
}

/// Follows the checksum chain, and applies entries as the flushes say that they are committed.
struct Replay<'a> {
    args: &'a OpenArgs,
    indexed_index: u64,
    end: Link,
    hard_state: HardState,
    /// The end of the last flush that had entries, or a new term or vote.
    needs_proof_to: Position,
    vouched_to: Position,
    waiting: VecDeque<Entry>,
    located: Unapplied,
    recent: Recent,
    key_rows: Pending,
    applied_entries: u64,
}

impl<'a> Replay<'a> {
    fn new(args: &'a OpenArgs, start: &Checkpoint, indexed_index: u64) -> Self {
        Self {
            args,
            indexed_index,
            end: start.replay,
            hard_state: start.hard_state,
            needs_proof_to: Position::default(),
            vouched_to: Position::default(),
            waiting: VecDeque::new(),
            located: Unapplied::after(start.index, start.term),
            recent: Recent::new(Limits::new(&args.options).tail_bytes),
            key_rows: Pending::default(),
            applied_entries: 0,
        }
    }

    /// Returns which of `segments` the chain ends in.
    async fn follow(&mut self, segments: &[OpenSegment]) -> Result<usize, OpenError> {
        for (at, open) in segments.iter().enumerate() {
            let mut scanner = Scanner::new(open.handle.clone(), &open.segment);
            let mut offset = if at == 0 {
                self.end.position.offset
            } else {
                BLOCK
            };
            while let Some(header) = scanner.header(offset).await?
                && header.start.previous == self.end.previous
                && let Some(entries) = scanner.entries(&header).await?
            {
                let indexes = entries.iter().map(|(_, entry)| entry.index);
                if !indexes.chain([NUMBER_MAX]).is_sorted_by(|a, b| a < b) {
                    let name = open.segment.name();
                    return Err((self.args.dir.damage(name, offset, DamageKind::Flush)).into());
                }
                self.take(&header, entries);
                self.apply_through(header.hard_state.commit, segments)?;
                offset = self.end.position.offset;
                pace().await;
            }
            if self.end.position.segment != open.segment.id {
                return Ok(at - 1);
            }
        }
        Ok(segments.len() - 1)
    }

    fn take(&mut self, header: &FlushHeader, entries: Vec<(Position, Entry)>) {
        let HardState { term, vote, .. } = header.hard_state;
        self.end = header.end();
        self.vouched_to = header.durable;
        if !entries.is_empty() || (term, vote) != (self.hard_state.term, self.hard_state.vote) {
            self.needs_proof_to = self.end.position;
        }
        (self.hard_state.term, self.hard_state.vote) = (term, vote);
        let (Some((_, first)), Some((_, last))) = (entries.first(), entries.last()) else {
            return;
        };
        if self
            .waiting
            .back()
            .is_some_and(|entry| entry.index >= first.index)
        {
            self.waiting.retain(|entry| entry.index < first.index);
            self.located
                .void_durably(first.index, header.start.position);
        }
        self.located.push_flush(header.start, last.index);
        for (position, entry) in entries {
            self.located.push_entry(entry.index, position);
            if entry.index > self.located.applied_index {
                self.waiting.push_back(entry);
            }
        }
    }

    fn apply_through(&mut self, commit: u64, segments: &[OpenSegment]) -> Result<(), OpenError> {
        self.hard_state.commit = self.hard_state.commit.max(commit);
        while let Some(entry) = self.waiting.pop_front_if(|entry| entry.index <= commit) {
            let position = self.located.apply(entry.index, entry.term);
            let open =
                &segments[segments.partition_point(|open| open.segment.id < position.segment)];
            open.segment.note_applied(entry.index);
            let place = self
                .args
                .owner
                .replay(&entry)
                .map_err(|cause| OpenError::Owner {
                    file: self.args.dir.path_of(open.segment.name()),
                    index: entry.index,
                    cause,
                })?;
            if let Some(place) = place.filter(|_| entry.index > self.indexed_index) {
                if !self.recent.admits(&place) {
                    let (dir, name) = (&self.args.dir, open.segment.name());
                    return Err(dir.damage(name, position.offset, DamageKind::Flush).into());
                }
                self.recent.insert(Item::of(&entry, place, position), None);
            }
            self.args.owner.take_rows(&mut |row| {
                if entry.index > self.indexed_index {
                    self.key_rows.insert(row);
                }
            });
            self.applied_entries += 1;
        }
        Ok(())
    }
}
