//! One request or reply of the remoting protocol, in either direction.

use std::fmt::Display;

use bytes::Bytes;

use super::code;
use super::fields::Fields;

/// RocketMQ 5.5.0. Clients turn features on by the version in our replies.
pub const VERSION: i32 = 513;

const REPLY: i32 = 1;
const ONEWAY: i32 = 2;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Command {
    /// A request's kind, or a reply's result.
    pub code: i32,
    /// Of its sender, such as `JAVA` or `GO`.
    pub language: &'static str,
    pub version: i32,
    /// A reply repeats its request's.
    pub opaque: i32,
    pub flag: i32,
    /// Why a request failed.
    pub remark: String,
    pub fields: Fields,
    pub body: Bytes,
}

impl Command {
    /// A request that wants a reply.
    pub fn request(code: i32) -> Self {
        Self {
            code,
            language: "JAVA",
            version: VERSION,
            opaque: 0,
            flag: 0,
            remark: String::new(),
            fields: Fields::default(),
            body: Bytes::new(),
        }
    }

    /// A request that wants none.
    pub fn oneway(code: i32) -> Self {
        Self {
            flag: ONEWAY,
            ..Self::request(code)
        }
    }

    /// A reply with one of the results in [`code`].
    pub fn reply(code: i32) -> Self {
        Self {
            flag: REPLY,
            ..Self::request(code)
        }
    }

    pub fn success() -> Self {
        Self::reply(code::SUCCESS)
    }

    /// Adds a field.
    pub fn with(mut self, name: &str, value: impl Display) -> Self {
        self.fields.push(name, value);
        self
    }

    pub fn with_body(mut self, body: impl Into<Bytes>) -> Self {
        self.body = body.into();
        self
    }

    pub fn with_remark(mut self, remark: impl Into<String>) -> Self {
        self.remark = remark.into();
        self
    }

    pub fn is_reply(&self) -> bool {
        self.flag & REPLY != 0
    }

    pub fn is_oneway(&self) -> bool {
        self.flag & ONEWAY != 0
    }
}
