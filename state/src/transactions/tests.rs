//! Random histories of one partition against a plain list of its batches.

use proptest::prelude::*;

use super::*;
use crate::entry::{Change, Entry, Records};
use crate::partitions::Order;
use crate::producers::Producer;
use crate::settings::Settings;
use crate::streams::Event;
use crate::{LaneState, PartitionId};

const PARTITION: PartitionId = PartitionId(1);

fn apply(state: &mut LaneState, change: Change<'_>) {
    state.apply(&Entry { time_ms: 0, change }, 100);
}

fn lane() -> LaneState {
    let mut state = LaneState::default();
    let order = Order {
        sequence: 1,
        topic: TopicId(1),
        rules: Settings::default().rules(),
        partitions: vec![PARTITION],
        retired: Vec::new(),
    };
    apply(&mut state, Change::Order(order));
    state
}

fn restored(state: &LaneState) -> LaneState {
    let mut copy = LaneState::default();
    (state.clone().into_chunks()).for_each(|chunk| copy.restore(&chunk).unwrap());
    copy
}

fn append(state: &mut LaneState, producer: Producer<&str>) -> u64 {
    append_with(state, producer, None)
}

/// Appends the first event of `stream` in a transaction, without enlisting that.
fn reserve(state: &mut LaneState, id: i64, stream: u128) -> u64 {
    let producer = Producer::Transactional {
        id,
        epoch: 0,
        sequence: 0,
    };
    let event = Event {
        stream,
        version: 1,
        identity: None,
    };
    append_with(state, producer, Some(event))
}

fn append_with(state: &mut LaneState, producer: Producer<&str>, event: Option<Event>) -> u64 {
    let base_offset = state.partitions().get(PARTITION).unwrap().extent.end;
    let records = Records {
        held: None,
        partition: PARTITION,
        base_offset,
        count: 1,
        unpacked_bytes: None,
        buries: None,
        event,
        producer,
    };
    apply(state, Change::Records(records));
    base_offset
}

fn who(producer: i64, epoch: i64) -> Transactor {
    let id = "x".into();
    Transactor {
        id,
        producer,
        epoch,
    }
}

fn write(state: &mut LaneState, producer: i64, number: u64) -> u64 {
    let enlistment = Enlistment {
        who: who(producer, 0),
        number,
        coordinator: LaneId(0),
    };
    let partition = Participant::Partition {
        topic: TopicId(1),
        number: 0,
        lane: LaneId(0),
        id: PARTITION,
    };
    let step = ParticipantStep::Enlist(enlistment, vec![partition]);
    apply(state, Change::Participant { producer, step });
    append(
        state,
        Producer::Transactional {
            id: producer,
            epoch: 0,
            sequence: 0,
        },
    )
}

fn close(state: &mut LaneState, producer: i64, number: u64, first_offset: u64, decision: Decision) {
    append(
        state,
        Producer::Marker {
            name: "x",
            id: producer,
            epoch: 0,
            decision,
            first_offset,
        },
    );
    let step = ParticipantStep::Close {
        epoch: 0,
        number,
        decision,
        is_revoked: false,
    };
    apply(state, Change::Participant { producer, step });
}

proptest! {
    #[test]
    fn fates_and_the_stable_offset_follow_the_markers_and_outlast_a_checkpoint(
        steps in prop::collection::vec((0..4_i64, 0..4_u8), 0..80),
    ) {
        let (mut state, mut numbers) = (lane(), [1; 4]);
        let mut batches: Vec<(i64, u64, Fate)> = Vec::new();
        for (producer, action) in steps {
            let number = &mut numbers[producer as usize];
            let mut open = (batches.iter_mut())
                .filter(|it| it.0 == producer && it.2 == Fate::Open)
                .peekable();
            match (action, open.peek().map(|it| it.1)) {
                (0, Some(first_offset)) => {
                    open.for_each(|it| it.2 = Fate::Aborted { first_offset });
                    close(&mut state, producer, *number, first_offset, Decision::Abort);
                    *number += 1;
                }
                (1, Some(first_offset)) => {
                    open.for_each(|it| it.2 = Fate::Visible);
                    close(&mut state, producer, *number, first_offset, Decision::Commit);
                    *number += 1;
                }
                _ => batches.push((producer, write(&mut state, producer, *number), Fate::Open)),
            }
            let extent = state.partitions().get(PARTITION).unwrap().extent;
            let held = batches.iter().find(|it| it.2 == Fate::Open);
            prop_assert_eq!(extent.stable_end(), held.map_or(extent.end, |it| it.1));
            prop_assert!(state.participants().is_past(producer, *number - 1) || *number == 1);
            prop_assert!(!state.participants().is_past(producer, *number));
        }
        for &(producer, offset, fate) in &batches {
            prop_assert_eq!(state.fate_of(PARTITION, producer, offset), fate);
        }
        prop_assert_eq!(restored(&state), state);
    }
}

fn coordinate(state: &mut LaneState, id: &str, steps: Result<Vec<CoordinatorStep>, Error>) {
    for step in steps.unwrap() {
        apply(
            state,
            Change::Coordinator {
                id,
                wall_ms: 0,
                step,
            },
        );
    }
}

fn init(state: &mut LaneState, id: &str, random: u64) -> (i64, i64) {
    let init = Init {
        timeout_ms: 1000,
        held: None,
        epoch_max: 1,
    };
    let steps = state.transactions().plan_init(id, init, random);
    coordinate(state, id, steps);
    let known = state.transactions().get(id).unwrap();
    (known.producer, known.epoch)
}

#[test]
fn an_id_that_has_used_its_epochs_gets_a_new_producer() {
    let mut state = lane();
    assert_eq!(
        [4, 8, 12].map(|random| init(&mut state, "x", random)),
        [(1, 0), (1, 1), (3, 0)]
    );
}

#[test]
fn a_full_table_forgets_an_idle_id_and_never_an_open_one() {
    let mut state = lane();
    let (producer, epoch) = init(&mut state, "x", 0);
    let steps = state.transactions().plan_begin(&who(producer, epoch), 1);
    coordinate(&mut state, "x", steps);
    (0..40_000).for_each(|number| _ = init(&mut state, &format!("y{number}"), number));
    assert_eq!(state.transactions().count(), 32_768);
    let open = state.transactions().get("x").unwrap();
    assert_eq!(
        [999, 1000, -3_600_000].map(|now_ms| open.is_overdue(now_ms)),
        [false, true, true]
    );
    assert_eq!(restored(&state), state);
}

#[test]
fn a_close_frees_the_streams_of_a_transaction_whose_enlistment_was_lost() {
    for (decision, events) in [(Decision::Abort, 0), (Decision::Commit, 1)] {
        let mut state = lane();
        let offset = reserve(&mut state, 1, 7);
        assert!(state.streams().reservation(PARTITION, 7).is_some());
        close(&mut state, 1, 1, offset, decision);
        assert_eq!(state.streams().reservation(PARTITION, 7), None);
        assert_eq!(state.take_final_events().len(), events);
    }
}
