//! What one lane's state takes of its shard's memory.
//!
//! A leader has two copies of its state, which come apart as each applies the same entries. That is
//! fastest, so it is left alone while there is room. Otherwise they are made to share their rows
//! again every few hundred entries, and the state is counted once.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use millrace_replication::cluster::Context;
use millrace_replication::replica::Replica;
use millrace_runtime::{Class, pace};
use millrace_state::LaneState;
use millrace_state::footprint::{Footprint, Kind};

/// The copies share again after entries with this many bytes of fields.
const UNSHARED_BYTES_MAX: usize = 8 << 10;
/// A state of this size is dropped in one step.
const SMALL_STATE_BYTES: usize = 1 << 20;
const RELEASE_POLL: Duration = Duration::from_millis(100);

pub struct LaneMemory {
    context: Rc<Context>,
    replica: Rc<Replica<LaneState>>,
    /// `None` once the lane is retired.
    counted: Cell<Option<Footprint>>,
    /// As of the last [`LaneMemory::review`].
    index_bytes: Cell<usize>,
    /// Of the Kafka members that have joined, whether or not their generation is stored.
    pub member_bytes: Cell<usize>,
    /// The fields of the entries that were proposed since the copies last shared.
    unshared_bytes: Cell<usize>,
    /// Whether the applied state that is replaced next has many rows of its own.
    is_far_apart: Cell<bool>,
}

impl LaneMemory {
    pub(super) fn new(context: Rc<Context>, replica: Rc<Replica<LaneState>>) -> Self {
        Self {
            context,
            replica,
            counted: Cell::new(Some(Footprint::default())),
            index_bytes: Cell::new(0),
            member_bytes: Cell::new(0),
            unshared_bytes: Cell::new(0),
            is_far_apart: Cell::new(false),
        }
    }

    /// Brings the shard's account up to date with this lane's newest state.
    pub(super) fn count(&self, state: &LaneState) {
        let Some(old) = self.counted.get() else {
            return;
        };
        let mut new = state.footprint();
        new[Kind::History] += self.index_bytes.get();
        new[Kind::Groups] += self
            .member_bytes
            .get()
            .saturating_sub(state.kafka_groups().bytes());
        self.context.state_memory.recount(old, new);
        self.counted.set(Some(new));
    }

    /// Notes an entry that has just been proposed, and applied to `proposed`.
    pub(super) fn note_proposed(&self, proposed: &LaneState, field_bytes: usize) {
        let bytes = self.unshared_bytes.get() + field_bytes;
        self.unshared_bytes.set(bytes);
        if bytes >= UNSHARED_BYTES_MAX
            && self.context.state_memory.is_tight()
            && self.replica.share_state(proposed)
        {
            self.is_far_apart.set(bytes > 2 * UNSHARED_BYTES_MAX);
            self.unshared_bytes.set(0);
        }
    }

    pub(super) fn note_applied(&self) {
        if let Some(replaced) = self.replica.take_replaced_state()
            && self.is_far_apart.get()
        {
            self.discard(replaced);
        }
    }

    /// Counts what changes without a request here, and lets the copies of an idle leader share.
    pub(super) fn review(&self, proposed: &mut LaneState) {
        self.index_bytes.set(self.replica.log().index_bytes());
        if !self.replica.has_served() {
            return self.count(&self.replica.state());
        }
        self.count(proposed);
        if self.unshared_bytes.get() >= UNSHARED_BYTES_MAX
            && self.context.state_memory.is_tight()
            && self.replica.check_running().is_ok()
            && !self.replica.has_unapplied()
        {
            self.discard(std::mem::replace(proposed, self.replica.state().clone()));
            self.unshared_bytes.set(0);
        }
    }

    /// Drops `state` a slice at a time. Clients' writes make such copies, so it is not background work.
    pub(super) fn discard(&self, state: LaneState) {
        if state.footprint().total() > SMALL_STATE_BYTES {
            self.context.host.spawn(Box::pin(dismantle(state)));
        }
    }

    /// Stops counting the lane, and outlives its replica to drop the state.
    pub(super) fn retire(&self) {
        let Some(counted) = self.counted.take() else {
            return;
        };
        self.context
            .state_memory
            .recount(counted, Footprint::default());
        if counted.total() > SMALL_STATE_BYTES && !self.context.is_stopping.get() {
            let (state, replica) = (self.replica.state().clone(), Rc::downgrade(&self.replica));
            let host = self.context.host.clone();
            self.context.host.spawn_in(
                Class::Background,
                Box::pin(async move {
                    while replica.strong_count() > 0 {
                        host.sleep(RELEASE_POLL).await;
                    }
                    dismantle(state).await;
                }),
            );
        }
    }
}

async fn dismantle(state: LaneState) {
    for () in state.dismantle() {
        pace().await;
    }
}
