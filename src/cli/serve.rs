//! `millrace serve`.

use std::path::PathBuf;

use super::Outcome;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A TOML configuration file; without one, the defaults apply
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

pub fn run(args: Args) -> Outcome {
    Err(format!(
        "cannot serve {:?}: the broker is not built yet",
        args.config
    )
    .into())
}
