//! Whether a failed write may be stored.

use std::fmt;

/// What became of a write that failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Outcome {
    /// Nothing was stored.
    NotAccepted,
    /// It may have been stored.
    Unknown,
}

impl Outcome {
    /// The value of the `outcome` field.
    pub fn name(self) -> &'static str {
        match self {
            Self::NotAccepted => "not_accepted",
            Self::Unknown => "unknown",
        }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
