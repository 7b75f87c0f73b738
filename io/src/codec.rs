//! Long lists in postcard's encoding, made and read a slice at a time.

use millrace_runtime::pace;
use serde::Serialize;
use serde::de::DeserializeOwned;

const STEP_ITEMS: usize = 256;

pub(crate) fn append(value: &impl Serialize, bytes: Vec<u8>) -> Vec<u8> {
    postcard::to_extend(value, bytes).expect("it is plain data")
}

/// Appends them as a sequence, or as a map if they are pairs.
pub(crate) async fn append_all(
    items: impl ExactSizeIterator<Item = impl Serialize>,
    bytes: Vec<u8>,
) -> Vec<u8> {
    let mut bytes = append(&items.len(), bytes);
    for (count, item) in (1..).zip(items) {
        bytes = append(&item, bytes);
        if count % STEP_ITEMS == 0 {
            pace().await;
        }
    }
    bytes
}

pub(crate) fn take<T: DeserializeOwned>(bytes: &mut &[u8]) -> Option<T> {
    let (value, rest) = postcard::take_from_bytes(bytes).ok()?;
    *bytes = rest;
    Some(value)
}

pub(crate) async fn take_all<T: DeserializeOwned>(bytes: &mut &[u8]) -> Option<Vec<T>> {
    let count: usize = take(bytes)?;
    let mut items = Vec::with_capacity(count.min(bytes.len() / 4));
    while items.len() < count {
        items.push(take(bytes)?);
        if items.len().is_multiple_of(STEP_ITEMS) {
            pace().await;
        }
    }
    Some(items)
}
