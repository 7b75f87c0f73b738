//! What RocketMQ keeps for a group's name, whichever topics the group reads.

use std::collections::BTreeSet;

use millrace_model::TopicId;
use serde::{Deserialize, Serialize};

use super::group::{COUNT_MAX, QueueGroup};
use crate::error::Error;

/// Names with settings, in the whole store.
pub const ROCKETMQ_GROUPS_MAX: usize = 10_000;
const PULLED_TOPICS_MAX: usize = 64;

/// The settings of a name. They may be there before any queue group has that name.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RocketMqGroup {
    /// `None` until somebody sets them.
    pub settings: Option<GroupSettings>,
    /// The topics for which clients that ask are told to pull, and not to POP.
    pub pulled: BTreeSet<TopicId>,
}

/// What holds for a group on all its topics.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GroupSettings {
    /// Whether its queue groups are ordered: gRPC's `fifo`, and remoting's `consumeMessageOrderly`.
    pub is_fifo: bool,
    /// `retryMaxTimes`. A message gets one more delivery than this.
    pub retries_max: u32,
}

impl Default for GroupSettings {
    fn default() -> Self {
        Self {
            is_fifo: false,
            retries_max: 16,
        }
    }
}

/// A change to a [`RocketMqGroup`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RocketMqChange {
    Settings(GroupSettings),
    Mode { topic: TopicId, is_pulled: bool },
}

impl RocketMqGroup {
    /// About the memory that it takes in the catalog, with its name.
    pub fn bytes(&self) -> usize {
        512 + 32 * self.pulled.len()
    }

    pub fn is_fifo(&self) -> bool {
        self.settings.is_some_and(|it| it.is_fifo)
    }

    /// Topics that no longer `exist` are dropped.
    pub fn changed(
        &self,
        change: RocketMqChange,
        exists: impl Fn(TopicId) -> bool,
    ) -> Result<Self, Error> {
        let mut new = self.clone();
        match change {
            RocketMqChange::Settings(settings) => new.settings = Some(settings),
            RocketMqChange::Mode { topic, is_pulled } => {
                new.pulled.retain(|id| *id != topic && exists(*id));
                new.pulled.extend(is_pulled.then_some(topic));
            }
        }
        match new.pulled.len() > PULLED_TOPICS_MAX {
            true => Err(Error::limit_exceeded(
                "topics of a group in PULL mode",
                PULLED_TOPICS_MAX,
            )),
            false => Ok(new),
        }
    }
}

impl GroupSettings {
    /// Gives `group` these settings in place of `old`. An order that its workers asked for stays,
    /// unless `is_fifo` is being turned off.
    pub(crate) fn apply_to(self, group: &mut QueueGroup, old: Option<Self>) {
        group.settings.attempts = self.retries_max.saturating_add(1).min(COUNT_MAX);
        if self.is_fifo || old.is_some_and(|old| old.is_fifo) {
            group.is_ordered = group.is_ordered.map(|_| self.is_fifo);
        }
    }
}

/// A RocketMQ client's part of a POP.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RocketMqSubscription {
    /// When the client subscribed. Its filter replaces that of an earlier subscription.
    pub since_ms: i64,
    /// Whether a new dead-letter topic must not be named under its source, which is somebody else's.
    /// The request layer sets it.
    pub is_guest: bool,
}
