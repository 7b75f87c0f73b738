//! A leader's part in a backup. It serves one for each log: a newer one ends an older.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use millrace_io::Export;
use millrace_replication::Responder;
use millrace_replication::cluster::{Channel, Op, ReplicaSupervisor, Traffic, encode};
use millrace_replication::replica::{Machine, Replica, Stage};
use millrace_state::{Catalog, Error, LaneId, NodeId};
use serde::{Deserialize, Serialize};

use crate::routing::Router;

/// An export that nobody asks for is dropped within twice this, which frees its files.
pub const EXPORT_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Step {
    /// Answers once it has applied all that it may have acknowledged.
    Settle,
    /// Stops applying entries. The catalog answers with its lanes.
    Pause,
    /// Begins the export and goes on. Fails unless it was paused, and led, all the while.
    Open,
    /// Answers with the next piece, or with nothing at the end.
    Next,
    /// Keeps the export for its turn.
    Keep,
    /// Undoes `Pause` and `Open`.
    Close,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct StepRequest {
    /// Names the backup.
    pub ticket: u64,
    pub step: Step,
}

struct Source {
    ticket: u64,
    /// `None` while a piece is being read.
    export: Option<Export>,
    is_wanted: bool,
}

/// One shard's exports, one for each log at most.
pub struct Sources {
    router: Rc<Router>,
    /// On shard 0.
    catalog: Option<Rc<ReplicaSupervisor<Catalog>>>,
    exports: RefCell<BTreeMap<LaneId, Source>>,
}

impl Sources {
    pub fn new(router: &Rc<Router>, catalog: Option<Rc<ReplicaSupervisor<Catalog>>>) -> Rc<Self> {
        let sources = Rc::new(Self {
            router: router.clone(),
            catalog,
            exports: RefCell::default(),
        });
        router.context.mesh.register(&sources);
        sources
    }

    /// Has `node` take one step, which may be this node.
    pub(super) fn send(
        self: &Rc<Self>,
        node: NodeId,
        group: LaneId,
        request: StepRequest,
        responder: Responder<Bytes>,
    ) {
        let context = &self.router.context;
        if node == context.node {
            return self.serve(group, request, responder);
        }
        let traffic = Traffic::Bulk;
        let to = (node, Channel { group, traffic });
        let answer = context.call(to, Op::BACKUP, vec![encode(&request)], EXPORT_TIMEOUT);
        context.host.spawn(Box::pin(async move {
            responder.send(answer.await.map(|((), bytes)| bytes));
        }));
    }

    fn with<T>(
        &self,
        (group, ticket): (LaneId, u64),
        act: impl FnOnce(&mut Source) -> Option<T>,
    ) -> Result<T, Error> {
        let mut sources = self.exports.borrow_mut();
        let source = sources.get_mut(&group).filter(|it| it.ticket == ticket);
        source.and_then(act).ok_or_else(|| {
            failure("the backup was ended by a newer one, a restart, or a reader that stalled")
        })
    }

    fn close(&self, (group, ticket): (LaneId, u64)) {
        (self.exports.borrow_mut())
            .retain(|other, source| (*other, source.ticket) != (group, ticket));
    }

    /// Takes one step of the backup with this ticket, on the shard that owns `group`.
    pub(super) fn serve(
        self: &Rc<Self>,
        group: LaneId,
        StepRequest { ticket, step }: StepRequest,
        responder: Responder<Bytes>,
    ) {
        let key = (group, ticket);
        match step {
            Step::Keep => responder.send(self.with(key, |source| {
                source.is_wanted = true;
                Some(Bytes::new())
            })),
            Step::Next => {
                let own = self.clone();
                self.router.host.spawn(Box::pin(async move {
                    responder.send(own.next_piece(key).await);
                }));
            }
            _ if group == LaneId::CATALOG => {
                let replica = self.catalog.as_ref().and_then(|it| it.replica());
                let lanes = (replica.as_ref()).map(|it| Vec::from_iter(it.state().lanes()));
                let reply = encode(&lanes.unwrap_or_default());
                self.cut(replica, key, step, reply, responder);
            }
            _ => {
                let replica = self
                    .router
                    .local_lane(group)
                    .and_then(|local_lane| local_lane.supervisor.replica());
                self.cut(replica, key, step, Bytes::new(), responder);
            }
        }
    }

    fn cut<M: Machine>(
        self: &Rc<Self>,
        replica: Option<Rc<Replica<M>>>,
        (group, ticket): (LaneId, u64),
        step: Step,
        reply: Bytes,
        responder: Responder<Bytes>,
    ) {
        match (replica, step) {
            (Some(replica), Step::Settle) => {
                replica.reply_when(Stage::Applied, responder, Ok(reply))
            }
            (Some(replica), Step::Pause) => responder.send(replica.pause(ticket).map(|()| reply)),
            (Some(replica), Step::Open)
                if replica.resume(ticket) && replica.check_running().is_ok() =>
            {
                self.keep_export((group, ticket), replica.log().export());
                // A leader that was deposed without knowing it was paused while its successor was not.
                replica.reply_when(Stage::Applied, responder, Ok(reply));
            }
            (replica, _) => {
                replica.inspect(|replica| _ = replica.resume(ticket));
                self.close((group, ticket));
                responder.send(Err(Error::not_leader(group)));
            }
        }
    }

    fn keep_export(self: &Rc<Self>, key: (LaneId, u64), export: Export) {
        let source = Source {
            ticket: key.1,
            export: Some(export),
            is_wanted: true,
        };
        self.exports.borrow_mut().insert(key.0, source);
        let own = self.clone();
        self.router.host.spawn(Box::pin(async move {
            let was_wanted =
                |source: &mut Source| std::mem::take(&mut source.is_wanted).then_some(());
            while own.with(key, was_wanted).is_ok() {
                own.router.host.sleep(EXPORT_TIMEOUT).await;
            }
            own.close(key);
        }));
    }

    async fn next_piece(&self, key: (LaneId, u64)) -> Result<Bytes, Error> {
        let mut export = self.with(key, |source| source.export.take())?;
        let Some(piece) = export.next().await.map_err(Error::damaged)? else {
            self.close(key);
            return Ok(Bytes::new());
        };
        self.with(key, |source| {
            (source.export, source.is_wanted) = (Some(export), true);
            Some(piece.into())
        })
    }
}

pub(super) fn failure(reason: impl ToString) -> Error {
    let reason = reason.to_string();
    Error::ClusterRejected { reason }
}
