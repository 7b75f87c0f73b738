//! The topic commands: the protocol's own, and ours that carry settings.

use std::ops::Range;

use millrace_broker::api::{
    ChangeTopic, ChangeTopicError, Describe, DescribeTopic, FindTopicAsReader, ListOffsets,
    ListTopicsAsReader, PartitionDetails, Routing, TopicChanged, TopicHandle, TopicSetting,
};
use millrace_state::partitions::Extent;
use millrace_state::settings::{self, Retention};
use millrace_state::topics::{Expect, TopicChange};
use millrace_state::{Error, NodeId, Topic, TopicId, kafka_configs};
use millrace_wire::v2::extension::{
    self, PartitionDescription, SettingDescription, TopicDescription,
};
use millrace_wire::v2::{Command, Fields, OkWriter, Request, TypedError};
use serde_json::json;

use super::call::{Call, Handled};
use super::errors::Refusal;
use super::fields::shortened;
use super::payload::Payload;
use super::routes;
use crate::connection::Reply;

/// The leader and the epoch of a partition, as text.
const ROUTE_BYTES: usize = 32;

/// Makes a change, and replies as `answer` says. As the protocol's specification has it, a topic
/// that is in use is neither deleted nor truncated.
fn change<F: Future<Output = Result<Reply, Refusal>> + 'static>(
    call: &Call,
    name: &str,
    change: TopicChange,
    answer: impl FnOnce(Call, Result<TopicChanged, Error>) -> F + 'static,
) -> Handled {
    let name = shortened(name);
    call.barrier(move |call| async move {
        let code = match change {
            TopicChange::Delete => "topic_delete_blocked",
            _ => "topic_truncate_blocked",
        };
        let blocked = |error, field, value: &str| {
            let typed = TypedError::new(code)
                .with("topic", &name)
                .with(field, value);
            Err(typed.with_reason(error).into())
        };
        let request = ChangeTopic {
            only_if_unused: true,
            ..ChangeTopic::new(&name, change)
        };
        let made = match call.send(request).await {
            Ok(changed) => Ok(changed),
            Err(ChangeTopicError::Other(error)) => Err(error),
            Err(
                ref error @ ChangeTopicError::InTransaction {
                    ref transactional_id,
                },
            ) => {
                return blocked(error.to_string(), "transactional_id", transactional_id);
            }
            Err(ref error @ ChangeTopicError::BeingRead { ref group }) => {
                return blocked(error.to_string(), "group", group);
            }
        };
        answer(call, made).await
    })
}

/// Looks the topic up and runs `answer`, once the requests before this one are answered. The
/// protocol's own commands are for the topic's readers, and ours also for its writers.
fn query<F: Future<Output = Result<Reply, Refusal>> + 'static>(
    call: &Call,
    fields: Fields<'_, '_>,
    answer: impl FnOnce(Call, TopicHandle<Describe>) -> F + 'static,
) -> Handled {
    let name = shortened(fields.required_text("topic")?);
    call.query(move |call| async move {
        let caller = &call.session.caller;
        let topic = match call.command {
            Command::DESCRIBE_TOPIC | Command::LOCATE_TOPIC => caller.topic(&*name)?,
            _ => caller.send(FindTopicAsReader { name: &name }).await?,
        };
        answer(call, topic).await
    })
}

/// The settings among a request's fields. Other fields are ignored, as the protocol says.
fn given_settings(call: &Call, request: &Request<'_>) -> Result<Vec<(String, String)>, Refusal> {
    let mut given = Vec::new();
    let ours = ["retention_hours"].into_iter().chain(settings::NAMES);
    for name in ours.chain(kafka_configs::names()) {
        match request.fields(call.command).text(name)? {
            Some("") if !name.ends_with("_acl") => {}
            Some(value) => given.push((name.to_owned(), value.to_owned())),
            None => {}
        }
    }
    Ok(given)
}

pub(super) fn create(call: &Call, request: &Request<'_>) -> Handled {
    let fields = request.fields(call.command);
    let name = fields.required_text("topic")?;
    let partitions = fields.optional("partitions")?;
    if partitions == Some(0) {
        return Err(fields.invalid("partitions").into());
    }
    let define = TopicChange::Define {
        expect: Expect::Either,
        partitions,
        settings: given_settings(call, request)?,
    };
    change(call, name, define, async |call, made| {
        let made = made?;
        let topic = &made.topic;
        Ok(call.line(|line| {
            line.field("topic", &topic.name)
                .field("partitions", topic.partitions.len());
            write_definition(&call, line, topic);
            write_in_sync(line, &made);
            line.field("instance_id", instance_id(topic));
        }))
    })
}

pub(super) fn alter_config(call: &Call, request: &Request<'_>) -> Handled {
    let fields = request.fields(call.command);
    let name = fields.required_text("topic")?;
    fields.required_text("min_in_sync_replicas")?;
    let define = TopicChange::Define {
        expect: Expect::Present,
        partitions: None,
        settings: given_settings(call, request)?,
    };
    change(call, name, define, async |call, made| {
        let made = made?;
        Ok(call.line(|line| write_in_sync(line.field("topic", &made.topic.name), &made)))
    })
}

