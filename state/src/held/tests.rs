use proptest::prelude::*;

use super::*;
use crate::error::Error;

const PARTITION: PartitionId = PartitionId(1);

fn restored(held: &HeldRecords) -> HeldRecords {
    let mut restored = HeldRecords::default();
    for row in held.clone().into_rows() {
        restored.restore(
            postcard::from_bytes(&postcard::to_stdvec(&row).unwrap()).unwrap(),
            0,
        );
    }
    restored
}

fn prepare(held: &mut HeldRecords, id: u64) -> Result<bool, Error> {
    let id = (PARTITION, id);
    let Some(number) = held.halves.check_prepare(id)? else {
        return Ok(false);
    };
    let half = Half {
        number,
        group: "g".into(),
        prepared_ms: 0,
        next_check_ms: 5,
        check_interval_ms: 10,
        checks: 0,
    };
    held.apply(&HeldChange::Prepare { id, half }, 0);
    Ok(true)
}

#[test]
fn a_half_message_is_parked_one_interval_after_its_last_check() {
    let (mut held, group) = (HeldRecords::default(), "g".into());
    prepare(&mut held, 7).unwrap();
    let mut times = Vec::new();
    let next = |held: &HeldRecords| held.halves.upcoming_checks(&group).next();
    while let Some((at, id)) = next(&held) {
        times.push(at);
        held.apply(
            &HeldChange::Check {
                ids: vec![id],
                wall_ms: at,
            },
            0,
        );
    }
    assert_eq!(times, Vec::from_iter((5..150).step_by(10)));
    let half = held.halves.get((PARTITION, 7)).unwrap();
    assert!(!half.is_parked(154) && half.is_parked(155) && !half.is_due(155));
}

#[test]
fn half_messages_are_refused_at_their_cap_and_never_evicted() {
    let mut held = HeldRecords::default();
    (0..HALVES_MAX as u64).for_each(|id| assert_eq!(prepare(&mut held, id), Ok(true)));
    let refused = prepare(&mut held, u64::MAX);
    assert!(matches!(refused, Err(Error::LimitExceeded { .. })));
    assert_eq!(prepare(&mut held, 0), Ok(false));
    held.retire(PARTITION, usize::MAX);
    assert_eq!(held.halves.count(), 0);
}

#[test]
fn decisions_expire_by_their_age_in_bounded_steps_and_undecided_messages_never() {
    let mut held = HeldRecords::default();
    (0..3000).for_each(|id| assert_eq!(prepare(&mut held, id), Ok(true)));
    (1..3000).for_each(|id| held.apply(&HeldChange::RollBack((PARTITION, id)), id as i64));
    let mut held = restored(&held);
    let mut steps = 0;
    while held.halves.any_decided_before(2500) {
        held.halves.expire(2500);
        steps += 1;
    }
    let answer = |id| held.halves.check_settle((PARTITION, id), false);
    assert_eq!((steps, answer(0)), (3, Ok(None)));
    assert_eq!(answer(2499), Err(HeldError::HalfNotFound.into()));
    assert_eq!(answer(2500), Ok(Some(HalfDecision::RolledBack)));
}

#[test]
fn a_decision_stored_without_a_time_is_as_old_as_its_checkpoint() {
    let (mut held, id) = (HeldRecords::default(), (PARTITION, 7));
    held.restore(Row::DecidedUndated((0, id, HalfDecision::RolledBack)), 900);
    held.halves.expire(900);
    assert_eq!(
        held.halves.check_settle(id, false),
        Ok(Some(HalfDecision::RolledBack))
    );
    assert!(held.halves.any_decided_before(901));
}

#[test]
fn a_new_schedule_starts_after_earlier_timers_and_before_one_whose_time_has_passed() {
    let mut held = HeldRecords::default();
    let first_id = held.timers.first_id(PARTITION, 5000).unwrap();
    let due_ms = millrace_model::timer::When::At(7).due_ms(first_id);
    held.apply(
        &HeldChange::Hold {
            partition: PARTITION,
            due_ms,
            first_id,
            count: 1,
            opens_batch: true,
        },
        0,
    );
    let schedule = held.timers.schedule(PARTITION).unwrap();
    assert_eq!(schedule.fired, TimerKey::end_of(5000));
    assert!(schedule.fired < TimerKey::of_recall(due_ms, first_id) && schedule.has_more());
}

