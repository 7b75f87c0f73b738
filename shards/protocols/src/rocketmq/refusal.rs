//! Why a request failed, with remoting's code for it.

use millrace_broker::api::{ChangeTopicError, PrepareError, PublishError};
use millrace_model::batch::ErrorKind;
use millrace_state::access::AccessError;
use millrace_state::held::HeldError;
use millrace_state::{Error, GroupError};
use millrace_wire::rocketmq::code;

#[derive(Clone, Debug)]
pub struct Refusal {
    /// One of [`code`].
    pub code: i32,
    /// For people.
    pub remark: String,
    /// For a protocol whose codes tell more apart.
    pub cause: Cause,
}

#[derive(Clone, Debug)]
pub enum Cause {
    /// The code says all that is known.
    Request,
    /// A message is over its topic's limit.
    TooLarge,
    Broker(Box<Error>),
}

impl Refusal {
    pub fn new(code: i32, remark: impl ToString) -> Self {
        Self {
            code,
            remark: remark.to_string(),
            cause: Cause::Request,
        }
    }

    pub fn bad_parameter(remark: impl ToString) -> Self {
        Self::new(code::BAD_PARAMETER, remark)
    }

    pub fn bad_message(remark: impl ToString) -> Self {
        Self::new(code::BAD_MESSAGE, remark)
    }

    pub fn too_large(remark: impl ToString) -> Self {
        Self {
            cause: Cause::TooLarge,
            ..Self::bad_message(remark)
        }
    }

    /// The broker's error, if it came from one.
    pub fn error(&self) -> Option<&Error> {
        match &self.cause {
            Cause::Broker(error) => Some(error),
            _ => None,
        }
    }
}

fn code_of(error: &Error) -> i32 {
    match error {
        Error::TopicNotFound { .. } | Error::PartitionRetired => code::NO_TOPIC,
        Error::Denied { .. }
        | Error::ReservedTopic { .. }
        | Error::Access(
            AccessError::LoginRequired
            | AccessError::NotAllowed { .. }
            | AccessError::OthersTransaction,
        ) => code::NO_PERMISSION,
        Error::PartitionNotFound { .. }
        | Error::InvalidTopicName
        | Error::InvalidSetting { .. }
        | Error::ImmutableSetting { .. }
        | Error::TooFewPartitions { .. }
        | Error::OffsetOutOfRange { .. }
        | Error::Group(GroupError::InvalidName) => code::BAD_PARAMETER,
        Error::OverQuota => code::BUSY,
        Error::StorageFull
        | Error::StorageFailed { .. }
        | Error::Timeout { .. }
        | Error::ShuttingDown { .. }
        | Error::NotLeader { .. }
        | Error::NotReady
        | Error::TooFewInSync { .. } => code::UNAVAILABLE,
        Error::InvalidFilter { .. } => code::BAD_FILTER,
        Error::Group(GroupError::NotFound) => code::NO_GROUP,
        Error::Held(HeldError::InvalidDelay { .. }) | Error::Stream(_) => code::BAD_MESSAGE,
        Error::Held(_) => code::ILLEGAL_OPERATION,
        _ => code::ERROR,
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self {
            code: code_of(&error),
            remark: error.to_string(),
            cause: Cause::Broker(Box::new(error)),
        }
    }
}

impl From<PublishError> for Refusal {
    fn from(error: PublishError) -> Self {
        match error {
            PublishError::Other(error) => error.into(),
            PublishError::Batch(error) if error.kind() == ErrorKind::TooLarge => {
                Self::too_large(error)
            }
            error => Self::bad_message(error),
        }
    }
}

impl From<PrepareError> for Refusal {
    fn from(error: PrepareError) -> Self {
        match error {
            PrepareError::Publish(error) => error.into(),
            error => Self::bad_message(error),
        }
    }
}

impl From<ChangeTopicError> for Refusal {
    fn from(error: ChangeTopicError) -> Self {
        match error {
            ChangeTopicError::Other(error) => error.into(),
            error => Self::new(code::ERROR, error),
        }
    }
}
