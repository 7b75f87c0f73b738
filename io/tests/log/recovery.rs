//! What an open makes of a crash, of damage, and of files that are not the lane's.

use std::collections::BTreeSet;
use std::time::Duration;

use millrace_io::*;
use millrace_runtime::sim::{Crash, Op};

use crate::support::*;

/// A lane that lost power right after its last record of 100 bytes became durable.
fn crashed(segment_bytes: u64, records: u64) -> Rig {
    let rig = Rig::new(1, segment_bytes);
    let mut lane = rig.create();
    lane.define(1, None, None);
    (0..records).for_each(|_| assert!(lane.put(1, 100)));
    rig.disk.power_loss();
    rig
}

fn block_of(rig: &Rig, text: &str) -> (std::path::PathBuf, u64) {
    let (file, position) = rig.locate(text).unwrap();
    (file, position / 4096 * 4096)
}

#[test]
fn a_closed_log_opens_with_everything_and_replays_nothing() {
    let rig = Rig::new(1, 64 * KIB);
    let mut lane = rig.create();
    lane.define(1, None, None);
    (0..100).for_each(|_| assert!(lane.put(1, 3000)));
    lane.close();
    rig.disk.power_loss();
    let lane = rig.open().unwrap();
    assert_eq!(
        lane.recovered.hard_state,
        HardState {
            term: 1,
            vote: 0,
            commit: 101
        }
    );
    assert_eq!(
        (lane.recovered.case, lane.recovered.replayed_entries),
        (RecoveryCase::Proven, 0)
    );
    lane.assert_holds(1, 0..100, 3000);
}

#[test]
fn a_last_record_cut_at_any_byte_is_all_that_goes() {
    let original = crashed(64 * KIB, 3);
    let (file, start) = block_of(&original, "<1:2>");
    let end = original.locate("<1:2>").unwrap().1 + 100;
    for cut in start..end {
        let rig = original.fork(cut);
        rig.disk.patch(&file, cut, &vec![0; (end - cut) as usize]);
        let mut lane = rig.open().unwrap();
        lane.assert_holds(1, 0..2, 100);
        assert_eq!(lane.recovered.case, RecoveryCase::TornEntries);
        assert_eq!(rig.files("torn").len(), 1);
        lane.put(1, 100);
        rig.disk.power_loss();
        rig.open().unwrap().assert_holds(1, 0..3, 100);
    }
}

#[test]
fn any_damage_to_a_last_flush_is_noted_once_with_its_term_vote_and_end() {
    for bytes in [100, 9000] {
        let original = Rig::new(1, 64 * KIB);
        let mut lane = original.create();
        lane.define(1, None, None);
        (lane.hard_state.term, lane.hard_state.vote) = (7, 9);
        assert!(lane.put(1, bytes));
        original.disk.power_loss();
        let (file, start) = block_of(&original, "<1:0>");
        let copy = start + (bytes as u64).next_multiple_of(4096) - 1;
        for (at, loses_copy) in (0..130).flat_map(|at| [(at, false), (at, true)]) {
            let rig = original.fork(at);
            rig.disk.flip_bit(&file, start + at, (at % 8) as u8);
            if loses_copy {
                rig.disk.flip_bit(&file, copy, 0);
            }
            let cut = rig.open().unwrap().cut.expect("it left a trace");
            match loses_copy && at < 96 {
                true => assert!(!cut.is_legible),
                false => assert_eq!(
                    (cut.is_legible, cut.term, cut.vote, cut.log_end),
                    (true, 7, 9, (7, 2))
                ),
            }
            rig.disk.kill();
            assert_eq!(rig.open().unwrap().cut, None);
        }
    }
}

#[test]
fn a_flipped_bit_in_a_flush_that_a_later_one_vouches_for_is_damage() {
    let original = crashed(64 * KIB, 3);
    let (file, start) = block_of(&original, "<1:1>");
    for position in start..original.locate("<1:1>").unwrap().1 + 100 {
        let rig = original.fork(position);
        rig.disk.flip_bit(&file, position, (position % 8) as u8);
        let Err(OpenError::Damaged(damage)) = rig.open() else {
            panic!("byte {position} was missed")
        };
        assert_eq!(
            damage,
            Damage {
                file: file.clone(),
                position: start,
                kind: DamageKind::Flush
            }
        );
    }
}

