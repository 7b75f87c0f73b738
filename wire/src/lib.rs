//! Millrace's codecs: the frames of Wire v2, Kafka and RocketMQ, with no I/O.
//!
//! Decoders borrow from their input and never panic on it, whatever it holds.
//! Encoders append to a buffer that the caller owns.

pub mod kafka;
pub mod rocketmq;
pub mod splice;
pub mod v2;
