//! The Wire v2 adapter. `commands` lists what it serves, and each other file decodes some of those
//! commands, sends their requests, and encodes the replies.

mod adapter;
mod backup;
mod call;
mod cluster;
mod commands;
mod consume;
mod continuations;
mod epochs;
mod errors;
mod escape;
mod event_errors;
mod events;
mod find;
mod gate;
mod group_admin;
mod groups;
mod halves;
mod login;
mod origin;
mod publish;
mod queues;
mod routes;
mod stream;
mod timers;
mod topics;
mod transaction_admin;
mod transaction_errors;
mod transactions;
mod users;

pub use adapter::WireAdapter;
