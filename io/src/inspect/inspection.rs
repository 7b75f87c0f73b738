//! Works out what is left of a lane: its state, and segment by segment its live entries. It only
//! reads, and holds the index of one segment at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use millrace_runtime::disk::BLOCK_BYTES;

use super::repairer::Repairer;
use super::report::{Finding, Loss, Report};
use super::salvage::Salvager;
use crate::api::Key;
use crate::checkpoint;
use crate::dir::{Dir, Name};
use crate::error::{DamageKind, OpenError, OwnerError, ReadError};
use crate::format::{BLOCK, Position};
use crate::index::cursor::{Cursor, Source};
use crate::index::item::Item;
use crate::index::keys::cursor::RunReader;
use crate::index::keys::row::KeyRow;
use crate::index::keys::run::KeyRun;
use crate::index::run::{Fence, Run};
use crate::liveness::Liveness;
use crate::manifest::{Checkpoint, Manifest, Origin, Segment};

/// Marks the `stream_bytes` of an item that was made again from its entry, and counts that alone.
pub(super) const OWN_BYTES: u64 = 1 << 63;

/// A byte of a file.
pub(super) type FileOffset = (Name, u64);

pub(super) struct Inspection<'a> {
    pub dir: &'a Dir,
    pub repairer: &'a dyn Repairer,
    pub manifest: Manifest,
    /// Its index, term and hard state follow the replay. Its replay position is where that began.
    pub checkpoint: Checkpoint,
    /// Where the log ends.
    pub end: Position,
    /// The items of the replayed entries, by segment.
    pub replayed: BTreeMap<u64, Vec<Item>>,
    pub replayed_rows: Vec<KeyRow>,
    /// The runs of the key index whose summaries can be read, and whether each is sound.
    pub key_runs: Vec<(Rc<KeyRun>, bool)>,
    /// If the key index is damaged: the rows of the segment that was examined last.
    pub remade_rows: Vec<KeyRow>,
    is_key_index_damaged: bool,
    pub liveness: Liveness,
    pub has_lost_state: bool,
    runs: Vec<Rc<Run>>,
    is_index_damaged: bool,
    findings: BTreeMap<FileOffset, (DamageKind, Vec<Loss>)>,
    /// Live items whose entries cannot be read.
    lost: BTreeMap<Key, FileOffset>,
    report: Report,
}

impl<'a> Inspection<'a> {
    /// Reads the manifest, the indexes and the checkpoints. The log is still to be replayed.
    pub async fn load(dir: &'a Dir, repairer: &'a dyn Repairer) -> Result<Self, OpenError> {
        let mut inspection = Self {
            dir,
            repairer,
            manifest: Manifest::read_newest(dir).await?.1,
            checkpoint: Checkpoint::default(),
            end: Position::default(),
            replayed: BTreeMap::new(),
            replayed_rows: Vec::new(),
            key_runs: Vec::new(),
            remade_rows: Vec::new(),
            is_key_index_damaged: false,
            liveness: Liveness::default(),
            has_lost_state: false,
            runs: Vec::new(),
            is_index_damaged: false,
            findings: BTreeMap::new(),
            lost: BTreeMap::new(),
            report: Report::default(),
        };
        for copy in 0..2 {
            inspection.note_if_damaged(Name::Manifest(copy), Manifest::read(dir, copy).await)?;
        }
        for (id, bytes) in inspection.manifest.runs.clone() {
            inspection.load_run(id, bytes).await?;
        }
        for (id, bytes) in inspection.manifest.key_runs.clone() {
            inspection.load_key_run(id, bytes).await?;
        }
        inspection.restore().await?;

        Ok(inspection)
    }

    pub fn note(&mut self, site: FileOffset, kind: DamageKind) -> FileOffset {
        self.findings.entry(site).or_insert((kind, Vec::new()));
        site
    }

    pub fn note_loss(&mut self, site: FileOffset, loss: Loss) {
        self.findings
            .get_mut(&site)
            .expect("it was noted")
            .1
            .push(loss);
    }

    pub fn owner_error(&self, index: u64, cause: OwnerError) -> OpenError {
        OpenError::Owner {
            file: self.dir.path.clone(),
            index,
            cause,
        }
    }

    /// Carries on past entries of unknown content.
    pub fn skip_lost_entries(&mut self) -> Result<(), OpenError> {
        self.report.has_unknown_losses = true;
        self.repairer
            .skip_lost_entries()
            .map_err(|cause| self.owner_error(self.checkpoint.index + 1, cause))
    }

