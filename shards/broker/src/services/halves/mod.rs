//! Half messages: records that join their partition only if their producer commits them.
//!
//! ```text
//! owner    whose a half message is, and who may reach it
//! store    the lane's feature: preparing, settling, checking and searching
//! calls    what a shard asks of that feature
//! ask      on the shard that took the request: which calls it takes, and to which lanes
//! due      on that shard too: waiting until a group has checks
//! ```

mod ask;
mod calls;
mod due;
mod metrics;
mod owner;
mod store;

pub use ask::{HalfFilter, list, open_ids, poll_checks, prepare, settle};
pub use calls::{Settle, calls};
pub use due::DueGroups;
pub use metrics::samples;
pub use owner::{HalfAccess, ProducerGroup};
pub use store::{HalfStore, ListedHalf, NewHalf};
