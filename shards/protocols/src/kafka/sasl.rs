//! SaslHandshake and SaslAuthenticate, with PLAIN, SCRAM and OAUTHBEARER.
//!
//! - After version 0 of the handshake, the mechanism's messages come as bare frames.
//! - A connection may log in again, as the same user and with the same mechanism (KIP-368).

use std::sync::Arc;

use bytes::Bytes;
use kafka_protocol::messages::{
    SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest, SaslHandshakeResponse,
};
use kafka_protocol::protocol::Decodable;
use millrace_runtime::Permit;
use millrace_wire::kafka::key;

use super::call::{Call, malformed};
use super::errors::Code;
use crate::connection::{AfterReply, Reply, Session, Violation};
use crate::security::oauth::JwtError;
use crate::security::{BearerMessage, Hash, Scram};

const MECHANISMS: [(&str, Mechanism); 4] = [
    ("PLAIN", Mechanism::Plain),
    ("SCRAM-SHA-256", Mechanism::Scram(Hash::Sha256)),
    ("SCRAM-SHA-512", Mechanism::Scram(Hash::Sha512)),
    ("OAUTHBEARER", Mechanism::Bearer),
];
/// RFC 7628 has a server send this, and await one more message, before it fails.
const BEARER_REFUSAL: &str = r#"{"status":"invalid_token"}"#;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Mechanism {
    Plain,
    Scram(Hash),
    Bearer,
}

/// The message that is awaited.
enum Stage {
    First(Mechanism),
    ScramLast(Hash, Box<Scram>),
    BearerRefused(JwtError),
}

/// What one of the client's messages came to.
enum Step {
    Challenge(String),
    /// The caller has logged in, and this is the server's last message.
    Done(Mechanism, String),
    Failed(Failure),
}

#[derive(thiserror::Error, Debug)]
enum Failure {
    #[error("the user name or the token is wrong")]
    Token,
    #[error(transparent)]
    Jwt(JwtError),
    #[error("a connection may log in again only as the same user")]
    OtherUser,
}

#[derive(Default)]
pub(super) struct Sasl {
    /// `None` unless an exchange is under way.
    stage: Option<Stage>,
    is_bare: bool,
    /// How and as whom the connection has logged in.
    earlier: Option<(Mechanism, Arc<str>)>,
    has_failed: bool,
}

