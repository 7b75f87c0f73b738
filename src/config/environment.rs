//! Settings from the environment, which override the file's: `MILLRACE_STORE_DATA_DIR` is
//! `store.data_dir`.

use std::ffi::OsString;

use toml::de::DeValue;

use super::{Config, ConfigError, keys};

const PREFIX: &str = "MILLRACE_";

pub(super) fn variable(key: &str) -> String {
    PREFIX.to_owned() + &key.replace('.', "_").to_ascii_uppercase()
}

/// The key that a variable is meant to set. Those outside every section are for the client commands.
fn key_of(variable: &str) -> Option<String> {
    let name = variable.strip_prefix(PREFIX)?.to_ascii_lowercase();
    let (section, leaf) = name.split_once('_')?;
    // Kubernetes sets these for a service that is named, say, millrace-cluster.
    let is_injected = leaf == "port" || leaf.starts_with("port_") || leaf.starts_with("service_");
    (keys::is_section(section) && !is_injected).then(|| format!("{section}.{leaf}"))
}

impl Config {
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
                ..self.error_at(None, problem)
            };
            let key =
                keys::find(&name).ok_or_else(|| refuse(&keys::explain_unknown(&name, false)))?;
            let text = value
                .to_str()
                .ok_or_else(|| refuse("is not UTF-8 text"))?
                .trim();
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
