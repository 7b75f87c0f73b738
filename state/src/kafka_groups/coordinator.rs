//! The live Kafka groups of one lane: their limits, their timers, and the ids given to newcomers.
//!
//! Every waiter handed in comes back in exactly one [`Action`], unless the coordinator is dropped.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::group::Group;
use super::limits::{
    GROUPS_MAX, LANE_BYTES_MAX, NAME_BYTES_MAX, PENDING_IDS_MAX, PROTOCOLS_MAX, SESSION_TIMEOUT_MS,
};
use super::messages::{Action, Caller, Description, Join, Refusal, Sync};
use super::phase::Phase;
use super::records::{LIVE_GROUP_BYTES, LIVE_MEMBER_BYTES, Member, Record, Records};
use super::session::Step;

/// A member id begins with its instance id, or this much of its client id.
const ID_PREFIX_CHARS: usize = 200;
/// A member's metadata may grow by this much without asking for memory, as it lists what it owns.
const REJOIN_SLACK_BYTES: usize = 1024;

struct Live<J, S> {
    group: Group<J, S>,
    /// Never later than the group's next deadline.
    due: Option<Duration>,
    bytes: usize,
}

/// The groups that have members. `J` and `S` stand for a waiting join and sync.
pub struct Coordinator<J, S> {
    groups: BTreeMap<Arc<str>, Live<J, S>>,
    /// The stored groups that have yet to be looked at, and when their members' sessions began.
    unloaded: Records,
    loaded_at: Duration,
    /// The groups whose first generation has yet to be stored.
    unstored: BTreeSet<Arc<str>>,
    timers: BTreeSet<(Duration, Arc<str>)>,
    bytes: usize,
    /// Member ids that were issued and not yet used, each with its group and deadline. No rebalance
    /// waits for them.
    pending: BTreeMap<Arc<str>, (Arc<str>, Duration)>,
    pending_order: VecDeque<Arc<str>>,
    actions: VecDeque<Action<J, S>>,
}

impl<J, S> Coordinator<J, S> {
    /// Takes the stored groups over. Every member gets a full session timeout from `now`. Each group
    /// is loaded when it is first needed, or by [`Self::handle_timeout`].
    pub fn load(now: Duration, records: &Records) -> Self {
        Self {
            groups: BTreeMap::new(),
            unloaded: records.clone(),
            loaded_at: now,
            unstored: BTreeSet::new(),
            timers: BTreeSet::new(),
            bytes: 0,
            pending: BTreeMap::new(),
            pending_order: VecDeque::new(),
            actions: VecDeque::new(),
        }
    }

    fn load_group(&mut self, name: &str) {
        if let Some(record) = self.unloaded.get(name).cloned() {
            self.unloaded.remove(name);
            let name: Arc<str> = name.into();
            self.keep(
                self.loaded_at,
                &name,
                Group::load(self.loaded_at, name.clone(), &record),
            );
        }
    }

    fn unloaded_with_members(&self, name: &str) -> Option<&Arc<Record>> {
        self.unloaded
            .get(name)
            .filter(|record| !record.members.is_empty())
    }

    /// `records` must hold every [`Action::Store`] so far.
    pub fn handle_join(
        &mut self,
        now: Duration,
        records: &Records,
        name: &Arc<str>,
        mut join: Join,
        waiter: J,
    ) {
        match self.admit(now, name, &mut join) {
            Ok(is_fresh) => self.step(now, name, records.get(name), |group, step| {
                group.join(step, join, is_fresh, waiter);
            }),
            Err(refusal) => self.actions.push_back(Action::Joined(waiter, Err(refusal))),
        }
    }

    /// Gives the joining member an id if it has none. Returns whether the id is new to the group.
    fn admit(&mut self, now: Duration, name: &Arc<str>, join: &mut Join) -> Result<bool, Refusal> {
        let member = &mut join.member;
        if !SESSION_TIMEOUT_MS.contains(&member.session_timeout_ms) {
            return Err(Refusal::InvalidSessionTimeout);
        }
        if join.protocol_type.is_empty() || member.protocols.is_empty() {
            return Err(Refusal::InconsistentProtocol);
        }
        let names = member.protocols.iter().map(|protocol| &protocol.name);
        let mut names = names.chain(&member.instance).chain([&join.protocol_type]);
        if member.protocols.len() > PROTOCOLS_MAX || names.any(|it| it.len() > NAME_BYTES_MAX) {
            return Err(Refusal::InvalidRequest);
        }
        if self.groups.len() >= GROUPS_MAX && !self.has_members(name) {
            return Err(Refusal::CoordinatorFull);
        }
        if !member.id.is_empty() {
            return Ok(member.instance.is_none() && self.take_pending(now, name, &member.id));
        }
        member.id = new_id(member, join.random);
        if !join.takes_id_first || member.instance.is_some() {
            return Ok(true);
        }
        let id = member.id.clone();
        if self.pending_order.len() >= PENDING_IDS_MAX
            && let Some(oldest) = self.pending_order.pop_front()
        {
            self.pending.remove(&oldest);
        }
        let deadline = now + Duration::from_millis(member.session_timeout_ms.into());
        self.pending.insert(id.clone(), (name.clone(), deadline));
        self.pending_order.push_back(id.clone());
        assert!(self.pending.len() <= PENDING_IDS_MAX);
        Err(Refusal::MemberIdRequired { id })
    }

