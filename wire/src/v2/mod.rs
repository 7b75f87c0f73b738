//! Wire v2, the protocol of the cursus SDKs, and Millrace's additions to it.
//!
//! Integers are big-endian. A string is a `u32` length and that many bytes.

pub mod cbv2;
mod command;
mod crq2;
mod error;
pub mod extension;
pub mod frame;
pub mod negotiation;
mod ok_line;
mod publish;

pub mod transcode;

pub use command::Command;
pub use crq2::{Fields, Request, RequestWriter};
pub use error::{CODES, ErrorClass, TypedError};
pub use ok_line::{OkLine, OkWriter};
pub use publish::{Acks, Producer, PublishAck};
