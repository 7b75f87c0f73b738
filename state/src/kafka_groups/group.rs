//! One group's membership and its rebalances.
//!
//! - Joins wait only while the phase is `Joining`, and syncs only while it is `Assigning`.
//! - A member that waits cannot send heartbeats, so its session does not run out meanwhile.
//! - The members always have a protocol in common.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::{
    Action, Caller, GATHER, GATHER_MAX, GROUP_BYTES_MAX, Join, Joined, MEMBERS_MAX, Member, Phase,
    Record, Refusal, Sync, Synced,
};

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

/// A member and what it is doing.
struct Seat<J, S> {
    member: Member,
    /// Orders the members by when they came.
    arrival: u64,
    /// Not yet in any generation.
    is_new: bool,
    owes_sync: bool,
    heard: Duration,
    join: Option<J>,
    sync: Option<S>,
}

impl<J, S> Seat<J, S> {
    fn expiry(&self) -> Option<Duration> {
        let timeout = Duration::from_millis(self.member.session_timeout_ms.into());
        (self.join.is_none() && self.sync.is_none()).then(|| self.heard + timeout)
    }

    fn turn_away(&mut self, step: &mut Step<'_, J, S>, refusal: Refusal) {
        if let Some(waiter) = self.join.take() {
            step.joined(waiter, Err(refusal.clone()));
        }
        if let Some(waiter) = self.sync.take() {
            self.heard = step.now;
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
    seats: BTreeMap<Arc<str>, Seat<J, S>>,
    /// The member id that holds each instance id.
    instances: BTreeMap<Arc<str>, Arc<str>>,
    arrivals: u64,
    /// When the members that have yet to join, or after that to sync, are given up on.
    deadline: Option<Duration>,
    /// Whether `deadline` is a short wait for more members, and how far it may be put off.
    gathering_until: Option<Duration>,
    stored_bytes: usize,
}

impl<J, S> Group<J, S> {
    /// Takes up where `record` left off, with a whole session timeout for every member.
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
            seats: BTreeMap::new(),
            instances: BTreeMap::new(),
            arrivals: 0,
            deadline: None,
            gathering_until: None,
            stored_bytes: record.members.iter().map(Member::bytes).sum(),
        };
        for member in &record.members {
            let seat = group.new_seat(now, member.clone());
            group.seat(Seat {
                is_new: false,
                owes_sync: !record.assigned,
                ..seat
            });
        }
        if group.phase == Phase::Assigning {
            group.deadline = Some(now + group.rebalance_timeout());
        }
        group
    }

