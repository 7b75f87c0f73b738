//! The stored encoding of entries and checkpoint rows.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::Error;

/// A checkpoint is encoded this much at a time, so that writing one never stalls a core.
const CHUNK_BYTES: usize = 16 * 1024;

/// Stored bytes whose checksum is right, but that this version cannot have written.
#[derive(Debug, thiserror::Error)]
pub enum DecodeError {
    #[error("an entry is shorter than its trailer says")]
    Truncated,
    #[error("an entry or checkpoint row is of an unknown kind, perhaps from a newer Millrace: {0}")]
    Unknown(#[from] postcard::Error),
    #[error("stored topic settings are not understood, perhaps from a newer Millrace: {0}")]
    Settings(#[from] Error),
    /// Each row is valid alone, but no broker writes them together.
    #[error("checkpoint rows contradict each other")]
    Contradiction,
}

pub(crate) fn append(value: &impl Serialize, buffer: Vec<u8>) -> Vec<u8> {
    postcard::to_extend(value, buffer).expect("stored types have known lengths")
}

/// Encodes `rows` lazily. No row spans two chunks.
pub(crate) fn chunks<R: Serialize>(
    mut rows: impl Iterator<Item = R>,
) -> impl Iterator<Item = Vec<u8>> {
    std::iter::from_fn(move || {
        let mut chunk = Vec::new();
        while chunk.len() < CHUNK_BYTES
            && let Some(row) = rows.next()
        {
            chunk = append(&row, chunk);
        }
        (!chunk.is_empty()).then_some(chunk)
    })
}

pub(crate) fn rows<R: DeserializeOwned>(mut chunk: &[u8]) -> Result<Vec<R>, DecodeError> {
    let mut rows = Vec::new();
    while !chunk.is_empty() {
        let (row, rest) = postcard::take_from_bytes(chunk)?;
        rows.push(row);
        chunk = rest;
    }
    Ok(rows)
}

/// Stores a slice of bytes as serde would by itself, but with one copy instead of a call for each.
pub(crate) mod bytes {
    use std::sync::Arc;

    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(bytes)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Arc<[u8]>, D::Error> {
        <&[u8]>::deserialize(deserializer).map(Arc::from)
    }
}
