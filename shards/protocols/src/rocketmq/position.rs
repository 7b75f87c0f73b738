//! What stands for RocketMQ's position in its commit log. Clients name a message by it alone.
//!
//! From the top: a 0 bit, a bit for a held message, the partition's [`ShortId`], and the low 40 bits
//! of the offset. Anyone can make one up, so it is authorized as it is resolved.

use std::net::SocketAddr;

use millrace_broker::api::{Caller, Mode, TopicHandle};
use millrace_model::{Offset, PartitionId};
use millrace_state::Error;
use millrace_state::short_ids::ShortId;

use crate::connection::Session;

const OFFSET_BITS: u32 = 40;
const OFFSET_MASK: u64 = (1 << OFFSET_BITS) - 1;
const HELD: u64 = 1 << (OFFSET_BITS + ShortId::BITS);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position(pub u64);

impl Position {
    pub fn new(partition: PartitionId, offset: u64) -> Self {
        Self((u64::from(ShortId::of(partition.0).get()) << OFFSET_BITS) | (offset & OFFSET_MASK))
    }

    /// Of a timer or a half message, which has an id and no offset yet.
    pub fn held(partition: PartitionId, id: u64) -> Self {
        Self(Self::new(partition, id).0 | HELD)
    }

    pub fn is_held(self) -> bool {
        self.0 & HELD != 0
    }

    /// Its topic, if the caller may use that as `M` says, and the number of its partition.
    pub fn resolve<M: Mode>(self, caller: &Caller) -> Result<(TopicHandle<M>, u32), Error> {
        caller.topic_at(ShortId::of(self.0 >> OFFSET_BITS))
    }

    /// The latest offset with its low bits, in a partition that ends at `end`.
    pub fn offset_before(self, end: Offset) -> Option<Offset> {
        let last = end.0.checked_sub(1).filter(|_| !self.is_held())?;
        let behind = last.wrapping_sub(self.0) & OFFSET_MASK;
        last.checked_sub(behind).map(Offset)
    }
}

/// This node's address in message ids, which clients dial to look one up. An id has no room for a
/// host's name, so one that is advertised gives way to the address that the client reached.
pub fn store_host(session: &Session) -> SocketAddr {
    let advertised = &session.listener.address;
    let address = advertised.host.parse().unwrap_or(session.local_address);
    SocketAddr::new(address.to_canonical(), advertised.port)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_position_gives_back_any_of_a_partitions_latest_offsets() {
        for offset in [0, 7, OFFSET_MASK, OFFSET_MASK + 1, (5 << OFFSET_BITS) + 3] {
            let position = Position::new(PartitionId(u64::MAX), offset);
            assert!(i64::try_from(position.0).is_ok() && !position.is_held());
            for end in [offset + 1, offset + OFFSET_MASK + 1] {
                assert_eq!(position.offset_before(Offset(end)), Some(Offset(offset)));
            }
        }
        assert_eq!(
            Position::new(PartitionId(1), 7).offset_before(Offset(7)),
            None
        );
    }
}
