//! Kafka's names for topic settings.
//!
//! A Kafka config is one of four things: another name for a setting of ours, a rule that is stored
//! under Kafka's name, a knob for machinery that we lack (stored and reported back), or a promise
//! that we cannot keep (refused unless it has its default value).

use std::time::Duration;

use crate::settings::{self, Compression, Given, Settings, invalid};
use crate::{Error, Topic};

/// Makes the broker stamp every record with the time of its arrival.
pub(crate) const TIMESTAMP_TYPE: &str = "message.timestamp.type";
/// Limits the batches of Kafka producers.
pub const BATCH_BYTES_MAX: &str = "max.message.bytes";
const LONG_MAX: &str = "9223372036854775807";

/// The type of a config's value, numbered as in Kafka's protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Type {
    Boolean = 1,
    String = 2,
    Int = 3,
    Long = 5,
    Double = 6,
    List = 7,
}

#[derive(Clone, Copy)]
enum Meaning {
    /// Another name for this setting.
    Alias(&'static str),
    /// Stored under its own name, with this default.
    Stored(&'static str),
    /// Only this value is true of us.
    Only(&'static str),
}

use Meaning::{Alias, Only, Stored};

#[rustfmt::skip]
const CONFIGS: &[(&str, Type, Meaning)] = &[
    ("cleanup.policy", Type::List, Alias("cleanup_policy")),
    ("compression.type", Type::String, Alias("compression")),
    ("delete.retention.ms", Type::Long, Alias("tombstone_retention")),
    ("file.delete.delay.ms", Type::Long, Stored("60000")),
    ("flush.messages", Type::Long, Stored("1")),
    ("flush.ms", Type::Long, Stored("0")),
    ("follower.replication.throttled.replicas", Type::List, Stored("")),
    ("index.interval.bytes", Type::Int, Stored("4096")),
    ("leader.replication.throttled.replicas", Type::List, Stored("")),
    ("local.retention.bytes", Type::Long, Stored("-2")),
    ("local.retention.ms", Type::Long, Stored("-2")),
    ("max.compaction.lag.ms", Type::Long, Stored(LONG_MAX)),
    (BATCH_BYTES_MAX, Type::Int, Stored("")),
    ("message.downconversion.enable", Type::Boolean, Stored("false")),
    ("message.format.version", Type::String, Stored("3.0-IV1")),
    ("message.timestamp.after.max.ms", Type::Long, Only(LONG_MAX)),
    ("message.timestamp.before.max.ms", Type::Long, Only(LONG_MAX)),
    ("message.timestamp.difference.max.ms", Type::Long, Only(LONG_MAX)),
    (TIMESTAMP_TYPE, Type::String, Stored("CreateTime")),
    ("min.cleanable.dirty.ratio", Type::Double, Stored("0.5")),
    ("min.compaction.lag.ms", Type::Long, Stored("0")),
    ("min.insync.replicas", Type::Int, Alias("min_in_sync_replicas")),
    ("preallocate", Type::Boolean, Stored("false")),
    ("remote.storage.enable", Type::Boolean, Only("false")),
    ("retention.bytes", Type::Long, Alias("retention_bytes")),
    ("retention.ms", Type::Long, Alias("retention")),
    ("segment.bytes", Type::Int, Stored("1073741824")),
    ("segment.index.bytes", Type::Int, Stored("10485760")),
    ("segment.jitter.ms", Type::Long, Stored("0")),
    ("segment.ms", Type::Long, Stored("604800000")),
    ("unclean.leader.election.enable", Type::Boolean, Only("false")),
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

/// What a topic has from the broker's configuration.
#[derive(Clone, Copy, Debug)]
pub struct Inherited {
    pub retention: Option<Duration>,
    pub batch_bytes_max: usize,
}

/// Every Kafka config of `topic`, then those of our own settings that were given and have no
/// Kafka name.
pub fn describe(topic: &Topic, inherited: Inherited) -> impl Iterator<Item = Config> {
    let (settings, given) = (&topic.settings, &topic.given);
    let kafka = CONFIGS.iter().map(move |&(name, kind, meaning)| {
        let (stored_as, value) = match meaning {
            Alias(ours) => (ours, show_alias(settings, ours, inherited)),
            _ if name == BATCH_BYTES_MAX => {
                let bytes_max = settings.batch_bytes_max.unwrap_or(usize::MAX);
                (name, bytes_max.min(inherited.batch_bytes_max).to_string())
            }
            Stored(default) | Only(default) => {
                (name, given.get(name).map_or(default, |value| value).into())
            }
        };
        Config {
            name,
            value,
            kind,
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
    kafka.chain(ours)
}

fn show_alias(settings: &Settings, ours: &str, inherited: Inherited) -> String {
    let limit = |limit: Option<u64>| limit.map_or("-1".into(), |limit| limit.to_string());
    match ours {
        "retention" => limit(settings.retention.effective_ms(inherited.retention)),
        "retention_bytes" => limit(settings.retention_bytes),
        "tombstone_retention" => settings.tombstone_retention_ms.to_string(),
        "compression" if settings.compression == Compression::None => "producer".into(),
        "cleanup_policy" if settings.cleanup_policy == settings::CleanupPolicy::Both => {
            "compact,delete".into()
        }
        _ => settings.show(ours, inherited.retention),
    }
}

/// The change of settings that gives config `name` a value, or with `None` its default.
/// Our own names pass through.
pub fn change(name: &str, value: Option<&str>) -> Result<(String, String), Error> {
    let Some(&(_, kind, meaning)) = find(name) else {
        if !settings::NAMES.contains(&name) {
            let known = CONFIGS.iter().map(|config| config.0).chain(settings::NAMES);
            return Err(invalid(name, settings::unknown(name, known)));
        }
        return Ok((name.into(), value.unwrap_or("default").into()));
    };
    let canonical = |value| canonical(kind, value);
    let value = value.map(canonical).transpose();
    let (stored_as, value) = match meaning {
        Alias(ours) => {
            let translate = |value: String| translate(ours, value);
            (
                ours,
                value.and_then(|value| value.map(translate).transpose()),
            )
        }
        Stored(_) | Only(_) => (name, value),
    };
    let value = value.map_err(|reason| invalid(name, reason))?;
    Ok((stored_as.into(), value.unwrap_or_else(|| "default".into())))
}

/// The changes that give every Kafka config its default. Settings with no Kafka name are not among
/// them, so a tool that replaces a topic's configs cannot open a closed topic by accident.
pub fn resets() -> impl Iterator<Item = (String, String)> {
    CONFIGS
        .iter()
        .filter_map(|config| change(config.0, None).ok())
}

fn translate(ours: &str, value: String) -> Result<String, String> {
    let is_negative = value.starts_with('-');
    Ok(match (ours, value.as_str()) {
        ("retention", "-1") => "forever".into(),
        ("retention_bytes", _) if is_negative => "unlimited".into(),
        // To us 0 means no limit, and to Kafka the tightest.
        ("retention", "0") => "1ms".into(),
        ("retention_bytes", "0") => "1".into(),
        ("retention" | "tombstone_retention", _) if is_negative => {
            return Err("it cannot be this negative number".into());
        }
        ("retention" | "tombstone_retention", _) => format!("{value}ms"),
        ("compression", "producer") => "none".into(),
        ("compression", "zstd") => value,
        ("compression", _) => {
            return Err("expected producer or zstd; Millrace does not re-encode batches".into());
        }
        _ => value,
    })
}

/// The name of every config.
pub fn names() -> impl Iterator<Item = &'static str> {
    CONFIGS.iter().map(|config| config.0)
}

/// The protocol that every node must speak before a topic has these settings.
pub(crate) fn protocol(given: &Given) -> u16 {
    let is_new = |(name, value): (&String, &String)| match name.as_str() {
        "min.compaction.lag.ms" => value != "0",
        "max.compaction.lag.ms" => value != LONG_MAX,
        _ => false,
    };
    if given.iter().any(is_new) { 3 } else { 1 }
}

/// Whether topics store a setting under this Kafka name.
pub(crate) fn is_stored(name: &str) -> bool {
    matches!(find(name), Some((_, _, Stored(_) | Only(_))))
}

/// Checks the value of a config that [`is_stored`], and returns its canonical text.
pub(crate) fn check(name: &str, value: &str) -> Result<String, String> {
    let Some(&(_, kind, meaning)) = find(name) else {
        return Err("unknown setting".into());
    };
    let value = canonical(kind, value)?;
    match meaning {
        Only(only) if value != only => Err(format!(
            "Millrace does not have that feature, so it can be only {only}"
        )),
        _ => Ok(value),
    }
}

fn canonical(kind: Type, value: &str) -> Result<String, String> {
    let value = value.trim();
    let (parsed, expected) = match kind {
        Type::String => return Ok(value.into()),
        Type::List => {
            let mut items: Vec<&str> = value.split(',').map(str::trim).collect();
            items.dedup();
            return Ok(items.join(","));
        }
        Type::Boolean => (reprint::<bool>(&value.to_lowercase()), "true or false"),
        Type::Int => (reprint::<i32>(value), "a whole number of 32 bits"),
        Type::Long => (reprint::<i64>(value), "a whole number"),
        Type::Double => {
            let is_ratio = value
                .parse()
                .is_ok_and(|ratio: f64| (0.0..=1.0).contains(&ratio));
            (is_ratio.then(|| value.into()), "a number from 0 to 1")
        }
    };
    parsed.ok_or_else(|| format!("expected {expected}"))
}

fn reprint<T: std::str::FromStr + ToString>(value: &str) -> Option<String> {
    value.parse::<T>().ok().map(|value| value.to_string())
}

fn find(name: &str) -> Option<&'static (&'static str, Type, Meaning)> {
    CONFIGS.iter().find(|config| config.0 == name)
}

fn alias_of(setting: &str) -> Option<&'static str> {
    let names = |config: &&(_, _, Meaning)| matches!(config.2, Alias(ours) if ours == setting);
    CONFIGS.iter().find(names).map(|config| config.0)
}
