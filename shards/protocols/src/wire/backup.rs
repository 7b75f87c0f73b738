//! BACKUP: one request, and a backup's bytes in as many frames as they take. An empty one ends them.

use millrace_broker::api::{BeginBackup, OpenBackup, ReadBackup};

use super::call::{Call, Handled};
use super::errors::Refusal;
use crate::connection::{AfterReply, Reply};

const FRAME_BYTES_MAX: usize = 2 << 20;

pub(super) fn open(call: &Call) -> Handled {
    call.barrier(async |call| {
        let backup = call.send(BeginBackup).await?;
        next_frame(call, backup).await
    })
}

async fn next_frame(call: Call, mut backup: OpenBackup) -> Result<Reply, Refusal> {
    let read = ReadBackup {
        backup: &mut backup,
        bytes_max: FRAME_BYTES_MAX,
    };
    let Some(part) = call.send(read).await? else {
        return Ok(call.ok(|_| ()));
    };
    Ok(call
        .ok(|out| out.extend_from_slice(&part))
        .then(then_send(&call, backup)))
}

fn then_send(call: &Call, backup: OpenBackup) -> AfterReply {
    AfterReply::More(call.run(|call| next_frame(call, backup)))
}
