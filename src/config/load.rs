//! Reading a configuration from TOML, and then from the environment.

use std::ffi::OsString;
use std::io::Read;
use std::ops::Range;
use std::path::Path;
use std::str::FromStr;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::keys::{self, Key};
use super::listeners;
use super::origins::{ConfigError, FILE_BYTES_MAX, Given, VARIABLE_PREFIX};
use super::settings::Config;
use super::text::{java_properties_line, without_secret};
use crate::encoding::{decode_text, line_at};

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
        let mut config = Self::default();
        config.origins.file = Some(path.into());
        let mut bytes = Vec::new();
        std::fs::File::open(path)
            .and_then(|file| file.take(FILE_BYTES_MAX + 1).read_to_end(&mut bytes))
            .map_err(|error| {
                config
                    .origins
                    .error_at(None, format!("cannot be read: {error}"))
            })?;
        if bytes.len() as u64 > FILE_BYTES_MAX {
            return Err(config
                .origins
                .error_at(None, "is over 1MiB: not a configuration file"));
        }
        match decode_text(&bytes) {
            Ok(text) => config.read(&text),
            Err(error) => Err(config.origins.error_at(Some(error.line), error.to_string())),
        }
    }

    fn set(
        &mut self,
        key: &Key,
        value: &Spanned<DeValue>,
        line: Option<usize>,
    ) -> Result<(), ConfigError> {
        self.origins.given.insert(key.name, Given::new(value, line));
        self.has_cluster_section |= key.name.starts_with("cluster.");
        (key.set)(self, value.get_ref()).map_err(|problem| self.refuse(key.name, problem))
    }

    fn read(mut self, text: &str) -> Result<Self, ConfigError> {
        if let Some(line) = java_properties_line(text) {
            return Err(self.origins.error_at(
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
            self.origins.error_at(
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
            if name == listeners::KEY {
                let line_of = |span| Some(line_of(span));
                self.listeners = listeners::read(value, &line_of, &mut self.origins)?;
                continue;
            }
            let Some(key) = keys::find(&name) else {
                let problem = keys::explain_unknown(&name, value.get_ref().is_table());
                return Err(self.origins.refuse_at(Some(line), &name, problem));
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
        #[rustfmt::skip]
        let dependents = [
            ("broker.advertise", self.advertise.is_some(), "broker.listen", &self.listen),
            ("broker.tls", self.tls.is_some(), "broker.listen", &self.listen),
            ("broker.kafka_advertise", self.kafka_advertise.is_some(), "broker.kafka_listen", &self.kafka_listen),
            ("broker.kafka_tls", self.kafka_tls.is_some(), "broker.kafka_listen", &self.kafka_listen),
            ("broker.rocketmq_advertise", self.rocketmq.advertise.is_some(), "broker.rocketmq_listen", &self.rocketmq.listen),
            ("broker.rocketmq_tls", self.rocketmq.tls.is_some(), "broker.rocketmq_listen", &self.rocketmq.listen),
            ("broker.rocketmq_grpc_advertise", self.rocketmq_grpc.advertise.is_some(), "broker.rocketmq_grpc_listen", &self.rocketmq_grpc.listen),
            ("broker.rocketmq_grpc_tls", self.rocketmq_grpc.tls.is_some(), "broker.rocketmq_grpc_listen", &self.rocketmq_grpc.listen),
        ];
        for (key, is_set, listen_key, listen) in dependents {
            if is_set && listen.is_none() {
                return Err(self.refuse(key, format!("has no use while {listen_key} is \"off\"")));
            }
        }
        Ok(self)
    }

    pub(super) fn overridden_by(
        mut self,
        variables: impl Iterator<Item = (OsString, OsString)>,
    ) -> Result<Self, ConfigError> {
        for (variable, value) in variables {
            let Some((variable, name)) = variable.to_str().and_then(|it| Some((it, key_of(it)?)))
            else {
                continue;
            };
            let refuse = |problem: &str| ConfigError {
                variable: Some(variable.escape_debug().to_string()),
                ..self.origins.error_at(None, problem)
            };
            let text = value
                .to_str()
                .ok_or_else(|| refuse("is not UTF-8 text"))?
                .trim();
            if name == listeners::KEY {
                let form =
                    r#"[{ name = "outside", protocol = "kafka", listen = "10.0.0.1:19092" }]"#;
                let value = DeValue::parse(text)
                    .ok()
                    .filter(|it| it.get_ref().is_array());
                let value =
                    value.ok_or_else(|| refuse(&format!("expected TOML such as {form}")))?;
                self.listeners = listeners::read(&value, &|_| None, &mut self.origins)?;
                continue;
            }
            let key =
                keys::find(&name).ok_or_else(|| refuse(&keys::explain_unknown(&name, false)))?;
            // A value is TOML if the key takes it as such, and otherwise a string without its quotes.
            if DeValue::parse(text).is_ok_and(|value| self.set(key, &value, None).is_ok()) {
                continue;
            }
            let quoted = toml::Value::from(text).to_string();
            let value = DeValue::parse(&quoted).expect("it was quoted as TOML");
            self.set(key, &value, None)?;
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

/// The key that a variable is meant to set. Those outside every section are for the client commands.
fn key_of(variable: &str) -> Option<String> {
    let name = variable.strip_prefix(VARIABLE_PREFIX)?.to_ascii_lowercase();
    if name == listeners::KEY {
        return Some(name);
    }
    let (section, leaf) = name.split_once('_')?;
    // Kubernetes sets these for a service that is named, say, millrace-cluster.
    let is_injected = leaf == "port" || leaf.starts_with("port_") || leaf.starts_with("service_");
    (keys::is_section(section) && !is_injected).then(|| format!("{section}.{leaf}"))
}
