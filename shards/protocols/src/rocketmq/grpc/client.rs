//! What is kept for one connection. Most SDKs give each producer and consumer its own. In Node.js, all
//! those of a process share one.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::hash::BuildHasher;
use std::rc::Rc;

use millrace_broker::api::ProducerGroup;
use millrace_runtime::Broadcast;
use millrace_wire::rocketmq::grpc::FilterExpression;

use super::client_id::ClientId;
use super::counters::Counters;
use super::renewals::Renewals;
use crate::connection::http2::Link;
use crate::connection::{Held, Session};

/// A topic that gets a half message takes the place of the oldest.
const CHECKED_TOPICS_MAX: usize = 128;
const SUBSCRIPTIONS_MAX: usize = 1024;

/// An open Telemetry stream.
pub(super) struct Telemetry<'a> {
    pub client: &'a Client,
    pub id: ClientId,
    number: u64,
}

impl Telemetry<'_> {
    /// The producer groups whose checks it gets: none, unless it is the latest with its id.
    pub fn checked(&self) -> Vec<ProducerGroup> {
        let (streams, checked) = (self.client.streams.borrow(), self.client.checked.borrow());
        let is_latest = streams.iter().rfind(|(id, _)| *id == self.id) == Some(&self.key());
        let own = checked.iter().filter(|(id, _)| is_latest && *id == self.id);
        own.map(|(_, group)| group.clone()).collect()
    }

    fn key(&self) -> (ClientId, u64) {
        (self.id, self.number)
    }
}

impl Drop for Telemetry<'_> {
    fn drop(&mut self) {
        (self.client.streams.borrow_mut()).retain(|key| *key != self.key());
        self.client.checks_changed.raise();
    }
}

pub(super) struct Client {
    pub link: Rc<Link>,
    pub renewals: Rc<Renewals>,
    /// Who gets the checks of which producer group. gRPC has none, so each topic stands for one.
    checked: RefCell<Vec<(ClientId, ProducerGroup)>>,
    /// The open Telemetry streams with their numbers, the oldest first.
    streams: RefCell<Vec<(ClientId, u64)>>,
    streams_opened: Cell<u64>,
    /// Raised when `checked` or `streams` changes.
    pub checks_changed: Broadcast,
    /// By a hash of the client id, the group and the topic.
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
            streams: RefCell::default(),
            streams_opened: Cell::new(0),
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

    pub fn open_telemetry(&self, id: ClientId) -> Telemetry<'_> {
        self.streams_opened.update(|count| count + 1);
        let stream = Telemetry {
            client: self,
            id,
            number: self.streams_opened.get(),
        };
        self.streams.borrow_mut().push(stream.key());
        self.checks_changed.raise();
        stream
    }

    /// Ends the checks and the renewals of one producer or consumer.
    pub fn forget(&self, id: ClientId) {
        self.renewals.forget(id);
        self.checked.borrow_mut().retain(|(owner, _)| *owner != id);
        self.count_memory();
        self.checks_changed.raise();
    }

    /// Has `id` get the checks of `group`. If there is no room, only one that `is_needed` takes another's.
    pub fn take_checks_of(&self, id: ClientId, group: &ProducerGroup, is_needed: bool) {
        let mut checked = self.checked.borrow_mut();
        let is_full = checked.len() == CHECKED_TOPICS_MAX;
        let is_known = checked.iter().any(|it| (it.0, &it.1) == (id, group));
        if (is_full && !is_needed) || is_known {
            return;
        }
        checked.drain(..usize::from(is_full));
        checked.push((id, group.clone()));
        drop(checked);
        self.count_memory();
        self.checks_changed.raise();
    }

    /// Since when, by the wall clock, `id` has read `topic` in `group` with this filter.
    pub fn subscribed_ms(
        &self,
        id: ClientId,
        group: &str,
        topic: &str,
        filter: &FilterExpression,
    ) -> i64 {
        let mut all = self.subscriptions.borrow_mut();
        let key = all.hasher().hash_one((id, group, topic));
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
