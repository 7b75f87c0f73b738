//! Errors of timers and half messages.

use millrace_model::Offset;
use serde::{Deserialize, Serialize};

/// Why a request about a held record was refused.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum HeldError {
    #[error("{reason}")]
    InvalidDelay { reason: String },
    #[error("there is no such timer, or it is no longer known whether it fired or was recalled")]
    TimerNotFound,
    #[error("there is no such half message, or it was settled long ago")]
    HalfNotFound,
    #[error("the half message is already {}", .0.name())]
    AlreadySettled(HalfDecision),
}

/// What became of a half message. It is final.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum HalfDecision {
    Committed { offset: Offset },
    RolledBack,
}

impl HalfDecision {
    pub fn name(self) -> &'static str {
        match self {
            Self::Committed { .. } => "committed",
            Self::RolledBack => "rolled_back",
        }
    }
}
