//! A store that no broker is using: its logs, checked, dumped and repaired.

use std::collections::BTreeMap;
use std::io;
use std::ops::ControlFlow;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use glommio::LocalExecutorBuilder;
use millrace_io::inspect::{self, Dumped, EntrySpan, Repairer, Report, Target};
use millrace_io::{LogOptions, OpenError};
use millrace_replication::cluster::{ReplicaRecord, ShardSetup};
use millrace_replication::replica::AppliedState;
use millrace_replication::{IDENTITY_FILE, Layout, Options, Usage};
use millrace_runtime::disk::Disk;
use millrace_runtime::uring::{PREEMPT_NEVER, UringDisk, UringHost};
use millrace_state::catalog::CatalogEntry;
use millrace_state::entry::Entry;
use millrace_state::{Catalog, LaneId};

use super::repair::{self, LaneRepairer};
use crate::store::{Store, StoreError};

/// The size of the segments that a repair writes, and its memory.
const REPAIR_BYTES: usize = 128 << 20;

/// One log of a store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogName {
    Catalog,
    Lane(LaneId),
}

impl std::fmt::Display for LogName {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Catalog => f.write_str("catalog"),
            Self::Lane(lane) => write!(f, "lane-{lane}"),
        }
    }
}

/// Why a store cannot be inspected at all.
#[derive(Debug, thiserror::Error)]
pub enum OfflineError {
    #[error("there is no store in metadata_dir {0:?}")]
    NoStore(std::path::PathBuf),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("cannot start reading the store: {0}")]
    Start(#[from] io::Error),
}

/// A store that is locked against brokers until this is dropped.
pub struct StoppedStore {
    pub(super) store: Store,
    pub(super) executor: glommio::LocalExecutor,
    pub(super) disk: Rc<dyn Disk>,
    /// As far as it could be read.
    pub(super) catalog: Catalog,
    is_catalog_whole: bool,
    /// The topic and number of each partition id.
    names: BTreeMap<u64, (String, u32)>,
}

impl StoppedStore {
    /// Locks the store, and reads its catalog. It makes nothing where there is no store.
    pub fn open(metadata_dir: &Path, data_dir: &Path) -> Result<Self, OfflineError> {
        if !metadata_dir.join(IDENTITY_FILE).exists() {
            return Err(OfflineError::NoStore(metadata_dir.to_owned()));
        }
        let store = Store::open(metadata_dir, data_dir)?;
        let (executor, disk) = start_executor()?;
        let mut stopped = Self {
            store,
            executor,
            disk,
            catalog: Catalog::default(),
            is_catalog_whole: false,
            names: BTreeMap::new(),
        };
        let state = AppliedState::<Catalog>::default();
        let checked = stopped
            .executor
            .run(inspect::check(&stopped.target(LogName::Catalog), &state));
        stopped.is_catalog_whole = checked.is_ok();
        stopped.catalog = state.machine.take();
        for topic in stopped.catalog.topics() {
            let name = |(number, place): (u32, &millrace_state::Placement)| {
                (place.id.0, (topic.name.clone(), number))
            };
            stopped.names.extend((0..).zip(&topic.partitions).map(name));
        }
        Ok(stopped)
    }

    /// The catalog, then each lane. A store whose first start never finished has none.
    pub fn logs(&self) -> Vec<LogName> {
        let lanes = self.store.layout().identity.lanes;
        let is_here = |log: &LogName| {
            !self.has_peers()
                || self
                    .record(*log)
                    .is_some_and(|record| record.replica.is_some())
        };
        let catalog = (lanes > 0).then_some(LogName::Catalog);
        catalog
            .into_iter()
            .chain((0..lanes).map(LaneId).map(LogName::Lane).filter(is_here))
            .collect()
    }

    /// The topic and number of a partition that still exists, from its id.
    pub fn partition(&self, id: u64) -> Option<(&str, u32)> {
        self.names
            .get(&id)
            .map(|(topic, number)| (topic.as_str(), *number))
    }

    /// A lane can be repaired only beside a catalog that has lost nothing.
    pub fn is_catalog_whole(&self) -> bool {
        self.is_catalog_whole
    }

