//! Makes a new store of a backup.
//!
//! Each log is imported, and then given entries that detach it from its old cluster. The store
//! becomes node 1 of a new cluster of one, under new ids, so no old node takes it for a voter.

use std::fs::{self, File};
use std::future::poll_fn;
use std::io::{self, Read};
use std::path::Path;
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use millrace_broker::backup_format::{Contents, FormatError, read_block};
use millrace_broker::{Shard, StartError};
use millrace_io::{Backpressure, Entry, HardState, Import, ImportError, Log, Owner, WriteId};
use millrace_replication::cluster::{Context, ReplicaRecord, ShardSetup, encode};
use millrace_replication::replica::{
    AppliedState, MEMBERSHIP_KIND, Machine, Membership, ReplicaError,
};
use millrace_replication::{IDENTITY_FILE, Identity, Layout, Options};
use millrace_state::catalog::CatalogEntry;
use millrace_state::cluster::{Address, LANES_MAX};
use millrace_state::entry::{self, Change};
use millrace_state::{Catalog, LaneId, LaneState, NodeId, ReplicaId};

use super::stopped::{offline_setup, start_executor};
use crate::store::{RESTORING_FILE, Store, StoreError};

const POLL: Duration = Duration::from_millis(10);
const NODE: NodeId = NodeId(1);
/// Far more elections than can have followed the backup, so that no client sees an epoch fall.
const TERM_LEAP: u64 = 1 << 16;
/// The leap grows by one for each second of the backup's age, up to this, so that a second restore
/// does not repeat the epochs of the first.
const AGE_LEAP_MAX: i64 = 1 << 24;

