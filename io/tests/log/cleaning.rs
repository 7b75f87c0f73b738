//! Retention, recycling and compaction.

use std::collections::BTreeMap;

use millrace_io::*;

use crate::support::*;

#[test]
fn trimmed_segments_are_recycled_unread_and_their_stale_bytes_stay_dead() {
    let rig = Rig::new(1, 256 * KIB);
    let mut lane = rig.create();
    lane.define(1, Some(1000), None);
    for offset in 0..1500u64 {
        lane.put(1, 15_000);
        if offset % 10 == 0 {
            lane.commit(Command::Trim {
                stream: 1,
                start_offset: offset.saturating_sub(100),
            });
        }
    }
    let stats = lane.log.stats();
    assert!(
        stats.recycled_segments > 70 && stats.cleaner_rewritten_bytes == 0,
        "{stats:?}"
    );
    rig.disk.power_loss();
    let lane = rig.open().unwrap();
    assert_eq!(lane.recovered.case, RecoveryCase::Unproven);
    lane.assert_holds(1, 1390..1500, 15_000);
}

#[test]
fn a_stream_kept_for_ever_does_not_pin_the_bytes_of_a_short_lived_one() {
    let rig = Rig::new(1, 256 * KIB);
    let mut lane = rig.create();
    lane.define(1, None, None);
    lane.define(2, Some(60_000), None);
    for _ in 0..600 {
        lane.put(1, 1000);
        lane.put(2, 15_000);
    }
    lane.commit(Command::Trim {
        stream: 2,
        start_offset: 600,
    });
    rig.idle(20);
    assert!(
        rig.disk.used_bytes() < 2 * 600_000 + rig.options.disk_bytes_min(),
        "{:?}",
        lane.log.stats()
    );
    assert_eq!(rig.disk.used_bytes(), lane.log.stats().disk_bytes);
    lane.assert_holds(1, 0..600, 1000);
}

#[test]
fn padding_is_given_back_while_small_records_keep_coming() {
    let rig = Rig::new(1, 256 * KIB);
    let mut lane = rig.create();
    lane.define(1, None, None);
    for records in 0..4000 {
        lane.put(1, 100);
        assert!(lane.log.stats().disk_bytes < 2 * 100 * records + 16 * 256 * KIB);
    }
    rig.idle(20);
    assert!(
        lane.log.stats().segments < 30,
        "small outputs are joined: {:?}",
        lane.log.stats()
    );
    lane.assert_holds(1, 0..4000, 100);
}

#[test]
fn an_idle_lane_erases_a_deleted_stream_even_from_its_active_segment() {
    let rig = Rig::new(1, MIB);
    let mut lane = rig.create();
    (1..=2).for_each(|stream| lane.define(stream, None, None));
    lane.put(1, 100);
    (0..20).for_each(|_| assert!(lane.put(2, 5000)));
    lane.commit(Command::Delete { stream: 2 });
    rig.idle(25);
    assert_eq!(rig.locate("<2:7>"), None);
    lane.assert_holds(1, 0..1, 100);
    let operations = rig.disk.counters().operations;
    rig.idle(100);
    assert_eq!(rig.disk.counters().operations, operations);
}

#[test]
fn a_damaged_segment_is_left_alone_until_nothing_in_it_is_live() {
    let rig = Rig::new(1, 128 * KIB);
    let mut lane = rig.create();
    (1..=2).for_each(|stream| lane.define(stream, None, None));
    for _ in 0..60 {
        lane.put(1, 100);
        lane.put(2, 16_000);
    }
    let (file, position) = rig.locate("<1:30>").unwrap();
    rig.disk.flip_bit(&file, position, 0);
    lane.commit(Command::Delete { stream: 2 });
    rig.idle(30);
    assert!(rig.files("segment").contains(&file) && rig.locate("<2:3>").is_none());
    assert_eq!(lane.log.stats().background_errors, 1);
    lane.commit(Command::Trim {
        stream: 1,
        start_offset: 50,
    });
    rig.idle(30);
    assert!(!rig.files("segment").contains(&file));
    lane.assert_holds(1, 50..60, 100);
}

#[test]
fn compaction_keeps_the_latest_of_each_key_with_a_map_smaller_than_one_entry() {
    let mut rig = Rig::new(1, 64 * KIB);
    rig.options.memory_bytes = 16 << 10;
    let (mut lane, mut rng) = (rig.create(), rig.sim.rng());
    lane.define(1, None, Some(3_600_000));
    let (mut latest, mut keyless) = (BTreeMap::new(), Vec::new());
    for _ in 0..10 {
        let record = |_| {
            (
                (rng.u8(..) > 3).then(|| rng.u32(..1000)),
                (rng.u8(..) > 30).then_some(20),
            )
        };
        let command = lane.next_append(1, (0..400).map(record));
        for record in command.clone().records() {
            match record.key {
                Some(key) => drop(latest.insert(key, record)),
                None => keyless.push(record),
            }
        }
        lane.commit(command);
    }
    let mut expected: Vec<_> = latest.into_values().chain(keyless).collect();
    expected.sort_by_key(|record| record.offset);
    rig.idle(40);
    assert!(lane.log.stats().compaction_passes > 10);
    assert_eq!(lane.records(1), expected, "tombstones stay for their time");

    lane.close();
    let mut lane = rig.open().unwrap();
    rig.idle(40);
    assert_eq!(
        lane.log.stats().compaction_passes,
        0,
        "progress is remembered"
    );
    lane.commit(Command::Compact {
        stream: 1,
        end_offset: u64::MAX,
        tombstone_end: u64::MAX,
    });
    rig.idle(10);
    expected.retain(|record| record.key.is_none() || record.value.is_some());
    assert_eq!(lane.records(1), expected);
}

#[test]
fn the_tail_cache_does_not_serve_what_compaction_removed() {
    let rig = Rig::new(1, MIB);
    let mut lane = rig.create();
    lane.define(1, None, Some(0));
    for _ in 0..5 {
        lane.commit(lane.next_append(1, [(Some(1), Some(10))]));
    }
    rig.idle(25);
    assert_eq!(lane.log.read_tail(1, 0, 1 << 20), None);
    lane.assert_holds(1, 4..5, 10);
    assert_eq!(lane.log.backpressure(), Backpressure::Open);
}
