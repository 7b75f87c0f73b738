//! Replaces segments with copies of their live entries, sorted by stream, in one output for each
//! class of expiry. Segments with nothing live are dropped without being read.
//!
//! The order is: sync the outputs and their run, commit the manifest, release the inputs. A crash
//! before the commit leaves only leftovers; releasing first would lose the entries.

use std::collections::BTreeSet;
use std::rc::Rc;

use super::chunk::{Chunk, share_disk};
use super::ledger::{Account, Ledger, runs_of};
use super::pass::Pass;
use crate::claims;
use crate::dir::Name;
use crate::error::{JobError, ReadError};
use crate::index::cursor::{Cursor, Source};
use crate::index::item::Item;
use crate::index::run::{Fence, Run, RunWriter};
use crate::output::{Finished, Outputs};
use crate::shared::Shared;

struct Copier<'a> {
    shared: &'a Shared,
    outputs: Outputs,
    run: RunWriter<'a>,
    /// The files to remove if the copy is given up.
    made: &'a mut Vec<Name>,
}

impl Copier<'_> {
    async fn copy(
        &mut self,
        chunk: &mut Chunk,
        ledger: &mut Ledger,
        pass: &mut Option<&mut Pass>,
    ) -> Result<(), JobError> {
        let shared = self.shared;
        for (mut item, mut entry) in chunk.read(shared, ledger).await? {
            shared.pace().await?;
            if let Some(pass) = pass
                && !pass.filter(shared, &item, &mut entry).await
            {
                continue;
            }
            let identify = || {
                let id = shared.new_id();
                self.made.push(Name::Segment(id));
                (id, shared.host.random())
            };
            let (rule, started) = (ledger.liveness.rule(item.place.stream), shared.host.now());
            item.data_bytes = entry.data.len() as u32;
            let (position, wrote) = self
                .outputs
                .push(&shared.dir, rule, entry, identify)
                .await?;
            if wrote {
                share_disk(shared, started).await;
            }
            self.run.extend(&[Item { position, ..item }]).await?;
        }
        Ok(())
    }
}

/// The new segments with their live bytes, and the run that indexes them.
type Copied = (Vec<Finished>, Option<Run>);

async fn copy_live(
    shared: &Shared,
    ledger: &mut Ledger,
    inputs: &BTreeSet<u64>,
    mut pass: Option<&mut Pass>,
    made: &mut Vec<Name>,
) -> Result<Copied, JobError> {
    let run_id = shared.new_id();
    made.push(Name::Run(run_id));
    let mut copier = Copier {
        shared,
        outputs: Outputs::new(u64::MAX),
        run: RunWriter::new(&shared.dir, run_id),
        made,
    };
    let (liveness, mut chunk) = (ledger.liveness.clone(), Chunk::default());
    let wanted = |fence: &Fence| fence.touches(inputs) && fence.may_be_live(&liveness);
    let mut cursor = Cursor::new(
        Source::Disk(&shared.dir),
        &runs_of(shared, inputs),
        Cursor::ALL,
    );
    loop {
        let items = match cursor.next(&wanted).await {
            Ok(Some(items)) => items,
            Ok(None) => break,
            Err(error) => {
                if let (ReadError::Damaged(_), Some(fence)) = (&error, cursor.failed) {
                    let affected = ledger
                        .accounts
                        .range_mut(fence.segment_min..=fence.segment_max);
                    for (_, account) in affected.filter(|(id, _)| inputs.contains(id)) {
                        account.damaged_at = Some(shared.host.now());
                    }
                }
                return Err(error.into());
            }
        };
        for item in items {
            let is_live = !liveness.is_dead(item.place.stream, item.place.last_offset);
            if is_live && inputs.contains(&item.position.segment) && chunk.push(shared, item) {
                copier.copy(&mut chunk, ledger, &mut pass).await?;
            }
        }
        shared.pace().await?;
    }
    copier.copy(&mut chunk, ledger, &mut pass).await?;

    let segments = copier.outputs.finish().await?;
    let run = copier.run.finish().await?;
    if run.is_some() {
        shared.dir.sync().await?;
    }
    Ok((segments, run))
}

/// Replaces `inputs`, compacting the streams of `pass` on the way.
pub(super) async fn rewrite(
    shared: &Shared,
    ledger: &mut Ledger,
    inputs: &BTreeSet<u64>,
    pass: Option<&mut Pass>,
) -> Result<(), JobError> {
    let live_bytes: u64 = inputs.iter().map(|id| ledger.accounts[id].live_bytes).sum();
    let is_paid_by_reserve = shared.space.borrow().is_full;
    if live_bytes > 0 && !is_paid_by_reserve && !claims::may_add(shared, live_bytes) {
        return Err(shared.dir.over_limit().into());
    }
    shared.space.borrow_mut().copying_bytes = live_bytes;
    let (mut made, compacts) = (Vec::new(), pass.is_some());
    let replaced = async {
        let (outputs, run) = copy_live(shared, ledger, inputs, pass, &mut made).await?;
        shared
            .commit(|version| {
                version.drop_segments(inputs);
                outputs
                    .iter()
                    .for_each(|(segment, _)| version.add_segment(segment.clone()));
                version.runs.extend(run.map(Rc::new));
            })
            .await?;
        Ok(outputs)
    }
    .await;
    shared.space.borrow_mut().copying_bytes = 0;
    let outputs = match replaced {
        Ok(outputs) => outputs,
        Err(error) => {
            for name in made {
                shared.discard(name).await;
            }
            return Err(error);
        }
    };
    let input_bytes: u64 = inputs
        .iter()
        .filter_map(|id| ledger.accounts.remove(id))
        .map(|old| old.bytes)
        .sum();
    let output_bytes: u64 = outputs.iter().map(|(segment, _)| segment.bytes.get()).sum();
    let accounts = outputs
        .iter()
        .map(|(segment, live_bytes)| (segment.id, Account::new(segment, *live_bytes)));
    ledger.accounts.extend(accounts);
    shared.count(|stats| {
        stats.cleaner_freed_bytes += input_bytes.saturating_sub(output_bytes);
        stats.cleaner_rewritten_bytes += output_bytes;
        stats.compaction_rewrites += u64::from(compacts);
    });
    Ok(())
}
