//! CreateTopics, DeleteTopics and CreatePartitions. A request's topics are changed in batches.

use std::collections::BTreeMap;

use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::create_partitions_response::CreatePartitionsTopicResult;
use kafka_protocol::messages::create_topics_request::{CreatableReplicaAssignment, CreatableTopic};
use kafka_protocol::messages::create_topics_response::{
    CreatableTopicConfigs, CreatableTopicResult,
};
use kafka_protocol::messages::delete_topics_response::DeletableTopicResult;
use kafka_protocol::messages::{
    BrokerId, CreatePartitionsRequest, CreatePartitionsResponse, CreateTopicsRequest,
    CreateTopicsResponse, DeleteTopicsRequest, DeleteTopicsResponse, TopicName,
};
use millrace_broker::api::{Alter, Describe, DescribeTopicConfigs, TopicHandle};
use millrace_model::acl::AclOperation;
use millrace_model::topic::is_valid_topic_name;
use millrace_runtime::pace;
use millrace_state::Error;
use millrace_state::topics::{Expect, TopicChange};
use uuid::Uuid;

use super::call::Call;
use super::configs;
use super::errors::{Code, Refusal};
use super::listing::Listing;
use super::text::text;
use super::topic_change::{Batch, refuse};
use crate::connection::Reply;

/// The configs in one CreateTopics reply: those of over 5,000 topics, in about 10 MB.
const CONFIGS_MAX: usize = 250_000;

/// Refuses the names that a request has more than once, as Kafka does.
async fn repeats<'a>(
    names: impl Iterator<Item = &'a TopicName>,
) -> impl Fn(&TopicName) -> Result<(), Refusal> {
    let mut repeated = BTreeMap::new();
    for name in names {
        repeated
            .entry(name)
            .and_modify(|seen| *seen = true)
            .or_insert(false);
        pace().await;
    }
    move |name| match repeated.get(name) {
        Some(true) => Err(Refusal::new(
            Code::InvalidRequest,
            "the topic is named twice",
        )),
        _ => Ok(()),
    }
}

async fn check_placement<'a>(
    call: &Call,
    assigned: impl Iterator<Item = &'a [BrokerId]>,
) -> Result<(), Refusal> {
    for nodes in assigned {
        if !call.brokers().would_place_on(nodes) {
            let reason = "Millrace places partitions itself; give only their count";
            return Err(Refusal::new(Code::InvalidReplicaAssignment, reason));
        }
        pace().await;
    }
    Ok(())
}

pub(super) async fn create(call: Call, request: CreateTopicsRequest) -> Reply {
    let check_once = repeats(request.topics.iter().map(|topic| &topic.name)).await;
    let mut count_left = CONFIGS_MAX;
    let mut results = Listing::new(&call);
    for topics in request.topics.chunks(Batch::TOPICS) {
        let mut batch = Batch::default();
        for asked in topics {
            let define = match check_once(&asked.name) {
                Ok(()) => match definition(&call, asked).await {
                    Err(refusal) => Err(refuse(&call, &asked.name, Expect::Absent, refusal).await),
                    define => define,
                },
                Err(refusal) => Err(refusal),
            };
            batch.add(&asked.name, define).await;
        }
        for (asked, created) in topics
            .iter()
            .zip(batch.send(&call, request.validate_only).await)
        {
            let mut result = CreatableTopicResult::default().with_name(asked.name.clone());
            if let Ok(topic) = &created {
                if !request.validate_only {
                    result.topic_id = Uuid::from_u128(topic.uuid());
                }
                result.num_partitions = topic.partitions.len() as i32;
                let copies = call.brokers().replicas(topic.partitions[0].lane).all.len();
                result.replication_factor = copies as i16;
                let allowed = call.session.caller.operations_on(topic);
                if allowed.has(AclOperation::DescribeConfigs) {
                    let configs = created_configs(&call, topic, count_left).await;
                    count_left -= result.configs.insert(configs).len();
                } else if call.version >= 5 {
                    result.topic_config_error_code = Code::TopicAuthorizationFailed.code();
                }
            }
            (result.error_code, result.error_message) = call.outcome(created);
            results.push_leaf(result).await;
        }
    }
    results.reply(CreateTopicsResponse::default(), |it| &mut it.topics)
}

async fn created_configs(
    call: &Call,
    topic: &TopicHandle<Describe>,
    count_max: usize,
) -> Vec<CreatableTopicConfigs> {
    // Before version 5 the reply has no field for them.
    if count_max == 0 || call.version < 5 {
        return Vec::new();
    }
    let configs = call
        .send(DescribeTopicConfigs { topic })
        .await
        .unwrap_or_default();
    let described = configs.into_iter().take(count_max).map(|config| {
        CreatableTopicConfigs::default()
            .with_name(config.name.into())
            .with_config_source(configs::source(&config))
            .with_value(Some(text(config.value)))
    });
    described.collect()
}

