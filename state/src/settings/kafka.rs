//! Kafka's names for topic settings: every topic config of Kafka 4.4, and three that 4.0 dropped.
//!
//! A Kafka config is one of four things: an alias of a Millrace setting; a rule stored under
//! Kafka's name; an option for a feature that Millrace lacks, which is stored and reported back; or
//! a guarantee that Millrace cannot give, which is refused unless it has its default value.
//!
//! Ranges are checked when a value is given, never when it is loaded: 0.1.0 stored any number.

use Meaning::{Added, Alias, Only, Stored, Widened};
use Values::{Boolean, Int, List, Long, Ratio, Text};
use millrace_model::compression::Codec;

use super::values::{CleanupPolicy, Given, NAMES, Settings, invalid, unknown};
use crate::error::Error;

/// A topic's own limit on the size of batches and records.
pub const BATCH_BYTES_MAX: &str = "max.message.bytes";
/// What every node must speak before a topic has a setting that 0.1.0 cannot parse or obey.
pub const PROTOCOL: u16 = 3;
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

/// The values that a config takes. The numbers are the least and the most.
#[derive(Clone, Copy)]
pub(crate) enum Values {
    Boolean,
    Text,
    Int(i32, i32),
    Long(i64),
    Ratio,
    List,
}

#[derive(Clone, Copy)]
pub(crate) enum Meaning {
    /// Another name for this setting.
    Alias(&'static str),
    /// Stored under its own name, with this default.
    Stored(&'static str),
    /// The same, but before [`PROTOCOL`] only the default could be stored.
    Widened(&'static str),
    /// The same, but before [`PROTOCOL`] the name could not be stored.
    Added(&'static str),
    /// Millrace supports only this value.
    Only(&'static str),
}

const MAX: i32 = i32::MAX;

#[rustfmt::skip]
pub(crate) const CONFIGS: &[(&str, Values, Meaning)] = &[
    ("cleanup.policy", List, Alias("cleanup_policy")),
    ("compression.gzip.level", Int(-1, 9), Added("-1")),
    ("compression.lz4.level", Int(1, 17), Added("9")),
    ("compression.type", Text, Added("producer")),
    ("compression.zstd.level", Int(-131_072, 22), Added("3")),
    ("delete.retention.ms", Long(0), Alias("tombstone_retention")),
    ("errors.deadletterqueue.group.enable", Boolean, Added("false")),
    ("file.delete.delay.ms", Long(0), Stored("60000")),
    ("flush.messages", Long(1), Stored("1")),
    ("flush.ms", Long(0), Stored("0")),
    ("follower.replication.throttled.replicas", List, Stored("")),
    ("index.interval.bytes", Int(0, MAX), Stored("4096")),
    ("leader.replication.throttled.replicas", List, Stored("")),
    ("local.retention.bytes", Long(-2), Stored("-2")),
    ("local.retention.ms", Long(-2), Stored("-2")),
    ("max.compaction.lag.ms", Long(1), Widened(LONG_MAX)),
    ("max.decompressed.message.bytes", Int(1, MAX - 8), Added("2147483639")),
    (BATCH_BYTES_MAX, Int(0, MAX), Stored("")),
    ("message.downconversion.enable", Boolean, Stored("false")),
    ("message.format.version", Text, Stored("3.0-IV1")),
    ("message.timestamp.after.max.ms", Long(0), Widened(LONG_MAX)),
    ("message.timestamp.before.max.ms", Long(0), Widened(LONG_MAX)),
    ("message.timestamp.difference.max.ms", Long(0), Widened(LONG_MAX)),
    ("message.timestamp.type", Text, Stored("CreateTime")),
    ("min.cleanable.dirty.ratio", Ratio, Stored("0.5")),
    ("min.compaction.lag.ms", Long(0), Widened("0")),
    ("min.insync.replicas", Int(1, MAX), Alias("min_in_sync_replicas")),
    ("preallocate", Boolean, Stored("false")),
    ("remote.copy.lag.bytes", Long(-1), Added("-1")),
    ("remote.copy.lag.ms", Long(-1), Added("0")),
    ("remote.log.copy.disable", Boolean, Added("false")),
    ("remote.log.delete.on.disable", Boolean, Added("false")),
    ("remote.storage.enable", Boolean, Only("false")),
    ("retention.bytes", Long(i64::MIN), Alias("retention_bytes")),
    ("retention.ms", Long(-1), Alias("retention")),
    // Kafka 3's minimum, so that its topics can be copied. Kafka 4's is 1 MiB.
    ("segment.bytes", Int(14, MAX), Stored("1073741824")),
    ("segment.index.bytes", Int(4, MAX), Stored("10485760")),
    ("segment.jitter.ms", Long(0), Stored("0")),
    ("segment.ms", Long(1), Stored("604800000")),
    ("unclean.leader.election.enable", Boolean, Only("false")),
];

/// The change of settings that gives config `name` a value, or with `None` its default.
/// Our own names pass through.
pub fn change(name: &str, value: Option<&str>) -> Result<(String, String), Error> {
    let Some(&(_, values, meaning)) = find(name) else {
        if !NAMES.contains(&name) {
            let known = names().chain(NAMES);
            return Err(invalid(name, unknown(name, known)));
        }
        return Ok((name.into(), value.unwrap_or("default").into()));
    };
    let stored_as = match meaning {
        Alias(ours) => ours,
        _ => name,
    };
    let stored = |value| match (values.canonical(value)?, meaning) {
        (value, Alias("cleanup_policy")) if value == CleanupPolicy::None.as_str() => {
            Err("expected delete, compact, both, or an empty list".into())
        }
        (value, Alias(ours)) => Ok(translate(ours, value)),
        (value, Only(only)) if value != only => Err(format!(
            "Millrace does not have that feature, so it can be only {only}"
        )),
        (value, _) => apply(&mut Settings::default(), name, &value).map(|()| value),
    };
    let value = value.map_or(Ok("default".into()), stored);
    let value = value.map_err(|reason| invalid(name, reason))?;
    Ok((stored_as.into(), value))
}

/// The changes that give every Kafka config its default. Settings with no Kafka name are not among
/// them, so a tool that replaces a topic's configs cannot open a closed topic by accident.
pub fn resets() -> impl Iterator<Item = (String, String)> {
    names().filter_map(|name| change(name, None).ok())
}

fn translate(ours: &str, value: String) -> String {
    match (ours, value.as_str()) {
        ("retention", "-1") => "forever".into(),
        ("retention_bytes", _) if value.starts_with('-') => "unlimited".into(),
        // In Millrace 0 means no limit; in Kafka it is the tightest limit.
        ("retention", "0") => "1ms".into(),
        ("retention_bytes", "0") => "1".into(),
        ("retention" | "tombstone_retention", _) => format!("{value}ms"),
        ("cleanup_policy", "") => "none".into(),
        _ => value,
    }
}

/// The name of every config.
pub fn names() -> impl Iterator<Item = &'static str> {
    CONFIGS.iter().map(|config| config.0)
}

/// The protocol that every node must speak before a topic has these settings.
pub(crate) fn protocol(given: &Given) -> u16 {
    let is_new = |(name, value): (&String, &String)| match find(name) {
        Some((_, _, Added(_))) => true,
        Some((_, _, Widened(default))) => value != default,
        _ => name == "cleanup_policy" && value == CleanupPolicy::None.as_str(),
    };
    if given.iter().any(is_new) {
        PROTOCOL
    } else {
        1
    }
}

/// A change as it is made before [`PROTOCOL`], when the catalog's leader may not know the configs
/// that came with it. `None` if it only asks for the default of one, which every topic then has.
pub fn before_protocol((name, value): (String, String)) -> Option<(String, String)> {
    match (name.as_str(), value.as_str(), find(&name)) {
        ("compression.type", "zstd", _) => Some(("compression".into(), value)),
        ("compression.type", "producer", _) => Some(("compression".into(), "default".into())),
        (_, given, Some((_, _, Added(default)))) if [default, "default"].contains(&given) => None,
        _ => Some((name, value)),
    }
}

/// Whether topics store a setting under this Kafka name.
pub(crate) fn is_stored(name: &str) -> bool {
    find(name).is_some_and(|config| !matches!(config.2, Alias(_)))
}

/// Does to `settings` what a config that [`is_stored`] means, given its canonical text.
pub(crate) fn apply(settings: &mut Settings, name: &str, value: &str) -> Result<(), String> {
    let number = || value.parse::<i64>().map_err(|_| "expected a whole number");
    let count = || number().map(|number| number.max(0) as u64);
    let bound = || number().map(|bound| Some(bound).filter(|bound| *bound < i64::MAX));
    let (compaction, times) = (&mut settings.compaction, &mut settings.time_bounds);
    match name {
        "segment.ms" => compaction.segment_ms = count()?,
        "segment.bytes" => compaction.segment_bytes = count()?,
        "min.compaction.lag.ms" => compaction.lag_min_ms = count()?,
        "max.compaction.lag.ms" => compaction.lag_max_ms = count()?,
        "min.cleanable.dirty.ratio" => {
            let ratio: f64 = value.parse().map_err(|_| "expected a number")?;
            compaction.dirty_ratio_millionths = (ratio * 1e6).round() as u32;
        }
        "message.timestamp.before.max.ms" => times.before_ms = bound()?.or(times.before_ms),
        "message.timestamp.after.max.ms" => times.after_ms = bound()?.or(times.after_ms),
        // As in Kafka 3, it stands in for whichever of those two has its default.
        "message.timestamp.difference.max.ms" => {
            times.before_ms = times.before_ms.or(bound()?);
            times.after_ms = times.after_ms.or(bound()?);
        }
        "message.timestamp.type" => {
            settings.stamps_records = match value {
                "CreateTime" => false,
                "LogAppendTime" => true,
                _ => return Err("expected CreateTime or LogAppendTime".into()),
            };
        }
        "compression.type" => {
            settings.codec = match (value, Codec::from_name(value)) {
                ("producer", _) => None,
                ("uncompressed", _) => Some(Codec::None),
                (_, Some(codec)) if codec != Codec::None => Some(codec),
                _ => {
                    return Err("expected producer, uncompressed, gzip, snappy, lz4 or zstd".into());
                }
            };
        }
        "compression.gzip.level" => match number()? {
            0 => return Err("expected 1 to 9, or -1".into()),
            -1 => {}
            level => settings.levels.gzip = level.clamp(1, 9) as u32,
        },
        "compression.zstd.level" => settings.levels.zstd = number()? as i32,
        BATCH_BYTES_MAX => settings.batch_bytes_max = Some(count()? as usize),
        "max.decompressed.message.bytes" => {
            settings.expanded_record_bytes_max = Some(count()? as usize);
        }
        _ => {}
    }
    Ok(())
}

impl Values {
    pub(crate) fn kind(self) -> Type {
        match self {
            Boolean => Type::Boolean,
            Text => Type::String,
            Int(..) => Type::Int,
            Long(_) => Type::Long,
            Ratio => Type::Double,
            List => Type::List,
        }
    }

    fn canonical(self, value: &str) -> Result<String, String> {
        let value = value.trim();
        let whole = |least: i64, most: i64| match value.parse::<i64>() {
            Ok(number) if number < least => Err(format!("expected at least {least}")),
            Ok(number) if number > most => Err(format!("expected at most {most}")),
            Ok(number) => Ok(number.to_string()),
            Err(_) => Err("expected a whole number".into()),
        };
        match self {
            Text => Ok(value.into()),
            Int(least, most) => whole(least.into(), most.into()),
            Long(least) => whole(least, i64::MAX),
            List => {
                let mut items: Vec<&str> = value.split(',').map(str::trim).collect();
                items.sort_unstable();
                items.dedup();
                Ok(items.join(","))
            }
            Boolean => match value.to_lowercase().parse::<bool>() {
                Ok(value) => Ok(value.to_string()),
                Err(_) => Err("expected true or false".into()),
            },
            Ratio => match value.parse::<f64>() {
                Ok(0.0..=1.0) => Ok(value.into()),
                _ => Err("expected a number from 0 to 1".into()),
            },
        }
    }
}

fn find(name: &str) -> Option<&'static (&'static str, Values, Meaning)> {
    CONFIGS.iter().find(|config| config.0 == name)
}
