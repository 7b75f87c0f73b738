//! The options that every client command takes.

use std::time::Duration;

use millrace_client::blocking::Client;
use millrace_client::{Codec, Error};

use super::security::SecurityArgs;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Client options")]
pub struct ClientArgs {
    /// The broker, or any node of a cluster; repeat it, or join with commas, to try several
    #[arg(long, global = true, value_name = "HOST:PORT")]
    #[arg(
        value_delimiter = ',',
        default_value = "127.0.0.1:9000",
        env = "MILLRACE_SERVER"
    )]
    server: Vec<String>,
    /// Print one JSON object a line
    #[arg(long, global = true)]
    pub json: bool,
    /// How long to keep trying a request or a record
    #[arg(long, global = true, value_name = "DURATION")]
    #[arg(default_value = "30s", value_parser = parse_timeout)]
    pub timeout: Duration,
    /// Compress the connection: none, gzip, snappy, lz4 or zstd
    #[arg(long, global = true, value_name = "CODEC")]
    #[arg(default_value = "none", value_parser = parse_codec)]
    compression: Codec,
    #[command(flatten)]
    security: SecurityArgs,
}

impl ClientArgs {
    pub fn connect(&self) -> Result<Client, Error> {
        let mut config = self.security.config(&self.server)?;
        config.compression = self.compression;
        config.request_timeout = self.timeout;
        // One silent address must leave time for the others.
        config.connect_timeout = self.timeout / self.server.len().max(1) as u32;
        Client::connect(config)
    }
}

fn parse_timeout(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text) {
        Ok(Duration::ZERO) => Err("it must be longer than zero".into()),
        other => other.map_err(|error| error.to_string()),
    }
}

fn parse_codec(name: &str) -> Result<Codec, &'static str> {
    Codec::from_name(name).ok_or("expected none, gzip, snappy, lz4 or zstd")
}

/// Splits an argument at its first `=`.
pub fn parse_pair(text: &str) -> Result<(String, String), &'static str> {
    let pair = text.split_once('=').filter(|(name, _)| !name.is_empty());
    let (name, value) = pair.ok_or("expected NAME=VALUE")?;
    Ok((name.to_owned(), value.to_owned()))
}