impl Sasl {
    /// Whether the next frame is a mechanism's message with no Kafka header.
    pub fn expects_bare_frame(&self) -> bool {
        self.is_bare && self.stage.is_some()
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
        let refusal = |code: Code, message: String| {
            let response = SaslAuthenticateResponse::default().with_error_code(code.code());
            call.reply(&response.with_error_message(Some(message.into())))
        };
        let (session, response) = (&call.session, SaslAuthenticateResponse::default());
        let Some(stage) = self.stage.take() else {
            let message = match session.caller.has_authentication() {
                true => "no SASL exchange is under way",
                false => "this listener does not use SASL",
            };
            return Ok(refusal(Code::IllegalSaslState, message.into()));
        };
        let response = response.with_error_message(None);
        Ok(
            match self.step(stage, session, &request.auth_bytes, permit).await {
                Step::Challenge(message) => call.reply(&response.with_auth_bytes(message.into())),
                Step::Done(_, message) => {
                    // Zero would mean for ever. Java's client counts it in 63 bits of nanoseconds.
                    let left = session.login_time_left().filter(|_| version >= 1);
                    let left_ms = left.map_or(0, |left| left.as_millis().clamp(1, 1 << 40) as i64);
                    let response = response.with_session_lifetime_ms(left_ms);
                    call.reply(&response.with_auth_bytes(message.into()))
                }
                // Clients give up on a failed login, and try again after a closed connection.
                Step::Failed(Failure::Jwt(JwtError::NoKeys)) => Reply::close(),
                Step::Failed(failure) => {
                    refusal(Code::SaslAuthenticationFailed, failure.to_string())
                        .then(AfterReply::Close)
                }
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
        let stage = self.stage.take().expect("a bare frame was expected");
        match self.step(stage, session, message, permit).await {
            Step::Challenge(reply) | Step::Done(_, reply) => {
                [&(reply.len() as u32).to_be_bytes(), reply.as_bytes()]
                    .concat()
                    .into()
            }
            Step::Failed(_) => Reply::close(),
        }
    }

    fn choose(&mut self, call: &Call, asked: &str) -> SaslHandshakeResponse {
        let (session, response) = (&call.session, SaslHandshakeResponse::default());
        if !session.caller.has_authentication() || self.stage.is_some() || self.has_failed {
            return response.with_error_code(Code::IllegalSaslState.code());
        }
        let mut offered = MECHANISMS
            .into_iter()
            .filter(|(_, it)| match &self.earlier {
                Some((earlier, _)) => it == earlier,
                None => *it != Mechanism::Bearer || session.logins().oauth.is_some(),
            });
        let response =
            response.with_mechanisms(offered.clone().map(|(name, _)| name.into()).collect());
        let Some((_, mechanism)) = offered.find(|(name, _)| *name == asked) else {
            return response.with_error_code(Code::UnsupportedSaslMechanism.code());
        };
        (self.stage, self.is_bare) = (Some(Stage::First(mechanism)), call.version == 0);
        response
    }

    async fn step(
        &mut self,
        stage: Stage,
        session: &Session,
        message: &[u8],
        permit: &Permit,
    ) -> Step {
        // Nothing of the frame is kept, and a failure waits out its delay.
        permit.resize(0);
        let mut step = self.check(stage, session, message, permit).await;
        if let (Step::Done(mechanism, _), Some(name)) = (&step, session.caller.user_name()) {
            match self.earlier.replace((*mechanism, name.clone())) {
                None => {}
                Some((_, earlier)) if earlier == name => _ = session.logins().renewed.add(1),
                Some(_) => {
                    let (cause, now) = (Failure::OtherUser, session.caller.host().now());
                    session.fail_login(&cause.to_string(), now).await;
                    step = Step::Failed(cause);
                }
            }
        }
        self.has_failed = matches!(step, Step::Failed(_));
        step
    }

    /// Checks one of the client's messages, and sets the next stage if there is one.
    async fn check(
        &mut self,
        stage: Stage,
        session: &Session,
        message: &[u8],
        permit: &Permit,
    ) -> Step {
        let began = session.caller.host().now();
        match stage {
            Stage::First(Mechanism::Plain) => {
                let user = match Vec::from_iter(message.splitn(4, |byte| *byte == 0))[..] {
                    [acting_as, name, token] if acting_as.is_empty() || acting_as == name => {
                        session.log_in(name, token, permit).await
                    }
                    _ => session.finish_login(None, false, began).await,
                };
                user.map_or(Step::Failed(Failure::Token), |_| {
                    Step::Done(Mechanism::Plain, String::new())
                })
            }
            Stage::First(Mechanism::Scram(hash)) => {
                let find =
                    |name: &str| (session.find_user(name), session.logins().decoy_salt(name));
                let Some((exchange, reply)) = Scram::begin(hash, message, find) else {
                    session.finish_login(None, false, began).await;
                    return Step::Failed(Failure::Token);
                };
                self.stage = Some(Stage::ScramLast(hash, Box::new(exchange)));
                Step::Challenge(reply)
            }
            Stage::ScramLast(hash, exchange) => {
                let claimed = exchange.claimed().cloned();
                if let Some(user) = &claimed {
                    (session.logins().wait_while_locked_out(session.peer, user)).await;
                }
                let last = exchange.finish(message);
                match session
                    .finish_login(claimed, last.is_some(), began)
                    .await
                    .and(last)
                {
                    Some(last) => Step::Done(Mechanism::Scram(hash), last),
                    None => Step::Failed(Failure::Token),
                }
            }
            Stage::First(Mechanism::Bearer) => {
                let (token, acting_as) =
                    BearerMessage::parse(message).map_or(("", None), |it| (it.token, it.acting_as));
                match session
                    .log_in_by_jwt(token.as_bytes(), acting_as, permit)
                    .await
                {
                    Ok(_) => Step::Done(Mechanism::Bearer, String::new()),
                    Err(JwtError::NoKeys) => Step::Failed(Failure::Jwt(JwtError::NoKeys)),
                    Err(cause) => {
                        self.stage = Some(Stage::BearerRefused(cause));
                        Step::Challenge(BEARER_REFUSAL.into())
                    }
                }
            }
            Stage::BearerRefused(cause) => Step::Failed(Failure::Jwt(cause)),
        }
    }
}
