//! Random histories of one partition against a plain list of its batches.

use std::sync::Arc;

use millrace_model::{LaneId, Offset, ProducerId, TopicId};
use proptest::prelude::*;

use super::*;
use crate::entry::{Change, Entry, Records};
use crate::error::Error;
use crate::partitions::PartitionChange;
use crate::producers::Producer;
use crate::settings::Settings;
use crate::streams::{Event, RESERVED_EVENTS_MAX};
use crate::{LaneState, PartitionId};

const PARTITION: PartitionId = PartitionId(1);

fn apply(state: &mut LaneState, change: Change<'_>) {
    state.apply(&Entry { time_ms: 0, change }, 100);
}

fn lane() -> LaneState {
    let mut state = LaneState::default();
    let order = PartitionChange {
        sequence: 1,
        topic: TopicId(1),
        rules: Settings::default().rules(),
        partitions: vec![PARTITION],
        retired: Vec::new(),
    };
    apply(&mut state, Change::PartitionChange(order));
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
        id: ProducerId(id),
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
        dead_letters: None,
        event,
        producer,
    };
    apply(state, Change::Records(records));
    base_offset.0
}

fn who(producer: ProducerId, epoch: i64) -> Transactor {
    let id = "x".into();
    Transactor {
        id,
        producer,
        epoch,
    }
}

