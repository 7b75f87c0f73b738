//! Why a call failed, with the code that its client is told.

use millrace_state::held::HeldError;
use millrace_state::queues::QueueError;
use millrace_state::{Error, GroupError};
use millrace_wire::rocketmq::code;
use millrace_wire::rocketmq::grpc::{Code, DecodeError, RpcStatus, Status};

use crate::connection::FrameRejection;
use crate::connection::http2::{Cut, ReadError};
use crate::rocketmq::refusal::{Cause, Refusal};
use crate::rocketmq::signatures::SignatureError;

pub(super) enum Failure {
    /// It is told in a reply.
    Status(Status),
    /// It is told in the trailers. The text is ASCII, with no `%`.
    Rpc(RpcStatus, &'static str),
    /// Nobody can be told.
    Cut,
    /// The broker is stopping, and has done nothing for it.
    NotStarted,
}

impl From<Status> for Failure {
    fn from(status: Status) -> Self {
        Self::Status(status)
    }
}

impl From<Cut> for Failure {
    fn from(Cut: Cut) -> Self {
        Self::Cut
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        of_error(error).into()
    }
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        of_refusal(refusal).into()
    }
}

impl From<SignatureError> for Failure {
    fn from(error: SignatureError) -> Self {
        match error {
            SignatureError::Unavailable(error) => error.into(),
            error => Status::new(Code::Unauthorized, error).into(),
        }
    }
}

impl From<DecodeError> for Failure {
    fn from(error: DecodeError) -> Self {
        let code = match error {
            DecodeError::TooManyFields(_) => Code::PayloadTooLarge,
            DecodeError::HeadTooLarge => Code::MessagePropertiesTooLarge,
            DecodeError::Malformed | DecodeError::Field(_) => Code::BadRequest,
        };
        Status::new(code, error).into()
    }
}

impl From<ReadError> for Failure {
    fn from(error: ReadError) -> Self {
        let invalid = |text| Self::Rpc(RpcStatus::InvalidArgument, text);
        match error {
            ReadError::Cut => Self::Cut,
            ReadError::Short => invalid("the request ended before a whole message"),
            ReadError::Excess => invalid("this method takes one message"),
            ReadError::Rejected(FrameRejection::Anonymous) => {
                Status::new(Code::Unauthorized, "the login has ended").into()
            }
            ReadError::Rejected(FrameRejection::TooLarge(key, bytes_max)) => {
                let text = format!("the request is over {bytes_max} bytes; see {key}");
                Status::new(Code::PayloadTooLarge, text).into()
            }
        }
    }
}

pub(super) fn of_error(error: Error) -> Status {
    of_refusal(error.into())
}

pub(super) fn of_refusal(refusal: Refusal) -> Status {
    let code = match (refusal.error(), refusal.code) {
        _ if matches!(refusal.cause, Cause::TooLarge) => Code::MessageBodyTooLarge,
        (Some(error), _) if is_refused_receipt(error) => Code::InvalidReceiptHandle,
        (Some(Error::Queue(QueueError::FilterConflict { .. })), _) => Code::IllegalFilterExpression,
        (Some(Error::Queue(_)), _) => Code::BadRequest,
        (Some(Error::Held(HeldError::HalfNotFound)), _) => Code::InvalidTransactionId,
        (Some(Error::Held(HeldError::InvalidDelay { .. })), _) => Code::IllegalDeliveryTime,
        (Some(Error::Group(GroupError::InvalidName)), _) => Code::IllegalConsumerGroup,
        (Some(Error::InvalidTopicName), _) => Code::IllegalTopic,
        (_, code::NO_TOPIC) => Code::TopicNotFound,
        (_, code::NO_GROUP) => Code::ConsumerGroupNotFound,
        (_, code::NO_PERMISSION) => Code::Forbidden,
        (_, code::BUSY) => Code::TooManyRequests,
        (_, code::BAD_FILTER) => Code::IllegalFilterExpression,
        (_, code::BAD_MESSAGE | code::BAD_PARAMETER | code::ILLEGAL_OPERATION) => Code::BadRequest,
        _ => Code::InternalServerError,
    };
    Status::new(code, refusal.remark)
}

/// Whether a receipt will never settle its message.
pub(super) fn is_refused_receipt(error: &Error) -> bool {
    matches!(
        error,
        Error::Queue(QueueError::StaleReceipt(_) | QueueError::InvalidReceipt)
    )
}

/// The status of a reply whose entries have these.
pub(super) fn overall<'a>(mut statuses: impl Iterator<Item = &'a Status>) -> Status {
    match statuses.next() {
        Some(first) if statuses.all(|other| other.code == first.code) => first.clone(),
        _ => Status::new(Code::MultipleResults, "see the entries"),
    }
}
