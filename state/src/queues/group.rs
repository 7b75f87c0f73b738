//! A queue group: its subscription, its settings, and the seal on its receipts.

use std::hash::Hasher;

use millrace_model::batch::Record;
use millrace_model::queue::INVISIBLE_MS_MAX;
use millrace_model::receipt::LeaseId;
use millrace_model::{Offset, PartitionId, QueueGroupId, TopicId};
use serde::{Deserialize, Serialize};
use siphasher::sip::SipHasher13;

use crate::error::{Error, QueueError};
use crate::filter::{Filter, filter_bytes};
use crate::footprint::heap_bytes;
use crate::settings;

/// Every setting of a queue group.
const SETTING_NAMES: [&str; 5] = [
    "attempts",
    "backoff",
    "dead_letter_topic",
    "max_leases",
    "max_waiters",
];
/// RocketMQ's pauses between the retries of a push consumer.
const LADDER: &str = "10s,30s,1m,2m,3m,4m,5m,6m,7m,8m,9m,10m,20m,30m,1h,2h";
const BACKOFF_STEPS_MAX: usize = 32;
pub(super) const COUNT_MAX: u32 = 1_000_000;

/// One group's queue in one partition.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct QueueId {
    pub partition: PartitionId,
    pub group: QueueGroupId,
}

impl QueueId {
    /// The least and the greatest id in a partition.
    pub(super) fn bounds(partition: PartitionId) -> (Self, Self) {
        let at = |group| Self {
            partition,
            group: QueueGroupId(group),
        };
        (at(0), at(u64::MAX))
    }
}

/// The workers that share one topic's messages under one name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueueGroup {
    pub id: QueueGroupId,
    pub name: String,
    pub topic: TopicId,
    /// Unless configured, this and `is_ordered` are set by the first POP.
    pub filter: Option<Filter>,
    pub is_ordered: Option<bool>,
    pub settings: QueueSettings,
    /// Earlier dead-letter topics, from which messages can still be redriven.
    pub former_dead_letter_topics: Vec<TopicId>,
    pub(crate) secret: (u64, u64),
}

/// A change applies to each message from its next delivery.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueueSettings {
    pub attempts: u32,
    /// The pause after each lease that ends unacknowledged. The last repeats.
    pub backoff_ms: Vec<u32>,
    pub dead_letter_topic: String,
    /// Messages that are leased or wait for a retry, in each partition.
    pub leases_max: u32,
    /// On each shard.
    pub waiters_max: u32,
}

impl QueueGroup {
    /// Refuses a POP whose subscription conflicts with the group's. Returns `false` if the group
    /// has yet to adopt that subscription.
    pub fn admits(&self, filter: &Filter, is_ordered: bool) -> Result<bool, Error> {
        if let Some(own) = self.filter.as_ref().filter(|own| *own != filter) {
            let filter = own.to_string();
            return Err(QueueError::FilterConflict { filter }.into());
        }
        match self.is_ordered {
            Some(own) if own != is_ordered => {
                Err(QueueError::OrderConflict { is_ordered: own }.into())
            }
            own => Ok(own.is_some() && self.filter.is_some()),
        }
    }

    /// About the memory that it takes in the catalog, if it is its topic's only group.
    pub fn bytes(&self) -> usize {
        let lists = size_of_val(&self.former_dead_letter_topics[..])
            + size_of_val(&self.settings.backoff_ms[..]);
        let texts = 2 * self.name.len() + self.settings.dead_letter_topic.len();
        1024 + heap_bytes(lists + texts) + self.filter.as_ref().map_or(0, filter_bytes)
    }

    /// `lease` with the group's keyed hash, which proves that the broker granted it.
    pub fn seal(&self, lease: LeaseId) -> LeaseId {
        let mut hasher = self.hasher();
        let small = [lease.lane.0, lease.count, lease.version].map(u64::from);
        for number in [lease.partition.0, lease.first.0].into_iter().chain(small) {
            hasher.write(&number.to_le_bytes());
        }
        LeaseId {
            group: self.id,
            seal: hasher.finish(),
            ..lease
        }
    }

