//! Millrace's commit log. It knows nothing of topics or protocols.

pub mod disk;
pub mod host;
pub mod sim;
pub mod uring;
