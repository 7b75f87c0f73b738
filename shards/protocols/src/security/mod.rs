//! What a node needs before any listener opens: its certificates, and threads for slow work.
//!
//! Hashing a token takes milliseconds and a TLS handshake a good part of one, so neither runs on a
//! shard. Each has a thread, so that a flood of one does not hold up the other.

pub mod certificates;
mod logins;
mod scram;
mod secret;
mod threads;
mod tls;
mod tls_records;
mod worker;

pub use certificates::{Certificates, TlsError, TlsFile, TlsSettings};
pub use logins::Logins;
pub use scram::Scram;
pub use secret::{Hash, fingerprint, hash_token};
pub use threads::{ComponentReport, Security, Workers};
pub use tls::{Tls, accept};
pub use worker::Worker;
