//! Carries out what raft-rs asks for: writes, messages, and applying entries.
//!
//! A leader sends entries while it writes them. Every other message waits until what it promises
//! is durable, except a heartbeat's reply, which promises nothing.

use std::collections::{BTreeMap, VecDeque};
use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Context as TaskContext, Poll};
use std::time::Duration;

use bytes::Bytes;
use millrace_io::{HardState, Owner, Recovered, WriteId};
use millrace_state::{Error, LaneId, Outcome, ReplicaId};
use raft::eraftpb::{self, ConfChange, ConfChangeType, ConfState, Message, MessageType};
use raft::{RawNode, StateRole};

use super::doubt::{Doubt, Inquiry};
use super::elections::{ELECTION_TICKS_MAX, ELECTION_TICKS_MIN, HEARTBEAT_TICKS, Handover};
use super::followers::Follower;
use super::lease::{Lease, Promise};
use super::storage::Suffix;
use super::{MEMBERSHIP_KIND, Machine, Membership, Observer, Replica, ReplicaError, Role, convert};
use crate::cluster::{Body, Channel, Context, RaftHead, RaftKind, Record, Traffic};

/// One message to a follower has this much, or one entry.
pub(super) const APPEND_BYTES_MAX: u64 = 1 << 20;
/// A follower ignores appends while this much waits for its disk. The leader sends them again.
const UNFLUSHED_BYTES_MAX: u64 = 32 << 20;

/// A write in flight.
pub(super) struct Write {
    id: WriteId,
    /// The last `Ready` that it makes durable.
    ready: u64,
    term: u64,
    pub since: Duration,
    then_send: Vec<Message>,
}

pub(super) struct Driver {
    pub node: RawNode<Suffix>,
    pub writes: VecDeque<Write>,
    pub followers: BTreeMap<u64, Follower>,
    /// The most entry bytes kept in memory for followers.
    pub window_bytes: u64,
    /// The first index that some replica lacks, as the leader last said.
    pub keep_from: u64,
    /// The leader has said that its log no longer reaches back to this one.
    pub is_behind: bool,
    pub is_started: bool,
    /// Ticks until it campaigns, because the link to its leader broke.
    pub hurry: Option<usize>,
    /// No handover begins before this, after one that failed.
    pub handover_from: Duration,
    pub handover: Option<Handover>,
    pub lease: Lease,
    pub promise: Promise,
    pub doubt: Option<Doubt>,
    pub inquiry: Inquiry,
    pub founders: Vec<ReplicaId>,
    pub banned: Vec<ReplicaId>,
    durable: WriteId,
    durable_term: u64,
}

impl Driver {
    pub fn new(
        context: &Context,
        group: LaneId,
        record: &Record,
        mut suffix: Suffix,
        recovered: Recovered,
        memory_bytes: usize,
    ) -> Result<Self, ReplicaError> {
        let HardState { term, vote, commit } = recovered.hard_state;
        suffix.hard_state = eraftpb::HardState {
            term,
            vote,
            commit,
            ..Default::default()
        };
        let id = record.replica.unwrap_or_default();
        let members = stored_membership(&suffix, &record.founders).without(&record.banned, id);
        let ids = |replicas: Vec<ReplicaId>| replicas.into_iter().map(|id| id.0);
        suffix.conf_state = ConfState::from((ids(members.voters), ids(members.learners)));
        for entry in recovered.unapplied {
            suffix.push(convert::to_raft(entry));
        }
        let config = raft::Config {
            id: id.0,
            applied: recovered.applied_index,
            election_tick: ELECTION_TICKS_MIN,
            max_election_tick: ELECTION_TICKS_MAX,
            heartbeat_tick: HEARTBEAT_TICKS,
            max_size_per_msg: APPEND_BYTES_MAX,
            pre_vote: true,
            check_quorum: true,
            // A lane's followers serve nobody, so the next append or heartbeat tells them soon enough.
            skip_bcast_commit: group != LaneId::CATALOG,
            ..Default::default()
        };
        let logger = slog::Logger::root(slog::Discard, slog::o!());
        let mut node = RawNode::new(&config, suffix, &logger)?;
        if term < record.term_min {
            node.raft.become_follower(record.term_min, raft::INVALID_ID);
        }
        let flush_bytes = context.options.flush_bytes_max;
        let mut driver = Self {
            node,
            writes: VecDeque::new(),
            followers: BTreeMap::new(),
            window_bytes: (memory_bytes / 4).clamp(4 * flush_bytes, 16 * flush_bytes) as u64,
            keep_from: 0,
            is_behind: false,
            is_started: false,
            hurry: None,
            handover_from: Duration::ZERO,
            handover: None,
            lease: Lease::default(),
            promise: Promise::inherited(term, context.host.now()),
            doubt: record.doubt,
            inquiry: Inquiry::default(),
            founders: record.founders.clone(),
            banned: record.banned.clone(),
            durable: WriteId(0),
            durable_term: term,
        };
        driver.recall_vote();
        Ok(driver)
    }

