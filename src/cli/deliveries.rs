//! What became of each line that `millrace produce` read.

use std::collections::VecDeque;
use std::io::{self, Write};

use futures_lite::future;
use millrace_client::{self as client, Delivery, Receipt, SendError};
use serde_json::json;

use super::output::{Outcome, Output, json_line, note};

/// Bounds the answers that wait behind one slow partition's.
const UNREPORTED_MAX: usize = 1 << 20;

/// It reports in the order of the input.
#[derive(Default)]
pub struct Deliveries {
    /// Each with its line's number.
    unreported: VecDeque<(u64, Delivery)>,
    /// Those that were sent or skipped.
    lines: u64,
    acknowledged: u64,
    not_accepted: u64,
    unknown: u64,
    /// The lowest line number that failed, and why.
    first_failure: Option<(u64, String)>,
    receipts: Option<Output>,
    /// If not, the receipts are the handles of timers.
    as_json: bool,
}

impl Deliveries {
    pub fn new(receipts: Option<Output>, as_json: bool) -> Self {
        Self {
            receipts,
            as_json,
            ..Self::default()
        }
    }

    pub fn has_failed(&self) -> bool {
        self.first_failure.is_some()
    }

    /// Counts a line that has no record.
    pub fn skip(&mut self) {
        self.lines += 1;
    }

    /// Blames the line after the last one counted.
    pub fn fail_next(&mut self, cause: impl ToString) {
        self.fail(self.lines + 1, cause);
    }

    pub async fn add(&mut self, delivery: Delivery) {
        self.lines += 1;
        self.unreported.push_back((self.lines, delivery));
        self.report_known();
        if self.unreported.len() >= UNREPORTED_MAX {
            self.report_next().await;
        }
    }

    /// Waits for the oldest line's answer; for ever if there is no such line.
    pub async fn report_next(&mut self) {
        match self.unreported.front_mut() {
            Some((_, delivery)) => _ = delivery.await,
            None => future::pending().await,
        }
        self.report_known();
    }

    fn report_known(&mut self) {
        let known = |(line, delivery): &(u64, Delivery)| Some((*line, delivery.result()?));
        while let Some((line, result)) = self.unreported.front().and_then(known) {
            self.unreported.pop_front();
            self.report(line, result);
        }
    }

    fn report(&mut self, line: u64, result: Result<Receipt, SendError>) {
        match &result {
            Ok(_) => self.acknowledged += 1,
            Err(error) => {
                match error.outcome {
                    client::Outcome::NotAccepted => self.not_accepted += 1,
                    client::Outcome::Unknown => self.unknown += 1,
                }
                self.fail(line, &error.cause);
            }
        }
        let as_json = self.as_json;
        self.print(|out| {
            let object = match result {
                Ok(Receipt {
                    timer: Some(timer), ..
                }) if !as_json => return writeln!(out, "{timer}"),
                _ if !as_json => return Ok(()),
                Ok(Receipt {
                    timer: Some(timer),
                    partition,
                    ..
                }) => json!({
                    "line": line,
                    "partition": partition,
                    "deliver_at": timer.due_ms,
                    "handle": timer.to_string(),
                }),
                Ok(Receipt {
                    partition, offset, ..
                }) => {
                    json!({ "line": line, "partition": partition, "offset": offset })
                }
                Err(SendError { outcome, cause, .. }) => {
                    json!({ "line": line, "outcome": outcome.name(), "error": cause.to_string() })
                }
            };
            json_line(out, &object)
        });
    }

    pub fn flush(&mut self) {
        self.print(Output::flush);
    }

    /// If nobody reads the receipts any more, the records still go out.
    fn print(&mut self, write: impl FnOnce(&mut Output) -> io::Result<()>) {
        if let Some(Err(error)) = self.receipts.as_mut().map(write) {
            self.receipts = None;
            if error.kind() != io::ErrorKind::BrokenPipe {
                self.fail_next(format!("cannot write to standard output: {error}"));
            }
        }
    }

    fn fail(&mut self, line: u64, cause: impl ToString) {
        if self
            .first_failure
            .as_ref()
            .is_none_or(|first| line < first.0)
        {
            self.first_failure = Some((line, cause.to_string()));
        }
    }

    /// Waits for the records that are on their way, and accounts for all.
    pub fn finish(mut self, verb: &str) -> Outcome {
        while let Some((line, delivery)) = self.unreported.pop_front() {
            self.report(line, delivery.wait());
        }
        self.flush();
        let Self {
            acknowledged,
            not_accepted,
            unknown,
            ..
        } = self;
        let noun = if acknowledged == 1 {
            "record"
        } else {
            "records"
        };
        let done = format!("{acknowledged} {noun} {verb}");
        let Some((line, cause)) = self.first_failure else {
            note(done);
            return Ok(());
        };
        let rest = format!("{not_accepted} not accepted, {unknown} with an unknown outcome");
        let sent = self.lines;
        Err(format!("line {line}: {cause}\n{done}, {rest}; stopped after {sent} lines").into())
    }
}
