//! An append as it travels to its lane's leader: its fields, and then its batches.

use bytes::Bytes;
use millrace_model::batch::{Batch, SPARE_BYTES};
use millrace_model::steps::Steps;
use millrace_replication::cluster::{decode, encode};

use crate::lane::{Append, NewBatch};

/// The parts of the message, and of those the batches' bytes, which are taken out of `append`.
pub(super) fn encode_forwarded(term: u64, append: &mut Append) -> (Vec<Bytes>, Vec<Bytes>) {
    let take = |batch: &mut NewBatch| Bytes::from(std::mem::take(&mut batch.bytes));
    let bodies = Vec::from_iter(append.batches.iter_mut().map(take));
    let sizes = Vec::from_iter(bodies.iter().map(Bytes::len));
    let fields = encode(&(term, &*append, &sizes));
    (
        std::iter::once(fields)
            .chain(bodies.iter().cloned())
            .collect(),
        bodies,
    )
}

/// The term, the append and its batches' bytes, unless they are malformed.
pub(super) fn decode_forwarded(request: &Bytes) -> Option<(u64, Append, Vec<Bytes>)> {
    let ((term, append, sizes), raw) = decode::<(u64, Append, Vec<usize>)>(request)?;
    let (mut rest, mut bodies) = (&raw[..], Vec::new());
    for (batch, &bytes) in append.batches.iter().zip(&sizes) {
        let parsed = Batch::parse_exact(rest.split_off(..bytes)?).ok()?;
        if batch.count == 0 || parsed.last_offset_delta() != batch.count - 1 {
            return None;
        }
        bodies.push(raw.slice_ref(parsed.bytes()));
    }
    let fits = sizes
        .iter()
        .all(|bytes| *bytes < millrace_io::ENTRY_BYTES_MAX / 2);
    (fits && !sizes.is_empty() && sizes.len() == append.batches.len())
        .then_some((term, append, bodies))
}

pub(super) async fn copy_bodies(append: &mut Append, bodies: &[Bytes], steps: &mut Steps) {
    for (batch, body) in append.batches.iter_mut().zip(bodies) {
        batch.bytes = Vec::with_capacity(body.len() + SPARE_BYTES);
        steps.extend(&mut batch.bytes, body).await;
    }
}
