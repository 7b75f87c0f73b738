//! What a receipt allows. Each is judged whole: a refusal changes none of its messages.

use std::ops::Range;

use millrace_model::receipt::{LeaseId, Receipt};
use serde::{Deserialize, Serialize};

use super::fold::Act;
use super::table::Stand;
use super::{QueueChange, QueueError, QueueGroup, QueueId, Queues, Staleness};
use crate::{Error, PartitionId};

/// What a worker wants done with its messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Verb {
    Ack,
    /// Ends the lease this long from now; at once if 0. A repeat with the same `nonce`, unless
    /// that is 0, gets the same answer.
    Renew {
        invisible_ms: u32,
        nonce: u64,
    },
    /// Acknowledges as part of this producer's open transaction.
    TransactionalAck {
        producer: i64,
    },
}

/// The entry to propose, unless this is a repeat; and a renewed lease with its end.
type Verdict = (Option<QueueChange>, Option<(LeaseId, i64)>);

impl Queues {
    /// Judges a request about the messages of `receipt`, which names `group`.
    pub fn judge(
        &self,
        group: &QueueGroup,
        receipt: &Receipt,
        verb: Verb,
        now_ms: i64,
    ) -> Result<Verdict, Error> {
        let id = receipt.lease;
        let offsets = receipt.offsets().filter(|_| group.seal(id) == id);
        let offsets = offsets.ok_or(QueueError::InvalidReceipt)?;
        let queue = QueueId {
            partition: PartitionId(id.partition),
            group: group.id,
        };
        if !self.progress.contains_key(&queue) {
            return Err(Staleness::Deleted.into());
        }
        if id.turn < self.first_turn(queue) {
            return Err(Staleness::Reset.into());
        }
        let renewed = group.seal(LeaseId {
            first: offsets.start,
            count: receipt.count,
            turn: id.turn.saturating_add(1),
            ..id
        });

        let (mut next, mut is_change, mut repeated_ms) = (offsets.start, false, None);
        for (part, span) in self.within(queue, offsets.clone()) {
            self.check_settled(queue, next..part.start, id.turn, verb)?;
            next = part.end;
            let Stand::Out(lease) = &span.stand else {
                return Err(QueueError::InvalidReceipt.into());
            };
            match verb {
                Verb::Renew {
                    nonce: sent @ 1.., ..
                } if (lease.turn, lease.nonce) == (renewed.turn, sent) => {
                    repeated_ms = Some(lease.until_ms);
                }
                _ if lease.turn != id.turn => return Err(Staleness::Superseded.into()),
                Verb::TransactionalAck { producer } if lease.pledge == Some(producer) => {}
                _ if lease.pledge.is_some() => return Err(Staleness::Pledged.into()),
                _ if !lease.is_live(now_ms) => return Err(Staleness::Expired.into()),
                _ => is_change = true,
            }
        }
        self.check_settled(queue, next..offsets.end, id.turn, verb)?;

        let (act, answer) = match (verb, repeated_ms) {
            (_, Some(_)) if is_change => return Err(Staleness::Superseded.into()),
            (_, Some(until_ms)) => return Ok((None, Some((renewed, until_ms)))),
            (Verb::Ack, _) => (Act::Ack(offsets), None),
            (Verb::TransactionalAck { producer }, _) => {
                (Act::TransactionalAck { offsets, producer }, None)
            }
            (
                Verb::Renew {
                    invisible_ms,
                    nonce,
                },
                _,
            ) => {
                let until_ms = now_ms.saturating_add(invisible_ms.into());
                let act = Act::Renew {
                    offsets,
                    until_ms,
                    nonce,
                };
                (act, Some((renewed, until_ms)))
            }
        };
        Ok((is_change.then_some(QueueChange { queue, act }), answer))
    }

    /// Of settled messages, allows only a repeat of the ack that settled them. A transaction may
    /// not repeat it, or its output would be published twice.
    fn check_settled(
        &self,
        queue: QueueId,
        mut offsets: Range<u64>,
        turn: u32,
        verb: Verb,
    ) -> Result<(), Staleness> {
        if offsets.is_empty() {
            return Ok(());
        }
        let (floor, first_turn) = (self.floor(queue), self.first_turn(queue));
        offsets.try_for_each(|offset| match self.acks.turn_of(queue, offset) {
            _ if verb != Verb::Ack => Err(Staleness::Settled),
            Some(acked) if acked == turn => Ok(()),
            Some(_) => Err(Staleness::Settled),
            None if self.deaths.turn_of(queue, offset).is_some() => Err(Staleness::Settled),
            None if offset < floor => Err(Staleness::Forgotten),
            None if turn == first_turn => Ok(()),
            None => Err(Staleness::Settled),
        })
    }
}
