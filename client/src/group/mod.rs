//! Consumer groups: reading as a member, and administration.

pub(crate) mod admin;
pub(crate) mod consumer;
pub(crate) mod membership;
