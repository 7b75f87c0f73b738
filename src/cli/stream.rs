//! `millrace stream`: the event streams of a topic with `event_sourcing=true`.

use std::io::{self, Write};

use millrace_client::blocking::Client;
use millrace_client::{Error, ErrorClass, Event, StoredEvent};
use serde_json::json;

use super::connect::ClientArgs;
use super::lines::read_stdin;
use super::output::{JsonBytes, Outcome, Output, json_line, note, printing};

/// No frame can carry more.
const LINE_BYTES_MAX: usize = 64 << 20;

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    client: ClientArgs,
}

#[derive(Debug, clap::Args)]
struct Stream {
    topic: String,
    /// The stream's key
    #[arg(long)]
    key: String,
}

#[derive(Debug, clap::Subcommand)]
enum Action {
    /// Append each line of standard input as one event, and print its version
    Append(Append),
    /// Print a stream's events, one a line
    Read {
        #[command(flatten)]
        stream: Stream,
        /// The first version
        #[arg(long, value_name = "VERSION", default_value_t = 1)]
        from: u64,
        /// The last version; default: the stream's when the read starts
        #[arg(long, value_name = "VERSION")]
        to: Option<u64>,
    },
    /// Print a stream's version, which is 0 before its first event
    Version(Stream),
    /// Print a stream's snapshot, or save standard input as it
    Snapshot {
        #[command(flatten)]
        stream: Stream,
        /// Save the state as of this version
        #[arg(long, value_name = "VERSION")]
        save: Option<u64>,
    },
    /// Prove that every event of a stream is kept; the topic needs aggregate_replay=true
    Prove(Stream),
}

#[derive(Debug, clap::Args)]
struct Append {
    #[command(flatten)]
    stream: Stream,
    /// Fail unless the stream is at this version, 0 for a new one; default: whichever it is at
    #[arg(long, value_name = "VERSION")]
    expect: Option<u64>,
    /// The type of the events
    #[arg(long = "type", value_name = "TYPE", default_value = "")]
    event_type: String,
    /// The version of their schema
    #[arg(long, value_name = "N", default_value_t = 1)]
    schema_version: u32,
    /// Text to store beside each
    #[arg(long, value_name = "TEXT", default_value = "")]
    metadata: String,
    /// Give them the ids PREFIX-1, PREFIX-2 and so on, so that with --expect a repeat stores nothing twice
    #[arg(long, value_name = "PREFIX")]
    id: Option<String>,
}

pub fn run(args: Args) -> Outcome {
    let (client, as_json) = (args.client.connect()?, args.client.json);
    printing(|out| match &args.action {
        Action::Append(append) => append.run(&client, out, as_json),
        Action::Read { stream, from, to } => read(&client, stream, (*from, *to), out, as_json),
        Action::Version(Stream { topic, key }) => {
            let version = client.stream_version(topic, key)?;
            Ok(match as_json {
                true => json_line(out, &json!({ "version": version })),
                false => writeln!(out, "{version}"),
            }?)
        }
        Action::Snapshot { stream, save } => snapshot(&client, stream, *save, out, as_json),
        Action::Prove(Stream { topic, key }) => {
            let proof = client.prove_stream(topic, key)?;
            Ok(match as_json {
                true => json_line(out, &proof),
                false => writeln!(out, "versions 1 to {} are all kept", proof.event_count),
            }?)
        }
    })
}

impl Append {
    /// Offers `event` at a version that no stream reaches. The refusal names the current one.
    fn version_from_conflict(&self, client: &Client, event: &Event<'_>) -> Result<u64, Error> {
        let Stream { topic, key } = &self.stream;
        let Err(error) = client.append_event(topic, key, i64::MAX as u64, event.clone()) else {
            return Err(Error::Protocol(
                "it took an event at the wrong version".into(),
            ));
        };
        let conflict = error.broker().filter(|it| it.code == "version_conflict");
        let current = conflict.and_then(|it| it.field("current")?.parse().ok());
        current.ok_or(error)
    }

    fn run(&self, client: &Client, out: &mut Output, as_json: bool) -> Outcome {
        let Stream { topic, key } = &self.stream;
        // Unknown until the first event, for a user who may write but not read.
        let mut before = match self.expect {
            // A mistyped name should fail now, not once the first line has come.
            Some(version) => client.partition_count(topic).map(|_| Some(version))?,
            None => match client.stream_version(topic, key) {
                Err(error)
                    if error
                        .broker()
                        .is_some_and(|it| it.class == ErrorClass::Authorization) =>
                {
                    None
                }
                version => Some(version?),
            },
        };
        let mut count = 0;
        let input = read_stdin(LINE_BYTES_MAX)?;
        while let Ok(run) = input.recv_blocking() {
            for line in run?.lines() {
                count += 1;
                let id = self.id.as_ref().map(|prefix| format!("{prefix}-{count}"));
                let event = Event::new(line)
                    .event_type(&self.event_type)
                    .schema_version(self.schema_version)
                    .metadata(&self.metadata)
                    .id(id.as_deref().unwrap_or_default());
                let at_line = |error| format!("line {count}: {error}");
                let version = match before {
                    Some(version) => version,
                    None => *before.insert(
                        self.version_from_conflict(client, &event)
                            .map_err(at_line)?,
                    ),
                };
                let appended =
                    client.append_event(topic, key, version.saturating_add(count), event);
                let appended = appended.map_err(at_line)?;
                // The rest of the input is appended whether or not anyone reads this.
                _ = match as_json {
                    true => json_line(out, &appended),
                    false => writeln!(out, "{}", appended.version),
                }
                .and_then(|()| out.flush());
            }
        }
        Ok(())
    }
}

fn read(
    client: &Client,
    Stream { topic, key }: &Stream,
    (from, mut to): (u64, Option<u64>),
    out: &mut Output,
    as_json: bool,
) -> Outcome {
    let mut next = Some(from);
    while let Some(from) = next {
        let page = client.read_history(topic, key, from, to)?;
        if !page.is_complete {
            note(format_args!(
                "some events from version {from} on are no longer kept"
            ));
        }
        for event in &page.events {
            print_event(out, event, as_json)?;
        }
        (next, to) = (page.next_version, to.or(Some(page.version)));
    }
    Ok(())
}

fn print_event(out: &mut Output, event: &StoredEvent, as_json: bool) -> io::Result<()> {
    if !as_json {
        out.write_all(&event.payload)?;
        return out.write_all(b"\n");
    }
    let event = json!({
        "version": event.version,
        "offset": event.offset,
        "timestamp": event.timestamp,
        "type": event.event_type,
        "schema_version": event.schema_version,
        "metadata": event.metadata,
        "id": event.id,
        "value": JsonBytes::from(&event.payload[..]),
    });
    json_line(out, &event)
}

fn snapshot(
    client: &Client,
    Stream { topic, key }: &Stream,
    save: Option<u64>,
    out: &mut Output,
    as_json: bool,
) -> Outcome {
    if let Some(version) = save {
        let state = io::read_to_string(io::Read::take(io::stdin(), LINE_BYTES_MAX as u64));
        let state = state.map_err(|error| format!("cannot read standard input: {error}"))?;
        return Ok(client.save_snapshot(topic, key, version, &state)?);
    }
    let snapshot = client
        .read_snapshot(topic, key)?
        .ok_or("the stream has no snapshot")?;
    if as_json {
        return Ok(json_line(out, &snapshot)?);
    }
    note(format_args!("snapshot at version {}", snapshot.version));
    Ok(out.write_all(snapshot.payload.as_bytes())?)
}
