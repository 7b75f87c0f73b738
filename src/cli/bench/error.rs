//! Why a run failed.

use std::io;
use std::time::Duration;

use super::check::Faults;

/// Why a run failed.
#[derive(Debug, thiserror::Error)]
pub enum BenchError {
    #[error("{0}")]
    Flags(String),
    #[error("could not {action}: {error}")]
    Io { action: String, error: io::Error },
    #[error(transparent)]
    Host(io::Error),
    #[error("a load core failed: {0}")]
    Executor(String),
    #[error("the temporary broker {what}; its last output was:\n{output}")]
    Broker { what: String, output: String },
    #[error("the broker refused a request: {0}")]
    Refused(String),
    #[error("bad reply from the broker: {0}")]
    Reply(String),
    #[error("the topic {0:?} does not exist")]
    NoTopic(String),
    #[error("no record moved for {0:?}")]
    Stalled(Duration),
    #[error("nothing was measured: the topic is empty, or the run stopped within its warm-up")]
    NothingMeasured,
    #[error(
        "records went wrong: {} lost, {} duplicated, {} reordered, {} corrupt",
        .0.lost, .0.duplicated, .0.reordered, .0.corrupt
    )]
    Faults(Faults),
    #[error("interrupted")]
    Interrupted,
}

impl BenchError {
    pub(super) fn io(action: impl Into<String>) -> impl FnOnce(io::Error) -> Self {
        |error| Self::Io {
            action: action.into(),
            error,
        }
    }
}
