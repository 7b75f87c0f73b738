//! Checks, dumps, repairs and restores a store that no broker is using, on the calling thread.

mod recover;
mod repair;
mod restore;
mod stopped;

pub use recover::{RecoverError, recover_stopped};
pub use restore::{RestoreError, restore};
pub use stopped::{DecodedEntry, LogName, OfflineError, StoppedStore};
