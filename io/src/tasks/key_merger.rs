//! The tasks that merge runs of the key index, and drop the rows that are no longer wanted. As with
//! the index of offsets, one takes the small runs and one the large.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use millrace_runtime::pace;

use crate::claims::MergeClaim;
use crate::compaction::Progress;
use crate::dir::Name;
use crate::error::JobError;
use crate::index::keys::cursor::KeyCursor;
use crate::index::keys::row::{KeyRow, RowKind};
use crate::index::keys::run::{KeyRun, KeyRunWriter, StreamRows};
use crate::liveness::Liveness;
use crate::manifest::Version;
use crate::shared::Shared;

/// Low, since a look-up asks every run.
const FAN_IN: usize = 4;
const FAN_IN_MAX: usize = 16;
/// Where a tier begins, so that no tier is split between the tasks.
const LARGE_BLOCKS: usize = FAN_IN.pow(6);

/// Decides which rows to keep, from a checkpoint that is at least as new as every run.
struct RowFilter {
    liveness: Rc<Liveness>,
    progress: Rc<BTreeMap<u64, Progress>>,
}

impl RowFilter {
    fn new(shared: &Shared, version: &Version) -> Option<Self> {
        let newer = Some(version.newer()).filter(|newer| newer.index >= version.indexed_index)?;
        let known = shared.liveness.borrow();
        let (_, liveness) = known.iter().find(|(id, _)| *id == newer.id)?;
        Some(Self {
            liveness: liveness.clone(),
            progress: version.progress.clone(),
        })
    }

    /// `next` is the row after it.
    fn keeps(&self, row: &KeyRow, next: Option<&KeyRow>) -> bool {
        let next = next.filter(|next| next.has_key_of(row));
        if next.is_some_and(|next| next.order == row.order) {
            return false;
        }
        let Some(rule) = self.liveness.rule(row.stream) else {
            return !self.liveness.is_dead(row.stream, row.offset);
        };
        let Some(next) = next else {
            return row.kind == RowKind::Head || row.offset >= rule.start_offset;
        };
        let progress = self.progress.get(&row.stream);
        let is_compacted = next.kind == RowKind::Record
            && progress.is_some_and(|progress| next.offset < progress.clean_offset);
        row.offset >= rule.start_offset && !is_compacted
    }

    /// Works out about how many of a run's rows have died, taking their offsets to be evenly
    /// spread. It is all of them only if that is certain.
    async fn judge(&self, run: &Rc<KeyRun>) -> Candidate {
        let of_stream = |(stream, counts): (&u64, &StreamRows)| match self.liveness.rule(*stream) {
            None if self.liveness.is_dead(*stream, 0) => counts.rows,
            None => 0,
            Some(rule) => {
                let span = u128::from(counts.offset_max.saturating_sub(counts.offset_min)) + 1;
                let passed = u128::from(rule.start_offset.saturating_sub(counts.offset_min));
                (u128::from(counts.trimmable_rows) * passed.min(span) / span) as u64
            }
        };
        let (mut rows, mut dead_rows) = (0, 0);
        for (count, stream) in (1..).zip(&run.summary.streams) {
            rows += stream.1.rows;
            dead_rows += of_stream(stream);
            if count % 256 == 0 {
                pace().await;
            }
        }
        Candidate {
            run: run.clone(),
            rows,
            dead_rows,
        }
    }
}

#[derive(Clone)]
struct Candidate {
    run: Rc<KeyRun>,
    rows: u64,
    dead_rows: u64,
}

impl Candidate {
    fn is_dead(&self) -> bool {
        self.dead_rows == self.rows
    }
}

