//! The check that every Wire v2 request passes before it is dispatched: inline credentials, then
//! the command's permissions.

use millrace_broker::api::{FindTransactionCoordinator, Request as _};
use millrace_runtime::Permit;
use millrace_wire::v2::{Command, Request, TypedError};

use super::call::Call;
use super::commands;
use super::errors::Refusal;
use super::login::{given, log_in, strip_credentials};

/// A refusal for lack of a right comes before one for a bad field, so the caller is checked before the
/// fields are read. The broker checks again when the request is sent.
pub(super) async fn admit(
    call: &Call,
    request: &mut Request<'_>,
    permit: &Permit,
) -> Result<(), Refusal> {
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
        (None, None) => {}
        (Some(name), Some(token)) => drop(log_in(call, name, token, permit).await?),
        _ => return Err(TypedError::new("invalid_auth").into()),
    }
    if matches!(
        call.command,
        Command::TXN_PUBLISH | Command::TXN_APPEND_STREAM
    ) {
        strip_credentials(call, request);
    }
    Ok(needs.iter().try_for_each(|access| caller.check(*access))?)
}