async fn definition(call: &Call, asked: &CreatableTopic) -> Result<TopicChange, Refusal> {
    let mut partitions = match asked.num_partitions {
        -1 => None,
        count @ 1.. => Some(count as u32),
        _ => return Err(Error::TooFewPartitions { minimum: 1 }.into()),
    };
    if !asked.assignments.is_empty() {
        if partitions.is_some() || asked.replication_factor != -1 {
            let reason = "give either assignments or counts";
            return Err(Refusal::new(Code::InvalidRequest, reason));
        }
        let assignments = asked.assignments.iter();
        let mut is_seen = vec![false; assignments.len()];
        let is_new = |one: &CreatableReplicaAssignment| {
            let seen = usize::try_from(one.partition_index)
                .ok()
                .and_then(|at| is_seen.get_mut(at));
            seen.is_some_and(|seen| !std::mem::replace(seen, true))
        };
        if !assignments.clone().all(is_new) {
            let reason = "partitions are numbered from 0 without gaps";
            return Err(Refusal::new(Code::InvalidReplicaAssignment, reason));
        }
        check_placement(call, assignments.map(|one| &one.broker_ids[..])).await?;
        partitions = Some(is_seen.len() as u32);
    }
    let given = asked.configs.iter();
    let mut settings = configs::gather(
        call,
        given.map(|config| configs::setting(&config.name, config.value.as_deref())),
    )?;
    if asked.replication_factor != -1 {
        let copies = asked.replication_factor.to_string();
        settings.push(("replication_factor".into(), copies));
    }
    Ok(TopicChange::Define {
        expect: Expect::Absent,
        partitions,
        settings,
    })
}

pub(super) async fn delete(call: Call, request: DeleteTopicsRequest) -> DeleteTopicsResponse {
    let by_name = request
        .topic_names
        .into_iter()
        .map(|name| (Some(name), Uuid::nil()));
    let by_either = request
        .topics
        .into_iter()
        .map(|topic| (topic.name, topic.topic_id));
    let mut results = Vec::new();
    let mut rest = by_name.chain(by_either).peekable();
    while rest.peek().is_some() {
        let topics = Vec::from_iter(rest.by_ref().take(Batch::TOPICS));
        let names = Vec::from_iter(
            topics
                .iter()
                .map(|(name, id)| name_to_delete(&call, name, *id)),
        );
        let mut batch = Batch::default();
        for name in &names {
            match name {
                Ok(name) => batch.add(name, Ok(TopicChange::Delete)).await,
                Err(refusal) => batch.add("", Err(refusal.clone())).await,
            }
        }
        for ((name, id), deleted) in topics.into_iter().zip(batch.send(&call, false).await) {
            let mut result = DeletableTopicResult::default()
                .with_name(name)
                .with_topic_id(id);
            if let Ok(topic) = &deleted {
                result.name = Some(TopicName(text(&topic.name)));
                result.topic_id = Uuid::from_u128(topic.uuid());
            }
            (result.error_code, result.error_message) = call.outcome(deleted);
            results.push(result);
            pace().await;
        }
    }
    DeleteTopicsResponse::default().with_responses(results)
}

fn name_to_delete(call: &Call, name: &Option<TopicName>, id: Uuid) -> Result<String, Refusal> {
    match name {
        Some(_) if !id.is_nil() => Err(Refusal::new(
            Code::InvalidRequest,
            "give a name or an id, not both",
        )),
        Some(name) if !is_valid_topic_name(name) => Err(Code::UnknownTopicOrPartition.into()),
        Some(name) => Ok(name.to_string()),
        None => call
            .topic_with_id::<Describe>(id)
            .map(|topic| topic.name.clone()),
    }
}

pub(super) async fn create_partitions(
    call: Call,
    request: CreatePartitionsRequest,
) -> CreatePartitionsResponse {
    let check_once = repeats(request.topics.iter().map(|topic| &topic.name)).await;
    let mut results = Vec::new();
    for topics in request.topics.chunks(Batch::TOPICS) {
        let mut batch = Batch::default();
        for asked in topics {
            let define = match check_once(&asked.name) {
                Ok(()) => added_partitions(&call, asked).await,
                Err(refusal) => Err(refusal),
            };
            batch.add(&asked.name, define).await;
        }
        for (asked, grown) in topics
            .iter()
            .zip(batch.send(&call, request.validate_only).await)
        {
            let mut result = CreatePartitionsTopicResult::default().with_name(asked.name.clone());
            (result.error_code, result.error_message) = call.outcome(grown);
            results.push(result);
            pace().await;
        }
    }
    CreatePartitionsResponse::default().with_results(results)
}

async fn added_partitions(
    call: &Call,
    asked: &CreatePartitionsTopic,
) -> Result<TopicChange, Refusal> {
    let topic = call.topic::<Alter>(&asked.name)?;
    let existing = topic.partitions.len() as u32;
    let count = u32::try_from(asked.count)
        .ok()
        .filter(|count| *count > existing);
    let count = count.ok_or(Error::TooFewPartitions {
        minimum: existing + 1,
    })?;
    // Some clients send an empty list for none.
    if let Some(assignments) = asked.assignments.as_ref().filter(|all| !all.is_empty()) {
        if assignments.len() != (count - existing) as usize {
            let reason = "each new partition needs one assignment";
            return Err(Refusal::new(Code::InvalidReplicaAssignment, reason));
        }
        check_placement(call, assignments.iter().map(|one| &one.broker_ids[..])).await?;
    }
    Ok(TopicChange::Define {
        expect: Expect::Present,
        partitions: Some(count),
        settings: Vec::new(),
    })
}
