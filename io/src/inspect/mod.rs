//! Tools for a lane that is not open: [`check()`] it, [`dump()`] it, or [`repair()`] it. The caller
//! keeps everyone else out of the directory.
//!
//! They take no account of other replicas: every entry that was written whole counts as committed.

mod check;
mod dump;
mod inspection;
mod repair;
mod repairer;
mod replay;
mod report;
mod salvage;
mod target;

pub use self::check::check;
pub use self::dump::{Dumped, dump};
pub use self::repair::repair;
pub use self::repairer::{EntrySpan, Repairer, StreamExtent};
pub use self::report::{Finding, Loss, Report};
pub use self::target::Target;
