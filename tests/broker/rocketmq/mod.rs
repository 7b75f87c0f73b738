//! RocketMQ's two protocols, spoken by small clients of our own.

pub mod client;
pub mod members;
pub mod pop;
mod replies;
mod sends;
mod signatures;
pub mod signing;
mod tls;