    /// As the applied entries have it, banned replicas included.
    pub fn stored_membership(&self) -> Membership {
        stored_membership(self.node.store(), &self.founders)
    }

    pub fn membership(&self) -> Membership {
        let own = ReplicaId(self.node.raft.id);
        self.stored_membership().without(&self.banned, own)
    }

    pub fn is_sole_voter(&self) -> bool {
        let raft = &self.node.raft;
        raft.prs().is_singleton() && raft.promotable()
    }

    /// Brings raft-rs's members in line with the applied ones. It takes one change at a time, and
    /// never a group with no voter, so voters are added first.
    fn apply_membership(&mut self) -> raft::Result<()> {
        let wanted = self.membership();
        if wanted.voters.is_empty() {
            return Ok(());
        }
        let held = self.node.raft.prs().conf().to_conf_state();
        let added = |ids: &[ReplicaId], held: &[u64], change| {
            let new = ids.iter().filter(|id| !held.contains(&id.0));
            new.map(|id| (change, id.0)).collect::<Vec<_>>()
        };
        let mut changes = added(&wanted.voters, &held.voters, ConfChangeType::AddNode);
        changes.extend(added(
            &wanted.learners,
            &held.learners,
            ConfChangeType::AddLearnerNode,
        ));
        let gone = held
            .voters
            .iter()
            .chain(&held.learners)
            .filter(|id| !wanted.contains(ReplicaId(**id)));
        changes.extend(gone.map(|id| (ConfChangeType::RemoveNode, *id)));
        for (change_type, node_id) in changes {
            self.node.apply_conf_change(&ConfChange {
                change_type,
                node_id,
                ..Default::default()
            })?;
        }
        self.followers
            .retain(|id, _| wanted.contains(ReplicaId(*id)));
        Ok(())
    }
}

fn stored_membership(suffix: &Suffix, founders: &[ReplicaId]) -> Membership {
    suffix
        .group
        .borrow()
        .membership
        .clone()
        .unwrap_or_else(|| Membership {
            voters: founders.to_vec(),
            learners: Vec::new(),
        })
}

impl<M: Machine> Replica<M> {
    /// Does the replica's work until it fails, closes or is abandoned.
    pub async fn drive(self: Rc<Self>, observer: impl Observer) {
        let mut served = None;
        self.keep_log(&mut self.driver.borrow_mut(), None);
        let ended = poll_fn(|cx| {
            while !self.is_stopped() {
                self.poll(cx, &observer)?;
                if served
                    .take_if(|term| *term != self.term() || !self.has_served())
                    .is_some()
                {
                    observer.led(false);
                }
                if self.begins_to_serve() {
                    served = Some(self.term());
                    observer.led(true);
                }
                observer.progressed();
                if self.proposals.borrow().is_empty() {
                    self.work.watch(cx);
                    return Poll::Pending;
                }
            }
            Poll::Ready(Ok::<(), ReplicaError>(()))
        });
        if let Err(error) = ended.await {
            let reason = format!("{}: {error}", self.group.describe());
            tracing::error!(reason, "a replica has stopped taking writes");
            self.stop(|outcome| Error::StorageFailed {
                reason: reason.clone(),
                outcome,
            });
        }
        if served.is_some() && !self.has_served() {
            observer.led(false);
        }
        observer.progressed();
    }

    fn begins_to_serve(&self) -> bool {
        let begins = self.role.get() == Role::Elected && self.applied() == self.proposed.get();
        if begins {
            self.role.set(Role::Serving);
            self.terms_led.add(1);
            self.changed.raise();
            tracing::info!(group = %self.group.describe(), term = self.term(), "leading");
        }
        begins
    }

