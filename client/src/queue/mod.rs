//! Reading a topic as a work queue.

pub(crate) mod admin;
pub(crate) mod pop;
pub(crate) mod settle;
pub(crate) mod worker;
