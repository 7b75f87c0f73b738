//! `millrace config`, and the option by which every command on a broker's host finds its settings.

use std::io::Write;
use std::path::PathBuf;

use millrace::{Config, ConfigError};

use super::output::{Outcome, note, printing};

#[derive(Clone, Debug, clap::Args)]
pub struct ConfigArgs {
    /// The broker's TOML file; without one, the defaults apply. Variables such as
    /// MILLRACE_BROKER_LISTEN override either
    #[arg(long, global = true, value_name = "FILE", env = "MILLRACE_CONFIG")]
    config: Option<PathBuf>,
}

impl ConfigArgs {
    pub fn load(&self) -> Result<Config, ConfigError> {
        Config::load(self.config.as_deref())
    }
}

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    config: ConfigArgs,
}

#[derive(Debug, clap::Subcommand)]
enum Action {
    /// Check the settings, the files that they name, and this host. It is safe beside a running broker
    Check,
    /// Print every setting in effect as TOML, with where it came from
    Print,
}

pub fn run(args: Args) -> Outcome {
    let config = args.config.load()?;
    let warnings = tracing_subscriber::fmt().with_max_level(tracing::Level::WARN);
    warnings
        .without_time()
        .with_target(false)
        .with_writer(std::io::stderr)
        .init();
    let settings = config.check()?;
    match args.action {
        Action::Check => note("the configuration is valid on this host"),
        Action::Print => printing(|out| Ok(writeln!(out, "{}", settings.trim_end())?))?,
    }
    Ok(())
}
