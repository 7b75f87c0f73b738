//! The parts that a snapshot is encoded as.

use serde::{Deserialize, Serialize};

use crate::api::StreamPosition;
use crate::index::keys::row::KeyRow;
use crate::liveness::Liveness;

/// In the order that they come in.
#[derive(Serialize, Deserialize)]
pub(super) enum Part {
    Start {
        index: u64,
        term: u64,
        liveness: Liveness,
    },
    Chunk {
        bytes: u32,
    },
    Rows(Vec<KeyRow>),
    Entry {
        place: StreamPosition,
        index: u64,
        term: u64,
        kind: u8,
        bytes: u32,
    },
    End,
}
