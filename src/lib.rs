//! The Millrace broker as a library: configuration, startup, shutdown, health and metrics.

mod config;
pub mod logging;

pub use config::{Config, ConfigError};
