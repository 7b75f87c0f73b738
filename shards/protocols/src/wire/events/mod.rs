//! The event store's commands.

mod append;
mod encode;

mod fields;
mod proofs;
mod read;
mod snapshots;

use std::rc::Rc;

use millrace_runtime::Permit;
use millrace_wire::v2::{Command, Request};

use super::Call;
use super::errors::Refusal;
use crate::connection::Step;

pub(super) fn is_command(command: Command) -> bool {
    matches!(
        command,
        Command::APPEND_STREAM
            | Command::TXN_APPEND_STREAM
            | Command::STREAM_VERSION
            | Command::SAVE_SNAPSHOT
            | Command::READ_SNAPSHOT
            | Command::READ_STREAM
            | Command::READ_STREAM_HISTORY
            | Command::AGGREGATE_REPLAY_PROOF
            | Command::AGGREGATE_EVENT_RANGE_READ
    )
}

pub(super) async fn serve(
    call: &Call,
    request: &Request<'_>,
    permit: &Rc<Permit>,
) -> Result<Step, Refusal> {
    let fields = request.fields(call.command);
    match call.command {
        Command::APPEND_STREAM => append::append(call, fields, permit).await,
        Command::TXN_APPEND_STREAM => append::in_transaction(call, fields, permit).await,
        Command::STREAM_VERSION => read::version(call, fields),
        Command::SAVE_SNAPSHOT => snapshots::save(call, fields, permit).await,
        Command::READ_SNAPSHOT => snapshots::read(call, fields),
        Command::READ_STREAM => read::stream(call, fields),
        Command::READ_STREAM_HISTORY => read::history(call, fields),
        Command::AGGREGATE_REPLAY_PROOF => proofs::proof(call, fields),
        _ => proofs::range(call, fields),
    }
}
