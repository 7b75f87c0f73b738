//! One group's membership and its rebalances.
//!
//! - Joins wait only while the phase is `Joining`, and syncs only while it is `Assigning`.
//! - A member that waits cannot send heartbeats, so its session does not run out meanwhile.
//! - The members always have a protocol in common.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::limits::{GROUP_BYTES_MAX, MEMBERS_MAX};
use super::messages::{Action, Caller, Join, Joined, Phase, Refusal, Sync, Synced};
use super::records::{Member, Protocol, Record};

/// After a member joins an empty group, the rebalance waits this long for each further member.
const INITIAL_DELAY: Duration = Duration::from_millis(100);
/// The limit on the whole of that wait.
const INITIAL_DELAY_MAX: Duration = Duration::from_secs(1);

/// What one step of a group works with.
pub(super) struct Step<'a, J, S> {
    pub now: Duration,
    /// The most that the lane can let this group hold.
    pub bytes_max: usize,
    pub actions: &'a mut VecDeque<Action<J, S>>,
}

impl<J, S> Step<'_, J, S> {
    fn joined(&mut self, waiter: J, result: Result<Joined, Refusal>) {
        self.actions.push_back(Action::Joined(waiter, result));
    }

    fn synced(&mut self, waiter: S, result: Result<Synced, Refusal>) {
        self.actions.push_back(Action::Synced(waiter, result));
    }

    fn check_bytes(&self, bytes: usize) -> Result<(), Refusal> {
        match bytes {
            _ if bytes > GROUP_BYTES_MAX => Err(Refusal::GroupFull),
            _ if bytes > self.bytes_max => Err(Refusal::CoordinatorFull),
            _ => Ok(()),
        }
    }
}

/// A member, its session, and the request that it is waiting on.
struct Session<J, S> {
    member: Member,
    /// Orders the members by when they first joined.
    arrival: u64,
    /// Not yet in any generation.
    is_new: bool,
    needs_sync: bool,
    renewed_at: Duration,
    join: Option<J>,
    sync: Option<S>,
}

impl<J, S> Session<J, S> {
    fn expiry(&self) -> Option<Duration> {
        let timeout = Duration::from_millis(self.member.session_timeout_ms.into());
        (self.join.is_none() && self.sync.is_none()).then(|| self.renewed_at + timeout)
    }

    fn refuse_waiting(&mut self, step: &mut Step<'_, J, S>, refusal: Refusal) {
        if let Some(waiter) = self.join.take() {
            step.joined(waiter, Err(refusal.clone()));
        }
        if let Some(waiter) = self.sync.take() {
            self.renewed_at = step.now;
            step.synced(waiter, Err(refusal));
        }
    }
}

pub(super) struct Group<J, S> {
    name: Arc<str>,
    pub phase: Phase,
    generation: i32,
    pub protocol_type: Arc<str>,
    protocol: Arc<str>,
    leader: Arc<str>,
    sessions: BTreeMap<Arc<str>, Session<J, S>>,
    /// The member id that holds each instance id.
    instances: BTreeMap<Arc<str>, Arc<str>>,
    arrivals: u64,
    /// When members that have not joined, or later not synced, are removed.
    deadline: Option<Duration>,
    /// Set during the initial rebalance delay, to the latest that `deadline` may be extended to.
    initial_delay_end: Option<Duration>,
    stored_bytes: usize,
}

impl<J, S> Group<J, S> {
    /// Resumes from `record`, with a full session timeout for every member.
    pub fn load(now: Duration, name: Arc<str>, record: &Record) -> Self {
        let mut group = Self {
            name,
            phase: match record.assigned {
                _ if record.members.is_empty() => Phase::Empty,
                true => Phase::Stable,
                false => Phase::Assigning,
            },
            generation: record.generation,
            protocol_type: record.protocol_type.clone(),
            protocol: record.protocol.clone(),
            leader: record.leader.clone(),
            sessions: BTreeMap::new(),
            instances: BTreeMap::new(),
            arrivals: 0,
            deadline: None,
            initial_delay_end: None,
            stored_bytes: record.members.iter().map(Member::bytes).sum(),
        };
        for member in &record.members {
            let session = group.new_session(now, member.clone());
            group.insert(Session {
                is_new: false,
                needs_sync: !record.assigned,
                ..session
            });
        }
        if group.phase == Phase::Assigning {
            group.deadline = Some(now + group.rebalance_timeout());
        }
        group
    }

