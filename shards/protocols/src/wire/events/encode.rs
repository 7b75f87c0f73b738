//! Events as a CBV2 batch.

use millrace_broker::api::{EventStreamHandle, Read, STORED_BYTES_MAX, Stored, damaged};
use millrace_state::Error;
use millrace_wire::v2::transcode::{ReplyWriter, Window};

use crate::wire::origin::Origin;

/// Appends a batch of `events` to `out`, and returns the bytes of their records.
pub(super) fn write_batch(
    out: &mut Vec<u8>,
    stream: &EventStreamHandle<Read>,
    events: &[Stored],
) -> Result<usize, Error> {
    let window = Window {
        from_offset: 0,
        end_offset: None,
        records_max: u32::MAX,
        bytes_max: usize::MAX,
        decompressed_bytes_max: STORED_BYTES_MAX,
    };
    let mut writer = ReplyWriter::new(out, stream.topic_name(), stream.partition() as i32, window);
    for stored in events {
        writer
            .push(&stored.batch(), Origin::of(stored).producer())
            .map_err(damaged)?;
    }
    Ok(writer.finish().bytes)
}

/// Gives the size of each event of `stream` in such a batch.
pub(super) fn sizer(
    stream: &EventStreamHandle<Read>,
) -> impl FnMut(&Stored) -> Result<usize, Error> {
    let mut scratch = Vec::new();
    move |stored| {
        scratch.clear();
        write_batch(&mut scratch, stream, std::slice::from_ref(stored))
    }
}
