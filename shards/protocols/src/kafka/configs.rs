//! DescribeConfigs, AlterConfigs and IncrementalAlterConfigs. What each name means is in
//! [`millrace_state::kafka_configs`].

use std::collections::BTreeSet;

use futures_lite::future::yield_now;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_configs_response::{
    DescribeConfigsResourceResult, DescribeConfigsResult, DescribeConfigsSynonym,
};
use kafka_protocol::messages::incremental_alter_configs_request::AlterableConfig;
use kafka_protocol::messages::{
    AlterConfigsRequest, AlterConfigsResponse, DescribeConfigsRequest, DescribeConfigsResponse,
    IncrementalAlterConfigsRequest, IncrementalAlterConfigsResponse, alter_configs_response,
    incremental_alter_configs_response,
};
use millrace_broker::api::{DescribeBroker, DescribeTopicConfigs};
use millrace_state::kafka_configs::{self, Config, Type};
use millrace_state::settings::VALUE_BYTES_MAX;
use millrace_state::topics::{Expect, PARTITIONS_DEFAULT, TopicChange};

use super::call::Call;
use super::errors::{Code, Refusal};
use super::text::text;
use super::topic_change::{self, Batch};

/// The configs in one reply: all those of about 2,000 topics.
pub(super) const DESCRIBED_MAX: usize = 80_000;
/// A value counts as one more config for each so many bytes.
const VALUE_STEP_BYTES: usize = 64;
/// Changes to one topic at once: far more than it has configs.
const CHANGES_MAX: usize = 256;

const TOPIC: i8 = 2;
const BROKER: i8 = 4;

type Setting = (String, String);

async fn of_topic(call: &Call, name: &str) -> Result<Vec<Config>, Refusal> {
    let topic = &call.topic(name)?;
    Ok(call.send(DescribeTopicConfigs { topic }).await?)
}

/// Kafka's number for where a topic's config comes from.
pub(super) fn source(config: &Config) -> i8 {
    let (topic, default) = (1, 5);
    if config.is_given { topic } else { default }
}

/// The broker configs that clients and tools look for.
#[rustfmt::skip]
async fn of_broker(call: &Call) -> Result<Vec<Config>, Refusal> {
    let (broker, routes) = (call.send(DescribeBroker).await?, call.session.caller.routes());
    let node = routes.own();
    let retention_ms = broker.retention_default.map_or(-1, |retention| retention.as_millis() as i64);
    let configs = [
        ("auto.create.topics.enable", Type::Boolean, broker.auto_creates_topics.to_string()),
        ("broker.id", Type::Int, node.0.to_string()),
        ("compression.type", Type::String, "producer".into()),
        ("connections.max.idle.ms", Type::Long, broker.idle_timeout.as_millis().to_string()),
        ("default.replication.factor", Type::Int, routes.copies().to_string()),
        ("delete.topic.enable", Type::Boolean, "true".into()),
        ("log.cleanup.policy", Type::List, "delete".into()),
        ("log.message.timestamp.type", Type::String, "CreateTime".into()),
        ("log.retention.bytes", Type::Long, "-1".into()),
        ("log.retention.ms", Type::Long, retention_ms.to_string()),
        ("message.max.bytes", Type::Int, broker.batch_bytes_max.to_string()),
        ("node.id", Type::Int, node.0.to_string()),
        ("num.partitions", Type::Int, PARTITIONS_DEFAULT.to_string()),
        ("producer.id.expiration.ms", Type::Long, broker.producer_expiry.as_millis().to_string()),
        ("transaction.max.timeout.ms", Type::Int, broker.transaction_timeout_max.as_millis().to_string()),
    ];
    Ok(configs.map(|(name, kind, value)| Config { name, value, kind, is_given: false }).into())
}

