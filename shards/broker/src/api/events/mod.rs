//! Event streams. Any node takes these requests, and asks the leader of the stream's lane.

mod handle;
mod read;
mod replay;
mod write;

pub use handle::EventStreamHandle;
pub use read::{Events, GetStreamVersion, ReadEvents};
pub use replay::{ProveReplay, ReadReplayRange, ReplayError, ReplayGap, ReplayHandle, ReplayProof};
pub use write::{AppendEvent, AppendingEvent, EventId, SaveSnapshot, SnapshotError};
