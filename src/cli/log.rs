//! `millrace log`: checks, dumps and repairs the files of a stopped broker.

use std::io::{self, Write};
use std::ops::ControlFlow;

use millrace_io::inspect::{Dumped, Finding, Loss, Report};
use millrace_shards::{DecodedEntry, LogName, StoppedStore};
use serde_json::{Value, json};

use super::config::ConfigArgs;
use super::output::{self, Outcome, Output, json_line, note, printing};

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    config: ConfigArgs,
    /// Only this log: `catalog`, or a lane such as `lane-0`
    #[arg(long, value_name = "LOG", global = true)]
    only: Option<String>,
    /// Print one JSON object a line
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::Subcommand)]
enum Action {
    /// Verify every file, and name any damage and the offsets that it affects
    Check,
    /// Print the entries, one a line
    Dump,
    /// Keep all that can be read of a single node's damaged logs, and give up the rest for good
    Repair,
}

pub fn run(args: Args) -> Outcome {
    let config = args.config.load()?;
    millrace::prepare_host()?;
    let store = StoppedStore::open(config.metadata_dir(), config.data_dir())?;
    if args.action == Action::Repair && store.has_peers() {
        return Err(
            "this node is in a cluster, whose other nodes rebuild a damaged log once it starts"
                .into(),
        );
    }
    let mut logs = store.logs();
    if let Some(only) = &args.only {
        logs.retain(|log| log.to_string() == *only);
        if logs.is_empty() {
            return Err(format!("this store has no log named {only:?}").into());
        }
    }
    if args.action == Action::Dump {
        return printing(|out| {
            logs.iter()
                .try_for_each(|log| dump(&store, *log, args.json, out))
        });
    }
    // A reader that leaves early must not turn damage into success, so this is not `printing`.
    let mut out = output::open()?;
    let (mut damaged, mut failed) = (0, 0);
    for log in logs {
        let mut result = store.check(log);
        let is_damaged = result
            .as_ref()
            .is_ok_and(|report| !report.findings.is_empty());
        let repairs = is_damaged && args.action == Action::Repair && store.is_catalog_whole();
        if repairs {
            result = store.repair(log);
        }
        let status = match (is_damaged, repairs) {
            (false, _) => "sound",
            (true, false) => "damaged",
            (true, true) => "repaired",
        };
        damaged += usize::from(is_damaged && !repairs);
        failed += usize::from(result.is_err());
        match result {
            Ok(report) if args.json => json_line(&mut out, &to_json(&store, log, status, &report))?,
            Ok(report) => print_report(&store, log, status, &report, &mut out)?,
            Err(error) if args.json => {
                json_line(
                    &mut out,
                    &json!({"log": log.to_string(), "status": "failed", "error": error.to_string()}),
                )?;
            }
            Err(error) => writeln!(out, "{log}: failed: {error}")?,
        }
        out.flush()?;
    }
    match (failed, damaged) {
        (0, 0) => Ok(()),
        (0, _) if args.action == Action::Repair => {
            Err("no lane can be repaired while the catalog is not whole".into())
        }
        (0, _) if store.has_peers() => Err(format!(
            "{damaged} of the logs are damaged; start this node, and its cluster rebuilds them"
        )
        .into()),
        (0, _) => Err(format!(
            "{damaged} of the logs are damaged; `millrace log repair` keeps what can be read"
        )
        .into()),
        _ => Err(format!(
            "{failed} of the logs could not be read to the end, and were left as they are"
        )
        .into()),
    }
}

fn partition_text(store: &StoppedStore, id: u64) -> String {
    match store.partition(id) {
        Some((topic, number)) => format!("topic {topic:?} partition {number}"),
        None => format!("partition id {id}"),
    }
}

fn offsets_json(store: &StoppedStore, loss: &Loss) -> Value {
    if loss.stream >= millrace_io::UNORDERED_STREAMS {
        return json!({ "held": true });
    }
    let (topic, partition) = store.partition(loss.stream).unzip();
    json!({
        "topic": topic,
        "partition": partition,
        "partition_id": loss.stream,
        "first_offset": loss.first_offset,
        "last_offset": loss.last_offset,
    })
}