pub(super) async fn describe(
    call: Call,
    request: DescribeConfigsRequest,
) -> DescribeConfigsResponse {
    let mut count_left = DESCRIBED_MAX;
    let mut results = Vec::new();
    for asked in request.resources {
        yield_now().await;
        let found = find(&call, &asked, &mut count_left).await;
        let entry = |config: Config| {
            let (source, value) = (source(&config), Some(text(config.value)));
            let synonym = request.include_synonyms.then(|| {
                DescribeConfigsSynonym::default()
                    .with_name(config.name.into())
                    .with_value(value.clone())
                    .with_source(source)
            });
            DescribeConfigsResourceResult::default()
                .with_name(config.name.into())
                .with_value(value)
                .with_read_only(asked.resource_type != TOPIC)
                .with_is_default(call.version == 0 && !config.is_given)
                .with_config_source(source)
                .with_synonyms(synonym.into_iter().collect())
                .with_config_type(config.kind as i8)
                .with_documentation(None)
        };
        let mut result = DescribeConfigsResult::default();
        let found = found.map(|found| result.configs = found.into_iter().map(entry).collect());
        (result.error_code, result.error_message) = call.outcome(found);
        result.resource_type = asked.resource_type;
        results.push(result.with_resource_name(asked.resource_name));
    }
    DescribeConfigsResponse::default().with_results(results)
}

async fn find(
    call: &Call,
    asked: &DescribeConfigsResource,
    count_left: &mut usize,
) -> Result<Vec<Config>, Refusal> {
    if *count_left == 0 {
        let reason = "too many configs for one reply; ask for fewer topics at once";
        return Err(Refusal::new(Code::PolicyViolation, reason));
    }
    let name = asked.resource_name.as_str();
    let mut configs = match asked.resource_type {
        TOPIC => of_topic(call, name).await?,
        // The defaults that were set for the whole cluster while it ran.
        BROKER if name.is_empty() => Vec::new(),
        BROKER if name == call.brokers().own().0.to_string() => of_broker(call).await?,
        _ => {
            let reason = "only topics and the broker that is asked have configs";
            return Err(Refusal::new(Code::InvalidRequest, reason));
        }
    };
    if let Some(keys) = asked
        .configuration_keys
        .as_ref()
        .filter(|keys| !keys.is_empty())
    {
        configs.retain(|config| keys.iter().any(|key| key == config.name));
    }
    let weight = |config: &Config| 1 + config.value.len() / VALUE_STEP_BYTES;
    *count_left = count_left.saturating_sub(configs.iter().map(weight).sum::<usize>().max(1));
    Ok(configs)
}

/// The change of settings that gives a config `value`, or with `None` its default.
pub(super) fn setting(name: &str, value: Option<&str>) -> Result<Setting, Refusal> {
    Ok(kafka_configs::change(name, value)?)
}

/// The changes for one topic, or the first reason why not.
pub(super) fn gather(
    call: &Call,
    settings: impl Iterator<Item = Result<Setting, Refusal>>,
) -> Result<Vec<Setting>, Refusal> {
    let mut settings: Vec<Setting> = settings.take(CHANGES_MAX + 1).collect::<Result<_, _>>()?;
    if settings.len() > CHANGES_MAX {
        return Err(Refusal::new(
            Code::InvalidRequest,
            "too many configs for one topic",
        ));
    }
    if call.session.caller.routes().protocol() < kafka_configs::PROTOCOL {
        settings = Vec::from_iter(
            settings
                .into_iter()
                .filter_map(kafka_configs::before_protocol),
        );
    }
    Ok(settings)
}

async fn alteration(
    call: &Call,
    (resource_type, name): (i8, &str),
    settings: impl Iterator<Item = Result<Setting, Refusal>>,
) -> Result<TopicChange, Refusal> {
    if resource_type != TOPIC {
        let reason =
            "only topics can be altered; a broker's settings are in its configuration file";
        return Err(Refusal::new(Code::InvalidRequest, reason));
    }
    let settings = match gather(call, settings) {
        Ok(settings) => settings,
        Err(refusal) => {
            return Err(topic_change::refuse(call, name, Expect::Present, refusal).await);
        }
    };
    Ok(TopicChange::Define {
        expect: Expect::Present,
        partitions: None,
        settings,
    })
}

