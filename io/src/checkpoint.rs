//! The file of a checkpoint: the owner's state at one applied index, and which entries are live.

use millrace_runtime::disk::Access;
use millrace_runtime::pace;

use crate::dir::{Appender, Dir, Name};
use crate::error::{DamageKind, JobError, OpenError};
use crate::format::{FILE_HEADER_BYTES, take_frame};
use crate::liveness::Liveness;
use crate::manifest::Checkpoint;

/// A checkpoint's file, verified whole.
#[derive(Default)]
pub(crate) struct Contents {
    pub liveness: Liveness,
    pub chunks: Vec<Vec<u8>>,
}

pub(crate) async fn load(dir: &Dir, checkpoint: &Checkpoint) -> Result<Contents, OpenError> {
    let (id, name) = (checkpoint.id, Name::Checkpoint(checkpoint.id));
    if id == 0 {
        return Ok(Contents::default());
    }
    let bytes = dir
        .open(name, Access::Read)
        .await?
        .read_range(0, checkpoint.bytes)
        .await?;
    dir.check_header(name, Some(id), &bytes)?;
    let damaged = |rest: &[u8]| {
        dir.damage(
            name,
            (bytes.len() - rest.len()) as u64,
            DamageKind::Contents,
        )
    };
    let mut rest = &bytes[FILE_HEADER_BYTES..];
    let frame = take_frame(id, &mut rest).ok_or_else(|| damaged(rest))?;
    let liveness = Liveness::decode(frame).await;
    let mut contents = Contents {
        liveness: liveness.ok_or_else(|| damaged(rest))?,
        chunks: Vec::new(),
    };
    while ((bytes.len() - rest.len()) as u64) < checkpoint.bytes {
        let chunk = take_frame(id, &mut rest).ok_or_else(|| damaged(rest))?;
        contents.chunks.push(chunk.to_vec());
        pace().await;
    }
    Ok(contents)
}

/// Starts a checkpoint's file. The chunks follow as frames.
pub(crate) async fn begin(dir: &Dir, id: u64, liveness: &Liveness) -> Result<Appender, JobError> {
    let mut file = Appender::create(dir, Name::Checkpoint(id), id, 0).await?;
    file.put_frame(id, &liveness.encode(Vec::new()).await)
        .await?;
    Ok(file)
}
