//! The examples under each command's help, and what to do next after an error.

use std::error::Error;

use clap::CommandFactory;
use millrace_client::Error as ClientError;

use super::Cli;

const EXAMPLES: &str = include_str!("examples.txt");

/// The command line, with each example under the help of the command that it shows.
pub fn command() -> clap::Command {
    let first_steps = "First steps:\n  millrace serve\n  millrace topic create orders\n  \
        echo paid | millrace produce orders\n  millrace consume orders\n\n\
        `millrace COMMAND --help` has examples of each.";
    Cli::command()
        .after_help(first_steps)
        .mut_subcommands(|command| {
            let own = EXAMPLES
                .lines()
                .filter(|line| words(line).nth(1) == Some(command.get_name()));
            let text = String::from_iter(own.map(|line| format!("\n  {line}")));
            command.after_help(format!("Examples:{text}"))
        })
}

/// Of the last `millrace` in a pipeline, up to any redirection.
fn words(example: &str) -> impl Iterator<Item = &str> {
    let command = &example[example.rfind("millrace ").unwrap_or(0)..];
    command
        .split(' ')
        .take_while(|word| !["|", "<", ">"].contains(word))
}

/// For the errors whose own text, which programs get too, does not say.
pub fn next_step(error: &(dyn Error + 'static)) -> Option<&'static str> {
    let error = error.downcast_ref::<ClientError>()?;
    Some(match (error, error.code().unwrap_or_default()) {
        (ClientError::Connect { .. }, _) => {
            "start a broker with `millrace serve`, or name one with --server; one with TLS needs --tls"
        }
        (ClientError::Timeout(_), _) => {
            "see `millrace cluster status` and the broker's log, or raise --timeout"
        }
        (_, "topic_not_found") => {
            "see `millrace topic list`, or make it with `millrace topic create`"
        }
        (_, "topic_already_exists") => "change it with `millrace topic alter`",
        (_, "partition_not_found" | "OFFSET_OUT_OF_RANGE") => {
            "`millrace topic describe` shows what there is"
        }
        (_, "distribution_not_enabled") => {
            "this is a single node; see `millrace top`, or give it a [cluster] section"
        }
        (_, "group_not_found") => "see `millrace group list`",
        (_, "group_in_use") => "stop its consumers first; `millrace group describe` names them",
        (_, "transaction_not_found") => "see `millrace txn list`",
        (_, "user_not_found") => "see `millrace user list`",
        (_, "authentication_required") => "log in with --user and --token-file",
        (_, "authentication_failed") => "check --user and its token",
        (_, "NOT_AUTHORIZED_FOR_OPERATION") => {
            "an administrator can grant that with `millrace user alter`"
        }
        (_, "NOT_AUTHORIZED_FOR_TOPIC") => {
            "`millrace topic describe` shows its auth_policy and lists"
        }
        (_, "storage_failed" | "storage_damaged") => {
            "see the broker's log, then `millrace log check`"
        }
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_has_an_example_and_every_example_parses() {
        for command in command().get_subcommands() {
            let help = command.get_after_help().unwrap().to_string();
            assert!(help.contains("millrace"), "{}", command.get_name());
        }
        for example in EXAMPLES.lines() {
            // Receipts and handles are checked as they are parsed, and these stand in for them.
            let error = command().try_get_matches_from(words(example)).err();
            let is_placeholder = |error: &clap::Error| {
                ["'RECEIPT'", "'HANDLE'"]
                    .iter()
                    .any(|word| error.to_string().contains(word))
            };
            assert!(
                error.as_ref().is_none_or(is_placeholder),
                "{example}: {error:?}"
            );
        }
    }
}
