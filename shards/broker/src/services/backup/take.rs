//! The part of the node that was asked for a backup: it cuts the logs, then reads them in turn.

use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use millrace_replication::Answer;
use millrace_replication::cluster::decode;
use millrace_runtime::join_all;
use millrace_state::catalog::CatalogEntry;
use millrace_state::{Error, LaneId, NodeId};

use super::format::{Contents, block};
use super::source::{EXPORT_TIMEOUT, Sources, Step, StepRequest, failure};
use crate::routing::Router;
use crate::services::catalog::NoteBackup;

/// A cut fails if a leader changes or is slow. These tries outlast an election or two.
const CUT_TRIES: u32 = 10;
const CUT_PAUSE: Duration = Duration::from_millis(500);

/// A backup that is being read. Dropping it frees the files that it holds.
pub struct Backup {
    router: Rc<Router>,
    ticket: u64,
    taken_ms: i64,
    head: Option<Vec<u8>>,
    /// The logs that are left, each with the node that exports it.
    sources: VecDeque<(LaneId, NodeId)>,
    kept_at: Duration,
}

impl Backup {
    /// Cuts every log of the cluster at one moment, which is after this call.
    pub async fn begin(router: &Rc<Router>) -> Result<Self, Error> {
        let needed = CatalogEntry::Backup { taken_ms: 0 }.protocol();
        router.catalog().cluster().check_protocol(needed)?;
        let mut tries = 1..CUT_TRIES;
        loop {
            match Self::cut_logs(router).await {
                Ok(backup) => return Ok(backup),
                Err(_) if tries.next().is_some() && !router.context.is_stopping.get() => {
                    router.host.sleep(CUT_PAUSE).await;
                }
                Err(error) => {
                    return Err(failure(format!(
                        "a backup needs a leader for every lane ({error}); see `millrace cluster status`"
                    )));
                }
            }
        }
    }

    async fn cut_logs(router: &Rc<Router>) -> Result<Self, Error> {
        let (catalog, cluster_status) = (router.catalog(), router.cluster_status());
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
        let mut backup = Self {
            router: router.clone(),
            ticket: router.host.random(),
            taken_ms: router.host.wall_ms(),
            head: None,
            sources: groups.map(source).collect::<Result<_, Error>>()?,
            kept_at: router.host.now(),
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

    /// The next bytes, about 1 MiB of them, or `None` at the end. After an error, begin again.
    pub async fn next_bytes(&mut self) -> Result<Option<Vec<u8>>, Error> {
        if let Some(head) = self.head.take() {
            return Ok(Some(head));
        }
        let (router, taken_ms) = (self.router.clone(), self.taken_ms);
        let Some(&source) = self.sources.front() else {
            if let Err(error) = router.ask(LaneId::CATALOG, NoteBackup { taken_ms }).await {
                tracing::warn!(%error, "a backup is whole, but the catalog has no note of it");
            }
            return Ok(None);
        };
        if router.host.now() > self.kept_at + EXPORT_TIMEOUT / 10 {
            self.kept_at = router.host.now();
            self.ask_all(Step::Keep).await?;
        }
        let began = router.host.now();
        let piece = self.ask(source, Step::Next).await?;
        if piece.is_empty() {
            self.sources.pop_front();
        }
        // A third of the time is left to the disk's other work.
        router.host.sleep((router.host.now() - began) / 2).await;
        Ok(Some(block(&piece)))
    }

    async fn ask_all(&self, step: Step) -> Result<Vec<Bytes>, Error> {
        let answers = Vec::from_iter(self.sources.iter().map(|source| self.ask(*source, step)));
        join_all(answers).await.into_iter().collect()
    }

    fn ask(&self, (group, node): (LaneId, NodeId), step: Step) -> Answer<Bytes> {
        let (request, owner) = (
            StepRequest {
                ticket: self.ticket,
                step,
            },
            self.router.owner(group),
        );
        self.router
            .context
            .mesh
            .call(owner, move |sources: &Rc<Sources>, responder| {
                sources.send(node, group, request, responder);
            })
    }
}

impl Drop for Backup {
    fn drop(&mut self) {
        let closing = self.sources.iter().map(|it| self.ask(*it, Step::Close));
        closing.for_each(drop);
    }
}
