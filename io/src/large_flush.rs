//! Writes the flush of one large entry in pieces, so that it is never copied in one step, nor held twice.
//!
//! A crash can leave any of the pieces, as it can leave any sectors of one write.

use std::io;
use std::rc::Rc;

use bytes::Bytes;
use futures_lite::future::yield_now;
use millrace_runtime::disk::{File, Unwritten};

use crate::in_order::InOrder;

const PIECE_BYTES: usize = 1 << 20;
const PIECES_IN_FLIGHT_MAX: usize = 4;
pub(crate) const BYTES_MIN: usize = 2 * PIECE_BYTES;

/// As [`File::write`], for `parts` that make whole blocks together.
pub(crate) async fn write(file: Rc<dyn File>, position: u64, parts: Vec<Bytes>) -> io::Result<()> {
    let bytes: usize = parts.iter().map(Bytes::len).sum();
    let (mut writes, mut next) = (InOrder::new(), 0);
    loop {
        while next < bytes && writes.len() < PIECES_IN_FLIGHT_MAX {
            let end = bytes.min(next + PIECE_BYTES);
            writes.push(
                end,
                file.write(position + next as u64, end - next, &mut |out| {
                    fill(&parts, next, out)
                }),
            );
            next = end;
            writes.start().await;
            yield_now().await;
        }
        let (end, error) = match writes.next().await {
            None => return Ok(()),
            Some((_, Ok(()))) => continue,
            Some((end, Err(error))) => (end, error),
        };
        // No write is dropped, and none may fail unnoticed in a way that a retry would hide.
        while let Some((_, result)) = writes.next().await {
            if let Err(error) = result {
                error.downcast::<Unwritten>()?;
            }
        }
        let (kind, mut rest) = (error.kind(), error.downcast::<Unwritten>()?);
        let own = rest.bytes.len();
        rest.bytes.resize(own + bytes - end, 0);
        fill(&parts, end, &mut rest.bytes[own..]);
        return Err(io::Error::new(kind, rest));
    }
}

/// Fills `out` with the bytes of `parts` that follow the first `skipped`.
fn fill(parts: &[Bytes], mut skipped: usize, mut out: &mut [u8]) {
    for part in parts {
        let rest = &part[skipped.min(part.len())..];
        skipped = skipped.saturating_sub(part.len());
        let (filled, free) = out.split_at_mut(rest.len().min(out.len()));
        filled.copy_from_slice(&rest[..filled.len()]);
        out = free;
    }
}
