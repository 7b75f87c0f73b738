//! Parsing settings from text, and checking changes to them.

use std::time::Duration;

use bytesize::ByteSize;

use super::kafka;
use super::values::{
    AuthPolicy, CleanupPolicy, Compression, Durability, Given, NAMES, Partitioner, Retention,
    Settings, invalid, millis, unknown,
};
use crate::error::{Error, StreamError};

const IMMUTABLE: [&str; 4] = [
    "idempotent",
    "replication_factor",
    "event_sourcing",
    "aggregate_replay",
];

/// For the value of any setting.
pub const VALUE_BYTES_MAX: usize = 4096;

impl Settings {
    /// What `given` means.
    pub fn from_given(given: &Given) -> Result<Self, Error> {
        let mut settings = Self::default();
        for (name, value) in given {
            settings.set(name, value)?;
        }
        if settings.event_sourcing && settings.retention == Retention::Inherited {
            settings.retention = Retention::Forever;
        }
        Ok(settings)
    }

    fn check_event_store(&self) -> Result<(), Error> {
        let reason = if self.event_sourcing && self.cleanup_policy.compacts() {
            "compaction would remove the events of a topic with event_sourcing"
        } else if self.aggregate_replay && !(self.event_sourcing && self.idempotent) {
            "aggregate_replay needs event_sourcing=true and idempotent=true"
        } else {
            return Ok(());
        };
        let reason = reason.into();
        Err(StreamError::Policy { reason }.into())
    }

    fn set(&mut self, name: &str, value: &str) -> Result<(), Error> {
        self.parse(name, value)
            .map_err(|reason| invalid(name, reason))
    }

    fn parse(&mut self, name: &str, value: &str) -> Result<(), String> {
        match name {
            "durability" => self.durability = Durability::parse(value)?,
            "retention" if value == "forever" => self.retention = Retention::Forever,
            "retention" => match duration_ms(value)? {
                0 => return Err("expected at least 1ms, or forever".into()),
                retention_ms => self.retention = Retention::Millis(retention_ms),
            },
            "retention_bytes" => self.retention_bytes = size(value)?,
            "write_quota" => self.quotas.write = rate(value)?,
            "read_quota" => self.quotas.read = rate(value)?,
            "cleanup_policy" if value == "compact,delete" => {
                self.cleanup_policy = CleanupPolicy::Both;
            }
            "cleanup_policy" => self.cleanup_policy = CleanupPolicy::parse(value)?,
            "tombstone_retention" => self.tombstone_retention_ms = duration_ms(value)?,
            "compression" => self.compression = Compression::parse(value)?,
            "partitioner" => self.partitioner = Partitioner::parse(value)?,
            "idempotent" => self.idempotent = boolean(value)?,
            "delayed_delivery" => self.delayed_delivery = boolean(value)?,
            "replication_factor" => self.replication_factor = copies(value)?,
            "min_in_sync_replicas" => self.min_in_sync_replicas = copies(value)?,
            "auth_policy" => self.auth_policy = AuthPolicy::parse(value)?,
            "read_acl" => self.read_acl = principals(value)?,
            "write_acl" => self.write_acl = principals(value)?,
            "event_sourcing" => self.event_sourcing = boolean(value)?,
            "aggregate_replay" => self.aggregate_replay = boolean(value)?,
            "index_keys" => self.index_keys = boolean(value)?,
            _ if kafka::is_stored(name) => kafka::apply(self, name, value)?,
            _ => return Err(unknown(name, NAMES)),
        }
        Ok(())
    }
}

