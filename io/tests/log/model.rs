//! Random work, crashes and faults from a seed, checked against a list of what was written.
//! `MILLRACE_LOG_SEEDS=FIRST..END` runs other seeds.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use fastrand::Rng;
use millrace_io::*;
use millrace_runtime::sim::Crash;

use crate::inspect::checked;
use crate::keys::check_key_index;
use crate::replication::{import, pieces, suffix};
use crate::support::*;

const SEEDS: &str = "0..40";

#[derive(Default)]
struct Model {
    committed: Vec<Entry>,
    /// The entries after those, as of the last durable write and of each write since.
    suffixes: Vec<Vec<Entry>>,
    durable_term: u64,
}

impl Model {
    /// Checks a lane that was just opened, and takes on its uncommitted entries.
    fn adopt(&mut self, lane: &mut Lane) {
        let applied = lane.recovered.applied_index as usize;
        assert!(
            applied <= self.committed.len(),
            "uncommitted entries were applied"
        );
        let (known, suffix) = lane
            .recovered
            .unapplied
            .split_at(self.committed.len() - applied);
        assert_eq!(known, &self.committed[applied..]);
        // A write in flight may have landed in part, but took nothing away that it did not void.
        let is_possible = self
            .suffixes
            .first()
            .map_or(suffix.is_empty(), |durable| durable == suffix)
            || self.suffixes.windows(2).any(|pair| {
                let shared = pair[0]
                    .iter()
                    .zip(&pair[1])
                    .take_while(|(old, new)| old == new)
                    .count();
                pair[1].starts_with(suffix) && suffix.len() > shared
            });
        assert!(is_possible, "the log is not one that was written");
        assert!(lane.recovered.hard_state.term >= self.durable_term);
        self.suffixes = vec![suffix.to_vec()];
        lane.apply_through(self.committed.len() as u64);
    }

    async fn check(&self, lane: &Lane) -> Result<(), ReadError> {
        let (mut state, mut written) = (State::default(), BTreeMap::<u64, Vec<Record>>::new());
        for entry in &self.committed {
            if let Some(place) = state.apply(entry) {
                written
                    .entry(place.stream)
                    .or_default()
                    .extend(Command::decode(&entry.data).records());
            }
        }
        assert_eq!(*lane.machine.0.borrow(), state);
        let first = lane.log.first_index() as usize - 1;
        let by_index = suffix(&lane.log, &self.committed).await?;
        assert!(self.committed[first..].starts_with(&by_index));
        let end = first + by_index.len();
        assert!(end == self.committed.len() || end < lane.log.first_index() as usize - 1);
        for (id, Stream { rule, .. }) in &state.streams {
            let mut expected = written.remove(id).unwrap_or_default();
            let found = lane.scan(*id).await?;
            check_key_index(&lane.log, *id, &expected, &found).await?;
            expected.retain(|record| record.offset >= rule.start_offset);
            if rule.compaction.is_none() {
                assert!(found == expected, "stream {id} differs");
                continue;
            }
            assert!(found.is_sorted_by(|a, b| a.offset < b.offset));
            assert!(
                found.iter().all(
                    |record| expected[(record.offset - rule.start_offset) as usize] == *record
                )
            );
            // Whatever was dropped, a reader that folds the stream ends with the same table.
            let fold = |records: &[Record]| {
                let slot = |record: &Record| record.key.ok_or(record.offset);
                let mut table: BTreeMap<_, _> = records
                    .iter()
                    .map(|record| (slot(record), record.value.clone()))
                    .collect();
                table.retain(|slot, value| slot.is_err() || value.is_some());
                table
            };
            assert!(
                fold(&found) == fold(&expected),
                "compacted stream {id} differs"
            );
        }
        Ok(())
    }

    fn propose(&mut self, lane: &mut Lane, rng: &mut Rng) {
        let streams: Vec<_> = lane.planned.streams.values().cloned().collect();
        let command = match rng.choice(&streams).map(|stream| (stream, rng.u8(..100))) {
            Some((Stream { rule, .. }, 0..2)) => Command::Delete {
                stream: rule.stream,
            },
            Some((
                Stream {
                    rule, next_offset, ..
                },
                roll,
            )) if roll < 10 || lane.log.backpressure() == Backpressure::Full => Command::Trim {
                stream: rule.stream,
                start_offset: rng.u64(rule.start_offset..=*next_offset),
            },
            Some((Stream { rule, .. }, roll)) if roll < 90 || streams.len() > 4 => {
                let bytes = *rng
                    .choice(&[10, 10, 10, 300, 300, 300, 3000, 12_000])
                    .unwrap();
                let count = rng.usize(1..6);
                let record = |_| {
                    (
                        (rng.u8(..10) > 0).then(|| rng.u32(..30)),
                        (rng.u8(..5) > 0).then_some(bytes),
                    )
                };
                lane.next_append(rule.stream, (0..count).map(record))
            }
            _ => Command::Define {
                stream: lane.planned.stream_max + 1,
                retention_ms: rng.bool().then(|| rng.u64(..1_000_000)),
                tombstone_ms: rng.bool().then(|| rng.u64(..2)),
            },
        };
        lane.propose(&[command]);
        self.suffixes.push(lane.waiting.iter().cloned().collect());
    }

