//! The parts that a snapshot is encoded as.

use serde::{Deserialize, Serialize};

use crate::api::StreamPosition;
use crate::codec;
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

impl Part {
    /// Appends a [`Part::Start`], a slice at a time.
    pub async fn append_start(
        index: u64,
        term: u64,
        liveness: &Liveness,
        piece: Vec<u8>,
    ) -> Vec<u8> {
        const VARIANT: u32 = 0;
        liveness
            .encode(codec::append(&(VARIANT, index, term), piece))
            .await
    }
}
