//! Checking, dumping and repairing a lane that is not open.

use std::collections::BTreeSet;
use std::ops::ControlFlow;

use millrace_io::inspect::*;
use millrace_io::*;
use millrace_runtime::sim::Crash;

use crate::support::*;

/// A machine that knows, as a catalog would, that streams 1 and 2 exist.
#[derive(Default)]
pub struct Mender(Machine);

impl Owner for Mender {
    fn restore(&self, chunk: &[u8]) -> Result<(), OwnerError> {
        self.0.restore(chunk)
    }

    fn replay(&self, entry: &Entry) -> Result<Option<StreamPosition>, OwnerError> {
        self.0.0.borrow_mut().index = entry.index - 1;
        self.0.replay(entry)
    }

    fn take_rows(&self, take: &mut dyn FnMut(KeyRow)) {
        self.0.take_rows(take);
    }

    fn freeze(&self) -> StateSnapshot {
        self.0.0.borrow_mut().index = REPAIRED;
        self.0.freeze()
    }

    fn compactable(&self) -> &dyn Compactable {
        &self.0
    }
}

impl Repairer for Mender {
    fn span(&self, entry: &Entry) -> Option<EntrySpan> {
        let Ok(Command::Append {
            stream,
            append_ms,
            timestamp,
            records,
        }) = postcard::from_bytes(&entry.data)
        else {
            return None;
        };
        let (last_offset, stream_bytes) = (records.last()?.offset, entry.data.len() as u64);
        let place = StreamPosition {
            stream,
            last_offset,
            append_ms,
            timestamp_max: timestamp,
            stream_bytes,
        };
        Some(EntrySpan {
            first_offset: records[0].offset,
            place,
        })
    }

    fn rows(&self, entry: &Entry, rows: &mut Vec<KeyRow>) {
        rows.extend(rows_of(entry));
    }

    fn extent(&self, stream: u64) -> Option<StreamExtent> {
        let Stream {
            next_offset, bytes, ..
        } = *self.0.0.borrow().streams.get(&stream)?;
        Some(StreamExtent {
            start_bytes: 0,
            end_bytes: bytes,
            next_offset,
        })
    }

    fn advance_past(&self, place: &StreamPosition) {
        if let Some(stream) = self.0.0.borrow_mut().streams.get_mut(&place.stream) {
            stream.next_offset = stream.next_offset.max(place.last_offset + 1);
            stream.bytes = stream.bytes.max(place.stream_bytes);
        }
    }

    fn skip_lost_entries(&self) -> Result<(), OwnerError> {
        for stream in 1..=2 {
            let rule = StreamRule {
                stream,
                start_offset: 0,
                retention_ms: None,
                compaction: None,
            };
            self.0
                .0
                .borrow_mut()
                .streams
                .entry(stream)
                .or_insert(Stream {
                    rule,
                    next_offset: 0,
                    bytes: 0,
                    tombstone_end: 0,
                    last_abort: None,
                });
        }
        Ok(())
    }
}

pub fn target(rig: &Rig) -> Target {
    Target {
        disk: rig.disk.disk(),
        dir: DIR.into(),
        options: rig.options.clone(),
    }
}

pub fn checked(rig: &Rig) -> Report {
    rig.disk
        .boot()
        .block_on(check(&target(rig), &Mender::default()))
        .unwrap()
}

const RECORDS: u64 = 60;
const BYTES: usize = 900;

/// Two streams in cleaned segments, sealed segments and the replay suffix, three entries a flush.
fn stored() -> Rig {
    let rig = Rig::new(1, 32 * KIB);
    let mut lane = rig.create();
    (1..=2).for_each(|stream| lane.define(stream, None, None));
    for offset in (0..RECORDS).step_by(3) {
        for stream in 1..=2 {
            let append = |offset| {
                let records = vec![Record {
                    offset,
                    key: None,
                    value: Some(value(stream, offset, BYTES)),
                }];
                Command::Append {
                    stream,
                    append_ms: offset as i64,
                    timestamp: 0,
                    records,
                }
            };
            lane.propose(&[append(offset), append(offset + 1), append(offset + 2)]);
            lane.process.block_on(lane.durable()).unwrap();
            lane.apply_through(u64::MAX);
            if offset < 15 {
                rig.idle(1);
            }
        }
        if offset == RECORDS - 9 {
            rig.idle(10);
        }
    }
    rig.sim.run_for(std::time::Duration::from_millis(30));
    rig.disk.kill();
    rig.disk.power_loss();
    rig
}