#[test]
fn damage_on_either_side_of_a_segment_boundary_is_named_exactly() {
    // Fifteen flushes fit, and the first of all defines the stream.
    let original = crashed(64 * KIB, 16);
    for text in ["<1:13>", "<1:14>"] {
        for byte in [10, 130] {
            let rig = original.fork(byte);
            rig.files("checkpoint")
                .iter()
                .for_each(|file| rig.disk.remove_file(file));
            let (file, position) = block_of(&rig, text);
            rig.disk.flip_bit(&file, position + byte, 0);
            let Err(OpenError::Damaged(damage)) = rig.open() else {
                panic!("{text} was missed")
            };
            assert_eq!((damage.file, damage.position), (file, position));
        }
    }
}

#[test]
fn an_idle_log_vouches_for_its_last_flush_and_then_stops_writing() {
    let mut rig = Rig::new(1, 2 * MIB);
    rig.options.zero_ahead = true;
    let mut lane = rig.create();
    lane.define(1, None, None);
    lane.put(1, 100);
    rig.sim.run_for(Duration::from_millis(50));
    let damaged = rig.fork(2);
    let (file, position) = damaged.locate("<1:0>").unwrap();
    damaged.disk.flip_bit(file, position, 0);
    assert!(matches!(damaged.open(), Err(OpenError::Damaged(_))));

    rig.idle(20);
    assert!(lane.log.stats().zeroed_bytes > MIB);
    let operations = rig.disk.counters().operations;
    rig.idle(100);
    assert_eq!(rig.disk.counters().operations, operations);
}

#[test]
fn a_flush_that_landed_after_a_lost_one_never_comes_back() {
    let rig = Rig::new(1, 64 * KIB);
    let mut lane = rig.create();
    lane.define(1, None, None);
    let first = lane.next_append(1, [(None, Some(100))]);
    lane.propose(std::slice::from_ref(&first));
    lane.propose(&[lane.next_append(1, [(None, Some(100))])]);
    lane.process.block_on(lane.durable()).unwrap();
    rig.disk.power_loss();
    let (file, position) = block_of(&rig, "<1:0>");
    rig.disk.patch(file, position, &[0; 4096]);

    let mut lane = rig.open().unwrap();
    assert_eq!(lane.recovered.case, RecoveryCase::TornOutOfOrder);
    assert_eq!(lane.cut.unwrap().log_end, (1, 3));
    lane.hard_state.term = 1;
    lane.commit(first);
    rig.disk.power_loss();
    rig.open().unwrap().assert_holds(1, 0..1, 100);
}

#[test]
fn a_failed_write_is_never_reported_durable_even_if_later_ones_succeed() {
    let rig = Rig::new(1, 64 * KIB);
    let mut lane = rig.create();
    lane.define(1, None, None);
    lane.put(1, 100);
    rig.idle(10);
    rig.disk.fail_next(Op::Write);
    for _ in 0..3 {
        lane.propose(&[lane.next_append(1, [(None, Some(100))])]);
    }
    rig.idle(1);
    let failure = lane.process.block_on(lane.durable()).unwrap_err();
    assert!(failure.to_string().contains(".segment"), "{failure}");
    let mut cx = std::task::Context::from_waker(std::task::Waker::noop());
    assert!(matches!(
        lane.log.poll_durable(WriteId(2), &mut cx),
        std::task::Poll::Ready(Err(_))
    ));
    lane.assert_holds(1, 0..1, 100);
    assert!(lane.process.block_on(lane.log.close()).is_err());
}

#[test]
fn entries_past_the_commit_index_wait_and_voided_ones_are_gone() {
    let rig = Rig::new(1, 64 * KIB);
    let mut lane = rig.create();
    lane.define(1, None, None);
    let mut kept = Vec::new();
    for _ in 0..4 {
        kept.extend(lane.propose(&[lane.next_append(1, [(None, Some(100))])]));
    }
    lane.void_from(3);
    (lane.hard_state.term, lane.hard_state.vote) = (2, 9);
    kept.truncate(1);
    kept.extend(lane.propose(&[lane.next_append(1, [(None, Some(200))])]));
    rig.idle(10);
    rig.disk.power_loss();
    let recovered = rig.open().unwrap().recovered;
    assert_eq!(
        recovered.hard_state,
        HardState {
            term: 2,
            vote: 9,
            commit: 1
        }
    );
    assert_eq!(recovered.unapplied, kept);
}

