//! `mqadmin`'s requests about brokers, topics and groups. The tool sends a change to every broker in
//! turn, and the first makes it for the whole cluster. So one that is made already succeeds.

use millrace_broker::api::{
    ChangeTopic, ChangeTopicError, DeleteGroup, Describe, DescribeCluster, FindOffsets,
    GroupAdminError, Isolation, ListOffsets, ListTopicGroups, Names, OffsetQuery, PartitionHandle,
    Request, Routing,
};
use millrace_runtime::pace;
use millrace_state::queues::GroupSettings;
use millrace_state::topics::{Expect, TopicChange};
use millrace_state::{Error, GroupError};
use millrace_wire::rocketmq::{Command, VERSION, code};
use serde::Deserialize;
use serde_json::json;

use super::call::Call;
use super::progress::{self, OffsetTable, QUEUE_BYTES};
use crate::rocketmq::names::{REPLY_TOPIC, TEMPLATE_TOPIC, stored_name};
use crate::rocketmq::refusal::Refusal;
use crate::rocketmq::{queues, retry};

const READ_AND_WRITE: u8 = 6;
/// The time of a queue's last message takes a call of its own, so only this many have one.
const TIMED_QUEUES_MAX: usize = 1024;
/// Where a name server notes the order of a topic's brokers.
const ORDER_NAMESPACE: &str = "ORDER_TOPIC_CONFIG";

/// For a request that has nothing to do, but is not for strangers.
async fn succeed(call: &Call) -> Result<Command, Refusal> {
    call.caller.send(DescribeCluster).await?;
    Ok(Command::success())
}

/// The tool shows a rate that is left out as 0, and anything else as `null`.
pub(super) async fn broker_status(call: &Call) -> Result<Command, Refusal> {
    let table = json!({
        "brokerActive": "true",
        "brokerVersion": VERSION.to_string(),
        "brokerVersionDesc": concat!("Millrace-", env!("CARGO_PKG_VERSION")),
        "pageCacheLockTimeMills": "0",
        "pullThreadPoolQueueHeadWaitTimeMills": "0",
        "pullThreadPoolQueueSize": "0",
        "sendThreadPoolQueueHeadWaitTimeMills": "0",
        "sendThreadPoolQueueSize": "0",
    });
    let body = json!({ "table": table }).to_string();
    Ok(succeed(call).await?.with_body(body))
}

pub(super) async fn update_topic(call: &Call) -> Result<Command, Refusal> {
    let (name, queues) = (call.text("topic")?, call.number::<u32>("writeQueueNums")?);
    if [TEMPLATE_TOPIC, REPLY_TOPIC].contains(&name) {
        return Err(Refusal::bad_parameter("this topic is the broker's own"));
    } else if call.number::<u32>("readQueueNums")? != queues {
        return Err(Refusal::bad_parameter(
            "a topic has one count of queues; give the same for reading and writing",
        ));
    } else if (call.optional_number::<u8>("perm")?).is_some_and(|it| it != READ_AND_WRITE) {
        return Err(Refusal::bad_parameter(
            "perm must be 6; close a topic with its auth_policy, or with ACLs",
        ));
    }
    let attributes = call.optional_text("attributes").unwrap_or_default();
    let attributes = attributes.split(',').filter(|it| !it.is_empty());
    let settings = attributes.filter_map(|it| setting(it).transpose());
    let change = TopicChange::Define {
        expect: Expect::Either,
        partitions: Some(queues),
        settings: settings.take(64).collect::<Result<_, _>>()?,
    };
    let name = &*stored_name(name)?;
    call.caller.send(ChangeTopic::new(name, change)).await?;
    Ok(Command::success())
}

/// The setting for `+NAME=VALUE` or `-NAME`, unless every topic is as that asks already.
fn setting(attribute: &str) -> Result<Option<(String, String)>, Refusal> {
    let (setting, value) = match attribute.split_once('=').unwrap_or((attribute, "")) {
        (
            "+message.type",
            "NORMAL" | "FIFO" | "DELAY" | "TRANSACTION" | "MIXED" | "UNSPECIFIED",
        )
        | ("+queue.type", "SimpleCQ" | "BatchCQ")
        | ("-message.type" | "-queue.type", "") => return Ok(None),
        ("+cleanup.policy", "DELETE") | ("-cleanup.policy", "") => {
            ("cleanup_policy", "delete".into())
        }
        ("+cleanup.policy", "COMPACTION") => ("cleanup_policy", "compact".into()),
        ("+reserve.time", "-1") | ("-reserve.time", "") => ("retention", "default".into()),
        ("+reserve.time", hours) if hours.parse::<u32>().is_ok_and(|it| it > 0) => {
            ("retention", format!("{hours}h"))
        }
        _ => {
            let remark = format!("the attribute {attribute:.64} is not supported");
            return Err(Refusal::bad_parameter(remark));
        }
    };
    Ok(Some((setting.into(), value)))
}

