//! When each Wire v2 member was last heard from.
//!
//! These times are all that a group does not keep in the log. Losing them is safe: a member with
//! no time gets a whole timeout from when that is noticed.

use std::time::Duration;

use millrace_state::groups::Group;
use rustc_hash::FxHashMap;

/// Of one lane. Each check for timeouts cuts it back to the members that the lane has.
#[derive(Default)]
pub struct Heartbeats(FxHashMap<String, GroupHeartbeats>);

#[derive(Default)]
struct GroupHeartbeats {
    by_member: FxHashMap<String, Duration>,
    /// The catalog's sequence and the group's generation when they were last compared.
    compared: (u64, u64),
}

impl Heartbeats {
    pub fn record(&mut self, group: &str, member: &str, now: Duration) {
        self.of_group(group)
            .by_member
            .insert(member.to_owned(), now);
    }

    pub fn last(&self, group: &str, member: &str) -> Option<Duration> {
        self.0.get(group)?.by_member.get(member).copied()
    }

    /// Whether this generation of the group has yet to be compared with this catalog.
    pub fn note_catalog(&mut self, group: &str, sequence: u64, generation: u64) -> bool {
        let pair = (sequence, generation);
        std::mem::replace(&mut self.of_group(group).compared, pair) != pair
    }

    pub fn retain_groups(&mut self, keeps: impl Fn(&str) -> bool) {
        self.0.retain(|name, _| keeps(name));
    }

    /// The members last heard from more than `timeout` ago.
    pub fn expired(
        &mut self,
        name: &str,
        group: &Group,
        now: Duration,
        timeout: Duration,
    ) -> Vec<String> {
        let (times, members) = (&mut self.of_group(name).by_member, group.members());
        let mut expired = Vec::new();
        for member in members {
            match times.get(member) {
                Some(&at) if at < now.saturating_sub(timeout) => expired.push(member.clone()),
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
