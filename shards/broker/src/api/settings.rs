//! The settings of topics and of this broker, as they are in effect.

use std::rc::Rc;
use std::time::Duration;

use millrace_model::acl::{AclOperation, ResourceType};
use millrace_runtime::pace;
use millrace_state::kafka_configs::{self, Config, Inherited};
use millrace_state::partitions::Extent;
use millrace_state::{Error, LaneId, Topic, settings};

use super::access::{Access, Names, Need};
use super::handles::{Describe, TopicHandle};
use super::request::Request;
use super::scope::Scope;
use crate::routing::{Router, Routing};
use crate::services::records::extents;

/// A partition's details, and their encoding.
const PARTITION_BYTES: usize = 256;

/// Asks for the state of a topic's partitions, and for its settings if the caller may see those.
pub struct DescribeTopic<'a> {
    pub topic: &'a TopicHandle<Describe>,
}

pub struct TopicDetails {
    /// All of Millrace's own, then the Kafka configs that were given.
    pub settings: Vec<TopicSetting>,
    pub partitions: Vec<PartitionDetails>,
}

pub struct TopicSetting {
    pub name: String,
    pub value: String,
    pub is_default: bool,
}

pub struct PartitionDetails {
    pub lane: LaneId,
    /// The core that runs this node's replica of the lane, if it has one.
    pub core: usize,
    pub extent: Extent,
}

impl Request for DescribeTopic<'_> {
    const ACCESS: Access = Access::needs(&[Need::some_topic(AclOperation::Describe)
        .or(&[AclOperation::Create, AclOperation::AlterConfigs])]);
    type Reply = TopicDetails;
    type Error = Error;

    fn cost(&self, _: &Scope) -> usize {
        self.topic.partitions.len() * PARTITION_BYTES
    }

    async fn run(self, scope: &Rc<Scope>) -> Result<TopicDetails, Error> {
        let (router, topic) = (&scope.router, self.topic);
        let extents = extents(router, &topic.partitions, Routing::Forward).await;
        let mut partitions = Vec::with_capacity(extents.len());
        for (place, extent) in topic.partitions.iter().zip(extents) {
            partitions.push(PartitionDetails {
                lane: place.lane,
                core: router.options.cores[router.owner(place.lane)],
                extent: extent.map_err(|error| topic.explain(scope, error))?,
            });
            pace().await;
        }
        Ok(TopicDetails {
            partitions,
            settings: match scope.may_on(
                ResourceType::Topic,
                &topic.name,
                AclOperation::DescribeConfigs,
            ) {
                true => settings_of(router, topic),
                false => Vec::new(),
            },
        })
    }
}

fn settings_of(router: &Router, topic: &Topic) -> Vec<TopicSetting> {
    let (catalog, options) = (router.catalog(), &router.options);
    let own = settings::NAMES.map(|name| TopicSetting {
        name: name.into(),
        value: catalog.show(topic, name, options.retention_default),
        is_default: name == "replication_factor" || !topic.given.contains_key(name),
    });
    let given = (topic.given.iter()).filter(|(name, _)| !settings::NAMES.contains(&name.as_str()));
    let kafka = given.map(|(name, value)| TopicSetting {
        name: name.clone(),
        value: match name.as_str() {
            kafka_configs::BATCH_BYTES_MAX => options
                .kafka_sizes(&topic.settings)
                .batch_bytes_max
                .to_string(),
            _ => value.clone(),
        },
        is_default: false,
    });
    own.into_iter().chain(kafka).collect()
}

/// Asks for a topic's settings under the names of Kafka's configs.
pub struct DescribeTopicConfigs<'a> {
    pub topic: &'a TopicHandle<Describe>,
}

impl Request for DescribeTopicConfigs<'_> {
    const ACCESS: Access = Access::needs(&[Need::some_topic(AclOperation::DescribeConfigs)]);
    type Reply = Vec<Config>;
    type Error = Error;

    async fn run(self, scope: &Rc<Scope>) -> Result<Vec<Config>, Error> {
        scope.authorize_name(
            ResourceType::Topic,
            &self.topic.name,
            AclOperation::DescribeConfigs,
        )?;
        let options = &scope.router.options;
        let inherited = Inherited {
            retention: options.retention_default,
            batch_bytes_max: options.kafka_sizes(&self.topic.settings).batch_bytes_max,
        };
        Ok(kafka_configs::describe(self.topic, inherited).collect())
    }
}

/// Asks for the parts of this node's configuration that clients may see.
pub struct DescribeBroker;

pub struct BrokerSettings {
    /// Whether Kafka's Metadata may create the topics that it names.
    pub auto_creates_topics: bool,
    pub idle_timeout: Duration,
    /// `None` keeps records for ever.
    pub retention_default: Option<Duration>,
    pub batch_bytes_max: usize,
    pub producer_expiry: Duration,
    pub transaction_timeout_max: Duration,
}

impl Request for DescribeBroker {
    const ACCESS: Access = Access::LOGIN;
    type Reply = BrokerSettings;
    type Error = Error;

    async fn run(self, scope: &Rc<Scope>) -> Result<BrokerSettings, Error> {
        // These are mostly the defaults of topics' configs, which show them too.
        let operation = AclOperation::DescribeConfigs;
        if !scope.rights().on_some(ResourceType::Topic).has(operation) {
            scope.admit_to_some(&[Need::cluster(operation)], Names::default)?;
        }
        let options = &scope.router.options;
        Ok(BrokerSettings {
            auto_creates_topics: options.kafka_auto_create_topics,
            idle_timeout: options.idle_timeout,
            retention_default: options.retention_default,
            batch_bytes_max: options.record_frame_bytes(),
            producer_expiry: options.producer_expiry,
            transaction_timeout_max: options.transaction_timeout_max,
        })
    }
}