/// AlterConfigs: the Kafka configs that are not named go back to their defaults.
pub(super) async fn replace(call: Call, request: AlterConfigsRequest) -> AlterConfigsResponse {
    let mut responses = Vec::new();
    for resources in request.resources.chunks(Batch::TOPICS) {
        let mut batch = Batch::default();
        for asked in resources {
            let name = asked.resource_name.as_str();
            let given = asked.configs.iter();
            let given = given.map(|config| setting(&config.name, config.value.as_deref()));
            let settings = kafka_configs::resets().map(Ok).chain(given);
            batch
                .add(
                    name,
                    alteration(&call, (asked.resource_type, name), settings).await,
                )
                .await;
        }
        for (asked, altered) in resources
            .iter()
            .zip(batch.send(&call, request.validate_only).await)
        {
            let mut response = alter_configs_response::AlterConfigsResourceResponse::default()
                .with_resource_type(asked.resource_type)
                .with_resource_name(asked.resource_name.clone());
            (response.error_code, response.error_message) = call.outcome(altered);
            responses.push(response);
        }
    }
    AlterConfigsResponse::default().with_responses(responses)
}

/// IncrementalAlterConfigs.
pub(super) async fn alter_incrementally(
    call: Call,
    request: IncrementalAlterConfigsRequest,
) -> IncrementalAlterConfigsResponse {
    let mut responses = Vec::new();
    for resources in request.resources.chunks(Batch::TOPICS) {
        let mut batch = Batch::default();
        for asked in resources {
            let name = asked.resource_name.as_str();
            let current = of_topic(&call, name).await;
            let settings = asked
                .configs
                .iter()
                .map(|config| incremental_change(&current, config));
            batch
                .add(
                    name,
                    alteration(&call, (asked.resource_type, name), settings).await,
                )
                .await;
        }
        for (asked, altered) in resources
            .iter()
            .zip(batch.send(&call, request.validate_only).await)
        {
            let mut response =
                incremental_alter_configs_response::AlterConfigsResourceResponse::default()
                    .with_resource_type(asked.resource_type)
                    .with_resource_name(asked.resource_name.clone());
            (response.error_code, response.error_message) = call.outcome(altered);
            responses.push(response);
        }
    }
    IncrementalAlterConfigsResponse::default().with_responses(responses)
}

/// `current` has the topic's configs before the request.
fn incremental_change(
    current: &Result<Vec<Config>, Refusal>,
    config: &AlterableConfig,
) -> Result<Setting, Refusal> {
    const SET: i8 = 0;
    const DELETE: i8 = 1;
    const APPEND: i8 = 2;
    const SUBTRACT: i8 = 3;
    let (name, operation) = (config.name.as_str(), config.config_operation);
    let value = match (operation, config.value.as_deref()) {
        (DELETE, _) => return setting(name, None),
        (SET, Some(value)) => return setting(name, Some(value)),
        (APPEND | SUBTRACT, Some(value)) => value,
        _ => {
            let reason = "an operation is unknown or lacks its value";
            return Err(Refusal::new(Code::InvalidRequest, reason));
        }
    };
    let list = current
        .as_ref()
        .map_err(Refusal::clone)?
        .iter()
        .find(|config| config.name == name && config.kind == Type::List)
        .ok_or_else(|| {
            Refusal::new(
                Code::InvalidConfig,
                "only a list can be added to or taken from",
            )
        })?;
    if value.len() > VALUE_BYTES_MAX {
        return Err(Refusal::new(Code::InvalidConfig, "the value is too long"));
    }
    let named: BTreeSet<&str> = value.split(',').map(str::trim).collect();
    let kept = list.value.split(',').filter(|item| !named.contains(item));
    let added = named.iter().copied().filter(|_| operation == APPEND);
    let items: Vec<&str> = kept.chain(added).filter(|item| !item.is_empty()).collect();
    setting(name, Some(&items.join(",")))
}
