//! Checkpoints: the owner's state at one applied index, written together with the runs that index
//! the entries up to it. One task writes them, and the manifest keeps the last two.

use std::rc::Rc;
use std::time::Duration;

use millrace_runtime::disk::Access;

use crate::api::{Frozen, Liveness};
use crate::dir::{Appender, Dir, Name};
use crate::error::{DamageKind, JobError, OpenError};
use crate::format::{FILE_HEADER_BYTES, Position, take_frame};
use crate::index::keys::pending;
use crate::index::run::{Run, RunWriter};
use crate::manifest::Checkpoint;
use crate::shared::{Pacer, Shared};

/// How long a change may wait for a checkpoint, plus a second for every 4 MiB of state.
const INTERVAL: Duration = Duration::from_secs(2);

/// A checkpoint's file, verified whole.
#[derive(Default)]
pub(crate) struct Contents {
    pub liveness: Liveness,
    pub chunks: Vec<Vec<u8>>,
}

pub(crate) async fn load(dir: &Dir, checkpoint: &Checkpoint) -> Result<Contents, OpenError> {
    let (id, name) = (checkpoint.id, Name::Checkpoint(checkpoint.id));
    if id == 0 {
        return Ok(Contents::default());
    }
    let bytes = dir
        .open(name, Access::Read)
        .await?
        .read_range(0, checkpoint.bytes)
        .await?;
    dir.check_header(name, Some(id), &bytes)?;
    let damaged = |rest: &[u8]| {
        dir.damage(
            name,
            (bytes.len() - rest.len()) as u64,
            DamageKind::Contents,
        )
    };
    let mut rest = &bytes[FILE_HEADER_BYTES..];
    let liveness = take_frame(id, &mut rest).and_then(|frame| postcard::from_bytes(frame).ok());
    let mut contents = Contents {
        liveness: liveness.ok_or_else(|| damaged(rest))?,
        chunks: Vec::new(),
    };
    while ((bytes.len() - rest.len()) as u64) < checkpoint.bytes {
        let chunk = take_frame(id, &mut rest).ok_or_else(|| damaged(rest))?;
        contents.chunks.push(chunk.to_vec());
    }
    Ok(contents)
}

/// Starts a checkpoint's file. The chunks follow as frames.
pub(crate) async fn begin(dir: &Dir, id: u64, liveness: &Liveness) -> Result<Appender, JobError> {
    let mut file = Appender::create(dir, Name::Checkpoint(id), id, 0).await?;
    file.put_frame(
        id,
        &postcard::to_stdvec(liveness).expect("liveness is plain data"),
    )
    .await?;
    Ok(file)
}

/// What a checkpoint taken now would record, but for its file.
fn describe(shared: &Shared) -> Checkpoint {
    let writer = shared.writer.borrow();
    Checkpoint {
        id: 0,
        bytes: 0,
        index: writer.unapplied.applied_index,
        term: writer.unapplied.applied_term,
        replay: writer.replay_start(),
        durable: writer.durable.position,
        hard_state: writer.durable_state,
    }
}

async fn write_state(
    shared: &Shared,
    id: u64,
    frozen: Frozen,
) -> Result<(u64, Liveness), JobError> {
    let mut pacer = Pacer::new(shared);
    let liveness = (frozen.liveness)();
    pacer.items(liveness.streams.len()).await?;
    let mut file = begin(&shared.dir, id, &liveness).await?;
    for chunk in frozen.chunks {
        file.put_frame(id, &chunk).await?;
        pacer.spend(chunk.len() * 2).await?;
    }
    Ok((file.finish().await?, liveness))
}

async fn write_run(shared: &Shared, id: u64, through: Position) -> Result<Option<Run>, JobError> {
    let mut pacer = Pacer::new(shared);
    let mut run = RunWriter::new(&shared.dir, id);
    let mut from = (0, 0);
    loop {
        let items = shared.recent.borrow().items_through(from, through, 512);
        let Some(last) = items.last() else {
            return run.finish().await;
        };
        from = (last.place.stream, last.place.last_offset + 1);
        run.extend(&items).await?;
        pacer.items(items.len()).await?;
    }
}

