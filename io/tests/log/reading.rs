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

/// Appends `rounds` times `streams` entries, to the streams and with the sizes that `next` gives.
fn interleave(
    lane: &mut Lane,
    streams: u64,
    rounds: u64,
    mut next: impl FnMut(u64) -> (u64, usize),
) {
    for _ in 0..rounds {
        for turn in 1..=streams {
            let (stream, bytes) = next(turn);
            lane.propose(&[lane.next_append(stream, [(None, Some(bytes))])]);
        }
        lane.process.block_on(lane.durable()).unwrap();
        lane.apply_through(u64::MAX);
    }
}

fn from_offset(stream: u64, from_offset: u64) -> StreamRead {
    StreamRead {
        stream,
        from_offset,
        bytes_max: 1 << 20,
        share_bytes: 0,
    }
}

#[test]
fn a_read_of_many_streams_gives_each_the_start_of_what_it_gets_alone() {
    const STREAMS: u64 = 40;
    for seed in 0..4 {
        let rig = Rig::new(seed, 128 * KIB);
        rig.disk.set_short_transfers(seed == 1);
        let (mut lane, mut rng) = (rig.create(), rig.sim.rng());
        (1..=STREAMS).for_each(|stream| lane.define(stream, None, None));
        for _ in 0..30 {
            interleave(&mut lane, STREAMS, 2, |turn| {
                let bytes_max = if rng.u32(..400) == 0 { 600_000 } else { 300 };
                (rng.u64(1..=turn), rng.usize(10..bytes_max))
            });
            let reads = Vec::from_iter((0..rng.usize(1..60)).map(|_| {
                let stream = rng.u64(1..=STREAMS);
                StreamRead {
                    stream,
                    from_offset: rng.u64(..=lane.planned.streams[&stream].next_offset),
                    bytes_max: 1 << rng.u32(..21),
                    share_bytes: 1 << rng.u32(..16),
                }
            }));
            for bytes_max in [0, rng.usize(..100_000), usize::MAX] {
                let results = lane.process.block_on(lane.log.read_many(&reads, bytes_max));
                assert!((1..=reads.len()).contains(&results.len()));
                let mut sizes = Vec::new();
                for (read, found) in reads.iter().zip(results) {
                    let alone = lane.log.read(read.stream, read.from_offset, read.bytes_max);
                    let (alone, found) = (lane.process.block_on(alone).unwrap(), found.unwrap());
                    assert!(alone.starts_with(&found), "seed {seed}: {read:?}");
                    assert_eq!(found.is_empty(), alone.is_empty(), "seed {seed}: {read:?}");
                    assert!(
                        bytes_max < usize::MAX || found == alone,
                        "seed {seed}: {read:?}"
                    );
                    sizes.extend(found.iter().map(|data| data.len()));
                }
                assert!(sizes.len() <= 1 || sizes.iter().sum::<usize>() <= bytes_max);
            }
        }
    }
}

#[test]
fn a_backlog_of_interleaved_streams_is_drained_in_a_few_large_reads() {
    const STREAMS: u64 = 200;
    const ROUNDS: u64 = 60;
    let mut rig = Rig::new(1, 8 * MIB);
    rig.options.memory_bytes = 64 << 20;
    let mut lane = rig.create();
    (1..=STREAMS + 1).for_each(|stream| lane.define(stream, None, None));
    // This ends the first segment, which is mostly padding, and which the cleaner would read.
    assert!(lane.put(STREAMS + 1, 1 << 20));
    rig.idle(60);
    let written_before = lane.log.stats().written_bytes;
    interleave(&mut lane, STREAMS, ROUNDS, |turn| (turn, 100));
    let written_bytes = lane.log.stats().written_bytes - written_before;
    lane.close();
    let lane = rig.open().unwrap();
    let reads_before = rig.disk.counters().reads;
    let mut reads = Vec::from_iter((1..=STREAMS).map(|stream| from_offset(stream, 0)));
    while !reads.is_empty() {
        let results = lane.process.block_on(lane.log.read_many(&reads, 512 << 10));
        for (read, found) in reads.iter_mut().zip(results) {
            read.from_offset += found.unwrap().len() as u64;
        }
        reads.retain(|read| read.from_offset < ROUNDS);
    }
    // One stream at a time takes a read for each of the 12,000 entries. Most of these are the index's.
    let disk_reads = rig.disk.counters().reads - reads_before;
    let stats = lane.log.stats();
    assert!(disk_reads < 2 * STREAMS, "{disk_reads} reads, {stats:?}");
    assert!(stats.read_bytes < written_bytes / 4 * 5, "{stats:?}");
}

