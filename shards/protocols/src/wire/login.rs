//! AUTH, and the credentials that any text request may carry.

use millrace_runtime::Permit;
use millrace_state::Error;
use millrace_wire::v2::{Request, TypedError};

use super::call::{Call, Handled};
use super::errors::Refusal;
use crate::connection::PendingReply;

/// AUTH.
pub(super) async fn authenticate(call: &Call, request: &Request<'_>, permit: &Permit) -> Handled {
    let credentials = given(request, "principal").zip(given(request, "token"));
    let (name, token) =
        credentials.ok_or_else(|| TypedError::new("invalid_auth").with("command", call.command))?;
    let name = log_in(call, name, token, permit).await?;
    Ok(PendingReply::Write(
        call.line(|line| {
            line.field("principal", name).field("authenticated", true);
        })
        .ready(),
    ))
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
