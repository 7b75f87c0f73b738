//! What state says that it takes in memory, against what it allocates.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::Arc;

use millrace_model::{Offset, PartitionId, ProducerId, TopicId};
use millrace_state::catalog::{CatalogEntry, Definition};
use millrace_state::entry::{Change, Entry, Records};
use millrace_state::held::{Half, HeldChange};
use millrace_state::offsets::{Commit, OffsetChange};
use millrace_state::partitions::PartitionChange;
use millrace_state::producers::Producer;
use millrace_state::settings::Settings;
use millrace_state::transactions::CoordinatorStep;
use millrace_state::{Catalog, LaneId, LaneState, Placement};

const ROWS: u64 = 3000;

thread_local!(static ALLOCATED: Cell<usize> = const { Cell::new(0) });

/// As mimalloc rounds it: there are four sizes between two powers of two.
fn rounded(bytes: usize) -> usize {
    bytes.next_multiple_of((bytes.next_power_of_two() / 8).max(16))
}

struct Counting;

// SAFETY: both calls go to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.set(ALLOCATED.get().wrapping_add(rounded(layout.size())));
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        ALLOCATED.set(ALLOCATED.get().wrapping_sub(rounded(layout.size())));
        // SAFETY: the caller's promises are passed on.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// A figure may be higher, since it includes what a leader and the log keep beside the state.
#[track_caller]
fn assert_counted<T>(what: &str, mut state: T, count: fn(&T) -> usize, add: impl Fn(&mut T, u64)) {
    let (allocated, counted) = (ALLOCATED.get(), count(&state));
    (0..ROWS).for_each(|row| add(&mut state, row));
    let allocated = ALLOCATED.get().wrapping_sub(allocated) / ROWS as usize;
    let counted = (count(&state) - counted) / ROWS as usize;
    println!("{what}: {allocated} bytes, counted as {counted}");
    assert!(
        (allocated * 19 / 20..=allocated * 5 / 2).contains(&counted),
        "{what}"
    );
}

fn apply(state: &mut LaneState, change: Change<'_>) {
    state.apply(&Entry { time_ms: 1, change }, 0);
}

fn topic_change(sequence: u64, partitions: &[u64], retired: &[u64]) -> PartitionChange {
    PartitionChange {
        sequence,
        topic: TopicId(1),
        rules: Settings::default().rules(),
        partitions: partitions.iter().copied().map(PartitionId).collect(),
        retired: retired.iter().copied().map(PartitionId).collect(),
    }
}

fn lane() -> LaneState {
    let mut state = LaneState::default();
    apply(&mut state, Change::Upgrade);
    apply(
        &mut state,
        Change::PartitionChange(topic_change(1, &[1, 2], &[])),
    );
    state
}

fn write(state: &mut LaneState, producer: Producer<&str>, offset: u64) {
    let records = Records {
        partition: PartitionId(1),
        base_offset: Offset(offset),
        count: 1,
        unpacked_bytes: None,
        producer,
        dead_letters: None,
        held: None,
        event: None,
    };
    apply(state, Change::Records(records));
}

fn write_as_kafka(state: &mut LaneState, row: u64) {
    for sequence in 0..6 {
        let id = ProducerId(row as i64);
        write(
            state,
            Producer::Numbered {
                id,
                epoch: 0,
                sequence,
            },
            0,
        );
    }
}

fn prepare_half(state: &mut LaneState, row: u64) {
    let half = Half {
        number: row,
        group: "group".into(),
        prepared_ms: 0,
        next_check_ms: 0,
        check_interval_ms: 1,
        checks: 0,
    };
    let id = (PartitionId(1), row);
    apply(state, Change::Held(HeldChange::Prepare { id, half }));
}

#[test]
fn each_table_of_a_lane_counts_what_it_allocates() {
    let check = |what, add: fn(&mut LaneState, u64)| {
        assert_counted(what, lane(), |state| state.footprint().total(), add)
    };
    check("partition", |state, row| {
        apply(
            state,
            Change::PartitionChange(topic_change(2 + row, &[3 + row], &[])),
        )
    });
    check("Kafka producer", write_as_kafka);
    check("Wire v2 producer", |state, row| {
        for sequence in 1..=12 {
            let name = &*row.to_string();
            write(
                state,
                Producer::Named {
                    name,
                    epoch: 0,
                    sequence,
                    idempotent: true,
                },
                2 * sequence,
            );
        }
    });
    check("commit", |state, row| {
        let commit = Commit {
            partition: PartitionId(row / 30),
            topic: TopicId(1),
            number: 0,
            offset: Offset(0),
            leader_epoch: 0,
            metadata: Box::default(),
        };
        let (group, change) = (
            &*format!("group-{}", row % 30),
            OffsetChange::Commit(vec![commit]),
        );
        apply(state, Change::Offsets { group, change });
    });
    check("transactional id", |state, row| {
        let step = CoordinatorStep::Init {
            producer: ProducerId(1),
            epoch: 0,
            previous: None,
            timeout_ms: 1,
        };
        let id = &*format!("application-{row:08}");
        apply(
            state,
            Change::Coordinator {
                id,
                wall_ms: 1,
                step,
            },
        );
    });
    check("half message", prepare_half);
}

fn define(catalog: &mut Catalog, row: u64, retention: &str) {
    let definition = Definition {
        id: TopicId(row),
        name: format!("topic-{row:08}"),
        revision: 1,
        lifecycle_epoch: 1,
        truncated_revision: None,
        partitions: vec![Placement {
            id: PartitionId(row),
            lane: LaneId(0),
        }],
        given: Arc::new([("retention".into(), retention.into())].into()),
        dead_letters_of: None,
    };
    catalog.apply(CatalogEntry::Define(definition)).unwrap();
    catalog.apply(CatalogEntry::Confirm).unwrap();
}

#[test]
fn the_catalog_counts_what_it_allocates_and_nothing_once_it_is_empty() {
    let check = |what, add: fn(&mut Catalog, u64)| {
        {
            // This fills its list of recent changes.
            let mut used = Catalog::default();
            (0..5000).for_each(|_| define(&mut used, ROWS, "1h"));
            assert_counted(what, used, Catalog::bytes, add)
        }
    };
    check("topic", |catalog, row| define(catalog, row, "1h"));
    check("topic with its own settings", |catalog, row| {
        define(catalog, row, &format!("{}h", row + 1))
    });

    let mut catalog = Catalog::default();
    for (row, retention) in [(1, "1h"), (2, "1h"), (2, "2h"), (3, "1h")] {
        define(&mut catalog, row, retention);
    }
    for topic in catalog.clone().topics() {
        let name = topic.name.clone();
        catalog.apply(CatalogEntry::Delete { name }).unwrap();
    }
    assert_eq!(catalog.bytes(), 0);
}

#[test]
fn a_crowded_partition_is_deleted_in_pieces_to_the_same_end_as_at_once() {
    let mut state = lane();
    for row in 0..700 {
        write_as_kafka(&mut state, row);
        prepare_half(&mut state, row);
    }
    let (mut at_once, deletion, mut pieces) = (state.clone(), topic_change(2, &[], &[1]), 0);
    while state.exceeds_piece(&deletion.retired) {
        apply(&mut state, Change::PartitionPiece(deletion.clone()));
        pieces += 1;
    }
    assert_eq!(pieces, 2);
    for state in [&mut state, &mut at_once] {
        apply(state, Change::PartitionChange(deletion.clone()));
    }
    assert_eq!(state, at_once);
    assert_eq!(state.footprint().total(), lane().footprint().total() / 2);
}
