//! Chooses faults and their moments.

use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use millrace_runtime::Host;
use millrace_runtime::disk::BLOCK_BYTES;
use millrace_runtime::sim::{Crash, Op, Process};

use crate::world::World;

/// An operation that begins some job, and the event that counts crashes aimed there.
type Target = (Op, &'static str, &'static str);

const TARGETS: [Target; 10] = [
    (Op::Write, "segment", "crash: at a flush"),
    (
        Op::Sync,
        "segment",
        "crash: while making or rewriting a segment",
    ),
    (Op::Write, "segment", "crash: at a flush"),
    (Op::Write, "segment", "crash: at a flush"),
    (Op::Create, "checkpoint", "crash: while checkpointing"),
    (Op::Create, "run", "crash: while indexing or merging"),
    (
        Op::Create,
        "segment",
        "crash: while making or rewriting a segment",
    ),
    (Op::Write, "manifest", "crash: while committing a manifest"),
    (Op::Remove, "segment", "crash: while freeing a segment"),
    (Op::Write, "store", "crash: during a topic change"),
];

fn is_a(path: &Path, kind: &str) -> bool {
    path.extension().is_some_and(|extension| extension == kind)
}

pub fn any_crash(world: &World) -> Crash {
    world.pick(&[Crash::PowerLoss, Crash::PowerLoss, Crash::Kill])
}

pub fn choose_latency(world: &World) {
    let longest = Duration::from_micros(world.pick(&[50, 300, 300, 3_000]));
    world.disk.set_latency(longest / 10..longest);
}

/// Crashes at or just after one of the next operations of some job. Returns the event to count.
pub fn aim_crash(world: &World) -> &'static str {
    let (op, kind, event) = world.pick(&TARGETS);
    let is_flush = (op, kind) == (Op::Write, "segment");
    let mut skipped = world.number(..if is_flush { 50 } else { 6 });
    let mut later = world.pick(&[0, world.number(..12)]) * u64::from(!is_flush);
    let mut has_begun = false;
    world.disk.crash_when(any_crash(world), move |next, path| {
        has_begun |= next == op && is_a(path, kind) && count_down(&mut skipped);
        has_begun && count_down(&mut later)
    });
    event
}

/// True from the call that finds `left` at zero.
fn count_down(left: &mut u64) -> bool {
    std::mem::replace(left, left.saturating_sub(1)) == 0
}

/// Fails one operation, a few, or a share of them, from one of the next `within` on.
pub fn arm_io_errors(world: &World, within: u64) {
    let only = world.pick(&[
        None,
        None,
        None,
        Some(Op::Read),
        Some(Op::Sync),
        Some(Op::Remove),
        Some(Op::SyncDir),
        Some(Op::Allocate),
        Some(Op::Create),
    ]);
    let (mut healthy, mut errors) = (world.number(..within), world.pick(&[1, 1, 3, 30]));
    let mut rng = fastrand::Rng::with_seed(world.number(..));
    world.disk.fail_when(move |op, _| {
        count_down(&mut healthy)
            && only.is_none_or(|only| only == op)
            && rng.bool()
            && !count_down(&mut errors)
    });
}

/// Something else takes all of the disk's free space, or nearly all.
pub fn fill_disk(world: &World) {
    let free_bytes = world.pick(&[0, 4096, 50_000, 200_000]);
    tracing::debug!(free_bytes, "the disk fills up");
    world
        .disk
        .set_capacity(Some(world.disk.used_bytes() + free_bytes));
    let was_full = world.is_cramped.replace(true);
    world.lacks_reserves.set(was_full || !holds_reserves(world));
    world.was_cramped.set(true);
}

/// A lane that is only just made has none yet.
fn holds_reserves(world: &World) -> bool {
    let files = world.disk.files();
    let is_first_manifest = |path: &&PathBuf| path.ends_with("0000000000.manifest");
    files.iter().filter(is_first_manifest).all(|manifest| {
        let reserve = manifest.with_extension("reserve");
        files.contains(&reserve) && !world.disk.read_file(&reserve).is_empty()
    })
}

pub fn free_disk(world: &World) {
    tracing::debug!("the disk has space");
    world.disk.set_capacity(None);
    world.is_cramped.set(false);
    world.lacks_reserves.set(false);
}

/// The faults that come and go while the node runs.
pub fn start_weather(world: &Rc<World>, process: &Process) {
    let (world, own_process) = (world.clone(), process.clone());
    let fill_rarity = if world.disk.is_copy_on_write() { 2 } else { 5 };
    let (fills, jumps) = (world.one_in(fill_rarity), world.one_in(8));
    process.spawn(Box::pin(async move {
        world.sleep_ms(..world.pick(&[5, 50, 1000])).await;
        if jumps {
            world.count("clock: jumps", 1);
            own_process.jump_wall_ms(world.pick(&[-86_400_000, -2_000, 2_000, 86_400_000]));
        }
        if fills {
            fill_disk(&world);
        }
        if world.is_cramped.get() {
            world.sleep_ms(..world.pick(&[100, 3_000, 40_000])).await;
            free_disk(&world);
        }
    }));
}

/// Flips one bit that is in use, or, if `may_remove`, now and then removes or shortens a file.
pub fn damage_a_file(world: &World, may_remove: bool) {
    let disk = &world.disk;
    let kind = world.pick(&[
        "segment",
        "segment",
        "segment",
        "run",
        "checkpoint",
        "manifest",
        "store",
    ]);
    let mut files = disk.files();
    files.retain(|path| is_a(path, kind) && !disk.written_blocks(path).is_empty());
    if files.is_empty() {
        return;
    }
    world.is_damaged.set(true);
    let path = world.pick(&files);
    let block = world.pick(&disk.written_blocks(&path));
    if may_remove && kind != "store" && world.one_in(4) {
        tracing::debug!(?path, block, "removing or cutting a file");
        world.count("disk: files removed or cut short", 1);
        return if world.one_in(2) {
            disk.remove_file(&path)
        } else {
            disk.truncate_file(&path, block)
        };
    }
    let bytes = disk.read_file(&path);
    let mut used = bytes[block as usize..].iter().take(BLOCK_BYTES);
    let last = used.rposition(|byte| *byte != 0).unwrap_or(0) as u64;
    let position = block + world.number(..=last.min(world.pick(&[128, u64::MAX])));
    tracing::debug!(?path, position, "flipping a bit");
    disk.flip_bit(&path, position, world.number(..8) as u8);
}