/// CREATE_TOPIC and ALTER_TOPIC.
pub(super) fn define(call: &Call, request: &Request<'_>) -> Handled {
    let asked = extension::TopicChange::decode(request, call.command)?;
    let define = TopicChange::Define {
        expect: match call.command {
            Command::CREATE_TOPIC => Expect::Absent,
            _ => Expect::Present,
        },
        partitions: asked.partitions,
        settings: asked.settings.into_iter().collect(),
    };
    change(call, &asked.topic, define, async |call, made| {
        full_description(call, made?.topic).await
    })
}

pub(super) fn delete(call: &Call, fields: Fields<'_, '_>) -> Handled {
    let name = fields.required_text("topic")?;
    let if_exists = fields.optional("if_exists")?.unwrap_or(false);
    change(call, name, TopicChange::Delete, async move |call, made| {
        let (name, deleted) = match made {
            Err(Error::TopicNotFound { topic }) if if_exists => (topic, false),
            made => (made?.topic.name.clone(), true),
        };
        Ok(call.line(|line| _ = line.field("topic", name).field("deleted", deleted)))
    })
}

/// TRUNCATE and TRUNCATE_INSTANCE.
pub(super) fn truncate(call: &Call, fields: Fields<'_, '_>) -> Handled {
    let name = fields.required_text("topic")?;
    let revision = Some(fields.required("expected_revision")?);
    let mut instance = None;
    if call.command == Command::TRUNCATE_INSTANCE {
        let expected = fields.required_text("expected_instance")?;
        let current = call.topic(name)?;
        // No topic has id 0, so another instance's name gives a conflict.
        let matches = expected == instance_id(&current);
        instance = Some(if matches { current.id } else { TopicId(0) });
    }
    change(
        call,
        name,
        TopicChange::Truncate { revision, instance },
        async move |call, made| {
            let TopicChanged {
                topic, is_changed, ..
            } = made?;
            Ok(call.line(|line| {
                line.field("topic", &topic.name).field("truncated", true);
                line.field("revision", topic.revision);
                line.field("lifecycle_epoch", topic.lifecycle_epoch);
                line.field("leo", 0).field("hwm", 0);
                if instance.is_some() {
                    line.field("instance_id", instance_id(&topic));
                    line.field("replayed", !is_changed);
                }
            }))
        },
    )
}

pub(super) fn list(call: &Call) -> Handled {
    call.query(async |call| {
        let topics = call.send(ListTopicsAsReader).await?;
        let mut payload = Payload::ok(&call);
        payload.line().field("count", topics.len());
        payload
            .list("topics", topics.into_iter().map(|topic| topic.name.clone()))
            .await;
        payload.reply().await
    })
}

pub(super) fn list_offsets(call: &Call, fields: Fields<'_, '_>) -> Handled {
    let only: Option<i64> = fields.optional("partition")?;
    query(call, fields, async move |call, topic| {
        let partitions = match only {
            Some(number) => topic.partition(number).map(|_| number..number + 1)?,
            None => 0..topic.partitions.len() as i64,
        };
        let entry = |(number, extent): (i64, Extent)| {
            let (start, stable, end) = (extent.start, extent.stable_end(), extent.end);
            format!("P{number}:earliest={start}:latest={stable}:leo={end}:hwm={end}")
        };
        let extents = extents(&call, &topic, partitions).await?;
        let mut payload = Payload::ok(&call);
        payload
            .line()
            .field("topic", &topic.name)
            .field("partitions", extents.len());
        payload
            .list("offsets", (only.unwrap_or(0)..).zip(extents).map(entry))
            .await;
        payload.reply().await
    })
}

pub(super) fn metadata(call: &Call, fields: Fields<'_, '_>) -> Handled {
    query(call, fields, async move |call, topic| {
        let (caller, count) = (&call.session.caller, topic.partitions.len());
        caller.reserve(count * ROUTE_BYTES).await;
        let (routes, lanes) = (
            caller.routes(),
            topic.partitions.iter().map(|place| place.lane),
        );
        let leader = |lane| routes::address(&routes, lane, &call.session.listener);
        let epoch = |lane| {
            if routes.is_clustered() {
                routes.term(lane)
            } else {
                0
            }
        };
        let mut payload = Payload::ok(&call);
        payload
            .line()
            .field("topic", &topic.name)
            .field("partitions", count);
        payload.list("leaders", lanes.clone().map(leader)).await;
        payload.list("epochs", lanes.clone().map(epoch)).await;
        write_definition(&call, &mut payload.line(), &topic);
        payload.line().field("instance_id", instance_id(&topic));
        if routes.is_clustered() {
            routes::write_nodes(&mut payload.line(), &routes, &call.session.listener);
        }
        if routes.is_clustered() && call.command == Command::LOCATE_TOPIC {
            let leaderless =
                Vec::from_iter(routes.lanes().filter(|it| routes.leader(*it).is_none()));
            let numbers = lanes
                .enumerate()
                .filter(|(_, lane)| leaderless.contains(lane));
            payload
                .list("leaderless", numbers.map(|(number, _)| number))
                .await;
        }
        payload.reply().await
    })
}

