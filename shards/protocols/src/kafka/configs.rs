//! AlterConfigs and IncrementalAlterConfigs. What each name means is in
//! [`millrace_state::kafka_configs`].

use std::collections::BTreeSet;

use kafka_protocol::messages::incremental_alter_configs_request::AlterableConfig;
use kafka_protocol::messages::{
    AlterConfigsRequest, AlterConfigsResponse, IncrementalAlterConfigsRequest,
    IncrementalAlterConfigsResponse, alter_configs_response, incremental_alter_configs_response,
};
use millrace_broker::api::{DescribeConfigs, DescribeTopicConfigs};
use millrace_state::kafka_configs::{self, Config, Type};
use millrace_state::settings::VALUE_BYTES_MAX;
use millrace_state::topics::{Expect, TopicChange};

use super::call::Call;
use super::errors::{Code, Refusal};
use super::topic_change::{self, Batch};

/// Changes to one topic at once: far more than it has configs.
const CHANGES_MAX: usize = 256;

pub(super) const TOPIC: i8 = 2;

type Setting = (String, String);

async fn of_topic(call: &Call, name: &str) -> Result<Vec<Config>, Refusal> {
    let topic = &call.topic::<DescribeConfigs>(name)?.to_describe();
    Ok(call.send(DescribeTopicConfigs { topic }).await?)
}

/// Kafka's number for where a topic's config comes from.
pub(super) fn source(config: &Config) -> i8 {
    let (topic, default) = (1, 5);
    if config.is_given { topic } else { default }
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
