//! SaslHandshake and SaslAuthenticate, with PLAIN and SCRAM. A connection logs in once.
//!
//! After version 0 of the handshake, the mechanism's messages come as bare frames.

use std::sync::Arc;

use bytes::Bytes;
use kafka_protocol::messages::{
    SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest, SaslHandshakeResponse,
};
use kafka_protocol::protocol::Decodable;
use millrace_runtime::Permit;
use millrace_state::access::User;
use millrace_wire::kafka::key;

use super::call::{Call, malformed};
use super::errors::Code;
use crate::connection::{AfterReply, Reply, Session, Violation};
use crate::security::{Hash, Scram};

const MECHANISMS: [(&str, Option<Hash>); 3] = [
    ("PLAIN", None),
    ("SCRAM-SHA-256", Some(Hash::Sha256)),
    ("SCRAM-SHA-512", Some(Hash::Sha512)),
];

#[derive(Default)]
enum Stage {
    #[default]
    NotStarted,
    Plain,
    ScramFirst(Hash),
    ScramLast(Box<Scram>),
    Finished,
}

#[derive(Default)]
pub(super) struct Sasl {
    stage: Stage,
    is_bare: bool,
}

impl Sasl {
    /// Whether the next frame is a mechanism's message with no Kafka header.
    pub fn expects_bare_frame(&self) -> bool {
        self.is_bare && self.is_under_way()
    }

    fn is_under_way(&self) -> bool {
        !matches!(self.stage, Stage::NotStarted | Stage::Finished)
    }

    pub async fn serve(
        &mut self,
        call: &Call,
        body: &[u8],
        permit: &Permit,
    ) -> Result<Reply, Violation> {
        let (mut body, version) = (Bytes::copy_from_slice(body), call.version);
        let malformed = |error| malformed(call.api, version, error);
        if call.api.key == key::SASL_HANDSHAKE {
            let request = SaslHandshakeRequest::decode(&mut body, version).map_err(malformed)?;
            return Ok(call.reply(&self.choose(call, &request.mechanism)));
        }
        let request = SaslAuthenticateRequest::decode(&mut body, version).map_err(malformed)?;
        let refusal = |code: Code, message: &'static str| {
            let response = SaslAuthenticateResponse::default().with_error_code(code.code());
            call.reply(&response.with_error_message(Some(message.into())))
        };
        if !self.is_under_way() {
            return Ok(refusal(
                Code::IllegalSaslState,
                match call.session.caller.has_authentication() {
                    true => "no SASL exchange is under way",
                    false => "this listener does not use SASL",
                },
            ));
        }
        Ok(
            match self.step(&call.session, &request.auth_bytes, permit).await {
                Some(message) => {
                    let response = SaslAuthenticateResponse::default().with_error_message(None);
                    call.reply(&response.with_auth_bytes(message.into()))
                }
                None => refusal(
                    Code::SaslAuthenticationFailed,
                    "the user name or the token is wrong",
                )
                .then(AfterReply::Close),
            },
        )
    }

    /// A bare frame has no way to say that it failed, but to close.
    pub async fn serve_bare(
        &mut self,
        session: &Session,
        message: &[u8],
        permit: &Permit,
    ) -> Reply {
        match self.step(session, message, permit).await {
            Some(reply) => [&(reply.len() as u32).to_be_bytes(), reply.as_bytes()]
                .concat()
                .into(),
            None => Reply::close(),
        }
    }

    fn choose(&mut self, call: &Call, asked: &str) -> SaslHandshakeResponse {
        let response = SaslHandshakeResponse::default();
        if !call.session.caller.has_authentication() || !matches!(self.stage, Stage::NotStarted) {
            return response.with_error_code(Code::IllegalSaslState.code());
        }
        let response = response.with_mechanisms(MECHANISMS.map(|(name, _)| name.into()).into());
        let Some((_, hash)) = MECHANISMS.into_iter().find(|(name, _)| *name == asked) else {
            return response.with_error_code(Code::UnsupportedSaslMechanism.code());
        };
        (self.stage, self.is_bare) = (
            hash.map_or(Stage::Plain, Stage::ScramFirst),
            call.version == 0,
        );
        response
    }

    /// The answer to one of the client's messages, or `None` if the login has failed.
    async fn step(&mut self, session: &Session, message: &[u8], permit: &Permit) -> Option<String> {
        let began = session.caller.host().now();
        // Nothing of the frame is kept, and a failure waits out its delay.
        permit.resize(0);
        let (claimed, last): (Option<Arc<User>>, _) =
            match std::mem::replace(&mut self.stage, Stage::Finished) {
                Stage::Plain => match Vec::from_iter(message.splitn(4, |byte| *byte == 0))[..] {
                    [acting_as, name, token] if acting_as.is_empty() || acting_as == name => {
                        return session
                            .log_in(name, token, permit)
                            .await
                            .map(|_| String::new());
                    }
                    _ => (None, None),
                },
                Stage::ScramFirst(hash) => {
                    let find = |name: &str| {
                        let user = session.find_user(name);
                        user.ok_or_else(|| session.logins().decoy_salt(name))
                    };
                    if let Some((exchange, reply)) = Scram::begin(hash, message, find) {
                        self.stage = Stage::ScramLast(Box::new(exchange));
                        return Some(reply);
                    }
                    (None, None)
                }
                Stage::ScramLast(exchange) => {
                    if let Some(user) = exchange.claimed() {
                        session
                            .logins()
                            .wait_while_locked_out(session.peer, user)
                            .await;
                    }
                    (exchange.claimed().cloned(), exchange.finish(message))
                }
                Stage::NotStarted | Stage::Finished => (None, None),
            };
        session
            .finish_login(claimed, last.is_some(), began)
            .await
            .and(last)
    }
}