    fn take_pending(&mut self, now: Duration, name: &str, id: &str) -> bool {
        let is_valid = |(group, deadline): &(Arc<str>, _)| **group == *name && now < *deadline;
        self.pending.get(id).is_some_and(is_valid) && self.pending.remove(id).is_some()
    }

    /// Unless it is refused, its [`Action::Synced`] waits until the leader has assigned.
    pub fn handle_sync(&mut self, now: Duration, name: &Arc<str>, sync: Sync, waiter: S) {
        self.step(now, name, None, |group, step| {
            group.sync(step, sync, waiter)
        });
    }

    /// Renews the caller's session, and tells it if it has to join again.
    pub fn handle_heartbeat(
        &mut self,
        now: Duration,
        name: &str,
        caller: &Caller,
    ) -> Result<(), Refusal> {
        self.renew_session(now, name, caller, Phase::Joining)
    }

    /// Checks that the caller may commit offsets. A non-member may while the group is empty.
    /// Members may until the next generation opens, so that they can commit before losing
    /// partitions.
    pub fn handle_commit(
        &mut self,
        now: Duration,
        name: &str,
        caller: &Caller,
    ) -> Result<(), Refusal> {
        match caller.generation < 0 && !self.has_members(name) {
            true => Ok(()),
            false => self.renew_session(now, name, caller, Phase::Assigning),
        }
    }

    fn renew_session(
        &mut self,
        now: Duration,
        name: &str,
        caller: &Caller,
        refused_in: Phase,
    ) -> Result<(), Refusal> {
        self.load_group(name);
        let live = self.groups.get_mut(name).ok_or(Refusal::UnknownMember)?;
        live.group.renew_session(now, caller)?;
        match live.group.phase == refused_in {
            true => Err(Refusal::Rebalancing),
            false => Ok(()),
        }
    }

    /// Returns a result for each of `callers`, whose generations do not matter.
    pub fn handle_leave(
        &mut self,
        now: Duration,
        name: &Arc<str>,
        callers: &[Caller],
    ) -> Vec<Result<(), Refusal>> {
        let mut results = self.step(now, name, None, |group, step| group.leave(step, callers));
        for (caller, result) in callers.iter().zip(&mut results) {
            if self.take_pending(now, name, &caller.member) {
                *result = Ok(());
            }
        }
        results
    }

    /// Cancels the waiting join or sync of a client that has disconnected.
    pub fn handle_hangup(
        &mut self,
        now: Duration,
        name: &Arc<str>,
        is_join: impl Fn(&J) -> bool,
        is_sync: impl Fn(&S) -> bool,
    ) {
        self.step(now, name, None, |group, step| {
            group.cancel_waiting(step, is_join, is_sync);
        });
    }

    /// Handles one group whose deadline has passed. Call it until [`Self::poll_deadline`] is in the
    /// future.
    pub fn handle_timeout(&mut self, now: Duration) {
        if let Some(name) = self.unloaded.after(None).map(|(name, _)| name.clone()) {
            return self.load_group(&name);
        }
        if let Some((_, name)) = self.timers.first().filter(|(due, _)| *due <= now).cloned() {
            self.step(now, &name, None, |group, step| group.expire(step));
        }
    }

    /// When to call [`Self::handle_timeout`]. It may be early, but is never late.
    pub fn poll_deadline(&self) -> Option<Duration> {
        match self.unloaded.count() {
            0 => self.timers.first().map(|(due, _)| *due),
            _ => Some(self.loaded_at),
        }
    }

    /// Drain it after each `handle_` call, and carry the actions out in order.
    pub fn poll_action(&mut self) -> Option<Action<J, S>> {
        self.actions.pop_front()
    }

    /// About the memory that the live groups take. They share most of it with their records.
    pub fn bytes(&self) -> usize {
        self.bytes + self.groups.len() * LIVE_GROUP_BYTES
    }

