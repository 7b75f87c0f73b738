//! What a node needs before any listener opens: its certificates, and threads for slow work.
//!
//! Hashing a token takes milliseconds and a TLS handshake a good part of one, so neither runs on a
//! shard. Each has a thread, so that a flood of one does not hold up the other.

mod bearer_message;
pub mod certificates;
mod client_name;
mod logins;
pub mod oauth;
mod scram;
mod secret;
mod signature;
mod threads;
mod tls;
mod tls_records;
mod worker;

pub use bearer_message::BearerMessage;
pub use certificates::{Certificates, TlsError, TlsFile, TlsSettings};
pub use client_name::{ClientName, Nameless};
pub use logins::Logins;
pub use millrace_state::access::Hash;
pub use scram::Scram;
pub use secret::{fingerprint, hash_token, keys_of, salted_bytes};
pub use signature::{Signature, SignatureError, Verdict};
pub use threads::{ComponentReport, LoginSettings, Security, Workers};
pub use tls::{HANDSHAKE_RECORD, Tls, accept};
pub use worker::Worker;