    /// Hides a lease's version in a receipt that has no room for a seal. It differs for each message,
    /// and for each life of the group.
    pub fn mask(&self, partition: PartitionId, offset: Offset) -> u32 {
        let mut hasher = self.hasher();
        for number in [partition.0, offset.0] {
            hasher.write(&number.to_le_bytes());
        }
        hasher.finish() as u32
    }

    /// The hash of a key in an ordered group. A collision only makes two keys wait for each other.
    pub(super) fn order_key(&self, key: Option<&[u8]>) -> Option<u64> {
        let key = key.filter(|key| self.is_ordered == Some(true) && !key.is_empty())?;
        Some(self.hasher().hash(key))
    }

    fn hasher(&self) -> SipHasher13 {
        SipHasher13::new_with_keys(self.secret.0, self.secret.1)
    }

    /// Whether the record passes the filter.
    pub(super) fn passes(&self, record: &Record<'_>) -> bool {
        let filter = self.filter.as_ref();
        filter.is_none_or(|filter| filter.is_all() || filter.matches(record.headers.clone()))
    }
}

impl QueueSettings {
    pub fn new(topic: &str, group: &str) -> Self {
        Self {
            attempts: 17,
            backoff_ms: Vec::new(),
            dead_letter_topic: format!("{topic}.{group}.dlq"),
            leases_max: 100_000,
            waiters_max: 10_000,
        }
    }

    /// The pause after delivery number `attempt`, or `None` if that is the last.
    pub(super) fn pause_ms(&self, attempt: u32) -> Option<u32> {
        let step = self.backoff_ms.get(attempt.saturating_sub(1) as usize);
        let pause_ms = step.or(self.backoff_ms.last()).copied().unwrap_or(0);
        (attempt < self.attempts).then_some(pause_ms)
    }

    pub(crate) fn set(&mut self, name: &str, value: &str) -> Result<(), QueueError> {
        let set = match name {
            "attempts" => count(value).map(|count| self.attempts = count),
            "backoff" => parse_backoff(value).map(|pauses| self.backoff_ms = pauses),
            "dead_letter_topic" => {
                self.dead_letter_topic = value.into();
                Ok(())
            }
            "max_leases" => count(value).map(|count| self.leases_max = count),
            "max_waiters" => count(value).map(|count| self.waiters_max = count),
            _ => Err(settings::unknown(name, SETTING_NAMES)),
        };
        set.map_err(|reason| QueueError::InvalidSetting {
            setting: name.chars().take(64).collect(),
            reason,
        })
    }
}

fn count(value: &str) -> Result<u32, String> {
    let count = value.parse().ok();
    let count = count.filter(|count| (1..=COUNT_MAX).contains(count));
    count.ok_or_else(|| format!("expected a whole number from 1 to {COUNT_MAX}"))
}

/// The pauses, in milliseconds, that a value of `backoff` stands for.
pub fn parse_backoff(value: &str) -> Result<Vec<u32>, String> {
    let list = match value {
        "none" => return Ok(Vec::new()),
        "ladder" => LADDER,
        list => list,
    };
    let pause = |text: &str| {
        let pause_ms = humantime::parse_duration(text.trim()).ok()?.as_millis();
        (pause_ms <= INVISIBLE_MS_MAX.into()).then_some(pause_ms as u32)
    };
    let steps = list.split(',').take(BACKOFF_STEPS_MAX + 1);
    let pauses: Option<Vec<u32>> = steps.map(pause).collect();
    let pauses = pauses.filter(|pauses| pauses.len() <= BACKOFF_STEPS_MAX);
    pauses.ok_or_else(|| {
        format!(
            "expected none, ladder, or up to {BACKOFF_STEPS_MAX} durations of at most 12h, such \
             as 1s,10s,5m"
        )
    })
}