    pub fn members(&self) -> impl Iterator<Item = &Member> {
        self.seats.values().map(|seat| &seat.member)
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

    /// Covers its stored record too, which may be larger than what is left of it.
    pub fn bytes_held(&self) -> usize {
        self.stored_bytes.max(self.bytes())
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        let expiries = self.seats.values().filter_map(Seat::expiry);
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
        let Some(mut seat) = old_id.and_then(|old_id| self.seats.remove(&old_id)) else {
            let seat = self.new_seat(step.now, join.member);
            self.seat(seat);
            if let Some(limit) = self.gathering_until {
                self.deadline = Some(limit.min(step.now + GATHER));
            }
            return self.await_generation(step, &id, waiter);
        };

        let member = Member {
            instance: seat.member.instance.clone(),
            assignment: seat.member.assignment.clone(),
            ..join.member
        };
        let old = std::mem::replace(&mut seat.member, member);
        let same_protocols = same_type && old.protocols == seat.member.protocols;
        let same_topics = same_type && old.topics() == seat.member.topics();
        seat.heard = step.now;
        match is_fresh {
            true => seat.turn_away(step, Refusal::FencedInstance),
            false => seat.turn_away(step, Refusal::Rebalancing),
        }
        self.seat(seat);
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
                    // It would assign in vain if it knew that it leads.
                    (joined.leader, joined.members) = (old.id, Vec::new());
                }
                step.joined(waiter, Ok(joined));
            }
            // A repeat. A stable group's leader, though, joins to ask for a rebalance.
            Phase::Stable | Phase::Assigning
                if !is_fresh && same_protocols && !(leads && self.phase == Phase::Stable) =>
            {
                step.joined(waiter, Ok(self.joined(&id)));
            }
            _ => self.await_generation(step, &id, waiter),
        }
    }

    /// Returns the id of the member whose seat the joiner takes, which may be its own.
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
        let kept = old_id.map_or(0, |id| self.seats[id].member.assignment.len());
        step.check_bytes(others().map(Member::bytes).sum::<usize>() + join.member.bytes() + kept)?;
        Ok(old_id.cloned())
    }

    pub fn sync(&mut self, step: &mut Step<'_, J, S>, sync: Sync, waiter: S) {
        let differs = |asked: &Option<Arc<str>>, own| asked.as_ref().is_some_and(|it| it != own);
        let checked = self.hear(step.now, &sync.caller).and_then(|()| {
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
        let seat = self.seats.get_mut(id).expect("the caller was found");
        seat.turn_away(step, Refusal::Rebalancing);
        (seat.owes_sync, seat.sync) = (false, Some(waiter));
        if self.phase == Phase::Stable {
            for seat in self.seats.values_mut() {
                let Some(waiter) = seat.sync.take() else {
                    continue;
                };
                seat.heard = step.now;
                let synced = Synced {
                    protocol_type: self.protocol_type.clone(),
                    protocol: self.protocol.clone(),
                    assignment: seat.member.assignment.clone(),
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
        let known = |(id, _): &(Arc<str>, _)| self.seats.contains_key(id);
        let mut by_member: BTreeMap<_, _> = assignments.into_iter().filter(known).collect();
        step.check_bytes(self.bytes() + by_member.values().map(|it| it.len()).sum::<usize>())?;
        for (id, seat) in &mut self.seats {
            seat.member.assignment = by_member.remove(id).unwrap_or_default();
        }
        self.phase = Phase::Stable;
        self.store(step);
        Ok(())
    }

    /// Checks that the caller is a member of this generation, and renews its session.
    pub fn hear(&mut self, now: Duration, caller: &Caller) -> Result<(), Refusal> {
        self.find(&caller.member, caller.instance.as_deref())?;
        if caller.generation != self.generation {
            return Err(Refusal::IllegalGeneration);
        }
        if let Some(seat) = self.seats.get_mut(&caller.member) {
            seat.heard = now;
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

    /// Takes back the waiting request whose client has gone. A new member goes with it, so that
    /// it is not given work.
    pub fn abandon(
        &mut self,
        step: &mut Step<'_, J, S>,
        is_join: impl Fn(&J) -> bool,
        is_sync: impl Fn(&S) -> bool,
    ) {
        let waits = |seat: &&mut Seat<J, S>| {
            seat.join.as_ref().is_some_and(&is_join) || seat.sync.as_ref().is_some_and(&is_sync)
        };
        let Some(seat) = self.seats.values_mut().find(waits) else {
            return;
        };
        seat.turn_away(step, Refusal::Rebalancing);
        seat.heard = step.now;
        if seat.is_new {
            let id = seat.member.id.clone();
            self.remove(step, &id);
            self.rebalance(step);
        }
    }

    /// Removes the members whose time is up, and ends a phase whose time is up.
    pub fn expire(&mut self, step: &mut Step<'_, J, S>) {
        let now = step.now;
        let is_due = self.deadline.take_if(|due| *due <= now).is_some();
        let is_late = |seat: &Seat<J, S>| match self.phase {
            Phase::Joining => seat.join.is_none() && seat.member.instance.is_none(),
            _ => seat.owes_sync,
        };
        let is_gone = |seat: &&Seat<J, S>| {
            seat.expiry().is_some_and(|expiry| expiry <= now) || (is_due && is_late(seat))
        };
        let gone = self.seats.values().filter(is_gone);
        let gone: Vec<_> = gone.map(|seat| seat.member.id.clone()).collect();
        gone.iter().for_each(|id| self.remove(step, id));
        if is_due && self.phase == Phase::Joining {
            self.open_generation(step);
        } else if !gone.is_empty() {
            self.rebalance(step);
        }
    }

    fn await_generation(&mut self, step: &mut Step<'_, J, S>, id: &str, waiter: J) {
        self.seats.get_mut(id).expect("it was just seated").join = Some(waiter);
        self.rebalance(step);
    }

    /// Starts a rebalance unless one is under way, and ends its first phase if all have joined.
    fn rebalance(&mut self, step: &mut Step<'_, J, S>) {
        if self.phase == Phase::Empty {
            self.gathering_until = Some(step.now + GATHER_MAX);
            self.deadline = Some(step.now + GATHER);
        } else if self.phase != Phase::Joining {
            self.deadline = Some(step.now + self.rebalance_timeout());
            for seat in self.seats.values_mut().filter(|seat| seat.sync.is_some()) {
                seat.turn_away(step, Refusal::Rebalancing);
            }
        }
        self.phase = Phase::Joining;
        let all_joined = self.seats.values().all(|seat| seat.join.is_some());
        if self.seats.is_empty() || (all_joined && self.gathering_until.is_none()) {
            self.open_generation(step);
        }
    }

    fn open_generation(&mut self, step: &mut Step<'_, J, S>) {
        self.gathering_until = None;
        self.deadline = Some(step.now + self.rebalance_timeout());
        let joined = self.seats.values().filter(|seat| seat.join.is_some());
        match joined.min_by_key(|seat| (seat.member.id != self.leader, seat.arrival)) {
            Some(seat) => (self.phase, self.leader) = (Phase::Assigning, seat.member.id.clone()),
            None if self.seats.is_empty() => (self.phase, self.leader) = Default::default(),
            // Only absent static members are left. Their sessions will run out.
            None => return,
        }
        self.generation = self.generation.checked_add(1).unwrap_or(1);
        self.protocol = self.vote();
        let mut waiters = Vec::new();
        for (id, seat) in &mut self.seats {
            seat.member.assignment = Arc::default();
            (seat.is_new, seat.owes_sync) = (false, true);
            if let Some(waiter) = seat.join.take() {
                seat.heard = step.now;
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
        let Some(leader) = self.seats.get(&self.leader) else {
            return Arc::default();
        };
        let names = leader.member.protocols.iter().map(|it| &it.name);
        let shared = |name: &&Arc<str>| self.members().all(|it| it.metadata(name).is_some());
        let mut votes: Vec<_> = names.filter(shared).map(|name| (name, 0)).collect();
        for member in self.members() {
            let place = |it: &super::Protocol| votes.iter().position(|(name, _)| **name == it.name);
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

    fn find(&self, id: &str, instance: Option<&str>) -> Result<&Seat<J, S>, Refusal> {
        match instance.map(|instance| self.instances.get(instance)) {
            Some(None) => Err(Refusal::UnknownMember),
            Some(Some(holder)) if **holder != *id => Err(Refusal::FencedInstance),
            _ => self.seats.get(id).ok_or(Refusal::UnknownMember),
        }
    }

    fn new_seat(&mut self, now: Duration, member: Member) -> Seat<J, S> {
        self.arrivals += 1;
        Seat {
            member,
            arrival: self.arrivals,
            is_new: true,
            owes_sync: false,
            heard: now,
            join: None,
            sync: None,
        }
    }

    fn seat(&mut self, seat: Seat<J, S>) {
        let Member { id, instance, .. } = &seat.member;
        if let Some(instance) = instance {
            self.instances.insert(instance.clone(), id.clone());
        }
        self.seats.insert(id.clone(), seat);
    }

    fn remove(&mut self, step: &mut Step<'_, J, S>, id: &str) {
        if let Some(mut seat) = self.seats.remove(id) {
            seat.turn_away(step, Refusal::UnknownMember);
            if let Some(instance) = &seat.member.instance {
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
