//! The way in to this crate's private decoders, for the harnesses in `tests/fuzz`. It is no API.

use std::rc::Rc;

use bytes::Bytes;
use millrace_io::Owner;
use millrace_replication::cluster::{Body, Op, encode};
use millrace_replication::key_index;
use millrace_replication::replica::{AppliedState, from_peer};
use millrace_state::settings::Durability;
use millrace_state::{Catalog, LaneState, NodeId, PartitionId};

use crate::inbox::handlers;
use crate::lane::{Append, NewBatch, Principal};
use crate::routing::round_trip;

pub use millrace_replication::peers::fuzzing::read_link;

/// An empty lane, as its log sees it.
pub fn lane() -> Rc<dyn Owner> {
    Rc::new(AppliedState::<LaneState>::default())
}

/// An empty catalog, as its log sees it.
pub fn catalog() -> Rc<dyn Owner> {
    Rc::new(AppliedState::<Catalog>::default())
}

/// What the key index knows a record's key by.
pub fn record_key(key: &[u8]) -> u128 {
    key_index::record_key(key)
}

/// The message that forwards an append of `batch`.
pub fn forwarded(batch: NewBatch) -> Vec<u8> {
    let append = &Append {
        partition: PartitionId(1),
        batches: vec![batch],
        durability: Durability::Replicated,
        copies_min: 1,
        caller: Principal::default(),
        is_event_sourced: false,
        queued_at: None,
    };
    let (token, op) = (1, Op::APPEND);
    let sizes = Vec::from_iter(append.batches.iter().map(|batch| batch.bytes.len()));
    let mut message = Body::Call { token, op }.encode(NodeId(1)).to_vec();
    message.extend(encode(&(1u64, append, sizes)));
    message.extend(append.batches.iter().flat_map(|batch| &batch.bytes));
    message
}

/// Whether a node would take this message. What follows a call is also read as that call's reply.
pub fn read_message(message: &Bytes) -> bool {
    let Some(((_, body), tail)) = round_trip::<(NodeId, Body)>(message) else {
        return false;
    };
    match body {
        Body::Raft(head) => from_peer(&head, tail, 100)
            .inspect(|message| assert_eq!(message.entries.len(), head.entries.len()))
            .is_some(),
        Body::Call { op, .. } => handlers()
            .get(&op)
            .is_some_and(|handler| (handler.decode)(&tail)),
        Body::NodeStatus { .. } | Body::Reply { .. } => true,
    }
}