/// Takes a checkpoint of what has been applied.
pub(crate) async fn write(shared: &Shared) -> Result<(), JobError> {
    let id = shared.new_id();
    let mut checkpoint = Checkpoint {
        id,
        ..describe(shared)
    };
    let through = shared.recent.borrow().last_position;
    shared.key_rows.borrow_mut().seal();
    let frozen = shared.owner.freeze();
    let written = async {
        let (bytes, liveness) = write_state(shared, id, frozen).await?;
        checkpoint.bytes = bytes;
        let run = write_run(shared, id, through).await?;
        let key_run = pending::write_sealed(shared, id).await?;
        shared.dir.sync().await?;
        shared
            .commit(|version| {
                version.checkpoints = vec![*version.newer(), checkpoint];
                version.indexed_index = checkpoint.index;
                version.runs.extend(run.map(Rc::new));
                version.key_runs.extend(key_run.map(Rc::new));
            })
            .await?;
        Ok(Rc::new(liveness))
    }
    .await;
    let liveness = match written {
        Ok(liveness) => liveness,
        Err(error) => {
            shared.discard(Name::Checkpoint(id)).await;
            shared.discard(Name::Run(id)).await;
            shared.discard(Name::Keys(id)).await;
            return Err(error);
        }
    };
    shared.recent.borrow_mut().written_through = through;
    shared.key_rows.borrow_mut().forget_sealed();
    let older_id = shared.version().older().id;
    shared
        .liveness
        .borrow_mut()
        .retain(|(id, _)| *id == older_id);
    shared.liveness.borrow_mut().push((id, liveness.clone()));
    shared.count(|stats| stats.checkpoints += 1);
    shared.signals.cleaner.raise();

    // Until this is done, readers meet these items twice, and skip the second.
    let (mut pacer, mut next) = (Pacer::new(shared), Some(0));
    while let Some(stream) = next {
        next = shared
            .recent
            .borrow_mut()
            .prune(stream, through, &liveness, 256);
        pacer.items(512).await?;
    }
    let mut next = Some((0, 0));
    while let Some(key) = next {
        next = shared
            .recent
            .borrow_mut()
            .prune_unordered(key, through, 512);
        pacer.items(next.map_or(0, |_| 1024)).await?;
    }
    shared.signals.owner.raise();
    Ok(())
}

/// Whether recovery would have anything to read.
pub(crate) fn is_behind(shared: &Shared) -> bool {
    let (now, version) = (describe(shared), shared.version());
    (now.index, now.replay) != (version.newer().index, version.newer().replay)
}

fn is_due(shared: &Shared, since_last: Duration) -> bool {
    let (now, version) = (describe(shared), shared.version());
    let (older, newer) = (version.older(), version.newer());
    let segment = now.replay.position.segment;
    // With small segments, a large state would cost more to write than the replay it saves.
    let is_worth_it = || {
        let passed = newer.replay.position.segment..segment;
        let passed = version
            .segments
            .iter()
            .filter(|each| passed.contains(&each.id));
        passed.map(|each| each.bytes.get()).sum::<u64>() >= 2 * newer.bytes
    };
    // The cleaner goes by the older checkpoint, so a change needs two to reach it.
    let older_segment_differs = older.replay.position.segment != segment;
    let interval = INTERVAL + Duration::from_millis(newer.bytes >> 12);
    shared.unwritten() >= shared.limits.recent_items
        || (newer.replay.position.segment != segment && is_worth_it())
        || (older_segment_differs && shared.space.borrow().is_full)
        || (since_last >= interval && (older_segment_differs || older.index != now.index))
}

pub(crate) async fn run(shared: Rc<Shared>) {
    let mut written_at = shared.host.now();
    while !shared.is_halted() {
        if !is_due(&shared, shared.host.now() - written_at) {
            shared.signals.checkpointer.take().await;
            continue;
        }
        // Once the lane is full, its reserve pays.
        if !shared.space.borrow().is_full && !crate::space::may_add(&shared, 0) {
            shared.ask_for_space().await;
            continue;
        }
        match write(&shared).await {
            Ok(()) => written_at = shared.host.now(),
            Err(error) => shared.put_off("write a checkpoint", error).await,
        }
    }
}
