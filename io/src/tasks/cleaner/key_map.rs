//! A table of fixed size from a stream's key to its latest offset.
//!
//! It holds 128-bit hashes rather than keys. They are keyed with a secret, so a client cannot make
//! two keys collide and have one delete the other.

use std::hash::Hasher;

use siphasher::sip128::{Hasher128, SipHasher13};

use crate::error::JobError;
use crate::shared::Shared;

#[derive(Clone, Copy, Default)]
struct Bucket {
    hash: [u64; 2],
    /// One past the offset, so that zero means empty.
    end: u64,
}

pub(super) struct KeyMap {
    hasher: SipHasher13,
    buckets: Vec<Bucket>,
    keys_left: usize,
}

impl KeyMap {
    /// A table for `keys`, or for as many as its part of the log's memory holds.
    pub async fn new(shared: &Shared, keys: u64) -> Result<Self, JobError> {
        let buckets_max = shared.limits.key_map_bytes / size_of::<Bucket>();
        let count = (keys.saturating_mul(2).min(buckets_max as u64) as usize).max(16);
        let mut buckets = Vec::with_capacity(count);
        while buckets.len() < count {
            buckets.resize(count.min(buckets.len() + 2048), Bucket::default());
            shared.pace().await?;
        }
        let hasher = SipHasher13::new_with_keys(shared.host.random(), shared.host.random());
        Ok(Self {
            hasher,
            buckets,
            keys_left: count * 5 / 6,
        })
    }

    /// The key's hash, and its bucket or the empty one where it belongs.
    fn locate(&self, stream: u64, key: &[u8]) -> ([u64; 2], usize) {
        let mut hasher = self.hasher;
        hasher.write_u64(stream);
        hasher.write(key);
        let hash: [u64; 2] = hasher.finish128().as_u64().into();
        let mut at = ((u128::from(hash[0]) * self.buckets.len() as u128) >> 64) as usize;
        while self.buckets[at].end != 0 && self.buckets[at].hash != hash {
            at = if at + 1 == self.buckets.len() {
                0
            } else {
                at + 1
            };
        }
        (hash, at)
    }

    /// Returns false, and changes nothing, if the key is new and the table is full.
    pub fn insert(&mut self, stream: u64, key: &[u8], offset: u64) -> bool {
        let (hash, at) = self.locate(stream, key);
        if self.buckets[at].end == 0 {
            let Some(keys_left) = self.keys_left.checked_sub(1) else {
                return false;
            };
            self.keys_left = keys_left;
        }
        self.buckets[at] = Bucket {
            hash,
            end: offset + 1,
        };
        true
    }

    pub fn has_later(&self, stream: u64, key: &[u8], offset: u64) -> bool {
        self.buckets[self.locate(stream, key).1].end > offset + 1
    }
}
