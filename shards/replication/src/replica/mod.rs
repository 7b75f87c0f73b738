//! One member of one Raft group, over one commit log: the only write path, for lanes and the
//! catalog alike. raft-rs is used in this module and nowhere else.
//!
//! - An entry is applied once it is committed and on this node's disk.
//! - A replica serves only while it leads, has applied an entry of its own term, and has lately
//!   heard from a majority. It serves reads only while no other can be elected.
//! - A reply waits until its entry reaches the [`Stage`] that it asks for. If leadership is lost
//!   first, its outcome is unknown.
//!
//! [`Replica`] has three sides: `handle` for the lane, `driver` for the task that writes, sends and
//! applies, and `control` for the supervisor. Each part below them owns its state:
//!
//! ```text
//! consensus    raft-rs's node, together with the next six
//! storage      the recent entries, in memory
//! members      who is in the group
//! followers    on a leader: how far each follower is, which `catch_up` acts on
//! elections    when to campaign, and when to hand over
//! lease        how long a leader may serve reads
//! vote_guard   voting after a torn flush
//! replies      replies that wait for their entries
//! space        full disks
//! pause        pausing for a backup
//! ```

mod catch_up;
mod compactable;
mod consensus;
mod control;
mod convert;
mod driver;
mod elections;
mod error;
mod flushes;
mod followers;
mod group;
mod handle;
mod lease;
mod machine;
mod members;
mod pause;
mod replies;
mod space;
mod storage;
mod timeouts;
mod vote_guard;

pub use convert::from_peer;
pub use driver::Observer;
pub use error::ReplicaError;
pub use group::Membership;
pub use handle::Replica;
pub(crate) use machine::Size;
pub use machine::{AppliedState, MEMBERSHIP_KIND, Machine};
pub use replies::Stage;
pub use timeouts::TICK;
