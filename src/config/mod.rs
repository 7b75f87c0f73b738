//! The broker's configuration, read from TOML.
//!
//! - Nothing is ignored: an unknown key is an error with its line.
//! - Reading consults only the text and the environment. Checks against the host are in `plan`.

mod cluster;
mod environment;
mod keys;
mod print;
mod security;
#[cfg(test)]
mod tests;
mod text;
mod values;

use std::collections::BTreeMap;
use std::fmt;
use std::io::Read;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use millrace_shards::Options;
use serde::Deserialize;
use toml::Spanned;
use toml::de::{DeTable, DeValue, ValueDeserializer};
use tracing::level_filters::LevelFilter;

pub(crate) use cluster::Cluster;
use keys::Key;
pub(crate) use keys::LEVELS;
use text::{decode, java_properties_line, line_at, without_secret};
pub(crate) use values::{Advertised, HostPort};

const FILE_BYTES_MAX: u64 = 1 << 20;

/// Everything a broker is told at its start. `docs/configuration.md` lists the keys.
///
/// Get one from [`Config::default`], [`Config::from_file`], [`Config::load`], or by parsing TOML text.
#[derive(Clone, Debug)]
pub struct Config {
    pub(crate) listen: Option<HostPort>,
    pub(crate) advertise: Option<Advertised>,
    pub(crate) kafka_listen: Option<HostPort>,
    pub(crate) kafka_advertise: Option<Advertised>,
    pub(crate) health_listen: Option<HostPort>,
    pub(crate) metrics_listen: Option<HostPort>,
    pub(crate) log_level: LevelFilter,
    pub(crate) log_format: LogFormat,
    /// `None` leaves the choice to the host, as it does for `memory_bytes`.
    pub(crate) cores: Option<Vec<usize>>,
    pub(crate) memory_bytes: Option<u64>,
    /// `None` leaves it to the sizes of memory and of a segment.
    pub(crate) flush_bytes_max: Option<usize>,
    /// `None` lets each topic raise the default.
    pub(crate) record_bytes_max: Option<usize>,
    /// The shards' options, but for the cores and the memory.
    pub(crate) options: Options,
    cluster: cluster::Section,
    security: security::Section,
    pub(crate) metadata_dir: PathBuf,
    pub(crate) data_dir: PathBuf,
    shutdown_deadline: Duration,
    file: Option<PathBuf>,
    given: BTreeMap<&'static str, Given>,
    has_cluster_section: bool,
}

/// A key that was set.
#[derive(Clone, Debug)]
struct Given {
    /// As TOML.
    value: String,
    /// `None` if it came from the environment.
    line: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LogFormat {
    Text,
    Json,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            listen: Some(HostPort::loopback(9000)),
            advertise: None,
            kafka_listen: Some(HostPort::loopback(9092)),
            kafka_advertise: None,
            health_listen: Some(HostPort::loopback(9080)),
            metrics_listen: Some(HostPort::loopback(9100)),
            log_level: LevelFilter::INFO,
            log_format: LogFormat::Text,
            cores: None,
            memory_bytes: None,
            flush_bytes_max: None,
            record_bytes_max: None,
            options: Options::default(),
            cluster: cluster::Section::default(),
            security: security::Section::default(),
            metadata_dir: "millrace-data/metadata".into(),
            data_dir: "millrace-data/log".into(),
            shutdown_deadline: Duration::from_secs(30),
            file: None,
            given: BTreeMap::new(),
            has_cluster_section: false,
        }
    }
}

