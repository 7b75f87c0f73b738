//! Topic settings under Kafka's config names, as Kafka's admin requests read and change them.

use std::time::Duration;

use crate::definition::Topic;
use crate::settings::kafka::CONFIGS;
use crate::settings::kafka::Meaning::{self, Added, Alias, Only, Stored, Widened};
use crate::settings::{self, CleanupPolicy, Settings};

pub use crate::settings::kafka::{
    BATCH_BYTES_MAX, PROTOCOL, Type, before_protocol, change, names, resets,
};

/// Kafka 4 refuses these, so they are described only where they were given.
const DROPPED: [&str; 3] = [
    "message.downconversion.enable",
    "message.format.version",
    "message.timestamp.difference.max.ms",
];

/// One config of a topic, as Kafka clients see it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Config {
    pub name: &'static str,
    pub value: String,
    pub kind: Type,
    /// Whether it was set for this topic.
    pub is_given: bool,
}

/// What the broker's configuration decides for a topic.
#[derive(Clone, Copy, Debug)]
pub struct Inherited {
    pub retention: Option<Duration>,
    /// The limit that is in effect for the topic.
    pub batch_bytes_max: usize,
}

/// Every Kafka config of `topic`, then those of our own settings that were given and have no
/// Kafka name.
pub fn describe(topic: &Topic, inherited: Inherited) -> impl Iterator<Item = Config> {
    let (settings, given) = (&topic.settings, &topic.given);
    let kafka = CONFIGS.iter().map(move |&(name, values, meaning)| {
        let (stored_as, value) = match meaning {
            Alias(ours) => (ours, show_alias(settings, ours, inherited)),
            _ if name == BATCH_BYTES_MAX => (name, inherited.batch_bytes_max.to_string()),
            Stored(default) | Widened(default) | Added(default) | Only(default) => {
                (name, given.get(name).map_or(default, |value| value).into())
            }
        };
        Config {
            name,
            value,
            kind: values.kind(),
            is_given: given.contains_key(stored_as),
        }
    });
    let has_kafka_form = |name: &str| name == "replication_factor" || alias_of(name).is_some();
    let ours = settings::NAMES.into_iter().filter_map(move |name| {
        let value = given.get(name).filter(|_| !has_kafka_form(name))?;
        Some(Config {
            name,
            value: value.clone(),
            kind: Type::String,
            is_given: true,
        })
    });
    (kafka.filter(|config| config.is_given || !DROPPED.contains(&config.name))).chain(ours)
}

fn show_alias(settings: &Settings, ours: &str, inherited: Inherited) -> String {
    let limit = |limit: Option<u64>| limit.map_or("-1".into(), |limit| limit.to_string());
    match (ours, settings.cleanup_policy) {
        ("retention", _) => limit(settings.retention.effective_ms(inherited.retention)),
        ("retention_bytes", _) => limit(settings.retention_bytes),
        ("tombstone_retention", _) => settings.tombstone_retention_ms.to_string(),
        ("cleanup_policy", CleanupPolicy::Both) => "compact,delete".into(),
        ("cleanup_policy", CleanupPolicy::None) => String::new(),
        _ => settings.show(ours, inherited.retention),
    }
}

fn alias_of(setting: &str) -> Option<&'static str> {
    let names = |config: &&(_, _, Meaning)| matches!(config.2, Alias(ours) if ours == setting);
    CONFIGS.iter().find(names).map(|config| config.0)
}