    /// Works until the log fails, or for a while.
    async fn work(&mut self, lane: &mut Lane, rng: &mut Rng) -> Result<(), Failure> {
        for _ in 0..rng.usize(..60) {
            for _ in 0..rng.usize(1..5) {
                if !lane.waiting.is_empty() && rng.u8(..20) == 0 {
                    lane.hard_state.term += 1;
                    lane.void_from(lane.waiting[rng.usize(..lane.waiting.len())].index);
                }
                self.propose(lane, rng);
            }
            lane.durable().await?;
            self.durable_term = lane.hard_state.term;
            let count = if rng.bool() {
                lane.waiting.len()
            } else {
                rng.usize(..=lane.waiting.len())
            };
            self.committed
                .extend(lane.waiting.iter().take(count).cloned());
            lane.apply_through(self.committed.len() as u64);
            self.suffixes = vec![lane.waiting.iter().cloned().collect()];
            match rng.u8(..40) {
                0 => lane.host.sleep(Duration::from_secs(rng.u64(..25))).await,
                1..5 => lane.host.sleep(Duration::from_millis(rng.u64(..30))).await,
                5 => assert!(!matches!(
                    self.check(lane).await,
                    Err(ReadError::Damaged(_))
                )),
                _ => {}
            }
        }
        if rng.u8(..4) == 0 {
            lane.log.close().await
        } else {
            Ok(())
        }
    }
}

/// Names the seed if its run panics.
struct Seed(u64);

impl Drop for Seed {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("MILLRACE_LOG_SEEDS={}..{}", self.0, self.0 + 1);
        }
    }
}

fn run(Seed(seed): &Seed, cases: &mut BTreeSet<RecoveryCase>) {
    let mut rig = Rig::new(*seed, (32 * KIB) << (seed % 3));
    let (mut rng, mut model) = (rig.sim.rng(), Model::default());
    rig.create();
    for _ in 0..8 {
        rig.disk.crash(if rng.bool() {
            Crash::PowerLoss
        } else {
            Crash::Kill
        });
        rig.disk.stop_failing();
        rig.disk.set_capacity(None);
        rig.options.zero_ahead = rng.bool();
        rig.options.flushes_in_flight = rng.usize(1..4);
        rig.options.memory_bytes = 1 << rng.u32(10..19);
        let fault = rng.u8(..6);
        match fault {
            0 => rig.disk.fail_after(rng.u64(..600)),
            1 => rig
                .disk
                .set_capacity(Some(rig.disk.used_bytes() + rng.u64(..300 * KIB))),
            2 => rig.disk.crash_after(rng.u64(..600), Crash::Kill),
            _ => rig.disk.crash_after(rng.u64(..600), Crash::PowerLoss),
        }
        let process = rig.disk.boot();
        // On a full disk a start may wait for ever, and each of its tries costs the simulator more.
        let limit = Duration::from_secs(if fault == 1 { 60 } else { 200 });
        let _ = process.run_within(limit, async {
            let mut lane = match rig.start(&process, false).await {
                Err(OpenError::Io(_)) if fault < 2 => return,
                opened => opened.unwrap(),
            };
            cases.insert(lane.recovered.case);
            model.adopt(&mut lane);
            lane.log.keep_from(rng.u64(..500), rng.u64(..MIB));
            let worked = model.work(&mut lane, &mut rng).await;
            assert!(worked.is_ok() || fault == 0, "{worked:?}");
        });
    }
    rig.disk.power_loss();
    rig.disk.stop_failing();
    rig.disk.set_capacity(None);
    // A crash can tear one copy of the manifest, and nothing else that a check would mind.
    let report = checked(&rig);
    let is_manifest =
        |finding: &inspect::Finding| finding.damage.file.extension().unwrap() == "manifest";
    assert!(
        report.findings.iter().all(is_manifest) && !report.has_unknown_losses,
        "{report:?}"
    );
    let process = rig.disk.boot();
    let mut lane = process.block_on(rig.start(&process, false)).unwrap();
    model.adopt(&mut lane);
    let replica = Rig::new(*seed, 64 * KIB);
    import(&replica, &process.block_on(pieces(lane.log.export()))).unwrap();
    replica.disk.power_loss();
    for (rig, lane) in [(&rig, &lane), (&replica, &replica.open().unwrap())] {
        for _ in 0..2 {
            lane.process.block_on(model.check(lane)).unwrap();
            rig.idle(40);
        }
    }
    let operations = rig.disk.counters().operations;
    rig.idle(30);
    assert_eq!(
        rig.disk.counters().operations,
        operations,
        "background work ends"
    );
    assert_eq!(
        (lane.log.backpressure(), lane.log.stats().background_errors),
        (Backpressure::Open, 0)
    );
}

#[test]
fn no_crash_or_fault_loses_or_changes_a_durable_entry() {
    let seeds = std::env::var("MILLRACE_LOG_SEEDS").unwrap_or(SEEDS.into());
    let (first, end) = seeds.split_once("..").expect("a range of seeds");
    let mut cases = BTreeSet::new();
    for seed in first.parse().unwrap()..end.parse().unwrap() {
        run(&Seed(seed), &mut cases);
    }
    assert!(
        cases.len() == 4 || seeds != SEEDS,
        "only {cases:?} were reached"
    );
}
