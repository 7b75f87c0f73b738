//! `millrace user`.

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use bytesize::ByteSize;
use millrace_client::{User, UserOptions};
use rustix::rand::{GetRandomFlags, getrandom};
use serde_json::json;

use super::connect::ClientArgs;
use super::output::{Outcome, Output, json_line, printing, table};
use super::security::{read_token, read_token_file};

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    client: ClientArgs,
}

#[derive(Debug, clap::Subcommand)]
enum Action {
    /// Add a user. The first turns authentication on, and needs the permission admin
    Add {
        name: String,
        #[command(flatten)]
        rights: Rights,
        #[command(flatten)]
        token: NewToken,
        /// Give it no token, so that it logs in only by certificate, JWT or signature
        #[arg(long, conflicts_with_all = ["new_token_file", "generate"])]
        no_token: bool,
    },
    /// List the users
    List,
    /// Change a user's permissions or quotas
    Alter {
        name: String,
        #[command(flatten)]
        rights: Rights,
    },
    /// Replace a user's token, and end the logins made with the old one
    Passwd {
        name: String,
        #[command(flatten)]
        token: NewToken,
    },
    /// Set the secret with which RocketMQ's clients sign as a user, and end the logins made with any old one
    Secret {
        name: String,
        #[command(flatten)]
        secret: NewSecret,
    },
    /// Remove a user, and end its logins
    Remove { name: String },
}

#[derive(Debug, clap::Args)]
struct Rights {
    /// Of admin, topic.read, topic.write, group and transaction, joined by commas; or *
    #[arg(long, value_name = "LIST")]
    permissions: Option<String>,
    /// For writing through each node: 10MiB/s, say, or unlimited
    #[arg(long, value_name = "RATE")]
    write_quota: Option<String>,
    /// For reading through each node
    #[arg(long, value_name = "RATE")]
    read_quota: Option<String>,
}

impl From<Rights> for UserOptions {
    fn from(rights: Rights) -> Self {
        let mut options = Self::default();
        options.permissions = rights.permissions.map(|list| vec![list]);
        (options.write_quota, options.read_quota) = (rights.write_quota, rights.read_quota);
        options
    }
}

#[derive(Debug, clap::Args)]
#[group(multiple = false)]
struct NewToken {
    /// A file that holds the new token [default: standard input, if it is not a terminal]
    #[arg(long, value_name = "FILE")]
    new_token_file: Option<PathBuf>,
    /// Make up the token, and print it
    #[arg(long)]
    generate: bool,
}

impl NewToken {
    fn obtain(&self) -> Result<String, String> {
        match &self.new_token_file {
            Some(path) => read_token_file("--new-token-file", path),
            None if self.generate => generate(),
            None if io::stdin().is_terminal() => {
                Err("give --new-token-file or --generate, or pipe the token in".into())
            }
            None => read_token("standard input", io::stdin()),
        }
    }
}

#[derive(Debug, clap::Args)]
#[group(multiple = false)]
struct NewSecret {
    /// A file that holds the new secret [default: standard input, if it is not a terminal]
    #[arg(long, value_name = "FILE")]
    new_secret_file: Option<PathBuf>,
    /// Make up the secret, and print it
    #[arg(long)]
    generate: bool,
    /// Take the secret away
    #[arg(long)]
    remove: bool,
}

impl NewSecret {
    fn obtain(&self) -> Result<String, String> {
        match &self.new_secret_file {
            Some(path) => read_token_file("--new-secret-file", path),
            None if self.generate => generate(),
            None if io::stdin().is_terminal() => {
                Err("give --new-secret-file, --generate or --remove, or pipe the secret in".into())
            }
            None => read_token("standard input", io::stdin()),
        }
    }
}

fn generate() -> Result<String, String> {
    // The kernel fills a request this small whole.
    let mut bytes = [0; 24];
    getrandom(&mut bytes, GetRandomFlags::empty()).map_err(|it| it.to_string())?;
    Ok(BASE64_URL_SAFE_NO_PAD.encode(bytes))
}

pub fn run(args: Args) -> Outcome {
    let (client, json) = (args.client.connect()?, args.client.json);
    let (kind, command) = match args.action {
        Action::Secret { .. } => ("secret", "secret"),
        _ => ("token", "passwd"),
    };
    let (name, done, generated) = match args.action {
        Action::List => {
            let users = client.list_users()?;
            return printing(|out| Ok(list(out, &users, json)?));
        }
        Action::Add {
            name,
            rights,
            no_token: true,
            ..
        } => {
            client.add_user_without_token(&name, &rights.into())?;
            (name, "added", None)
        }
        Action::Add {
            name,
            rights,
            token,
            ..
        } => {
            let text = token.obtain()?;
            client.add_user(&name, &text, &rights.into())?;
            (name, "added", token.generate.then_some(text))
        }
        Action::Passwd { name, token } => {
            let text = token.obtain()?;
            client.set_user_token(&name, &text)?;
            (name, "changed", token.generate.then_some(text))
        }
        Action::Secret { name, secret } if secret.remove => {
            client.remove_signing_secret(&name)?;
            (name, "changed", None)
        }
        Action::Secret { name, secret } => {
            let text = secret.obtain()?;
            client.set_signing_secret(&name, &text)?;
            (name, "changed", secret.generate.then_some(text))
        }
        Action::Alter { name, rights } => {
            client.alter_user(&name, &rights.into())?;
            (name, "changed", None)
        }
        Action::Remove { name } => {
            client.remove_user(&name)?;
            (name, "removed", None)
        }
    };
    printing(|out| match (json, generated) {
        (_, Some(text)) => show_generated(out, &name, kind, &text, json).map_err(|error| {
            format!(
                "{name} was {done}, but the {kind} could not be shown: {error}; make another with \
                 `millrace user {command} --generate`"
            )
            .into()
        }),
        (true, None) => Ok(json_line(out, &json!({ "user": name }))?),
        (false, None) => Ok(writeln!(out, "{done} {name}")?),
    })
}

/// It cannot be asked for again, so here a closed pipe is a failure.
fn show_generated(
    out: &mut Output,
    name: &str,
    kind: &str,
    text: &str,
    json: bool,
) -> io::Result<()> {
    match json {
        true => json_line(out, &json!({ "user": name, kind: text }))?,
        false => writeln!(out, "{text}")?,
    }
    out.flush()
}

fn list(out: &mut Output, users: &[User], json: bool) -> io::Result<()> {
    if json {
        return users.iter().try_for_each(|user| json_line(out, user));
    }
    let rate = |quota: Option<u64>| quota.map_or("-".into(), |it| format!("{}/s", ByteSize(it)));
    let rows = users.iter().map(|user| {
        [
            user.name.clone(),
            user.permissions.join(","),
            rate(user.write_quota),
            rate(user.read_quota),
            if user.configured { "config" } else { "command" }.into(),
            if user.has_token { "yes" } else { "no" }.into(),
            if user.has_signing_secret { "yes" } else { "no" }.into(),
        ]
    });
    table(
        out,
        [
            "USER",
            "PERMISSIONS",
            "WRITE",
            "READ",
            "FROM",
            "TOKEN",
            "SECRET",
        ],
        rows,
    )
}
