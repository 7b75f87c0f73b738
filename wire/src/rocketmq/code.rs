//! The results that a reply's `code` can have.

pub const SUCCESS: i32 = 0;
/// A producer tries again.
pub const ERROR: i32 = 1;
/// Java's producer tries again.
pub const BUSY: i32 = 2;
pub const UNKNOWN_REQUEST: i32 = 3;
pub const BAD_MESSAGE: i32 = 13;
/// A producer tries again, on another broker if there is one.
pub const UNAVAILABLE: i32 = 14;
pub const NO_PERMISSION: i32 = 16;
pub const NO_TOPIC: i32 = 17;
pub const PULL_NONE_YET: i32 = 19;
pub const PULL_NONE_MATCHED: i32 = 20;
pub const PULL_OUT_OF_RANGE: i32 = 21;
pub const NOT_FOUND: i32 = 22;
pub const BAD_FILTER: i32 = 23;
pub const NO_SUBSCRIPTION: i32 = 24;
pub const OLD_SUBSCRIPTION: i32 = 25;
pub const NO_GROUP: i32 = 26;
pub const BAD_PARAMETER: i32 = 29;
pub const CONSUMER_NOT_ONLINE: i32 = 206;
/// To an ack or a change: the receipt no longer counts.
pub const NO_MESSAGE: i32 = 208;
pub const POP_TOO_MANY_WAITERS: i32 = 209;
pub const POP_NONE: i32 = 210;
pub const ILLEGAL_OPERATION: i32 = 604;