#[test]
fn a_crash_at_any_step_of_recovery_changes_nothing() {
    let original = crashed(32 * KIB, 20);
    let (file, position) = original.locate("<1:19>").unwrap();
    original.disk.flip_bit(file, position, 0);
    let mut cases = BTreeSet::new();
    for step in 0..200 {
        let rig = original.fork(step);
        rig.disk
            .crash_after(step / 2, [Crash::PowerLoss, Crash::Kill][step as usize % 2]);
        let process = rig.disk.boot();
        let _ = process.run(rig.start(&process, false));
        rig.disk.kill();
        let lane = rig.open().unwrap();
        lane.assert_holds(1, 0..19, 100);
        cases.insert(lane.recovered.case);
    }
    assert!(
        cases.contains(&RecoveryCase::TornEntries) && cases.len() > 1,
        "{cases:?}"
    );
}

fn checkpointed() -> Rig {
    let rig = Rig::new(1, 64 * KIB);
    let mut lane = rig.create();
    lane.define(1, None, None);
    (0..30).for_each(|_| assert!(lane.put(1, 3900)));
    rig.idle(10);
    (0..5).for_each(|_| assert!(lane.put(1, 3900)));
    lane.close();
    drop(rig.open().unwrap());
    rig.disk.power_loss();
    rig
}

#[test]
fn a_damaged_checkpoint_gives_way_to_the_older_one() {
    let rig = checkpointed();
    let checkpoints = rig.files("checkpoint");
    let checkpoints = checkpoints.last_chunk::<2>().unwrap();
    rig.disk.flip_bit(&checkpoints[1], 70, 1);
    let both = rig.fork(2);
    let mut lane = rig.open().unwrap();
    assert!(lane.recovered.used_older_checkpoint);
    lane.put(1, 3900);
    rig.idle(10);
    lane.assert_holds(1, 0..36, 3900);

    both.disk.flip_bit(&checkpoints[0], 70, 1);
    assert!(
        matches!(both.open(), Err(OpenError::Damaged(damage)) if damage.file == checkpoints[0])
    );
}

#[test]
fn one_damaged_copy_of_the_manifest_is_mended_from_the_other() {
    let rig = checkpointed();
    for file in rig.files("manifest") {
        rig.disk.flip_bit(file, 70, 1);
        let lane = rig.open().unwrap();
        assert!(lane.recovered.mended_manifest);
        lane.assert_holds(1, 0..35, 3900);
        rig.disk.kill();
    }
}

#[test]
fn a_listed_file_that_is_missing_is_damage_and_an_unlisted_one_is_removed() {
    let original = checkpointed();
    for file in [
        original.locate("<1:3>").unwrap().0,
        original.files("run")[0].clone(),
    ] {
        let rig = original.fork(2);
        rig.disk.remove_file(&file);
        let expected = Damage {
            file,
            position: 0,
            kind: DamageKind::Missing,
        };
        assert!(matches!(rig.open(), Err(OpenError::Damaged(damage)) if damage == expected));
    }
    original
        .disk
        .write_file("/lane/0000009999.run", b"unfinished");
    original.disk.write_file("/lane/notes.txt", b"not ours");
    original.open().unwrap();
    assert!(
        !original
            .disk
            .files()
            .contains(&"/lane/0000009999.run".into())
    );
    assert_eq!(original.files("txt").len(), 1);
}

#[test]
fn files_of_a_newer_format_or_another_lane_are_refused_by_name() {
    let mut rig = checkpointed();
    let newer = rig.fork(2);
    let file = newer.files("run")[0].clone();
    let mut header = newer.disk.read_file(&file)[..52].to_vec();
    header[12] = FORMAT_VERSION as u8 + 1;
    header.extend(crc32c::crc32c(&header).to_le_bytes());
    newer.disk.patch(&file, 0, &header);
    assert!(
        matches!(newer.open(), Err(OpenError::NewerFormat { file: named, .. }) if named == file)
    );

    rig.options.lane += 1;
    assert!(matches!(
        rig.open(),
        Err(OpenError::Foreign { lane: 3, .. })
    ));
    assert!(
        Rig::new(1, MIB).open().is_err(),
        "a missing directory is not an empty log"
    );
}
