//! Starts and stops a node's shards, one pinned thread for each core, and opens a stopped store.
//!
//! ```text
//! node, executor, shutdown   the threads
//! handle                     what other threads may ask of them
//! scrape                     their metrics, for Prometheus
//! store                      the lock on a store's directories
//! offline                    check, dump, repair, restore and forced recovery
//! ```

mod executor;
mod handle;
mod node;
mod offline;
mod scrape;
mod shutdown;
mod store;
mod topic_series;

pub use handle::Handle;
pub use millrace_broker::api::AUDIT_TARGET;
pub use millrace_broker::api::STAGES;
pub use millrace_broker::backup_format::{Contents as BackupContents, FormatError as BackupError};
pub use millrace_broker::{Health, StartError};
pub use millrace_protocols::connection::{Admission, Scraper, ScraperLogin};
pub use millrace_protocols::rocketmq;
pub use millrace_protocols::security::{
    BearerMessage, Certificates, ClientName, ComponentReport, Hash, LoginSettings, Scram, Security,
    Tls, TlsError, TlsFile, TlsSettings, fingerprint, hash_token, oauth,
};
pub use millrace_replication::cluster::{LaneRecovery, PROTOCOL_MAX, PROTOCOL_MIN, Recovery};
pub use millrace_replication::peers::{Credentials, CredentialsError, TlsFiles, Tokens};
pub use millrace_replication::{ClusterOptions, Options};
pub use node::{Endpoint, Node};
pub use offline::{
    DecodedEntry, LogName, OfflineError, RecoverError, RestoreError, StoppedStore, recover_stopped,
    restore,
};
pub use store::{Store, StoreError};
