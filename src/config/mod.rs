//! The broker's configuration, read from TOML.
//!
//! - Nothing is ignored: an unknown key is an error with its line.
//! - Reading consults only the text and the environment. Checks against the host are in `plan`.

mod cluster;
mod credentials;
pub(crate) mod keys;
pub(crate) mod listeners;
mod load;
mod logins;
pub(crate) mod origins;
mod security;
mod settings;
#[cfg(test)]
mod tests;
mod text;
mod tls;
mod values;

pub(crate) use cluster::Cluster;
pub(crate) use credentials::{CredentialContents, CredentialFiles, FileProblem};
pub(crate) use keys::LEVELS;
pub(crate) use listeners::{Entry as ListenerEntry, TlsMode};
pub use origins::ConfigError;
pub use settings::Config;
pub(crate) use settings::LogFormat;
pub(crate) use values::HostPort;

/// Every key that has a fixed default, with that default.
pub(crate) const DEFAULTS: &str = include_str!("defaults.toml");
