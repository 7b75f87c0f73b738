//! The key index, and streams whose offsets come in any order.

use millrace_io::inspect::repair;
use millrace_io::*;

use crate::inspect::{Mender, checked, target};
use crate::replication::{import, pieces};
use crate::support::*;

/// Checks that each record that is `left` has a row, that each row is of a record that was
/// `written`, and that no head is lost, for a few of the keys.
pub async fn check_key_index(
    log: &Log,
    stream: u64,
    written: &[Record],
    left: &[Record],
) -> Result<(), ReadError> {
    for key in [0, 1, 2, 27] {
        let offsets = |records: &[Record]| -> Vec<u64> {
            let of_key = records.iter().filter(|record| record.key == Some(key));
            of_key.map(|record| record.offset).collect()
        };
        let (written, left) = (offsets(written), offsets(left));
        let (mut found, mut from) = (Vec::new(), 0);
        while let [rows @ .., last] =
            &log.key_rows(stream, key.into(), from..=u64::MAX, 7).await?[..]
        {
            found.extend(rows.iter().chain([last]).map(|row| row.offset));
            from = last.order + 1;
        }
        assert!(found.is_sorted_by(|a, b| a < b));
        assert!(found.iter().all(|offset| written.contains(offset)));
        assert!(
            left.iter().all(|offset| found.contains(offset)),
            "key {key}"
        );
        if key % 3 == 0 || !left.is_empty() {
            let last = log.last_key_row(stream, key.into()).await?;
            assert_eq!(last.map(|row| row.offset), written.last().copied());
        }
    }
    Ok(())
}

/// Gives each of `keys` one record in stream 1.
fn write_keys(lane: &mut Lane, keys: impl Iterator<Item = u32>) {
    let keys: Vec<_> = keys.map(|key| (Some(key), Some(1))).collect();
    for keys in keys.chunks(250) {
        lane.commit(lane.next_append(1, keys.iter().copied()));
    }
}

fn offsets_of(lane: &Lane, key: u32) -> Vec<u64> {
    let rows = lane.log.key_rows(1, key.into(), 0..=u64::MAX, usize::MAX);
    let rows = lane.process.block_on(rows).unwrap();
    assert!(rows.iter().all(|row| row.value == 3 * row.offset));
    rows.iter().map(|row| row.offset).collect()
}

fn key_bytes(rig: &Rig) -> usize {
    let size = |file| rig.disk.read_file(file).len();
    rig.files("keys").iter().map(size).sum()
}

#[test]
fn a_lane_without_rows_has_no_key_files() {
    let rig = Rig::new(1, 64 * KIB);
    let mut lane = rig.create();
    lane.define(1, None, None);
    (0..300).for_each(|_| assert!(lane.put(1, 500)));
    rig.idle(10);
    assert!(!rig.files("run").is_empty() && rig.files("keys").is_empty());
}

#[test]
fn keys_are_found_in_few_runs_and_filters_spare_the_blocks_of_absent_ones() {
    let mut rig = Rig::new(2, 256 * KIB);
    let mut lane = rig.create();
    lane.define(1, None, None);
    let scattered = |at: u32| at * 7919 % 10_000 * 2;
    write_keys(&mut lane, (0..20_000).map(scattered));
    write_keys(&mut lane, std::iter::repeat_n(7, 5000));
    rig.idle(10);
    assert!(lane.log.stats().key_runs <= 9, "{:?}", lane.log.stats());
    lane.close();
    rig.options.memory_bytes = 1 << 20;
    let lane = rig.open().unwrap();
    for key in (9..20_000).step_by(40) {
        assert_eq!(offsets_of(&lane, key), []);
    }
    let reads = lane.log.stats().key_block_reads;
    assert!(reads < 50, "{reads} reads for 500 absent keys");
    for at in (0..10_000).step_by(37) {
        let offset = u64::from(at);
        assert_eq!(offsets_of(&lane, scattered(at)), [offset, offset + 10_000]);
    }
    assert_eq!(offsets_of(&lane, 7), Vec::from_iter(20_000..25_000));
}

#[test]
fn trimming_frees_the_rows_but_heads_and_deleting_frees_those() {
    let rig = Rig::new(3, 256 * KIB);
    let mut lane = rig.create();
    lane.define(1, None, None);
    write_keys(&mut lane, (0..20_000).map(|at| at % 1000));
    rig.idle(10);
    let before = key_bytes(&rig);
    lane.commit(Command::Trim {
        stream: 1,
        start_offset: 20_000,
    });
    rig.idle(20);
    assert!(key_bytes(&rig) < before * 2 / 3, "{before}");
    let last = lane.process.block_on(lane.log.last_key_row(1, 999));
    assert_eq!(last.unwrap().map(|row| row.offset), Some(19_999));
    lane.commit(Command::Delete { stream: 1 });
    rig.idle(20);
    assert_eq!(key_bytes(&rig), 0);
}

