//! RocketMQ's two protocols. `rows` has a request of each kind, which the other files put to use.

mod mutations;
pub mod rows;
pub mod rules;
pub mod session;
