//! Copying entries in steps. A large one is megabytes, and fresh memory is slow to write.

use bytes::Bytes;
use millrace_runtime::pace;

const STEP_BYTES: usize = 128 << 10;

/// Appends `bytes` to `out`, which has the room.
pub(crate) async fn extend(out: &mut Vec<u8>, bytes: &[u8]) {
    for part in bytes.chunks(STEP_BYTES) {
        pace().await;
        out.extend_from_slice(part);
    }
}

pub(crate) async fn copy(bytes: &[u8]) -> Bytes {
    let mut own = Vec::with_capacity(bytes.len());
    extend(&mut own, bytes).await;
    own.into()
}
