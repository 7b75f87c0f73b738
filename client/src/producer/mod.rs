//! Sending records: callers fill batches, and one thread sends them.
//!
//! - There is no linger timer. Batches grow while earlier ones are in flight.
//! - Unanswered records take at most `buffer_bytes_max`; then `send` waits.
//! - Every record's [`Delivery`] resolves, by `delivery_timeout` at the latest.

mod buffer;
pub(crate) mod config;
pub(crate) mod delivery;
mod driver;
pub(crate) mod handle;
mod link;
mod queue;
#[cfg(test)]
mod tests;