    /// Whether other nodes have copies. A repair would make this one differ from theirs.
    pub fn has_peers(&self) -> bool {
        self.catalog.cluster().nodes.len() > 1
    }

    fn record(&self, log: LogName) -> Option<ReplicaRecord> {
        let read = ReplicaRecord::read(&*self.disk, self.store.layout(), log.group());
        self.executor.run(read).ok().flatten()
    }

    fn target(&self, log: LogName) -> Target {
        let layout = self.store.layout();
        let is_alternate = self.record(log).is_some_and(|record| record.is_alternate);
        let (dir, lane) = (layout.log_dir(log.group(), is_alternate), log.group().0);
        let options = LogOptions {
            store_id: layout.identity.store_id,
            lane,
            segment_bytes: REPAIR_BYTES as u64,
            flushes_in_flight: 1,
            flush_bytes_max: 1 << 20,
            memory_bytes: REPAIR_BYTES,
            zero_ahead: false,
            may_grow: Rc::new(|_| true),
        };
        Target {
            disk: self.disk.clone(),
            dir,
            options,
        }
    }

    fn repairer(&self, log: LogName) -> Box<dyn Repairer + '_> {
        match log {
            LogName::Catalog => Box::new(AppliedState::<Catalog>::default()),
            LogName::Lane(lane) => Box::new(LaneRepairer {
                state: AppliedState::default(),
                lane,
                catalog: &self.catalog,
                reindex: Default::default(),
            }),
        }
    }

    /// Verifies every file of one log, and changes none.
    pub fn check(&self, log: LogName) -> Result<Report, OpenError> {
        self.executor
            .run(inspect::check(&self.target(log), &*self.repairer(log)))
    }

    /// Rebuilds one log around what can be read, and reports what is gone.
    pub fn repair(&self, log: LogName) -> Result<Report, OpenError> {
        let host = Rc::new(UringHost::new(Instant::now()));
        self.executor.run(inspect::repair(
            &self.target(log),
            host,
            &*self.repairer(log),
        ))
    }

    /// Visits what one log's segments hold.
    pub fn dump(
        &self,
        log: LogName,
        visit: &mut dyn FnMut(Dumped<'_>) -> ControlFlow<()>,
    ) -> Result<(), OpenError> {
        self.executor.run(inspect::dump(&self.target(log), visit))
    }
}

pub(super) fn start_executor() -> io::Result<(glommio::LocalExecutor, Rc<dyn Disk>)> {
    let builder = LocalExecutorBuilder::default().preempt_timer(PREEMPT_NEVER);
    let executor = builder.make().map_err(io::Error::from)?;
    let disk = executor.run(async { UringDisk::new() })?;
    Ok((executor, Rc::new(disk)))
}

/// What a shard would be given, for code that opens logs as one does.
pub(super) fn offline_setup(options: Options, layout: &Layout, disk: Rc<dyn Disk>) -> ShardSetup {
    ShardSetup {
        index: 0,
        host: Rc::new(UringHost::new(Instant::now())),
        disk,
        network: None,
        usage: Usage::new(&options),
        options: Arc::new(options),
        layout: layout.clone(),
    }
}

/// What an entry does.
pub enum DecodedEntry {
    Records(EntrySpan),
    /// In words, for people. They may change between releases.
    Other(String),
}

impl LogName {
    fn group(self) -> LaneId {
        match self {
            Self::Catalog => LaneId::CATALOG,
            Self::Lane(lane) => lane,
        }
    }

    /// Decodes an entry of this log.
    pub fn decode(self, entry: &millrace_io::Entry) -> DecodedEntry {
        let words = match self {
            _ if entry.kind != 0 => Ok("Membership".to_owned()),
            _ if entry.data.is_empty() => Ok("Empty".to_owned()),
            Self::Catalog => CatalogEntry::decode(&entry.data).map(|change| format!("{change:?}")),
            Self::Lane(_) => match repair::span_of(&entry.data)
                .filter(|span| span.place.stream < millrace_io::SIDE_STREAMS)
            {
                Some(span) => return DecodedEntry::Records(span),
                None => Entry::decode(&entry.data).map(|(entry, _)| format!("{:?}", entry.change)),
            },
        };
        DecodedEntry::Other(words.unwrap_or_else(|error| format!("Unknown ({error})")))
    }
}
