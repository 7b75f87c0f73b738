//! The task that writes checkpoints, each with the runs that index the entries up to it. The
//! manifest keeps the last two.

use std::rc::Rc;
use std::time::Duration;

use crate::dir::Name;
use crate::error::JobError;
use crate::format::Position;
use crate::index::keys::run::{KeyRun, KeyRunWriter};
use crate::index::run::{Run, RunWriter};
use crate::liveness::Liveness;
use crate::manifest::Checkpoint;
use crate::owner::StateSnapshot;
use crate::shared::Shared;
use crate::{checkpoint, claims};

/// How long a change may wait for a checkpoint, plus a second for every 4 MiB of state.
const INTERVAL: Duration = Duration::from_secs(2);

/// What a checkpoint taken now would record, without an id or a size.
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
    frozen: StateSnapshot,
) -> Result<(u64, Liveness), JobError> {
    let liveness = frozen.liveness.await;
    let mut file = checkpoint::begin(&shared.dir, id, &liveness).await?;
    for chunk in frozen.chunks {
        file.put_frame(id, &chunk).await?;
        shared.pace().await?;
    }
    Ok((file.finish().await?, liveness))
}

async fn write_run(shared: &Shared, id: u64, through: Position) -> Result<Option<Run>, JobError> {
    let mut run = RunWriter::new(&shared.dir, id);
    let mut from = (0, 0);
    loop {
        let items = shared.recent.borrow().items_through(from, through, 512);
        let Some(last) = items.last() else {
            return run.finish().await;
        };
        from = (last.place.stream, last.place.last_offset + 1);
        run.extend(&items).await?;
        shared.pace().await?;
    }
}

/// Writes the sealed rows as a run of the key index, if there are any.
async fn write_key_run(shared: &Shared, id: u64) -> Result<Option<KeyRun>, JobError> {
    let mut run = KeyRunWriter::new(&shared.dir, id);
    loop {
        let rows = shared.key_rows.borrow().sealed_after(run.last(), 512);
        if rows.is_empty() {
            return run.finish(&shared.dir).await;
        }
        run.extend(&shared.dir, &rows).await?;
        shared.pace().await?;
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
        let key_run = write_key_run(shared, id).await?;
        shared.dir.sync().await?;
        shared
            .commit(|version| {
                assert!(version.newer().index <= checkpoint.index);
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
    let mut next = Some(0);
    while let Some(stream) = next {
        next = shared
            .recent
            .borrow_mut()
            .prune(stream, through, &liveness, 256);
        shared.pace().await?;
    }
    let mut next = Some((0, 0));
    while let Some(key) = next {
        next = shared
            .recent
            .borrow_mut()
            .prune_unordered(key, through, 512);
        shared.pace().await?;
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
    // The cleaner uses the older checkpoint, so a change needs two to reach it.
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
        // A full lane uses the space of its released reserve.
        if !shared.space.borrow().is_full && !claims::may_add(&shared, 0) {
            shared.ask_for_space().await;
            continue;
        }
        match write(&shared).await {
            Ok(()) => written_at = shared.host.now(),
            Err(error) => shared.back_off("write a checkpoint", error).await,
        }
    }
}
