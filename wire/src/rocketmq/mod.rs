//! RocketMQ's formats: remoting's frames, and the messages that travel in them.

pub mod code;
mod command;
mod fields;
mod frame;
pub mod grpc;
mod message;
mod properties;
mod reader;
mod recall;

pub use command::{Command, VERSION};
pub use fields::Fields;
pub use frame::{FRAME_BYTES_MAX, FrameError, measure};
pub use message::{BatchItem, StoredMessage, batch_items, offset_id, sys_flag};
pub use properties::{PROPERTIES_BYTES_MAX, Properties, property};
pub use recall::RecallHandle;
