//! Where each setting came from, so that an error can name its line or its variable.

use std::collections::BTreeMap;
use std::fmt;
use std::io::Read;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use toml::Spanned;
use toml::de::{DeValue, ValueDeserializer};

pub(super) const FILE_BYTES_MAX: u64 = 1 << 20;
pub(super) const VARIABLE_PREFIX: &str = "MILLRACE_";

/// The environment variable that sets `key`: `MILLRACE_STORE_DATA_DIR` for `store.data_dir`.
pub(crate) fn variable(key: &str) -> String {
    // One variable holds all the listeners.
    let key = if key.starts_with("listeners.") {
        "listeners"
    } else {
        key
    };
    VARIABLE_PREFIX.to_owned() + &key.replace('.', "_").to_ascii_uppercase()
}

/// A file that a key names. The error leaves its path out.
pub(super) fn read_limited(path: &Path) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(FILE_BYTES_MAX + 1).read_to_end(&mut bytes))
        .map_err(|error| format!("the file cannot be read: {error}"))?;
    if bytes.len() as u64 > FILE_BYTES_MAX {
        return Err("the file is over 1MiB".into());
    }
    Ok(bytes)
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Origins {
    pub file: Option<PathBuf>,
    pub given: BTreeMap<&'static str, Given>,
    /// Every field of each of `[[listeners]]`, by a key such as `listeners.outside.tls`.
    pub listeners: BTreeMap<String, Given>,
}

impl Origins {
    /// An error about `key`, with its line or its variable if it was set.
    pub fn refuse(&self, key: &str, problem: impl Into<String>) -> ConfigError {
        match self.given.get(key).or(self.listeners.get(key)) {
            Some(given) => self.refuse_given(given.line, key, problem),
            None => self.refuse_at(None, key, problem),
        }
    }

    /// An error about `key`, which was set at `line` or else by its variable.
    pub fn refuse_given(
        &self,
        line: Option<usize>,
        key: &str,
        problem: impl Into<String>,
    ) -> ConfigError {
        ConfigError {
            variable: line.is_none().then(|| variable(key)),
            ..self.refuse_at(line, key, problem)
        }
    }

    /// Errors leave the path out, since a secret pasted in its place would reach the log.
    pub fn read_file(
        &self,
        key: &str,
        path: &Option<PathBuf>,
    ) -> Result<Option<Vec<u8>>, ConfigError> {
        let read = path.as_deref().map(read_limited).transpose();
        read.map_err(|problem| self.refuse(key, problem))
    }

    pub fn refuse_at(
        &self,
        line: Option<usize>,
        key: &str,
        problem: impl Into<String>,
    ) -> ConfigError {
        ConfigError {
            key: Some(key.into()),
            ..self.error_at(line, problem)
        }
    }

    pub fn error_at(&self, line: Option<usize>, problem: impl Into<String>) -> ConfigError {
        ConfigError {
            file: self.file.clone(),
            line,
            variable: None,
            key: None,
            problem: problem.into(),
        }
    }
}

/// A key that was set.
#[derive(Clone, Debug)]
pub(crate) struct Given {
    /// As TOML.
    pub value: String,
    /// `None` if it came from the environment.
    pub line: Option<usize>,
}

impl Given {
    pub fn new(value: &Spanned<DeValue>, line: Option<usize>) -> Self {
        let typed = toml::Value::deserialize(ValueDeserializer::from(value.clone()));
        let value = typed.map(|value| value.to_string()).unwrap_or_default();
        Self { value, line }
    }

    /// For a field that the table at `line` leaves out. Its value is empty.
    pub fn absent(line: Option<usize>) -> Self {
        let value = String::new();
        Self { value, line }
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
