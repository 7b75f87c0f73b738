//! `millrace backup` and `millrace restore`.

use std::fs::File;
use std::io::{self, BufReader, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use bytesize::ByteSize;
use indicatif::{ProgressBar, ProgressStyle};
use millrace_client::blocking::Client;
use serde_json::json;

use super::config::ConfigArgs;
use super::connect::ClientArgs;
use super::output::{self, Outcome, json_line, note, printing};

#[derive(Debug, clap::Args)]
pub struct BackupArgs {
    /// A new file, or - for standard output
    file: PathBuf,
    #[command(flatten)]
    client: ClientArgs,
}

#[derive(Debug, clap::Args)]
pub struct RestoreArgs {
    /// What `millrace backup` wrote, or - for standard input
    file: PathBuf,
    #[command(flatten)]
    config: ConfigArgs,
}

pub fn backup(args: BackupArgs) -> Outcome {
    let (path, is_piped) = (&args.file, args.file == Path::new("-"));
    if is_piped && io::stdout().is_terminal() {
        return Err("a backup is not text; name a file, or pipe it somewhere".into());
    }
    if !is_piped && path.symlink_metadata().is_ok() {
        return Err(
            format!("{path:?} exists; a backup overwrites nothing, so choose a new name").into(),
        );
    }
    let (client, mut bytes) = (args.client.connect()?, 0);
    if is_piped {
        // Unlike other output, half of a backup is a failure.
        let mut out = output::open()?;
        copy(&client, &mut out, &mut bytes)?;
    } else {
        let unwritable = |error: io::Error| format!("{path:?} cannot be written: {error}");
        let dir = path
            .parent()
            .filter(|dir| *dir != Path::new(""))
            .unwrap_or(Path::new("."));
        // It gets its name only once it is whole. It holds users' hashes, so only its owner reads it.
        let draft = tempfile::Builder::new()
            .prefix("millrace-")
            .suffix(".partial")
            .tempfile_in(dir);
        let mut draft = draft.map_err(unwritable)?;
        copy(&client, draft.as_file_mut(), &mut bytes)?;
        (draft.as_file().sync_all())
            .and_then(|()| Ok(draft.persist_noclobber(path)?))
            .and_then(|_| File::open(dir)?.sync_all())
            .map_err(unwritable)?;
    }
    if args.client.json && !is_piped {
        let file = path.to_string_lossy();
        return printing(|out| Ok(json_line(out, &json!({ "file": file, "bytes": bytes }))?));
    }
    note(format_args!("backed up {}", ByteSize(bytes)));
    Ok(())
}

fn copy(client: &Client, out: &mut impl Write, bytes: &mut u64) -> Outcome {
    let unwritable = |error: io::Error| format!("the backup cannot be written: {error}");
    let (mut backup, progress) = (client.backup()?, progress());
    while let Some(part) = backup.next_bytes()? {
        out.write_all(&part).map_err(unwritable)?;
        *bytes += part.len() as u64;
        progress.set_position(*bytes);
    }
    Ok(out.flush().map_err(unwritable)?)
}

/// Shown only on a terminal, and cleared when it is dropped.
fn progress() -> ProgressBar {
    let style = ProgressStyle::with_template("{bytes}, {bytes_per_sec}");
    ProgressBar::no_length().with_style(style.expect("the template is valid"))
}

pub fn restore(args: RestoreArgs) -> Outcome {
    let (config, path) = (args.config.load()?, &args.file);
    let contents = if path == Path::new("-") {
        millrace::restore(&config, progress().wrap_read(io::stdin().lock()))?
    } else {
        let file = File::open(path).map_err(|error| format!("{path:?} cannot be read: {error}"))?;
        millrace::restore(&config, progress().wrap_read(BufReader::new(file)))?
    };
    // Its time is a number from a file, and the formatter fails past the year 9999.
    let taken_ms = contents.taken_ms.clamp(0, 200_000_000_000_000) as u64;
    let taken = humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_millis(taken_ms));
    note(format_args!(
        "restored the store as it was at {taken}; start it with `millrace serve`"
    ));
    Ok(())
}
