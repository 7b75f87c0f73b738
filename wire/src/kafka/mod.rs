//! Kafka's framing: the APIs that we advertise, request headers, and primitive values.
//!
//! Whole messages are the job of the `kafka-protocol` crate, whose decoders allocate whatever an
//! array's length claims. A request must therefore pass [`Request::parse`] before they see it.

mod apis;
mod reader;
mod request;
mod shape;
mod writer;

pub use apis::{APIS, Api, RELEASE, key};
pub use reader::{ELEMENTS_MAX, FrameError, Reader};
pub use request::{Header, LENGTH_BYTES, Request};
pub use shape::{ELEMENT_BYTES, Field, Kind, Walk, Walked};
pub use writer::{Writer, put_length};
