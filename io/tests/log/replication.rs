//! What a leader needs of its log to bring a follower up to date.

use std::time::Duration;

use millrace_io::*;

use crate::support::*;

/// Every entry that the log still has by index, read a few at a time.
pub async fn suffix(log: &Log, written: &[Entry]) -> Result<Vec<Entry>, ReadError> {
    let is_current = |index: u64, term| written[index as usize - 1].term == term;
    let (mut found, mut from) = (Vec::new(), log.first_index());
    loop {
        let entries = log.entries(from, 20_000, &is_current).await?;
        let Some(last) = entries.last() else {
            return Ok(found);
        };
        from = last.index + 1;
        found.extend(entries);
    }
}

pub async fn pieces(mut export: Export) -> Vec<Vec<u8>> {
    let mut pieces = Vec::new();
    while let Some(piece) = export.next().await.unwrap() {
        pieces.push(piece);
    }
    pieces
}

pub fn import(rig: &Rig, pieces: &[Vec<u8>]) -> Result<(), ImportError> {
    let process = rig.disk.boot();
    process.block_on(async {
        let mut import = Import::begin(
            process.host(),
            rig.disk.disk(),
            DIR.into(),
            rig.options.clone(),
        )
        .await?;
        for piece in pieces {
            import.put(piece).await?;
        }
        import
            .finish(HardState {
                term: 90,
                vote: 2,
                commit: 0,
            })
            .await
    })
}

fn grow(lane: &mut Lane, written: &mut Vec<Entry>, records: usize) {
    for _ in 0..records {
        written.extend(lane.propose(&[lane.next_append(1, [(None, Some(100))])]));
        lane.process.block_on(lane.durable()).unwrap();
        lane.apply_through(u64::MAX);
    }
}

fn start(rig: &Rig) -> (Lane, Vec<Entry>) {
    let mut lane = rig.create();
    let written = lane.propose(&[Command::Define {
        stream: 1,
        retention_ms: None,
        tombstone_ms: None,
    }]);
    (lane, written)
}

#[test]
fn the_cleaner_keeps_what_a_follower_needs_up_to_a_limit() {
    let rig = Rig::new(1, 64 * KIB);
    let (mut lane, mut written) = start(&rig);
    lane.log.keep_from(100, 10 * MIB);
    grow(&mut lane, &mut written, 400);
    rig.idle(20);
    let first = lane.log.first_index();
    assert!((85..=100).contains(&first), "{first}");
    assert_eq!(
        lane.process.block_on(suffix(&lane.log, &written)).unwrap(),
        written[first as usize - 1..]
    );
    assert!(
        lane.process
            .block_on(lane.log.entries(first - 1, 1, &|_, _| true))
            .unwrap()
            .is_empty()
    );

    lane.log.keep_from(100, 128 * KIB);
    rig.idle(20);
    let first = lane.log.first_index();
    assert!((350..=375).contains(&first), "{first}");
    rig.disk.power_loss();
    let lane = rig.open().unwrap();
    lane.log.keep_from(100, 128 * KIB);
    assert_eq!(
        lane.process.block_on(suffix(&lane.log, &written)).unwrap(),
        written[first as usize - 1..]
    );
}

#[test]
fn a_follower_that_reads_on_does_not_rescan_the_segment() {
    let rig = Rig::new(1, 16 * MIB);
    let (mut lane, mut written) = start(&rig);
    lane.log.keep_from(1, u64::MAX);
    grow(&mut lane, &mut written, 3000);
    lane.close();
    let lane = rig.open().unwrap();
    lane.log.keep_from(1, u64::MAX);
    let before = rig.disk.counters().read_bytes;
    assert_eq!(
        lane.process.block_on(suffix(&lane.log, &written)).unwrap(),
        written
    );
    assert!(rig.disk.counters().read_bytes - before < 2 * 3000 * 4096);
}

#[test]
fn damage_is_never_passed_on_to_a_follower() {
    let rig = Rig::new(1, MIB);
    let (mut lane, mut written) = start(&rig);
    grow(&mut lane, &mut written, 10);
    let (file, position) = rig.locate("<1:4>").unwrap();
    rig.disk.flip_bit(file, position, 0);
    assert!(matches!(
        lane.process.block_on(suffix(&lane.log, &written)),
        Err(ReadError::Damaged(_))
    ));
    let mut export = lane.log.export();
    let error = std::iter::repeat_with(|| lane.process.block_on(export.next()))
        .take(20)
        .find_map(Result::err);
    assert!(matches!(error, Some(ReadError::Damaged(_))));
    assert_eq!(lane.log.stats().damaged_reads, 2);
}