#[test]
fn a_stream_that_is_read_again_takes_index_blocks_only_from_the_run_that_has_its_offset() {
    const STREAMS: u64 = 50;
    let mut rig = Rig::new(1, 8 * MIB);
    rig.options.memory_bytes = 4 << 20;
    let mut lane = rig.create();
    (1..=STREAMS).for_each(|stream| lane.define(stream, None, None));
    interleave(&mut lane, STREAMS, 280, |turn| (turn, 100));
    rig.idle(60);
    lane.close();
    let lane = rig.open().unwrap();
    rig.idle(60);
    let read_each_stream = |offset| {
        let reads_before = rig.disk.counters().reads;
        // In an order that the few cached blocks are no help to.
        for stream in (0..STREAMS).map(|turn| 1 + turn * 17 % STREAMS) {
            let found = lane
                .process
                .block_on(lane.log.read(stream, offset, 0))
                .unwrap();
            assert_eq!(Command::decode(&found[0]).records()[0].offset, offset);
        }
        rig.disk.counters().reads - reads_before
    };
    let (first, again) = (read_each_stream(200), read_each_stream(201));
    // A block and the entry, and now and then the next block.
    assert!(
        again < first && again <= 2 * STREAMS + 5,
        "{first}, then {again}: {:?}",
        lane.log.stats()
    );
    [0, 100, 279]
        .into_iter()
        .for_each(|offset| _ = read_each_stream(offset));
}

#[test]
fn older_entries_go_first_but_no_stream_of_a_read_starves() {
    let rig = Rig::new(1, MIB);
    let mut lane = rig.create();
    (1..=2).for_each(|stream| lane.define(stream, None, None));
    (1..=2).for_each(|stream| interleave(&mut lane, 100, 4, |_| (stream, 100)));
    lane.close();
    let lane = rig.open().unwrap();
    let reads = [2, 1].map(|stream| StreamRead {
        share_bytes: 20_000,
        ..from_offset(stream, 0)
    });
    let results = lane.process.block_on(lane.log.read_many(&reads, 20_000));
    let [newer, older] = [0, 1].map(|at| results[at].as_ref().unwrap().len());
    assert!(newer >= 8 && older > 4 * newer, "{newer} and {older}");
}

#[test]
fn damage_fails_only_its_own_stream_of_a_read_of_many() {
    let rig = Rig::new(1, MIB);
    let mut lane = rig.create();
    (1..=3).for_each(|stream| lane.define(stream, None, None));
    interleave(&mut lane, 3, 10, |turn| (turn, 100));
    lane.close();
    let (file, position) = rig.locate("<2:4>").unwrap();
    rig.disk.flip_bit(&file, position, 0);
    let lane = rig.open().unwrap();
    let counts = |offset| {
        let reads = [1, 2, 3].map(|stream| from_offset(stream, offset));
        let results = lane.process.block_on(lane.log.read_many(&reads, 1 << 20));
        Vec::from_iter(results.into_iter().map(|found| Some(found.ok()?.len())))
    };
    assert_eq!(counts(0), [Some(5), Some(4), Some(4)]);
    assert_eq!(counts(4), [Some(1), None, Some(6)]);
    assert_eq!(counts(5), [Some(5); 3]);
    assert_eq!(lane.log.stats().damaged_reads, 1);
}
