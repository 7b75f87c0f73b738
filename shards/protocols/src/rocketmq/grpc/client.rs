//! What is kept for one connection. An SDK's client has a connection of its own to each node.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::hash::BuildHasher;
use std::rc::Rc;

use millrace_broker::api::ProducerGroup;
use millrace_runtime::Broadcast;
use millrace_wire::rocketmq::grpc::FilterExpression;

use super::counters::Counters;
use super::renewals::Renewals;
use crate::connection::http2::Link;
use crate::connection::{Held, Session};

/// A topic that gets a half message takes the place of the oldest.
const CHECKED_TOPICS_MAX: usize = 128;
const SUBSCRIPTIONS_MAX: usize = 1024;

pub(super) struct Client {
    pub link: Rc<Link>,
    pub renewals: Rc<Renewals>,
    /// The producer groups whose checks it gets. gRPC has none, so each topic stands for one.
    pub checked: RefCell<Vec<ProducerGroup>>,
    /// Counts its Telemetry streams. Only the latest gets checks.
    pub telemetry_streams: Cell<u64>,
    /// Raised when either of those changes.
    pub checks_changed: Broadcast,
    /// By a hash of the group and the topic.
    subscriptions: RefCell<HashMap<u64, Subscription>>,
    held: RefCell<Held>,
}

#[derive(Clone, Copy)]
struct Subscription {
    filter_hash: u64,
    since_ms: i64,
}

impl Client {
    pub fn new(link: Rc<Link>) -> Self {
        Self {
            renewals: Renewals::new(link.clone()),
            held: RefCell::new(link.hold(0)),
            link,
            checked: RefCell::default(),
            telemetry_streams: Cell::new(0),
            checks_changed: Broadcast::default(),
            subscriptions: RefCell::default(),
        }
    }

    pub fn session(&self) -> &Session {
        &self.link.session
    }

    pub fn counters(&self) -> &Counters {
        self.session().counters().of()
    }

    /// Has it get the checks of `group`. If there is no room, only one that `is_needed` takes another's.
    pub fn take_checks_of(&self, group: &ProducerGroup, is_needed: bool) {
        let mut checked = self.checked.borrow_mut();
        let is_full = checked.len() == CHECKED_TOPICS_MAX;
        if (is_full && !is_needed) || checked.contains(group) {
            return;
        }
        checked.drain(..usize::from(is_full));
        checked.push(group.clone());
        drop(checked);
        self.count_memory();
        self.checks_changed.raise();
    }

    /// Since when, by the wall clock, it has read `topic` in `group` with this filter.
    pub fn subscribed_ms(&self, group: &str, topic: &str, filter: &FilterExpression) -> i64 {
        let mut all = self.subscriptions.borrow_mut();
        let key = all.hasher().hash_one((group, topic));
        let filter_hash = all.hasher().hash_one((filter.kind, &filter.expression));
        if let Some(known) = all.get(&key).filter(|it| it.filter_hash == filter_hash) {
            return known.since_ms;
        }
        if all.len() == SUBSCRIPTIONS_MAX {
            all.clear();
        }
        let since_ms = self.session().caller.host().wall_ms();
        let subscription = Subscription {
            filter_hash,
            since_ms,
        };
        all.insert(key, subscription);
        drop(all);
        self.count_memory();
        since_ms
    }

    fn count_memory(&self) {
        /// A name, here and in the shard's table of those that wait.
        const GROUP_BYTES: usize = 384;
        let subscriptions = self.subscriptions.borrow().capacity();
        let bytes = subscriptions * size_of::<(u64, Subscription)>();
        (self.held.borrow_mut()).resize(bytes + self.checked.borrow().len() * GROUP_BYTES);
    }
}
