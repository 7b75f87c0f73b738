//! Replaces segments with copies of their live entries, sorted by stream, in one output for each
//! class of expiry. Segments with nothing live are dropped without being read.
//!
//! The order is: sync the outputs and their run, commit the manifest, release the inputs. A crash
//! before the commit leaves only leftovers; releasing first would lose the entries.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;

use super::ledger::{Account, Ledger, runs_of};
use super::pass::Pass;
use crate::api::Entry;
use crate::dir::{BACKGROUND_IO_BYTES, Name};
use crate::error::{JobError, ReadError};
use crate::in_order::InOrder;
use crate::index::Item;
use crate::index::cursor::{Cursor, Source};
use crate::index::run::{Fence, Run, RunWriter};
use crate::output::{Finished, Outputs};
use crate::read::Extent;
use crate::shared::{Pacer, Shared};

const READS_IN_FLIGHT_MAX: usize = 8;
const CHUNK_ITEMS_MAX: usize = 16 << 10;

/// After I/O that began at `started`, leaves the disk to a busy writer for a while. The further the
/// cleaner has fallen behind that writer, the shorter the while.
async fn share_disk(shared: &Shared, started: Duration) {
    let factor = match shared.cleaner_lag_bytes.get() {
        0 => 3,
        lag_bytes => u32::from(lag_bytes < shared.limits.segment_bytes),
    };
    if factor > 0 && shared.is_active() && !shared.space.borrow().is_full {
        let rest = (shared.host.now() - started) * factor;
        shared.host.sleep(rest.min(Duration::from_millis(5))).await;
    }
}

/// Items that are read together, so that those which lie close share a read.
#[derive(Default)]
pub(super) struct Chunk {
    items: Vec<Item>,
    bytes: usize,
}

impl Chunk {
    /// Returns whether it is time to read.
    pub fn push(&mut self, shared: &Shared, item: &Item) -> bool {
        self.items.push(*item);
        self.bytes += item.data_bytes as usize + 256;
        self.items.len() >= CHUNK_ITEMS_MAX
            || self.bytes >= (shared.options.memory_bytes / 16).min(8 << 20)
    }

    /// Takes the items with their entries, in key order. A damaged segment is noted in `ledger`.
    pub async fn read(
        &mut self,
        shared: &Shared,
        ledger: &mut Ledger,
    ) -> Result<Vec<(Item, Entry)>, JobError> {
        let mut items = std::mem::take(self).items;
        items.sort_by_key(|item| item.position);
        let mut found = Vec::with_capacity(items.len());
        let mut pacer = Pacer::new(shared);
        while found.len() < items.len() {
            let started = shared.host.now();
            let mut at_fault = 0;
            match read_some(shared, &items, &mut found, &mut at_fault).await {
                Ok(bytes) => pacer.spend(bytes / 8).await?,
                Err(error) => {
                    if let (ReadError::Damaged(_), Some(account)) =
                        (&error, ledger.accounts.get_mut(&at_fault))
                    {
                        account.damaged_at = Some(started);
                    }
                    return Err(error.into());
                }
            }
            share_disk(shared, started).await;
        }
        found.sort_by_key(|(item, _)| item.key());
        Ok(found)
    }
}

