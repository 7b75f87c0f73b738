//! Ties a transactional producer to the user who began it, so that no other can add to its
//! transaction or end it.
//!
//! The producer id carries the tie: a flag, a hash of the user and the transactional id, and random
//! bits. So any node can check it, and nothing more is stored. The hash is no secret. A caller
//! cannot choose its input, since a producer id counts only with its own transactional id.

use std::hash::Hasher;

use millrace_model::ProducerId;
use siphasher::sip::SipHasher13;

/// [`ProducerId::from_random`] never sets it.
const OWNED: i64 = 1 << 62;
const RANDOM_MASK: i64 = (1 << 24) - 1;

fn owned(id: &str, user: &str, random: i64) -> ProducerId {
    let mut hasher = SipHasher13::new();
    // No user's name holds a NUL.
    [user.as_bytes(), b"\0", id.as_bytes()]
        .iter()
        .for_each(|part| hasher.write(part));
    let hash = (hasher.finish() >> 2) as i64;
    ProducerId(OWNED | (hash & !RANDOM_MASK) | (random & RANDOM_MASK))
}

pub(super) fn new_producer(id: &str, user: Option<&str>, random: u64) -> ProducerId {
    match user {
        Some(user) => owned(id, user, random as i64),
        None => ProducerId::from_random(random),
    }
}

pub(super) fn belongs_to(producer: ProducerId, id: &str, user: &str) -> bool {
    producer == owned(id, user, producer.0)
}

/// Whether some user began this producer.
pub fn has_owner(producer: ProducerId) -> bool {
    producer.0 >= OWNED
}

/// Whether `user` may act as the producer of this transactional id. Anybody may if it began while
/// authentication was off, or that is off now.
pub fn may_act_as(producer: ProducerId, id: &str, user: Option<&str>) -> bool {
    !has_owner(producer) || user.is_none_or(|user| belongs_to(producer, id, user))
}
