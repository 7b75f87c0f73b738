//! Standard output of the client commands, and records as JSON.

use std::error::Error;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::fd::AsFd;

use base64::prelude::{BASE64_STANDARD, Engine};
use indexmap::IndexMap;
use millrace_client::{Bytes, ConsumedRecord};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::{Serialize, Serializer};

/// Standard output without the line buffering that `io::stdout` insists on.
pub type Output = BufWriter<File>;

pub fn open() -> io::Result<Output> {
    let file = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    Ok(BufWriter::with_capacity(256 * 1024, file))
}

/// Runs `print` and flushes. A reader that has gone away is no failure.
pub fn printing(print: impl FnOnce(&mut Output) -> Outcome) -> Outcome {
    let mut out = open()?;
    let result = print(&mut out).and_then(|()| Ok(out.flush()?));
    result.or_else(|error| match error.downcast_ref::<io::Error>() {
        Some(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        Some(error) => Err(format!("cannot write to standard output: {error}").into()),
        None => Err(error),
    })
}

/// Whether the reading end of the pipe is closed, found without writing.
pub fn reader_has_left(out: &Output) -> bool {
    let mut watched = [PollFd::new(out.get_ref(), PollFlags::empty())];
    poll(&mut watched, Some(&Timespec::default())).is_ok()
        && watched[0]
            .revents()
            .intersects(PollFlags::ERR | PollFlags::HUP)
}

/// A line on standard error, whose loss is no reason to stop.
pub fn note(text: impl std::fmt::Display) {
    _ = writeln!(io::stderr(), "{text}");
}

pub fn json_line(out: &mut impl Write, value: &impl Serialize) -> io::Result<()> {
    serde_json::to_writer(&mut *out, value)?;
    out.write_all(b"\n")
}

/// Kafka clients choose the names of groups and members freely.
pub fn printable(text: &str) -> String {
    let escape = |letter: char| match letter.is_control() {
        true => letter.escape_debug().to_string(),
        false => letter.to_string(),
    };
    text.chars().map(escape).collect()
}

/// Prints left-aligned columns, each as wide as its widest cell.
pub fn table<const N: usize>(
    out: &mut impl Write,
    titles: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> io::Result<()> {
    let rows: Vec<_> = std::iter::once(titles.map(String::from))
        .chain(rows)
        .collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: [usize; N] = std::array::from_fn(|column| width(column).unwrap_or(0));
    for row in &rows {
        let cells = row.iter().zip(widths);
        let line: String = cells
            .map(|(cell, width)| cell.clone() + &" ".repeat(width + 2 - cell.chars().count()))
            .collect();
        writeln!(out, "{}", line.trim_end())?;
    }
    Ok(())
}

/// A record as `--json` shows it.
#[derive(Serialize)]
pub struct JsonRecord<'a> {
    partition: u32,
    offset: u64,
    timestamp: i64,
    key: Option<JsonBytes<'a>>,
    value: Option<JsonBytes<'a>>,
    headers: IndexMap<&'a str, HeaderValues<'a>>,
}

impl<'a> From<&'a ConsumedRecord> for JsonRecord<'a> {
    fn from(record: &'a ConsumedRecord) -> Self {
        let json = |bytes: &'a Option<Bytes>| bytes.as_deref().map(JsonBytes::from);
        let mut headers = IndexMap::<_, HeaderValues<'_>>::new();
        for (name, value) in &record.headers {
            headers.entry(&**name).or_default().0.push(json(value));
        }
        Self {
            partition: record.partition,
            offset: record.offset,
            timestamp: record.timestamp,
            key: json(&record.key),
            value: json(&record.value),
            headers,
        }
    }
}

/// A string if the bytes are UTF-8, and otherwise `{"base64": "..."}`.
#[derive(Serialize)]
#[serde(untagged)]
pub enum JsonBytes<'a> {
    Text(&'a str),
    Binary { base64: String },
}

impl<'a> From<&'a [u8]> for JsonBytes<'a> {
    fn from(bytes: &'a [u8]) -> Self {
        match str::from_utf8(bytes) {
            Ok(text) => Self::Text(text),
            Err(_) => Self::Binary {
                base64: BASE64_STANDARD.encode(bytes),
            },
        }
    }
}

/// The one value of a header, or an array if its name is repeated.
#[derive(Default)]
struct HeaderValues<'a>(Vec<Option<JsonBytes<'a>>>);

impl Serialize for HeaderValues<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match &self.0[..] {
            [only] => only.serialize(serializer),
            several => several.serialize(serializer),
        }
    }
}

/// How a subcommand ends. An error is printed with its causes, and the exit status is 1.
pub type Outcome = Result<(), Box<dyn Error + Send + Sync>>;

/// An error followed by those of its causes that its own text does not already hold.
pub fn describe(error: &dyn Error) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |&cause| cause.source()) {
        let cause = cause.to_string();
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}

/// Node ids as one cell of a table.
pub fn ids<'a>(nodes: impl IntoIterator<Item = &'a u32>) -> String {
    let text = Vec::from_iter(nodes.into_iter().map(u32::to_string)).join(",");
    if text.is_empty() { "-".into() } else { text }
}
