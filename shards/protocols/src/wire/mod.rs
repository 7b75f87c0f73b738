//! The Wire v2 adapter. `commands` lists what it serves, and each other file decodes some of those
//! commands, sends their requests, and encodes the replies.

mod acls;
mod adapter;
mod backup;
mod batches;
mod call;
mod cluster;
mod commands;
mod consume;
mod continuations;
mod errors;
mod events;
mod fetch_records;
mod fetch_reply;
mod fetch_session;
mod fields;
mod find;
mod group_admin;
mod groups;
mod halves;
mod login;
mod payload;
mod publish;
mod queues;
mod quotas;
mod routes;
mod stream;
mod text;
mod topics;
mod transaction_admin;
mod transactions;
mod users;

pub use adapter::WireAdapter;
