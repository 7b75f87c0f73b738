//! Carries out what raft-rs asks for: writes, messages, and applying entries.
//!
//! A leader sends entries while it writes them. Every other message waits until what it promises
//! is durable, except a heartbeat's reply, which promises nothing.
//!
//! Each poll sends and writes all that is ready, and applies only as much as its slice allows.

use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Context as TaskContext, Poll};
use std::time::Duration;

use bytes::Bytes;
use millrace_io::{HardState, Owner, StreamPosition};
use millrace_runtime::{Task, is_slice_spent};
use millrace_state::{Error, Outcome};
use raft::StateRole;
use raft::eraftpb::{Message, MessageType};

use super::consensus::{Consensus, Write};
use super::error::ReplicaError;
use super::handle::{Replica, Role};
use super::lease::{self, Lease};
use super::machine::{MEMBERSHIP_KIND, Machine};
use super::{convert, members};
use crate::key_index;
use crate::node::{Body, Channel, RaftHead, RaftKind, Traffic};
use crate::responder::Settled;

/// Batches are quick to apply, so this many share one look at the clock.
const BATCHES_PER_STEP: usize = 16;
const PROPOSALS_EXPECTED_MAX: usize = 128;
/// The most messages that wait for one write.
const DEFERRED_MESSAGES_MAX: usize = 4096;

/// A replica's callbacks to its lane or catalog. No borrow of the replica is held in `led` or
/// `progressed`.
pub trait Observer {
    /// A record batch was applied.
    fn batch_applied(&self, _place: &StreamPosition) {}
    /// It has begun to serve a term, or has stopped.
    fn leadership_changed(&self, is_leading: bool);
    /// Entries were applied, or there may be space for more.
    fn progressed(&self);
}