/// Repairs the lane, and checks that exactly the reported offsets are gone.
fn mend(rig: &Rig) -> Report {
    let found = checked(rig);
    let process = rig.disk.boot();
    let report = process
        .block_on(repair(&target(rig), process.host(), &Mender::default()))
        .unwrap();
    assert_eq!(report, found, "a check foretells the repair");
    rig.disk.power_loss();
    assert_eq!(checked(rig).findings, []);

    let mut lane = rig.open().unwrap();
    for stream in 1..=2 {
        let losses = report
            .findings
            .iter()
            .flat_map(|finding| &finding.losses)
            .filter(|loss| loss.stream == stream);
        let gone: BTreeSet<_> = losses
            .flat_map(|loss| loss.first_offset..=loss.last_offset)
            .collect();
        let end = lane.planned.streams[&stream].next_offset;
        assert!(
            end == RECORDS || report.has_unknown_losses,
            "offsets would be issued again: {report:?}"
        );
        assert!(gone.last().is_none_or(|last| *last < end));
        lane.put(stream, BYTES);
        let expected = (0..=end).filter(|offset| !gone.contains(offset));
        let records = lane.records(stream);
        let offsets: Vec<_> = records.iter().map(|record| record.offset).collect();
        assert_eq!(offsets, expected.collect::<Vec<_>>(), "{report:?}");
        assert!(
            records
                .iter()
                .all(|record| record.value == Some(value(stream, record.offset, BYTES)))
        );
    }
    report
}

#[test]
fn a_check_changes_nothing_and_a_dump_shows_every_entry() {
    let rig = stored();
    let before = rig.disk.counters();
    let report = checked(&rig);
    assert_eq!(
        (report.findings.len(), report.live_entries),
        (0, 2 * RECORDS)
    );
    let mut records = 0;
    let mut count = |dumped: Dumped<'_>| {
        let Dumped::Entry { entry, .. } = dumped else {
            panic!("nothing is invalid")
        };
        records += Command::decode(&entry.data).records().len() as u64;
        ControlFlow::Continue(())
    };
    rig.disk
        .boot()
        .block_on(dump(&target(&rig), &mut count))
        .unwrap();
    assert_eq!(
        (records, rig.disk.counters().writes),
        (2 * RECORDS, before.writes)
    );
}

#[test]
fn a_flipped_bit_in_any_record_costs_that_record_and_never_its_offset() {
    let original = stored();
    for offset in (0..RECORDS).rev().step_by(2) {
        let rig = original.fork(offset);
        let (file, position) = rig.locate(&format!("<2:{offset}>")).unwrap();
        rig.disk.flip_bit(&file, position + 20, 0);
        let report = mend(&rig);
        let [Finding { damage, losses }] = &report.findings[..] else {
            panic!("{report:?}")
        };
        assert!(damage.file == file && (position - 64..position).contains(&damage.position));
        assert_eq!(
            losses,
            &[Loss {
                stream: 2,
                first_offset: offset,
                last_offset: offset
            }]
        );
        assert!(!report.has_unknown_losses);
    }
}

#[test]
fn any_file_may_go_missing_and_any_block_may_be_wiped() {
    let original = stored();
    for file in original.disk.files() {
        let is_segment = file.extension().unwrap() == "segment";
        let rig = original.fork(1);
        rig.disk.remove_file(&file);
        let report = mend(&rig);
        assert!(is_segment || report.live_entries == 2 * RECORDS, "{file:?}");
        for block in original.disk.written_blocks(&file) {
            let rig = original.fork(block);
            rig.disk.patch(&file, block, &[0xa5; 4096]);
            let report = mend(&rig);
            assert!(
                report
                    .findings
                    .iter()
                    .all(|finding| finding.damage.file == file),
                "{report:?}"
            );
            assert!(report.live_entries >= 2 * RECORDS - if is_segment { 6 } else { 0 });
        }
    }
}

#[test]
fn a_lost_index_is_made_again_with_the_same_places() {
    let (original, query) = (
        stored(),
        Find::Retained {
            append_ms_min: 10,
            stream_bytes_min: 30_000,
        },
    );
    let rig = original.fork(1);
    rig.files("run")
        .iter()
        .for_each(|file| rig.disk.remove_file(file));
    assert_eq!(mend(&rig).live_entries, 2 * RECORDS);
    rig.disk.kill();
    let found = [original, rig].map(|rig| {
        let lane = rig.open().unwrap();
        lane.process.block_on(lane.log.find(1, 0, query)).unwrap()
    });
    assert!(found[0] == found[1] && found[0].at.is_some());
}

#[test]
fn records_and_their_offsets_outlive_both_checkpoints() {
    let rig = stored();
    rig.files("checkpoint")
        .iter()
        .for_each(|file| rig.disk.remove_file(file));
    let report = mend(&rig);
    assert!(
        report.has_lost_state && report.live_entries == 2 * RECORDS,
        "{report:?}"
    );
}

#[test]
fn a_repair_that_is_cut_short_can_be_run_again() {
    let original = stored();
    let (file, position) = original.locate("<1:58>").unwrap();
    original.disk.flip_bit(file, position, 0);
    for step in (0..).step_by(3) {
        let rig = original.fork(step);
        rig.disk.crash_after(step, Crash::PowerLoss);
        let process = rig.disk.boot();
        let has_finished = process
            .run(repair(&target(&rig), process.host(), &Mender::default()))
            .is_ok();
        rig.disk.power_loss();
        let process = rig.disk.boot();
        process
            .block_on(repair(&target(&rig), process.host(), &Mender::default()))
            .unwrap();
        let lane = rig.open().unwrap();
        assert_eq!(
            (
                lane.records(1).len() as u64,
                lane.planned.streams[&1].next_offset
            ),
            (RECORDS - 1, RECORDS)
        );
        if has_finished {
            break;
        }
    }
}