    /// The memory that a join would add. A member that comes back as it was adds none.
    pub fn join_growth(&mut self, name: &str, Join { member, .. }: &Join) -> usize {
        self.load_group(name);
        let Some(live) = self.groups.get(name) else {
            return LIVE_GROUP_BYTES + name.len() + LIVE_MEMBER_BYTES + member.bytes();
        };
        let is_same = |old: &&Member| {
            old.id == member.id || (old.instance.is_some() && old.instance == member.instance)
        };
        match live.group.members().find(is_same) {
            Some(old) => member
                .bytes()
                .saturating_sub(old.bytes() + REJOIN_SLACK_BYTES),
            None => LIVE_MEMBER_BYTES + member.bytes(),
        }
    }

    /// The part of [`Self::member_bytes`] that is of this group.
    pub fn bytes_of(&self, name: &str) -> usize {
        self.groups.get(name).map_or(0, |live| live.bytes)
    }

    /// The members' bytes, under [`LANE_BYTES_MAX`].
    pub fn member_bytes(&self) -> usize {
        self.bytes
    }

    /// The groups that have members.
    pub fn count(&self) -> usize {
        self.groups.len()
    }

    pub fn has_members(&self, name: &str) -> bool {
        self.groups.contains_key(name) || self.unloaded_with_members(name).is_some()
    }

    /// The groups that have members, and have yet to store their first generation.
    pub fn unstored(&self) -> impl ExactSizeIterator<Item = &Arc<str>> {
        self.unstored.iter()
    }

    /// The name, phase and protocol type of every group, live or stored.
    pub fn list<'a>(
        &'a self,
        records: &'a Records,
    ) -> impl Iterator<Item = (&'a Arc<str>, Phase, &'a Arc<str>)> {
        let live = self.groups.iter();
        let live = live.map(|(name, Live { group, .. })| (name, group.phase, &group.protocol_type));
        let stored = records
            .iter()
            .filter(|(name, _)| !self.groups.contains_key(*name));
        live.chain(stored.map(|(name, record)| (name, record.phase(), &record.protocol_type)))
    }

    /// The live group, or else its stored record.
    pub fn describe(&self, records: &Records, name: &str) -> Option<Description> {
        let (phase, record) = match self.groups.get(name) {
            Some(live) => (live.group.phase, live.group.record()),
            None => records
                .get(name)
                .map(|record| (record.phase(), Record::clone(record)))?,
        };
        Some(Description { phase, record })
    }

    /// Runs `act` on the live group, or else on an empty one loaded from `record`.
    fn step<T>(
        &mut self,
        now: Duration,
        name: &Arc<str>,
        record: Option<&Arc<Record>>,
        act: impl FnOnce(&mut Group<J, S>, &mut Step<'_, J, S>) -> T,
    ) -> T {
        self.load_group(name);
        self.unstored.remove(name);
        let mut group = match self.groups.remove(name) {
            Some(live) => {
                self.bytes -= live.bytes;
                if let Some(due) = live.due {
                    self.timers.remove(&(due, name.clone()));
                }
                live.group
            }
            None => Group::load(now, name.clone(), &record.cloned().unwrap_or_default()),
        };
        let mut step = Step {
            now,
            bytes_max: LANE_BYTES_MAX.saturating_sub(self.bytes),
            actions: &mut self.actions,
        };
        let result = act(&mut group, &mut step);
        self.keep(now, name, group);
        result
    }

    fn keep(&mut self, now: Duration, name: &Arc<str>, mut group: Group<J, S>) {
        if group.phase == Phase::Empty {
            return;
        }
        let (due, bytes) = (group.next_deadline(now), group.bytes_held());
        self.unstored.extend(group.is_new().then(|| name.clone()));
        self.bytes += bytes;
        self.timers.extend(due.map(|due| (due, name.clone())));
        self.groups.insert(name.clone(), Live { group, due, bytes });
        assert!(self.timers.len() <= self.groups.len());
    }
}

/// Assignors sort members by id, and some find a static member by its id's beginning.
fn new_id(member: &Member, random: u128) -> Arc<str> {
    let prefix: String = match &member.instance {
        Some(instance) => instance.to_string(),
        None => member.client_id.chars().take(ID_PREFIX_CHARS).collect(),
    };
    let hex = format!("{random:032x}");
    let parts = [
        &hex[..8],
        &hex[8..12],
        &hex[12..16],
        &hex[16..20],
        &hex[20..],
    ];
    format!("{prefix}-{}", parts.join("-")).into()
}
