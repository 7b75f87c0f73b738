//! Makes segments and runs for a lane that is not open, from entries in any order.

use std::rc::Rc;

use millrace_runtime::{Host, pace};

use crate::api::{Entry, StreamPosition};
use crate::dir::Dir;
use crate::error::JobError;
use crate::index::item::Item;
use crate::index::keys::row::{self, KeyRow};
use crate::index::keys::run::{KeyRun, KeyRunWriter};
use crate::index::run::{Run, RunWriter};
use crate::limits::Limits;
use crate::liveness::Liveness;
use crate::manifest::Version;
use crate::output::Outputs;

const STEP_ITEMS: usize = 512;

pub(crate) struct Builder {
    host: Rc<dyn Host>,
    next_id: u64,
    outputs: Outputs,
    /// Become a run when there are `items_max` of them.
    items: Vec<Item>,
    items_max: usize,
    runs: Vec<Rc<Run>>,
    /// Written when there are as many, to the open run if they come after all that it has.
    rows: Vec<KeyRow>,
    open_key_run: Option<KeyRunWriter>,
    key_runs: Vec<Rc<KeyRun>>,
}

impl Builder {
    /// Its files take ids from `next_id` on.
    pub fn new(host: Rc<dyn Host>, limits: Limits, next_id: u64) -> Self {
        let (outputs, items_max) = (
            Outputs::new(limits.segment_bytes),
            limits.recent_items.min(16 << 10),
        );
        Self {
            host,
            next_id,
            outputs,
            items: Vec::new(),
            items_max,
            runs: Vec::new(),
            rows: Vec::new(),
            open_key_run: None,
            key_runs: Vec::new(),
        }
    }

    pub fn new_id(&mut self) -> u64 {
        self.next_id += 1;
        self.next_id - 1
    }

    /// Stores an entry and indexes it.
    pub async fn add(
        &mut self,
        dir: &Dir,
        liveness: &Liveness,
        place: StreamPosition,
        entry: Entry,
    ) -> Result<(), JobError> {
        let data_bytes = entry.data.len() as u32;
        let identify = || {
            self.next_id += 1;
            (self.next_id - 1, self.host.random())
        };
        let (position, _) = self
            .outputs
            .push(dir, liveness.rule(place.stream), entry, identify)
            .await?;
        self.index(
            dir,
            Item {
                place,
                position,
                data_bytes,
            },
        )
        .await
    }

    /// Indexes an entry that stays where it is.
    pub async fn index(&mut self, dir: &Dir, item: Item) -> Result<(), JobError> {
        self.items.push(item);
        if self.items.len() >= self.items_max {
            self.write_run(dir).await
        } else {
            Ok(())
        }
    }

    async fn write_run(&mut self, dir: &Dir) -> Result<(), JobError> {
        let mut run = RunWriter::new(dir, self.new_id());
        self.items.sort_by_key(Item::key);
        for items in self.items.chunks(STEP_ITEMS) {
            pace().await;
            run.extend(items).await?;
        }
        self.items.clear();
        self.runs.extend(run.finish().await?.map(Rc::new));
        Ok(())
    }

    /// Adds to the key index.
    pub async fn add_rows(&mut self, dir: &Dir, rows: Vec<KeyRow>) -> Result<(), JobError> {
        self.rows.extend(rows);
        if self.rows.len() >= self.items_max {
            self.write_rows(dir).await?;
        }
        Ok(())
    }

    async fn write_rows(&mut self, dir: &Dir) -> Result<(), JobError> {
        let mut rows = std::mem::take(&mut self.rows);
        row::sort(&mut rows);
        let Some(first) = rows.first().map(KeyRow::sort_key) else {
            return Ok(());
        };
        if self.open_key_run.as_ref().and_then(KeyRunWriter::last) >= Some(first) {
            self.end_key_run(dir).await?;
        }
        let mut run = match self.open_key_run.take() {
            Some(run) => run,
            None => KeyRunWriter::new(dir, self.new_id()),
        };
        for rows in rows.chunks(STEP_ITEMS) {
            pace().await;
            run.extend(dir, rows).await?;
        }
        self.open_key_run = Some(run);
        Ok(())
    }

    async fn end_key_run(&mut self, dir: &Dir) -> Result<(), JobError> {
        if let Some(run) = self.open_key_run.take() {
            self.key_runs.extend(run.finish(dir).await?.map(Rc::new));
        }
        Ok(())
    }

    /// Makes its files, and every other name in the directory, durable, and adds them to `version`.
    /// Returns the next free id.
    pub async fn finish(mut self, dir: &Dir, version: &mut Version) -> Result<u64, JobError> {
        self.write_run(dir).await?;
        self.write_rows(dir).await?;
        self.end_key_run(dir).await?;
        version.key_runs.extend(self.key_runs);
        for (segment, _) in self.outputs.finish().await? {
            version.add_segment(segment);
        }
        version.runs.extend(self.runs);
        dir.sync().await?;
        Ok(self.next_id)
    }
}
