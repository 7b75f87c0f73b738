//! A run of the index or of the key index, among enough others that a start merges them.
//! The parts of the input are a block of items or rows, two frames of summaries, and the footer.

use super::input::{join, split, varints};
use super::store::{BLOCK_BYTES, Store, frame, id_of, payloads, sized};

const RUN: u8 = 0;
const KEYS: u8 = 1;
const HALF_BYTES: usize = BLOCK_BYTES / 2;

thread_local!(static BASES: [Store; 2] = [8, 4].map(Store::after_stops));

fn base(kind: u8) -> (Store, std::path::PathBuf) {
    let store = BASES.with(|bases| bases[usize::from(kind)].copy());
    let path = store.paths(["run", "keys"][usize::from(kind)]).pop();
    (store, path.unwrap())
}

fn block(id: u64, number: u64, contents: &[u8]) -> Vec<u8> {
    let contents = sized(contents, BLOCK_BYTES - 4);
    let covered = [&id.to_le_bytes()[..], &number.to_le_bytes(), &contents].concat();
    [&crc32c::crc32c(&covered).to_le_bytes()[..], &contents].concat()
}

pub fn run(input: &[u8]) -> bool {
    let Some((kind, input)) = input.split_first() else {
        return false;
    };
    let [contents, first, second, footer] = split(input)[..] else {
        return false;
    };
    let (kind, (store, path)) = (kind % 2, base(kind % 2));
    let old = store.read(&path);
    let id = id_of(&old);
    let [first, second, footer] = [first, second, footer].map(|payload| frame(id, payload));
    let mut file = old[..BLOCK_BYTES].to_vec();
    // A run numbers its blocks from the first with items, and a key run from its header.
    file.extend(block(id, kind.into(), contents));
    if kind == RUN {
        // At fixed places, so that the footer still fits when their sizes change.
        file.extend(sized(&first, HALF_BYTES));
        file.extend(sized(&second, HALF_BYTES));
    } else {
        file.extend(&old[2 * BLOCK_BYTES..3 * BLOCK_BYTES]);
        file.extend(sized(&[first, second].concat(), BLOCK_BYTES));
    }
    file.extend(footer);
    store.write(&path, &file);
    store.exercise().is_some()
}

pub fn seeds() -> Vec<Vec<u8>> {
    let seed = |kind| {
        let (store, path) = base(kind);
        let file = store.read(&path);
        let blocks = Vec::from_iter(file.chunks(BLOCK_BYTES));
        let end = blocks[1].iter().rposition(|byte| *byte != 0).unwrap();
        let frames = payloads(blocks[blocks.len() - 2]);
        let footer = match kind {
            RUN => varints(&[3, 1, 4096, 8192, 2, 8192, 10240, 3, 10240, 12288]),
            _ => payloads(blocks[blocks.len() - 1]).concat(),
        };
        join(kind, &[&blocks[1][4..=end], frames[0], frames[1], &footer])
    };
    [RUN, KEYS].map(seed).into()
}
