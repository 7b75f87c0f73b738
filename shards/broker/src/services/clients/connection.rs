//! One client connection, on its own shard.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use millrace_state::Error;
use millrace_state::filter::Filter;
use serde::{Deserialize, Serialize};

/// How the broker reaches a client. Its adapter knows the frames.
pub trait ClientSink {
    /// May be lost, since clients also ask from time to time.
    fn members_changed(&self, group: &str);

    fn push_reply(&self, frame: &[u8]) -> Result<(), Undelivered>;
}

/// Why a reply did not reach its client.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Undelivered {
    /// The client has yet to read earlier ones. Try again.
    Busy,
    NotConnected,
}

/// What a member reads of one topic.
#[derive(Clone)]
pub struct Subscription {
    /// The error is why it does not parse.
    pub filter: Result<Filter, Error>,
    /// The client's own number, which rises when it subscribes again.
    pub version: i64,
}

/// Names a connection within its node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ConnectionKey {
    pub shard: usize,
    pub number: u64,
}

pub(super) struct Membership {
    pub client_id: Arc<str>,
    pub heard_at: Duration,
    /// By topic.
    pub subscriptions: BTreeMap<String, Subscription>,
}

/// A connection's entry in its shard's table.
pub struct ClientConnection {
    pub(super) key: ConnectionKey,
    /// By which other shards tell that it is still open.
    pub(super) alive: Arc<()>,
    pub(super) sink: Box<dyn ClientSink>,
    /// By group. Each has a row at the group's home shard, which counts its memory too.
    pub(super) memberships: RefCell<BTreeMap<Arc<str>, Membership>>,
}

impl ClientConnection {
    pub fn subscription(&self, group: &str, topic: &str) -> Option<Subscription> {
        let memberships = self.memberships.borrow();
        memberships.get(group)?.subscriptions.get(topic).cloned()
    }

    /// The id under which it is a member of `group`.
    pub fn client_id(&self, group: &str) -> Option<Arc<str>> {
        Some(self.memberships.borrow().get(group)?.client_id.clone())
    }
}
