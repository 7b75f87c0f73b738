//! The `millrace` command. Data goes to standard output, errors to standard error.

mod bench;
mod cli;
mod scrape;
mod tune;

use std::io::Write;
use std::process::ExitCode;

use clap::Parser;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    millrace::logging::exit_on_panic();
    match cli::Cli::parse().command.run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            // A closed standard error must not turn a failure into a panic.
            let _ = writeln!(std::io::stderr(), "error: {}", cli::describe(&*error));
            ExitCode::FAILURE
        }
    }
}
