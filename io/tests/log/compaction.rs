//! Compaction to an owner's bounds, with transactions, against a model.

use std::collections::BTreeMap;

use millrace_runtime::sim::Crash;

use crate::support::*;

#[derive(Clone, Copy)]
enum Kind {
    /// A record of the transaction that began at this offset, if of any.
    Record(Option<u64>),
    Marker {
        first_offset: u64,
    },
}

/// One stream's history, in which each entry has one record.
#[derive(Default)]
struct Model {
    written: Vec<(Record, Kind)>,
    /// The first offset of each producer's open transaction.
    open: BTreeMap<u64, u64>,
    aborted: Vec<u64>,
}

impl Model {
    fn write(&mut self, lane: &mut Lane, key: Option<u32>, value: Option<String>, kind: Kind) {
        let offset = self.written.len() as u64;
        let record = Record { offset, key, value };
        self.written.push((record.clone(), kind));
        lane.commit(Command::Append {
            stream: 1,
            append_ms: 0,
            timestamp: 0,
            records: vec![record],
        });
    }

    fn step(&mut self, lane: &mut Lane, rng: &mut fastrand::Rng) {
        let (producer, key) = (rng.u64(..3), Some(rng.u32(..25)));
        match (rng.u8(..5), self.open.get(&producer).copied()) {
            (0, _) => {
                let value = rng.bool().then(|| "plain".into());
                self.write(lane, key, value, Kind::Record(None));
            }
            (1..3, Some(first_offset)) => {
                let is_abort = rng.u8(..2);
                self.open.remove(&producer);
                self.aborted.extend((is_abort == 1).then_some(first_offset));
                let value = Some(format!("#{producer} {first_offset} {is_abort}"));
                self.write(lane, key, value, Kind::Marker { first_offset });
            }
            _ => {
                let first = *(self.open.entry(producer)).or_insert(self.written.len() as u64);
                let value = Some(format!("#{producer}"));
                self.write(lane, key, value, Kind::Record(Some(first)));
            }
        }
    }

    fn stable_end(&self) -> u64 {
        let first = self.open.values().copied().min();
        first.unwrap_or(self.written.len() as u64)
    }

    fn expected(&self, end: u64, tombstone_end: u64) -> Vec<Record> {
        let (below, rest) = self.written.split_at(end as usize);
        let mut last = BTreeMap::new();
        for (record, kind) in below {
            if let Kind::Record(first) = kind
                && first.is_none_or(|first| !self.aborted.contains(&first))
            {
                last.insert(record.key, (record, *first));
            }
        }
        last.retain(|_, (record, _)| record.value.is_some() || record.offset >= tombstone_end);
        let stays = |(record, kind): &&(Record, Kind)| match *kind {
            Kind::Record(_) => last.get(&record.key).is_some_and(|it| it.0 == record),
            Kind::Marker { first_offset } => {
                record.offset >= tombstone_end || last.values().any(|it| it.1 == Some(first_offset))
            }
        };
        let kept = below.iter().filter(stays).chain(rest);
        kept.map(|(record, _)| record.clone()).collect()
    }
}

#[test]
fn bounds_alone_decide_what_stays_whatever_the_memory_the_order_of_passes_and_crashes() {
    for seed in 0..12 {
        let mut rig = Rig::new(seed, 64 * KIB);
        rig.options.memory_bytes = [1 << 10, 8 << 10, 256 << 10][seed as usize % 3];
        let (mut lane, mut rng, mut model) = (rig.create(), rig.sim.rng(), Model::default());
        lane.define(1, None, None);
        let (mut end_offset, mut tombstone_end) = (0, 0);
        for _ in 0..6 {
            (0..rng.u8(..60)).for_each(|_| model.step(&mut lane, &mut rng));
            end_offset = rng.u64(end_offset..=model.stable_end());
            tombstone_end = rng.u64(tombstone_end..=end_offset);
            lane.commit(Command::Compact {
                stream: 1,
                end_offset,
                tombstone_end,
            });
            if rng.bool() {
                rig.disk.crash_after(rng.u64(20..150), Crash::PowerLoss);
                rig.idle(30);
                rig.disk.cancel_crash();
                rig.disk.power_loss();
                lane = rig.open().unwrap();
            }
            if rng.bool() {
                rig.idle(60);
                let expected = model.expected(end_offset, tombstone_end);
                assert_eq!(lane.records(1), expected, "seed {seed}");
            }
        }
    }
}
