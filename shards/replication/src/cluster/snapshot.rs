//! Copying a whole log from its leader, for a node that has none, a damaged one, or one too far
//! behind to catch up from entries.
//!
//! The receiver asks for one piece at a time, which paces the copy. It builds the new log beside
//! the old, and installs it by rewriting the record.

use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use millrace_io::{Export, HardState, Import};
use millrace_state::{Error, NodeId, ReplicaId};

use super::fit::Purpose;
use super::{Channel, Op, Record, ReplicaSupervisor, Traffic, decode, encode};
use crate::replica::{Machine, ReplicaError, damaged};
use crate::responder::Responder;

/// After a copy's last request, how long the log behind it is kept for the receiver to join.
const HOLD: Duration = Duration::from_secs(10);

/// A copy that this node is sending.
pub struct Outgoing {
    session: u64,
    /// `None` while a piece is being read, and after the last.
    export: Option<Export>,
    index: u64,
    used: Duration,
}

impl<M: Machine> ReplicaSupervisor<M> {
    /// The first index that the receivers of copies will need, after dropping stale copies.
    pub fn export_hold(&self) -> Option<u64> {
        let (now, mut exports) = (self.context.host.now(), self.exports.borrow_mut());
        exports.retain(|_, outgoing| now < outgoing.used + HOLD);
        exports.values().map(|outgoing| outgoing.index + 1).min()
    }

    /// Opens a copy and answers with its index, term and size, or answers with its next piece.
    /// The flag is set once there are no more.
    pub fn export(
        self: &Rc<Self>,
        (node, session): (NodeId, u64),
        opens: bool,
        responder: Responder<(bool, Bytes)>,
    ) {
        let supervisor = self.clone();
        self.context.host.spawn(Box::pin(async move {
            responder.send(supervisor.read_piece(node, session, opens).await);
        }));
    }

    async fn read_piece(
        &self,
        node: NodeId,
        session: u64,
        opens: bool,
    ) -> Result<(bool, Bytes), Error> {
        let gone = || Error::not_leader(self.group);
        let (export, piece) = if opens {
            let replica = self
                .replica()
                .filter(|replica| replica.is_leader())
                .ok_or_else(gone)?;
            let export = replica.log().export();
            let hold = self.export_hold().unwrap_or(u64::MAX);
            replica.log().hold_from(Some(hold.min(export.index() + 1)));
            let position = encode(&(export.index(), export.term(), replica.size()));
            (export, Some(position))
        } else {
            let taken = self
                .exports
                .borrow_mut()
                .get_mut(&node)
                .and_then(|outgoing| outgoing.export.take_if(|_| outgoing.session == session));
            let mut export = taken.ok_or_else(gone)?;
            let piece = export.next().await.map_err(damaged)?;
            (export, piece.map(Bytes::from))
        };
        let outgoing = Outgoing {
            session,
            index: export.index(),
            export: piece.is_some().then_some(export),
            used: self.context.host.now(),
        };
        self.exports.borrow_mut().insert(node, outgoing);
        Ok((piece.is_none(), piece.unwrap_or_default()))
    }

    /// Fetches a copy from `leader`, and makes it this node's replica.
    pub async fn fetch_copy(
        self: Rc<Self>,
        leader: NodeId,
        purpose: Purpose,
    ) -> Result<(), ReplicaError> {
        let _turn = self.context.copying.lock().await;
        let fetched = self.fetch_in_turn(leader, purpose).await;
        self.context.usage.end_copy(self.context.shard);
        fetched
    }

    async fn fetch_in_turn(&self, leader: NodeId, purpose: Purpose) -> Result<(), ReplicaError> {
        let (context, host) = (&self.context, &self.context.host);
        let channel = Channel {
            group: self.group,
            traffic: Traffic::Bulk,
        };
        let session = encode(&host.random());
        let ask = |op| context.call::<bool>((leader, channel), op, vec![session.clone()], HOLD);
        let (_, position) = ask(Op::EXPORT_OPEN).await?;
        let ((index, term), size) = decode(&position).ok_or(Error::not_leader(self.group))?;
        if !self.make_room(purpose, decode(&size).map(|(size, _)| size)) {
            return Ok(());
        }
        tracing::info!(group = %self.name(), %leader, index, "copying the log from its leader");

        let known = self.record.borrow().clone();
        let is_alternate = match &known {
            Some(record) => record.replica.is_some() && !record.is_alternate,
            // Without a record, what is in the first directory may be all that an operator has.
            None => {
                let first = context
                    .disk
                    .list(&context.layout.log_dir(self.group, false))
                    .await;
                first.is_ok_and(|names| !names.is_empty())
            }
        };
        let dir = context.layout.log_dir(self.group, is_alternate);
        let copied = async {
            let (disk, options) = (context.disk.clone(), self.copy_options());
            let mut import = Import::begin(host.clone(), disk, dir, options).await?;
            loop {
                let began = host.now();
                match ask(Op::EXPORT_NEXT).await? {
                    (false, piece) if !self.is_closed.get() => import.put(&piece).await?,
                    _ => return Ok::<_, ReplicaError>(import),
                }
                // A third of the time is left to both disks' other work.
                host.sleep((host.now() - began) / 2).await;
            }
        };
        let import = match copied.await {
            Ok(_) if self.is_closed.get() => return Ok(()),
            Ok(import) => import,
            Err(error) => {
                self.destroy(is_alternate).await;
                return Err(error);
            }
        };

        let known = known.unwrap_or_default();
        let mut record = Record {
            replica: Some(ReplicaId::new(context.node, host.random() as u32)),
            is_alternate,
            has_lost_entries: false,
            doubt: None,
            is_fenced: false,
            // The survivor that a fenced replica defers to is among those that it banned.
            banned: if known.is_fenced {
                Vec::new()
            } else {
                known.banned.clone()
            },
            ..known.clone()
        };
        let mut hard_state = HardState {
            term,
            vote: 0,
            commit: index,
        };
        if let Some(old) = self.replica() {
            // A sound replica keeps its id and its vote, so it must lose nothing that it has acked.
            let is_sound = !old.is_damaged() || (old.is_behind() && !old.has_lost_entries());
            if is_sound && !known.is_fenced {
                if !old.is_covered_by(index, term) {
                    old.clear_behind();
                    self.destroy(is_alternate).await;
                    return Ok(());
                }
                (record.replica, record.doubt) = (Some(old.id), old.doubt());
                if old.term() >= term {
                    (hard_state.term, hard_state.vote) = (old.term(), old.vote());
                }
            }
            self.set_replica(None);
            old.abandon().await;
        }
        context.usage.install_copy(context.shard, self.group);
        let installed = async {
            import.finish(hard_state).await?;
            Ok::<_, ReplicaError>(
                record
                    .write(&*context.disk, &context.layout, self.group)
                    .await?,
            )
        };
        let installed = installed.await;
        // Whichever record is on the disk now names a whole log.
        self.open(false).await?;
        if installed.is_ok() {
            context.snapshots_installed.add(1);
        }
        installed
    }
}
