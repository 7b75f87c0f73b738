//! The `millrace` command. Data goes to standard output, errors to standard error.

mod cli;

use std::process::ExitCode;

use clap::FromArgMatches;

use cli::command::{Cli, command};
use cli::output::{describe, note};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    millrace::logging::exit_on_panic();
    let parsed = Cli::from_arg_matches(&command().get_matches());
    match parsed.unwrap_or_else(|error| error.exit()).command.run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            note(format_args!("error: {}", describe(&*error)));
            if let Some(step) = cli::help::next_step(&*error) {
                note(format_args!("next: {step}"));
            }
            ExitCode::FAILURE
        }
    }
}
