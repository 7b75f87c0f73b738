//! Checks an ack, an extension or a release against its receipt. A refusal changes none of the
//! receipt's messages.

use std::ops::Range;

use millrace_model::receipt::{LeaseId, Receipt};
use millrace_model::{Offset, ProducerId};
use serde::{Deserialize, Serialize};

use super::fold::{Action, QUEUE_VERBS_PROTOCOL, QueueChange, Retry};
use super::group::{QueueGroup, QueueId};
use super::table::{Queues, SpanState};
use crate::error::{Error, QueueError, Staleness};

/// What a worker wants done with its messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Settlement {
    Ack,
    /// Ends the lease this long from now; at once if 0. A repeat with the same `nonce`, unless
    /// that is 0, gets the same answer.
    Renew {
        invisible_ms: u32,
        nonce: u64,
    },
    /// Acknowledges as part of this producer's open transaction.
    TransactionalAck {
        producer: ProducerId,
    },
    /// Ends the lease this long from now. Its receipt stays valid.
    Prolong {
        invisible_ms: u32,
    },
    /// Ends the lease now. `nonce` is as for `Renew`.
    Release {
        retry: Retry,
        nonce: u64,
    },
}

impl Settlement {
    /// What every node must speak before this is asked of a lane.
    pub fn protocol(self) -> u16 {
        match self {
            Self::Ack | Self::Renew { .. } | Self::TransactionalAck { .. } => 1,
            Self::Prolong { .. } | Self::Release { .. } => QUEUE_VERBS_PROTOCOL,
        }
    }
}

/// The entry to propose, unless this is a repeat; and a renewed lease with its end.
pub(super) type Verdict = (Option<QueueChange>, Option<(LeaseId, i64)>);

/// Checks a request about the messages of `receipt`, which names `group`.
pub(super) fn check_receipt(
    queues: &Queues,
    group: &QueueGroup,
    receipt: &Receipt,
    settlement: Settlement,
    now_ms: i64,
) -> Result<Verdict, Error> {
    let id = receipt.lease;
    let offsets = receipt.offsets().filter(|_| group.seal(id) == id);
    let offsets = offsets.ok_or(QueueError::InvalidReceipt)?;
    let queue = QueueId {
        partition: id.partition,
        group: group.id,
    };
    if !queues.progress.contains_key(&queue) {
        return Err(Staleness::Deleted.into());
    }
    if id.version < queues.first_version(queue) {
        return Err(Staleness::Reset.into());
    }
    let renewed = group.seal(LeaseId {
        first: offsets.start,
        count: receipt.count,
        version: id.version.saturating_add(1),
        ..id
    });

    let (mut next, mut is_change, mut repeated_ms) = (offsets.start, false, None);
    for (part, span) in queues.within(queue, offsets.clone()) {
        check_settled(queues, queue, next..part.start, id.version, settlement)?;
        next = part.end;
        let SpanState::Leased(lease) = &span.state else {
            return Err(QueueError::InvalidReceipt.into());
        };
        match settlement {
            Settlement::Renew {
                nonce: sent @ 1.., ..
            }
            | Settlement::Release {
                nonce: sent @ 1.., ..
            } if (lease.version, lease.nonce) == (renewed.version, sent) => {
                repeated_ms = Some(lease.until_ms);
            }
            _ if lease.version != id.version => return Err(Staleness::Superseded.into()),
            Settlement::TransactionalAck { producer }
                if lease.ack_transaction == Some(producer) => {}
            _ if lease.ack_transaction.is_some() => {
                return Err(Staleness::AckedInTransaction.into());
            }
            _ if !lease.is_live(now_ms) => return Err(Staleness::Expired.into()),
            _ => is_change = true,
        }
    }
    check_settled(queues, queue, next..offsets.end, id.version, settlement)?;

    let (action, answer) = match (settlement, repeated_ms) {
        (_, Some(_)) if is_change => return Err(Staleness::Superseded.into()),
        (_, Some(until_ms)) => return Ok((None, Some((renewed, until_ms)))),
        (Settlement::Ack, _) => (Action::Ack(offsets), None),
        (Settlement::TransactionalAck { producer }, _) => {
            (Action::TransactionalAck { offsets, producer }, None)
        }
        (
            Settlement::Renew {
                invisible_ms,
                nonce,
            },
            _,
        ) => {
            let until_ms = now_ms.saturating_add(invisible_ms.into());
            let action = Action::Renew {
                offsets,
                until_ms,
                nonce,
            };
            (action, Some((renewed, until_ms)))
        }
        (Settlement::Prolong { invisible_ms }, _) => {
            let until_ms = now_ms.saturating_add(invisible_ms.into());
            let version = id.version;
            let same = group.seal(LeaseId { version, ..renewed });
            (
                Action::Prolong { offsets, until_ms },
                Some((same, until_ms)),
            )
        }
        (Settlement::Release { retry, nonce }, _) => {
            let action = Action::Release {
                offsets,
                at_ms: now_ms,
                nonce,
                retry,
            };
            (action, Some((renewed, now_ms)))
        }
    };
    Ok((is_change.then_some(QueueChange { queue, action }), answer))
}

/// For settled messages, allows only a repeat of the ack that settled them, or giving up the dead. A
/// transaction may not repeat an ack, or its output would be published twice.
fn check_settled(
    queues: &Queues,
    queue: QueueId,
    offsets: Range<Offset>,
    version: u32,
    settlement: Settlement,
) -> Result<(), Staleness> {
    if offsets.is_empty() {
        return Ok(());
    }
    let (floor, first_version) = (queues.floor(queue), queues.first_version(queue));
    let is_dead = |offset| queues.dead_letters.version_of(queue, offset).is_some();
    let gives_up = matches!(
        settlement,
        Settlement::Release {
            retry: Retry::Never,
            ..
        }
    );
    Offset::each(offsets).try_for_each(|offset| match queues.acks.version_of(queue, offset) {
        _ if gives_up && is_dead(offset) => Ok(()),
        _ if settlement != Settlement::Ack => Err(Staleness::Settled),
        Some(acked) if acked == version => Ok(()),
        Some(_) => Err(Staleness::Settled),
        None if is_dead(offset) => Err(Staleness::Settled),
        None if offset < floor => Err(Staleness::Forgotten),
        None if version == first_version => Ok(()),
        None => Err(Staleness::Settled),
    })
}
