//! One rule, through one way in, as one kind of caller.

use std::cell::OnceCell;
use std::fmt::Debug;

use millrace_client::{TopicOptions, blocking};

use super::callers::{Caller, ROOT};
use super::deployment::{Deployment, Protocol};
use super::rocketmq::session::Session;
use super::sessions::{DISCONNECTED, KafkaSession, WireSession};
use crate::support::WireError;

/// Why a request is refused, whatever its protocol.
#[derive(Clone, Copy, Debug)]
pub enum Refusal {
    NoLogin,
    /// Of a topic.
    NoPermission,
    ClosedTopic,
    TooLarge,
    OverQuota,
    AnonymousProducer,
}

/// A protocol's error code.
#[derive(Debug, PartialEq, Eq)]
pub struct Code(String);

impl From<WireError> for Code {
    fn from(error: WireError) -> Self {
        Self(error.code)
    }
}

impl From<millrace_client::Error> for Code {
    fn from(error: millrace_client::Error) -> Self {
        Self(error.code().map_or_else(|| error.to_string(), String::from))
    }
}

impl From<i16> for Code {
    fn from(code: i16) -> Self {
        Self(code.to_string())
    }
}

impl From<i32> for Code {
    fn from(code: i32) -> Self {
        Self(code.to_string())
    }
}

pub struct Case<'a> {
    pub deployment: &'a Deployment,
    pub protocol: Protocol,
    pub caller: Caller,
    rule: usize,
    root: OnceCell<blocking::Client>,
}

impl<'a> Case<'a> {
    pub fn new(
        deployment: &'a Deployment,
        rule: usize,
        protocol: Protocol,
        caller: Caller,
    ) -> Self {
        Self {
            deployment,
            protocol,
            caller,
            rule,
            root: OnceCell::new(),
        }
    }

    /// A name that no other case has.
    pub fn name(&self, label: &str) -> String {
        self.shared_name(&format!("{:?}-{label}", self.caller))
    }

    /// A name that is the same for each caller.
    pub fn shared_name(&self, label: &str) -> String {
        format!("rule{}-{:?}-{label}", self.rule, self.protocol)
    }

    /// Makes the topic with this shared name, and calls `fill`, unless an earlier caller has.
    pub fn topic(&self, label: &str, options: TopicOptions, fill: impl FnOnce(&str)) -> String {
        let name = self.shared_name(label);
        match self.root().create_topic(&name, options) {
            Ok(_) => {
                self.deployment.wait_for_topic(&name);
                fill(&name);
            }
            Err(error) => assert_eq!(error.code(), Some("topic_already_exists"), "{error}"),
        }
        name
    }

    pub fn root(&self) -> &blocking::Client {
        self.root.get_or_init(|| self.client(ROOT))
    }

    pub fn client(&self, user: &str) -> blocking::Client {
        self.deployment.client(Some(user)).unwrap()
    }

    pub fn wire(&self, user: Option<&str>) -> WireSession {
        WireSession::new(self.deployment, user)
    }

    pub fn kafka(&self, user: Option<&str>) -> KafkaSession<'a> {
        KafkaSession::new(self.deployment, user)
    }

    /// Over the case's protocol, which is one of RocketMQ's.
    pub fn rocketmq(&self, user: Option<&str>) -> Session {
        Session::open(self.deployment.nodes()[0], self.protocol, user)
    }

    pub fn code(&self, refusal: Refusal) -> Code {
        let (wire, kafka, remoting, grpc) = match refusal {
            Refusal::NoLogin => ("authentication_required", DISCONNECTED, 16, 40100),
            Refusal::NoPermission => ("NOT_AUTHORIZED_FOR_OPERATION", 29, 16, 40300),
            Refusal::ClosedTopic => ("NOT_AUTHORIZED_FOR_TOPIC", 29, 16, 40300),
            Refusal::TooLarge => ("record_too_large", 10, 13, 41301),
            Refusal::OverQuota => ("quota_exceeded", 7, 2, 42900),
            Refusal::AnonymousProducer => ("invalid_producer_id", 87, 13, 40000),
        };
        match self.protocol {
            Protocol::Wire => Code(wire.into()),
            Protocol::Kafka => kafka.into(),
            Protocol::RocketMq => Code::from(remoting),
            Protocol::RocketMqGrpc => Code::from(grpc),
        }
    }

    /// What its caller gets for using a topic that is closed to the outsider.
    pub fn refusal(&self) -> Option<Refusal> {
        match self.caller {
            Caller::Anonymous => Some(Refusal::NoLogin),
            Caller::Unpermitted => Some(Refusal::NoPermission),
            Caller::Outsider => Some(Refusal::ClosedTopic),
            Caller::Permitted | Caller::Administrator => None,
        }
    }

    /// Asserts that `outcome` is this refusal, or with `None` a success.
    #[track_caller]
    pub fn expect<T>(
        &self,
        what: impl Debug,
        outcome: Result<T, impl Into<Code>>,
        refusal: Option<Refusal>,
    ) -> Option<T> {
        let outcome = outcome.map_err(Into::into);
        let expected = refusal.map(|it| self.code(it));
        assert_eq!(outcome.as_ref().err(), expected.as_ref(), "{what:?}");
        outcome.ok()
    }
}
