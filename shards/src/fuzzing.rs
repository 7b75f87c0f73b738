//! The way in to this crate's private decoders, for the harnesses in `tests/fuzz`. It is no API.

use std::rc::Rc;

use bytes::Bytes;
use millrace_io::Owner;
use millrace_state::{Catalog, Error, LaneState, NodeId};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::cluster::{Body, Call, Op, decode, encode};
use crate::lane::held;
use crate::replica::{Owned, from_peer};
pub use crate::runtime::peers::fuzzing::read_link;
use crate::{Append, controller, events, fetch, find, groups, queues, seat, transactions};

/// An empty lane, as its log sees it.
pub fn lane() -> Rc<dyn Owner> {
    Rc::new(Owned::<LaneState>::default())
}

/// An empty catalog, as its log sees it.
pub fn catalog() -> Rc<dyn Owner> {
    Rc::new(Owned::<Catalog>::default())
}

/// What the key index knows a record's key by.
pub fn record_key(key: &[u8]) -> u128 {
    crate::keys::record_key(key)
}

/// The message that forwards an append.
pub fn forwarded(append: &Append) -> Vec<u8> {
    let (token, op) = (1, Op::Append);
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
        Body::Call { op, .. } => read_call(op, &tail),
        Body::NodeStatus { .. } | Body::Reply { .. } => true,
    }
}

fn read_call(op: Op, tail: &Bytes) -> bool {
    let read = match op {
        Op::Append => return seat::decode_forwarded(tail).is_some(),
        Op::ExportOpen | Op::ExportNext => return round_trip::<u64>(tail).is_some(),
        Op::Backup => return round_trip::<(u64, crate::backup::Step)>(tail).is_some(),
        Op::NoteBackup => call::<controller::NoteBackup>,
        Op::ConfiguredFactor => call::<controller::ConfiguredFactor>,
        Op::ChangeTopic => call::<controller::ChangeTopic>,
        Op::ChangeCluster => call::<controller::ChangeCluster>,
        Op::ChangeUser => call::<controller::ChangeUser>,
        Op::CleanOffsets => call::<crate::lane::CleanOffsets>,
        Op::ChangePartitions => call::<controller::ChangePartitions>,
        Op::ChangeQueueGroup => call::<controller::ChangeQueueGroup>,
        Op::DeleteQueueGroups => call::<controller::DeleteQueueGroups>,
        Op::Extents => call::<fetch::Extents>,
        Op::GroupNames => call::<groups::GroupNames>,
        Op::LiveGroupOn => call::<groups::LiveGroupOn>,
        Op::CommittedOffset => call::<groups::CommittedOffset>,
        Op::StartReading => call::<groups::StartReading>,
        Op::TakeMessages => call::<queues::Take>,
        Op::WatchQueues => call::<queues::Watch>,
        Op::SettleMessages => call::<queues::Settle>,
        Op::Redrive => call::<queues::Redrive>,
        Op::ResetQueues => call::<queues::Reset>,
        Op::CountQueues => call::<queues::CountQueues>,
        Op::Coordinate => call::<transactions::Coordinate>,
        Op::Participate => call::<transactions::Participate>,
        Op::StageOffsets => call::<transactions::StageOffsets>,
        Op::ListTransactions => call::<transactions::ListTransactions>,
        Op::ListHolds => call::<transactions::ListHolds>,
        Op::Recall => call::<held::Recall>,
        Op::PrepareHalf => call::<held::PrepareHalf>,
        Op::SettleHalf => call::<held::SettleHalf>,
        Op::TakeChecks => call::<held::TakeChecks>,
        Op::ListHalves => call::<held::ListHalves>,
        Op::StreamVersion => call::<events::StreamVersion>,
        Op::ReadStream => call::<events::ReadStream>,
        Op::ProveStream => call::<events::ProveStream>,
        Op::SaveSnapshot => call::<events::SaveSnapshot>,
        Op::SearchPartition => call::<find::SearchPartition>,
        Op::GroupCommits => call::<find::GroupCommits>,
    };
    read(tail)
}

fn call<C: Call>(tail: &Bytes) -> bool {
    round_trip::<Result<C::Reply, Error>>(tail);
    round_trip::<C>(tail).is_some()
}

/// Encodings are compared, since a number may come with more bytes than it needs.
fn round_trip<T: Serialize + DeserializeOwned>(bytes: &Bytes) -> Option<(T, Bytes)> {
    let (value, tail) = decode::<T>(bytes)?;
    let encoded = encode(&value);
    let (again, _) = decode::<T>(&encoded).expect("our own encoding decodes");
    assert_eq!(encode(&again), encoded);
    Some((value, tail))
}