    /// Takes a message from another replica.
    pub fn step(&self, head: RaftHead, data: Bytes) {
        self.with_driver(|driver| {
            if head.to != self.id || driver.banned.contains(&head.from) {
                return;
            }
            let raft = &driver.node.raft;
            let (last_index, committed) = (raft.raft_log.last_index(), raft.raft_log.committed);
            // A message of an earlier term may name entries that have since been voided.
            let bound = if head.term < raft.term {
                u64::MAX
            } else {
                last_index
            };
            // A leader sends only a commit index that this replica has acknowledged.
            if head.kind == RaftKind::Heartbeat && head.commit > bound {
                self.note_lost_entries();
            }
            let is_election = matches!(
                head.kind,
                RaftKind::PreVote
                    | RaftKind::PreVoteReply
                    | RaftKind::Vote
                    | RaftKind::VoteReply
                    | RaftKind::TimeoutNow
            );
            if is_election && self.has_lost_entries() {
                return;
            }
            let bytes = data.len();
            let Some(mut message) = convert::from_peer(&head, data, bound) else {
                self.context.bad_messages.add(1);
                return;
            };
            if driver.node.store().bytes_after(raft.raft_log.persisted) > UNFLUSHED_BYTES_MAX
                || (!message.entries.is_empty() && !self.takes_entries(&head, bytes))
            {
                message.entries.clear();
            }
            let (is_current, now) = (head.term >= raft.term, || self.context.host.now());
            let would_elect = matches!(
                head.kind,
                RaftKind::PreVote | RaftKind::Vote | RaftKind::TimeoutNow
            );
            if (driver.is_in_doubt() && !driver.admits_in_doubt(&head, now()))
                || (would_elect && !driver.promise.admits(&head, now()))
            {
                return;
            }
            // It refuses only replies from replicas that are no longer members.
            drop(driver.node.step(message));
            match head.kind {
                _ if !is_current => {}
                RaftKind::Behind => driver.is_behind = committed + 1 < head.index,
                RaftKind::Append if head.index >= committed => driver.is_behind = false,
                RaftKind::Heartbeat => {
                    driver.keep_from = head.keep_from;
                    driver.promise.renew(&head, now());
                }
                RaftKind::AppendReply | RaftKind::HeartbeatReply => {
                    self.hear_follower(driver, &head)
                }
                _ => {}
            }
        });
    }

    fn note_lost_entries(&self) {
        if !self.has_lost_entries.replace(true) {
            let group = self.group.describe();
            tracing::error!(%group, "this replica has lost entries; it will be rebuilt");
            self.changed.raise();
        }
    }

    /// Lets `act` work on Raft's state, with the queued proposals in it, then has the driver run.
    pub(super) fn with_driver(&self, act: impl FnOnce(&mut Driver)) {
        if self.is_stopped() {
            return;
        }
        let driver = &mut *self.driver.borrow_mut();
        self.step_proposals(driver);
        act(driver);
        self.observe_role(driver);
        self.work.raise();
    }

    fn step_proposals(&self, driver: &mut Driver) {
        let proposals = self.proposals.take();
        if !proposals.is_empty() {
            self.proposal_bytes.set(0);
            let stepped = driver.node.step(Message {
                msg_type: MessageType::MsgPropose,
                from: self.id.0,
                entries: proposals.into(),
                ..Default::default()
            });
            stepped.expect("the role is checked before each proposal, and changes only after this");
            assert_eq!(driver.node.raft.raft_log.last_index(), self.proposed.get());
        }
    }

    /// Follows a change of Raft's role at once, so that no request is served on an old one.
    fn observe_role(&self, driver: &mut Driver) {
        let raft = &driver.node.raft;
        let (leads, term) = (raft.state == StateRole::Leader, raft.term);
        self.proposed.set(raft.raft_log.last_index());
        if self.is_leader() && (!leads || term != self.term()) {
            self.role.set(Role::Following);
            self.room.stop_leading();
            self.changed.raise();
            let (lane, outcome) = (self.group, Outcome::Unknown);
            self.fail_held(Duration::MAX, &Error::NotLeader { lane, outcome });
            tracing::info!(group = %self.group.describe(), term, "no longer leading");
        }
        self.term.set(term);
        if leads && !self.is_leader() {
            self.role.set(Role::Elected);
            driver.followers.clear();
            driver.is_behind = false;
            driver.lease = Lease::new(self.context.host.now());
            self.renew_lease(driver);
            // Only heartbeats bring a lease.
            driver.node.ping();
        }
    }

    fn poll(&self, cx: &mut TaskContext<'_>, observer: &impl Observer) -> Result<(), ReplicaError> {
        let driver = &mut *self.driver.borrow_mut();
        self.step_proposals(driver);
        if self.paused_for.get().is_some() {
            return Ok(());
        }
        let polled = self.handle_all(driver, cx, observer);
        let (persisted, applied) = (self.persisted.get(), self.applied());
        self.release(0, |held| held.index <= persisted, &Ok(()));
        self.release(1, |held| held.index <= applied, &Ok(()));
        self.release(
            2,
            |held| held.index <= applied && driver.copies(held.index) >= held.copies,
            &Ok(()),
        );
        polled?;
        self.check_followers(driver);
        Ok(())
    }