/// Reads the next few of `items` into `found`, and returns the bytes read. `segment` is left at the
/// one that an error is about.
async fn read_some(
    shared: &Shared,
    items: &[Item],
    found: &mut Vec<(Item, Entry)>,
    segment: &mut u64,
) -> Result<usize, ReadError> {
    let mut reads = InOrder::new();
    let (mut next, mut bytes) = (found.len(), 0);
    while next < items.len()
        && reads.len() < READS_IN_FLIGHT_MAX
        && bytes < BACKGROUND_IO_BYTES * 3 / 4
    {
        *segment = items[next].position.segment;
        let holder = shared
            .version()
            .segment(*segment)
            .cloned()
            .expect("only the cleaner drops segments");
        let extent = Extent::covering(items, next, holder);
        let handle = shared.dir.reader(extent.segment.name()).await?;
        (next, bytes) = (extent.items.end, bytes + extent.len() as usize);
        let read = handle.file.read(extent.bytes.start, extent.len() as usize);
        reads.push((extent, handle), read);
    }
    while let Some(((extent, handle), result)) = reads.next().await {
        *segment = extent.segment.id;
        let read = handle.finish_read(extent.bytes.start, extent.len() as usize, result);
        let buffer = read.await?;
        for item in &items[extent.items.clone()] {
            let stored = extent.entry(&shared.dir, &buffer, item)?;
            found.push((*item, stored.with_data(Bytes::copy_from_slice(stored.data))));
        }
    }
    Ok(bytes)
}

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
        let mut pacer = Pacer::new(shared);
        for (mut item, mut entry) in chunk.read(shared, ledger).await? {
            if let Some(pass) = pass {
                let (is_kept, records) = pass.filter(shared, &item, &mut entry);
                pacer.spend(records * 100).await?;
                if !is_kept {
                    continue;
                }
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
            pacer.items(4).await?;
        }
        Ok(())
    }
}

/// The new segments with their live bytes, and the run that indexes them.
type Copied = (Vec<Finished>, Option<Run>);

async fn copy_live(
    shared: &Shared,
    ledger: &mut Ledger,
    victims: &BTreeSet<u64>,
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
    let (liveness, mut pacer, mut chunk) = (
        ledger.liveness.clone(),
        Pacer::new(shared),
        Chunk::default(),
    );
    let wanted = |fence: &Fence| fence.touches(victims) && fence.may_be_live(&liveness);
    let mut cursor = Cursor::new(
        Source::Disk(&shared.dir),
        &runs_of(shared, victims),
        Cursor::ALL,
    );
    loop {
        let items = match cursor.next(&wanted).await {
            Ok(Some(items)) => items,
            Ok(None) => break,
            Err(error) => {
                if let (ReadError::Damaged(_), Some(fence)) = (&error, cursor.failed) {
                    let blind = ledger
                        .accounts
                        .range_mut(fence.segment_min..=fence.segment_max);
                    for (_, account) in blind.filter(|(id, _)| victims.contains(id)) {
                        account.damaged_at = Some(shared.host.now());
                    }
                }
                return Err(error.into());
            }
        };
        for item in items {
            let is_live = !liveness.is_dead(item.place.stream, item.place.last_offset);
            if is_live && victims.contains(&item.position.segment) && chunk.push(shared, item) {
                copier.copy(&mut chunk, ledger, &mut pass).await?;
            }
        }
        pacer.items(2 * items.len() + 4).await?;
    }
    copier.copy(&mut chunk, ledger, &mut pass).await?;

    let segments = copier.outputs.finish().await?;
    let run = copier.run.finish().await?;
    if run.is_some() {
        shared.dir.sync().await?;
    }
    Ok((segments, run))
}

/// Replaces `victims`, compacting the streams of `pass` on the way.
pub(super) async fn rewrite(
    shared: &Shared,
    ledger: &mut Ledger,
    victims: &BTreeSet<u64>,
    pass: Option<&mut Pass>,
) -> Result<(), JobError> {
    let live_bytes: u64 = victims
        .iter()
        .map(|id| ledger.accounts[id].live_bytes)
        .sum();
    let is_paid_by_reserve = shared.space.borrow().is_full;
    if live_bytes > 0 && !is_paid_by_reserve && !crate::space::may_add(shared, live_bytes) {
        return Err(shared.dir.over_limit().into());
    }
    shared.space.borrow_mut().copying_bytes = live_bytes;
    let (mut made, compacts) = (Vec::new(), pass.is_some());
    let replaced = async {
        let (outputs, run) = copy_live(shared, ledger, victims, pass, &mut made).await?;
        shared
            .commit(|version| {
                version.drop_segments(victims);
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
    let input_bytes: u64 = victims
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
