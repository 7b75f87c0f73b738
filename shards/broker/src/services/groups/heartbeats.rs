//! When each Wire v2 member was last heard from, and what its group need not check again.
//!
//! This is all that a group does not keep in the log. Losing it is safe: a member with
//! no time gets a whole timeout from when that is noticed.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::time::Duration;

use millrace_state::access::Subject;
use millrace_state::groups::Group;
use rustc_hash::FxHashMap;

/// Of one lane. Each check for timeouts cuts it back to the members that the lane has.
#[derive(Default)]
pub struct Heartbeats(BTreeMap<String, GroupHeartbeats>);

#[derive(Default)]
struct GroupHeartbeats {
    by_member: FxHashMap<String, Duration>,
    checks: Checks,
}

/// What is known of a group with members, so that a request need not walk its topics.
#[derive(Default)]
pub struct Checks {
    /// The sequence of the catalog that its topics were last compared with.
    pub sequence: Option<u64>,
    /// Whether it then lacked room for them.
    pub is_behind: bool,
    /// Some users who may read all of them, and the catalog's access version at the time.
    pub readers: (u64, Vec<Option<Subject>>),
}

impl Heartbeats {
    pub fn record(&mut self, group: &str, member: &str, now: Duration) {
        let times = &mut self.of_group(group).by_member;
        match times.get_mut(member) {
            Some(at) => *at = now,
            None => drop(times.insert(member.to_owned(), now)),
        }
    }

    pub fn last(&self, group: &str, member: &str) -> Option<Duration> {
        self.0.get(group)?.by_member.get(member).copied()
    }

    pub fn checks(&mut self, group: &str) -> &mut Checks {
        &mut self.of_group(group).checks
    }

    /// The first group whose name comes after `name`.
    pub fn after(&self, name: &str) -> Option<String> {
        let mut rest = self
            .0
            .range::<str, _>((Bound::Excluded(name), Bound::Unbounded));
        rest.next().map(|(name, _)| name.clone())
    }

    pub fn remove(&mut self, group: &str) {
        self.0.remove(group);
    }

    /// The members last heard from more than `timeout` ago.
    pub fn expired(
        &mut self,
        name: &str,
        group: &Group,
        now: Duration,
        timeout: Duration,
    ) -> BTreeSet<String> {
        let (times, members) = (&mut self.of_group(name).by_member, group.members());
        let mut expired = BTreeSet::new();
        for member in members {
            match times.get(member) {
                Some(&at) if at < now.saturating_sub(timeout) => _ = expired.insert(member.clone()),
                Some(_) => {}
                None => drop(times.insert(member.clone(), now)),
            }
        }
        if times.len() > members.len() {
            let current = members.iter().filter_map(|id| times.remove_entry(id));
            *times = current.collect();
        }
        expired
    }

    fn of_group(&mut self, group: &str) -> &mut GroupHeartbeats {
        if !self.0.contains_key(group) {
            self.0.insert(group.to_owned(), GroupHeartbeats::default());
        }
        self.0.get_mut(group).expect("inserted above")
    }
}
