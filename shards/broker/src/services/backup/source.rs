//! A leader's part in a backup. It serves one for each log: a newer one ends an older.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use millrace_io::Export;
use millrace_replication::Responder;
use millrace_replication::cluster::encode;
use millrace_replication::replica::{Machine, Replica, Stage, damaged};
use millrace_state::{Error, LaneId};
use serde::{Deserialize, Serialize};

use super::failure;
use crate::routing::Router;

/// An export that nobody asks after is dropped within twice this, which frees its files.
pub const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Step {
    /// Answers once it has applied all that it may have acknowledged.
    Settle,
    /// Stands still. The catalog answers with its lanes.
    Pause,
    /// Begins the export and goes on. Fails unless it stood still, and led, all the while.
    Open,
    /// Answers with the next piece, or with nothing at the end.
    Next,
    /// Keeps the export for its turn.
    Keep,
    /// Undoes `Pause` and `Open`.
    Close,
}

struct Source {
    ticket: u64,
    /// `None` while a piece is being read.
    export: Option<Export>,
    is_wanted: bool,
}

/// One shard's exports.
#[derive(Default)]
pub struct Sources(RefCell<BTreeMap<LaneId, Source>>);

impl Sources {
    fn with<T>(
        &self,
        (group, ticket): (LaneId, u64),
        act: impl FnOnce(&mut Source) -> Option<T>,
    ) -> Result<T, Error> {
        let mut sources = self.0.borrow_mut();
        let source = sources.get_mut(&group).filter(|it| it.ticket == ticket);
        source.and_then(act).ok_or_else(|| {
            failure("the backup was ended by a newer one, a restart, or a reader that stalled")
        })
    }

    fn close(&self, (group, ticket): (LaneId, u64)) {
        (self.0.borrow_mut()).retain(|other, source| (*other, source.ticket) != (group, ticket));
    }
}

impl Router {
    /// Takes one step of the backup with this ticket, on the shard that owns `group`.
    pub fn serve_backup(
        self: &Rc<Self>,
        group: LaneId,
        (ticket, step): (u64, Step),
        responder: Responder<Bytes>,
    ) {
        let key = (group, ticket);
        match step {
            Step::Keep => responder.send(self.backups.with(key, |source| {
                source.is_wanted = true;
                Some(Bytes::new())
            })),
            Step::Next => {
                let shard = self.clone();
                self.host.spawn(Box::pin(async move {
                    responder.send(shard.next_piece(key).await);
                }));
            }
            _ if group == LaneId::CATALOG => {
                let replica = self.controller().supervisor.replica();
                let lanes = (replica.as_ref()).map(|it| Vec::from_iter(it.state().lanes()));
                let reply = encode(&lanes.unwrap_or_default());
                self.cut(replica, key, step, reply, responder);
            }
            _ => {
                let replica = self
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
                // A leader that was deposed unawares stood still while its successor did not.
                replica.reply_when(Stage::Applied, responder, Ok(reply));
            }
            (replica, _) => {
                replica.inspect(|replica| _ = replica.resume(ticket));
                self.backups.close((group, ticket));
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
        self.backups.0.borrow_mut().insert(key.0, source);
        let shard = self.clone();
        self.host.spawn(Box::pin(async move {
            let was_wanted =
                |source: &mut Source| std::mem::take(&mut source.is_wanted).then_some(());
            while shard.backups.with(key, was_wanted).is_ok() {
                shard.host.sleep(PATIENCE).await;
            }
            shard.backups.close(key);
        }));
    }

    async fn next_piece(&self, key: (LaneId, u64)) -> Result<Bytes, Error> {
        let mut export = self.backups.with(key, |source| source.export.take())?;
        let Some(piece) = export.next().await.map_err(damaged)? else {
            self.backups.close(key);
            return Ok(Bytes::new());
        };
        self.backups.with(key, |source| {
            (source.export, source.is_wanted) = (Some(export), true);
            Some(piece.into())
        })
    }
}
