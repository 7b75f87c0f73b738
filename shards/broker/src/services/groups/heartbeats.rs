//! When each Wire v2 member was last heard from, and the removal of those that fell silent.
//!
//! These times are all that a group does not keep in the log. Losing them is safe: a member with
//! no time gets a whole timeout from when that is noticed.

use std::rc::{Rc, Weak};
use std::time::Duration;

use millrace_runtime::Host;
use millrace_state::GroupProtocol;
use millrace_state::groups::Group;
use rustc_hash::FxHashMap;

use crate::lane::Lane;
use crate::routing::Router;

const SWEEP_MIN: Duration = Duration::from_millis(10);
const SWEEP_MAX: Duration = Duration::from_millis(500);

/// One lane's volatile group state. Each sweep cuts it back to the members that the lane has.
#[derive(Default)]
pub struct Heartbeats(FxHashMap<String, Pulse>);

#[derive(Default)]
struct Pulse {
    heard: FxHashMap<String, Duration>,
    /// The catalog's sequence and the group's generation when they were last compared.
    compared: (u64, u64),
}

impl Heartbeats {
    /// Gives every member a fresh timeout.
    pub fn reset(&mut self) {
        self.0.clear();
    }

    fn last_heard(&self, group: &str, member: &str) -> Option<Duration> {
        self.0.get(group)?.heard.get(member).copied()
    }

    /// Whether this generation of the group has yet to be compared with this catalog.
    pub fn note_catalog(&mut self, group: &str, sequence: u64, generation: u64) -> bool {
        let pair = (sequence, generation);
        std::mem::replace(&mut self.pulse(group).compared, pair) != pair
    }

    fn pulse(&mut self, group: &str) -> &mut Pulse {
        if !self.0.contains_key(group) {
            self.0.insert(group.to_owned(), Pulse::default());
        }
        self.0.get_mut(group).expect("inserted above")
    }

    /// The members last heard from before `cutoff`.
    fn silent(
        &mut self,
        name: &str,
        group: &Group,
        now: Duration,
        cutoff: Duration,
    ) -> Vec<String> {
        let (heard, members) = (&mut self.pulse(name).heard, group.members());
        let mut silent = Vec::new();
        for member in members {
            match heard.get(member) {
                Some(&at) if at < cutoff => silent.push(member.clone()),
                Some(_) => {}
                None => drop(heard.insert(member.clone(), now)),
            }
        }
        if heard.len() > members.len() {
            let current = members.iter().filter_map(|id| heard.remove_entry(id));
            *heard = current.collect();
        }
        silent
    }
}

impl Lane {
    pub fn heard(&self, group: &str, member: &str) {
        let mut heartbeats = self.heartbeats.borrow_mut();
        let heard = &mut heartbeats.pulse(group).heard;
        heard.insert(member.to_owned(), self.host.now());
    }

    /// For a Wire v2 group, on the wall clock: its last rebalance, and each member's last heartbeat.
    pub fn group_times_ms(&self, name: &str) -> Option<(i64, Vec<i64>)> {
        self.check_protocol(name, GroupProtocol::Wire).ok()?;
        let group = self.proposed_state().groups().get(name).ok()?.clone();
        let (now, wall_ms) = (self.host.now(), self.host.wall_ms());
        let heard_ms = |member: &String| {
            let heard = self.heartbeats.borrow().last_heard(name, member);
            wall_ms - now.saturating_sub(heard.unwrap_or(now)).as_millis() as i64
        };
        let members = group.members().iter();
        let rebalanced_ms = self.clock.wall_ms_of(group.rebalanced_ms());
        Some((rebalanced_ms, members.map(heard_ms).collect()))
    }

    fn expire_members(&self) {
        let (now, groups) = (self.host.now(), self.proposed_state().groups().clone());
        let cutoff = now.saturating_sub(self.options.group_session_timeout);
        let mut heartbeats = self.heartbeats.take();
        heartbeats.0.retain(|name, _| groups.has_members(name));
        for (name, group) in groups.live() {
            let silent = heartbeats.silent(name, group, now, cutoff);
            if silent.is_empty() {
                continue;
            }
            let mut group = Group::clone(group);
            group.leave(
                |id| silent.iter().any(|one| one == id),
                self.clock.stamp_ms(),
            );
            if self.store_group(name, group).is_ok() {
                let count = silent.len() as u64;
                self.counters.expired_group_members.add(count);
                tracing::info!(group = ?name, members = ?silent, "members timed out");
            }
        }
        self.heartbeats.replace(heartbeats);
    }
}

/// Sweeps the shard's lanes for as long as the shard lives.
pub async fn run(shard: Weak<Router>, host: Rc<dyn Host>, timeout: Duration) {
    let pause = (timeout / 8).clamp(SWEEP_MIN, SWEEP_MAX);
    loop {
        let due = host.now() + pause;
        host.sleep(pause).await;
        let Some(shard) = shard.upgrade() else { return };
        // Members are not to blame while the broker is still starting, or after it stood still.
        let listening = shard.catalog().lanes().next().is_some()
            && host.now().saturating_sub(due) < (timeout / 2).max(SWEEP_MAX);
        for lane in shard.lanes().iter() {
            match listening && lane.check_running().is_ok() {
                true => lane.expire_members(),
                false => lane.heartbeats.borrow_mut().reset(),
            }
        }
    }
}
