//! The entries and the checkpoint rows of a lane and of the catalog.

use std::rc::Rc;
use std::sync::LazyLock;

use bytes::Bytes;
use millrace_broker::fuzzing;
use millrace_io::Owner;
use millrace_model::Offset;
use millrace_model::batch::set_base_offset;
use millrace_model::compression::Codec;
use millrace_state::catalog::CatalogEntry;
use millrace_state::entry::{Change, Entry};
use millrace_state::topics::{Expect, TopicChange};
use millrace_state::{Catalog, LaneId, PartitionId};

use super::batch;
use super::input::guess;

/// More than any enum of entries has.
const VARIANTS_MAX: u8 = 24;

pub struct Machine {
    new: fn() -> Rc<dyn Owner>,
    /// Valid entries: a short list for each kind of change.
    pub histories: LazyLock<Vec<Vec<Vec<u8>>>>,
}

pub static LANE: Machine = Machine {
    new: fuzzing::lane,
    histories: LazyLock::new(lane_histories),
};

pub static CATALOG: Machine = Machine {
    new: fuzzing::catalog,
    histories: LazyLock::new(catalog_histories),
};

pub fn log_entry(index: u64, data: &[u8]) -> millrace_io::Entry {
    let data = Bytes::copy_from_slice(data);
    millrace_io::Entry {
        index,
        term: 1,
        kind: 0,
        data,
    }
}

fn replay(owner: &dyn Owner, entries: &[impl AsRef<[u8]>]) -> bool {
    (entries.iter().zip(1..))
        .all(|(data, index)| owner.replay(&log_entry(index, data.as_ref())).is_ok())
}

fn rows_of(owner: &dyn Owner) -> Vec<Vec<u8>> {
    let frozen = owner.freeze();
    // The log computes this too, at every checkpoint.
    futures_lite::future::block_on(frozen.liveness);
    frozen.chunks.collect()
}

impl Machine {
    pub fn read_entries(&self, entries: &[&[u8]]) -> bool {
        let owner = (self.new)();
        let is_taken = replay(&*owner, entries);
        self.assert_restorable(&*owner);
        is_taken
    }

    pub fn read_rows(&self, chunks: &[&[u8]]) -> bool {
        let owner = (self.new)();
        if !chunks.iter().all(|chunk| owner.restore(chunk).is_ok()) {
            return false;
        }
        self.assert_restorable(&*owner);
        // Rows that contradict each other show only once entries work on them.
        let choice = chunks.last().map_or(0, |chunk| chunk.len());
        replay(&*owner, &self.histories[choice % self.histories.len()]);
        true
    }

    fn assert_restorable(&self, owner: &dyn Owner) {
        let (rows, restored) = (rows_of(owner), (self.new)());
        rows.iter()
            .for_each(|chunk| restored.restore(chunk).unwrap());
        assert_eq!(rows_of(&*restored), rows);
    }

    /// The checkpoint after each history.
    pub fn checkpoints(&self) -> impl Iterator<Item = Vec<Vec<u8>>> {
        self.histories.iter().map(|history| {
            let owner = (self.new)();
            assert!(replay(&*owner, history));
            rows_of(&*owner)
        })
    }
}

fn define_topic() -> CatalogEntry {
    let settings = [("index_keys", "true"), ("retention_bytes", "100000")];
    let change = TopicChange::Define {
        expect: Expect::Absent,
        partitions: None,
        settings: settings
            .map(|(name, value)| (name.into(), value.into()))
            .into(),
    };
    Catalog::default()
        .plan("t", &change, 8)
        .unwrap()
        .entry
        .unwrap()
}

/// Makes partitions 1 and 2, with indexed keys.
pub fn order() -> Vec<u8> {
    let mut catalog = Catalog::default();
    catalog.apply(define_topic()).unwrap();
    let mut order = catalog.partition_changes_for(LaneId(0)).next().unwrap();
    order.partitions = vec![PartitionId(1), PartitionId(2)];
    let change = Change::PartitionChange(order);
    Entry { time_ms: 1, change }.encode(Vec::new())
}

fn with_trailer(fields: &[u8]) -> Vec<u8> {
    [fields, &(fields.len() as u32).to_le_bytes()].concat()
}

/// Two records.
pub fn records(partition: u64, base_offset: u64) -> Vec<u8> {
    let blank = with_trailer(&[0; 64]);
    let (mut entry, _) = Entry::decode(&blank).unwrap();
    let Change::Records(records) = &mut entry.change else {
        panic!("records are the first kind of change");
    };
    (records.partition, records.base_offset, records.count) =
        (PartitionId(partition), Offset(base_offset), 2);
    let mut body = batch::sample(Codec::None);
    set_base_offset(&mut body, base_offset);
    entry.encode(body)
}

fn lane_histories() -> Vec<Vec<Vec<u8>>> {
    let start = [order(), records(1, 0)];
    let history = |variant| {
        let changes = guess(&[2, variant], 12, |fields| {
            let data = with_trailer(&fields);
            let (entry, _) = Entry::decode(&data).ok()?;
            Some(entry.encode(match entry.change {
                Change::Records(_) => millrace_model::batch::empty(0..1),
                _ => Vec::new(),
            }))
        });
        (!changes.is_empty()).then(|| [&start[..], &changes].concat())
    };
    (0..VARIANTS_MAX).filter_map(history).collect()
}

fn catalog_histories() -> Vec<Vec<Vec<u8>>> {
    let start = [define_topic().encode(), CatalogEntry::Confirm.encode()];
    let history = |variant| {
        let changes = guess(&[variant], 4, |fields| {
            let data = CatalogEntry::decode(&fields).ok()?.encode();
            replay(&*fuzzing::catalog(), &[&data]).then_some(data)
        });
        (!changes.is_empty()).then(|| [&start[..], &changes].concat())
    };
    (0..VARIANTS_MAX).filter_map(history).collect()
}
