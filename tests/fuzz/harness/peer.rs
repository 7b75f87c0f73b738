//! What another node sends: a link's greeting and framing, messages, snapshots and entries.

use bytes::Bytes;
use millrace_broker::api::NewBatch;
use millrace_broker::fuzzing;
use millrace_model::compression::Codec;
use millrace_state::producers::Producer;

use super::batch;
use super::input::{guess, join, split};
use super::state::{CATALOG, LANE};
use super::store::Store;

const LINK: u8 = 0;
const MESSAGE: u8 = 1;
const SNAPSHOT: u8 = 2;
const LANE_ENTRIES: u8 = 3;
const CATALOG_ENTRIES: u8 = 4;

const GREETING_BYTES: usize = 42;
/// More than there are kinds of call.
const CALLS_MAX: u8 = 127;

pub fn run(input: &[u8]) -> bool {
    let Some((kind, input)) = input.split_first() else {
        return false;
    };
    match kind % 5 {
        LINK => read_link(&split(input)),
        MESSAGE => fuzzing::read_message(&Bytes::copy_from_slice(input)),
        SNAPSHOT => {
            let store = Store::empty();
            store.import(&split(input)).is_some() && store.exercise().is_some()
        }
        LANE_ENTRIES => LANE.read_entries(&split(input)),
        _ => CATALOG.read_entries(&split(input)),
    }
}

/// The first part goes as it is, and each later one is framed as a message.
fn read_link(parts: &[&[u8]]) -> bool {
    let mut stream = parts[0].to_vec();
    for message in &parts[1..] {
        stream.extend((message.len() as u32).to_be_bytes());
        stream.extend(crc32c::crc32c(message).to_be_bytes());
        stream.extend(*message);
    }
    let Some(messages) = fuzzing::read_link(&stream) else {
        return false;
    };
    if parts[0].len() == GREETING_BYTES {
        // An empty message is the goodbye.
        let sent = parts[1..].iter().take_while(|message| !message.is_empty());
        assert!(messages.iter().eq(sent));
    }
    true
}

pub fn seeds() -> Vec<Vec<u8>> {
    let mut greeting = b"MLRC\0\x01\0\x01".to_vec();
    greeting.resize(GREETING_BYTES, 0);
    let batch = NewBatch::new(batch::sample(Codec::None), 2, Producer::Anonymous);

    let mut seeds = vec![
        join(LINK, &[&greeting[..], b"one", b"two", b""]),
        join(MESSAGE, &[fuzzing::forwarded(batch)]),
        join(SNAPSHOT, &Store::after_stops(2).exercise().unwrap()),
    ];
    // After the sender comes the kind of message: Raft's, a status, a reply or a call.
    let raft = (0..10).map(|kind| vec![1, 0, kind, 1, 2, 2, 1, 1, 1, 1, 0]);
    let calls = (0..CALLS_MAX).map(|op| vec![1, 2, 0, op]);
    for lead in raft.chain([vec![1, 1], vec![1, 3]]).chain(calls) {
        seeds.extend(guess(&lead, 2, |message| {
            fuzzing::read_message(&message.clone().into()).then(|| join(MESSAGE, &[message]))
        }));
    }
    seeds.extend(LANE.histories.iter().map(|all| join(LANE_ENTRIES, all)));
    seeds.extend(
        CATALOG
            .histories
            .iter()
            .map(|all| join(CATALOG_ENTRIES, all)),
    );
    seeds
}
