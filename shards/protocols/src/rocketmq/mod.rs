//! RocketMQ's two protocols. The files of this folder are what they share: how RocketMQ's names,
//! messages and errors map onto Millrace's.

mod delivery;
pub mod filters;
pub mod grpc;
mod inflate;
pub mod message;
pub mod names;
pub mod position;
pub mod queues;
pub mod read;
pub mod refusal;
pub mod remoting;
pub mod retry;
pub mod search;
pub mod send;
pub mod signatures;
pub mod topics;
