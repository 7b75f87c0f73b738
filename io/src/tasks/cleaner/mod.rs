//! The task that frees the space of dead entries.
//!
//! - It takes liveness only from the older checkpoint, and touches only segments that lie wholly
//!   before that checkpoint's replay position. Recovery from either checkpoint therefore misses
//!   nothing.
//! - It only ever replaces whole segments, by [`rewrite`]. The [`ledger`] chooses which, but what is
//!   copied is decided afresh from the index, so a wrong count can waste work and never lose data.

mod aborted;
mod chunk;
mod compact;
mod followers;
mod key_map;
mod ledger;
mod pass;
mod rewrite;
mod task;
mod walk;

pub(crate) use self::task::run;