impl<M: Machine> Replica<M> {
    /// Does the replica's work until it fails, closes or is abandoned.
    pub async fn drive(self: Rc<Self>, observer: impl Observer) {
        let (mut served, mut indexing) = (None, None);
        self.keep_log(&mut self.consensus.borrow_mut(), None);
        let ended = poll_fn(|cx| {
            while !self.is_stopped() {
                self.poll(cx, &mut indexing, &observer)?;
                if served
                    .take_if(|term| *term != self.term() || !self.has_served())
                    .is_some()
                {
                    observer.leadership_changed(false);
                }
                if self.begins_to_serve() {
                    served = Some(self.term());
                    observer.leadership_changed(true);
                }
                observer.progressed();
                if self.proposals.borrow().is_empty() {
                    self.work.watch(cx);
                    return Poll::Pending;
                } else if is_slice_spent() {
                    cx.waker().wake_by_ref();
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
            observer.leadership_changed(false);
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
    pub(crate) fn step(&self, head: RaftHead, data: Bytes) {
        self.with_consensus(|consensus| {
            if head.to != self.id || consensus.members.is_banned(head.from) {
                return;
            }
            let raft = &consensus.node.raft;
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
            // A follower ignores entries while too many wait for its disk or to be applied. The leader,
            // whose own window is smaller, sends them again.
            let done = match consensus.committed.is_empty() {
                true => raft.raft_log.persisted,
                false => self.applied(),
            };
            if consensus.node.store().bytes_after(done) > consensus.followers.window_bytes / 2 * 3
                || (!message.entries.is_empty()
                    && !self.space.takes_entries(&self.log, &head, bytes))
            {
                message.entries.clear();
            }
            let (is_current, now) = (head.term >= raft.term, || self.context.host.now());
            let would_elect = matches!(
                head.kind,
                RaftKind::PreVote | RaftKind::Vote | RaftKind::TimeoutNow
            );
            if (consensus.guard.is_active(&consensus.node)
                && !consensus.guard.admits(&consensus.node, &head, now()))
                || (would_elect && !consensus.promise.admits(&head, now()))
            {
                return;
            }
            // It refuses only replies from replicas that are no longer members.
            drop(consensus.node.step(message));
            match head.kind {
                _ if !is_current => {}
                RaftKind::Behind => consensus.is_behind = committed + 1 < head.index,
                RaftKind::Append if head.index >= committed => consensus.is_behind = false,
                RaftKind::Heartbeat => {
                    consensus.followers.keep_from = head.keep_from;
                    consensus.promise.renew(&head, now());
                }
                RaftKind::AppendReply | RaftKind::HeartbeatReply => {
                    self.hear_follower(consensus, &head)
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
    pub(super) fn with_consensus(&self, act: impl FnOnce(&mut Consensus)) {
        if self.is_stopped() {
            return;
        }
        let consensus = &mut *self.consensus.borrow_mut();
        self.step_proposals(consensus);
        act(consensus);
        self.observe_role(consensus);
        self.work.raise();
    }

    fn step_proposals(&self, consensus: &mut Consensus) {
        let count = self.proposals.borrow().len();
        if count > 0 {
            // Raft takes the list. The next is likely to be as long.
            let next = Vec::with_capacity(count.next_power_of_two().min(PROPOSALS_EXPECTED_MAX));
            let proposals = self.proposals.replace(next);
            self.proposal_bytes.set(0);
            let stepped = consensus.node.step(Message {
                msg_type: MessageType::MsgPropose,
                from: self.id.0,
                entries: proposals.into(),
                ..Default::default()
            });
            stepped.expect("the role is checked before each proposal, and changes only after this");
            assert_eq!(
                consensus.node.raft.raft_log.last_index(),
                self.proposed.get()
            );
        }
    }

    /// Follows a change of Raft's role at once, so that no request is served on an old one.
    fn observe_role(&self, consensus: &mut Consensus) {
        let raft = &consensus.node.raft;
        let (leads, term) = (raft.state == StateRole::Leader, raft.term);
        self.proposed.set(raft.raft_log.last_index());
        if self.is_leader() && (!leads || term != self.term()) {
            self.role.set(Role::Following);
            self.space.stop_leading();
            self.changed.raise();
            let (lane, outcome) = (self.group, Outcome::Unknown);
            self.replies
                .fail(Duration::MAX, &Error::NotLeader { lane, outcome });
            tracing::info!(group = %self.group.describe(), term, "no longer leading");
        }
        assert!(term >= self.term(), "a term never falls");
        self.term.set(term);
        if leads && !self.is_leader() {
            self.role.set(Role::Elected);
            consensus.followers.clear();
            consensus.is_behind = false;
            consensus.lease = Lease::new(self.context.host.now());
            self.renew_lease(consensus);
            // Only heartbeats bring a lease.
            consensus.node.ping();
        }
    }

    fn poll(
        &self,
        cx: &mut TaskContext<'_>,
        indexing: &mut Option<Task<()>>,
        observer: &impl Observer,
    ) -> Result<(), ReplicaError> {
        let consensus = &mut *self.consensus.borrow_mut();
        self.step_proposals(consensus);
        if self.pause.is_active() {
            return Ok(());
        }
        let polled = self.handle_all(consensus, cx, indexing, observer);
        let (persisted, applied) = (self.persisted.get(), self.applied());
        let settled = |index| Settled {
            flush: self.flushes.borrow().span_of(index),
            at: self.context.host.now(),
        };
        let copies = |index| members::copies(&consensus.node, index);
        self.replies.send_due((persisted, applied), copies, settled);
        polled?;
        let (is_leader, host) = (self.is_leader(), &*self.context.host);
        let is_throttled =
            consensus
                .followers
                .release_entries(&mut consensus.node, is_leader, host);
        self.is_throttled.set(is_throttled);
        Ok(())
    }

    fn handle_all(
        &self,
        consensus: &mut Consensus,
        cx: &mut TaskContext<'_>,
        indexing: &mut Option<Task<()>>,
        observer: &impl Observer,
    ) -> Result<(), ReplicaError> {
        let mut may_apply = true;
        loop {
            self.continue_handover(consensus);
            if consensus.node.has_ready() {
                self.handle_ready(consensus);
            } else if may_apply && !consensus.committed.is_empty() {
                may_apply = self.apply(consensus, cx, indexing, observer)?.is_ready();
            } else if let Poll::Ready(durable) = self.log.poll_durable(consensus.durable, cx) {
                let durable = durable?;
                consensus.durable = durable;
                while let Some(write) = consensus.writes.pop_front_if(|write| write.id <= durable) {
                    consensus.node.on_persist_ready(write.ready);
                    consensus.durable_term = write.term;
                    write
                        .then_send
                        .iter()
                        .for_each(|message| self.send(consensus, message));
                }
                self.persisted.set(consensus.node.raft.raft_log.persisted);
                (self.flushes.borrow_mut()).note(self.persisted.get(), self.log.durable_span());
            } else {
                return Ok(());
            }
        }
    }

    fn handle_ready(&self, consensus: &mut Consensus) {
        let mut ready = consensus.node.ready();
        let raft = &consensus.node.raft;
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
            match may_leave && consensus.durable_term == hard_state.term {
                true => self.send(consensus, &message),
                false => then_send.push(message),
            }
        }
        let number = ready.number();
        if ready.must_sync() {
            let entries = ready.take_entries();
            consensus.writes.push_back(Write {
                id: self
                    .log
                    .append(entries.iter().map(convert::to_log), hard_state),
                ready: number,
                term: hard_state.term,
                since: self.ticked.get(),
                then_send: Vec::new(),
            });
            let recent = consensus.node.mut_store();
            entries.into_iter().for_each(|entry| recent.push(entry));
        } else {
            self.log.set_commit(hard_state.commit);
        }
        let committed = ready.take_committed_entries().into_iter();
        consensus.committed.extend(committed.map(convert::into_log));
        consensus.node.advance_append_async(ready);
        match consensus.writes.back_mut() {
            Some(write) => {
                write.ready = number;
                // A stuck disk must not gather replies for ever. Raft asks again for what it needs.
                then_send.truncate(DEFERRED_MESSAGES_MAX.saturating_sub(write.then_send.len()));
                write.then_send.append(&mut then_send);
            }
            None => consensus.node.on_persist_ready(number),
        }
        then_send
            .iter()
            .for_each(|message| self.send(consensus, message));
    }

    /// Applies committed entries. If some are left, the task will be woken for them.
    fn apply(
        &self,
        consensus: &mut Consensus,
        cx: &mut TaskContext<'_>,
        indexing: &mut Option<Task<()>>,
        observer: &impl Observer,
    ) -> Result<Poll<()>, ReplicaError> {
        let mut batches = 0;
        while let Some(entry) = consensus.committed.front() {
            if batches >= BATCHES_PER_STEP {
                if is_slice_spent() {
                    cx.waker().wake_by_ref();
                    break;
                }
                batches = 0;
            }
            if self.poll_index(entry, indexing, cx).is_pending() {
                break;
            }
            let entry = consensus.committed.pop_front().expect("it is the front");
            let place = self
                .state
                .replay(&entry)
                .map_err(|error| ReplicaError::Entry {
                    index: entry.index,
                    reason: error.to_string(),
                })?;
            self.log.applied(&entry, place);
            assert!(entry.index > self.applied(), "an entry is applied once");
            self.applied.set(entry.index);
            consensus.node.mut_store().applied = entry.index;
            let is_quick = place.is_some()
                && entry.data.len() < 4096
                && self.state.indexed.get() != entry.index;
            batches += if is_quick { 1 } else { BATCHES_PER_STEP };
            if let Some(place) = &place {
                observer.batch_applied(place);
            } else if entry.kind == MEMBERSHIP_KIND {
                if let Some(members) = consensus.members.apply(&mut consensus.node)? {
                    consensus.followers.retain(&members);
                }
                self.renew_lease(consensus);
                self.changed.raise();
            }
        }
        consensus.node.advance_apply_to(self.applied());
        // It never proposes its own removal, but may inherit one. raft-rs would leave it leading.
        if self.is_leader() && !consensus.node.raft.promotable() {
            self.proposals.take();
            self.proposal_bytes.set(0);
            let raft = &mut consensus.node.raft;
            raft.become_follower(raft.term, raft::INVALID_ID);
            self.observe_role(consensus);
        }
        Ok(match consensus.committed.is_empty() {
            true => Poll::Ready(()),
            false => Poll::Pending,
        })
    }

    /// Ready once `entry` can be applied in one step. `indexing` is the work for it so far.
    fn poll_index(
        &self,
        entry: &millrace_io::Entry,
        indexing: &mut Option<Task<()>>,
        cx: &mut TaskContext<'_>,
    ) -> Poll<()> {
        if indexing.is_none() {
            let slow = |state| key_index::slow_to_index(state, &entry.data);
            let Some(partition) = self.state().as_lane().and_then(slow) else {
                return Poll::Ready(());
            };
            let (log, inflater) = (self.log.clone(), self.context.inflater.clone());
            *indexing = Some(Box::pin(key_index::index_ahead(
                log,
                inflater,
                partition,
                entry.data.clone(),
            )));
        }
        if let Some(task) = indexing {
            std::task::ready!(task.as_mut().poll(cx));
        }
        *indexing = None;
        self.state.indexed.set(entry.index);
        Poll::Ready(())
    }

    fn continue_handover(&self, consensus: &mut Consensus) {
        if let Role::HandingOver { to, .. } = self.role.get()
            && consensus.node.raft.lead_transferee.is_none()
            && self.applied() == self.proposed.get()
        {
            consensus.lease.hand_over();
            self.renew_lease(consensus);
            consensus.node.transfer_leader(to.0);
        }
    }

    /// Any replica may lead next, so each keeps the log that the slowest lacks.
    pub(super) fn keep_log(&self, consensus: &mut Consensus, hold: Option<u64>) {
        consensus.node.mut_store().first_on_disk = self.log.first_index();
        let cluster = self.context.options.cluster.as_ref();
        let (index, bytes_max) = match cluster {
            Some(cluster) if consensus.node.raft.prs().iter().len() > 1 => {
                (consensus.followers.keep_from, cluster.catch_up_bytes)
            }
            _ => (u64::MAX, 0),
        };
        self.log.keep_from(index, bytes_max);
        self.log.pin_from(hold);
    }

    pub(super) fn renew_lease(&self, consensus: &mut Consensus) {
        self.expiry.set(consensus.lease.renew(&consensus.node));
    }

    fn hear_follower(&self, consensus: &mut Consensus, head: &RaftHead) {
        let progress = consensus.node.raft.prs().get(head.from.0);
        let Some(progress) = progress.filter(|_| self.is_leader()) else {
            return;
        };
        let now = self.context.host.now();
        if consensus
            .followers
            .hear(&consensus.node, head, progress.matched, now)
        {
            self.changed.raise();
        }
        consensus.lease.hear(head, now);
        self.renew_lease(consensus);
    }

    fn send(&self, consensus: &Consensus, message: &Message) {
        if let Some((head, data)) = convert::to_peer(message) {
            self.send_head(consensus, head, data);
        }
    }

    pub(super) fn send_head(&self, consensus: &Consensus, mut head: RaftHead, data: Vec<Bytes>) {
        (head.keep_from, head.is_full) = (consensus.followers.keep_from, self.is_full());
        if head.kind == RaftKind::Heartbeat {
            head.index = consensus.node.raft.raft_log.last_index();
        }
        lease::stamp(&mut head, &consensus.lease, &consensus.promise);
        let channel = Channel {
            group: self.group,
            traffic: Traffic::Raft,
        };
        self.context
            .send(head.to.node(), channel, &Body::Raft(head), data);
    }
}
