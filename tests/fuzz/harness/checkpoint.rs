//! The manifest, a checkpoint file, and the rows of a lane or of the catalog by themselves.
//! Each part of the input is the payload of one frame.

use super::input::{join, split, varints};
use super::state::{CATALOG, LANE};
use super::store::{FILE_HEADER_BYTES, Store, frame, id_of, payloads};

const MANIFEST: u8 = 0;
const FILE: u8 = 1;
const LANE_ROWS: u8 = 2;
const CATALOG_ROWS: u8 = 3;

thread_local!(static BASE: Store = Store::after_stops(3));

pub fn run(input: &[u8]) -> bool {
    let Some((kind, input)) = input.split_first() else {
        return false;
    };
    match kind % 4 {
        MANIFEST => open_with_manifest(&BASE.with(Store::copy), input),
        FILE => open_with_checkpoint(&BASE.with(Store::copy), &split(input)),
        LANE_ROWS => LANE.read_rows(&split(input)),
        _ => CATALOG.read_rows(&split(input)),
    }
}

fn newest(store: &Store, ending: &str) -> Vec<u8> {
    store.read(store.paths(ending).last().unwrap())
}

fn frames_of(file: &[u8]) -> Vec<&[u8]> {
    payloads(&file[FILE_HEADER_BYTES..])
}

fn with_frames(old: &[u8], payloads: &[&[u8]]) -> Vec<u8> {
    let frames = Vec::from_iter(payloads.iter().map(|payload| frame(id_of(old), payload)));
    [&old[..FILE_HEADER_BYTES], &frames.concat()].concat()
}

fn open_with_manifest(store: &Store, payload: &[u8]) -> bool {
    let file = with_frames(&newest(store, "manifest"), &[payload]);
    (store.paths("manifest").iter()).for_each(|path| store.write(path, &file));
    store.exercise().is_some()
}

fn open_with_checkpoint(store: &Store, payloads: &[&[u8]]) -> bool {
    let old = newest(store, "checkpoint");
    let new = with_frames(&old, payloads);
    store.write(store.paths("checkpoint").last().unwrap(), &new);
    // The manifest lists a checkpoint by its id and its size.
    let listing = |file: &[u8]| varints(&[id_of(file), file.len() as u64]);
    let listed = listing(&with_frames(&old, &frames_of(&old)));
    let mut manifest = frames_of(&newest(store, "manifest"))[0].to_vec();
    let at = manifest
        .windows(listed.len())
        .rposition(|it| it == listed)
        .unwrap();
    manifest.splice(at..at + listed.len(), listing(&new));
    open_with_manifest(store, &manifest)
}

pub fn seeds() -> Vec<Vec<u8>> {
    let of_file = |kind, ending| BASE.with(|store| join(kind, &frames_of(&newest(store, ending))));
    let files = [of_file(MANIFEST, "manifest"), of_file(FILE, "checkpoint")];
    // Repeated, so that files get a fair share of the mutations.
    (files.iter().cycle().take(12).cloned())
        .chain(LANE.checkpoints().map(|rows| join(LANE_ROWS, &rows)))
        .chain(CATALOG.checkpoints().map(|rows| join(CATALOG_ROWS, &rows)))
        .collect()
}