    pub fn members(&self) -> impl Iterator<Item = &Member> {
        self.sessions.values().map(|session| &session.member)
    }

    pub fn record(&self) -> Record {
        Record {
            generation: self.generation,
            protocol_type: self.protocol_type.clone(),
            protocol: self.protocol.clone(),
            leader: self.leader.clone(),
            assigned: self.phase == Phase::Stable,
            members: self.members().cloned().collect(),
        }
    }

    /// The larger of its size in memory and the size of its stored record.
    pub fn bytes_held(&self) -> usize {
        self.stored_bytes.max(self.bytes())
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        let expiries = self.sessions.values().filter_map(Session::expiry);
        expiries.chain(self.deadline).min()
    }

    /// `is_fresh` says that the coordinator made the member's id and that it has not joined yet.
    pub fn join(&mut self, step: &mut Step<'_, J, S>, join: Join, is_fresh: bool, waiter: J) {
        let old_id = match self.check_join(step, &join, is_fresh) {
            Ok(old_id) => old_id,
            Err(refusal) => return step.joined(waiter, Err(refusal)),
        };
        let id = join.member.id.clone();
        let same_type = self.protocol_type == join.protocol_type;
        self.protocol_type = join.protocol_type;
        let Some(mut session) = old_id.and_then(|old_id| self.sessions.remove(&old_id)) else {
            let session = self.new_session(step.now, join.member);
            self.insert(session);
            if let Some(limit) = self.initial_delay_end {
                self.deadline = Some(limit.min(step.now + INITIAL_DELAY));
            }
            return self.await_generation(step, &id, waiter);
        };

        let member = Member {
            instance: session.member.instance.clone(),
            assignment: session.member.assignment.clone(),
            ..join.member
        };
        let old = std::mem::replace(&mut session.member, member);
        let same_protocols = same_type && old.protocols == session.member.protocols;
        let same_topics = same_type && old.topics() == session.member.topics();
        session.renewed_at = step.now;
        match is_fresh {
            true => session.refuse_waiting(step, Refusal::FencedInstance),
            false => session.refuse_waiting(step, Refusal::Rebalancing),
        }
        self.insert(session);
        let leads = self.leader == old.id;
        if leads {
            self.leader = id.clone();
        }

        match self.phase {
            // A restarted static member takes over its assignment.
            Phase::Stable if is_fresh && same_topics && self.vote() == self.protocol => {
                self.store(step);
                let mut joined = self.joined(&id);
                joined.skip_assignment = leads && join.can_skip_assignment;
                if leads && !join.can_skip_assignment {
                    // If told that it leads, it would compute an assignment that is then ignored.
                    (joined.leader, joined.members) = (old.id, Vec::new());
                }
                step.joined(waiter, Ok(joined));
            }
            // A repeated join. The leader of a stable group is excluded: its join asks for a
            // rebalance.
            Phase::Stable | Phase::Assigning
                if !is_fresh && same_protocols && !(leads && self.phase == Phase::Stable) =>
            {
                step.joined(waiter, Ok(self.joined(&id)));
            }
            _ => self.await_generation(step, &id, waiter),
        }
    }

