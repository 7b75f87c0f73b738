//! Remoting on a connection: frames in, and each handed to its handler.

use std::rc::Rc;

use millrace_broker::api::{Routing, steps};
use millrace_runtime::Permit;
use millrace_wire::rocketmq::{self, Command, code};

use super::call::{Call, ReplyTo, frame};
use super::counters::Counters;
use super::requests::{self, REQUESTS};
use super::retries::would_miss_refusal;
use super::send_header::{SEND, SEND_BATCH, SEND_SHORT};
use super::state::State;
use super::{replies, sends};
use crate::connection::{
    Adapter, Frame, FrameRejection, PendingReply, Refuse, Reply, SMALL_BYTES, Session,
    SignedFrames, Violation,
};
use crate::guess::guess_protocol;
use crate::rocketmq::refusal::Refusal;
use crate::rocketmq::signatures;
use crate::security::{Signature, SignatureError};

/// Of a request that carries no message. It is parsed in one step, and a heartbeat with a thousand
/// subscriptions fits.
const BODY_BYTES_MAX: usize = 256 << 10;

#[derive(Default)]
pub struct Remoting {
    has_served: bool,
}

impl Adapter for Remoting {
    const ROUTING: Routing = Routing::Forward;

    fn measure(&self, unread: &[u8]) -> Result<Option<Frame>, Violation> {
        let explain = |error| match unread.first_chunk().filter(|_| !self.has_served) {
            Some(start) => Violation(format!(
                "the client may speak {}, not RocketMQ's remoting: {error}",
                guess_protocol(start)
            )),
            None => Violation::from(error),
        };
        let bytes = rocketmq::measure(unread).map_err(explain)?;
        Ok(bytes.map(|bytes| Frame {
            bytes,
            expanded_bytes: 0,
        }))
    }

    fn is_handshake_done(&self) -> bool {
        true
    }

    fn refuse(&self, unread: &[u8], why: FrameRejection) -> Result<Reply, Violation> {
        let refusal = match why {
            FrameRejection::TooLarge(key, bytes_max) => {
                Refusal::too_large(format!("the request is over {bytes_max} bytes; see {key}"))
            }
            FrameRejection::Anonymous => SignatureError::Missing.into(),
        };
        Ok(prepare_refusal(unread)?(refusal))
    }

    fn signed_frames(&self) -> Option<&'static dyn SignedFrames> {
        Some(&Signed)
    }

    async fn serve(
        &mut self,
        session: &Rc<Session>,
        frame: &[u8],
        permit: &Rc<Permit>,
    ) -> Result<PendingReply, Violation> {
        let (request, body) = Command::decode_header(frame)?;
        self.has_served = true;
        if request.is_reply() {
            session.state::<State>().questions.answer(&request, body);
            return Ok(PendingReply::Write(Reply::default().ready()));
        }
        tracing::debug!(peer = %session.peer, code = request.code, id = request.opaque, "request");
        let known = REQUESTS.iter().position(|(code, _)| *code == request.code);
        let to = ReplyTo {
            session: session.clone(),
            opaque: request.opaque,
            is_oneway: request.is_oneway(),
            hides_refusal: would_miss_refusal(&request),
            counter: known.unwrap_or(REQUESTS.len()),
        };
        session.counters().of::<Counters>().requests[to.counter].add(1);
        let started = async {
            if known.is_none() {
                let remark = format!("request type {} is not supported", request.code);
                return Err(Refusal::new(code::UNKNOWN_REQUEST, remark));
            }
            signatures::check_request(session, &request, body).await?;
            if matches!(request.code, SEND | SEND_SHORT | SEND_BATCH) {
                return sends::serve(&to, &request, body, permit).await;
            }
            start(&to, (request, body), frame.len(), permit).await
        };
        let refuse = |refusal| PendingReply::Write(to.reply(Err(refusal)).ready());
        Ok(started.await.unwrap_or_else(refuse))
    }
}

/// Starts a request that is no send. It may wait for minutes, and the budget of frames is everybody's.
/// So it counts among its own connection's buffers, or else that connection reads nothing meanwhile.
async fn start(
    to: &ReplyTo,
    (request, body): (Command, &[u8]),
    frame_bytes: usize,
    permit: &Rc<Permit>,
) -> Result<PendingReply, Refusal> {
    let (is_large, is_reply) = (body.len() > BODY_BYTES_MAX, replies::is_reply(&request));
    if is_large && !is_reply {
        return Err(Refusal::bad_parameter("the body is over 256 KiB"));
    }
    let mut own = Vec::new();
    steps().extend(&mut own, body).await;
    let call = Call::new(to.clone(), request.with_body(own));
    // A reply is copied into the frame that passes it on.
    let copied_bytes = if is_reply { body.len() } else { 0 };
    if is_large {
        permit.resize(permit.bytes() + copied_bytes);
        let (permit, reply) = (permit.clone(), requests::start(call));
        return Ok(PendingReply::Barrier(Box::pin(async move {
            let _permit = permit;
            reply.await
        })));
    }
    call.count(copied_bytes);
    if frame_bytes > SMALL_BYTES {
        call.count(frame_bytes);
        permit.resize(0);
    }
    Ok(PendingReply::Unordered(requests::start(call)))
}

/// What answers a frame that is not kept, given its `start`.
fn prepare_refusal(start: &[u8]) -> Result<impl FnOnce(Refusal) -> Reply + use<>, Violation> {
    let (request, _) = Command::decode_header(start)?;
    let opaque = request.opaque;
    let is_silent = request.is_oneway() || request.is_reply() || would_miss_refusal(&request);
    Ok(move |Refusal { code, remark, .. }| match is_silent {
        true => Reply::default(),
        false => frame(Command::reply(code).with_remark(remark), opaque),
    })
}

struct Signed;

impl SignedFrames for Signed {
    fn begin_signature(
        &self,
        session: &Session,
        start: &[u8],
    ) -> Result<(Signature, usize), SignatureError> {
        let signed = Command::decode_header(start)
            .ok()
            .and_then(|(request, body)| {
                Some((
                    signatures::begin(session, &request)?,
                    start.len() - body.len(),
                ))
            });
        signed.ok_or(SignatureError::Missing)
    }

    fn prepare_refusal(&self, start: &[u8]) -> Result<Refuse, Violation> {
        let refuse = prepare_refusal(start)?;
        Ok(Box::new(move |why| refuse(why.into())))
    }
}