    /// Turns damage to the file `name` into a finding.
    fn note_if_damaged<T>(
        &mut self,
        name: Name,
        result: Result<T, impl Into<OpenError>>,
    ) -> Result<Option<T>, OpenError> {
        match result.map_err(Into::into) {
            Err(OpenError::Damaged(damage)) => {
                self.note((name, damage.position), damage.kind);
                self.is_index_damaged |= matches!(name, Name::Run(_));
                self.is_key_index_damaged |= matches!(name, Name::Keys(_));
                Ok(None)
            }
            result => result.map(Some),
        }
    }

    async fn load_run(&mut self, id: u64, bytes: u64) -> Result<(), OpenError> {
        let Some(run) =
            self.note_if_damaged(Name::Run(id), Run::load(self.dir, id, bytes).await)?
        else {
            return Ok(());
        };
        let run = Rc::new(run);
        let mut cursor = Cursor::new(
            Source::Disk(self.dir),
            std::slice::from_ref(&run),
            Cursor::ALL,
        );
        while !matches!(
            self.note_if_damaged(Name::Run(id), cursor.next(&|_| true).await)?,
            Some(None)
        ) {}
        self.runs.push(run);
        Ok(())
    }

    async fn load_key_run(&mut self, id: u64, bytes: u64) -> Result<(), OpenError> {
        let (name, findings) = (Name::Keys(id), self.findings.len());
        let Some(run) = self.note_if_damaged(name, KeyRun::load(self.dir, id, bytes).await)? else {
            return Ok(());
        };
        let run = Rc::new(run);
        let mut reader = RunReader::new(run.clone());
        while !matches!(
            self.note_if_damaged(name, reader.next(self.dir).await)?,
            Some(None)
        ) {
            self.note_if_damaged(name, reader.check_filter(self.dir).await)?;
        }
        self.key_runs.push((run, self.findings.len() == findings));
        Ok(())
    }

    async fn restore(&mut self) -> Result<(), OpenError> {
        let mut is_restored = false;
        for each in self.manifest.checkpoints.clone().into_iter().rev() {
            let loaded = self.note_if_damaged(
                Name::Checkpoint(each.id),
                checkpoint::load(self.dir, &each).await,
            )?;
            if let Some(contents) = loaded.filter(|_| !is_restored) {
                for chunk in contents.chunks {
                    self.repairer
                        .restore(&chunk)
                        .map_err(|cause| self.owner_error(each.index, cause))?;
                }
                (self.checkpoint, is_restored) = (each, true);
            }
        }
        if !is_restored {
            self.checkpoint.replay.position = Position {
                segment: self.manifest.unbroken_from.max(1),
                offset: BLOCK,
            };
            // A log that still has its first segment, and all since, can do without a checkpoint.
            let first = self.manifest.segments.first();
            self.has_lost_state =
                self.manifest.unbroken_from > 0 || first.is_none_or(|first| first.id != 1);
            if self.has_lost_state {
                self.skip_lost_entries()?;
            }
        }
        Ok(())
    }

    /// Visits, in key order, the items in the sound blocks that are `wanted`.
    async fn walk(
        &self,
        wanted: &dyn Fn(&Fence) -> bool,
        mut visit: impl FnMut(&Item),
    ) -> Result<(), OpenError> {
        let mut cursor = Cursor::new(Source::Disk(self.dir), &self.runs, Cursor::ALL);
        loop {
            match cursor.next(wanted).await {
                Ok(Some(items)) => items.iter().for_each(&mut visit),
                Ok(None) => return Ok(()),
                Err(ReadError::Damaged(_)) => {}
                Err(error) => return Err(error.into()),
            }
        }
    }

    fn is_live(&self, item: &Item) -> bool {
        !self
            .liveness
            .is_dead(item.place.stream, item.place.last_offset)
    }

