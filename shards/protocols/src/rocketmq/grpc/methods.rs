//! The methods that are served. Any other is UNIMPLEMENTED.

use std::pin::Pin;

use bytes::Bytes;
use millrace_wire::rocketmq::grpc::{self, Request, SERVICE_PATH};

use super::call::{Answer, Call};
use super::status::Failure;
use super::{receives, routes, sends, settles, telemetry};

type Answering<'a> = Pin<Box<dyn Future<Output = Result<Answer, Failure>> + 'a>>;

pub(super) enum Handler {
    /// It takes one message.
    Single(Single),
    Telemetry,
}

pub(super) struct Single {
    pub bytes_max: usize,
    /// Whether its request stays in the budget of frames. One that may wait for long does not.
    pub is_write: bool,
    pub answer: fn(&Call, Bytes) -> Answering<'_>,
}

macro_rules! single {
    ($request:ident, $handler:path, $is_write:literal) => {
        Handler::Single(Single {
            bytes_max: grpc::$request::BYTES_MAX,
            is_write: $is_write,
            answer: |call, bytes| {
                Box::pin(async move { $handler(call, grpc::$request::read(bytes)?).await })
            },
        })
    };
}

const METHOD_COUNT: usize = 12;
/// Where the methods that are not served are counted.
pub(super) const UNKNOWN: usize = METHOD_COUNT;

#[rustfmt::skip]
pub(super) static METHODS: [(&str, Handler); METHOD_COUNT] = [
    ("SendMessage", single!(SendMessageRequest, sends::send, true)),
    ("AckMessage", single!(AckMessageRequest, settles::ack, false)),
    ("ReceiveMessage", single!(ReceiveMessageRequest, receives::receive, false)),
    ("ChangeInvisibleDuration", single!(ChangeInvisibleDurationRequest, settles::change_invisible, false)),
    ("ForwardMessageToDeadLetterQueue", single!(ForwardMessageToDeadLetterQueueRequest, settles::dead_letter, false)),
    ("EndTransaction", single!(EndTransactionRequest, sends::end_transaction, false)),
    ("RecallMessage", single!(RecallMessageRequest, sends::recall, false)),
    ("QueryRoute", single!(QueryRouteRequest, routes::route, false)),
    ("QueryAssignment", single!(QueryAssignmentRequest, routes::assignment, false)),
    ("Heartbeat", single!(HeartbeatRequest, telemetry::heartbeat, false)),
    ("NotifyClientTermination", single!(NotifyClientTerminationRequest, telemetry::terminate, false)),
    ("Telemetry", Handler::Telemetry),
];

pub fn method_names() -> impl Iterator<Item = &'static str> {
    METHODS.iter().map(|(name, _)| *name)
}

/// The place in [`METHODS`] of the method at `path`.
pub(super) fn find(path: &str) -> Option<usize> {
    let wanted = path.strip_prefix(SERVICE_PATH)?;
    method_names().position(|name| name == wanted)
}