/// Why a backup was not restored. No store is left behind.
#[derive(Debug, thiserror::Error)]
pub enum RestoreError {
    #[error("the backup cannot be used: {0}")]
    Backup(#[from] FormatError),
    #[error(
        "a restored store is node 1 of a new cluster: leave out the [cluster] section, or have \
         node_id = 1 and only that node in peers"
    )]
    NotAlone,
    #[error(
        "metadata_dir and data_dir hold a store already; move it away, or name empty directories"
    )]
    NotEmpty,
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Start(#[from] StartError),
    #[error("the store cannot be written: {0}")]
    Io(#[from] io::Error),
    #[error("the store cannot be written: {0}")]
    Log(#[from] ReplicaError),
}

impl From<ImportError> for RestoreError {
    fn from(error: ImportError) -> Self {
        match error {
            ImportError::Io(_) => Self::Log(error.into()),
            _ => FormatError::Damaged.into(),
        }
    }
}

/// Fills `(metadata_dir, data_dir)`, which must be empty or absent, on the calling thread.
pub fn restore(
    mut options: Options,
    (metadata_dir, data_dir): (&Path, &Path),
    backup: &mut dyn Read,
) -> Result<Contents, RestoreError> {
    if (options.cluster.iter()).any(|cluster| cluster.node_id != NODE || cluster.peers.len() != 1) {
        return Err(RestoreError::NotAlone);
    }
    options.cluster = None;
    options.cores.truncate(1);
    let contents = Contents::read(backup)?;
    let store = Store::open(metadata_dir, data_dir)?;
    let layout = store.layout();
    if layout.identity != Identity::new(layout.identity.store_id) {
        return Err(RestoreError::NotEmpty);
    }
    // Without the mark, a start after a crash would take half a store for a new one.
    let mark = layout.metadata_dir.join(RESTORING_FILE);
    File::create(&mark)?.sync_all()?;
    File::open(&layout.metadata_dir)?.sync_all()?;
    let filled = (|| {
        let (executor, disk) = start_executor()?;
        let context = Context::new(&offline_setup(options.clone(), layout, disk.clone()));
        executor.run(async {
            let layout = fill(&context, &contents, backup).await?;
            end_transactions(offline_setup(options, &layout, disk)).await
        })
    })();
    // A store that cannot be emptied keeps its mark.
    if filled.is_ok() || empty(layout).is_ok() {
        fs::remove_file(mark)?;
        File::open(&layout.metadata_dir)?.sync_all()?;
    }
    filled.map(|()| contents)
}

/// Removes what a restore has made, except for its mark.
fn empty(layout: &Layout) -> io::Result<()> {
    let lanes = (0..LANES_MAX as u32).map(LaneId);
    let logs = lanes
        .chain([LaneId::CATALOG])
        .flat_map(|it| [layout.record_path(it), layout.log_dir(it, false)]);
    let identities = [&layout.data_dir, &layout.metadata_dir].map(|root| root.join(IDENTITY_FILE));
    for path in logs.chain(identities).filter(|path| path.exists()) {
        match path.is_dir() {
            true => fs::remove_dir_all(path)?,
            false => fs::remove_file(path)?,
        }
    }
    Ok(())
}

/// Runs the store as a broker without listeners would, until every decision has reached every lane.
/// Before that, a producer that went on after the backup could add to a decided transaction.
async fn end_transactions(setup: ShardSetup) -> Result<(), RestoreError> {
    let shard = Shard::open(setup).await?;
    shard.start(Address::default(), None).await?;
    while shard.unfinished_transactions() > 0 {
        if let Some(problem) = shard.health().not_writable.pop() {
            return Err(StartError::Service(problem).into());
        }
        shard.host().sleep(POLL).await;
    }
    let failed = shard.close_lanes().await.pop().map(|(_, error)| error);
    let closed = failed.map_or(shard.close_catalog().await, Err);
    Ok(closed.map_err(|error| StartError::Service(error.to_string()))?)
}

/// Returns the layout of the store as it then is.
async fn fill(
    context: &Context,
    contents: &Contents,
    backup: &mut dyn Read,
) -> Result<Layout, RestoreError> {
    let layout = &context.layout;
    let age_s = context.host.wall_ms().saturating_sub(contents.taken_ms) / 1000;
    let leap = TERM_LEAP + age_s.clamp(0, AGE_LEAP_MAX) as u64;
    let catalog = restore_log(
        context,
        LaneId::CATALOG,
        leap,
        backup,
        |catalog: &Catalog| {
            let cluster = catalog.cluster().restored(layout.identity.store_id, NODE);
            vec![CatalogEntry::Cluster(cluster).encode()]
        },
    );
    let catalog = catalog.await?;
    if !catalog.lanes().eq(contents.lanes.iter().copied()) {
        return Err(FormatError::Damaged.into());
    }
    for lane in catalog.lanes() {
        restore_log(context, lane, leap, backup, fence_producers).await?;
    }
    if backup.read(&mut [0]).map_err(FormatError::Io)? > 0 {
        return Err(FormatError::Damaged.into());
    }
    let mut identity = Identity {
        lanes: catalog.cluster().lanes.len() as u32,
        ..layout.identity
    };
    layout
        .next_generation(&*context.disk, &mut identity)
        .await?;
    Ok(Layout {
        identity,
        ..layout.clone()
    })
}

fn fence_producers(state: &LaneState) -> Vec<Vec<u8>> {
    let (steps, time_ms) = (state.transactions().plan_restore(), state.time_ms());
    Vec::from_iter(steps.into_iter().map(|(id, step)| {
        let id = &id;
        let change = Change::Coordinator {
            id,
            wall_ms: time_ms,
            step,
        };
        entry::Entry { time_ms, change }.encode(Vec::new())
    }))
}

/// Imports the backup's next log, commits the entries that `amend` gives, and returns its state.
async fn restore_log<M: Machine>(
    context: &Context,
    group: LaneId,
    term_leap: u64,
    backup: &mut dyn Read,
    amend: impl FnOnce(&M) -> Vec<Vec<u8>>,
) -> Result<M, RestoreError> {
    let (host, disk) = (context.host.clone(), context.disk.clone());
    let dir = context.layout.log_dir(group, false);
    let options = context.log_options(group);
    let mut import =
        Import::begin(host.clone(), disk.clone(), dir.clone(), options.clone()).await?;
    loop {
        match read_block(backup)? {
            end if end.is_empty() => break import.finish(HardState::default()).await?,
            piece => import.put(&piece).await?,
        }
    }

    let state = Rc::new(AppliedState::<M>::default());
    let opened = Log::open(host, disk, dir, options, state.clone()).await;
    let (log, recovered) = opened.map_err(ReplicaError::from)?;
    let own = ReplicaId::new(NODE, context.layout.identity.store_id as u32);
    let members = Membership {
        voters: vec![own],
        learners: Vec::new(),
    };
    let changes = amend(&state.machine.borrow())
        .into_iter()
        .map(|data| (0, data.into()));
    let term = recovered.applied_term.saturating_add(term_leap);
    let entries = [(MEMBERSHIP_KIND, encode(&members))]
        .into_iter()
        .chain(changes);
    let entries = (recovered.applied_index + 1..).zip(entries);
    let entries = entries.map(|(index, (kind, data))| Entry {
        index,
        term,
        kind,
        data,
    });
    commit(&log, &*state, &Vec::from_iter(entries)).await?;

    let record = ReplicaRecord {
        replica: Some(own),
        founders: members.voters,
        ..ReplicaRecord::default()
    };
    record.write(&*context.disk, &context.layout, group).await?;
    Ok(state.machine.take())
}

/// Makes `entries`, of which there is at least one, the log's last, and closes it.
async fn commit(log: &Log, state: &dyn Owner, entries: &[Entry]) -> Result<(), ReplicaError> {
    let Entry {
        index: commit,
        term,
        ..
    } = entries[entries.len() - 1];
    let hard_state = HardState {
        term,
        vote: 0,
        commit,
    };
    let WriteId(written) = log.append(entries.iter().cloned(), hard_state);
    // A full disk would hold the write back for ever.
    poll_fn(|cx| match log.poll_durable(WriteId(written - 1), cx) {
        Poll::Pending if log.backpressure() == Backpressure::Full => {
            Poll::Ready(Err(io::Error::from(io::ErrorKind::StorageFull).into()))
        }
        progress => progress.map_err(ReplicaError::from),
    })
    .await?;
    for entry in entries {
        let place = state.replay(entry).map_err(|error| ReplicaError::Entry {
            index: entry.index,
            reason: error.to_string(),
        })?;
        log.applied(entry, place);
    }
    Ok(log.close().await?)
}
