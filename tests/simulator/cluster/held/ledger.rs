//! What the clients have been told of each held record, and what must therefore be stored.

use std::collections::BTreeMap;

use millrace_state::Placement;

use crate::world::World;

/// Whether a record must be in its partition once everything is settled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Unknown,
    Delivered,
    /// At this offset.
    Placed(u64),
    Never,
}

#[derive(Clone, Debug)]
pub struct Sent {
    pub place: Placement,
    /// The number of its batch's first record.
    pub batch: usize,
    pub fate: Fate,
    pub is_timer: bool,
    /// By a clock that has not jumped, the earliest that it may be appended.
    pub earliest_ms: i64,
    /// The due time and id that the broker gave it.
    pub handle: Option<(i64, u64)>,
    pub is_recall_tried: bool,
}

pub struct Found {
    pub number: usize,
    pub offset: u64,
    pub appended_ms: i64,
}

/// Each record's value starts with its place in this list.
#[derive(Default)]
pub struct Ledger(pub Vec<Sent>);

pub fn number_in(value: Option<&[u8]>) -> usize {
    usize::from_le_bytes(*value.unwrap().first_chunk().unwrap())
}

impl Ledger {
    pub fn is_timer(&self, number: usize) -> bool {
        self.0[number].is_timer
    }

    /// Notes an answer that is final, so it must agree with any earlier one.
    pub fn settle(&mut self, number: usize, fate: Fate) {
        let known = std::mem::replace(&mut self.0[number].fate, fate);
        ensure!(
            known == Fate::Unknown || known == fate,
            "record {number} was {known:?}, and now is {fate:?}"
        );
    }

    pub fn check(&self, world: &World, place: Placement, found: &[Found], has_true_clock: bool) {
        let mut offsets = BTreeMap::new();
        for Found {
            number,
            offset,
            appended_ms,
        } in found
        {
            let sent = &self.0[*number];
            let earlier = offsets.insert(*number, *offset);
            ensure!(
                earlier.is_none(),
                "record {number} is stored twice: {earlier:?} and {offset}"
            );
            let earliest_ms = has_true_clock.then_some(sent.earliest_ms);
            let due_ms = sent.handle.map(|(due_ms, _)| due_ms).max(earliest_ms);
            // Clocks are watched each millisecond, and one that is ahead may stop in between.
            let seen_ms = appended_ms + i64::from(!has_true_clock);
            ensure!(
                sent.place == place && Some(seen_ms) >= due_ms,
                "record {number} came early, at {appended_ms}, or to the wrong partition: {sent:?}"
            );
            world.count("held: timers verified", sent.is_timer.into());
        }
        let mut batches = BTreeMap::new();
        for (number, sent) in self
            .0
            .iter()
            .enumerate()
            .filter(|(_, sent)| sent.place == place)
        {
            let offset = offsets.get(&number).copied();
            let is_right = match sent.fate {
                Fate::Unknown => true,
                Fate::Delivered => offset.is_some(),
                Fate::Placed(promised) => offset == Some(promised),
                Fate::Never => offset.is_none(),
            };
            ensure!(
                is_right,
                "held records are lost or undead: {number} is at {offset:?}: {sent:?}"
            );
            if !sent.is_recall_tried {
                let is_stored = *batches.entry(sent.batch).or_insert(offset.is_some());
                ensure!(
                    is_stored == offset.is_some(),
                    "batch {} is stored in part",
                    sent.batch
                );
            }
        }
    }
}
