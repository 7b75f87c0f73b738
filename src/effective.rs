//! The settings in effect, as a file that says where each came from.

use std::error::Error;
use std::sync::LazyLock;

use crate::config::keys::{self, KEYS};
use crate::config::origins::Given;
use crate::config::{Config, DEFAULTS, TlsMode, listeners, origins};
use crate::host::Host;
use crate::listeners::ClientBinding;
use crate::plan::Plan;

static DEFAULT: LazyLock<Config> = LazyLock::new(|| DEFAULTS.parse().expect("a test reads them"));

impl Config {
    /// Makes every check that a start makes before it binds a port or opens the store, and returns
    /// the settings in effect on this host, as TOML. It names the files of secrets, never a secret.
    pub fn check(&self) -> Result<String, Box<dyn Error + Send + Sync>> {
        let plan = Plan::new(self, &Host::prepare()?)?;
        let (options, clients) = (plan.options, plan.listeners.clients);
        let size = |bytes: u64| match bytes.is_multiple_of(1 << 20) {
            true => format!("\"{}MiB\"", bytes >> 20),
            false => format!("\"{}KiB\"", bytes >> 10),
        };
        let sections = self.print(|key| match key {
            "runtime.cores" => Some(format!("{:?}", options.cores)),
            "broker.memory" => Some(size(options.memory_bytes)),
            "store.max_flush_size" => Some(size(options.flush_bytes_max as u64)),
            _ => None,
        });
        let extra = clients
            .iter()
            .filter(|it| it.binding.key.starts_with(listeners::KEY));
        Ok(extra.fold(sections, |text, client| text + &self.print_listener(client)))
    }

    /// The keys whose settings differ between the two, `logging.level` too.
    pub fn differences(&self, other: &Self) -> Vec<&'static str> {
        let names = keys::KEYS.iter().map(|key| key.name);
        names
            .chain([listeners::KEY])
            .filter(|name| self.value(name) != other.value(name))
            .collect()
    }

    /// As it was given, or by default.
    fn value(&self, key: &str) -> Option<&str> {
        let given = self
            .origins
            .given
            .get(key)
            .or(DEFAULT.origins.given.get(key));
        given.map(|given| &*given.value)
    }

    fn print(&self, fitted: impl Fn(&str) -> Option<String>) -> String {
        let mut text = String::new();
        for keys in KEYS.chunk_by(|one, next| keys::split(one.name).0 == keys::split(next.name).0) {
            let section = keys::split(keys[0].name).0;
            if section == "cluster" && !self.has_cluster_section {
                continue;
            }
            text += &format!("[{section}]\n");
            for name in keys.iter().map(|key| key.name) {
                let given = self.origins.given.get(name);
                let origin = given.map(|given| origin(name, given)).unwrap_or_default();
                let leaf = keys::split(name).1;
                text += &match (self.value(name), fitted(name)) {
                    (Some(value), _) => format!("{leaf} = {value}{origin}\n"),
                    (None, Some(value)) => format!("{leaf} = {value}  # fitted to this host\n"),
                    (None, None) => format!("# {leaf} is not set\n"),
                };
            }
            text += "\n";
        }
        text
    }

    fn print_listener(&self, client: &ClientBinding) -> String {
        let mut text = format!("[[{}]]\n", listeners::KEY);
        for field in listeners::FIELDS {
            let key = client.entry.key(field);
            let given = &self.origins.listeners[&key];
            text += &match field {
                _ if !given.value.is_empty() => {
                    format!("{field} = {}{}\n", given.value, origin(&key, given))
                }
                "tls" if client.tls == TlsMode::Optional => "tls = \"optional\"\n".into(),
                "tls" => format!("tls = {}\n", client.tls == TlsMode::Required),
                _ => format!("# {field} is not set\n"),
            };
        }
        text + "\n"
    }
}

/// A comment that says where `key` was set.
fn origin(key: &str, given: &Given) -> String {
    match given.line {
        Some(line) => format!("  # line {line}"),
        None => format!("  # {}", origins::variable(key)),
    }
}
