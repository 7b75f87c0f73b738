//! RocketMQ's two protocols, spoken by small clients of our own.

mod admin;
mod bounds;
pub mod client;
mod client_rights;
mod fixture;
mod grpc_calls;
pub mod grpc_client;
mod grpc_transport;
pub mod members;
pub mod pop;
mod pulls;
pub mod replies;
mod retries;
mod sends;
mod signatures;
pub mod signing;
mod tls;
