//! The errors of event streams as Wire v2's typed ones.

use millrace_state::streams::StreamError;
use millrace_wire::v2::{Command, TypedError};

use super::escape::escape;

/// SDKs search an error's text, so those that they act on carry their fields and no prose.
pub(super) fn translate(error: &StreamError, command: Command) -> TypedError {
    let new = TypedError::new;
    let conflict = |code, current, expected| {
        let typed = TypedError::new(code).with("current", current);
        typed.with("expected", expected)
    };
    match error {
        StreamError::NotEnabled { topic } => new("event_sourcing_not_enabled").with("topic", topic),
        StreamError::Policy { .. } => new("invalid_topic_policy").with_reason(error),
        StreamError::VersionConflict { current, expected } => match command {
            Command::TXN_APPEND_STREAM => conflict("stream_version_conflict", current, expected),
            _ => conflict("version_conflict", current, expected),
        },
        StreamError::Reserved { transactional_id } => {
            new("stream_version_reserved").with("transactional_id", escape(transactional_id))
        }
        StreamError::IdentityConflict { current, expected } => {
            conflict("aggregate_identity_conflict", current, expected)
        }
        StreamError::SnapshotAhead { version, current } => new("snapshot_version_exceeds_stream")
            .with("version", version)
            .with("current", current),
        StreamError::AppendOnly => new("aggregate_publish_requires_append_stream"),
        StreamError::ForgedVersion => new("invalid_aggregate_version").with_reason(error),
    }
}