    fn handle_all(
        &self,
        driver: &mut Driver,
        cx: &mut TaskContext<'_>,
        observer: &impl Observer,
    ) -> Result<(), ReplicaError> {
        loop {
            self.continue_handover(driver);
            if driver.node.has_ready() {
                self.handle_ready(driver, observer)?;
            } else if let Poll::Ready(durable) = self.log.poll_durable(driver.durable, cx) {
                let durable = durable?;
                driver.durable = durable;
                while let Some(write) = driver.writes.pop_front_if(|write| write.id <= durable) {
                    driver.node.on_persist_ready(write.ready);
                    driver.durable_term = write.term;
                    write
                        .then_send
                        .iter()
                        .for_each(|message| self.send(driver, message));
                }
                self.persisted.set(driver.node.raft.raft_log.persisted);
                (self.flushes.borrow_mut()).note(self.persisted.get(), self.log.durable_span());
            } else {
                return Ok(());
            }
        }
    }

    fn handle_ready(
        &self,
        driver: &mut Driver,
        observer: &impl Observer,
    ) -> Result<(), ReplicaError> {
        let mut ready = driver.node.ready();
        let raft = &driver.node.raft;
        let hard_state = HardState {
            term: raft.term,
            vote: raft.vote,
            commit: raft.raft_log.committed,
        };
        // Until its term is durable, a sole voter could use that term again after a crash.
        let mut then_send = Vec::new();
        let is_leaders = !ready.messages().is_empty();
        for message in ready
            .take_messages()
            .into_iter()
            .chain(ready.take_persisted_messages())
        {
            let may_leave = is_leaders || message.msg_type == MessageType::MsgHeartbeatResponse;
            match may_leave && driver.durable_term == hard_state.term {
                true => self.send(driver, &message),
                false => then_send.push(message),
            }
        }
        let number = ready.number();
        if ready.must_sync() {
            let entries = ready.take_entries();
            driver.writes.push_back(Write {
                id: self
                    .log
                    .append(entries.iter().map(convert::to_log), hard_state),
                ready: number,
                term: hard_state.term,
                since: self.ticked.get(),
                then_send: Vec::new(),
            });
            let suffix = driver.node.mut_store();
            entries.into_iter().for_each(|entry| suffix.push(entry));
        } else {
            self.log.set_commit(hard_state.commit);
        }
        let committed = ready.take_committed_entries();
        driver.node.advance_append_async(ready);
        match driver.writes.back_mut() {
            Some(write) => {
                write.ready = number;
                // A stuck disk must not gather replies for ever. Raft asks again for what it needs.
                then_send.truncate(4096_usize.saturating_sub(write.then_send.len()));
                write.then_send.append(&mut then_send);
            }
            None => driver.node.on_persist_ready(number),
        }
        then_send
            .iter()
            .for_each(|message| self.send(driver, message));

        for entry in committed.iter().map(convert::to_log) {
            let place = self
                .state
                .replay(&entry)
                .map_err(|error| ReplicaError::Entry {
                    index: entry.index,
                    reason: error.to_string(),
                })?;
            self.log.applied(&entry, place);
            self.applied.set(entry.index);
            driver.node.mut_store().applied = entry.index;
            if let Some(place) = &place {
                observer.placed(place);
            } else if entry.kind == MEMBERSHIP_KIND {
                driver.apply_membership()?;
                self.renew_lease(driver);
                self.changed.raise();
            }
        }
        driver.node.advance_apply_to(self.applied());
        // It never proposes its own removal, but may inherit one. raft-rs would leave it leading.
        if self.is_leader() && !driver.node.raft.promotable() {
            self.proposals.take();
            self.proposal_bytes.set(0);
            let raft = &mut driver.node.raft;
            raft.become_follower(raft.term, raft::INVALID_ID);
            self.observe_role(driver);
        }
        Ok(())
    }

    pub(super) fn send(&self, driver: &Driver, message: &Message) {
        if let Some((head, data)) = convert::to_peer(message) {
            self.send_head(driver, head, data);
        }
    }

    pub(super) fn send_head(&self, driver: &Driver, mut head: RaftHead, data: Vec<Bytes>) {
        (head.keep_from, head.is_full) = (driver.keep_from, self.is_full());
        if head.kind == RaftKind::Heartbeat {
            head.index = driver.node.raft.raft_log.last_index();
        }
        driver.stamp(&mut head);
        let channel = Channel {
            group: self.group,
            traffic: Traffic::Raft,
        };
        self.context
            .send(head.to.node(), channel, &Body::Raft(head), data);
    }
}
