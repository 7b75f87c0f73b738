//! Locks, by which one consumer of a group has a partition to itself.
//!
//! Only changes of owner are logged. Renewals are in the leader's memory, and a new leader gives every
//! lock a whole lease, so no lock passes on sooner than [`LEASE`] after its last renewal.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use millrace_model::PartitionId;

use crate::footprint::{map_row_bytes, shared_bytes};
use crate::table::Table;

/// The first protocol that has locks.
pub const PROTOCOL: u16 = 3;
/// RocketMQ's consumers trust a lock for half as long.
pub const LEASE: Duration = Duration::from_secs(60);
/// On one lane.
pub const LOCKS_MAX: usize = 65_536;
pub const OWNER_BYTES_MAX: usize = 255;

/// A partition and a group.
pub type LockKey = (PartitionId, Arc<str>);

/// The owners of one lane's locks. That of a deleted partition stays until its lease ends.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Locks {
    owners: Table<LockKey, Arc<str>>,
    bytes: usize,
}

impl Locks {
    /// About the memory of one lock, with its lease.
    pub fn lock_bytes(group: &str, owner: &str) -> usize {
        Table::<LockKey, Arc<str>>::ROW_BYTES
            + map_row_bytes::<LockKey, Duration>()
            + 2 * shared_bytes(group.len())
            + shared_bytes(owner.len())
    }

    pub fn owner(&self, key: &LockKey) -> Option<&str> {
        self.owners.get(key).map(|owner| &**owner)
    }

    pub fn keys(&self) -> impl Iterator<Item = &LockKey> {
        self.owners.iter().map(|(key, _)| key)
    }

    pub fn count(&self) -> usize {
        self.owners.len()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// `None` frees them.
    pub(crate) fn apply(&mut self, group: &str, owner: Option<&str>, partitions: &[PartitionId]) {
        let (group, owner) = (Arc::<str>::from(group), owner.map(Arc::<str>::from));
        for &partition in partitions {
            let key = (partition, group.clone());
            let old = match &owner {
                Some(owner) => {
                    self.bytes += Self::lock_bytes(&group, owner);
                    self.owners.insert(key, owner.clone())
                }
                None => self.owners.remove(&key),
            };
            self.bytes -= old.map_or(0, |old| Self::lock_bytes(&group, &old));
        }
    }

    pub(crate) fn into_rows(self) -> impl Iterator<Item = (LockKey, Arc<str>)> {
        self.owners.into_rows()
    }

    pub(crate) fn dismantle(self) -> impl Iterator<Item = ()> {
        self.owners.dismantle()
    }
}

/// When one leader last renewed each lock, on its own clock.
#[derive(Debug)]
pub struct Leases {
    leads_since: Duration,
    renewed: BTreeMap<LockKey, Duration>,
}

impl Leases {
    /// For a leader whose term begins `now`.
    pub fn new(now: Duration) -> Self {
        Self {
            leads_since: now,
            renewed: BTreeMap::new(),
        }
    }

    /// The lock's owner, unless its lease has ended.
    pub fn holder<'a>(&self, locks: &'a Locks, key: &LockKey, now: Duration) -> Option<&'a str> {
        let renewed = self.renewed.get(key).unwrap_or(&self.leads_since);
        locks.owner(key).filter(|_| now < *renewed + LEASE)
    }

    pub fn may_take(&self, locks: &Locks, key: &LockKey, owner: &str, now: Duration) -> bool {
        (self.holder(locks, key, now)).is_none_or(|holder| holder == owner)
    }

    pub fn renew(&mut self, key: LockKey, now: Duration) {
        self.renewed.insert(key, now);
    }

    /// For a lock that has been freed.
    pub fn forget(&mut self, key: &LockKey) {
        self.renewed.remove(key);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::LaneState;
    use crate::entry::{Change, Entry};

    fn set(state: &mut LaneState, key: &LockKey, owner: Option<&str>) {
        let change = Change::Locks {
            group: &key.1,
            owner,
            partitions: vec![key.0],
        };
        state.apply(&Entry { time_ms: 0, change }, 0);
    }

    #[test]
    fn a_lock_passes_on_only_after_a_whole_lease_and_no_later_than_one_after_a_new_leader() {
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (mut state, mut leases) = (LaneState::default(), Leases::new(Duration::ZERO));
            let (mut now, mut elected) = (Duration::ZERO, Duration::ZERO);
            let mut granted = BTreeMap::<LockKey, (&str, Duration)>::new();
            for _ in 0..300 {
                now += Duration::from_secs(rng.u64(..15));
                let key = (PartitionId(rng.u64(..2)), ["g", "h"][rng.usize(..2)].into());
                let client = ["a", "bb", "ccc"][rng.usize(..3)];
                let other = granted.get(&key).filter(|(owner, _)| *owner != client);
                match rng.u8(..12) {
                    0 => {
                        let mut restored = LaneState::default();
                        (state.clone().into_chunks()).for_each(|it| restored.restore(&it).unwrap());
                        assert_eq!(restored, state, "seed {seed}");
                        (state, leases, elected) = (restored, Leases::new(now), now);
                    }
                    1 if state.locks().owner(&key) == Some(client) => {
                        set(&mut state, &key, None);
                        leases.forget(&key);
                        granted.remove(&key);
                    }
                    _ if leases.may_take(state.locks(), &key, client, now) => {
                        assert!(
                            other.is_none_or(|(_, at)| now >= *at + LEASE),
                            "seed {seed}"
                        );
                        set(&mut state, &key, Some(client));
                        leases.renew(key.clone(), now);
                        granted.insert(key, (client, now));
                    }
                    _ => {
                        let is_leased = |(_, at): &(&str, Duration)| now < elected.max(*at) + LEASE;
                        assert!(other.is_some_and(is_leased), "seed {seed}");
                    }
                }
            }
            granted.keys().for_each(|key| set(&mut state, key, None));
            assert_eq!((state.locks().count(), state.locks().bytes()), (0, 0));
        }
    }
}
