//! What timers and half messages share. Each is a pending record: stored in its lane's log, but with
//! no offset in its partition yet.

use bytes::Bytes;
use millrace_model::Offset;
use millrace_state::entry::{Entry, Records};
use millrace_state::held::HeldStep;
use millrace_state::producers::Producer;
use millrace_state::{Error, PartitionId};

use crate::lane::Lane;

/// Appends a batch of `count` records that were pending, and returns the offset of the first.
pub fn release(
    lane: &Lane,
    partition: PartitionId,
    batch: Vec<u8>,
    count: u32,
    step: HeldStep,
) -> Result<Offset, Error> {
    let base_offset = lane
        .proposed_state()
        .partitions()
        .get(partition)?
        .extent
        .end;
    let records = Records {
        event: None,
        partition,
        base_offset,
        count,
        unpacked_bytes: None,
        producer: Producer::Anonymous,
        dead_letters: None,
        held: Some(step),
    };
    lane.propose_records(records, batch);
    Ok(base_offset)
}

/// The body of a stored entry.
pub fn body_of(data: &Bytes) -> Result<Bytes, Error> {
    let (_, body) = Entry::decode(data).map_err(Error::damaged)?;
    Ok(data.slice(..body.len()))
}