    /// Returns the id of the existing member that this join replaces, which may be the joiner's
    /// own.
    fn check_join(
        &self,
        step: &Step<'_, J, S>,
        join: &Join,
        is_fresh: bool,
    ) -> Result<Option<Arc<str>>, Refusal> {
        let Member { id, instance, .. } = &join.member;
        let old_id = match is_fresh {
            true => instance.as_ref().and_then(|it| self.instances.get(it)),
            false => Some(&self.find(id, instance.as_deref())?.member.id),
        };
        let others = || self.members().filter(|other| Some(&other.id) != old_id);
        let shared = |name: &str| others().all(|other| other.metadata(name).is_some());
        let same_type = others().all(|_| self.protocol_type == join.protocol_type);
        if !same_type || !join.member.protocols.iter().any(|it| shared(&it.name)) {
            return Err(Refusal::InconsistentProtocol);
        }
        if others().count() >= MEMBERS_MAX {
            return Err(Refusal::GroupFull);
        }
        let kept = old_id.map_or(0, |id| self.sessions[id].member.assignment.len());
        step.check_bytes(others().map(Member::bytes).sum::<usize>() + join.member.bytes() + kept)?;
        Ok(old_id.cloned())
    }

    pub fn sync(&mut self, step: &mut Step<'_, J, S>, sync: Sync, waiter: S) {
        let differs = |asked: &Option<Arc<str>>, own| asked.as_ref().is_some_and(|it| it != own);
        let checked = self.renew_session(step.now, &sync.caller).and_then(|()| {
            if self.phase == Phase::Joining {
                return Err(Refusal::Rebalancing);
            }
            let type_differs = differs(&sync.protocol_type, &self.protocol_type);
            match type_differs || differs(&sync.protocol, &self.protocol) {
                true => Err(Refusal::InconsistentProtocol),
                false => Ok(()),
            }
        });
        if let Err(refusal) = checked {
            return step.synced(waiter, Err(refusal));
        }
        let id = &sync.caller.member;
        if self.phase == Phase::Assigning
            && *id == self.leader
            && let Err(refusal) = self.assign(step, sync.assignments)
        {
            step.synced(waiter, Err(refusal));
            return self.rebalance(step);
        }
        let session = self.sessions.get_mut(id).expect("the caller was found");
        session.refuse_waiting(step, Refusal::Rebalancing);
        (session.needs_sync, session.sync) = (false, Some(waiter));
        if self.phase == Phase::Stable {
            for session in self.sessions.values_mut() {
                let Some(waiter) = session.sync.take() else {
                    continue;
                };
                session.renewed_at = step.now;
                let synced = Synced {
                    protocol_type: self.protocol_type.clone(),
                    protocol: self.protocol.clone(),
                    assignment: session.member.assignment.clone(),
                };
                step.synced(waiter, Ok(synced));
            }
        }
    }

    fn assign(
        &mut self,
        step: &mut Step<'_, J, S>,
        assignments: Vec<(Arc<str>, Arc<[u8]>)>,
    ) -> Result<(), Refusal> {
        assert_eq!(self.phase, Phase::Assigning);
        let known = |(id, _): &(Arc<str>, _)| self.sessions.contains_key(id);
        let mut by_member: BTreeMap<_, _> = assignments.into_iter().filter(known).collect();
        step.check_bytes(self.bytes() + by_member.values().map(|it| it.len()).sum::<usize>())?;
        for (id, session) in &mut self.sessions {
            session.member.assignment = by_member.remove(id).unwrap_or_default();
        }
        self.phase = Phase::Stable;
        self.store(step);
        Ok(())
    }

    /// Checks that the caller is a member of this generation, and renews its session.
    pub fn renew_session(&mut self, now: Duration, caller: &Caller) -> Result<(), Refusal> {
        self.find(&caller.member, caller.instance.as_deref())?;
        if caller.generation != self.generation {
            return Err(Refusal::IllegalGeneration);
        }
        if let Some(session) = self.sessions.get_mut(&caller.member) {
            session.renewed_at = now;
        }
        Ok(())
    }

