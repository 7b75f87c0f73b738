//! What runs on each of Millrace's cores.
//!
//! ```text
//! runtime      pinned executors, acceptors and the channels between them (all of glommio)
//! connection   framing, admission and ordered replies, for any protocol
//! wire, kafka  the adapters of the two protocols
//! produce      what every adapter calls to write ...
//! fetch, seek  ... and to read
//! groups       consumer groups and their offsets, on the lanes that coordinate them
//! shard, mesh  routing to the core that owns a lane
//! controller   topic changes, through the catalog
//! lane         checks, appends and reads on one log
//! replica      that log as a Raft group
//! ```
//!
//! Everything from `produce` down takes its time, disk and mesh from the caller, so that the
//! simulator drives the same code as a broker.

mod budget;
mod connection;
mod controller;
mod deferred;
mod fetch;
mod groups;
mod inflate;
mod kafka;
mod lane;
mod mesh;
mod metrics;
mod offline;
mod options;
mod produce;
mod replica;
mod runtime;
mod seek;
mod shard;
mod signal;
mod store;
mod wire;

pub use fetch::{Fetch, Fetched};
pub use groups::{Claim, GroupView, MemberView, Position, Seat};
pub use lane::{Append, Lane, NewBatch, Page, Stored, Want, Written};
pub use mesh::{Answer, Message, Outbox, Responder};
pub use offline::{LogName, Meaning, OfflineError, StoppedStore};
pub use options::Options;
pub use replica::ReplicaError;
pub use runtime::{ComponentReport, Endpoint, Handle, Health, Listeners, Node};
pub use shard::{CATALOG_LANE, Setup, Shard, StartError, Tallies};
pub use store::{IDENTITY_FILE, Identity, Layout, Root, Store, StoreError};