fn to_json(store: &StoppedStore, log: LogName, status: &str, report: &Report) -> Value {
    let finding = |Finding { damage, losses }: &Finding| {
        json!({
            "file": damage.file.to_string_lossy(),
            "position": damage.position,
            "problem": damage.kind.to_string(),
            "lost": Vec::from_iter(losses.iter().map(|loss| offsets_json(store, loss))),
        })
    };
    json!({
        "log": log.to_string(),
        "status": status,
        "segments": report.segments,
        "live_batches": report.live_entries,
        "live_bytes": report.live_bytes,
        "damage": Vec::from_iter(report.findings.iter().map(finding)),
        "unknown_losses": report.has_unknown_losses,
        "state_lost": report.has_lost_state,
    })
}

fn print_report(
    store: &StoppedStore,
    log: LogName,
    status: &str,
    report: &Report,
    out: &mut Output,
) -> io::Result<()> {
    let Report {
        segments,
        live_entries,
        live_bytes,
        ..
    } = report;
    writeln!(
        out,
        "{log}: {status}: {segments} segments, {live_entries} live batches, {live_bytes} bytes"
    )?;
    for Finding { damage, losses } in &report.findings {
        writeln!(out, "  {damage}")?;
        for Loss {
            stream,
            first_offset,
            last_offset,
        } in losses
        {
            if *stream >= millrace_io::UNORDERED_STREAMS {
                writeln!(out, "    lost: timers, a recall or a half message")?;
                continue;
            }
            writeln!(
                out,
                "    lost: {} offsets {first_offset} to {last_offset}",
                partition_text(store, *stream)
            )?;
        }
    }
    if report.has_lost_state {
        writeln!(
            out,
            "  No checkpoint is left: group commits, producer state and trims may be lost."
        )?;
    }
    if report.has_unknown_losses {
        writeln!(
            out,
            "  Entries of unknown content are lost too. If one held the last records of a partition, \
             their offsets will be issued again."
        )?;
    }
    Ok(())
}

fn dump(store: &StoppedStore, log: LogName, is_json: bool, out: &mut Output) -> Outcome {
    let mut print = |dumped: Dumped<'_>| {
        let (file, position, entry) = match dumped {
            Dumped::Entry {
                file,
                position,
                entry,
            } => (file, position, entry),
            Dumped::Invalid(damage) => {
                note(format_args!("skipped: {damage}"));
                return Ok(());
            }
        };
        let file = file.file_name().unwrap_or_default().to_string_lossy();
        let (index, term, bytes) = (entry.index, entry.term, entry.data.len());
        let records = |span: &millrace_io::inspect::EntrySpan| Loss {
            stream: span.place.stream,
            first_offset: span.first_offset,
            last_offset: span.place.last_offset,
        };
        if is_json {
            let mut line = json!({"log": log.to_string(), "file": file, "position": position, "index": index, "term": term, "bytes": bytes});
            match log.decode(entry) {
                DecodedEntry::Records(span) => {
                    line["records"] = offsets_json(store, &records(&span))
                }
                DecodedEntry::Other(words) => line["change"] = words.into(),
            }
            return json_line(out, &line);
        }
        write!(
            out,
            "{log} {file}@{position} index {index} term {term} bytes {bytes} "
        )?;
        match log.decode(entry) {
            DecodedEntry::Records(span) => {
                let Loss {
                    stream,
                    first_offset,
                    last_offset,
                } = records(&span);
                writeln!(
                    out,
                    "Records {} offsets {first_offset} to {last_offset}",
                    partition_text(store, stream)
                )
            }
            DecodedEntry::Other(words) => writeln!(out, "{words}"),
        }
    };
    let mut printed = Ok(());
    store.dump(log, &mut |dumped| {
        printed = print(dumped);
        if printed.is_ok() {
            ControlFlow::Continue(())
        } else {
            ControlFlow::Break(())
        }
    })?;
    Ok(printed?)
}
