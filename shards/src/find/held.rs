//! The matches among a partition's timers and half messages, which no index finds by key.

use millrace_state::Error;
use millrace_wire::batch::Batch;
use millrace_wire::v2::extension::{FindMatch, HalfHandle, HeldMatch, TimerHandle};

use super::{Hit, SearchPartition};
use crate::lane::{FoundHeld, HeldState, Lane, damaged};

/// The most held matches of one partition. Each page searches again from the first.
const MATCHES_MAX: usize = 1024;
/// A held record counts as reading this much.
const HELD_EFFORT_BYTES: usize = 1024;

impl SearchPartition {
    /// Moves the cursor on to the log, unless the page fills up first.
    pub(super) async fn search_held(&mut self, lane: &Lane) -> Result<(), Error> {
        let count = {
            let state = lane.state();
            let schedule = state.held().timers.schedule(self.partition);
            let halves = state.held().halves.starting_at((self.partition, 0));
            let halves = halves.take_while(|(id, _)| id.0 == self.partition).count();
            halves + schedule.map_or(0, |schedule| schedule.pending as usize)
        };
        self.room.spend(count.saturating_mul(HELD_EFFORT_BYTES));
        let (found, is_all) = lane
            .find_held(self.partition, &self.query.key, MATCHES_MAX)
            .await?;
        for found in found.into_iter().skip(self.cursor.position as usize) {
            if self.room.matches == 0 || self.room.bytes == 0 {
                return Ok(());
            }
            self.cursor.position += 1;
            let batch = Batch::parse(&found.batch).map_err(damaged)?;
            if (batch.records_in(batch.body()).flatten()).any(|record| self.query.matches(&record))
            {
                self.take_held(found);
            }
        }
        self.omits_held |= !is_all;
        (self.cursor.is_in_log, self.cursor.position) = (true, 0);
        Ok(())
    }

    fn take_held(&mut self, FoundHeld { id, state, batch }: FoundHeld) {
        let (topic, partition) = (self.topic.clone(), self.cursor.partition);
        let held = match state {
            HeldState::Scheduled { due_ms } => HeldMatch {
                state: "scheduled".into(),
                due_ms: Some(due_ms),
                handle: TimerHandle {
                    topic,
                    partition,
                    due_ms,
                    id,
                }
                .to_string(),
            },
            HeldState::Half { is_parked } => HeldMatch {
                state: if is_parked { "parked" } else { "half" }.into(),
                due_ms: None,
                handle: HalfHandle {
                    topic,
                    partition,
                    id,
                }
                .to_string(),
            },
        };
        self.room.matches -= 1;
        self.room.bytes = self.room.bytes.saturating_sub(batch.len());
        let description = FindMatch {
            partition,
            groups: Vec::new(),
            held: Some(held),
        };
        self.hits.push(Hit {
            description,
            offset: 0,
            batch,
        });
    }
}
