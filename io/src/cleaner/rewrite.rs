//! Replaces segments with copies of their live entries, sorted by stream, in one output for each
//! class of expiry. Segments with nothing live are dropped without being read.
//!
//! The order is: sync the outputs and their run, commit the manifest, release the inputs. A crash
//! before the commit leaves only leftovers; releasing first would lose the entries.

use std::cell::Cell;
use std::collections::btree_map::Entry as Slot;
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::compact::Pass;
use super::ledger::{Account, Ledger, may_be_live, runs_of, touches};
use crate::api::{Entry, StreamRule};
use crate::dir::{Appender, BACKGROUND_IO_BYTES, Dir, Name};
use crate::error::{IoError, JobError, ReadError};
use crate::format::{
    BLOCK, ENTRY_HEADER_BYTES, FLUSH_HEADER_BYTES, FlushHeader, Link, Position, padded,
};
use crate::index::Item;
use crate::index::cursor::{Cursor, Source};
use crate::index::run::{Fence, Run, RunWriter};
use crate::manifest::{Origin, Segment};
use crate::read::Extent;
use crate::shared::{Pacer, Shared};
use crate::task::InOrder;

const READS_IN_FLIGHT_MAX: usize = 8;
const CHUNK_ITEMS_MAX: usize = 16 << 10;

/// Streams of one class lose their entries at about the same age.
fn class_of(rule: Option<&StreamRule>) -> u8 {
    match rule {
        Some(StreamRule {
            compaction: Some(_),
            ..
        }) => u8::MAX,
        Some(StreamRule {
            retention_ms: Some(ms),
            ..
        }) => (ms / 10_000 + 1).ilog(4).min(12) as u8,
        _ => u8::MAX - 1,
    }
}

/// After I/O that began at `started`, leaves the disk to a busy writer for a while. The greater
/// the debt, the shorter the while.
async fn share_disk(shared: &Shared, started: Duration) {
    let debt_segments = shared.stats.borrow().cleaner_debt_bytes / shared.limits.segment_bytes;
    let factor = 3u64.saturating_sub(debt_segments.saturating_sub(1)) as u32;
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
        let buffer = result.map_err(|cause| handle.error("read", cause))?;
        for item in &items[extent.items.clone()] {
            let stored = extent.entry(&shared.dir, &buffer, item)?;
            found.push((*item, stored.with_data(Bytes::copy_from_slice(stored.data))));
        }
    }
    Ok(bytes)
}

/// A segment being written. It is a chain of flushes like any other, so one reader serves both.
struct Output {
    segment: Segment,
    file: Appender,
    head: Link,
    entries: Vec<Entry>,
    flush_bytes: usize,
    live_bytes: u64,
}

impl Output {
    async fn create(dir: &Dir, id: u64, nonce: u64, class: u8) -> Result<Self, IoError> {
        let mut file = Appender::create(dir, Name::Segment(id), id, nonce).await?;
        file.pad_to_block();
        let (origin, bytes, warm_bytes) = (Origin::Cleaner { class }, Cell::new(0), Cell::new(0));
        Ok(Self {
            segment: Segment {
                id,
                file: id,
                nonce,
                origin,
                bytes,
                warm_bytes,
            },
            file,
            head: Link {
                position: Position {
                    segment: id,
                    offset: BLOCK,
                },
                previous: 0,
            },
            entries: Vec::new(),
            flush_bytes: FLUSH_HEADER_BYTES,
            live_bytes: 0,
        })
    }

    /// Returns where the entry will lie.
    fn push(&mut self, entry: Entry) -> Position {
        let offset = self.head.position.offset + self.flush_bytes as u64;
        let bytes = ENTRY_HEADER_BYTES + entry.data.len();
        self.flush_bytes += bytes;
        self.live_bytes += bytes as u64;
        self.entries.push(entry);
        Position {
            segment: self.segment.id,
            offset,
        }
    }

    async fn flush(&mut self) -> Result<(), IoError> {
        let mut header = FlushHeader {
            nonce: self.segment.nonce,
            start: self.head,
            ..FlushHeader::default()
        };
        let mut bytes = vec![0; padded(self.flush_bytes)];
        header.encode(self.entries.iter(), &mut bytes);
        self.entries.clear();
        (self.head, self.flush_bytes) = (header.end(), FLUSH_HEADER_BYTES);
        self.file.put(&bytes).await
    }

    async fn finish(mut self) -> Result<(Rc<Segment>, u64), JobError> {
        if !self.entries.is_empty() {
            self.flush().await?;
        }
        let bytes = self.file.finish().await?;
        self.segment.bytes.set(bytes);
        self.segment.warm_bytes.set(bytes);
        Ok((Rc::new(self.segment), self.live_bytes))
    }
}

struct Copier<'a> {
    shared: &'a Shared,
    outputs: BTreeMap<u8, Output>,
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
            let output = match self
                .outputs
                .entry(class_of(ledger.liveness.rule(item.place.stream)))
            {
                Slot::Occupied(slot) => slot.into_mut(),
                Slot::Vacant(slot) => {
                    let (id, class) = (shared.new_id(), *slot.key());
                    self.made.push(Name::Segment(id));
                    slot.insert(Output::create(&shared.dir, id, shared.host.random(), class).await?)
                }
            };
            item.data_bytes = entry.data.len() as u32;
            item.position = output.push(entry);
            self.run.extend(&[item]).await?;
            if output.flush_bytes >= BACKGROUND_IO_BYTES {
                let started = shared.host.now();
                output.flush().await?;
                share_disk(shared, started).await;
            }
            pacer.items(4).await?;
        }
        Ok(())
    }
}

/// The new segments with their live bytes, and the run that indexes them.
type Copied = (Vec<(Rc<Segment>, u64)>, Option<Run>);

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
        outputs: BTreeMap::new(),
        run: RunWriter::new(&shared.dir, run_id),
        made,
    };
    let (liveness, mut pacer, mut chunk) = (
        ledger.liveness.clone(),
        Pacer::new(shared),
        Chunk::default(),
    );
    let wanted = |fence: &Fence| touches(fence, victims) && may_be_live(fence, &liveness);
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

    let mut segments = Vec::new();
    for output in copier.outputs.into_values() {
        segments.push(output.finish().await?);
    }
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
    if live_bytes > 0
        && !is_paid_by_reserve
        && !(shared.options.may_grow)(shared.disk_bytes() + live_bytes)
    {
        let cause = Arc::new(io::ErrorKind::StorageFull.into());
        return Err(IoError {
            operation: "grow",
            file: shared.dir.path.clone(),
            cause,
        }
        .into());
    }
    shared.space.borrow_mut().copying_bytes = live_bytes;
    let mut made = Vec::new();
    let replaced = async {
        let (outputs, run) = copy_live(shared, ledger, victims, pass, &mut made).await?;
        shared
            .commit(|version| {
                version
                    .segments
                    .retain(|segment| !victims.contains(&segment.id));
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
    });
    Ok(())
}
