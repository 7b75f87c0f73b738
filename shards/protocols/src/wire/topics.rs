//! The topic commands: the protocol's own, and ours that carry settings.

use std::sync::Arc;

use millrace_broker::api::{Routing, copies_min};
use millrace_state::cluster::Address;
use millrace_state::partitions::Extent;
use millrace_state::settings::{self, Retention};
use millrace_state::topics::{Expect, Plan, TopicChange};
use millrace_state::{Error, LaneId, NodeId, Operation, Placement, Topic, TopicId, kafka_configs};
use millrace_wire::v2::extension::{
    self, PartitionDescription, SettingDescription, TopicDescription,
};
use millrace_wire::v2::{Command, Fields, OkWriter, Request, TypedError};
use serde_json::json;

use super::errors::Refusal;
use super::{Call, routes};
use crate::connection::{Reply, Step};

/// Makes a change, and replies as `answer` says.
fn change<F: Future<Output = Result<Reply, Refusal>> + 'static>(
    call: &Call,
    name: &str,
    change: TopicChange,
    answer: impl FnOnce(Call, Result<Plan, Error>) -> F + 'static,
) -> Result<Step, Refusal> {
    // Long enough to be refused as a name, and short enough to queue.
    let name: String = name.chars().take(256).collect();
    Ok(Step::Barrier(call.run(|call| async move {
        check_unread(&call, &name, &change).await?;
        let made = millrace_broker::services::catalog::change_topic(
            &(call.session.shard),
            call.session.principal(),
            &name,
            change,
        )
        .await;
        answer(call, made).await
    })))
}

/// Refuses to delete or truncate a topic that a group's members are reading, or that a
/// transaction has joined. One that joins between this check and the change is treated as after a
/// Kafka deletion, which never waits.
async fn check_unread(call: &Call, name: &str, change: &TopicChange) -> Result<(), Refusal> {
    let shard = &call.session.shard;
    let code = match change {
        TopicChange::Define { .. } | TopicChange::Access { .. } => return Ok(()),
        TopicChange::Truncate { .. } => "topic_truncate_blocked",
        TopicChange::Delete => "topic_delete_blocked",
    };
    // Other refusals come first, and so does the receipt for a retry.
    let plan = shard
        .current_catalog()
        .await?
        .plan(name, change, shard.options.partitions_max);
    if !plan.is_ok_and(|plan| plan.entry.is_some()) {
        return Ok(());
    }
    if let Ok(topic) = shard.catalog().topic(name)
        && let Some(hold) = shard
            .service::<millrace_broker::services::transactions::Transactions>()
            .open_in_topic(topic)
            .await?
            .first()
    {
        let error = TypedError::new(code)
            .with("topic", name)
            .with("transactional_id", &hold.id);
        return Err(error
            .with_reason("an unfinished transaction touches the topic")
            .into());
    }
    if let Some(group) = millrace_broker::services::groups::live_group_on(shard, name).await? {
        let error = TypedError::new(code)
            .with("topic", name)
            .with("group", group);
        return Err(error
            .with_reason("a group on the topic has live members")
            .into());
    }
    Ok(())
}

/// Looks the topic up now, and runs `answer` once the requests before this one are answered.
fn query<F: Future<Output = Result<Reply, Refusal>> + 'static>(
    call: &Call,
    fields: Fields<'_, '_>,
    answer: impl FnOnce(Call, Arc<Topic>) -> F + 'static,
) -> Result<Step, Refusal> {
    let topic = call
        .session
        .shard
        .catalog()
        .topic(fields.required_text("topic")?)?
        .clone();
    match call.command {
        Command::DESCRIBE_TOPIC | Command::LOCATE_TOPIC => {
            call.session.authorize_description(&topic)?
        }
        _ if call.session.has_authentication() => {
            call.session.authorize(&topic, Operation::Read)?
        }
        _ => {}
    }
    Ok(Step::Query(
        call.run(|call| async move { answer(call, topic).await }),
    ))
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

pub(super) fn create(call: &Call, request: &Request<'_>) -> Result<Step, Refusal> {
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
        let topic = made?.topic;
        Ok(call.line(|line| {
            line.field("topic", &topic.name)
                .field("partitions", topic.partitions.len());
            write_definition(&call, line, &topic);
            write_in_sync(&call, line, &topic);
            line.field("instance_id", instance_id(&call, topic.id));
        }))
    })
}

pub(super) fn alter_config(call: &Call, request: &Request<'_>) -> Result<Step, Refusal> {
    let fields = request.fields(call.command);
    let name = fields.required_text("topic")?;
    fields.required_text("min_in_sync_replicas")?;
    let define = TopicChange::Define {
        expect: Expect::Present,
        partitions: None,
        settings: given_settings(call, request)?,
    };
    change(call, name, define, async |call, made| {
        let topic = made?.topic;
        Ok(call.line(|line| write_in_sync(&call, line.field("topic", &topic.name), &topic)))
    })
}

