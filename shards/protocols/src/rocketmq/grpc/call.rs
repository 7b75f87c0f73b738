//! What the handler of a method takes, and what it gives.

use std::rc::Rc;
use std::time::Duration;

use millrace_broker::api::{Caller, Mode, TopicHandle};
use millrace_runtime::Permit;
use millrace_wire::rocketmq::grpc::{Code, Resource, Status, StatusResponse, write_framed};

use super::client::Client;
use super::client_id::ClientId;
use super::renewals::Leases;
use super::status::{Failure, of_refusal};
use crate::rocketmq::names::stored_name;
use crate::rocketmq::topics;

pub(super) struct Call {
    pub client: Rc<Client>,
    pub caller: Caller,
    /// The memory of a write's request.
    pub permit: Rc<Permit>,
    /// When the client stops waiting, on the shard's clock.
    pub deadline: Option<Duration>,
    pub headers: http::HeaderMap,
}

impl Call {
    pub fn client_id(&self) -> ClientId {
        ClientId::of(&self.headers)
    }

    pub fn topic<M: Mode>(&self, topic: &Option<Resource>) -> Result<TopicHandle<M>, Status> {
        topics::find(&self.caller, topic_name(topic)?).map_err(of_refusal)
    }
}

/// Like RocketMQ, it ignores the namespace.
pub(super) fn name(resource: &Option<Resource>) -> &str {
    resource.as_ref().map_or("", |resource| &resource.name)
}

/// The name as the client has it, if a topic can have it.
pub(super) fn topic_name(topic: &Option<Resource>) -> Result<&str, Status> {
    match stored_name(name(topic)) {
        Ok(_) => Ok(name(topic)),
        Err(refusal) => Err(Status::new(Code::IllegalTopic, refusal.remark)),
    }
}

/// The whole of a reply.
#[derive(Default)]
pub(super) struct Answer {
    /// Its messages, framed.
    pub bytes: Vec<u8>,
    pub permit: Option<Permit>,
    pub has_failed: bool,
    /// To be renewed once the reply has left.
    pub leases: Option<Leases>,
}

impl Answer {
    /// A reply of one message, which has `status` in it.
    pub fn new(message: &impl prost::Message, status: &Option<Status>) -> Self {
        let mut answer = Self::default();
        write_framed(message, &mut answer.bytes);
        answer.has_failed = status.as_ref().is_some_and(|it| it.code() != Code::Ok);
        answer
    }

    /// The reply of any method can be a status alone.
    pub fn of(status: Status) -> Self {
        let reply = StatusResponse {
            status: Some(status),
        };
        Self::new(&reply, &reply.status)
    }

    pub fn ok() -> Result<Self, Failure> {
        Ok(Self::of(Status::ok()))
    }
}
