//! The part of the node that was asked for a backup: it cuts the logs, then reads them in turn.

use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use millrace_replication::Answer;
use millrace_replication::cluster::{Channel, Op, Traffic, decode, encode};
use millrace_runtime::join_all;
use millrace_state::catalog::CatalogEntry;
use millrace_state::{Error, LaneId, NodeId};

use super::failure;
use super::format::{Contents, block};
use super::source::{PATIENCE, Step};
use crate::routing::Router;
use crate::services::catalog::NoteBackup;

/// A cut fails if a leader changes or is slow. These tries outlast an election or two.
const CUT_TRIES: u32 = 10;
const CUT_PAUSE: Duration = Duration::from_millis(500);

/// A backup that is being read. Dropping it frees the files that it holds.
pub struct Backup {
    shard: Rc<Router>,
    ticket: u64,
    taken_ms: i64,
    head: Option<Vec<u8>>,
    /// The logs that are left, each with the node that exports it.
    sources: VecDeque<(LaneId, NodeId)>,
    kept_at: Duration,
}

impl Router {
    /// Cuts every log of the cluster at one moment, which is after this call.
    pub async fn begin_backup(self: &Rc<Self>) -> Result<Backup, Error> {
        let needed = CatalogEntry::Backup { taken_ms: 0 }.protocol();
        self.catalog().cluster().check_protocol(needed)?;
        let mut tries = 1..CUT_TRIES;
        loop {
            match self.cut_logs().await {
                Ok(backup) => return Ok(backup),
                Err(_) if tries.next().is_some() && !self.context.is_stopping.get() => {
                    self.host.sleep(CUT_PAUSE).await;
                }
                Err(error) => {
                    return Err(failure(format!(
                        "a backup needs a leader for every lane ({error}); see `millrace cluster status`"
                    )));
                }
            }
        }
    }

    async fn cut_logs(self: &Rc<Self>) -> Result<Backup, Error> {
        let (catalog, cluster_status) = (self.catalog(), self.cluster_status());
        let lanes = Vec::from_iter(catalog.lanes());
        let source = |group| {
            Ok((
                group,
                cluster_status
                    .leader(group)
                    .ok_or(Error::not_leader(group))?,
            ))
        };
        let groups = [LaneId::CATALOG].into_iter().chain(catalog.lanes());
        let mut backup = Backup {
            shard: self.clone(),
            ticket: self.host.random(),
            taken_ms: self.host.wall_ms(),
            head: None,
            sources: groups.map(source).collect::<Result<_, Error>>()?,
            kept_at: self.host.now(),
        };
        backup.ask_all(Step::Settle).await?;
        let paused = backup.ask_all(Step::Pause).await?;
        if lanes.is_empty() || decode::<Vec<LaneId>>(&paused[0]).is_none_or(|it| it.0 != lanes) {
            return Err(Error::NotReady);
        }
        backup.ask_all(Step::Open).await?;
        let contents = Contents {
            protocol: catalog.cluster().protocol(),
            taken_ms: backup.taken_ms,
            lanes,
        };
        backup.head = Some(contents.encode());
        Ok(backup)
    }
}

impl Backup {
    /// The next bytes, about 1 MiB of them, or `None` at the end. After an error, begin again.
    pub async fn next_bytes(&mut self) -> Result<Option<Vec<u8>>, Error> {
        if let Some(head) = self.head.take() {
            return Ok(Some(head));
        }
        let (shard, taken_ms) = (self.shard.clone(), self.taken_ms);
        let Some(&source) = self.sources.front() else {
            if let Err(error) = shard.ask(LaneId::CATALOG, NoteBackup { taken_ms }).await {
                tracing::warn!(%error, "a backup is whole, but the catalog has no note of it");
            }
            return Ok(None);
        };
        if shard.host.now() > self.kept_at + PATIENCE / 10 {
            self.kept_at = shard.host.now();
            self.ask_all(Step::Keep).await?;
        }
        let began = shard.host.now();
        let piece = self.ask(source, Step::Next).await?;
        if piece.is_empty() {
            self.sources.pop_front();
        }
        // A third of the time is left to the disk's other work.
        shard.host.sleep((shard.host.now() - began) / 2).await;
        Ok(Some(block(&piece)))
    }

    async fn ask_all(&self, step: Step) -> Result<Vec<Bytes>, Error> {
        let answers = Vec::from_iter(self.sources.iter().map(|source| self.ask(*source, step)));
        join_all(answers).await.into_iter().collect()
    }

    fn ask(&self, (group, node): (LaneId, NodeId), step: Step) -> Answer<Bytes> {
        let asked = (self.ticket, step);
        (self.shard).on_shard(self.shard.owner(group), move |shard, responder| {
            if node == shard.context.node {
                return shard.serve_backup(group, asked, responder);
            }
            let traffic = Traffic::Bulk;
            let to = (node, Channel { group, traffic });
            let answer = (shard.context).call(to, Op::BACKUP, vec![encode(&asked)], PATIENCE);
            shard.host.spawn(Box::pin(async move {
                responder.send(answer.await.map(|((), bytes)| bytes));
            }));
        })
    }
}

impl Drop for Backup {
    fn drop(&mut self) {
        let closing = self.sources.iter().map(|it| self.ask(*it, Step::Close));
        closing.for_each(drop);
    }
}
