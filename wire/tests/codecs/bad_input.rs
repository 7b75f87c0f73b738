//! No input makes a decoder panic, or allocate what a length merely claims.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use millrace_model::batch::{self, Batch};
use millrace_model::compression::{Codec, DecompressError, decompress};
use millrace_wire::v2::extension::*;
use millrace_wire::v2::frame::FrameHeader;
use millrace_wire::v2::transcode::{ReplyWriter, SinglePublish, store_batch};
use millrace_wire::v2::*;
use proptest::prelude::*;
use proptest::sample::Index;

use crate::hex;
use crate::samples::{
    LIMITS, NO_LIMIT, build, bytes, codec, compressed, mixed, records, reseal, seeded, written,
};
use crate::transcode::{EVERYTHING, OPTIONS, publish};

thread_local! {
    static ALLOCATED_BYTES: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: every call goes to the system allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED_BYTES.set(ALLOCATED_BYTES.get().wrapping_add(layout.size()));
        // SAFETY: the caller upholds `alloc`'s contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: `pointer` came from `System`, with this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn allocated_by(work: impl FnOnce()) -> usize {
    ALLOCATED_BYTES.set(0);
    work();
    ALLOCATED_BYTES.get()
}

fn decode_as_every_payload(input: &[u8]) {
    _ = input.first_chunk().map(FrameHeader::decode);
    _ = (
        negotiation::decode_offer(input),
        negotiation::decode_choice(input),
    );
    _ = (
        TypedError::decode(input),
        PublishAck::decode(input),
        TopicDescription::decode(input),
    );
    _ = (
        PublishRecords::decode(input),
        FetchRecords::decode(input),
        decode_fetch_reply(input),
    );
    _ = OkLine::decode(input).map(|line| line.pairs().count());
    _ = cbv2::Batch::decode(input).map(|batch| store_batch(&batch, &OPTIONS));
    if let Ok(request) = Request::decode(input) {
        _ = (
            SinglePublish::decode(&request),
            TopicChange::decode(&request, Command::CREATE_TOPIC),
        );
    }
}

fn use_as_a_batch(batch: Batch<'_>) {
    let limit = LIMITS.decompressed_bytes_max;
    _ = (batch.validate(&LIMITS), batch.drop_first(1, limit));
    _ = batch.retain(limit, |record| record.size() % 2 == 0);
    _ = ReplyWriter::new(&mut Vec::new(), "t", 0, EVERYTHING).push(&batch, Producer::default());
}

fn sound_payloads() -> Vec<Vec<u8>> {
    let producer = Producer {
        id: "p",
        epoch: 1,
        sequence: 1,
    };
    let record = cbv2::Record {
        payload: b"v",
        key: b"k",
        event_id: b"e",
        producer,
        ..Default::default()
    };
    let partitions = vec![FetchPosition {
        topic: "t",
        partition: 0,
        offset: 0,
    }];
    let settings = [("a".into(), "b".into())].into();
    let error = TypedError::new("broker_error").with("a", 1);
    vec![
        publish(&[record, record]),
        written(|out| error.encode(out)),
        written(|out| FetchReplyWriter::new(out).error("t", 0, &error)),
        written(|out| {
            FetchRecords {
                filter: Default::default(),
                wait_ms: 0,
                bytes_max: 0,
                partitions,
            }
            .encode(out)
        }),
        written(|out| {
            TopicChange {
                topic: "t".into(),
                partitions: Some(1),
                settings,
            }
            .encode(out)
        }),
        hex("43525332 0002 03 01 0006 0000 0000000000000001 00000000 00000000 00000000"),
        b"OK a=[1 2] b=c".to_vec(),
    ]
}

fn damage() -> impl Strategy<Value = Vec<(Index, u8)>> {
    let byte = prop_oneof![any::<u8>(), Just(0), Just(0x7f), Just(0xff)];
    prop::collection::vec((any::<Index>(), byte), 1..4)
}

fn damaged(mut bytes: Vec<u8>, edits: &[(Index, u8)]) -> Vec<u8> {
    edits
        .iter()
        .for_each(|(at, byte)| *at.get_mut(&mut bytes) = *byte);
    bytes
}

/// What lz4's decoder may reserve when a frame names its largest block size.
const WINDOW_BYTES: usize = 13 << 20;

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn damaged_payloads_cost_little_memory(
        sound in prop::sample::select(sound_payloads()), edits in damage(), cut: Index, noise in bytes(80),
    ) {
        let input = damaged(sound, &edits);
        for input in [&input[..], &input[..cut.index(input.len())], &noise] {
            prop_assert!(allocated_by(|| decode_as_every_payload(input)) < 8192);
        }
    }

    #[test]
    fn damaged_compressed_data_stays_within_its_limit(codec in codec(), edits in damage()) {
        let input = damaged(compressed(codec, &mixed(1000)), &edits);
        let allocated = allocated_by(|| assert!(decompress(codec, &input, 2000).unwrap_or_default().len() <= 2000));
        prop_assert!(allocated < WINDOW_BYTES);
    }
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn damaged_batches_with_a_true_checksum_cost_bounded_memory(records in records(), codec in codec(), edits in damage()) {
        let mut input = damaged(build(&records, codec), &edits);
        reseal(&mut input);
        let allocated = allocated_by(|| batch::batches(&input).flatten().for_each(use_as_a_batch));
        let bound = if codec == Codec::Lz4 { 4 * WINDOW_BYTES } else { 4 << 20 };
        prop_assert!(allocated < bound);
    }
}

#[test]
fn a_bomb_is_stopped_at_the_limit() {
    let zeros = vec![0; 4 << 20];
    for codec in Codec::ALL {
        let (bomb, bytes_max) = (compressed(codec, &zeros), 10_000);
        let refusal = Err(DecompressError::TooLarge { bytes_max });
        let allocated = allocated_by(|| assert_eq!(decompress(codec, &bomb, bytes_max), refusal));
        assert!(allocated < 256 * 1024, "{codec}: {allocated}");
    }
}

#[test]
fn a_snappy_block_gets_no_memory_for_what_it_only_claims() {
    let claim = hex("80808010 00 41");
    assert!(allocated_by(|| assert!(decompress(Codec::Snappy, &claim, NO_LIMIT).is_err())) < 1024);
}

#[test]
fn transcoding_allocates_in_proportion_to_its_input() {
    for (producers, factor) in [(["p", "p"], 1), (["p", "q"], 6)] {
        let record = |n: usize| cbv2::Record {
            payload: &[1; 100],
            producer: Producer {
                id: producers[n % 2],
                epoch: 1,
                sequence: n as u64,
            },
            ..Default::default()
        };
        let payload = publish(&(1..5000).map(record).collect::<Vec<_>>());
        let batch = cbv2::Batch::decode(&payload).unwrap();
        let allocated = allocated_by(|| assert!(store_batch(&batch, &OPTIONS).is_ok()));
        assert!(
            allocated < factor * payload.len(),
            "{allocated} for {}",
            payload.len()
        );
    }
}
