//! The leader's upkeep of the producer table: it makes room for new producers or refuses them, and
//! forgets idle ones and old decisions on half messages. All are entries, so replicas agree.

use millrace_replication::Responder;
use millrace_replication::limits::{PRODUCERS_KEY, log_refusal};
use millrace_state::entry::Change;
use millrace_state::footprint::Kind;
use millrace_state::producers::{
    ACTIVE_MS, FORGOTTEN_AT_ONCE, PAIR_BYTES, PAIRS_MAX_BEFORE_UPGRADE, Producers,
};
use millrace_state::reserve::{Addition, Room};
use millrace_state::{Error, PartitionId};

use crate::lane::{Append, Lane, NewBatch};

const PAIRS_LIMIT: &str = "a lane's pairs of producer and partition, until every node is upgraded";

/// Refuses `batches` if one would overtake its producer's first, or if their producers could be
/// remembered only by forgetting an active one. The caller has checked that the lane runs.
pub fn admit_producers(
    lane: &Lane,
    partition: PartitionId,
    batches: &[NewBatch],
) -> Result<(), Error> {
    for new in batches.iter().filter(|new| new.follows_first) {
        (lane.proposed_state().producers()).check_begun(partition, &new.producer)?;
    }
    make_room(lane, || check_producer_room(lane, partition, batches))
}

/// Refuses an append whose new producers would leave too little room for those of other users.
pub fn admit_to_reserve(lane: &Lane, append: &Append) -> Result<(), Error> {
    // One append of many batches could take the whole reserve before any check had noticed.
    let is_near = lane.producer_shares.is_crowded.get() || append.batches.len() > 1;
    match append.caller.name.as_deref().filter(|_| is_near) {
        Some(user) => make_room(lane, || check_shares(lane, user, append)),
        None => Ok(()),
    }
}

fn check_shares(lane: &Lane, user: &str, append: &Append) -> Result<(), Error> {
    let (proposed, shares) = (lane.proposed_state(), &lane.producer_shares);
    let (table, producers) = (
        proposed.producers(),
        append.batches.iter().map(|new| &new.producer),
    );
    let Some(key) = table.first_new(append.partition, producers.clone()) else {
        return Ok(());
    };
    let (producers, pairs) = table.growth(append.partition, producers);
    let [by_count, by_memory] = rooms(lane, table);
    for (share, units, room) in [
        (&shares.count, producers, by_count),
        (&shares.memory, pairs, by_memory),
    ] {
        let addition = Addition { key, units, room };
        share.admit(&lane.context, Some(user), addition, |key| {
            table.remembers(*key)
        })?;
    }
    Ok(())
}

/// For producers under their limit, and for pairs in memory.
fn rooms(lane: &Lane, table: &Producers) -> [Room; 2] {
    let (used, free) = (
        table.count(),
        lane.room(Kind::Producers).max(0) as usize / PAIR_BYTES,
    );
    let by_count = Room::of(table.distinct_count(), lane.options.producers_max);
    [by_count, Room { used, free }]
}

/// Forgets idle producers until `check` passes.
fn make_room(lane: &Lane, check: impl Fn() -> Result<(), Error>) -> Result<(), Error> {
    // A producer frees its place only with its last pair, so each try forgets twice as many.
    let mut most = 1;
    while let Err(error) = check() {
        let before_ms = lane.clock.cutoff_ms(ACTIVE_MS as u64);
        let count = lane
            .proposed_state()
            .producers()
            .idle_since(before_ms, most) as u32;
        if count > 0 && most > FORGOTTEN_AT_ONCE {
            // More can be forgotten at the client's next try.
            return Err(Error::OverQuota);
        }
        if count == 0 {
            lane.context.limits.note_error(&error);
            log_refusal(&lane.counters.refused_producers, "a producer", &error);
            return Err(error);
        }
        lane.propose(Change::ForgetProducers { count }, Vec::new());
        most *= 2;
    }
    Ok(())
}

fn check_producer_room(
    lane: &Lane,
    partition: PartitionId,
    batches: &[NewBatch],
) -> Result<(), Error> {
    if batches.iter().all(|new| !new.producer.is_remembered()) {
        return Ok(());
    }
    let proposed = lane.proposed_state();
    let table = proposed.producers();
    let rooms = rooms(lane, table);
    // For this append and the next.
    let is_crowded = |room: &Room| room.in_reserve(2, lane.options.reserve_percent) > 0;
    (lane.producer_shares.is_crowded).set(rooms.iter().any(is_crowded));
    let check = |producers: usize, pairs: usize| {
        let producers_max = lane.options.producers_max;
        if producers > 0 && table.distinct_count() + producers > producers_max {
            return Err(Error::limit_exceeded(PRODUCERS_KEY, producers_max));
        }
        if pairs > 0 && !proposed.is_upgraded() && table.count() + pairs > PAIRS_MAX_BEFORE_UPGRADE
        {
            return Err(Error::limit_exceeded(PAIRS_LIMIT, PAIRS_MAX_BEFORE_UPGRADE));
        }
        match pairs <= rooms[1].free {
            true => Ok(()),
            false => Err(lane.context.state_memory.refusal()),
        }
    };
    // Only near a limit is it worth finding out which are new.
    check(batches.len(), batches.len()).or_else(|_| {
        let (producers, pairs) = table.growth(partition, batches.iter().map(|new| &new.producer));
        check(producers, pairs)
    })
}

/// Forgets the producers, and the decisions on half messages, that have expired.
pub async fn forget_producers(lane: &Lane) -> Result<(), Error> {
    lane.upgrade();
    let before_ms = lane
        .clock
        .cutoff_ms(lane.options.producer_expiry.as_millis() as u64);
    while lane.state().has_expired(before_ms) {
        let (responder, answer) = Responder::local();
        lane.commit(Change::ExpireProducers { before_ms }, responder);
        answer.await?;
    }
    // Idle producers must not keep other kinds of state out.
    let before_ms = lane.clock.cutoff_ms(ACTIVE_MS as u64);
    while lane.check_running().is_ok() && lane.is_crowded_by(Kind::Producers) {
        let count = lane
            .proposed_state()
            .producers()
            .idle_since(before_ms, FORGOTTEN_AT_ONCE) as u32;
        if count == 0 {
            break;
        }
        let (responder, answer) = Responder::local();
        lane.commit(Change::ForgetProducers { count }, responder);
        answer.await?;
    }
    Ok(())
}