proptest! {
    /// Each batch is its delays, how far the clock moved before it, and whether it was cut short.
    #[test]
    fn only_whole_batches_count_and_new_timers_come_after_all_that_fired(
        batches in prop::collection::vec(
            (prop::collection::vec(0..30i64, 1..5), -20..20i64, any::<bool>()),
            1..30,
        ),
    ) {
        let (mut held, mut now_ms, mut stored) = (HeldRecords::default(), 1000, Vec::new());
        for (delays, step_ms, is_whole) in batches {
            now_ms += step_ms;
            let first = held.timers.first_id(PARTITION, now_ms).unwrap();
            for (id, delay) in (first..).zip(delays) {
                let due_ms = millrace_model::timer::When::After(delay as u64).due_ms(first);
                let fired = held.timers.schedule(PARTITION).map(|own| own.fired);
                prop_assert!(due_ms > now_ms + delay && Some(TimerKey::of_recall(due_ms, id)) > fired);
                let (partition, opens_batch) = (PARTITION, id == first);
                held.apply(&HeldChange::Hold { partition, due_ms, first_id: id, count: 1, opens_batch }, 0);
                stored.push((TimerKey::of_timers(due_ms, id), id, is_whole));
            }
            if is_whole {
                held.step(PARTITION, HeldStep::Accepts, Offset::ZERO, 1, 0);
            }
            stored.sort();
            let due = stored.partition_point(|(slot, ..)| slot.due_ms() <= now_ms);
            for (slot, _, is_whole) in stored.drain(..due) {
                held.step(PARTITION, HeldStep::Fires(slot), Offset::ZERO, is_whole.into(), 0);
            }
            let schedule = held.timers.schedule(PARTITION).unwrap();
            prop_assert!(stored.iter().all(|(_, id, is_whole)| schedule.is_accepted(*id) == *is_whole));
            prop_assert_eq!(schedule.pending, stored.iter().filter(|timer| timer.2).count() as u64);
            prop_assert_eq!(&restored(&held), &held);
        }
    }

    #[test]
    fn the_first_decision_is_final(
        requests in prop::collection::vec((0..4u64, prop::option::of(any::<bool>())), 1..40),
    ) {
        let (mut held, mut known) = (HeldRecords::default(), std::collections::BTreeMap::new());
        for (id, commits) in requests {
            let Some(commits) = commits else {
                prop_assert_eq!(prepare(&mut held, id), Ok(!known.contains_key(&id)));
                known.entry(id).or_insert(None);
                continue;
            };
            match (held.halves.check_settle((PARTITION, id), commits), known.get(&id)) {
                (Ok(None), Some(None)) => {
                    match commits {
                        true => held.step(PARTITION, HeldStep::Commits(id), Offset::ZERO, 1, 0),
                        false => held.apply(&HeldChange::RollBack((PARTITION, id)), 0),
                    }
                    known.insert(id, Some(commits));
                }
                (Ok(Some(_)), Some(Some(made))) if *made == commits => {}
                (Err(Error::Held(HeldError::AlreadySettled(_))), Some(Some(made))) if *made != commits => {}
                (Err(Error::Held(HeldError::HalfNotFound)), None) => {}
                other => prop_assert!(false, "{other:?}"),
            }
            prop_assert_eq!(&restored(&held), &held);
        }
    }
}

#[test]
fn only_a_recall_that_was_dropped_counts_as_forgotten() {
    let (mut timers, partition) = (super::timers::Timers::default(), crate::PartitionId(1));
    timers.track_forgotten_recalls();
    for id in 0..super::timers::RECALLS_REMEMBERED as u64 {
        timers.recall((partition, id));
    }
    assert!(timers.was_recalled((partition, 0)) && !timers.may_have_forgotten(0));
    timers.recall((partition, 1 << 20));
    assert!(!timers.was_recalled((partition, 0)) && timers.may_have_forgotten(0));
    assert!(timers.was_recalled((partition, 1)) && !timers.may_have_forgotten(1));
}
