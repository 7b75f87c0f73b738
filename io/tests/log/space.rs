//! A disk or a size limit that runs out.

use millrace_io::*;

use crate::support::*;

/// Fills two streams until the log refuses, and returns how many records each of them holds.
fn fill(lane: &mut Lane) -> u64 {
    (1..=2).for_each(|stream| lane.define(stream, None, None));
    let mut records = 0;
    while lane.put(1, 1000) {
        lane.commit(lane.next_append(2, [(None, Some(15_000))]));
        records += 1;
    }
    assert!(records > 100, "only {records} records fitted");
    records
}

#[test]
fn a_full_lane_takes_control_entries_without_end_and_resumes_after_a_delete() {
    for seed in 0..4 {
        let rig = Rig::new(seed, 128 * KIB);
        match seed % 2 {
            0 => rig.disk.set_capacity(Some(5 * MIB)),
            _ => rig.size_max.set(5 * MIB),
        }
        let mut lane = rig.create();
        let records = fill(&mut lane);
        for _ in 0..2000 {
            lane.commit(Command::Trim {
                stream: 1,
                start_offset: 0,
            });
            assert!(rig.disk.used_bytes() <= 5 * MIB);
        }
        rig.idle(20);
        while lane.put(1, 1000) {}
        lane.assert_holds(2, 0..records, 15_000);

        lane.commit(Command::Delete { stream: 2 });
        rig.idle(20);
        assert!(lane.put(1, 1000), "{:?}", lane.log.stats());
        lane.assert_holds(1, 0..lane.planned.streams[&1].next_offset, 1000);
    }
}

#[test]
fn a_lane_opens_on_a_disk_without_a_free_byte_and_resumes_when_others_make_room() {
    let rig = Rig::new(1, 128 * KIB);
    rig.disk.set_capacity(Some(5 * MIB));
    let mut lane = rig.create();
    let records = fill(&mut lane);
    rig.disk.power_loss();
    rig.disk.set_capacity(Some(0));

    let mut lane = rig.open().unwrap();
    rig.idle(5);
    assert_eq!(lane.log.backpressure(), Backpressure::Full);
    lane.assert_holds(1, 0..records, 1000);
    rig.disk.set_capacity(None);
    rig.idle(3);
    assert!(lane.put(1, 1000));
}

#[test]
fn the_stated_least_size_is_enough_to_keep_taking_records() {
    let rig = Rig::new(1, 128 * KIB);
    rig.size_max.set(rig.options.disk_bytes_min());
    let mut lane = rig.create();
    lane.define(1, None, None);
    for _ in 0..3 {
        assert!(lane.put(1, 15_000));
        while lane.put(1, 15_000) {}
        lane.commit(Command::Trim {
            stream: 1,
            start_offset: lane.planned.streams[&1].next_offset,
        });
        rig.idle(25);
    }
}

#[test]
fn a_lane_in_use_zeroes_as_much_as_it_writes_and_in_few_steps() {
    let mut rig = Rig::new(1, 64 * MIB);
    (rig.options.zero_ahead, rig.options.memory_bytes) = (true, 64 << 20);
    let mut lane = rig.create();
    lane.define(1, None, None);
    let mut run = |flushes| {
        (0..flushes).for_each(|_| assert!(lane.put(1, 100)));
        (lane.log.stats(), rig.disk.counters().writes)
    };
    let ((before, writes_before), (after, writes)) = (run(5000), run(2048));
    let zeroed = after.zeroed_bytes - before.zeroed_bytes;
    assert!((7 * MIB..=9 * MIB).contains(&zeroed), "{zeroed}");
    let others = writes - writes_before - (after.flushes - before.flushes);
    assert!(others <= 20, "{others}");
}
