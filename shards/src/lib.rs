//! What runs on each of Millrace's cores.
//!
//! ```text
//! runtime      pinned executors, acceptors, and the links between cores and nodes (all of glommio)
//! security     certificates, TLS and tokens, with threads for their slow work
//! connection   framing, authorization, admission and ordered replies, for any protocol
//! wire, kafka  the adapters of the two protocols
//! produce      what every adapter calls to write ...
//! fetch, seek  ... and to read
//! events, find  event streams and searches by key, over the rows that `keys` makes
//! groups       consumer groups and their offsets, on the lanes that coordinate them
//! queues       leases, retries and dead letters, on the lanes that hold the messages
//! transactions their coordinators and participants
//! shard, mesh  routing to the core that owns a lane
//! controller   changes to topics and nodes, through the catalog
//! cluster      statuses, routes, placement and repair between nodes
//! backup       a copy of every log, as of one moment
//! seat         the queue into a lane, here or on the node that leads it
//! lane         checks, appends and reads on one log
//! replica      that log as a Raft group
//! ```
//!
//! Everything from `produce` down takes its time, disk and mesh from the caller, so that the
//! simulator drives the same code as a broker.

mod accept;
mod backup;
mod cluster;
mod connection;
mod controller;
mod deferred;
mod events;
mod fetch;
mod find;
#[doc(hidden)]
pub mod fuzzing;
mod groups;
mod inflate;
mod kafka;
mod keys;
mod lane;
mod lifecycle;
mod limits;
mod mesh;
mod metrics;
mod offline;
mod options;
mod produce;
mod queues;
mod quotas;
mod replica;
mod runtime;
mod seat;
mod security;
mod seek;
mod shard;
mod sift;
mod stages;
mod store;
mod transactions;
mod usage;
mod wire;

pub use backup::Backup;
pub use backup::format::{Contents as BackupContents, FormatError as BackupError};
pub use cluster::{
    Channel, ClusterStatus, Kept, Leading, MESSAGE_BYTES_MAX, Network, NodeStatus, PROTOCOL_MAX,
    PROTOCOL_MIN, Peer, Record, Recovery, Report, Traffic, recover,
};
pub use events::{EventPage, Proof, Selection, StoredSnapshot, Stream};
pub use fetch::{Fetch, Fetched};
pub use groups::{Claim, GroupView, MemberStatus, MemberView, Position};
pub use lane::{
    Append, Checked, FoundHeld, HeldState, Holding, Isolation, Lane, Listed, NewBatch, NewHalf,
    Page, Stored, Want, Written,
};
pub use lifecycle::{Health, StartError};
pub use mesh::{Answer, Message, Outbox, Responder};
pub use offline::{
    LogName, Meaning, OfflineError, RecoverError, RestoreError, StoppedStore, recover_stopped,
    restore,
};
pub use options::{ClusterOptions, Options};
pub use queues::Pop;
pub use replica::{MEMBERSHIP_KIND, Membership, ReplicaError};
pub use runtime::{
    ComponentReport, Credentials, CredentialsError, Endpoint, Handle, Listeners, Node, TlsFiles,
};
pub use security::{
    Certificates, Hash, Scram, Security, Tls, TlsError, TlsSettings, fingerprint, hash_token,
};
pub use shard::{Caller, Setup, Shard};
pub use stages::{LaneTimes, STAGES};
pub use store::{IDENTITY_FILE, Identity, Layout, Root, Store, StoreError};
pub use transactions::{Request as TxnRequest, Standing};
pub use usage::Usage;