/// CREATE_TOPIC and ALTER_TOPIC.
pub(super) fn define(call: &Call, request: &Request<'_>) -> Result<Step, Refusal> {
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

pub(super) fn delete(call: &Call, fields: Fields<'_, '_>) -> Result<Step, Refusal> {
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
pub(super) fn truncate(call: &Call, fields: Fields<'_, '_>) -> Result<Step, Refusal> {
    let name = fields.required_text("topic")?;
    let revision = Some(fields.required("expected_revision")?);
    let mut instance = None;
    if call.command == Command::TRUNCATE_INSTANCE {
        let expected = fields.required_text("expected_instance")?;
        let current = call.session.shard.catalog().topic(name)?.id;
        // No topic has id 0, so another instance's name gives a conflict.
        let matches = expected == instance_id(call, current);
        instance = Some(if matches { current } else { TopicId(0) });
    }
    change(
        call,
        name,
        TopicChange::Truncate { revision, instance },
        async move |call, made| {
            let Plan { topic, entry } = made?;
            Ok(call.line(|line| {
                line.field("topic", &topic.name).field("truncated", true);
                line.field("revision", topic.revision);
                line.field("lifecycle_epoch", topic.lifecycle_epoch);
                line.field("leo", 0).field("hwm", 0);
                if instance.is_some() {
                    line.field("instance_id", instance_id(&call, topic.id));
                    line.field("replayed", entry.is_none());
                }
            }))
        },
    )
}

pub(super) fn list(call: &Call) -> Step {
    Step::Query(call.run(async |call| {
        let catalog = call.session.shard.current_catalog().await?;
        let seen = catalog.topics().filter(|it| call.session.may_describe(it));
        let names: Vec<&str> = seen.map(|topic| topic.name.as_str()).collect();
        Ok(call.line(|line| {
            _ = line
                .field("count", names.len())
                .field("topics", names.join(","));
        }))
    }))
}

pub(super) fn list_offsets(call: &Call, fields: Fields<'_, '_>) -> Result<Step, Refusal> {
    let only: Option<i64> = fields.optional("partition")?;
    query(call, fields, async move |call, topic| {
        let one = only.map(|number| topic.partition(number)).transpose()?;
        let places = one
            .as_ref()
            .map_or(&topic.partitions[..], std::slice::from_ref);
        let entry = |(number, extent): (i64, Extent)| {
            let (start, stable, end) = (extent.start, extent.stable_end(), extent.end);
            format!("P{number}:earliest={start}:latest={stable}:leo={end}:hwm={end}")
        };
        let extents = extents(&call, &topic, places).await?;
        let offsets: Vec<String> = (only.unwrap_or(0)..).zip(extents).map(entry).collect();
        Ok(call.line(|line| {
            line.field("topic", &topic.name)
                .field("partitions", offsets.len());
            line.field("offsets", offsets.join(","));
        }))
    })
}

pub(super) fn metadata(
    call: &Call,
    fields: Fields<'_, '_>,
    advertised: &Arc<Address>,
) -> Result<Step, Refusal> {
    let own = advertised.clone();
    query(call, fields, async move |call, topic| {
        let (shard, routes) = (&call.session.shard, call.session.shard.routes());
        let each = |value: &dyn Fn(LaneId) -> String| {
            Vec::from_iter(topic.partitions.iter().map(|place| value(place.lane))).join(",")
        };
        let epoch = |lane| match shard.context.is_clustered() {
            true => routes.cluster_status.term(lane).to_string(),
            false => "0".into(),
        };
        Ok(call.line(|line| {
            line.field("topic", &topic.name)
                .field("partitions", topic.partitions.len());
            line.field(
                "leaders",
                each(&|lane| routes::address(&routes, lane, &own).to_string()),
            );
            line.field("epochs", each(&epoch));
            write_definition(&call, line, &topic);
            line.field("instance_id", instance_id(&call, topic.id));
            if shard.context.is_clustered() {
                routes::write_nodes(line, &routes);
            }
            if shard.context.is_clustered() && call.command == Command::LOCATE_TOPIC {
                let places = topic.partitions.iter().enumerate();
                let leaderless = places.filter(|(_, place)| routes.leader(place.lane).is_none());
                let numbers = Vec::from_iter(leaderless.map(|(number, _)| number.to_string()));
                line.field("leaderless", numbers.join(","));
            }
        }))
    })
}

pub(super) fn describe(
    call: &Call,
    fields: Fields<'_, '_>,
    advertised: &Arc<Address>,
) -> Result<Step, Refusal> {
    let own = advertised.clone();
    query(call, fields, async move |call, topic| {
        let extents = extents(&call, &topic, &topic.partitions).await?;
        let (shard, routes) = (&call.session.shard, call.session.shard.routes());
        let names = |nodes: Vec<NodeId>| {
            Vec::from_iter(nodes.into_iter().map(|node| routes::name(&routes, node)))
        };
        let partition = |(id, extent): (usize, Extent)| {
            let lane = topic.partitions[id].lane;
            json!({
                "id": id,
                "leader": routes::address(&routes, lane, &own).to_string(),
                "replicas": names(routes.replicas(lane)),
                "isr": names(routes.in_sync(lane)),
                "leo": extent.end,
                "hwm": extent.end,
            })
        };
        let settings = &topic.settings;
        Ok(call.json(&json!({
            "status": "OK",
            "topic": topic.name,
            "definition": {
                "name": topic.name,
                "revision": topic.revision,
                "lifecycle_epoch": topic.lifecycle_epoch,
                "partitions": topic.partitions.len(),
                "replication_factor": shard.catalog().cluster().copies(),
                "idempotent": settings.idempotent,
                "event_sourcing": settings.event_sourcing,
                "aggregate_replay": settings.aggregate_replay,
                "policy": {
                    "cleanup_policy": settings.cleanup_policy.as_str(),
                    "partitioner": settings.partitioner.as_str(),
                    "auth_policy": settings.auth_policy.as_str(),
                },
            },
            "partitions": extents.into_iter().enumerate().map(partition).collect::<Vec<_>>(),
        })))
    })
}

pub(super) fn describe_fully(call: &Call, fields: Fields<'_, '_>) -> Result<Step, Refusal> {
    query(call, fields, full_description)
}

async fn full_description(call: Call, topic: Arc<Topic>) -> Result<Reply, Refusal> {
    let shard = &call.session.shard;
    let setting = |name: &str| SettingDescription {
        name: name.into(),
        value: (shard.catalog()).show(&topic, name, shard.options.retention_default),
        is_default: name == "replication_factor" || !topic.given.contains_key(name),
    };
    let kafka_configs =
        (topic.given.iter()).filter(|(name, _)| !settings::NAMES.contains(&name.as_str()));
    let sizes = shard.options.kafka_sizes(&topic.settings);
    let kafka_config = |(name, value): (&String, &String)| SettingDescription {
        name: name.clone(),
        value: match name.as_str() {
            kafka_configs::BATCH_BYTES_MAX => sizes.batch_bytes_max.to_string(),
            _ => value.clone(),
        },
        is_default: false,
    };
    let extents = extents(&call, &topic, &topic.partitions).await?;
    let routes = shard.routes();
    let numbers = |nodes: Vec<NodeId>| nodes.into_iter().map(|node| node.0).collect();
    let partition = |(partition, (place, extent)): (u32, (&Placement, Extent))| {
        let (lane, leader) = (place.lane, routes.cluster_status.leader(place.lane));
        let core = shard.options.cores[shard.owner(lane)] as u32;
        PartitionDescription {
            partition,
            lane: lane.0,
            core: (leader == Some(routes.own)).then_some(core),
            leader: leader.map(|node| node.0),
            replicas: numbers(routes.replicas(lane)),
            in_sync: numbers(routes.in_sync(lane)),
            earliest: extent.start,
            end: extent.end,
            bytes: extent.bytes(),
        }
    };
    let description = TopicDescription {
        name: topic.name.clone(),
        id: instance_id(&call, topic.id),
        revision: topic.revision,
        lifecycle_epoch: topic.lifecycle_epoch,
        settings: (settings::NAMES.map(setting).into_iter())
            .chain(kafka_configs.map(kafka_config))
            .collect(),
        partitions: (0..)
            .zip(topic.partitions.iter().zip(extents))
            .map(partition)
            .collect(),
    };
    Ok(call.ok(|out| description.encode(out)))
}

async fn extents(call: &Call, topic: &Topic, places: &[Placement]) -> Result<Vec<Extent>, Refusal> {
    let shard = &call.session.shard;
    let extents: Result<_, Error> =
        millrace_broker::services::records::extents(&shard, places, Routing::Forward)
            .await
            .into_iter()
            .collect();
    extents.map_err(|error| Refusal::from_lane(shard, &topic.name, error))
}

fn instance_id(call: &Call, topic: TopicId) -> String {
    format!("{:032x}", call.session.shard.topic_uuid(topic))
}

fn write_definition(call: &Call, line: &mut OkWriter<'_>, topic: &Topic) {
    let catalog = call.session.shard.catalog();
    line.field("revision", topic.revision);
    for name in [
        "replication_factor",
        "idempotent",
        "event_sourcing",
        "cleanup_policy",
        "partitioner",
        "auth_policy",
        "read_acl",
        "write_acl",
    ] {
        line.field(name, catalog.show(topic, name, None));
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

fn write_in_sync(call: &Call, line: &mut OkWriter<'_>, topic: &Topic) {
    let given = topic.given.get("min_in_sync_replicas");
    line.field(
        "min_in_sync_replicas",
        given.map_or("default", String::as_str),
    );
    line.field(
        "effective_min_in_sync_replicas",
        copies_min(&call.session.shard, topic),
    );
}
