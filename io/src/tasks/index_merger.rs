//! The tasks that merge runs of like size, so that a look-up touches few files, and that drop the
//! items of segments which are gone.
//!
//! Only they remove runs. One takes the small runs and one the large, so a long merge never lets
//! new runs pile up.

use std::collections::BTreeSet;
use std::rc::Rc;

use crate::claims::MergeClaim;
use crate::dir::Name;
use crate::error::JobError;
use crate::index::cursor::{Cursor, Source};
use crate::index::run::{Fence, Run, RunWriter};
use crate::manifest::Version;
use crate::shared::Shared;

const FAN_IN: usize = 8;
const FAN_IN_MAX: usize = 32;
const LARGE_BLOCKS: usize = 512;

/// The runs to replace next, if any.
fn choose(version: &Version, is_eligible: impl Fn(&Run) -> bool, may_write: bool) -> Vec<Rc<Run>> {
    let eligible = || version.runs.iter().filter(|run| is_eligible(run));
    let live_items = |run: &Run| -> u64 {
        run.segments
            .iter()
            .filter(|(id, _)| version.segment(**id).is_some())
            .map(|(_, items)| items)
            .sum()
    };
    let dead: Vec<_> = eligible()
        .filter(|run| live_items(run) == 0)
        .cloned()
        .collect();
    if !dead.is_empty() || !may_write {
        return dead;
    }
    let tier = |run: &Run| run.fences.len().max(1).ilog(FAN_IN);
    for level in 0..=eligible().map(|run| tier(run)).max().unwrap_or(0) {
        let peers: Vec<_> = eligible()
            .filter(|run| tier(run) == level)
            .take(FAN_IN_MAX)
            .cloned()
            .collect();
        if peers.len() >= FAN_IN {
            return peers;
        }
    }
    let is_sparse =
        |run: &&Rc<Run>| tier(run) > 0 && 2 * live_items(run) < run.segments.values().sum();
    eligible().find(is_sparse).into_iter().cloned().collect()
}

async fn merge(shared: &Shared, inputs: &[Rc<Run>], id: u64) -> Result<(), JobError> {
    let mut output = RunWriter::new(&shared.dir, id);
    // One view of the segments for the whole merge, or a moved entry could be kept twice.
    let segments: BTreeSet<u64> = {
        let version = shared.version();
        let used = inputs.iter().flat_map(|run| run.segments.keys().copied());
        used.filter(|id| version.segment(*id).is_some()).collect()
    };
    let wanted = |fence: &Fence| fence.touches(&segments);
    let mut cursor = Cursor::new(Source::Disk(&shared.dir), inputs, Cursor::ALL);
    let mut live = Vec::new();
    while let Some(items) = cursor.next(&wanted).await? {
        live.clear();
        live.extend(
            items
                .iter()
                .filter(|item| segments.contains(&item.position.segment)),
        );
        output.extend(&live).await?;
        shared.pace().await?;
    }
    let run = output.finish().await?;
    if run.is_some() {
        shared.dir.sync().await?;
    }
    shared
        .commit(|version| {
            version
                .runs
                .retain(|run| inputs.iter().all(|input| input.id != run.id));
            version.runs.extend(run.map(Rc::new));
        })
        .await?;
    shared.count(|stats| stats.merges += 1);
    Ok(())
}

pub(crate) async fn run(shared: Rc<Shared>, takes_large: bool) {
    // Damaged runs are skipped until the next open. Bounded by the number of runs.
    let mut damaged = BTreeSet::new();
    while !shared.is_halted() {
        let is_eligible = |run: &Run| {
            (run.fences.len() >= LARGE_BLOCKS) == takes_large && !damaged.contains(&run.id)
        };
        let may_write = !(takes_large && shared.space.borrow().is_full);
        let inputs = choose(&shared.version(), is_eligible, may_write);
        let is_live = |run: &&Rc<Run>| {
            (run.segments.keys()).any(|id| shared.version.borrow().segment(*id).is_some())
        };
        let bytes = inputs.iter().filter(is_live).map(|run| run.bytes).sum();
        let Some(_claim) = MergeClaim::new(&shared, bytes).filter(|_| !inputs.is_empty()) else {
            shared.signals.index_mergers[usize::from(takes_large)]
                .take()
                .await;
            continue;
        };
        let id = shared.new_id();
        if let Err(error) = merge(&shared, &inputs, id).await {
            if let JobError::Damaged(damage) = &error {
                let ids = inputs.iter().map(|run| run.id);
                damaged.extend(ids.filter(|id| shared.dir.path_of(Name::Run(*id)) == damage.file));
            }
            shared.discard(Name::Run(id)).await;
            shared.back_off("merge index runs", error).await;
        }
    }
}
