//! A logical copy of a lane, for a replica that needs entries which were cleaned: the owner's state
//! with the key index and the live entries, and no word of files or positions.
//!
//! It travels as pieces. A piece is one frame, tied to its number so that a lost or repeated one is
//! noticed, and holds parts: a [`Part`], then the bytes that it announces.

mod export;
mod import;

use serde::{Deserialize, Serialize};

pub use self::export::Export;
pub use self::import::{Import, ImportError};
use crate::api::{Liveness, Place};
use crate::index::keys::KeyRow;

/// In the order that they come in.
#[derive(Serialize, Deserialize)]
enum Part {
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
        place: Place,
        index: u64,
        term: u64,
        kind: u8,
        bytes: u32,
    },
    End,
}
