//! Reads and searches, from memory and from disk.

use millrace_io::*;

use crate::support::*;

#[test]
fn the_tail_is_served_from_memory_and_a_backlog_read_does_not_evict_it() {
    let rig = Rig::new(1, MIB);
    let mut lane = rig.create();
    lane.define(1, None, None);
    (0..100).for_each(|_| assert!(lane.put(1, 2000)));
    assert_eq!(lane.log.read_tail(1, 0, 1 << 20), None);
    lane.assert_holds(1, 0..100, 2000);
    assert_eq!(lane.log.read_tail(1, 95, 1 << 20).unwrap().len(), 5);
    assert_eq!(lane.log.read_tail(1, 95, 1).unwrap().len(), 1);
    assert_eq!(lane.log.read_tail(1, 100, 1 << 20), Some(Vec::new()));
}

#[test]
fn neighbouring_entries_share_a_read_within_the_byte_limit() {
    let rig = Rig::new(1, MIB);
    let mut lane = rig.create();
    lane.define(1, None, None);
    (0..60).for_each(|_| assert!(lane.put(1, 2000)));
    let reads = rig.disk.counters().reads;
    let found = lane.process.block_on(lane.log.read(1, 0, 41_000)).unwrap();
    assert_eq!((found.len(), rig.disk.counters().reads - reads), (20, 1));
    assert_eq!(
        lane.process.block_on(lane.log.read(1, 0, 0)).unwrap().len(),
        1
    );
}

#[test]
fn an_entry_larger_than_a_segment_is_stored_read_and_recovered() {
    let rig = Rig::new(1, 64 * KIB);
    let mut lane = rig.create();
    lane.define(1, None, None);
    (0..3).for_each(|_| assert!(lane.put(1, 1_500_000)));
    rig.disk.power_loss();
    rig.open().unwrap().assert_holds(1, 0..3, 1_500_000);
}

#[test]
fn a_large_entry_is_written_in_pieces_even_if_some_stop_short() {
    for seed in 0..4 {
        let rig = Rig::new(seed, 64 * KIB);
        rig.disk.set_short_transfers(seed > 0);
        let mut lane = rig.create();
        lane.define(1, None, None);
        (0..2).for_each(|_| assert!(lane.put(1, 6_500_000)));
        rig.disk.power_loss();
        rig.open().unwrap().assert_holds(1, 0..2, 6_500_000);
    }
}

#[test]
fn a_damaged_entry_is_never_served_and_hides_no_other() {
    let rig = Rig::new(1, MIB);
    let mut lane = rig.create();
    lane.define(1, None, None);
    (0..10).for_each(|_| assert!(lane.put(1, 100)));
    lane.close();
    let (file, position) = rig.locate("<1:4>").unwrap();
    rig.disk.flip_bit(&file, position, 0);
    let lane = rig.open().unwrap();
    let read = |from| lane.process.block_on(lane.log.read(1, from, 1 << 20));
    assert_eq!(read(0).unwrap().len(), 4);
    assert!(matches!(read(4), Err(ReadError::Damaged(damage)) if damage.file == file));
    assert_eq!(read(5).unwrap().len(), 5);
    assert_eq!(lane.log.stats().damaged_reads, 1);
}

#[test]
fn searches_agree_with_a_plain_list_while_runs_merge() {
    let rig = Rig::new(1, 128 * KIB);
    let (mut lane, mut rng) = (rig.create(), rig.sim.rng());
    (1..=3).for_each(|stream| lane.define(stream, None, None));
    let (mut state, mut places) = (lane.planned.clone(), Vec::new());
    for _ in 0..300 {
        for _ in 0..20 {
            let command = lane.next_append(rng.u64(1..=3), vec![(None, Some(10)); rng.usize(1..4)]);
            places.extend(state.apply(&lane.propose(&[command])[0]));
        }
        lane.process.block_on(lane.durable()).unwrap();
        lane.apply_through(u64::MAX);

        let sample = places[rng.usize(..places.len())];
        let from = rng.u64(..sample.last_offset + 3);
        let own = || {
            places
                .iter()
                .filter(|place| place.stream == sample.stream && place.last_offset >= from)
        };
        let (append_ms_min, stream_bytes_min) =
            (sample.append_ms, rng.u64(..2 * sample.stream_bytes));
        let (timestamp, latest) = (
            rng.i64(900..1020),
            own().map(|place| place.timestamp_max).max(),
        );
        for query in [
            Find::Retained {
                append_ms_min,
                stream_bytes_min,
            },
            Find::Timestamp(timestamp),
            Find::TimestampMax,
        ] {
            let matches = |place: &&StreamPosition| match query {
                Find::Retained { .. } => {
                    place.append_ms >= append_ms_min && place.stream_bytes > stream_bytes_min
                }
                Find::Timestamp(_) => place.timestamp_max >= timestamp,
                Find::TimestampMax => Some(place.timestamp_max) == latest,
            };
            let before = own().take_while(|place| !matches(place)).last().copied();
            let found = lane
                .process
                .block_on(lane.log.find(sample.stream, from, query))
                .unwrap();
            assert_eq!(
                found,
                Found {
                    before,
                    at: own().find(matches).copied()
                },
                "{query:?} from {from}"
            );
        }
    }
    rig.idle(10);
    let stats = lane.log.stats();
    assert!(stats.merges > 0 && stats.runs < 16, "{stats:?}");
    lane.assert_holds(2, 0..state.streams[&2].next_offset, 10);
}

#[test]
fn a_large_run_is_read_through_the_few_fences_that_it_keeps_in_memory() {
    let mut rig = Rig::new(1, MIB);
    let mut lane = rig.create();
    (1..=2).for_each(|stream| lane.define(stream, None, None));
    (0..12_000).for_each(|number| assert!(lane.put(1 + number % 2, 20)));
    lane.close();
    let mut index_bytes = |memory_bytes| {
        rig.options.memory_bytes = memory_bytes;
        let lane = rig.open().unwrap();
        let bytes = lane.log.index_bytes();
        (1..=2).for_each(|stream| lane.assert_holds(stream, 0..6000, 20));
        for offset in [1, 2999, 5999] {
            let query = Find::Retained {
                append_ms_min: i64::MIN,
                stream_bytes_min: 0,
            };
            let found = lane
                .process
                .block_on(lane.log.find(2, offset, query))
                .unwrap();
            assert_eq!(found.at.map(|place| place.last_offset), Some(offset));
        }
        lane.close();
        bytes
    };
    assert!(index_bytes(64 << 10) < index_bytes(64 << 20));
}
