//! Setting up a queue group, and redriving its dead letters.

use std::time::Duration;

use millrace_model::queue::QueueDescription;
use millrace_wire::v2::{Command, OkLine};

use crate::error::Error;
use crate::filter::Filter;
use crate::pool::{Pool, Repeat};
use crate::retry::millis;

/// Changes to a queue group. What is not named keeps its value.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct QueueOptions {
    /// How many deliveries a message gets before it is dead. At first: 17.
    pub attempts: Option<u32>,
    /// The pause after each failed delivery; the last repeats. At first: none.
    pub backoff: Option<Vec<Duration>>,
    /// At first: `<topic>.<group>.dlq`. The broker makes it.
    pub dead_letter_topic: Option<String>,
    /// Messages that may be leased or wait for a retry, in each partition. At first: 100,000.
    pub max_leases: Option<u32>,
    /// POPs that may wait, on each shard. At first: 10,000.
    pub max_waiters: Option<u32>,
    /// Replaces the group's filter, for the messages that it has yet to look at.
    pub filter: Option<Filter>,
}

pub(crate) async fn configure_queue(
    pool: &Pool,
    topic: &str,
    group: &str,
    options: &QueueOptions,
) -> Result<QueueDescription, Error> {
    let backoff = options.backoff.as_deref().map(|pauses| match pauses {
        [] => "none".to_owned(),
        _ => Vec::from_iter(pauses.iter().map(|it| format!("{}ms", millis(*it)))).join(","),
    });
    let reply = pool.call(Command::CONFIGURE_QUEUE, Repeat::IfNotAccepted, |request| {
        request
            .field("topic", topic)
            .field("group", group)
            .optional("attempts", options.attempts)
            .optional("backoff", backoff)
            .optional("dead_letter_topic", options.dead_letter_topic.as_ref())
            .optional("max_leases", options.max_leases)
            .optional("max_waiters", options.max_waiters);
        if let Some(filter) = &options.filter {
            filter.write_fields(request);
        }
    });
    serde_json::from_slice(&reply.await?).map_err(Error::protocol)
}

pub(crate) async fn redrive(pool: &Pool, group: &str, topic: Option<&str>) -> Result<u64, Error> {
    let reply = pool.call(Command::REDRIVE, Repeat::Always, |request| {
        request.field("group", group).optional("topic", topic);
    });
    let reply = reply.await?;
    let count = OkLine::decode(&reply)?.get("redriven").map(str::parse);
    (count.and_then(Result::ok)).ok_or_else(|| Error::protocol("it lacks the count"))
}
