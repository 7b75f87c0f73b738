//! Makes the files of the log's own segments, and holds them open for writing.

use std::rc::Rc;

use millrace_runtime::Host;
use millrace_runtime::disk::Access;

use crate::api::LogOptions;
use crate::dir::{Dir, Handle};
use crate::error::JobError;
use crate::format::{BLOCK, Link, Position};
use crate::limits::Limits;
use crate::manifest::{Origin, Segment};

/// A segment that is being written, or will be.
#[derive(Clone)]
pub(crate) struct OpenSegment {
    pub segment: Rc<Segment>,
    pub handle: Handle,
}

/// Makes the file of an empty segment, new or recycled, durable under its name.
pub(crate) async fn prepare(dir: &Dir, segment: Segment) -> Result<OpenSegment, JobError> {
    let is_new = segment.file == segment.id;
    let handle = if is_new {
        let handle = dir.create(segment.name(), Access::WriteDurably).await?;
        handle.allocate(segment.bytes.get()).await?;
        handle
    } else {
        dir.open(segment.name(), Access::WriteDurably).await?
    };
    handle
        .write(0, &dir.header(segment.name(), segment.id, segment.nonce))
        .await?;
    if is_new {
        handle.sync_new().await?;
        dir.sync().await?;
    }
    Ok(OpenSegment {
        segment: Rc::new(segment),
        handle,
    })
}

/// Makes the small segment that a log starts in, and returns it with the place of its first flush.
pub(crate) async fn first_segment(
    host: &dyn Host,
    dir: &Dir,
    options: &LogOptions,
    id: u64,
) -> Result<(OpenSegment, Link), JobError> {
    let bytes = Limits::new(options).small_segment_bytes();
    let first = prepare(dir, Segment::new(id, host.random(), Origin::Log, bytes)).await?;
    if options.zero_ahead {
        first.handle.zero(BLOCK, (bytes - BLOCK) as usize).await?;
        first.segment.initialized_bytes.set(bytes);
    }
    Ok((
        first,
        Link {
            position: Position {
                segment: id,
                offset: BLOCK,
            },
            previous: 0,
        },
    ))
}
