//! Wire v2 on a connection: frames in, and each handed to its command.

use std::rc::Rc;

use millrace_broker::api::{FindTransactionCoordinator, Names, Request as _, Routing};
use millrace_model::Outcome;
use millrace_model::compression::Codec;
use millrace_runtime::{Permit, pace};
use millrace_wire::v2::frame::{self, FrameHeader, HEADER_BYTES, MAGIC, Status};
use millrace_wire::v2::{Command, Request, TypedError, cbv2, negotiation};

use super::call::Call;
use super::commands::{self, Input};
use super::errors::Refusal;
use super::login::{check_login, given, is_final, log_in, strip_credentials};
use super::publish;
use crate::connection::{
    Adapter, AfterReply, Frame, FrameRejection, PendingReply, Reply, Session, Violation,
};
use crate::guess::guess_protocol;

/// One connection's Wire v2 state.
#[derive(Default)]
pub struct WireAdapter {
    /// `None` until the handshake.
    codec: Option<Codec>,
    /// Spreads the records for which the broker picks the partition.
    round_robin: Option<u32>,
}

impl WireAdapter {
    fn header(&self, unread: &[u8]) -> Result<Option<FrameHeader>, Violation> {
        if let Some(start) = unread.first_chunk::<4>().filter(|start| **start != MAGIC) {
            return Err(Violation(match self.codec {
                None => format!("the client speaks {}, not Wire v2", guess_protocol(start)),
                Some(_) => "a frame does not start with Wire v2's magic".into(),
            }));
        }
        let decode = |bytes| FrameHeader::decode_from_client(bytes, self.codec);
        Ok(unread.first_chunk().map(decode).transpose()?)
    }
}

impl Adapter for WireAdapter {
    const ROUTING: Routing = Routing::Redirect;

    fn measure(&self, unread: &[u8]) -> Result<Option<Frame>, Violation> {
        let Some(header) = self.header(unread)? else {
            return Ok(None);
        };
        if self.codec.is_none() && header.encoded_len > negotiation::OFFER_BYTES_MAX {
            return Err(Violation("the handshake is too long".into()));
        }
        Ok(Some(Frame {
            bytes: HEADER_BYTES + header.encoded_len,
            expanded_bytes: match header.codec {
                Codec::None => 0,
                _ => header.decoded_len,
            },
        }))
    }

    fn is_handshake_done(&self) -> bool {
        self.codec.is_some()
    }

    fn refuse(&self, unread: &[u8], why: FrameRejection) -> Result<Reply, Violation> {
        let header = self.header(unread)?.expect("the frame was measured");
        if header.codec == Codec::None
            && publish::is_silent(header.command, &unread[HEADER_BYTES..], &Request::default())
        {
            return Ok(Reply::default());
        }
        let error = match why {
            FrameRejection::TooLarge(key, bytes_max) => TypedError::new("request_too_large")
                .with("maximum", bytes_max)
                .with_reason(format!("the frame is too large; split it or raise {key}")),
            FrameRejection::Anonymous => TypedError::new("authentication_required")
                .with("command", header.command)
                .with_reason("a frame over 8 KiB needs an earlier AUTH"),
        };
        let error = error.with_outcome(Outcome::NotAccepted);
        let mut out = Vec::new();
        let envelope = header.reply(Status::Error);
        frame::write(&mut out, envelope, header.codec, |out| error.encode(out))?;
        Ok(out.into())
    }

    async fn serve(
        &mut self,
        session: &Rc<Session>,
        frame: &[u8],
        permit: &Rc<Permit>,
    ) -> Result<PendingReply, Violation> {
        let header = self.header(frame)?.expect("the frame was measured");
        let mut payload = &frame[HEADER_BYTES..];
        header.verify_in_steps(payload, pace).await?;
        let expanded;
        if header.codec != Codec::None {
            let inflater = session.caller.inflater();
            expanded = inflater
                .inflate_frame(header.codec, payload, header.decoded_len)
                .await?;
            payload = &expanded;
        }
        let call = Call {
            session: session.clone(),
            command: header.command,
            request_id: header.request_id,
            codec: header.codec,
        };
        tracing::debug!(peer = %session.peer, command = %call.command, id = call.request_id, "request");

        if call.command == Command::NEGOTIATE {
            let codec = negotiation::decode_offer(payload)?[0];
            self.codec = Some(codec);
            return Ok(PendingReply::Write(
                call.ok(|out| negotiation::encode_choice(out, codec))
                    .ready(),
            ));
        }
        let mut request = match is_crq2(call.command, payload) {
            true => Request::decode(payload)?,
            false => Request::default(),
        };
        let served = async {
            admit(&call, &mut request, permit).await?;
            let input = Input {
                payload,
                request: &request,
                permit,
                round_robin: &mut self.round_robin,
            };
            commands::serve(&call, input).await
        };
        let (is_final, refusal) = match served.await {
            Ok(pending_reply) => return Ok(pending_reply),
            Err(refusal) => (is_final(&refusal), call.refuse(refusal)),
        };
        let is_silent = publish::is_silent(call.command, payload, &request);
        let reply = if is_silent { Reply::default() } else { refusal };
        let reply = if is_final {
            reply.then(AfterReply::Close)
        } else {
            reply
        };
        Ok(PendingReply::Write(reply.ready()))
    }
}

/// Whether the payload is one that we read as CRQ2.
fn is_crq2(command: Command, payload: &[u8]) -> bool {
    match command {
        Command::PUBLISH => !cbv2::has_magic(payload),
        Command::PUBLISH_RECORDS
        | Command::SCHEDULE_RECORDS
        | Command::TXN_PUBLISH_RECORDS
        | Command::FETCH_RECORDS => false,
        _ => command.name().is_some() && !command.is_internal(),
    }
}

/// Checks a request's inline credentials, and then that its caller has the rights of its command on
/// something.
///
/// A refusal for lack of a right comes before one for a bad field, so the caller is checked before the
/// fields are read. The broker checks again when the request is sent.
async fn admit(call: &Call, request: &mut Request<'_>, permit: &Permit) -> Result<(), Refusal> {
    if call.command.is_internal() {
        return Err(call.error("internal_command_unauthorized"));
    }
    let needs = match call.command {
        Command::FIND_COORDINATOR if given(request, "transactional_id").is_some() => {
            &[FindTransactionCoordinator::ACCESS]
        }
        command => commands::access(command),
    };
    let caller = &call.session.caller;
    if needs.iter().any(|access| !access.is_served_while_fenced) {
        caller.wait_for_rights().await?;
    }
    match (given(request, "principal"), given(request, "auth_token")) {
        _ if call.command == Command::AUTH => {}
        (None, None) => check_login(call)?,
        (Some(name), Some(token)) => {
            log_in(call, name, token, permit).await?;
            caller.check_request_time()?;
        }
        _ => return Err(TypedError::new("invalid_auth").into()),
    }
    if matches!(
        call.command,
        Command::TXN_PUBLISH | Command::TXN_APPEND_STREAM
    ) {
        strip_credentials(call, request);
    }
    let text = |name| str::from_utf8(given(request, name)?).ok();
    let names = || Names {
        topic: text("topic"),
        group: text("group"),
        transactional_id: text("transactional_id"),
    };
    Ok((needs.iter()).try_for_each(|access| caller.check(*access, names))?)
}