    /// Removes members. A static one may be named by its instance id alone.
    pub fn leave(
        &mut self,
        step: &mut Step<'_, J, S>,
        callers: &[Caller],
    ) -> Vec<Result<(), Refusal>> {
        let mut remove = |caller: &Caller| {
            let instance = caller.instance.as_deref();
            let holder = instance.and_then(|instance| self.instances.get(instance));
            let id = holder.filter(|_| caller.member.is_empty());
            let id = id.unwrap_or(&caller.member).clone();
            self.find(&id, instance)?;
            self.remove(step, &id);
            Ok(())
        };
        let results: Vec<_> = callers.iter().map(&mut remove).collect();
        if results.iter().any(Result::is_ok) {
            self.rebalance(step);
        }
        results
    }

    /// Cancels the waiting request of a client that has disconnected. A new member is removed too,
    /// so that it is assigned nothing.
    pub fn cancel_waiting(
        &mut self,
        step: &mut Step<'_, J, S>,
        is_join: impl Fn(&J) -> bool,
        is_sync: impl Fn(&S) -> bool,
    ) {
        let waits = |session: &&mut Session<J, S>| {
            session.join.as_ref().is_some_and(&is_join)
                || session.sync.as_ref().is_some_and(&is_sync)
        };
        let Some(session) = self.sessions.values_mut().find(waits) else {
            return;
        };
        session.refuse_waiting(step, Refusal::Rebalancing);
        session.renewed_at = step.now;
        if session.is_new {
            let id = session.member.id.clone();
            self.remove(step, &id);
            self.rebalance(step);
        }
    }

    /// Removes the members whose time is up, and ends a phase whose time is up.
    pub fn expire(&mut self, step: &mut Step<'_, J, S>) {
        let now = step.now;
        let is_due = self.deadline.take_if(|due| *due <= now).is_some();
        let is_late = |session: &Session<J, S>| match self.phase {
            Phase::Joining => session.join.is_none() && session.member.instance.is_none(),
            _ => session.needs_sync,
        };
        let is_gone = |session: &&Session<J, S>| {
            session.expiry().is_some_and(|expiry| expiry <= now) || (is_due && is_late(session))
        };
        let gone = self.sessions.values().filter(is_gone);
        let gone: Vec<_> = gone.map(|session| session.member.id.clone()).collect();
        gone.iter().for_each(|id| self.remove(step, id));
        if is_due && self.phase == Phase::Joining {
            self.open_generation(step);
        } else if !gone.is_empty() {
            self.rebalance(step);
        }
    }

    fn await_generation(&mut self, step: &mut Step<'_, J, S>, id: &str, waiter: J) {
        self.sessions
            .get_mut(id)
            .expect("the member was just inserted")
            .join = Some(waiter);
        self.rebalance(step);
    }

    /// Starts a rebalance unless one is under way, and ends its first phase if all have joined.
    fn rebalance(&mut self, step: &mut Step<'_, J, S>) {
        if self.phase == Phase::Empty {
            self.initial_delay_end = Some(step.now + INITIAL_DELAY_MAX);
            self.deadline = Some(step.now + INITIAL_DELAY);
        } else if self.phase != Phase::Joining {
            self.deadline = Some(step.now + self.rebalance_timeout());
            for session in self
                .sessions
                .values_mut()
                .filter(|session| session.sync.is_some())
            {
                session.refuse_waiting(step, Refusal::Rebalancing);
            }
        }
        self.phase = Phase::Joining;
        let all_joined = self.sessions.values().all(|session| session.join.is_some());
        if self.sessions.is_empty() || (all_joined && self.initial_delay_end.is_none()) {
            self.open_generation(step);
        }
    }