#[test]
fn a_snapshot_is_of_one_moment_while_the_lane_moves_on() {
    let rig = Rig::new(1, 64 * KIB);
    let (mut lane, mut written) = start(&rig);
    grow(&mut lane, &mut written, 700);
    lane.commit(Command::Trim {
        stream: 1,
        start_offset: 200,
    });
    let export = lane.log.export();
    assert_eq!((export.index(), export.term()), (702, 1));
    lane.commit(Command::Delete { stream: 1 });
    rig.idle(30);
    let pieces = lane.process.block_on(pieces(export));

    let mut replica = Rig::new(2, 32 * KIB);
    replica.options.store_id += 1;
    import(&replica, &pieces).unwrap();
    replica.disk.power_loss();
    let mut copy = replica.open().unwrap();
    assert_eq!(
        copy.recovered.hard_state,
        HardState {
            term: 90,
            vote: 2,
            commit: 702
        }
    );
    assert_eq!(
        (copy.recovered.applied_term, copy.log.first_index()),
        (1, 703)
    );
    assert_eq!(replica.locate("<1:199>"), None);
    copy.put(1, 100);
    replica.idle(20);
    copy.assert_holds(1, 200..701, 100);
}

#[test]
fn a_snapshot_that_is_changed_cut_short_or_too_large_leaves_nothing_that_opens() {
    let rig = Rig::new(1, 64 * KIB);
    let (mut lane, mut written) = start(&rig);
    grow(&mut lane, &mut written, 5);
    let sound = lane.process.block_on(pieces(lane.log.export()));
    for (number, piece) in sound.iter().enumerate() {
        let mut pieces = sound.clone();
        pieces.remove(number);
        let replica = Rig::new(2, 64 * KIB);
        assert!(import(&replica, &pieces).is_err() && replica.open().is_err());
        for at in 0..piece.len() {
            let mut pieces = sound.clone();
            pieces[number][at] ^= 0x81;
            assert!(matches!(
                import(&replica, &pieces),
                Err(ImportError::Malformed { .. })
            ));
        }
    }
    let replica = Rig::new(2, 64 * KIB);
    replica.size_max.set(300);
    assert!(matches!(import(&replica, &sound), Err(ImportError::Io(error)) if error.is_full()));
}

#[test]
fn an_abandoned_log_writes_nothing_more_and_can_be_destroyed() {
    let rig = Rig::new(1, 64 * KIB);
    let (mut lane, mut written) = start(&rig);
    grow(&mut lane, &mut written, 50);
    lane.process.block_on(lane.log.abandon());
    let writes = rig.disk.counters().writes;
    lane.propose(&[lane.next_append(1, [(None, Some(100))])]);
    rig.idle(10);
    assert_eq!(rig.disk.counters().writes, writes);
    for dir in [DIR, "/absent"] {
        lane.process
            .block_on(Log::destroy(rig.disk.disk(), dir.into()))
            .unwrap();
    }
    assert!(rig.disk.files().is_empty());
}

#[test]
fn a_slow_disk_gives_a_snapshot_in_smaller_pieces() {
    let mut rig = Rig::new(1, 8 * MIB);
    rig.options.memory_bytes = 64 << 20;
    let mut lane = rig.create();
    lane.define(1, None, None);
    // Each has a block of its own.
    (0..5000).for_each(|_| assert!(lane.put(1, 20)));
    let latency = Duration::from_millis(300);
    rig.disk.set_latency(latency..latency + latency / 100);
    let pieces = lane.process.block_on(pieces(lane.log.export()));
    let sizes = Vec::from_iter(pieces.iter().map(Vec::len));
    assert!(sizes.iter().all(|bytes| *bytes < 32 << 10), "{sizes:?}");
    let replica = Rig::new(2, MIB);
    import(&replica, &pieces).unwrap();
    replica.open().unwrap().assert_holds(1, 0..5000, 20);
}
