//! The broker's configuration, read from TOML.
//!
//! - Nothing is ignored: an unknown key is an error with its line.
//! - Reading consults only the text. Checks against the host are in `plan`.

mod cluster;
mod keys;
mod security;
#[cfg(test)]
mod tests;
mod values;

use std::collections::BTreeMap;
use std::fmt;
use std::io::Read;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use millrace_shards::Options;
use toml::de::{DeTable, DeValue};
use tracing::level_filters::LevelFilter;

pub(crate) use cluster::Cluster;
pub(crate) use values::{Advertised, HostPort};

const FILE_BYTES_MAX: u64 = 1 << 20;

/// Everything a broker is told at its start. `docs/configuration.md` lists the keys.
///
/// Get one from [`Config::default`], [`Config::from_file`], or by parsing TOML text.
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
    /// The shards' options, but for the cores and the memory.
    pub(crate) options: Options,
    cluster: cluster::Section,
    security: security::Section,
    pub(crate) metadata_dir: PathBuf,
    pub(crate) data_dir: PathBuf,
    shutdown_deadline: Duration,
    file: Option<PathBuf>,
    /// The line of each key that was set, and of the `cluster` section.
    lines: BTreeMap<&'static str, usize>,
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
            options: Options::default(),
            cluster: cluster::Section::default(),
            security: security::Section::default(),
            metadata_dir: "millrace-data/metadata".into(),
            data_dir: "millrace-data/log".into(),
            shutdown_deadline: Duration::from_secs(30),
            file: None,
            lines: BTreeMap::new(),
        }
    }
}

impl Config {
    /// Reads a TOML file. Relative paths in it are relative to the working directory.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self, ConfigError> {
        let config = Self {
            file: Some(path.as_ref().into()),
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

    /// An error about `key`, with its line if it was set.
    pub(crate) fn refuse(&self, key: &str, problem: impl Into<String>) -> ConfigError {
        self.refuse_at(self.lines.get(key).copied(), key, problem)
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
            key: None,
            problem: problem.into(),
        }
    }

    pub(crate) fn read(mut self, text: &str) -> Result<Self, ConfigError> {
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
                    if section == "cluster" {
                        self.lines.insert("cluster", line);
                    }
                    settings.extend(table.iter().map(|(name, value)| {
                        let key = format!("{section}.{}", name.get_ref());
                        (line_of(name.span()), key, value.get_ref())
                    }));
                }
                other => settings.push((line, section.to_string(), other)),
            }
        }
        settings.sort_by_key(|(line, ..)| *line);
        for (line, name, value) in settings {
            let Some(key) = keys::find(&name) else {
                let problem = keys::explain_unknown(&name, value.is_table());
                return Err(self.refuse_at(Some(line), &name, problem));
            };
            self.lines.insert(key.name, line);
            (key.set)(&mut self, value).map_err(|problem| self.refuse(key.name, problem))?;
        }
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
        Self::default().read(text)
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
    /// The key at fault, with its section: `broker.listen`.
    pub key: Option<String>,
    /// What is wrong, and what would be right.
    pub problem: String,
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.file {
            Some(file) => write!(f, "{}", file.display())?,
            None => f.write_str("configuration")?,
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

/// Decodes UTF-8, or the marked UTF-16 that PowerShell writes. Fails with the line, if known.
fn decode(bytes: &[u8]) -> Result<String, Option<usize>> {
    let (unit, rest): (fn([u8; 2]) -> u16, _) = match bytes {
        [0xff, 0xfe, rest @ ..] => (u16::from_le_bytes, rest),
        [0xfe, 0xff, rest @ ..] => (u16::from_be_bytes, rest),
        _ => {
            return str::from_utf8(bytes)
                .map(String::from)
                .map_err(|error| Some(line_at(bytes, error.valid_up_to())));
        }
    };
    let (pairs, []) = rest.as_chunks() else {
        return Err(None);
    };
    char::decode_utf16(pairs.iter().copied().map(unit))
        .collect::<Result<_, _>>()
        .map_err(|_| None)
}

/// The line up to the first word after which somebody may have pasted a secret.
fn without_secret(line: &str) -> &str {
    let lower = line.to_ascii_lowercase();
    let ends = ["token", "passw", "secret"].map(|word| lower.find(word).map(|at| at + word.len()));
    &line[..ends.into_iter().flatten().min().unwrap_or(line.len())]
}

fn line_at(text: &[u8], position: usize) -> usize {
    1 + text.iter().take(position).filter(|&&b| b == b'\n').count()
}

/// The first setting's line, if the text is all `name=value` lines, with no section, no quoted
/// value and none of our keys: the configuration of a broker written in Java.
fn java_properties_line(text: &str) -> Option<usize> {
    let mut first = None;
    let mut has_java_name = false;
    for (index, line) in text.lines().map(str::trim).enumerate() {
        let Some((name, value)) = line.split_once('=') else {
            if line.starts_with('[') {
                return None;
            }
            continue;
        };
        if line.starts_with(['#', '!']) {
            continue;
        }
        if value.trim().starts_with(['"', '\'', '[', '{']) || keys::find(name.trim()).is_some() {
            return None;
        }
        has_java_name |= name.contains(|c: char| c == '.' || c.is_ascii_uppercase());
        first.get_or_insert(index + 1);
    }
    first.filter(|_| has_java_name)
}
