//! The background tasks of an open log. Each has a `run` that ends when the log stops, and sleeps
//! on its own signal while it has no work.

pub(crate) mod checkpointer;
pub(crate) mod cleaner;
pub(crate) mod flusher;
pub(crate) mod index_merger;
pub(crate) mod key_merger;
pub(crate) mod space_manager;
pub(crate) mod zeroer;
