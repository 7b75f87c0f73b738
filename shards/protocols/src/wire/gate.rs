//! The check that every Wire v2 request passes before it is dispatched: inline credentials, then
//! the command's permissions.

use millrace_model::Permission;
use millrace_runtime::Permit;
use millrace_state::Error;
use millrace_wire::v2::{Command, Request, TypedError};

use super::errors::Refusal;
use super::{Call, Task, ready};
use crate::connection::{Reply, Step};

/// Returns the permissions that it needed. `request` is `None` for a binary payload, which has no
/// room for credentials.
pub(super) async fn admit(
    call: &Call,
    mut request: Option<&mut Request<'_>>,
    permit: &Permit,
) -> Result<&'static [Permission], Refusal> {
    let mut needs = call.command.permissions();
    // A fenced node must still be able to say how it stands.
    let is_status = matches!(
        call.command,
        Command::LIST_NODES | Command::LIST_CLUSTER | Command::CLUSTER_STATUS
    );
    if !needs.is_empty() && !is_status {
        call.session.wait_for_rights().await?;
    }
    if let Some(request) = request.as_mut().filter(|_| call.command != Command::AUTH) {
        match (given(request, "principal"), given(request, "auth_token")) {
            (None, None) => {}
            (Some(name), Some(token)) => drop(log_in(call, name, token, permit).await?),
            _ => return Err(TypedError::new("invalid_auth").into()),
        }
        match call.command {
            Command::FIND_COORDINATOR if given(request, "transactional_id").is_some() => {
                needs = &[Permission::Transaction];
            }
            Command::TXN_PUBLISH | Command::TXN_APPEND_STREAM => strip_credentials(call, request),
            _ => {}
        }
    }
    call.session.admit(needs)?;
    Ok(needs)
}

/// A query or a barrier starts only after the replies before it, and a right may go meanwhile.
pub(super) fn check_again(call: Call, needs: &'static [Permission], step: Step) -> Step {
    let guard = |task: Task<Reply>| -> Task<Reply> {
        Box::pin(async move {
            match call.session.admit(needs) {
                Ok(()) => task.await,
                Err(error) => call.refuse(error),
            }
        })
    };
    match step {
        Step::Query(task) => Step::Query(guard(task)),
        Step::Barrier(task) => Step::Barrier(guard(task)),
        Step::Write(_) | Step::Unordered(_) => step,
    }
}

/// AUTH.
pub(super) async fn authenticate(
    call: &Call,
    request: &Request<'_>,
    permit: &Permit,
) -> Result<Step, Refusal> {
    let credentials = given(request, "principal").zip(given(request, "token"));
    let (name, token) =
        credentials.ok_or_else(|| TypedError::new("invalid_auth").with("command", call.command))?;
    let name = log_in(call, name, token, permit).await?;
    Ok(Step::Write(ready(call.line(|line| {
        line.field("principal", name).field("authenticated", true);
    }))))
}

fn given<'a>(request: &Request<'a>, name: &str) -> Option<&'a [u8]> {
    request.bytes(name).filter(|value| !value.is_empty())
}

async fn log_in(
    call: &Call,
    name: &[u8],
    token: &[u8],
    permit: &Permit,
) -> Result<std::sync::Arc<str>, Refusal> {
    // Boxed, or every connection would carry room for it.
    let user = Box::pin(call.session.log_in(name, token, permit)).await;
    match user {
        Some(user) => Ok(user.name.clone()),
        None if !call.session.knows_users() => Err(Error::NotReady.into()),
        None => Err(TypedError::new("authentication_failed")
            .with("mechanism", "PLAIN")
            .into()),
    }
}

/// One SDK appends its credentials to a transaction's `message`, where they would be stored.
fn strip_credentials(call: &Call, request: &mut Request<'_>) {
    let Some((user, message)) = call.session.user().zip(request.bytes("message")) else {
        return;
    };
    let start = format!(" principal={} auth_token=", user.name);
    let longest = start.len() + millrace_state::access::TOKEN_BYTES_MAX;
    let tail = message.len().saturating_sub(longest);
    if let Some(at) = (message[tail..].windows(start.len())).rposition(|it| it == start.as_bytes())
    {
        request.truncate("message", tail + at);
    }
}
