//! Rebuilds a damaged lane around what can be read.
//!
//! Sound sealed segments stay. The live entries of the others are copied, the index is made anew,
//! and the log starts again from one new checkpoint. All of it takes effect in one commit of the
//! manifest, so a repair that is cut short has changed nothing.

use std::rc::Rc;

use millrace_runtime::Host;

use super::inspection::OWN_BYTES;
use super::repairer::Repairer;
use super::replay::load_and_replay;
use super::report::Report;
use super::salvage::Salvager;
use super::target::Target;
use crate::api::{HardState, StreamPosition};
use crate::builder::Builder;
use crate::checkpoint;
use crate::dir::{Dir, Name};
use crate::error::{DamageKind, OpenError, ReadError};
use crate::index::cursor::{Cursor, Source};
use crate::index::item::Item;
use crate::index::keys::cursor::RunReader;
use crate::index::keys::run::KeyRun;
use crate::index::run::{Run, RunWriter};
use crate::limits::Limits;
use crate::liveness::Liveness;
use crate::manifest::{Checkpoint, ManifestFiles, Origin, Segment, Version};
use crate::open_segment::first_segment;

/// Far more terms than the lost part of a log can have held, so that none is used twice.
const TERM_LEAP: u64 = 1000;

/// Makes the lane sound, and reports what was wrong with it and what is gone. The damaged files are
/// removed. It needs room for a copy of their live entries and of the index.
pub async fn repair(
    target: &Target,
    host: Rc<dyn Host>,
    repairer: &dyn Repairer,
) -> Result<Report, OpenError> {
    let dir = &target.open_dir();
    let mut inspection = load_and_replay(dir, repairer).await?;
    let (old, mut checkpoint) = (inspection.manifest.clone(), inspection.checkpoint);
    let mut builder = Builder::new(host.clone(), Limits::new(&target.options), old.next_id);
    let mut version = Version {
        indexed_index: checkpoint.index,
        progress: old.progress.clone(),
        ..Version::default()
    };
    for (run, is_sound) in std::mem::take(&mut inspection.key_runs) {
        if is_sound {
            version.key_runs.push(run);
        } else {
            copy_rows(dir, run, &mut builder).await?;
        }
    }
    let replayed_rows = std::mem::take(&mut inspection.replayed_rows);
    builder.add_rows(dir, replayed_rows).await?;
    for segment in &old.segments {
        let (items, is_damaged) = inspection.examine(segment).await?;
        let remade_rows = std::mem::take(&mut inspection.remade_rows);
        builder.add_rows(dir, remade_rows).await?;
        let is_unsealed =
            segment.origin == Origin::Log && segment.id >= checkpoint.replay.position.segment;
        if is_damaged || is_unsealed {
            copy(dir, segment, &items, &inspection.liveness, &mut builder).await?;
        } else {
            version.segments.push(segment.clone());
            for item in items {
                builder.index(dir, item).await?;
            }
        }
    }
    let mut last_rows = Vec::new();
    repairer.last_rows(&mut last_rows);
    builder.add_rows(dir, last_rows).await?;
    let report = inspection.report().await?;

    let (run_id, checkpoint_id, segment_id) =
        (builder.new_id(), builder.new_id(), builder.new_id());
    let next_id = builder.finish(dir, &mut version).await?;
    version.runs = Vec::from_iter(
        join_runs(dir, &version.runs, run_id, repairer)
            .await?
            .map(Rc::new),
    );
    let frozen = repairer.freeze();
    let mut state = checkpoint::begin(dir, checkpoint_id, &frozen.liveness.await).await?;
    for chunk in frozen.chunks {
        state.put_frame(checkpoint_id, &chunk).await?;
    }
    let bytes = state.finish().await?;
    let (first, replay) = first_segment(&*host, dir, &target.options, segment_id).await?;
    version.add_segment(first.segment);
    version.unbroken_from = segment_id;
    let terms = old.checkpoints.iter().map(|each| each.hard_state.term);
    let term = terms.fold(checkpoint.hard_state.term.max(checkpoint.term), u64::max);
    checkpoint.hard_state = HardState {
        term: term.saturating_add(TERM_LEAP),
        commit: checkpoint.index,
        ..checkpoint.hard_state
    };
    version.checkpoints.push(Checkpoint {
        id: checkpoint_id,
        bytes,
        replay,
        durable: replay.position,
        ..checkpoint
    });

    let manifest = version.to_manifest(next_id);
    ManifestFiles::open(dir)
        .await?
        .0
        .write(dir, &manifest)
        .await?;
    let listed = manifest.names();
    for name in dir.list().await? {
        if matches!(
            name,
            Name::Segment(_) | Name::Run(_) | Name::Keys(_) | Name::Checkpoint(_)
        ) && listed.binary_search(&name).is_err()
        {
            dir.remove(name).await?;
        }
    }
    Ok(report)
}

/// Keeps the rows in the sound blocks of a damaged run.
async fn copy_rows(dir: &Dir, run: Rc<KeyRun>, builder: &mut Builder) -> Result<(), OpenError> {
    let mut reader = RunReader::new(run);
    loop {
        match reader.next(dir).await {
            Ok(Some(rows)) => builder.add_rows(dir, rows).await?,
            Ok(None) => return Ok(()),
            Err(ReadError::Damaged(_)) => {}
            Err(error) => return Err(error.into()),
        }
    }
}

async fn copy(
    dir: &Dir,
    segment: &Segment,
    items: &[Item],
    liveness: &Liveness,
    builder: &mut Builder,
) -> Result<(), OpenError> {
    let mut items = items.iter().peekable();
    if items.peek().is_some() {
        let mut salvager = Salvager::open(dir, segment, 0).await?;
        while items.peek().is_some()
            && let Some(region) = salvager.next().await?
        {
            for (position, entry) in region.sound() {
                if let Some(item) = items.next_if(|item| item.position == position) {
                    builder
                        .add(dir, liveness, item.place, entry.clone())
                        .await?;
                }
            }
        }
    }
    // It was readable a moment ago. Stop, rather than lose it silently.
    match items.next() {
        Some(item) => Err(dir
            .damage(segment.name(), item.position.offset, DamageKind::Entry)
            .into()),
        None => Ok(()),
    }
}

/// Makes one run of many. On the way it works out each stream's sizes where they were lost, and
/// advances the repairer past every entry.
async fn join_runs(
    dir: &Dir,
    runs: &[Rc<Run>],
    id: u64,
    repairer: &dyn Repairer,
) -> Result<Option<Run>, OpenError> {
    let (mut output, mut before) = (RunWriter::new(dir, id), None::<StreamPosition>);
    let mut cursor = Cursor::new(Source::Disk(dir), runs, Cursor::ALL);
    while let Some(items) = cursor.next(&|_| true).await? {
        for mut item in items.iter().copied() {
            let place = &mut item.place;
            let floor_bytes = match before.filter(|before| before.stream == place.stream) {
                Some(before) => before.stream_bytes,
                None => repairer
                    .extent(place.stream)
                    .map_or(0, |reach| reach.start_bytes),
            };
            place.stream_bytes = match place.stream_bytes.checked_sub(OWN_BYTES) {
                Some(own_bytes) => floor_bytes + own_bytes,
                None => place.stream_bytes.max(floor_bytes),
            };
            repairer.advance_past(place);
            before = Some(*place);
            output.extend(&[item]).await?;
        }
    }
    Ok(output.finish().await?)
}
