//! What a shutdown, or the undoing of a failed start, finished and left unfinished.

use std::fmt;
use std::time::Duration;

use serde_json::json;

/// How each component stopped, in the order they were stopped.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
#[must_use = "a shutdown may be incomplete"]
pub struct ShutdownReport {
    /// One entry for each component that had been started.
    pub components: Vec<ComponentReport>,
    /// How long it all took.
    pub elapsed: Duration,
    /// Whether the deadline passed before the last component stopped.
    pub deadline_exhausted: bool,
}

/// How one component stopped.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ComponentReport {
    /// Its name, for people to read.
    pub component: String,
    /// How long it took to stop.
    pub elapsed: Duration,
    /// The work it did not finish. Empty after a clean stop.
    pub unfinished: Vec<String>,
}

impl ShutdownReport {
    /// Whether everything finished, within the deadline.
    pub fn is_complete(&self) -> bool {
        !self.deadline_exhausted && self.components.iter().all(|c| c.unfinished.is_empty())
    }

    /// The report as one line of JSON, as `millrace serve` prints it.
    pub fn to_json(&self) -> String {
        let milliseconds = |elapsed: Duration| elapsed.as_micros() as f64 / 1000.0;
        let components = self.components.iter().map(|report| {
            json!({
                "component": report.component,
                "elapsed_ms": milliseconds(report.elapsed),
                "unfinished": report.unfinished,
            })
        });
        let report = json!({
            "complete": self.is_complete(),
            "deadline_exhausted": self.deadline_exhausted,
            "elapsed_ms": milliseconds(self.elapsed),
            "components": components.collect::<Vec<_>>(),
        });
        report.to_string()
    }
}

impl fmt::Display for ShutdownReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.components.is_empty() {
            return f.write_str("nothing had been started");
        }
        if self.deadline_exhausted {
            f.write_str("deadline exhausted; ")?;
        }
        for (index, report) in self.components.iter().enumerate() {
            let separator = if index == 0 { "" } else { ", " };
            match &report.unfinished[..] {
                [] => write!(f, "{separator}{} stopped", report.component)?,
                work => write!(
                    f,
                    "{separator}{} unfinished ({})",
                    report.component,
                    work.join("; ")
                )?,
            }
        }
        Ok(())
    }
}