#[test]
fn a_damaged_block_is_an_error_until_a_repair_makes_the_rows_again() {
    let original = Rig::new(4, 64 * KIB);
    let mut lane = original.create();
    lane.define(1, None, None);
    write_keys(&mut lane, (0..1000).map(|at| at % 500));
    original.idle(10);
    write_keys(&mut lane, [3].into_iter());
    original.sim.run_for(std::time::Duration::from_millis(30));
    original.disk.kill();
    original.disk.power_loss();
    let expected = |key: u32| {
        let late = (key == 3).then_some(1000);
        Vec::from_iter([key.into(), u64::from(key) + 500].into_iter().chain(late))
    };
    let file = original.files("keys").remove(0);
    for block in original.disk.written_blocks(&file) {
        let rig = original.fork(block);
        rig.disk.flip_bit(&file, block + 9, 0);
        if let Ok(lane) = rig.open() {
            let is_refused = |key: u32| {
                let rows = lane.log.key_rows(1, key.into(), 0..=u64::MAX, 9);
                let rows = lane.process.block_on(rows);
                assert!(rows.iter().all(|rows| rows.len() == expected(key).len()));
                rows.is_err()
            };
            assert!((0..500).any(is_refused));
        }
        let rig = original.fork(block);
        rig.disk.flip_bit(&file, block + 9, 0);
        let process = rig.disk.boot();
        let report = process.block_on(repair(&target(&rig), process.host(), &Mender::default()));
        assert_eq!(report.unwrap().findings[0].damage.file, file);
        rig.disk.power_loss();
        assert_eq!(checked(&rig).findings, []);
        let lane = rig.open().unwrap();
        (0..500).for_each(|key| assert_eq!(offsets_of(&lane, key), expected(key)));
    }
}

#[test]
fn an_unordered_stream_reads_in_order_from_memory_runs_and_a_snapshot() {
    let (rig, stream) = (Rig::new(5, 32 * KIB), UNORDERED_STREAMS + 1);
    let mut lane = rig.create();
    lane.define(stream, None, None);
    for at in 0..601 {
        let offset = at * 233 % 601;
        let records = vec![Record {
            offset,
            key: None,
            value: Some(value(stream, offset, 100 + (at % 7) as usize * 150)),
        }];
        lane.commit(Command::Append {
            stream,
            append_ms: 0,
            timestamp: 0,
            records,
        });
    }
    let offsets = |entries: &[bytes::Bytes]| -> Vec<u64> {
        let offset = |data: &bytes::Bytes| Command::decode(data).records()[0].offset;
        entries.iter().map(offset).collect()
    };
    let check = |lane: &Lane, start: u64| {
        lane.process.block_on(async {
            let mut next = start;
            while next < 601 {
                let found = offsets(&lane.log.read(stream, next, 2000).await.unwrap());
                assert!(!found.is_empty());
                assert_eq!(found, Vec::from_iter(next..next + found.len() as u64));
                next += found.len() as u64;
            }
            let places = lane.log.places(stream, 500, 3).await.unwrap();
            assert!(places.iter().map(|place| place.last_offset).eq(500..503));
            let wanted = [450, 470, 600, 700];
            let (entries, done) = lane.log.read_each(stream, &wanted, 1 << 20).await.unwrap();
            assert_eq!((&offsets(&entries)[..], done), (&wanted[..3], 4));
        });
    };
    check(&lane, 0);
    let replica = Rig::new(5, 32 * KIB);
    import(&replica, &lane.process.block_on(pieces(lane.log.export()))).unwrap();
    check(&replica.open().unwrap(), 0);
    rig.disk.power_loss();
    let mut lane = rig.open().unwrap();
    check(&lane, 0);
    lane.commit(Command::Trim {
        stream,
        start_offset: 450,
    });
    rig.idle(40);
    assert!(lane.log.stats().cleaner_rewritten_bytes > 0);
    check(&lane, 450);
}

#[test]
fn an_export_has_no_rows_of_the_entry_after_it() {
    let rig = Rig::new(6, 256 * KIB);
    let mut lane = rig.create();
    lane.define(1, None, None);
    write_keys(&mut lane, 0..10);
    // Enough that a checkpoint writes some of them.
    for offset in 10..5000 {
        let (key, order, value, kind) = (1, offset, 3 * offset, RowKind::Record);
        lane.log.add_row(KeyRow {
            stream: 1,
            key,
            order,
            offset,
            value,
            kind,
        });
        if offset == 4900 {
            rig.idle(1);
        }
    }
    assert!(key_bytes(&rig) > 0);
    let copy = Rig::new(7, 256 * KIB);
    import(&copy, &lane.process.block_on(pieces(lane.log.export()))).unwrap();
    assert_eq!(offsets_of(&copy.open().unwrap(), 1), [1]);
}