pub(super) async fn delete_topic(call: &Call) -> Result<Command, Refusal> {
    let name = &*stored_name(call.text("topic")?)?;
    match (call
        .caller
        .send(ChangeTopic::new(name, TopicChange::Delete)))
    .await
    {
        Ok(_) | Err(ChangeTopicError::Other(Error::TopicNotFound { .. })) => Ok(Command::success()),
        Err(error) => Err(error.into()),
    }
}

/// A route goes with its topic. In RocketMQ too, this alone deletes no message.
pub(super) async fn delete_route(call: &Call) -> Result<Command, Refusal> {
    succeed(call).await
}

/// Reads, sets or deletes a name server's value. Queues always keep their order here, so the one kind
/// of value that the tool sets need not be kept.
pub(super) async fn order_config(call: &Call) -> Result<Command, Refusal> {
    if call.text("namespace")? != ORDER_NAMESPACE {
        let remark = "this name server keeps no values";
        return Err(Refusal::new(code::UNKNOWN_REQUEST, remark));
    }
    Ok(succeed(call).await?.with("value", ""))
}

pub(super) async fn topic_config(call: &Call) -> Result<Command, Refusal> {
    let name = call.text("topic")?;
    let topic = retry::find::<Describe>(&call.caller, name)?;
    let queues = topic.map_or(1, |topic| topic.partitions.len());
    let config = json!({
        "topicName": name,
        "readQueueNums": queues,
        "writeQueueNums": queues,
        "perm": READ_AND_WRITE,
    });
    Ok(Command::success().with_body(config.to_string()))
}

pub(super) async fn topic_status(call: &Call) -> Result<Command, Refusal> {
    let (name, mut table) = (call.text("topic")?, OffsetTable::default());
    let offsets = |start, end, time_ms| json!({"minOffset": start, "maxOffset": end, "lastUpdateTimestamp": time_ms});
    let Some(topic) = retry::find::<Describe>(&call.caller, name)? else {
        table.add(name, 0, offsets(0, 0, 0));
        return Ok(table.reply(""));
    };
    let count = topic.partitions.len();
    call.caller.reserve(2 * QUEUE_BYTES * count).await;
    let list = ListOffsets {
        topic: &topic,
        partitions: 0..count as i64,
        routing: Routing::Forward,
    };
    let extents = call.caller.send(list).await?;
    let newest = (0..count.min(TIMED_QUEUES_MAX) as i64)
        .map(|queue| Ok((PartitionHandle::new(&topic, queue)?, OffsetQuery::Newest)));
    let find = FindOffsets {
        queries: newest.collect::<Result<_, Error>>()?,
        isolation: Isolation::Uncommitted,
    };
    let mut newest = call.caller.send(find).await?.into_iter();
    for (queue, extent) in (0..).zip(extents) {
        let found = newest.next().transpose()?.flatten();
        let time_ms = found.and_then(|it| it.timestamp_ms).unwrap_or(0);
        table.add(name, queue, offsets(extent.start.0, extent.end.0, time_ms));
        pace().await;
    }
    Ok(table.reply(""))
}

/// The tool asks this of each message that it shows.
pub(super) async fn topic_groups(call: &Call) -> Result<Command, Refusal> {
    let groups = match retry::find(&call.caller, call.text("topic")?)? {
        Some(topic) => call.caller.send(ListTopicGroups { topic: &topic }).await?,
        None => Vec::new(),
    };
    Ok(Command::success().with_body(json!({ "groupList": groups }).to_string()))
}

pub(super) async fn update_group(call: &Call) -> Result<Command, Refusal> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Config {
        group_name: String,
        consume_enable: Option<bool>,
        consume_message_orderly: Option<bool>,
        retry_max_times: Option<u32>,
    }
    let (config, default) = (call.json::<Config>()?, GroupSettings::default());
    if config.consume_enable == Some(false) {
        let remark = "consumeEnable must be true; stop a group with an ACL";
        return Err(Refusal::bad_parameter(remark));
    }
    let settings = GroupSettings {
        is_fifo: config.consume_message_orderly.unwrap_or(default.is_fifo),
        retries_max: config.retry_max_times.unwrap_or(default.retries_max),
    };
    queues::set_group_settings(&call.caller, &config.group_name, settings).await?;
    Ok(Command::success())
}

/// As in RocketMQ, a group keeps its place in its topics unless `cleanOffset` is set.
pub(super) async fn delete_group(call: &Call) -> Result<Command, Refusal> {
    let (caller, group) = (&call.caller, call.text("groupName")?);
    if call.optional_number("cleanOffset")? == Some(true) {
        return match caller.send(DeleteGroup { group }).await {
            Ok(()) | Err(GroupAdminError::Other(Error::Group(GroupError::NotFound))) => {
                Ok(Command::success())
            }
            Err(error) => Err(progress::refusal(error)),
        };
    }
    caller.check(DeleteGroup::ACCESS, || Names {
        group: Some(group),
        ..Names::default()
    })?;
    if queues::group_settings(caller, group).await? != GroupSettings::default() {
        queues::set_group_settings(caller, group, GroupSettings::default()).await?;
    }
    Ok(Command::success())
}
