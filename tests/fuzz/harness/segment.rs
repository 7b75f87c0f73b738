//! A segment that a start replays. Each part of the input is one flush, without its padding.

use crc32c::{crc32c, crc32c_append};

use super::input::{join, split};
use super::store::{BLOCK_BYTES, Store, id_of, length_at, number_at, sized};

const FLUSH_HEADER_BYTES: usize = 96;
const ENTRY_HEADER_BYTES: usize = 25;
/// Where a flush's header has the previous checksum, and its own length.
const PREVIOUS_AT: usize = 32;
const LENGTH_AT: usize = 84;

/// With this bit in the first byte, lengths stay as the input gives them.
const KEEPS_LENGTHS: u8 = 1;

thread_local!(static BASE: Store = Store::after_stops(0));

pub fn run(input: &[u8]) -> bool {
    let Some((flags, input)) = input.split_first() else {
        return false;
    };
    let store = BASE.with(Store::copy);
    let path = &store.paths("segment")[0];
    let old = store.read(path);
    let mut file = old[..BLOCK_BYTES].to_vec();
    let mut previous = length_at(&old, BLOCK_BYTES + PREVIOUS_AT) as u32;
    for part in split(input) {
        let mut flush = sized(part, part.len().max(FLUSH_HEADER_BYTES));
        previous = seal(&mut flush, &file, previous, flags & KEEPS_LENGTHS != 0);
        file.extend(sized(&flush, flush.len().next_multiple_of(BLOCK_BYTES)));
    }
    store.write(path, &sized(&file, file.len().max(old.len())));
    // A dump looks for entries at every byte, which is too slow to do each time.
    if input.len().is_multiple_of(16) {
        store.dump();
    }
    store.exercise().is_some()
}

/// Makes `flush` the next one of `file`, and returns its checksum.
fn seal(flush: &mut [u8], file: &[u8], previous: u32, keeps_lengths: bool) -> u32 {
    let put = |flush: &mut [u8], at: usize, number: u32| {
        flush[at..at + 4].copy_from_slice(&number.to_le_bytes());
    };
    let (nonce, start) = (number_at(file, 44), file.len() as u64);
    let (mut at, mut count, mut headers) = (FLUSH_HEADER_BYTES, 0, 0);
    while let Some(room) = flush.len().checked_sub(at + ENTRY_HEADER_BYTES) {
        let mut bytes = length_at(flush, at + 4).min(room);
        if !keeps_lengths {
            // The last entry takes what a mutation has added.
            bytes = if room - bytes < ENTRY_HEADER_BYTES {
                room
            } else {
                bytes
            };
            put(flush, at + 4, bytes as u32);
        }
        let end = at + ENTRY_HEADER_BYTES + bytes;
        let checksum = crc32c(&flush[at + 4..end]) ^ (nonce ^ (start + at as u64)) as u32;
        put(flush, at, checksum);
        headers = crc32c_append(headers, &flush[at..at + ENTRY_HEADER_BYTES]);
        (at, count) = (end, count + 1);
    }
    if !keeps_lengths {
        put(flush, LENGTH_AT, at as u32);
        put(flush, LENGTH_AT + 4, count);
    }
    put(flush, LENGTH_AT + 8, headers);
    flush[8..PREVIOUS_AT]
        .copy_from_slice(&[nonce, id_of(file), start].map(u64::to_le_bytes).concat());
    put(flush, PREVIOUS_AT, previous);
    let checksum = crc32c(&flush[8..FLUSH_HEADER_BYTES]);
    put(flush, 4, checksum);
    checksum
}

pub fn seeds() -> Vec<Vec<u8>> {
    let file = BASE.with(|store| store.read(&store.paths("segment")[0]));
    let blocks = file
        .chunks(BLOCK_BYTES)
        .filter(|block| block.starts_with(b"FLSH"));
    let flushes = Vec::from_iter(blocks.map(|block| &block[..length_at(block, LENGTH_AT)]));
    // A wrong seal would pass for a torn tail, which a start cuts without complaint.
    let (mut first, previous) = (flushes[0].to_vec(), length_at(flushes[0], PREVIOUS_AT));
    seal(&mut first, &file[..BLOCK_BYTES], previous as u32, false);
    assert_eq!(first, flushes[0]);
    vec![join(0, &flushes), join(KEEPS_LENGTHS, &flushes)]
}