    fn open_generation(&mut self, step: &mut Step<'_, J, S>) {
        assert_eq!(self.phase, Phase::Joining);
        self.initial_delay_end = None;
        self.deadline = Some(step.now + self.rebalance_timeout());
        let joined = self
            .sessions
            .values()
            .filter(|session| session.join.is_some());
        match joined.min_by_key(|session| (session.member.id != self.leader, session.arrival)) {
            Some(session) => {
                (self.phase, self.leader) = (Phase::Assigning, session.member.id.clone())
            }
            None if self.sessions.is_empty() => (self.phase, self.leader) = Default::default(),
            // Only absent static members are left. Their sessions will run out.
            None => return,
        }
        self.generation = self.generation.checked_add(1).unwrap_or(1);
        self.protocol = self.vote();
        let mut waiters = Vec::new();
        for (id, session) in &mut self.sessions {
            session.member.assignment = Arc::default();
            (session.is_new, session.needs_sync) = (false, true);
            if let Some(waiter) = session.join.take() {
                session.renewed_at = step.now;
                waiters.push((id.clone(), waiter));
            }
        }
        self.store(step);
        for (id, waiter) in waiters {
            step.joined(waiter, Ok(self.joined(&id)));
        }
    }

    /// Each member votes for its favourite of the protocols that all offer. The leader breaks ties.
    fn vote(&self) -> Arc<str> {
        let Some(leader) = self.sessions.get(&self.leader) else {
            return Arc::default();
        };
        let names = leader.member.protocols.iter().map(|it| &it.name);
        let shared = |name: &&Arc<str>| self.members().all(|it| it.metadata(name).is_some());
        let mut votes: Vec<_> = names.filter(shared).map(|name| (name, 0)).collect();
        for member in self.members() {
            let place = |it: &Protocol| votes.iter().position(|(name, _)| **name == it.name);
            if let Some(favourite) = member.protocols.iter().find_map(place) {
                votes[favourite].1 += 1;
            }
        }
        let winner = votes.into_iter().rev().max_by_key(|(_, votes)| *votes);
        winner.map(|(name, _)| name.clone()).unwrap_or_default()
    }

    fn joined(&self, id: &Arc<str>) -> Joined {
        Joined {
            member: id.clone(),
            generation: self.generation,
            protocol_type: self.protocol_type.clone(),
            protocol: self.protocol.clone(),
            leader: self.leader.clone(),
            skip_assignment: false,
            members: match *id == self.leader {
                true => self.members().cloned().collect(),
                false => Vec::new(),
            },
        }
    }

    fn store(&mut self, step: &mut Step<'_, J, S>) {
        self.stored_bytes = self.bytes();
        let action = Action::Store(self.name.clone(), Arc::new(self.record()));
        step.actions.push_back(action);
    }

    fn find(&self, id: &str, instance: Option<&str>) -> Result<&Session<J, S>, Refusal> {
        match instance.map(|instance| self.instances.get(instance)) {
            Some(None) => Err(Refusal::UnknownMember),
            Some(Some(holder)) if **holder != *id => Err(Refusal::FencedInstance),
            _ => self.sessions.get(id).ok_or(Refusal::UnknownMember),
        }
    }

    fn new_session(&mut self, now: Duration, member: Member) -> Session<J, S> {
        self.arrivals += 1;
        Session {
            member,
            arrival: self.arrivals,
            is_new: true,
            needs_sync: false,
            renewed_at: now,
            join: None,
            sync: None,
        }
    }

    fn insert(&mut self, session: Session<J, S>) {
        let Member { id, instance, .. } = &session.member;
        if let Some(instance) = instance {
            self.instances.insert(instance.clone(), id.clone());
        }
        self.sessions.insert(id.clone(), session);
    }

    fn remove(&mut self, step: &mut Step<'_, J, S>, id: &str) {
        if let Some(mut session) = self.sessions.remove(id) {
            session.refuse_waiting(step, Refusal::UnknownMember);
            if let Some(instance) = &session.member.instance {
                self.instances.remove(instance);
            }
        }
    }

    fn bytes(&self) -> usize {
        self.members().map(Member::bytes).sum()
    }

    /// The longest that any member asked for.
    fn rebalance_timeout(&self) -> Duration {
        let longest_ms = self.members().map(|it| it.rebalance_timeout_ms).max();
        Duration::from_millis(longest_ms.unwrap_or_default().max(1).into())
    }
}
