//! Copying a whole log from its leader, for a node that has none, a damaged one, or one too far
//! behind to catch up from entries.
//!
//! The receiver asks for one piece at a time, which paces the copy. It builds the new log beside
//! the old, and installs it by rewriting the record.

use std::rc::Rc;

use millrace_io::{HardState, Import};
use millrace_state::{Error, NodeId, ReplicaId};

use super::exports::HOLD;
use super::snapshot_space::Purpose;
use super::supervisor::ReplicaSupervisor;
use crate::node::{Channel, Op, ReplicaRecord, Traffic, decode, encode};
use crate::replica::{Machine, ReplicaError};

/// Fetches a snapshot from `leader`, and makes it this node's replica.
pub(super) async fn fetch<M: Machine>(
    supervisor: Rc<ReplicaSupervisor<M>>,
    leader: NodeId,
    purpose: Purpose,
) -> Result<(), ReplicaError> {
    let _turn = supervisor.context.copying.lock().await;
    let fetched = fetch_in_turn(&supervisor, leader, purpose).await;
    supervisor.context.usage.end_copy(supervisor.context.shard);
    fetched
}

async fn fetch_in_turn<M: Machine>(
    supervisor: &ReplicaSupervisor<M>,
    leader: NodeId,
    purpose: Purpose,
) -> Result<(), ReplicaError> {
    let (context, host) = (&supervisor.context, &supervisor.context.host);
    let channel = Channel {
        group: supervisor.group,
        traffic: Traffic::Bulk,
    };
    let session = encode(&host.random());
    let ask = |op| context.call::<bool>((leader, channel), op, vec![session.clone()], HOLD);
    let (_, position) = ask(Op::EXPORT_OPEN).await?;
    let ((index, term), size) = decode(&position).ok_or(Error::not_leader(supervisor.group))?;
    let size = decode(&size).map(|(size, _)| size);
    if !supervisor.space.claim(purpose, size, supervisor.replica()) {
        return Ok(());
    }
    tracing::info!(group = %supervisor.name(), %leader, index, "copying the log from its leader");

    let known = supervisor.record.borrow().clone();
    let is_alternate = match &known {
        Some(record) => record.replica.is_some() && !record.is_alternate,
        // Without a record, what is in the first directory may be all that an operator has.
        None => {
            let first = context
                .disk
                .list(&context.layout.log_dir(supervisor.group, false))
                .await;
            first.is_ok_and(|names| !names.is_empty())
        }
    };
    let dir = context.layout.log_dir(supervisor.group, is_alternate);
    let copied = async {
        let (disk, options) = (context.disk.clone(), supervisor.space.log_options());
        let mut import = Import::begin(host.clone(), disk, dir, options).await?;
        loop {
            let began = host.now();
            match ask(Op::EXPORT_NEXT).await? {
                (false, piece) if !supervisor.is_closed.get() => import.put(&piece).await?,
                _ => return Ok::<_, ReplicaError>(import),
            }
            // A third of the time is left to both disks' other work.
            host.sleep((host.now() - began) / 2).await;
        }
    };
    let import = match copied.await {
        Ok(_) if supervisor.is_closed.get() => return Ok(()),
        Ok(import) => import,
        Err(error) => {
            supervisor.destroy(is_alternate).await;
            return Err(error);
        }
    };

    let known = known.unwrap_or_default();
    let mut record = ReplicaRecord {
        replica: Some(ReplicaId::new(context.node, host.random() as u32)),
        is_alternate,
        has_lost_entries: false,
        torn_flush: None,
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
    if let Some(old) = supervisor.replica() {
        // A sound replica keeps its id and its vote, so it must lose nothing that it has acked.
        let is_sound = !old.is_damaged() || (old.is_behind() && !old.has_lost_entries());
        if is_sound && !known.is_fenced {
            if !old.is_covered_by(index, term) {
                old.clear_behind();
                supervisor.destroy(is_alternate).await;
                return Ok(());
            }
            (record.replica, record.torn_flush) = (Some(old.id), old.torn_flush());
            if old.term() >= term {
                (hard_state.term, hard_state.vote) = (old.term(), old.vote());
            }
        }
        supervisor.set_replica(None);
        old.abandon().await;
    }
    context.usage.install_copy(context.shard, supervisor.group);
    let installed = async {
        import.finish(hard_state).await?;
        Ok::<_, ReplicaError>(
            record
                .write(&*context.disk, &context.layout, supervisor.group)
                .await?,
        )
    };
    let installed = installed.await;
    // Whichever record is on the disk now names a whole log.
    supervisor.open(false).await?;
    if installed.is_ok() {
        context.snapshots_installed.add(1);
    }
    installed
}