pub(super) fn describe(call: &Call, fields: Fields<'_, '_>) -> Handled {
    query(call, fields, async move |call, topic| {
        let extents = extents(&call, &topic, 0..topic.partitions.len() as i64).await?;
        let routes = call.session.caller.routes();
        let names = |nodes: Vec<NodeId>| {
            Vec::from_iter(nodes.into_iter().map(|node| routes::name(&routes, node)))
        };
        let partition = |(id, extent): (usize, Extent)| {
            let lane = topic.partitions[id].lane;
            json!({
                "id": id,
                "leader": routes::address(&routes, lane, &call.session.listener).to_string(),
                "replicas": names(routes.replicas(lane)),
                "isr": names(routes.in_sync(lane)),
                "leo": extent.end,
                "hwm": extent.end,
            })
        };
        let settings = &topic.settings;
        let outline = json!({
        "status": "OK",
            "topic": topic.name,
            "definition": {
                "name": topic.name,
                "revision": topic.revision,
                "lifecycle_epoch": topic.lifecycle_epoch,
                "partitions": topic.partitions.len(),
                "replication_factor": routes.copies(),
                "idempotent": settings.idempotent,
                "event_sourcing": settings.event_sourcing,
                "aggregate_replay": settings.aggregate_replay,
                "policy": {
                    "cleanup_policy": settings.cleanup_policy.as_str(),
                    "partitioner": settings.partitioner.as_str(),
                    "auth_policy": settings.auth_policy.as_str(),
                },
            },
            "partitions": [],
        });
        let partitions = extents.into_iter().enumerate().map(partition);
        Payload::new(&call)
            .json_reply(&outline, "partitions", partitions)
            .await
    })
}

pub(super) fn describe_fully(call: &Call, fields: Fields<'_, '_>) -> Handled {
    query(call, fields, full_description)
}

async fn full_description(call: Call, topic: TopicHandle<Describe>) -> Result<Reply, Refusal> {
    let details = call.send(DescribeTopic { topic: &topic }).await?;
    let routes = call.session.caller.routes();
    let setting = |it: TopicSetting| SettingDescription {
        name: it.name,
        value: it.value,
        is_default: it.is_default,
    };
    let numbers = |nodes: Vec<NodeId>| nodes.into_iter().map(|node| node.0).collect();
    let partition = |(partition, PartitionDetails { lane, core, extent })| {
        let leader = routes.leader_id(lane);
        PartitionDescription {
            partition,
            lane: lane.0,
            core: routes.leads(lane).then_some(core as u32),
            leader: leader.map(|node| node.0),
            replicas: numbers(routes.replicas(lane)),
            in_sync: numbers(routes.in_sync(lane)),
            earliest: extent.start.0,
            end: extent.end.0,
            bytes: extent.bytes(),
        }
    };
    let description = TopicDescription {
        name: topic.name.clone(),
        id: instance_id(&topic),
        revision: topic.revision,
        lifecycle_epoch: topic.lifecycle_epoch,
        settings: details.settings.into_iter().map(setting).collect(),
        partitions: Vec::new(),
    };
    let partitions = (0..).zip(details.partitions).map(partition);
    Payload::new(&call)
        .json_reply(&description, "partitions", partitions)
        .await
}

async fn extents(
    call: &Call,
    topic: &TopicHandle<Describe>,
    partitions: Range<i64>,
) -> Result<Vec<Extent>, Error> {
    let routing = Routing::Forward;
    call.send(ListOffsets {
        topic,
        partitions,
        routing,
    })
    .await
}

fn instance_id(topic: &TopicHandle<Describe>) -> String {
    format!("{:032x}", topic.uuid())
}

fn write_definition(call: &Call, line: &mut OkWriter<'_>, topic: &Topic) {
    line.field("revision", topic.revision);
    line.field("replication_factor", call.session.caller.routes().copies());
    for name in [
        "idempotent",
        "event_sourcing",
        "cleanup_policy",
        "partitioner",
        "auth_policy",
        "read_acl",
        "write_acl",
    ] {
        line.field(name, topic.settings.show(name, None));
    }
    let hours = match topic.settings.retention {
        Retention::Millis(retention_ms) => retention_ms.div_ceil(3_600_000),
        Retention::Inherited | Retention::Forever => 0,
    };
    line.field("retention_hours", hours);
    line.field(
        "retention_bytes",
        topic.settings.retention_bytes.unwrap_or(0),
    );
    line.field("lifecycle_epoch", topic.lifecycle_epoch);
}

fn write_in_sync(line: &mut OkWriter<'_>, made: &TopicChanged) {
    let given = made.topic.given.get("min_in_sync_replicas");
    line.field(
        "min_in_sync_replicas",
        given.map_or("default", String::as_str),
    );
    line.field("effective_min_in_sync_replicas", made.copies_min);
}