fn write(state: &mut LaneState, producer: ProducerId, number: u64) -> u64 {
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

fn close(
    state: &mut LaneState,
    producer: ProducerId,
    number: u64,
    first_offset: u64,
    decision: Decision,
) {
    append(
        state,
        Producer::Marker {
            name: "x",
            id: producer,
            epoch: 0,
            decision,
            first_offset: Offset(first_offset),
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
        let mut batches: Vec<(i64, u64, Visibility)> = Vec::new();
        for (producer, action) in steps {
            let number = &mut numbers[producer as usize];
            let mut open = (batches.iter_mut())
                .filter(|it| it.0 == producer && it.2 == Visibility::Open)
                .peekable();
            match (action, open.peek().map(|it| it.1)) {
                (0, Some(first_offset)) => {
                    open.for_each(|it| it.2 = Visibility::Aborted { first_offset: Offset(first_offset) });
                    close(&mut state, ProducerId(producer), *number, first_offset, Decision::Abort);
                    *number += 1;
                }
                (1, Some(first_offset)) => {
                    open.for_each(|it| it.2 = Visibility::Visible);
                    close(&mut state, ProducerId(producer), *number, first_offset, Decision::Commit);
                    *number += 1;
                }
                _ => batches.push((producer, write(&mut state, ProducerId(producer), *number), Visibility::Open)),
            }
            let extent = state.partitions().get(PARTITION).unwrap().extent;
            let held = batches.iter().find(|it| it.2 == Visibility::Open);
            prop_assert_eq!(extent.stable_end(), held.map_or(extent.end, |it| Offset(it.1)));
            prop_assert!(state.participants().is_past(ProducerId(producer), *number - 1) || *number == 1);
            prop_assert!(!state.participants().is_past(ProducerId(producer), *number));
        }
        for &(producer, offset, visibility) in &batches {
            prop_assert_eq!(state.visibility_of(PARTITION, ProducerId(producer), Offset(offset)), visibility);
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
        current: None,
        epoch_max: 1,
    };
    let steps = state.transactions().plan_init(id, init, None, random);
    coordinate(state, id, steps);
    let known = state.transactions().get(id).unwrap();
    (known.producer.0, known.epoch)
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
    let steps = state
        .transactions()
        .plan_begin(&who(ProducerId(producer), epoch), 1);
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
        close(&mut state, ProducerId(1), 1, offset, decision);
        assert_eq!(state.streams().reservation(PARTITION, 7), None);
        assert_eq!(state.take_final_events().len(), events);
    }
}

#[track_caller]
fn assert_limited<T: std::fmt::Debug>(result: Result<T, Error>, expected: usize) {
    let is_limited =
        matches!(result, Err(Error::LimitExceeded { maximum, .. }) if maximum == expected as u64);
    assert!(is_limited, "{result:?}");
}

fn initialised(state: &mut LaneState, number: u64) -> Transactor {
    let id = format!("x{number}");
    let (producer, epoch) = init(state, &id, number << 2);
    Transactor {
        id: id.into(),
        producer: ProducerId(producer),
        epoch,
    }
}

fn begun(state: &mut LaneState, number: u64) -> Transactor {
    let who = initialised(state, number);
    let steps = state.transactions().plan_begin(&who, 1);
    coordinate(state, &who.id, steps);
    who
}

fn finish(state: &mut LaneState, who: &Transactor) {
    coordinate(
        state,
        &who.id,
        Ok(vec![CoordinatorStep::Finish(WriteCounts::default())]),
    );
}

#[test]
fn no_transaction_begins_at_the_limit_of_open_ones_until_another_has_finished() {
    let mut state = lane();
    let open = Vec::from_iter((0..16_384).map(|number| begun(&mut state, number)));
    let late = initialised(&mut state, 16_384);
    assert_limited(state.transactions().plan_begin(&late, 1), open.len());
    let steps = state.transactions().plan_end(&open[0], Decision::Abort);
    coordinate(&mut state, &open[0].id, steps);
    assert_limited(
        state.transactions().plan_add(&late, &[], Some(1)),
        open.len(),
    );
    finish(&mut state, &open[0]);
    assert!(state.transactions().plan_begin(&late, 1).is_ok());
}

#[test]
fn a_lane_enlists_nothing_past_its_bytes_of_open_transactions_until_one_closes() {
    let (mut state, name) = (lane(), Arc::<str>::from("g".repeat(256)));
    let added = vec![Participant::Group {
        name,
        lane: LaneId(0),
    }];
    // Each takes 1 KiB.
    for producer in 0..16_384 {
        assert_eq!(state.participants().check_capacity(&added, &[]), Ok(()));
        let enlistment = Enlistment {
            who: who(ProducerId(producer), 0),
            number: 1,
            coordinator: LaneId(0),
        };
        let step = ParticipantStep::Enlist(enlistment, added.clone());
        apply(
            &mut state,
            Change::Participant {
                producer: ProducerId(producer),
                step,
            },
        );
    }
    let mut state = restored(&state);
    assert_limited(state.participants().check_capacity(&added, &[]), 16 << 20);
    close(&mut state, ProducerId(0), 1, 0, Decision::Abort);
    assert_eq!(state.participants().check_capacity(&added, &[]), Ok(()));
}

#[test]
fn no_event_is_reserved_at_the_limit_until_a_transaction_closes() {
    let mut state = lane();
    for stream in 0..RESERVED_EVENTS_MAX as u128 {
        assert_eq!(state.streams().check_capacity(), Ok(()));
        reserve(&mut state, stream.min(1) as i64, stream);
    }
    assert_limited(state.streams().check_capacity(), RESERVED_EVENTS_MAX);
    close(&mut state, ProducerId(0), 1, 0, Decision::Abort);
    assert_eq!(state.streams().check_capacity(), Ok(()));
}

#[test]
fn a_commit_that_was_decided_before_a_restart_can_only_be_finished() {
    let mut state = lane();
    let who = begun(&mut state, 1);
    let participants = [Participant::Lane(LaneId(0))];
    let steps = state.transactions().plan_add(&who, &participants, None);
    coordinate(&mut state, &who.id, steps);
    let offset = write(&mut state, who.producer, 1);
    let steps = state.transactions().plan_end(&who, Decision::Commit);
    coordinate(&mut state, &who.id, steps);

    let mut state = restored(&state);
    let (id, found) = state.transactions().unfinished().next().unwrap();
    assert_eq!(
        (id, found.phase),
        (&who.id, Phase::Ending(Decision::Commit))
    );
    assert!(found.participants.iter().eq(&participants) && !found.is_overdue(i64::MAX));
    assert_eq!(
        state.transactions().plan_abort(&who.id),
        Err(TxnError::Committing.into())
    );
    assert_eq!(
        state.visibility_of(PARTITION, who.producer, Offset(offset)),
        Visibility::Open
    );

    close(&mut state, who.producer, 1, offset, Decision::Commit);
    finish(&mut state, &who);
    assert_eq!(
        state.visibility_of(PARTITION, who.producer, Offset(offset)),
        Visibility::Visible
    );
    assert_eq!(state.transactions().unfinished().count(), 0);
    assert_eq!(
        state.transactions().plan_end(&who, Decision::Commit),
        Ok(Vec::new())
    );
}

#[test]
fn a_full_table_gives_up_only_an_id_that_was_idle_for_five_minutes() {
    let mut ids = Coordinator::default();
    let init = CoordinatorStep::Init {
        producer: ProducerId(1),
        epoch: 0,
        previous: None,
        timeout_ms: 1000,
    };
    (0..IDS_MAX as i64).for_each(|id| ids.apply(&id.to_string(), &init, id));
    ids.apply("0", &CoordinatorStep::Begin { number: 1 }, 0);
    assert!(matches!(
        ids.plan_eviction("new", 1),
        Err(Error::LimitExceeded { .. })
    ));
    assert_eq!(ids.plan_eviction("7", 1), Ok(None));
    assert_eq!(ids.plan_eviction("new", 2), Ok(Some("1".into())));
}
