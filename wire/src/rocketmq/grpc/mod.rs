//! The messages of RocketMQ 5's gRPC service, `apache.rocketmq.v2.MessagingService`, and their framing.
//!
//! The structs have only the fields that the broker uses, and a decoder skips the rest. A `oneof` is
//! written as optional fields, which is the same on the wire.

mod calls;
mod common;
mod decode;
mod framing;
mod message;
mod settings;

pub use calls::*;
pub use common::*;
pub use decode::{BATCH_MAX, DecodeError, Request, decode_message};
pub use framing::{
    PREFIX_BYTES, Prefix, RpcStatus, parse_timeout, write_delivery_head, write_framed,
};
pub use message::*;
pub use settings::*;

/// What the path of every method begins with.
pub const SERVICE_PATH: &str = "/apache.rocketmq.v2.MessagingService/";
