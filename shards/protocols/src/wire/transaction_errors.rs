//! The errors of transactions as Wire v2's typed ones.

use millrace_state::transactions::TxnError;
use millrace_wire::v2::{Command, TypedError};

pub(super) fn translate(error: &TxnError, command: Command) -> TypedError {
    let ends = matches!(command, Command::END_TXN | Command::ABORT_TRANSACTION);
    let code = match error {
        // SDKs search an error's text, so those that they act on carry their fields and no prose.
        TxnError::Fenced { current, requested } => {
            return TypedError::new("producer_fenced")
                .with("current_epoch", current)
                .with("requested_epoch", requested);
        }
        TxnError::EpochUsed { epoch } => {
            return TypedError::new("producer_reinitialization_required").with("epoch", epoch);
        }
        TxnError::InvalidId => "invalid_transactional_id",
        TxnError::InvalidTimeout => "invalid_timeout_ms",
        TxnError::NotFound => "transaction_not_found",
        TxnError::UnknownProducer => "invalid_producer_id",
        TxnError::Revoked if ends => "transaction_aborted",
        TxnError::Revoked | TxnError::NotOpen | TxnError::NotEnlisted => "transaction_not_open",
        TxnError::LateEnd => "request_cancelled",
        TxnError::Concurrent => "init_producer_failed",
        TxnError::Aborted => "transaction_aborted",
        TxnError::Committed => "transaction_already_committed",
        TxnError::Committing => "transaction_not_abortable",
        TxnError::MixedOffsets => "invalid_txn_offsets",
        TxnError::UnstableOffsets => "unstable_offset_commit",
    };
    TypedError::new(code).with_reason(error)
}