    /// Reads one segment. Returns the items of its live, sound entries in the order they lie in,
    /// and whether it is damaged.
    pub async fn examine(&mut self, segment: &Segment) -> Result<(Vec<Item>, bool), OpenError> {
        let (name, only) = (segment.name(), BTreeSet::from([segment.id]));
        let replayed = self.replayed.remove(&segment.id).unwrap_or_default();
        let mut expected: BTreeMap<_, _> = replayed
            .into_iter()
            .map(|item| (item.position, item))
            .collect();
        self.walk(&|fence| fence.touches(&only), |item| {
            if item.position.segment == segment.id {
                expected.insert(item.position, *item);
            }
        })
        .await?;

        let mut kept = Vec::new();
        self.remade_rows.clear();
        if let Some(mut salvager) =
            self.note_if_damaged(name, Salvager::open(self.dir, segment, 0).await)?
        {
            let first_block = salvager.handle.read(0, BLOCK_BYTES).await?;
            self.note_if_damaged(
                name,
                self.dir.check_header(name, Some(segment.id), &first_block),
            )?;
            let is_logged = segment.origin == Origin::Log;
            while let Some(region) = salvager
                .next()
                .await?
                .filter(|region| !is_logged || region.start < self.end)
            {
                let is_used =
                    !region.is_trailing || expected.range(region.start..).next().is_some();
                if let Some((offset, kind)) = region.fault.filter(|_| is_used) {
                    self.note((name, offset), kind);
                    // The index could have said what was here.
                    self.report.has_unknown_losses |= self.is_index_damaged;
                }
                for (position, entry) in region.sound() {
                    let may_be_unindexed = self.is_index_damaged && !region.is_trailing;
                    let remade = || {
                        let mut place = self
                            .repairer
                            .span(entry)
                            .filter(|_| may_be_unindexed)?
                            .place;
                        place.stream_bytes |= OWN_BYTES;
                        Some(Item::of(entry, place, position))
                    };
                    let item = expected.remove(&position).or_else(remade);
                    if let Some(item) = item.filter(|item| self.is_live(item)) {
                        kept.push(item);
                        if self.is_key_index_damaged {
                            self.repairer.rows(entry, &mut self.remade_rows);
                        }
                    }
                }
            }
        } else {
            self.report.has_unknown_losses |= self.is_index_damaged;
        }
        for item in expected.into_values() {
            let offset = item.position.offset;
            let site = match self.findings.range((name, 0)..=(name, offset)).next_back() {
                Some((site, _)) => *site,
                None => self.note((name, offset), DamageKind::Entry),
            };
            if self.is_live(&item) {
                self.repairer.advance_past(&item.place);
                self.lost.insert(item.key(), site);
            }
        }
        self.report.segments += 1;
        self.report.live_entries += kept.len() as u64;
        self.report.live_bytes += kept.iter().map(Item::stored_bytes).sum::<u64>();
        Ok((
            kept,
            self.findings
                .range((name, 0)..=(name, u64::MAX))
                .next()
                .is_some(),
        ))
    }

    /// Call it once every segment has been examined.
    pub async fn report(mut self) -> Result<Report, OpenError> {
        // A lost entry began where the one before it in its stream ended.
        let (mut losses, mut before) = (Vec::new(), None::<Key>);
        let streams: BTreeSet<u64> = self.lost.keys().map(|(stream, _)| *stream).collect();
        let wanted = |fence: &Fence| {
            streams
                .range(fence.first.0..=fence.last.stream)
                .next()
                .is_some()
        };
        self.walk(&wanted, |item| {
            let (stream, last_offset) = item.key();
            if let Some(site) = self
                .lost
                .get(&item.key())
                .filter(|_| before != Some(item.key()))
            {
                let first_offset = before
                    .filter(|before| before.0 == stream)
                    .map_or(0, |before| before.1 + 1);
                losses.push((
                    *site,
                    Loss {
                        stream,
                        first_offset,
                        last_offset,
                    },
                ));
            }
            before = Some(item.key());
        })
        .await?;
        for (site, loss) in losses {
            self.note_loss(site, loss);
        }
        for ((name, position), (kind, losses)) in self.findings {
            let (damage, losses) = (
                self.dir.damage(name, position, kind),
                merge_losses(losses, &self.liveness),
            );
            self.report.findings.push(Finding { damage, losses });
        }
        Ok(Report {
            has_lost_state: self.has_lost_state,
            ..self.report
        })
    }
}

/// Leaves out what was dead anyway, and joins neighbours.
fn merge_losses(mut losses: Vec<Loss>, liveness: &Liveness) -> Vec<Loss> {
    losses.retain(|loss| !liveness.is_dead(loss.stream, loss.last_offset));
    for loss in &mut losses {
        loss.first_offset = loss.first_offset.max(
            liveness
                .rule(loss.stream)
                .map_or(0, |rule| rule.start_offset),
        );
    }
    losses.sort_unstable();
    losses.dedup_by(|next, kept| {
        let joins = next.stream == kept.stream && next.first_offset <= kept.last_offset + 1;
        if joins {
            kept.last_offset = kept.last_offset.max(next.last_offset);
        }
        joins
    });
    losses
}