/// The runs to replace next, if any.
fn choose(runs: &[Candidate], may_write: bool) -> Vec<Candidate> {
    let dead = Vec::from_iter(runs.iter().filter(|run| run.is_dead()).cloned());
    if !dead.is_empty() || !may_write {
        return dead;
    }
    let tier = |it: &Candidate| it.run.blocks().max(1).ilog(FAN_IN);
    for level in 0..=runs.iter().map(tier).max().unwrap_or(0) {
        let peers = runs.iter().filter(|run| tier(run) == level);
        let peers: Vec<_> = peers.take(FAN_IN_MAX).cloned().collect();
        if peers.len() >= FAN_IN {
            return peers;
        }
    }
    let is_sparse = |run: &&Candidate| tier(run) > 0 && 2 * run.dead_rows > run.rows;
    runs.iter().find(is_sparse).into_iter().cloned().collect()
}

async fn merge(
    shared: &Shared,
    filter: &RowFilter,
    inputs: &[Candidate],
    id: u64,
) -> Result<(), JobError> {
    let (dir, mut output) = (&shared.dir, KeyRunWriter::new(&shared.dir, id));
    let live = inputs.iter().filter(|input| !input.is_dead());
    let mut cursor = KeyCursor::new(&Vec::from_iter(live.map(|input| input.run.clone())));
    // A row is judged once the next is known.
    let (mut previous, mut kept) = (None::<KeyRow>, Vec::new());
    loop {
        let rows = cursor.next(dir).await?;
        if rows.is_empty() {
            break;
        }
        kept.clear();
        for row in &rows {
            kept.extend(
                previous
                    .replace(*row)
                    .filter(|previous| filter.keeps(previous, Some(row))),
            );
        }
        output.extend(dir, &kept).await?;
        shared.pace().await?;
    }
    let last = previous.filter(|previous| filter.keeps(previous, None));
    output.extend(dir, last.as_slice()).await?;
    let run = output.finish(dir).await?;
    if run.is_some() {
        dir.sync().await?;
    }
    shared
        .commit(|version| {
            let is_kept = |run: &Rc<KeyRun>| inputs.iter().all(|input| input.run.id != run.id);
            version.key_runs.retain(is_kept);
            version.key_runs.extend(run.map(Rc::new));
        })
        .await?;
    shared.count(|stats| stats.merges += 1);
    Ok(())
}

pub(crate) async fn run(shared: Rc<Shared>, takes_large: bool) {
    // Damaged runs are skipped until the next open. Bounded by the number of runs.
    let mut damaged = BTreeSet::new();
    while !shared.is_halted() {
        let is_eligible = |run: &&Rc<KeyRun>| {
            (run.blocks() >= LARGE_BLOCKS) == takes_large && !damaged.contains(&run.id)
        };
        let may_write = !(takes_large && shared.space.borrow().is_full);
        let version = shared.version();
        let filter = RowFilter::new(&shared, &version);
        let eligible = Vec::from_iter(version.key_runs.iter().filter(is_eligible).cloned());
        // A version keeps its files from being removed.
        drop(version);
        let mut candidates = Vec::new();
        for (run, filter) in eligible.into_iter().zip(filter.iter().cycle()) {
            candidates.push(filter.judge(&run).await);
        }
        let work = Some(choose(&std::mem::take(&mut candidates), may_write))
            .filter(|inputs| !inputs.is_empty())
            .zip(filter);
        let claim = work.as_ref().and_then(|(inputs, _)| {
            let live = inputs.iter().filter(|input| !input.is_dead());
            MergeClaim::new(&shared, live.map(|input| input.run.bytes).sum())
        });
        let Some(((inputs, filter), _claim)) = work.zip(claim) else {
            let signal = &shared.signals.key_mergers[usize::from(takes_large)];
            signal.take().await;
            continue;
        };
        let id = shared.new_id();
        if let Err(error) = merge(&shared, &filter, &inputs, id).await {
            if let JobError::Damaged(damage) = &error {
                let ids = inputs.iter().map(|input| input.run.id);
                damaged.extend(ids.filter(|id| shared.dir.path_of(Name::Keys(*id)) == damage.file));
            }
            shared.discard(Name::Keys(id)).await;
            shared.back_off("merge runs of the key index", error).await;
        }
    }
}
