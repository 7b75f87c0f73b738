//! AUTH, and the credentials that any text request may carry.

use millrace_broker::api::{ListNodes, Names, Request as _};
use millrace_model::Outcome;
use millrace_runtime::Permit;
use millrace_state::Error;
use millrace_wire::v2::{Command, Request, TypedError};

use super::call::{Call, Handled};
use super::errors::Refusal;
use crate::connection::PendingReply;
use crate::security::oauth::JwtError;

const EXPIRED: &str = "login_expired";

/// AUTH.
pub(super) async fn authenticate(call: &Call, request: &Request<'_>, permit: &Permit) -> Handled {
    let field = |name| given(request, name);
    let name = match (field("mechanism"), field("principal"), field("token")) {
        (Some(b"OAUTHBEARER"), None, Some(token)) => log_in_by_jwt(call, token, permit).await?,
        (Some(b"OAUTHBEARER"), Some(_), _) => return Err(call.error("invalid_auth")),
        (_, Some(name), Some(token)) => log_in(call, name, token, permit).await?,
        _ => return Err(call.error("invalid_auth")),
    };
    Ok(PendingReply::Write(
        call.line(|line| {
            line.field("principal", name).field("authenticated", true);
            if let Some(left) = call.session.login_time_left() {
                line.field("expires_in_ms", left.as_millis() as u64);
            }
        })
        .ready(),
    ))
}

async fn log_in_by_jwt(
    call: &Call,
    token: &[u8],
    permit: &Permit,
) -> Result<std::sync::Arc<str>, Refusal> {
    let name = Box::pin(call.session.log_in_by_jwt(token, None, permit)).await;
    name.map_err(|cause| {
        let code = match cause {
            JwtError::NoKeys => "cluster_not_available",
            _ => "authentication_failed",
        };
        let error = TypedError::new(code).with("mechanism", "OAUTHBEARER");
        error.with_reason(cause).into()
    })
}

/// Refuses a request whose login has expired, or whose certificate was meant as one and is not.
pub(super) fn check_login(call: &Call) -> Result<(), Refusal> {
    if call.session.refuses_for_expiry() {
        let error = TypedError::new(EXPIRED).with_outcome(Outcome::NotAccepted);
        return Err(error
            .with_reason("the login has expired; connect and log in again")
            .into());
    }
    match call
        .session
        .why_nameless()
        .filter(|_| !matches!(call.command, Command::HELP | Command::EXIT))
    {
        Some(cause) => {
            // The check fails, and is made so that the denial is counted and audited.
            _ = call.session.caller.check(ListNodes::ACCESS, Names::default);
            let error = TypedError::new("authentication_required").with("command", call.command);
            Err(error.with_reason(cause).into())
        }
        None => Ok(()),
    }
}

/// Whether the connection closes after this refusal. Else a publish that asks for no answer would be
/// lost in silence, and so would all that follow it.
pub(super) fn is_final(refusal: &Refusal) -> bool {
    matches!(refusal, Refusal::Typed(error) if error.code == EXPIRED)
}

pub(super) fn given<'a>(request: &Request<'a>, name: &str) -> Option<&'a [u8]> {
    request.bytes(name).filter(|value| !value.is_empty())
}

pub(super) async fn log_in(
    call: &Call,
    name: &[u8],
    token: &[u8],
    permit: &Permit,
) -> Result<std::sync::Arc<str>, Refusal> {
    // Boxed, or every connection would carry room for it.
    let user = Box::pin(call.session.log_in(name, token, permit)).await;
    match user {
        Some(user) => Ok(user.name.clone()),
        None if !call.session.has_current_users() => Err(Error::NotReady.into()),
        None => Err(TypedError::new("authentication_failed")
            .with("mechanism", "PLAIN")
            .into()),
    }
}

/// One SDK appends its credentials to a transaction's `message`, where they would be stored.
pub(super) fn strip_credentials(call: &Call, request: &mut Request<'_>) {
    let Some((user, message)) = call
        .session
        .caller
        .user_name()
        .zip(request.bytes("message"))
    else {
        return;
    };
    let start = format!(" principal={user} auth_token=");
    let longest = start.len() + millrace_state::access::TOKEN_BYTES_MAX;
    let tail = message.len().saturating_sub(longest);
    if let Some(at) = (message[tail..].windows(start.len())).rposition(|it| it == start.as_bytes())
    {
        request.truncate("message", tail + at);
    }
}