impl Config {
    /// Reads a TOML file. Relative paths in it are relative to the working directory.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self, ConfigError> {
        Self::read_from(path.as_ref())?.checked()
    }

    /// As the `millrace` command does: the defaults, then the file if there is one, then the
    /// environment's variables such as `MILLRACE_BROKER_LISTEN`.
    pub fn load(path: Option<&Path>) -> Result<Self, ConfigError> {
        let config = path.map(Self::read_from).transpose()?.unwrap_or_default();
        config.overridden_by(std::env::vars_os())?.checked()
    }

    fn read_from(path: &Path) -> Result<Self, ConfigError> {
        let config = Self {
            file: Some(path.into()),
            ..Self::default()
        };
        let mut bytes = Vec::new();
        std::fs::File::open(path)
            .and_then(|file| file.take(FILE_BYTES_MAX + 1).read_to_end(&mut bytes))
            .map_err(|error| config.error_at(None, format!("cannot be read: {error}")))?;
        if bytes.len() as u64 > FILE_BYTES_MAX {
            return Err(config.error_at(None, "is over 1MiB: not a configuration file"));
        }
        match decode(&bytes) {
            Ok(text) => config.read(&text),
            Err(line) => Err(config.error_at(line, "is not UTF-8 text; save it as UTF-8")),
        }
    }

    /// The root of the catalog: `broker.metadata_dir`.
    pub fn metadata_dir(&self) -> &Path {
        &self.metadata_dir
    }

    /// The root of the lanes' logs: `store.data_dir`.
    pub fn data_dir(&self) -> &Path {
        &self.data_dir
    }

    /// How long a shutdown may take: `broker.shutdown_deadline`.
    pub fn shutdown_deadline(&self) -> Duration {
        self.shutdown_deadline
    }

    /// The keys whose settings differ between the two, `logging.level` too.
    pub fn differences(&self, other: &Self) -> Vec<&'static str> {
        let names = keys::KEYS.iter().map(|key| key.name);
        names
            .filter(|name| self.value(name) != other.value(name))
            .collect()
    }

    /// An error about `key`, with its line or its variable if it was set.
    pub(crate) fn refuse(&self, key: &str, problem: impl Into<String>) -> ConfigError {
        match self.given.get(key).map(|given| given.line) {
            Some(None) => ConfigError {
                variable: Some(environment::variable(key)),
                ..self.refuse_at(None, key, problem)
            },
            line => self.refuse_at(line.flatten(), key, problem),
        }
    }

    fn set(
        &mut self,
        key: &Key,
        value: &Spanned<DeValue>,
        line: Option<usize>,
    ) -> Result<(), ConfigError> {
        let typed = toml::Value::deserialize(ValueDeserializer::from(value.clone()));
        let given = Given {
            value: typed.map(|value| value.to_string()).unwrap_or_default(),
            line,
        };
        self.given.insert(key.name, given);
        self.has_cluster_section |= key.name.starts_with("cluster.");
        (key.set)(self, value.get_ref()).map_err(|problem| self.refuse(key.name, problem))
    }

    /// Errors leave the path out, since a secret pasted in its place would reach the log.
    fn read_file(&self, key: &str, path: &Option<PathBuf>) -> Result<Option<Vec<u8>>, ConfigError> {
        let Some(path) = path else {
            return Ok(None);
        };
        let mut bytes = Vec::new();
        std::fs::File::open(path)
            .and_then(|file| file.take(FILE_BYTES_MAX + 1).read_to_end(&mut bytes))
            .map_err(|error| self.refuse(key, format!("the file cannot be read: {error}")))?;
        if bytes.len() as u64 > FILE_BYTES_MAX {
            return Err(self.refuse(key, "the file is over 1MiB"));
        }
        Ok(Some(bytes))
    }

    fn refuse_at(&self, line: Option<usize>, key: &str, problem: impl Into<String>) -> ConfigError {
        ConfigError {
            key: Some(key.into()),
            ..self.error_at(line, problem)
        }
    }

    fn error_at(&self, line: Option<usize>, problem: impl Into<String>) -> ConfigError {
        ConfigError {
            file: self.file.clone(),
            line,
            variable: None,
            key: None,
            problem: problem.into(),
        }
    }

    fn read(mut self, text: &str) -> Result<Self, ConfigError> {
        let text = text.trim_start_matches('\u{feff}');
        if let Some(line) = java_properties_line(text) {
            return Err(self.error_at(
                Some(line),
                "this looks like a Java properties file; Millrace reads TOML, with its own keys \
                 (see docs/configuration.md)",
            ));
        }
        let line_of = |span: Range<usize>| line_at(text.as_bytes(), span.start);
        let document = DeTable::parse(text).map_err(|error| {
            let line = error.span().map(line_of);
            let source = line.and_then(|line| text.lines().nth(line - 1));
            // Shows the no-break spaces and curly quotes that pasted text brings.
            let visible = |c: char| match c.is_ascii() {
                true => c.to_string(),
                false => format!("<U+{:04X}>", u32::from(c)),
            };
            let source: String = without_secret(source.unwrap_or(""))
                .trim_ascii()
                .chars()
                .take(80)
                .map(visible)
                .collect();
            self.error_at(
                line,
                format!("invalid TOML in `{source}`: {}", error.message()),
            )
        })?;

        let mut settings = Vec::new();
        for (section, value) in document.get_ref() {
            let (line, section) = (line_of(section.span()), section.get_ref());
            match value.get_ref() {
                DeValue::Table(table) if keys::is_section(section) => {
                    self.has_cluster_section |= section == "cluster";
                    settings.extend(table.iter().map(|(name, value)| {
                        let key = format!("{section}.{}", name.get_ref());
                        (line_of(name.span()), key, value)
                    }));
                }
                _ => settings.push((line, section.to_string(), value)),
            }
        }
        settings.sort_by_key(|(line, ..)| *line);
        for (line, name, value) in settings {
            let Some(key) = keys::find(&name) else {
                let problem = keys::explain_unknown(&name, value.get_ref().is_table());
                return Err(self.refuse_at(Some(line), &name, problem));
            };
            self.set(key, value, Some(line))?;
        }
        Ok(self)
    }

    /// Reads TOML text over these settings.
    pub(crate) fn amended(self, text: &str) -> Result<Self, ConfigError> {
        self.read(text)?.checked()
    }

    fn checked(self) -> Result<Self, ConfigError> {
        if self.listen.is_none() && self.advertise.is_some() {
            let problem = "has no use while broker.listen is \"off\"";
            return Err(self.refuse("broker.advertise", problem));
        }
        if self.kafka_listen.is_none() && self.kafka_advertise.is_some() {
            let problem = "has no use while broker.kafka_listen is \"off\"";
            return Err(self.refuse("broker.kafka_advertise", problem));
        }
        Ok(self)
    }
}

impl FromStr for Config {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        Self::default().amended(text)
    }
}

/// A configuration that was refused. Nothing was started.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ConfigError {
    /// The file, if the configuration came from one.
    pub file: Option<PathBuf>,
    /// The line, from 1. Absent when a default or the whole file is at fault.
    pub line: Option<usize>,
    /// The environment variable at fault, if one is.
    pub variable: Option<String>,
    /// The key at fault, with its section: `broker.listen`.
    pub key: Option<String>,
    /// What is wrong, and what would be right.
    pub problem: String,
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.variable, &self.file) {
            (Some(variable), _) => write!(f, "environment variable {variable}")?,
            (None, Some(file)) => write!(f, "{}", file.display())?,
            (None, None) => f.write_str("configuration")?,
        }
        if let Some(line) = self.line {
            write!(f, ", line {line}")?;
        }
        if let Some(key) = &self.key {
            write!(f, ": {key}")?;
        }
        write!(f, ": {}", self.problem)
    }
}

impl std::error::Error for ConfigError {}
