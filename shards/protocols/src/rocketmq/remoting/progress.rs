//! `mqadmin`'s view of where a group is, and its resets. The tool asks every broker of a route and
//! joins the answers by queue, so all name the same broker.

use std::collections::BTreeMap;
use std::fmt::{Display, Write};

use millrace_broker::api::{
    Describe, DescribeGroup, GroupAdminError, ListOffsets, Read, ResetGroup, ResetGroupOffsets,
    ResetTo, Routing,
};
use millrace_model::Offset;
use millrace_model::acl::AclOperation;
use millrace_model::batch::Record;
use millrace_runtime::pace;
use millrace_state::{Error, GroupError};
use millrace_wire::rocketmq::Command;

use super::call::Call;
use crate::rocketmq::names::{BROKER, client_name};
use crate::rocketmq::read::read_one;
use crate::rocketmq::refusal::Refusal;
use crate::rocketmq::retry;

/// A queue in a reply, with its topic's name.
pub(super) const QUEUE_BYTES: usize = 384;
/// The time of a queue's last consumed message takes a read, so only this many have one.
const TIMED_QUEUES_MAX: usize = 128;

/// JSON has no form for a map whose keys are queues. This is the one that RocketMQ's library reads.
#[derive(Default)]
pub(super) struct OffsetTable(String);

impl OffsetTable {
    /// No letter of a topic's name needs an escape.
    pub fn add(&mut self, topic: &str, queue: u32, value: impl Display) {
        let comma = if self.0.is_empty() { "" } else { "," };
        let key =
            format_args!(r#"{{"brokerName":"{BROKER}","queueId":{queue},"topic":"{topic}"}}"#);
        write!(self.0, "{comma}{key}:{value}").expect("a string takes all that is written");
    }

    pub fn reply(self, other_fields: &str) -> Command {
        Command::success().with_body(format!(r#"{{{other_fields}"offsetTable":{{{}}}}}"#, self.0))
    }
}

pub(super) fn refusal(error: GroupAdminError) -> Refusal {
    match error {
        GroupAdminError::Other(error) | GroupAdminError::Queues(error) => error.into(),
        error => Refusal::bad_parameter(error),
    }
}

pub(super) async fn describe(call: &Call) -> Result<Command, Refusal> {
    let describe = DescribeGroup {
        group: call.text("consumerGroup")?,
        waits_for_stable: false,
    };
    let positions = match call.caller.send(describe).await {
        Err(GroupAdminError::Other(Error::Group(GroupError::NotFound))) => Vec::new(),
        described => described.map_err(refusal)?.positions,
    };
    call.caller.read_on_credit();
    let only = call.optional_text("topic").filter(|name| !name.is_empty());
    let (mut table, mut reads_left) = (OffsetTable::default(), TIMED_QUEUES_MAX);
    for of_topic in positions.chunk_by(|one, next| one.topic.id == next.topic.id) {
        let stored = &*of_topic[0].topic.name;
        let Some(name) = client_name(stored).filter(|name| only.is_none_or(|it| it == name)) else {
            continue;
        };
        let topic = call.caller.topic::<Describe>(stored)?;
        call.caller
            .reserve(2 * QUEUE_BYTES * topic.partitions.len())
            .await;
        let list = ListOffsets {
            topic: &topic,
            partitions: 0..topic.partitions.len() as i64,
            routing: Routing::Forward,
        };
        let commits = BTreeMap::from_iter(of_topic.iter().map(|it| (it.number, it.committed)));
        let may_read = call.caller.operations_on(&topic).has(AclOperation::Read);
        for (queue, extent) in (0..).zip(call.caller.send(list).await?) {
            let committed = commits.get(&queue).copied().flatten();
            let (end, next) = (extent.end, committed.unwrap_or_default().max(extent.start));
            let mut time_ms = 0;
            if may_read && next > extent.start && reads_left > 0 {
                reads_left -= 1;
                let last = (
                    &call.caller.topic::<Read>(stored)?,
                    queue.into(),
                    next.previous(),
                );
                let time = async |record: &Record<'_>| record.timestamp;
                let found = read_one(&call.caller, last, time).await.ok().flatten();
                time_ms = found.map_or(0, |(time_ms, _)| time_ms);
            }
            let value = format!(
                r#"{{"brokerOffset":{end},"consumerOffset":{next},"lastTimestamp":{time_ms},"pullOffset":{next}}}"#
            );
            table.add(&name, queue, value);
            pace().await;
        }
    }
    Ok(table.reply(r#""consumeTps":0.0,"#))
}

pub(super) async fn reset(call: &Call) -> Result<Command, Refusal> {
    let (name, mut table) = (call.text("topic")?, OffsetTable::default());
    let Some(topic) = retry::find(&call.caller, name)? else {
        return Ok(table.reply(""));
    };
    let partition = call
        .optional_number::<i64>("queueId")?
        .filter(|it| *it >= 0);
    let offset = call.optional_number::<i64>("offset")?.filter(|it| *it >= 0);
    let to = match partition.and(offset) {
        Some(offset) => ResetTo::Offset(Offset(offset as u64)),
        None => match call.number("timestamp")? {
            ..0 => ResetTo::Latest,
            time_ms => ResetTo::Time(time_ms),
        },
    };
    let reset = ResetGroup {
        group: call.text("group")?,
        topic: &topic,
        partition,
        to,
    };
    let moved = (call.caller.send(ResetGroupOffsets(reset)).await).map_err(refusal)?;
    call.caller.reserve(2 * QUEUE_BYTES * moved.len()).await;
    for (queue, offset) in moved {
        table.add(name, queue, offset);
        pace().await;
    }
    Ok(table.reply(""))
}
