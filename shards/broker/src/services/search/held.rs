//! The matches among a partition's timers and half messages, which no index finds by key.

use millrace_model::find::{FindMatch, FindPosition, HeldMatch};
use millrace_model::timer::{HalfHandle, TimerHandle};
use millrace_state::Error;

use super::{Hit, SearchPartition};
use crate::services::timers::{FoundHeld, HeldState, Timers};

impl SearchPartition {
    /// Moves the cursor on until the room is spent. Returns whether it has reached the log.
    pub async fn search_held(&mut self, timers: &Timers) -> Result<bool, Error> {
        let position = &mut self.cursor.position;
        let found = timers.find_held(self.partition, &self.query, position, &mut self.room);
        for found in found.await? {
            self.take_held(found);
        }
        Ok(matches!(self.cursor.position, FindPosition::Log(_)))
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