/// `given` after `changes`, in which the value `default` takes a setting back. A change may use
/// Kafka's name and its form of the value.
/// `exists` says that the topic is not new, which fixes some settings.
pub fn patch(given: &Given, changes: &[(String, String)], exists: bool) -> Result<Given, Error> {
    let mut patched = given.clone();
    for (name, value) in changes {
        if value.len() > VALUE_BYTES_MAX {
            let reason = format!("a value has at most {VALUE_BYTES_MAX} bytes");
            return Err(invalid(name, reason));
        }
        let (name, value) = match name.as_str() {
            "retention_hours" => ("retention".into(), hours(value)?),
            name => kafka::change(name, Some(value.as_str()).filter(|it| *it != "default"))?,
        };
        if value == "default" {
            patched.remove(&name);
        } else if kafka::is_stored(&name) {
            patched.insert(name, value);
        } else {
            let mut parsed = Settings::default();
            parsed.set(&name, &value)?;
            patched.insert(name.clone(), parsed.show(&name, None));
        }
    }
    let (old, new) = (
        Settings::from_given(given)?,
        Settings::from_given(&patched)?,
    );
    if new.compaction.lag_min_ms > new.compaction.lag_max_ms {
        let reason = "it cannot be more than max.compaction.lag.ms".into();
        return Err(invalid("min.compaction.lag.ms", reason));
    }
    let changed = |name: &&str| exists && old.show(name, None) != new.show(name, None);
    match IMMUTABLE.into_iter().find(changed) {
        Some(name) => Err(Error::ImmutableSetting {
            setting: name.into(),
        }),
        None => new.check_event_store().map(|()| patched),
    }
}

/// Wire v2's `retention_hours` as a value of `retention`.
fn hours(value: &str) -> Result<String, Error> {
    match value.parse::<u32>() {
        Ok(0) => Ok("default".into()),
        Ok(hours) => Ok(format!("{hours}h")),
        Err(_) if value == "default" => Ok(value.into()),
        Err(_) => Err(invalid("retention_hours", "expected whole hours".into())),
    }
}

fn duration_ms(value: &str) -> Result<u64, String> {
    // Kafka clients write "for ever" as more milliseconds than humantime can take.
    if let Some(Ok(duration_ms)) = value.strip_suffix("ms").map(str::parse) {
        return Ok(millis(Duration::from_millis(duration_ms)));
    }
    humantime::parse_duration(value)
        .map(millis)
        .map_err(|_| "expected a duration with a unit, such as 90s, 12h or 7d".into())
}

fn size(value: &str) -> Result<Option<u64>, String> {
    if value == "unlimited" || value == "0" {
        return Ok(None);
    }
    match value.parse::<ByteSize>() {
        Ok(size) if size.as_u64() > 0 => Ok(Some(size.as_u64().min(i64::MAX as u64))),
        _ => Err("expected a size such as 512MiB, or unlimited".into()),
    }
}

/// Bytes a second, such as `10MiB/s`, or `unlimited`.
pub fn rate(value: &str) -> Result<Option<u64>, String> {
    let bytes = size(value.strip_suffix("/s").unwrap_or(value)).ok();
    // Refuse 0: a user who means "no traffic" must not get "unlimited".
    (bytes.filter(|_| !matches!(value, "0" | "0/s")))
        .ok_or_else(|| "expected bytes a second, such as 10MiB/s, or unlimited".into())
}

fn boolean(value: &str) -> Result<bool, String> {
    value.parse().map_err(|_| "expected true or false".into())
}

fn copies(value: &str) -> Result<u16, String> {
    let copies = value.parse::<u32>().ok().filter(|copies| *copies > 0);
    let copies = copies.map(|copies| copies.try_into().unwrap_or(u16::MAX));
    copies.ok_or_else(|| "expected a whole number from 1".into())
}

/// Principals appear unquoted in Wire v2's `k=v` replies, so they hold no spaces.
fn principals(value: &str) -> Result<Vec<String>, String> {
    let names = value.split(',').map(str::trim);
    let names: Vec<String> = names
        .filter(|name| !name.is_empty())
        .map(String::from)
        .collect();
    let unprintable = |character: char| character.is_whitespace() || character.is_control();
    if names.iter().any(|name| name.contains(unprintable)) {
        return Err("expected names without spaces, joined by commas".into());
    }
    Ok(names)
}
