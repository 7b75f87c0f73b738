//! BACKUP: one request, and a backup's bytes in as many frames as they take. An empty one ends them.

use bytes::Bytes;
use millrace_broker::services::backup::Backup;
use millrace_state::{Error, Outcome};

use super::Call;
use super::errors::Refusal;
use crate::connection::{Reply, Step, Then};

const FRAME_BYTES_MAX: usize = 2 << 20;

pub(super) fn open(call: &Call) -> Step {
    Step::Barrier(call.run(async |call| {
        let shard = &call.session.shard;
        shard.current_catalog().await?;
        let backup = Backup::begin(shard).await?;
        tracing::info!(caller = ?call.session.principal(), "a backup has begun");
        next_frame(call, backup, Bytes::new()).await
    }))
}

async fn next_frame(call: Call, mut backup: Backup, mut unsent: Bytes) -> Result<Reply, Refusal> {
    let session = &call.session;
    if session.is_hung_up() {
        let outcome = Outcome::NotAccepted;
        return Err(Error::ShuttingDown { outcome }.into());
    }
    session.admit(call.command.permissions())?;
    if unsent.is_empty() {
        let Some(bytes) = backup.next_bytes().await? else {
            tracing::info!(caller = ?session.principal(), "a backup was sent whole");
            return Ok(call.ok(|_| ()));
        };
        unsent = bytes.into();
    }
    let part = unsent.split_to(unsent.len().min(FRAME_BYTES_MAX));
    session.count_backup_bytes(part.len());
    Ok(Reply {
        then: then_send(&call, backup, unsent),
        ..call.ok(|out| out.extend_from_slice(&part))
    })
}

fn then_send(call: &Call, backup: Backup, unsent: Bytes) -> Then {
    Then::More(call.run(|call| next_frame(call, backup, unsent)))
}
