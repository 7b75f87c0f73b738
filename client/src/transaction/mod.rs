//! Transactions: running them, and listing or aborting those of any producer.

pub(crate) mod admin;
pub(crate) mod producer;
