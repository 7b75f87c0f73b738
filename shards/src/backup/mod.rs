//! A copy of every log of a running store, as they all were at one moment.
//!
//! ```text
//! format  the bytes of a backup
//! source  a leader's part: standing still, then exporting its log
//! take    the part of the node that was asked: the cut, and the stream of bytes
//! ```
//!
//! One lane affects another only through what it has applied. So if every leader stands still, and
//! none moves until all do, their applied states are those of one moment, as after a power cut.
//! `offline::restore` makes a store of the bytes.

pub(crate) mod format;
mod source;
mod take;

pub(crate) use source::{Sources, Step};
pub use take::Backup;

use millrace_state::Error;

fn failure(reason: impl ToString) -> Error {
    let reason = reason.to_string();
    Error::ClusterRejected { reason }
}
