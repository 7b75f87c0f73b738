//! One group's membership and its rebalances.
//!
//! - Joins wait only while the phase is `Joining`, and syncs only while it is `Assigning`.
//! - A member that waits cannot send heartbeats, so its session does not run out meanwhile.
//! - The members always have a protocol in common.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::Arc;
use std::time::Duration;

use super::limits::MEMBERS_MAX;
use super::messages::{Action, Caller, Join, Joined, Refusal, Sync, Synced};
use super::phase::Phase;
use super::records::{Member, Protocol, Record};
use super::session::{Session, Step};

/// After a member joins an empty group, the rebalance waits this long for each further member.
const INITIAL_DELAY: Duration = Duration::from_millis(100);
/// The limit on the whole of that wait.
const INITIAL_DELAY_MAX: Duration = Duration::from_secs(1);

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
    /// The sum of its members'.
    bytes: usize,
    /// How many members offer each protocol.
    offers: BTreeMap<Arc<str>, usize>,
    /// The members as the leader was last told of them, shared by all replies that say so.
    roster: Option<Arc<[Member]>>,
    /// No session runs out before this.
    expiry_min: Option<Duration>,
    /// No member's session timeout is shorter.
    timeout_min: Duration,
}

impl<J, S> Group<J, S> {
    /// Resumes from `record`, with a full session timeout for every member.
    pub fn load(now: Duration, name: Arc<str>, record: &Record) -> Self {
        let mut group = Self {
            name,
            phase: record.phase(),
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
            bytes: 0,
            offers: BTreeMap::new(),
            roster: None,
            expiry_min: None,
            timeout_min: Duration::MAX,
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
        self.stored_bytes.max(self.bytes)
    }

    /// When to call [`Self::expire`]. It may be early. Call it after every step, since any may have
    /// started a session's timeout `now`.
    pub fn next_deadline(&mut self, now: Duration) -> Option<Duration> {
        self.expiry_min = self
            .expiry_min
            .into_iter()
            .chain(now.checked_add(self.timeout_min))
            .min();
        self.expiry_min.into_iter().chain(self.deadline).min()
    }

    /// Whether its first generation has yet to be stored.
    pub fn is_new(&self) -> bool {
        self.generation == 0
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
        let Some(mut session) = old_id.and_then(|old_id| self.take(&old_id)) else {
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
                    (joined.leader, joined.members) = (old.id, Arc::default());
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
        let old = old_id.map(|id| &self.sessions[id].member);
        let others = self.sessions.len() - usize::from(old.is_some());
        let shared = |name: &str| {
            let own = old.is_some_and(|old| old.metadata(name).is_some());
            self.offering(name) - usize::from(own) == others
        };
        let same_type = others == 0 || self.protocol_type == join.protocol_type;
        if !same_type || !join.member.protocols.iter().any(|it| shared(&it.name)) {
            return Err(Refusal::InconsistentProtocol);
        }
        if others >= MEMBERS_MAX {
            return Err(Refusal::GroupFull);
        }
        let replaced = old.map_or(0, |old| old.bytes() - old.assignment.len());
        step.check_bytes(self.bytes - replaced + join.member.bytes())?;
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
        let (id, was_stable) = (&sync.caller.member, self.phase == Phase::Stable);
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
            // Once it is stable, nobody else is waiting.
            let own = if was_stable {
                Bound::Included(&**id)
            } else {
                Bound::Unbounded
            };
            for (_, session) in self.sessions.range_mut::<str, _>((own, own)) {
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
        step.check_bytes(self.bytes + by_member.values().map(|it| it.len()).sum::<usize>())?;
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
        self.expiry_min = self.sessions.values().filter_map(Session::expiry).min();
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
        let all_joined = || self.sessions.values().all(|session| session.join.is_some());
        if self.sessions.is_empty() || (self.initial_delay_end.is_none() && all_joined()) {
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
        let shared = |name: &&Arc<str>| self.offering(name) == self.sessions.len();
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

    fn joined(&mut self, id: &Arc<str>) -> Joined {
        let roster = || self.sessions.values().map(|it| it.member.clone()).collect();
        let members = match *id == self.leader {
            true => self.roster.get_or_insert_with(roster).clone(),
            false => Arc::default(),
        };
        Joined {
            member: id.clone(),
            generation: self.generation,
            protocol_type: self.protocol_type.clone(),
            protocol: self.protocol.clone(),
            leader: self.leader.clone(),
            skip_assignment: false,
            members,
        }
    }

    fn store(&mut self, step: &mut Step<'_, J, S>) {
        // The assignments may have changed.
        self.roster = None;
        self.bytes = self.members().map(Member::bytes).sum();
        self.stored_bytes = self.bytes;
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
        for name in session.member.protocol_names() {
            *self.offers.entry(name.clone()).or_default() += 1;
        }
        let timeout = Duration::from_millis(session.member.session_timeout_ms.into());
        self.timeout_min = self.timeout_min.min(timeout);
        self.bytes += session.member.bytes();
        self.roster = None;
        self.sessions.insert(id.clone(), session);
    }

    fn take(&mut self, id: &str) -> Option<Session<J, S>> {
        let session = self.sessions.remove(id)?;
        for name in session.member.protocol_names() {
            match self.offers.get_mut(name) {
                Some(count) if *count > 1 => *count -= 1,
                _ => drop(self.offers.remove(name)),
            }
        }
        self.bytes -= session.member.bytes();
        self.roster = None;
        Some(session)
    }

    fn remove(&mut self, step: &mut Step<'_, J, S>, id: &str) {
        if let Some(mut session) = self.take(id) {
            session.refuse_waiting(step, Refusal::UnknownMember);
            if let Some(instance) = &session.member.instance {
                self.instances.remove(instance);
            }
        }
    }

    fn offering(&self, protocol: &str) -> usize {
        self.offers.get(protocol).copied().unwrap_or(0)
    }

    /// The longest that any member asked for.
    fn rebalance_timeout(&self) -> Duration {
        let longest_ms = self.members().map(|it| it.rebalance_timeout_ms).max();
        Duration::from_millis(longest_ms.unwrap_or_default().max(1).into())
    }
}
